"""See which Python code runs during a trace, and stop what no replay could do again."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from treadle.capturing.guards.effects import ITERATOR, THREAD, Effect, effect_of
from treadle.capturing.guards.origin import Origin, origin_of, origin_of_code, responsible
from treadle.capturing.guards.reach import Reach
from treadle.core.engine import backpropagate
from treadle.core.errors import CaptureError
from treadle.core.mode import mode
from treadle.ir.graph import Source

_HANDING_OVER = ("Thread.start", "ThreadPoolExecutor.submit", "ProcessPoolExecutor.submit")
_BACKWARD = backpropagate.__code__
_GETENV = os.getenv.__code__


class Observer:
    """A profile function that shows each of the user's frames to `reach` before it runs.

    A loop takes items from an iterator unseen, and none can be put back. With `spares_iterators`
    the trace therefore stops as soon as an iterator is in reach.
    """

    def __init__(self, name: str, reach: Reach, spares_iterators: bool = False) -> None:
        self.name = name
        self.reach = reach
        self.spares_iterators = spares_iterators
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
        self._refuse_what_is_in_reach(None)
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
            self._refuse(THREAD, responsible(frame))
        elif origin.is_read:
            self.reach.enter(frame)
            self._refuse_what_is_in_reach(responsible(frame))
        elif frame.f_code is _GETENV:
            self.reach.add(os.environ, "os.environ")
        elif origin is Origin.REFLECTIVE and responsible(frame):
            self.reach.reflect()

    def _c_call(self, frame: FrameType, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if function is next or name == "__next__":
            if self.reach.has_iterator and origin_of(frame.f_code.co_filename).is_read:
                self._refuse(ITERATOR, responsible(frame))
        elif isinstance(owner, str) and name in ("format", "format_map"):
            if responsible(frame):
                self.reach.follow_format(owner)
        elif effect := effect_of(function):
            self._refuse(effect, responsible(frame))

    def _refuse_what_is_in_reach(self, source: Source | None) -> None:
        if self.reach.objection:
            self._refuse(*self.reach.objection)
        elif self.reach.has_iterator and self.spares_iterators:
            self._refuse(ITERATOR, source)

    def _refuse(self, effect: Effect, source: Source | None) -> None:
        if source:
            raise effect.refusal(self.name, source)
