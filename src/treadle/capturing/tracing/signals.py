"""Keep signal handlers out of a trace: what they do is not the traced function's doing."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, at ten times the cost
import contextlib
import os
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Run Python's signal handlers at the end of the block, as after a call of C code.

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
