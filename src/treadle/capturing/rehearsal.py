"""Run a function eagerly, and see whether it does something that a trace could not take back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, final

from treadle.capturing.facts import Probe
from treadle.capturing.observer import ITERATOR, RANDOM, Observer, refusal
from treadle.capturing.reach import HOST_RANDOM, Reach
from treadle.core.errors import CaptureError


@final
class _Spectator(Observer):
    """Notes the first thing that an observer would have stopped, and lets it happen."""

    objection: CaptureError | None = None

    def _is_watching(self) -> bool:
        return True

    def _refuse(self, frame: FrameType | None, effect: tuple[str, str]) -> None:
        try:
            super()._refuse(frame, effect)
        except CaptureError as error:
            self.objection = self.objection or error


def is_observed() -> bool:
    """Whether the caller runs inside a trace or a rehearsal."""
    return isinstance(getattr(sys.getprofile(), "__self__", None), Observer)


def rehearse(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, CaptureError | None]:
    """The result of an eager call, and the first of its effects outside of Python's objects."""
    reach, results = Reach(), []
    reach.add((function, *args, *kwargs.values()), name)
    spectator = _Spectator(name, reach)
    try:
        spectator.run(lambda: results.append(function(*args, **kwargs)))
    except CaptureError as error:
        if not results:
            raise
        return results[0], error
    for fact in reach.facts.values():
        if isinstance(fact, Probe) and not fact.guards and not fact.holds():
            effect = RANDOM if fact.label == HOST_RANDOM else ITERATOR
            return results[0], refusal(name, effect, fact.source)
    return results[0], spectator.objection
