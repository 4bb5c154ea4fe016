"""Keep Ctrl-C from coming between a program and the Python state that goes with it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, at ten times the cost
import threading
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
