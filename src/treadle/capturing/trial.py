"""For a caller that runs a function eagerly if it cannot be captured, and wants no effect twice."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

from treadle.capturing.function import Captured
from treadle.capturing.guards.effects import Effect
from treadle.capturing.guards.facts import Untouched
from treadle.capturing.guards.observer import Observer
from treadle.capturing.guards.reach import Reach
from treadle.core.errors import CaptureError
from treadle.ir.graph import Source


def capture_harmlessly(function: Callable[..., Any]) -> Captured:
    """Like `capture`, but a refused call has taken nothing from an iterator."""
    captured = Captured(function)
    captured._subject.spares_iterators = True
    return captured


@final
class _Spectator(Observer):
    """Notes the first thing that an observer would have stopped, and lets it happen."""

    objection: CaptureError | None = None

    def _is_watching(self) -> bool:
        return True

    def _refuse(self, effect: Effect, source: Source | None) -> None:
        if source and not self.objection:
            self.objection = effect.refusal(self.name, source)


def is_observed() -> bool:
    """Whether the caller runs inside a trace or a trial."""
    return isinstance(getattr(sys.getprofile(), "__self__", None), Observer)


def run_trial(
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
    for fact in reach.ledger:
        if isinstance(fact, Untouched) and not fact.holds():
            return results[0], fact.effect.refusal(name, fact.source)
    return results[0], spectator.objection
