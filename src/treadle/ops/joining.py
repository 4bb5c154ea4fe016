"""Copy elements into a new arrangement."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from treadle.core.dispatch import apply, unary
from treadle.core.tensor import Tensor
from treadle.core.views import view_of
from treadle.ir.primitives import pointwise, views
from treadle.ir.types import Shape, ShapeError
from treadle.ops.arguments import as_axes, as_axis, as_ints, as_shape, check_tensors
from treadle.ops.declaration import function, method, operation
from treadle.ops.promotion import promote_types, to_dtype


def _in_one_dtype(name: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Unlike in `promote`, tensors without dimensions have as much say as the others."""
    if not isinstance(tensors, (tuple, list)):
        raise TypeError(f"{name}: expected a list of tensors, but got {type(tensors).__name__}.")
    if not tensors:
        raise ShapeError(f"{name}: expected at least one tensor.")
    for x in tensors:
        if not isinstance(x, Tensor) or x.dtype is not tensors[0].dtype:
            check_tensors(name, *tensors)
            dtype = functools.reduce(promote_types, {x.dtype for x in tensors})
            return [to_dtype(x, dtype) for x in tensors]
    return tensors


@function(aliases=("concat", "concatenate"))
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join along an existing dimension. Empty vectors are passed over, whatever the others are."""
    return _joined(_in_one_dtype("cat", tensors), dim)


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    for part in parts:
        if part._shape == (0,):
            parts = [x for x in parts if x._shape != (0,)] or parts
            break
    if not parts[0]._shape:
        raise ShapeError("cat: tensors without dimensions cannot be joined. Use stack.")
    return apply(views.concat, parts, {"axis": as_axis("cat", dim, len(parts[0]._shape))})


@function
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    parts = _in_one_dtype("stack", tensors)
    shape = parts[0]._shape
    for i, part in enumerate(parts):
        if part._shape != shape:
            raise ShapeError(
                f"stack: expected equal shapes, but tensor 0 has {list(shape)} and tensor {i} has "
                f"{list(part._shape)}."
            )
    return apply(views.stack, tuple(parts), {"axis": as_axis("stack", dim, len(shape) + 1)})


def _with_rank(tensors: Sequence[Tensor], rank: int) -> list[Tensor]:
    parts = []
    for x in tensors:
        while len(x._shape) < rank:
            x = x.unsqueeze(0)
        parts.append(x)
    return parts


@function
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 1, or vectors end to end."""
    parts = _with_rank(_in_one_dtype("hstack", tensors), 1)
    return _joined(parts, 0 if len(parts[0]._shape) == 1 else 1)


@function
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 0, with vectors as rows."""
    return _joined(_with_rank(_in_one_dtype("vstack", tensors), 2), 0)


@method
def _repeat(self: Tensor, *times: Any, repeats: Sequence[int] | None = None) -> Tensor:
    """Copies of the whole tensor, so many along each dimension."""
    counts = as_shape("repeat", times if repeats is None else (*times, repeats))
    if len(counts) < len(self._shape):
        raise ShapeError(f"repeat: got {len(counts)} counts for shape {list(self._shape)}.")
    pairs = list(zip(counts, (1,) * (len(counts) - len(self._shape)) + self._shape, strict=True))
    spaced = self.view(tuple([n for _, size in pairs for n in (1, size)]))
    copies = spaced.expand(tuple([n for pair in pairs for n in pair])).clone()
    return copies.view(tuple(map(math.prod, pairs)))


@operation
def tile(input: Tensor, *dims: Any) -> Tensor:
    """Repeat the whole tensor along each dimension."""
    counts = as_shape("tile", dims)
    return _repeat(input, (1,) * (len(input._shape) - len(counts)) + counts)


@operation
def flip(input: Tensor, *axes: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A copy in reverse order along `dims`."""
    wanted = as_ints("flip", axes if dims is None else (*axes, dims))
    key = _flipping_key(input._shape, wanted)
    return unary(pointwise.copy, view_of(views.subscript, input, {"key": key}))


@functools.lru_cache(1024)
def _flipping_key(shape: Shape, dims: Shape) -> views.Key:
    flipped = as_axes("flip", dims, len(shape)) if dims else ()
    return tuple(range(n - 1, -1, -1) if i in flipped else range(n) for i, n in enumerate(shape))


@operation
def roll(input: Tensor, shifts: int | Sequence[int], dims: Any = None) -> Tensor:
    """Move elements up by `shifts`, around the ends. Without `dims`, in the flattened tensor."""
    if dims is None or not input._shape:
        return roll(input.flatten(), shifts, 0).reshape(input._shape)
    amounts, axes = as_ints("roll", (shifts,)), as_ints("roll", (dims,))
    if not amounts or len(amounts) != len(axes):
        raise ShapeError(f"roll: got {len(amounts)} shifts for {len(axes)} dimensions.")
    for amount, dim in zip(amounts, axes, strict=True):
        axis = as_axis("roll", dim, len(input._shape))
        size = input._shape[axis]
        moved = amount % (size or 1)
        head, tail = input.split((size - moved, moved), axis)
        input = apply(views.concat, (tail, head), {"axis": axis})
    return input
