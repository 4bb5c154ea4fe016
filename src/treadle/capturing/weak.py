"""A recording must not keep a model alive. It refers to one weakly, and goes with it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, cast, final

from treadle.core.watched import Watched

_IMMUTABLE_TYPE = 1 << 8


def is_held_weakly(value: object) -> bool:
    """Whether it is a module, an optimizer or an object of the user's, which may own one."""
    cls = type(value)
    if issubclass(cls, Watched):
        return True
    if cls is FunctionType:  # a lambda or an inner function
        return "<" in cast(FunctionType, value).__qualname__
    if cls is functools.partial:
        return True
    if cls.__flags__ & _IMMUTABLE_TYPE or not cls.__weakrefoffset__ or issubclass(cls, type):
        return False
    return cls.__dictoffset__ != 0 and not str(cls.__module__).startswith("treadle.")


@final
class _Strong:
    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value


def hold(value: object) -> Callable[[], Any]:
    """A function that gives `value`, or None once that was held weakly and has died."""
    return weakref.ref(value) if is_held_weakly(value) else _Strong(value)
