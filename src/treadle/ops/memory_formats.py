"""The order in which the dimensions of a tensor lie in memory."""

from __future__ import annotations

import enum

from treadle.core.tensor import Tensor
from treadle.ir.primitives.pointwise import copy
from treadle.ir.primitives.views import inverse, permute
from treadle.ir.types import Shape, ShapeError

__all__ = [
    "channels_last",
    "channels_last_3d",
    "contiguous_format",
    "layout",
    "memory_format",
    "preserve_format",
    "strided",
]


class _Constant(enum.Enum):
    def __repr__(self) -> str:
        return f"treadle.{self.name}"

    __str__ = __repr__


class layout(_Constant):
    """How a tensor is stored. All are dense."""

    strided = enum.auto()


class memory_format(_Constant):
    """What `memory_format=` takes. It changes strides, and never values."""

    contiguous_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()
    preserve_format = enum.auto()


strided = layout.strided
contiguous_format = memory_format.contiguous_format
channels_last = memory_format.channels_last
channels_last_3d = memory_format.channels_last_3d
preserve_format = memory_format.preserve_format

#: The dimensions from the outermost in memory to the innermost.
_ORDERS = {channels_last: (0, 2, 3, 1), channels_last_3d: (0, 2, 3, 4, 1)}


def _order(name: str, x: Tensor, wanted: memory_format) -> Shape:
    if not isinstance(wanted, memory_format):
        raise TypeError(
            f"{name}: expected a memory format such as treadle.channels_last, but got {wanted!r}."
        )
    return _ORDERS.get(wanted, tuple(range(len(x._shape))))


def has_format(name: str, x: Tensor, wanted: memory_format) -> bool:
    """Whether the elements of `x` lie in that order, without gaps."""
    order = _order(name, x, wanted)
    return len(order) == len(x._shape) and permute.layout(x._layout(), axes=order).is_contiguous  # type: ignore[union-attr]


def in_format(name: str, x: Tensor, wanted: memory_format, *, is_new: bool = False) -> Tensor:
    """`x` itself if it lies so, or else a copy that does. A leaf that `is_new` stays a leaf."""
    if wanted is preserve_format or has_format(name, x, wanted):
        return x
    order = _order(name, x, wanted)
    if len(order) != len(x._shape):
        raise ShapeError(
            f"{name}: {wanted} needs {len(order)} dimensions, but got shape {list(x._shape)}."
        )
    result: Tensor = permute(copy(permute(x, axes=order)), axes=inverse(order))
    if result.requires_grad and not (is_new and x.is_leaf):
        return result
    return result._as(Tensor, is_new and x.requires_grad)
