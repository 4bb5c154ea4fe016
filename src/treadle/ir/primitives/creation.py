"""Primitives without operands."""

from __future__ import annotations

from typing import Any

from treadle.ir.dtypes import BY_NUMPY, int64
from treadle.ir.op import ALWAYS, Operand, Primitive
from treadle.ir.types import TensorType, Typed

full = Primitive(
    "full",
    reference=lambda xp, *, shape, dtype, value: xp.full(shape, value, dtype.numpy),
    infer=lambda *, shape, dtype, value: TensorType(shape, dtype),
    direct=ALWAYS,
)

iota = Primitive(
    "iota",
    reference=lambda xp, *, size: xp.arange(size, dtype=xp.int64),
    infer=lambda *, size: TensorType((size,), int64),
    direct=ALWAYS,
)

#: `array` is a NumPy array that nothing else holds.
constant = Primitive(
    "constant",
    reference=lambda xp, *, array: xp.array(array),
    infer=lambda *, array: TensorType(array.shape, BY_NUMPY[array.dtype]),
    direct=ALWAYS,
)


def zeros(neighbour: Operand, like: Typed) -> Any:
    """Zeros of the type of `like`, on the device or in the graph of `neighbour`."""
    return full.beside(neighbour, shape=tuple(like.shape), dtype=like.dtype, value=0)
