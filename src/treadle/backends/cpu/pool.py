"""The worker threads: Python daemon threads that spend their lives in one native call."""

from __future__ import annotations

import atexit
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle import system
from treadle.backends.cpu import driver, isa, jit, threads
from treadle.backends.cpu.arrays import aligned_empty
from treadle.backends.cpu.driver import LINE, Seat, Shared

_WORD = ctypes.c_void_p
_allocate_lock = ctypes.PYFUNCTYPE(_WORD)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _WORD, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


@functools.cache
def native(emit: Callable[..., str], prototype: Any) -> Any:
    """A function of the driver. It is never unloaded, since a worker may be inside it."""
    code = jit.load(isa.host(), emit, isa.host())
    function = prototype(code.address)
    function.code = code
    return function


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.words = words = aligned_empty((Shared.SEATS + size * LINE,), np.dtype(np.uint64))
        words[:] = 0
        words[Shared.THREADS] = size
        words[Shared.ACQUIRE] = ctypes.cast(ctypes.pythonapi.PyThread_acquire_lock, _WORD).value
        words[Shared.RELEASE] = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, _WORD).value
        self.address = _WORD(words.ctypes.data)
        self.workers: list[threading.Thread] = []

    def start(self) -> None:
        """Until then, and after `stop`, the caller takes every task itself."""
        work = native(driver.work, ctypes.CFUNCTYPE(None, _WORD, ctypes.c_int64))
        self._stop = native(driver.stop, ctypes.CFUNCTYPE(None, _WORD))
        for thread in range(1, self.size):
            lock = _allocate_lock()
            _acquire_lock(lock, 1)
            self.words[Shared.SEATS + thread * LINE + Seat.LOCK] = lock
            worker = threading.Thread(
                target=lambda thread=thread: work(self.address, thread),
                name=f"treadle-{thread}",
                daemon=True,
            )
            worker.start()
            self.workers.append(worker)

    def stop(self) -> None:
        if self.workers:
            self._stop(self.address)
        for worker in self.workers:
            worker.join()


#: For programs in which no kernel has several tasks.
ALONE = Pool(1)
_current = ALONE
_lock = threading.Lock()


def team() -> Pool:
    """The pool of the chosen size."""
    global _current
    if _current.size != threads.chosen:
        with _lock:
            if _current.size != (size := threads.get_num_threads()):
                _current.stop()
                _current = Pool(size)
                _current.start()
    return _current


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    global _current, _lock
    _current, _lock = ALONE, threading.Lock()


system.register_at_fork(after_in_child=_forget_workers)
atexit.register(lambda: _current.stop())
