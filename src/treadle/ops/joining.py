"""Copy elements into a new arrangement."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from treadle.core.dispatch import apply, unary
from treadle.core.tensor import Tensor
from treadle.core.views import view_of
from treadle.ir.callers import any_length
from treadle.ir.primitives import pointwise, views
from treadle.ir.spans import backward, whole
from treadle.ir.types import Shape, ShapeError
from treadle.ops.arguments import as_axes, as_axis, as_ints, as_shape, check_tensors
from treadle.ops.creation import empty, meshgrid
from treadle.ops.declaration import function, method, named, operation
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


@any_length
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


def _at_least(x: Tensor, rank: int) -> Tensor:
    """A vector becomes a row, and a matrix gets a third dimension at its end."""
    shape = x._shape
    if len(shape) >= rank:
        return x
    return x.view(((1, 1, *shape)[-2:] + (1,) * (rank - 2))[-rank:])


def _declare_at_least(rank: int) -> None:
    def body(*tensors: Any) -> Any:
        is_listed = len(tensors) == 1 and isinstance(tensors[0], tuple | list)
        given = tensors[0] if is_listed else tensors
        check_tensors(body.__name__, *given)
        found = tuple([_at_least(x, rank) for x in given])
        return found[0] if len(tensors) == 1 and not is_listed else found

    doc = f"A view of the tensor, or of each, that has at least {rank} dimensions."
    function(named(body, f"atleast_{rank}d", doc), out=False)


for _rank in (1, 2, 3):
    _declare_at_least(_rank)


@function
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 1, or vectors end to end."""
    parts = [_at_least(x, 1) for x in _in_one_dtype("hstack", tensors)]
    return _joined(parts, 0 if len(parts[0]._shape) == 1 else 1)


@function(aliases=("row_stack",))
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 0, with vectors as rows."""
    return _joined([_at_least(x, 2) for x in _in_one_dtype("vstack", tensors)], 0)


@function
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 2, with matrices as layers."""
    return _joined([_at_least(x, 3) for x in _in_one_dtype("dstack", tensors)], 2)


@function
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 1, with vectors as columns."""
    parts = _in_one_dtype("column_stack", tensors)
    return _joined([x if len(x._shape) > 1 else x.view(x.numel(), 1) for x in parts], 1)


@function
def block_diag(*tensors: Tensor) -> Tensor:
    """The matrix that has these matrices along its diagonal, and zeros elsewhere."""
    if not tensors:
        return empty(1, 0)
    blocks = [_at_least(x, 2) for x in _in_one_dtype("block_diag", tensors)]
    if any(len(x._shape) > 2 for x in blocks):
        raise ShapeError("block_diag: expected tensors of at most 2 dimensions.")
    rows, left, width = [], 0, sum(x._shape[1] for x in blocks)
    for x in blocks:
        height, own = x._shape
        margins = x.new_zeros(height, left), x.new_zeros(height, width - left - own)
        rows.append(_joined([margins[0], x, margins[1]], 1))
        left += own
    return _joined(rows, 0)


@function
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to choose one element from every vector."""
    grids = meshgrid(*tensors)
    return grids[0] if len(grids) == 1 else stack([grid.flatten() for grid in grids], 1)


@function
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose `r` elements of a vector, in the order of `itertools`."""
    if len(input._shape) != 1 or r < 0:
        raise ShapeError(
            f"combinations: expected a vector and r >= 0, but got {list(input._shape)} and {r}."
        )
    if not r:
        return input[:0].clone()
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    chosen = list(itertools.chain.from_iterable(choose(range(len(input)), r)))
    return input[input.new_tensor(chosen, dtype=int)].view(len(chosen) // r, r)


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


@operation
def fliplr(input: Tensor) -> Tensor:
    """A copy with the columns in reverse order."""
    return flip(input, 1)


@operation
def flipud(input: Tensor) -> Tensor:
    """A copy with the rows in reverse order."""
    return flip(input, 0)


@operation
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """A copy after `k` quarter turns from the first of `dims` towards the second."""
    if len(as_axes("rot90", dims, len(input._shape))) != 2 or len(dims) != 2:
        raise ShapeError(f"rot90: expected two dimensions of the tensor, but got {list(dims)}.")
    first, second = dims
    turned = input.transpose(first, second) if k % 2 else input
    return flip(turned, [(), (first,), dims, (second,)][k % 4])


@functools.lru_cache(1024)
def _flipping_key(shape: Shape, dims: Shape) -> views.Key:
    flipped = as_axes("flip", dims, len(shape)) if dims else ()
    return tuple(backward(n) if i in flipped else whole(n) for i, n in enumerate(shape))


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
