"""See which Python code runs during a trace, and stop what no replay could do again."""

from __future__ import annotations

import datetime
import gc
import io
import os
import random
import sys
import time
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from treadle.capturing.origin import Origin, origin_of, origin_of_code
from treadle.capturing.reach import Reach
from treadle.core.engine import backpropagate
from treadle.core.errors import CaptureError
from treadle.core.mode import mode
from treadle.ir.graph import Source

RANDOM = (
    "draws random numbers on the host",
    "Draw them with td.rand, td.randn or td.randint, or pass them in as an argument.",
)
_CLOCK = ("reads the clock", "Read it outside, and pass the time in as a float.")
_OUTPUT = (
    "prints or writes",
    "Use td.print, which prints on every replay, or write after the call.",
)
_INPUT = ("opens a file or reads input", "Do that outside, and pass the data in as an argument.")
ITERATOR = ("advances an iterator", "Fetch the item outside, and pass it in as an argument.")
_THREAD = ("hands work to another thread", "Do that outside: only the calling thread is recorded.")

_HANDING_OVER = ("Thread.start", "ThreadPoolExecutor.submit", "ProcessPoolExecutor.submit")
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
_FUNCTIONS: dict[Any, tuple[str, str]] = {
    **{getattr(time, name + unit): _CLOCK for name in _CLOCKS for unit in ("", "_ns")},
    print: _OUTPUT,
    os.write: _OUTPUT,
    open: _INPUT,
    input: _INPUT,
    os.urandom: RANDOM,
}
_BACKWARD = backpropagate.__code__
_GETENV = os.getenv.__code__


def _effect_of(function: Any) -> tuple[str, str] | None:
    """What a function that is written in C does to the world."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, random.Random):
        return RANDOM
    if isinstance(owner, io.IOBase) and name.startswith(("read", "write")):
        return _INPUT if name.startswith("read") else _OUTPUT
    if owner is datetime.datetime or owner is datetime.date:
        return _CLOCK if name in ("now", "utcnow", "today") else None
    return _FUNCTIONS.get(function) if isinstance(owner, ModuleType) else None


class Observer:
    """A profile function that shows each of the user's frames to `reach` before it runs."""

    def __init__(self, name: str, reach: Reach) -> None:
        self.name = name
        self.reach = reach
        #: Whether a backward pass ran.
        self.differentiated = False
        self._aside: FrameType | None = None
        self._failure: BaseException | None = None

    def run(self, function: Callable[[], Any]) -> Any:
        before: Any = sys.getprofile()
        # The collector would run the finalizers of unrelated objects in the middle of the trace.
        collecting = gc.isenabled()
        gc.disable()
        sys.setprofile(self._event)
        try:
            result = function()
        finally:
            undisturbed = sys.getprofile() == self._event
            sys.setprofile(before if callable(before) else None)
            if before is not None and not callable(before):
                before.enable()  # cProfile, on Python 3.11
            if collecting:
                gc.enable()
        if not undisturbed:
            # An exception from a profile function removes it, and the function may have caught it.
            raise self._failure or CaptureError(
                f"{self.name} starts a profiler, which hides what it reads. Start it outside."
            )
        self.reach.follow_imports()
        if source := self.reach.iterator_named:
            raise refusal(self.name, ITERATOR, source)
        return result

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._aside is not None:
            if frame is self._aside and event == "return":
                self._aside = None
        elif event == "call" or event == "c_call":
            if origin_of(frame.f_code.co_filename) is Origin.TREADLE:
                self.differentiated |= frame.f_code is _BACKWARD
            elif self._is_watching():
                try:
                    if event == "call":
                        self._call(frame)
                    else:
                        self._c_call(frame, argument)
                except BaseException as error:
                    self._failure = error
                    raise

    def _is_watching(self) -> bool:
        """False while Treadle has stepped out of the trace, to compile or to make real tensors."""
        return mode.trace is not None

    def _call(self, frame: FrameType) -> None:
        origin = origin_of_code(frame.f_code, frame.f_globals)
        if origin is Origin.ASIDE:
            self._aside = frame
        elif frame.f_code.co_qualname in _HANDING_OVER and not origin.is_read:
            self._refuse(frame, _THREAD)
        elif origin.is_read:
            self.reach.enter(frame)
        elif frame.f_code is _GETENV:
            self.reach.add(os.environ, "os.environ")
        elif origin is Origin.REFLECTIVE and _responsible(frame):
            self.reach.reflect()

    def _c_call(self, frame: FrameType, function: Any) -> None:
        if function is next or getattr(function, "__name__", "") == "__next__":
            if self.reach.has_iterator and origin_of(frame.f_code.co_filename).is_read:
                self._refuse(frame, ITERATOR)
        elif effect := _effect_of(function):
            self._refuse(frame, effect)

    def _refuse(self, frame: FrameType | None, effect: tuple[str, str]) -> None:
        if source := _responsible(frame):
            raise refusal(self.name, effect, source)


def refusal(name: str, effect: tuple[str, str], source: Source | None) -> CaptureError:
    does, advice = effect
    return CaptureError.at(f"{name} {does}, which a replay would not do again.", advice, source)


def _responsible(frame: FrameType | None) -> Source | None:
    """The user's line on whose behalf `frame` runs, or None if it runs on Treadle's."""
    while frame is not None:
        origin = origin_of(frame.f_code.co_filename)
        if origin is Origin.TREADLE:
            return None
        if origin.is_read:
            return Source(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
