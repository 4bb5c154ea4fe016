"""When two Python values are the same to a recording."""

from __future__ import annotations

import decimal
import enum
import fractions
import pathlib
import reprlib
from types import EllipsisType, MethodType, NoneType
from typing import Any

import numpy as np

from treadle.backends.base import Device
from treadle.capturing.writer import Code
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType
from treadle.ir.types import type_of

#: What is in a place that holds nothing.
ABSENT: Any = object()

#: Immutable, and the same wherever they are equal.
PLAIN = (
    *(NoneType, EllipsisType, int, float, complex, str, bytes, range, slice, frozenset),
    *(enum.Enum, decimal.Decimal, fractions.Fraction, pathlib.PurePath),
    *(np.generic, np.dtype, DType, Device),
)
_COMPARED = (*PLAIN, tuple, MethodType)


def same(x: Any, y: Any) -> bool:
    """Whether no function could tell `x` from `y`, other than by `is`."""
    if x is y:
        return True
    kind = type(x)
    if kind is not type(y):
        return False
    if issubclass(kind, tuple):
        return len(x) == len(y) and all(map(same, x, y))
    if kind is slice:
        return same((x.start, x.stop, x.step), (y.start, y.stop, y.step))
    if kind is MethodType:
        return x.__func__ is y.__func__ and x.__self__ is y.__self__
    if issubclass(kind, float | complex | np.inexact):
        return repr(x) == repr(y)  # NaN is NaN, and -0.0 is not 0.0
    return issubclass(kind, PLAIN) and bool(x == y)


def is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return issubclass(type(value), PLAIN)


def is_immutable(value: object) -> bool:
    """Whether nothing can change about it, nor about anything in it."""
    return issubclass(type(value), PLAIN) and type(value) is not frozenset


def is_traced(value: object) -> bool:
    """Whether it is a tensor that exists only in a trace."""
    return isinstance(value, Tensor) and value._array is None


def shown(value: object) -> str:
    if value is ABSENT:
        return "nothing"
    if isinstance(value, Tensor):
        return f"a tensor of {type_of(value)}"
    return reprlib.repr(value) if is_plain(value) else f"a {type(value).__name__}"


def equals(code: Code, expression: str, value: object) -> str:
    """The test that `expression` gives the same as `value`. Identity is the quick way there."""
    test = f"{expression} is {code(value)}"
    if value is None or isinstance(value, bool) or not isinstance(value, _COMPARED):
        return test
    return f"({test} or {code(same)}({expression}, {code(value)}))"
