"""Order elements. First the positions are found, and then a `gather` takes the values there."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, overload

from treadle.core.composite import composite
from treadle.core.dispatch import apply
from treadle.core.tensor import Tensor, wrap
from treadle.ir.primitives import ordering
from treadle.ir.primitives.counting import distinct, unique_parts
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.indexing import gather, scatter
from treadle.ir.primitives.ordering import is_few_of_many, is_short, order, ranked
from treadle.ir.primitives.pointwise import where
from treadle.ir.spans import Run, span, whole
from treadle.ir.types import ShapeError, TensorType
from treadle.ops.arguments import as_axis, as_int, check_floating
from treadle.ops.counted import can_count, counted, values_for_shape
from treadle.ops.declaration import operation
from treadle.ops.joining import cat
from treadle.ops.promotion import to_dtype, widened


class Ranked(NamedTuple):
    """Elements that were chosen by their order, and where they were found."""

    values: Tensor
    indices: Tensor

    def __repr__(self) -> str:
        return f"Ranked(\nvalues={self.values!r},\nindices={self.indices!r})"


def placed(grad: Tensor, indices: Tensor, types: tuple[TensorType], axis: int) -> Tensor:
    """The gradient of values that were taken at distinct `indices`, with or without their axis."""
    if len(indices._shape) < len(types[0].shape):
        grad, indices = grad.unsqueeze(axis), indices.unsqueeze(axis)
    return scatter(zeros(grad, types[0]), indices, grad, axis=axis)


@composite(vjp=placed, results=("values", "indices"))
def _sort(x: Tensor, *, axis: int, descending: bool, ranks: Run) -> tuple[Tensor, Tensor]:
    indices = order(x, axis=axis, descending=descending, ranks=ranks)
    return gather(x, indices, axis=axis), indices


def _ranked(x: Tensor, axis: int, descending: bool, count: int) -> Ranked:
    """The first `count` elements of the order."""
    params = {"axis": axis, "descending": bool(descending), "ranks": whole(count)}
    if is_short(x._shape, axis) or is_few_of_many(x._shape, axis, whole(count)):
        return Ranked(*apply(_sort, (x,), params))
    # The host does all of the work, so a program for each new shape would gain nothing.
    indices = apply(ranked, (x,), params)
    return Ranked(apply(gather, (x, indices), {"axis": axis}), indices)


def _alone(x: Tensor) -> Ranked:
    """The order of a tensor without dimensions."""
    return Ranked(x.clone(), x.new_zeros((), dtype=int))


@operation
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True
) -> Tensor:
    """The positions that sort `dim`. NaN is the greatest value. The order is always stable."""
    axis = as_axis("argsort", dim, len(input._shape))
    if not input._shape:
        return _alone(input).indices
    size = input._shape[axis]
    if is_short(input._shape, axis):
        return _ranked(input._alias(), axis, descending, size).indices
    return ranked(input, axis=axis, descending=bool(descending), ranks=whole(size))


@operation
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Ranked:
    """`(values, indices)`, sorted along `dim` as `argsort` does."""
    axis = as_axis("sort", dim, len(input._shape))
    if not input._shape:
        return _alone(input)
    return _ranked(input, axis, descending, input._shape[axis])


@operation
def msort(input: Tensor) -> Tensor:
    """The values sorted along the first dimension."""
    return sort(input, 0).values


@operation
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    """`(values, indices)` of the `k` largest, or smallest, along `dim`. They are always sorted."""
    axis, k = as_axis("topk", dim, len(input._shape)), as_int("topk", k)
    size = input._shape[axis] if input._shape else 1
    if not 0 <= k <= size:
        raise ShapeError(f"topk: cannot take {k} elements from a dimension of size {size}.")
    if not input._shape:
        return _alone(input)
    return _ranked(input, axis, largest, k)


@composite(vjp=placed, results=("values", "indices"))
def _median(x: Tensor, *, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    rank = (x._shape[axis] - 1) // 2
    indices = order(x, axis=axis, descending=False, ranks=span(rank, 1))
    if x.dtype.is_floating_point:
        has_nan, first_nan = (x != x).max(axis, keepdim=True)
        indices = where(has_nan, first_nan, indices)
    values = gather(x, indices, axis=axis)
    return (values, indices) if keepdim else (values.squeeze(axis), indices.squeeze(axis))


@overload
def median(input: Tensor, dim: None = None) -> Tensor: ...
@overload
def median(input: Tensor, dim: int, keepdim: bool = False) -> Ranked: ...
@operation
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the middle values, or NaN if there is one; with `dim`, `(values, indices)`.

    Without `dim`, equal values share the gradient.
    """
    if dim is None:
        if 0 in input._shape:
            check_floating("median of no elements", input)
            return input.sum() * math.nan
        return apply(ordering.median, (input,), {})
    axis = as_axis("median", dim, len(input._shape))
    if not input._shape:
        return _alone(input)
    if input._shape[axis] == 0:
        raise IndexError(f"median: dimension {dim} of shape {list(input._shape)} has no elements.")
    return Ranked(*apply(_median, (input,), {"axis": axis, "keepdim": bool(keepdim)}))


@operation
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, always in ascending order; without history.

    Args:
        return_inverse: also where each element or slice of `input` is found among them.
        return_counts: also how often each occurs.
    """
    x, backend = widened(input._alias()), input._storage.backend
    axis = None if dim is None or not input._shape else as_axis("unique", dim, len(input._shape))
    options: dict[str, Any] = {"axis": axis, "with_inverse": bool(return_inverse)}
    if can_count(x):
        found = counted(distinct, x, x.numel() if axis is None else x._shape[axis], **options)
    else:
        advice = "Keep the shape: sort, and mark where neighbours differ with s[1:] != s[:-1]."
        arrays = unique_parts(backend.xp, values_for_shape(x, "unique()", advice), **options)
        found = [wrap(backend.xp.asarray(array, order="C"), backend) for array in arrays]
    values, *others = found if return_counts else found[:-1]
    values = to_dtype(values, input.dtype)
    return (values, *others) if others else values


@operation
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """As `unique`, but only neighbours that are equal are merged, and the order stays."""
    x = input.detach().flatten() if dim is None or not input._shape else input.detach()
    axis = as_axis("unique_consecutive", dim or 0, len(x._shape))
    size, slices = x._shape[axis], x.movedim(axis, 0)
    differs = (slices[1:] != slices[:-1]).any(tuple(range(1, len(x._shape))))
    is_first = cat([differs.new_ones(min(size, 1)), differs])
    (starts,) = is_first.nonzero(as_tuple=True)
    found = [x.index_select(axis, starts)]
    if return_inverse:
        found.append((is_first.cumsum(0) - 1).view(input._shape if dim is None else size))
    if return_counts:
        found.append(starts.diff(append=starts.new_full((1,), size)))
    return tuple(found) if len(found) > 1 else found[0]
