"""For a caller that runs a function eagerly if it cannot be captured, and wants no effect twice."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.capturing.guards.dependencies import Dependencies
from treadle.capturing.guards.observer import Observer
from treadle.core.errors import CaptureError


def run_trial(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, CaptureError | None]:
    """The result of an eager call, and the first of its effects outside of Python's objects."""
    dependencies = Dependencies(name)
    objections: list[CaptureError] = []
    dependencies.objections = objections
    dependencies.add((function, *args, *kwargs.values()), name)
    observer = Observer(dependencies, is_tracing=False)
    observer.expect(function, args, kwargs)
    result = observer.run(lambda: function(*args, **kwargs))
    return result, next(iter(objections), None)
