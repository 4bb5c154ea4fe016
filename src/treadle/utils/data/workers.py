"""Processes that fetch batches ahead of the training loop, and hand them over in order."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import random
import signal
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.cpu.threads import set_num_threads
from treadle.ops.generator import manual_seed
from treadle.utils.data.fetch import Fetcher, Signal

#: How long an idle worker gets to exit by itself, in seconds.
_GRACE = 5.0
#: A worker's first message: it has imported the script, and unpickled what it was given.
_READY = b"ready"

#: This process's number among those of its job. Fabric sets it.
rank = 0


def rank_seed(seed: int) -> int:
    """`seed` on rank 0, and far from it on the others, whose workers then draw other numbers."""
    return (seed + rank * 0x9E3779B97F4A7C15) % (1 << 62)


#: The exit code after SIGKILL, which Windows does not name.
_KILLED = -9


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Which worker this process is, and its copy of the data set. None in the main process."""
    return _info


class Task(NamedTuple):
    #: The indices of the batch; None for the next batch of a stream.
    request: Any
    #: What to seed all generators with first, if anything.
    seed: int | None


class Start(NamedTuple):
    """Tells a worker that a new pass begins. It adds its number to both seeds."""

    #: For its generators, and for `get_worker_info`.
    seed: int
    shown_seed: int
    #: Whether the pass goes as for a worker that has run `worker_init_fn` before it.
    warm: bool


class _Failure(NamedTuple):
    #: Kept pickled, or its traceback would form a cycle that keeps the workers alive.
    error: bytes

    @staticmethod
    def of(error: Exception, worker: int) -> _Failure:
        """`error` with its traceback as a note, in a form that survives the pipe."""
        story = "".join(traceback.format_exception(error))
        try:
            portable: BaseException = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = RuntimeError(f"{type(error).__name__}: {error}")
        portable.add_note(f"Raised in DataLoader worker {worker}:\n{story}")
        return _Failure(pickle.dumps(portable))


def unwrap(answer: Any) -> Any:
    """The batch that a worker has sent, or its error, raised here."""
    if isinstance(answer, _Failure):
        raise pickle.loads(answer.error)
    return answer


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 1 << 32))
    manual_seed(seed)


def _serve(
    pipe: Connection,
    far_end: Connection,
    fetcher: Fetcher,
    number: int,
    count: int,
    init: Callable[[int], None] | None,
) -> None:
    """The life of a worker: answer each task, until it is told to stop or its parent is gone."""
    global _info
    far_end.close()  # or the death of the parent would not close the pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    set_num_threads(1)
    # Sending waits for the parent to read, and the next batch is to be made in the meantime.
    with ThreadPoolExecutor(1) as sender, suppress(EOFError, ConnectionError):
        pipe.send_bytes(_READY)
        while (message := pipe.recv()) is not None:
            if isinstance(message, Start):
                start = message
                _info = WorkerInfo(number, count, start.shown_seed + number, fetcher.dataset)
                _seed_everything(start.seed + number)
                fetcher.restart()
                continue
            try:
                if init is not None:
                    init(number)
                    init = None
                    if start.warm:
                        _seed_everything(start.seed + number)
                if message.seed is not None:
                    _seed_everything(message.seed)
                answer = pickle.dumps(fetcher.fetch(message.request), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                answer = pickle.dumps(_Failure.of(error, number))
            sender.submit(pipe.send_bytes, answer)


def default_context() -> Any:
    """Fork on Linux, unless the program has chosen to spawn its processes.

    Python's own default there, a fork server, must pickle the data set and import the script
    again, which rules out lambdas, local classes and scripts without a main guard.
    """
    # Any earlier use of multiprocessing records the default as if it had been chosen.
    spawns = sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn"
    return multiprocessing.get_context(None if spawns else "fork")


class _Worker:
    def __init__(self, context: Any, *arguments: Any) -> None:
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(theirs, self.pipe, *arguments), daemon=True
        )
        self._method, self._is_ready = context.get_start_method(), False
        try:
            self.process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"DataLoader: workers that start by {self._method!r} get the data set, collate_fn "
                f"and worker_init_fn pickled, but that failed: {error}. Replace lambdas, and "
                "local functions and classes, by ones at the top level of a module."
            ) from error
        except ConnectionError as error:
            raise self._failure_to_start() from error
        finally:
            theirs.close()

    def _failure_to_start(self) -> RuntimeError:
        return RuntimeError(
            f"DataLoader: a worker ended while it was starting. Under {self._method!r} each "
            "imports the script again, so the loop needs a main guard, `if __name__ == "
            "'__main__':`, and the data set's class must be defined outside of it, in a file. The "
            "worker has printed its error."
        )

    def send(self, message: Task | Start | None) -> None:
        with suppress(ConnectionError):  # `receive` reports a worker that has died
            self.pipe.send(message)

    def receive(self, timeout: float | None) -> Any:
        if not wait([self.pipe, self.process.sentinel], timeout):
            raise RuntimeError(f"DataLoader: no batch came from a worker in {timeout} seconds.")
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                if self._is_ready:
                    return self.pipe.recv()
                self._is_ready = self.pipe.recv_bytes() == _READY
                return self.receive(timeout)
        self.process.join(_GRACE)
        code = self.process.exitcode
        if not self._is_ready and code == 1:
            raise self._failure_to_start()
        hint = " It was killed, perhaps for lack of memory." if code == _KILLED else ""
        raise RuntimeError(
            f"DataLoader: a worker process ended unexpectedly with exit code {code}.{hint} "
            "Set num_workers=0 to see the failure in this process."
        )


def _stop(workers: list[_Worker], busy: deque[_Worker], owner: int) -> None:
    if os.getpid() != owner:  # a forked process has collected its copy of the pool
        return
    for worker in workers:
        if worker in busy:
            worker.process.kill()
        else:
            worker.send(None)
    for worker in workers:
        worker.process.join(_GRACE)
        worker.process.kill()
        worker.process.join()
        worker.pipe.close()


class WorkerPool:
    """`count` processes, which end on `close()` or when the pool is dropped."""

    def __init__(
        self, context: Any, fetcher: Fetcher, count: int, init: Callable[[int], None] | None
    ) -> None:
        self._workers: list[_Worker] = []
        #: The worker of each unanswered task, oldest first.
        self._busy: deque[_Worker] = deque()
        self.close = weakref.finalize(self, _stop, self._workers, self._busy, os.getpid())
        for number in range(count):
            self._workers.append(_Worker(context, fetcher, number, count, init))

    def run(
        self, tasks: Iterator[Task], start: Start, prefetch: int, timeout: float | None
    ) -> Iterator[Any]:
        """The answer to each task, for `unwrap`. Workers take turns until their streams end."""

        def assign(worker: _Worker) -> None:
            if (task := next(tasks, None)) is not None:
                self._busy.append(worker)
                worker.send(task)

        for worker in self._workers:
            worker.send(start)
        for worker in self._workers * prefetch:
            assign(worker)
        while self._busy:
            answer = self._busy[0].receive(timeout)
            worker = self._busy.popleft()
            if answer is not Signal.EXHAUSTED:
                assign(worker)
                yield answer
