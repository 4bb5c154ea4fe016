"""Keep signals from coming between a program and its Python state, or into a trace."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, at ten times the cost
import contextlib
import os
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, final


@final
class Uninterrupted:
    """A block at whose end a Ctrl-C arrives, if there was one inside."""

    __slots__ = ("_handler", "_pending")

    def __enter__(self) -> None:
        self._pending: tuple[int, FrameType | None] | None = None
        self._handler: Any = None
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and callable(_signal.getsignal(_signal.SIGINT)):
            self._handler = _signal.signal(_signal.SIGINT, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._pending = (number, frame)

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._pending is not None:
                self._handler(*self._pending)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Run Python's signal handlers at the end of the block, as after a call of C code.

    Inside a trace, what a handler does with tensors would go into the graph, and not happen.
    Ctrl-C still stops a trace that hangs: at once by default, and else the second time.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {
        number: handler
        for number in range(1, _signal.NSIG)
        if callable(handler := _signal.getsignal(number))
        and handler is not _signal.default_int_handler
    }
    pending: dict[int, FrameType | None] = {}
    process = os.getpid()

    def note(number: int, frame: FrameType | None) -> None:
        if os.getpid() != process:  # another thread has forked
            handlers[number](number, frame)
        elif number == _signal.SIGINT and number in pending:
            raise KeyboardInterrupt
        else:
            pending[number] = frame

    with contextlib.ExitStack() as stack:
        # Registered first, so that they run last.
        for number, handler in handlers.items():
            stack.callback(lambda n=number, h=handler: n in pending and h(n, pending.pop(n)))  # type: ignore[misc]
        for number, handler in handlers.items():
            stack.callback(_signal.signal, number, handler)
            _signal.signal(number, note)
        yield
