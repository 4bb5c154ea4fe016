"""Primitives without operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.ir.dtypes import BY_NUMPY, DType, int64
from treadle.ir.lengths import is_counted
from treadle.ir.op import ALWAYS, THREADED_COPY, Operand, Primitive
from treadle.ir.types import Array, Scalar, Shape, TensorType, Typed


def _full(xp: Any, *, shape: Shape, dtype: DType, value: Scalar) -> Array:
    if type(value) is int and value == 0:
        return xp.zeros(shape, dtype.numpy)  # a fifth of the time, and many rules begin with zeros
    return xp.full(shape, value, dtype.numpy)


full = Primitive(
    "full",
    reference=_full,
    infer=lambda *, shape, dtype, value: TensorType(shape, dtype),
    direct=THREADED_COPY,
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

#: A constant that follows from sizes: `function(*arguments)`, a NumPy array that takes `shape`.
table = Primitive(
    "table",
    reference=lambda xp, *, function, arguments, shape, dtype: xp.array(
        function(*arguments), dtype.numpy, order="C"
    ).reshape(shape),
    infer=lambda *, function, arguments, shape, dtype: TensorType(shape, dtype),
    direct=ALWAYS,
)


def tabulated(
    neighbour: Operand, like: Typed, function: Callable[..., Array], *arguments: Any
) -> Any:
    """`function(*arguments)`, which is called again for other lengths among them."""
    for size in filter(is_counted, arguments):
        raise size.symbols.refusal("This needs a length that depends on the values of a tensor.")
    settings = {"function": function, "arguments": arguments}
    return table.beside(neighbour, shape=tuple(like.shape), dtype=like.dtype, **settings)


def zeros(neighbour: Operand, like: Typed) -> Any:
    """Zeros of the type of `like`, on the device or in the graph of `neighbour`."""
    return full.beside(neighbour, shape=tuple(like.shape), dtype=like.dtype, value=0)
