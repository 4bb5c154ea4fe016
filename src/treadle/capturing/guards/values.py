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
#: Equal values of these can still be told apart: NaN is NaN, but -0.0 is not 0.0.
_BY_TEXT = (float, complex, range, decimal.Decimal, np.inexact, np.datetime64, np.timedelta64)


def _is_compared(kind: type) -> bool:
    """An instance of a subclass may have attributes, in which it differs from an equal one."""
    return issubclass(kind, _COMPARED) and (not kind.__dictoffset__ or kind is Device)


def same(x: Any, y: Any) -> bool:
    """Whether no function could tell `x` from `y`, other than by `is`."""
    if x is y:
        return True
    kind = type(x)
    if kind is not type(y) or not _is_compared(kind) or kind is np.void:
        return False
    if issubclass(kind, tuple | frozenset):
        return len(x) == len(y) and all(map(same, x, y))
    if kind is slice:
        return same((x.start, x.stop, x.step), (y.start, y.stop, y.step))
    if kind is MethodType:
        return x.__func__ is y.__func__ and x.__self__ is y.__self__
    return repr(x) == repr(y) if issubclass(kind, _BY_TEXT) else bool(x == y)


def is_plain(value: Any) -> bool:
    if issubclass(type(value), tuple):
        return all(map(is_plain, value))
    return issubclass(type(value), PLAIN)


def is_traced(value: Any) -> bool:
    """Whether it is a tensor that exists only in a trace."""
    return issubclass(type(value), Tensor) and value._array is None


def shown(value: Any) -> str:
    if value is ABSENT:
        return "nothing"
    if issubclass(type(value), Tensor):
        return f"a tensor of {type_of(value)}"
    return reprlib.repr(value) if is_plain(value) else f"a {type(value).__name__}"


def equals(code: Code, expression: str, value: object) -> str:
    """The test that `expression` gives the same as `value`. Identity is the quick way there."""
    if type(value) is MethodType:  # it is made anew at each access, and must not hold its object
        parts = f"{expression}.__func__ is {code(value.__func__)}"
        parts += f" and {expression}.__self__ is {code(value.__self__)}"
        return f"(type({expression}) is {code(MethodType)} and {parts})"
    test = f"{expression} is {code(value)}"
    if value is None or type(value) is bool or not _is_compared(type(value)):
        return test
    return f"({test} or {code(same)}({expression}, {code(value)}))"
