"""Reduce the elements that an index sends to one place, as graph networks do with messages."""

from __future__ import annotations

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import bool_
from treadle.ir.op import SMALL
from treadle.ir.primitives import indexing
from treadle.ir.primitives.selection import along, check_range
from treadle.ir.primitives.views import expand, overwrite, subscript
from treadle.ir.types import DTypeError, ShapeError
from treadle.ops.arguments import as_axis, check_tensors
from treadle.ops.declaration import operation
from treadle.ops.indexing import as_index, as_index_vector
from treadle.ops.promotion import integer_range, to_dtype, widened
from treadle.ops.scattering import check_index_shape, check_slices, reach, source_for

_SCATTERS = {
    "sum": indexing.scatter_add,
    "mean": indexing.scatter_add,
    "prod": indexing.scatter_mul,
    "amax": indexing.scatter_max,
    "amin": indexing.scatter_min,
}


def _neutral(x: Tensor, reduce: str) -> float:
    """The value that changes nothing in a reduction."""
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if x.dtype.is_floating_point:
        return float("-inf" if reduce == "amax" else "inf")
    values = range(2) if x.dtype is bool_ else integer_range(x.dtype)
    return values[0 if reduce == "amax" else -1]


@composite()
def _reduced(
    x: Tensor, index: Tensor, source: Tensor, *, name: str, axis: int, reduce: str, with_self: bool
) -> Tensor:
    """`index` has the rank of `source`, and broadcasts against it."""
    check_range(x._shape, (index,), along(axis, name))
    key = reach(x._shape, source, axis)
    part = widened(subscript(x, key=key))
    start = part
    if reduce == "mean" or not with_self:
        # An index that only stretches over the features is counted once for them all.
        shape = (*index._shape[:axis], x._shape[axis], *index._shape[axis + 1 :])
        ones = expand(index.new_ones(()), shape=index._shape)
        counts = indexing.scatter_add(index.new_zeros(shape), index, ones, axis=axis)
        if not with_self:
            start = part.masked_fill(counts > 0, _neutral(x, reduce))
    result = _SCATTERS[reduce](start, index, widened(source), axis=axis)
    if reduce == "mean":
        terms = counts + 1 if with_self else counts.clamp(min=1)
        result = result / to_dtype(terms, result.dtype) if x.dtype.is_inexact else result // terms
    result = to_dtype(result, x.dtype)
    return result if result._shape == x._shape else overwrite(x, result, key=key)


def _reduce(
    name: str, x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, with_self: bool
) -> Tensor:
    if reduce not in _SCATTERS:
        raise RuntimeError(f"{name}: expected reduce in {list(_SCATTERS)}, but got {reduce!r}.")
    if reduce == "mean" and x.dtype is bool_:
        raise DTypeError(f"{name}: bool has no mean.")
    if 0 in source._shape:
        return x.clone()
    target = x if x._shape else x.view(1)
    if not target._shape[axis]:
        raise ShapeError(f"{name}: dimension {axis} has size 0, so no index fits it.")
    options = {"name": name, "axis": axis, "reduce": reduce, "with_self": bool(with_self)}
    result = _reduced.call((target, index, source), options)
    return result if x._shape else result.view(())


def _unexpanded(index: Tensor, axis: int) -> Tensor:
    """`index` without the repeats of `expand_as`, so that a kernel sees that whole rows move."""
    if not index._chain or (index._array is not None and index._array.size <= SMALL):
        return index
    steps = enumerate(index.stride())
    return index[tuple([slice(None if step or i == axis else 1) for i, step in steps])]


@operation(in_place=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """A copy in which, for `dim=0`, `out[index[i, j], j]` takes in `src[i, j]`.

    Args:
        reduce: "sum", "prod", "mean", "amax" or "amin". Ties share the gradient evenly.
        include_self: whether the old value counts, at the places that the index reaches.
    """
    name = "scatter_reduce"
    check_tensors(name, src)
    axis, index = as_axis(name, dim, len(input._shape)), as_index(name, index)
    index = index if index._shape else index.view(1)
    if 0 in index._shape:
        return _reduce(name, input, axis, index, index, reduce, include_self)
    check_index_shape(name, input if input._shape else input.view(1), index, axis)
    source = source_for(name, input, index, src)
    return _reduce(name, input, axis, _unexpanded(index, axis), source, reduce, include_self)


@operation(in_place=True)
def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """As `scatter_reduce`, for whole slices: for `dim=0`, `out[index[i]]` takes in `source[i]`."""
    name = "index_reduce"
    check_tensors(name, source)
    axis, index = as_axis(name, dim, len(input._shape)), as_index_vector(name, index)
    source = source if source._shape else source.view(1)
    check_slices(name, input if input._shape else input.view(1), index, source, axis)
    index = index.view((1,) * axis + index._shape + (1,) * (len(source._shape) - 1 - axis))
    return _reduce(name, input, axis, index, source, reduce, include_self)
