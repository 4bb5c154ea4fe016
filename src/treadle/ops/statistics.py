"""Moments, quantiles, and reductions that pass over NaN."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, overload

from treadle.core.composite import composite
from treadle.core.dispatch import unary
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float64
from treadle.ir.primitives import reductions
from treadle.ir.primitives.control import check
from treadle.ir.primitives.elementary import without_nan
from treadle.ir.primitives.indexing import gather
from treadle.ir.primitives.ordering import order
from treadle.ir.primitives.pointwise import where
from treadle.ir.types import Shape, ShapeError, broadcast_shapes
from treadle.ops.arguments import (
    Dims,
    DTypeLike,
    as_axes,
    as_axis,
    as_dtype,
    as_int,
    as_number,
    as_shape,
    check_floating,
    check_tensors,
)
from treadle.ops.declaration import function, method, operation
from treadle.ops.joining import cat
from treadle.ops.promotion import to_dtype, to_floating, widened
from treadle.ops.reductions import spread
from treadle.ops.sorting import Ranked, placed


@function
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    variance = spread("var", input, dim, unbiased, keepdim, correction)
    return variance, input.mean(None if isinstance(dim, bool) else dim, keepdim)


@function
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    deviation = spread("std", input, dim, unbiased, keepdim, correction)
    return deviation, input.mean(None if isinstance(dim, bool) else dim, keepdim)


class MinMax(NamedTuple):
    """The result of `aminmax`."""

    min: Tensor
    max: Tensor


@operation
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinMax:
    """`amin` and `amax`."""
    return MinMax(input.amin(dim, keepdim), input.amax(dim, keepdim))


@method
def _sum_to_size(self: Tensor, *size: Any) -> Tensor:
    """Undo broadcasting: add up the copies that stretching `size` to this shape would make."""
    shape = as_shape("sum_to_size", size)
    if broadcast_shapes("sum_to_size", shape, self._shape) != self._shape:
        raise ShapeError(f"sum_to_size: {list(shape)} does not stretch to {list(self._shape)}.")
    return reductions.sum_to(self, shape)


@operation(autocast="widen on cuda")
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of `input - other`."""
    return (input - other).norm(p)


@operation(in_place=True, autocast="widen on cuda")
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose `p`-norm exceeds `maxnorm`."""
    if len(input._shape) < 2 or p <= 0 or maxnorm < 0:
        raise RuntimeError(
            "renorm: expected at least 2 dimensions, p > 0 and maxnorm >= 0, but got shape "
            f"{list(input._shape)}, {p} and {maxnorm}."
        )
    axis = as_axis("renorm", dim, len(input._shape))
    norms = input.norm(p, [i for i in range(len(input._shape)) if i != axis], keepdim=True)
    is_long = norms > maxnorm
    return input * where(is_long, maxnorm / (where(is_long, norms, 1) + 1e-7), 1)


def _weights(name: str, weights: Tensor, x: Tensor) -> Tensor:
    check_tensors("cov", weights)
    if len(weights._shape) > 1 or weights.numel() != x._shape[1]:
        raise ShapeError(f"cov: expected {x._shape[1]} {name}, but got {list(weights._shape)}.")
    check((weights < 0).any(), error=RuntimeError, message=f"cov: {name} cannot be negative.")
    return to_dtype(weights, x.dtype.to_real()).reshape(-1)


@operation
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """The covariances of the rows. A column counts `fweights` times, and weighs `aweights`."""
    if len(input._shape) > 2:
        raise ShapeError(f"cov: expected at most 2 dimensions, but got shape {list(input._shape)}.")
    x = to_floating(input if len(input._shape) == 2 else input.reshape(1, input.numel()))
    ones = x.new_ones(x._shape[1], dtype=x.dtype.to_real())
    importance = ones if aweights is None else _weights("aweights", aweights, x)
    weights = importance if fweights is None else importance * _weights("fweights", fweights, x)
    total = weights.sum()
    centred = x
    for _ in range(2):  # The first mean is rounded, and its error would count as spread.
        centred = centred - (centred * weights).sum(1, keepdim=True) / total
    freedom = total - correction * (1 if aweights is None else (weights * importance).sum() / total)
    return (centred @ (centred * weights).mH / freedom.relu()).squeeze()


@operation
def corrcoef(input: Tensor) -> Tensor:
    """Pearson's correlations of the rows."""
    covariances = cov(input)
    if not covariances._shape:
        return covariances / covariances
    scales = covariances.diagonal().sqrt()
    result = covariances / scales.unsqueeze(1) / scales
    return result if result.dtype.is_complex else result.clamp(-1, 1)


# Passing over NaN.


@composite()
def _nan_total(x: Tensor, *, axes: Shape, keepdim: bool, mean: bool) -> Tensor:
    total = reductions.total(unary(without_nan, widened(x)), axes=axes, keepdim=keepdim)
    if mean:
        total = total / reductions.total((x == x).long(), axes=axes, keepdim=keepdim)
    return to_dtype(total, x.dtype)


@operation
def nansum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None
) -> Tensor:
    """`sum`, in which NaN counts as zero."""
    if input.dtype.is_complex:
        input = where(input.isnan(), 0, input)
    if not input.dtype.is_floating_point:
        return input.sum(dim, keepdim, dtype=dtype)
    if dtype is not None:
        return unary(without_nan, input).sum(dim, keepdim, dtype=dtype)
    axes = as_axes("nansum", dim, len(input._shape))
    return _nan_total(input, axes=axes, keepdim=bool(keepdim), mean=False)


@operation
def nanmean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None
) -> Tensor:
    """The mean of the elements that are not NaN."""
    x = to_dtype(input, as_dtype("nanmean", dtype, input.dtype))
    check_floating("nanmean", x)
    axes = as_axes("nanmean", dim, len(x._shape))
    return _nan_total(x, axes=axes, keepdim=bool(keepdim), mean=True)


# Statistics of order. They work on rows: the dimension is moved to the end.


def _rows(name: str, x: Tensor, dim: int) -> tuple[Tensor, int]:
    axis = as_axis(name, dim, len(x._shape))
    if x._shape and not x._shape[axis]:
        raise IndexError(f"{name}: dimension {dim} of shape {list(x._shape)} has no elements.")
    return x.movedim(axis, -1) if x._shape else x.view(1), axis


def _chosen(x: Tensor, rows: Tensor, indices: Tensor, axis: int, keepdim: bool) -> Ranked:
    """The one element of each row that `indices` gives, in the shape of a reduction of `x`."""
    shape = (reductions.kept if keepdim else reductions.without)(x._shape, (axis,))
    values = gather(rows, indices, axis=len(rows._shape) - 1)
    return Ranked(values.reshape(shape), indices.reshape(shape))


@operation
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Ranked:
    """`(values, indices)` of the `k`-th smallest along `dim`, counted from one."""
    axis, k = as_axis("kthvalue", dim, len(input._shape)), as_int("kthvalue", k)
    x = input if input._shape else input.view(1)
    if not 1 <= k <= x._shape[axis]:
        raise ShapeError(f"kthvalue: expected k in [1, {x._shape[axis]}], but got {k}.")
    return Ranked(*_kth(x, axis=axis, rank=k - 1, keepdim=bool(keepdim and input._shape)))


@composite(vjp=placed, results=("values", "indices"))
def _kth(x: Tensor, *, axis: int, rank: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    indices = order(x, axis=axis, descending=False, ranks=range(rank, rank + 1))
    values = gather(x, indices, axis=axis)
    return (values, indices) if keepdim else (values.squeeze(axis), indices.squeeze(axis))


@operation
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Ranked:
    """`(values, indices)`: the smallest of the most frequent values, and its last position."""
    rows, axis = _rows("mode", input, dim)
    values, indices = rows.detach().sort()
    places = reductions.positions(rows, rows._shape, len(rows._shape) - 1)
    is_new = values != cat([values[..., :1], values[..., :-1]], -1)
    starts = (places * is_new).cummax(-1).values
    end = (places - starts).argmax(-1, keepdim=True)
    return _chosen(input, rows, gather(indices, end, axis=len(rows._shape) - 1), axis, keepdim)


@overload
def nanmedian(input: Tensor, dim: None = None) -> Tensor: ...
@overload
def nanmedian(input: Tensor, dim: int, keepdim: bool = False) -> Ranked: ...
@operation
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median` of the elements that are not NaN."""
    if dim is None:
        if 0 in input._shape:
            return input.median()
        middle = nanmedian(input.detach().reshape(-1), 0).values
        if not input.requires_grad:
            return middle
        # Equal values share the gradient.
        ties = (input == middle) | middle.isnan()
        shares = where(ties & input.isfinite(), input - input.detach(), 0)
        return middle + shares.sum() / ties.sum()
    rows, axis = _rows("nanmedian", input, dim)
    rank = ((rows == rows).sum(-1, keepdim=True) - 1) >> 1
    indices = gather(rows.argsort(), rank, axis=len(rows._shape) - 1)
    return _chosen(input, rows, indices, axis, keepdim)


_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}
#: The whole numbers up to this are exact in float32.
_EXACT = 1 << 24


@composite()
def _quantiles(rows: Tensor, q: Tensor, *, name: str, interpolation: str) -> Tensor:
    """`[..., n], [k] -> [..., k]`"""
    message = f"{name}: expected q in [0, 1]."
    check(~((q >= 0) & (q <= 1)).all(), error=RuntimeError, message=message)
    size, axis = rows._shape[-1], len(rows._shape) - 1
    positions = order(rows.detach(), axis=axis, descending=False, ranks=range(size))
    count = (rows == rows).sum(-1, keepdim=True)
    ranks = to_dtype(q, rows.dtype.compute if size <= _EXACT else float64).reshape(-1) * (count - 1)
    if name == "quantile":  # NaN sorts last
        ranks = where(count < size, size - 1, ranks)

    def at(ranks: Tensor) -> Tensor:
        return gather(rows, gather(positions, ranks.long(), axis=axis), axis=axis)

    if interpolation in _ROUNDINGS:
        return at(getattr(ranks, _ROUNDINGS[interpolation])())
    weight = 0.5 if interpolation == "midpoint" else to_dtype(ranks.frac(), rows.dtype)
    return at(ranks.floor()).lerp(at(ranks.ceil()), weight)


def _quantile(
    name: str, x: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str
) -> Tensor:
    check_floating(name, x)
    if interpolation not in (known := ("linear", "midpoint", *_ROUNDINGS)):
        raise RuntimeError(f"{name}: expected an interpolation in {known}, not {interpolation!r}.")
    if not isinstance(q, Tensor):
        q = float(as_number(name, q))
    elif len(q._shape) > 1:
        raise ShapeError(f"{name}: expected a number or a vector as q, but got {list(q._shape)}.")
    rows, axis = _rows(name, x.reshape(math.prod(x._shape)) if dim is None else x, dim or 0)
    axes = as_axes(name, None if dim is None else axis, len(x._shape))
    shape = (reductions.kept if keepdim else reductions.without)(x._shape, axes)
    result = _quantiles(rows, q, name=name, interpolation=interpolation)
    if isinstance(q, Tensor) and q._shape:
        return result.movedim(-1, 0).contiguous().view(q._shape + shape)
    return result.view(shape)


@operation
def quantile(
    input: Tensor,
    q: float | Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The values at the fractions `q` of the sorted `dim`. A vector `q` adds a first dimension.

    Args:
        interpolation: "linear", "lower", "higher", "midpoint" or "nearest".
    """
    return _quantile("quantile", input, q, dim, keepdim, interpolation)


@operation
def nanquantile(
    input: Tensor,
    q: float | Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """`quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation)
