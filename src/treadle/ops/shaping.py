"""Ask for shapes, and see the same elements under another one."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.core.dispatch import apply, unary
from treadle.core.tensor import Size, Tensor, not_a_tensor
from treadle.core.views import can_reshape, memoised, view_of
from treadle.ir import types
from treadle.ir.dtypes import DType
from treadle.ir.lengths import agree, larger, settled, smaller
from treadle.ir.primitives import pointwise, views
from treadle.ir.rounding import ceil_div
from treadle.ir.spans import Run, span, whole
from treadle.ir.types import Shape, ShapeError
from treadle.ops import memory_formats as formats
from treadle.ops.arguments import (
    Dims,
    as_axes,
    as_axis,
    as_dtype,
    as_int,
    as_ints,
    as_shape,
    check_tensors,
)
from treadle.ops.declaration import attach, function, method, operation
from treadle.ops.exchange import reinterpreted

# Reshaping.


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    return view_of(views.reshape, x, {"shape": shape})


@functools.lru_cache(1024)
def _resolved(name: str, shape: Shape, count: int) -> Shape:
    """`shape`, with its -1 replaced so that it has `count` elements."""
    if -1 in shape:
        position, others = shape.index(-1), -math.prod(shape)
        if others > 0 and agree(count % others, 0):
            shape = (*shape[:position], count // others, *shape[position + 1 :])
    if not agree(math.prod(shape), count) or any(size < 0 for size in shape):
        raise ShapeError(f"{name}: shape {list(shape)} is invalid for {count} elements.")
    return shape


@operation(view=True)
def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    """A view if strides can express it, or else a copy. One size may be -1."""
    wanted = as_ints("reshape", sizes if shape is None else (*sizes, shape))
    return _reshaped(input, _resolved("reshape", wanted, math.prod(input._shape)))


@method(view=True)
def _view(
    self: Tensor, *sizes: Any, size: Sequence[int] | None = None, dtype: DType | None = None
) -> Tensor:
    """As `reshape`, but never a copy. Given a dtype in place of sizes, the same bytes as that."""
    if dtype is None and len(sizes) == 1 and isinstance(sizes[0], DType):
        return reinterpreted(self, sizes[0])
    if dtype is not None:
        if sizes or size is not None:
            raise TypeError("view: expected sizes or a dtype, but got both.")
        return reinterpreted(self, as_dtype("view", dtype, self.dtype))
    wanted = as_ints("view", sizes if size is None else (*sizes, size))
    shape = _resolved("view", wanted, math.prod(self._shape))
    if not can_reshape(self, shape):
        raise ShapeError(
            f"view: no strides show a tensor of shape {list(self._shape)} and strides "
            f"{list(self._layout().strides)} as shape {list(shape)}. Use .reshape()."
        )
    return _reshaped(self, shape)


@method
def _view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view(other.shape)`"""
    if not isinstance(other, Tensor):
        raise not_a_tensor("view_as", other)
    return _view(self, other._shape)


@method
def _reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape(other.shape)`"""
    if not isinstance(other, Tensor):
        raise not_a_tensor("reshape_as", other)
    return reshape(self, other._shape)


@method
def _contiguous(self: Tensor, memory_format: formats.memory_format | None = None) -> Tensor:
    """The tensor itself if it is contiguous, or else a copy that is."""
    if memory_format is not None:
        return formats.in_format("contiguous", self, memory_format)
    return self if self.is_contiguous() else unary(pointwise.copy, self)


@operation(view=True)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Join the dimensions from `start_dim` to `end_dim` into one."""
    shape = input._shape
    start, end = as_axis("flatten", start_dim, len(shape)), as_axis("flatten", end_dim, len(shape))
    if start > end:
        raise ShapeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}.")
    return _reshaped(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@operation(view=True)
def ravel(input: Tensor) -> Tensor:
    """All elements in one dimension."""
    return _reshaped(input.contiguous(), (math.prod(input._shape),))


@operation(view=True)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split the dimension `dim` into `sizes`."""
    shape, axis = input._shape, _existing_axis("unflatten", input, dim)
    parts = _resolved("unflatten", as_ints("unflatten", (sizes,)), shape[axis])
    return _reshaped(input, (*shape[:axis], *parts, *shape[axis + 1 :]))


@operation(view=True, in_place=True)
def squeeze(input: Tensor, dim: Dims = None, *more: int) -> Tensor:
    """Drop those of the dimensions `dim`, by default of all, that have size one."""
    shape = input._shape
    if isinstance(dim, (tuple, list)) and not dim:  # here, no dimensions does not mean all
        return _reshaped(input, shape)
    axes = as_axes("squeeze", as_ints("squeeze", (dim, *more)) if more else dim, len(shape))
    kept = [size for axis, size in enumerate(shape) if axis not in axes or size != 1]
    return _reshaped(input, tuple(kept))


@operation(view=True, in_place=True)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dimension of size one at `dim`."""
    shape = input._shape
    axis = as_axis("unsqueeze", dim, len(shape) + 1)
    return _reshaped(input, (*shape[:axis], 1, *shape[axis:]))


# Reordering dimensions.


def _permuted(x: Tensor, axes: Shape) -> Tensor:
    return view_of(views.permute, x, {"axes": axes})


@operation(view=True)
def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A view with the dimensions in this order."""
    wanted = as_ints("permute", order if dims is None else (*order, dims))
    return _permuted(input, _order(wanted, len(input._shape)))


@functools.lru_cache(1024)
def _order(dims: Shape, rank: int) -> Shape:
    axes = [dim + rank if dim < 0 else dim for dim in dims]
    if sorted(axes) != list(range(rank)):
        raise ShapeError(f"permute: {list(dims)} is no order of {rank} dimensions.")
    return tuple(axes)


@operation(aliases=("swapdims",), view=True, in_place=True)
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dimensions swapped."""
    rank = len(input._shape)
    first, second = as_axis("transpose", dim0, rank), as_axis("transpose", dim1, rank)
    return _permuted(input, _swapped(first, second, rank))


@functools.cache
def _swapped(first: int, second: int, rank: int) -> Shape:
    partner = {first: second, second: first}
    return tuple(partner.get(axis, axis) for axis in range(rank))


@operation(view=True, in_place=True)
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, under NumPy's name."""
    return transpose(input, axis0, axis1)


@operation(aliases=("moveaxis",), view=True)
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with the dimensions `source` at `destination`."""
    old, new = as_ints("movedim", (source,)), as_ints("movedim", (destination,))
    return _permuted(input, _order_after_moving(old, new, len(input._shape)))


@functools.lru_cache(1024)
def _order_after_moving(source: Shape, destination: Shape, rank: int) -> Shape:
    old, new = ([as_axis("movedim", dim, rank) for dim in dims] for dims in (source, destination))
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise ShapeError(f"movedim: cannot move dimensions {list(source)} to {list(destination)}.")
    placed = dict(zip(new, old, strict=True))
    others = (axis for axis in range(rank) if axis not in old)
    return tuple(placed[i] if i in placed else next(others) for i in range(rank))


@operation(view=True, in_place=True)
def t(input: Tensor) -> Tensor:
    """A view of a matrix with rows and columns swapped."""
    if len(input._shape) > 2:
        raise ShapeError(f"t: expected at most 2 dimensions, but got shape {list(input._shape)}.")
    return _reversed(input)


@memoised
def _reversed(x: Tensor) -> Tensor:
    return _permuted(x, tuple(range(len(x._shape) - 1, -1, -1)))


@memoised
def _transposed_matrices(x: Tensor) -> Tensor:
    if len(x._shape) < 2:
        raise ShapeError(f"mT: expected at least 2 dimensions, but got shape {list(x._shape)}.")
    rank = len(x._shape)
    return _permuted(x, _swapped(rank - 2, rank - 1, rank))


attach(property(_reversed, doc="A view with the dimensions in reverse order."), "T")
attach(property(_transposed_matrices, doc="A view with the last two dimensions swapped."), "mT")


# Stretching.


@method(view=True)
def _expand(self: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    """Repeat dimensions of size one, and add leading ones, without a copy. -1 keeps a size."""
    shape = as_ints("expand", sizes if size is None else (*sizes, size))
    if any(size < 0 for size in shape):
        old = (-1,) * (len(shape) - len(self._shape)) + self._shape
        kept = [was if new == -1 else new for was, new in zip(old, shape, strict=False)]
        shape = as_shape("expand", kept)
    return view_of(views.expand, self, {"shape": shape})


@method
def _expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand(other.shape)`"""
    if not isinstance(other, Tensor):
        raise not_a_tensor("expand_as", other)
    return _expand(self, other._shape)


@operation(view=True)
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """A view that repeats dimensions of size one."""
    return _expand(input, size)


@function
def broadcast_shapes(*shapes: Any) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    given = [as_shape("broadcast_shapes", (shape,)) for shape in shapes]
    return Size(types.broadcast_shapes("broadcast_shapes", (), *given))


@function(out=False)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, all of one shape."""
    check_tensors("broadcast_tensors", *tensors)
    shape = types.broadcast_shapes("broadcast_tensors", (), *[x._shape for x in tensors])
    return tuple([x if x._shape == shape else _expand(x, shape) for x in tensors])


# Parts.


def _existing_axis(name: str, x: Tensor, dim: int) -> int:
    if not x._shape:
        raise ShapeError(f"{name}: expected a tensor with at least one dimension.")
    return as_axis(name, dim, len(x._shape))


def _part(x: Tensor, axis: int, part: int | Run) -> Tensor:
    return view_of(views.subscript, x, {"key": (*map(whole, x._shape[:axis]), part)})


@operation(view=True)
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` elements from `start` along `dim`."""
    axis = _existing_axis("narrow", input, dim)
    size, start, length = input._shape[axis], as_int("narrow", start), as_int("narrow", length)
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise ShapeError(
            f"narrow: {length} elements from {start} do not lie in a dimension of size {size}."
        )
    return _part(input, axis, span(first, length))


@operation(view=True)
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of position `index` along `dim`, without that dimension."""
    axis = _existing_axis("select", input, dim)
    size, index = input._shape[axis], as_int("select", index)
    if not -size <= index < size:
        raise IndexError(f"select: index {index} is out of range for a dimension of size {size}.")
    return _part(input, axis, index + size if index < 0 else index)


@function(view=True, aliases=("unsafe_split",))
def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of the given sizes along `dim`; or all of one size, but for a shorter last one."""
    axis = _existing_axis("split", tensor, dim)
    total = tensor._shape[axis]
    if isinstance(split_size_or_sections, (tuple, list)):
        sizes = as_shape("split", (split_size_or_sections,))
    else:
        size = as_int("split", split_size_or_sections)
        if size < (1 if total else 0):
            raise ShapeError(f"split: cannot cut {total} elements into pieces of {size}.")
        count = settled(ceil_div(total, size)) - 1 if total else 0
        sizes = (*[size] * count, total - size * count)
    return apply(views.split, (tensor,), {"axis": axis, "sizes": sizes})


@method(view=True, aliases=("unsafe_split",))
def _split(self: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive parts along `dim`, of one size or of the given sizes."""
    return split(self, split_size, dim)


@operation(view=True, aliases=("unsafe_chunk",))
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views of equal size along `dim`, but for a shorter last one."""
    if as_int("chunk", chunks) < 1:
        raise ShapeError(f"chunk: expected at least one chunk, but got {chunks}.")
    total = input._shape[_existing_axis("chunk", input, dim)]
    return split(input, ceil_div(total, chunks) if total else [0] * chunks, dim)


@operation(view=True)
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """The views at each position of `dim`, without that dimension."""
    shape, axis = input._shape, _existing_axis("unbind", input, dim)
    if not (input.requires_grad and shape[axis]):
        return tuple([_part(input, axis, i) for i in range(shape[axis])])
    # One split gathers all the gradients at once.
    rest = (*shape[:axis], *shape[axis + 1 :])
    return tuple([_reshaped(part, rest) for part in split(input, 1, axis)])


@method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    if not self._shape:
        raise TypeError("iteration over a tensor without dimensions")
    return iter(unbind(self))


@operation(view=True)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view, as its last dimension, of the elements at `dim2 == dim1 + offset`."""
    offset = as_int("diagonal", offset)
    rank = len(input._shape)
    axes = as_axis("diagonal", dim1, rank), as_axis("diagonal", dim2, rank)
    matrices = input if axes == (rank - 2, rank - 1) else movedim(input, (dim1, dim2), (-2, -1))
    *batch, height, width = matrices._shape
    if offset or height != width:
        top, left = max(-offset, 0), max(offset, 0)
        side = larger(0, smaller(height - top, width - left))
        key = (*map(whole, batch), span(top, side), span(left, side))
        matrices = view_of(views.subscript, matrices, {"key": key})
    return view_of(views.diagonal, matrices, {})
