"""Combine elements along dimensions. Sums of 16-bit floats run in float32."""

from __future__ import annotations

import builtins
import math
from typing import Any, overload

import numpy as np

from treadle.backends.cpu import CPU
from treadle.core.composite import composite
from treadle.core.dispatch import apply, unary
from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.callers import any_length
from treadle.ir.op import SMALL, Op, Primitive
from treadle.ir.primitives import pointwise, reductions, views
from treadle.ir.primitives.pointwise import where
from treadle.ir.primitives.reductions import kept, reduce_max, reduce_min, reduce_sum, without
from treadle.ir.types import Shape, ShapeError, TensorType
from treadle.ops.arguments import (
    Dims,
    DTypeLike,
    as_axes,
    as_axis,
    as_dtype,
    as_number,
    check_floating,
    check_tensors,
)
from treadle.ops.declaration import method, operation
from treadle.ops.promotion import to_dtype, to_floating, widened
from treadle.ops.sorting import Ranked


def _reduce(op: Primitive, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    if type(keepdim) is not bool:
        keepdim = bool(as_number(op.name, keepdim))
    return unary(op, x, {"axes": as_axes(op.name, dim, len(x._shape)), "keepdim": keepdim})


def _finish(result: Tensor, like: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    """A reduction of `like` that kept its axes, in the dtype of `like` and the shape asked for."""
    result = to_dtype(result, like.dtype)
    return result if keepdim else views.reshape(result, shape=without(like._shape, axes))


def _accumulated(name: str, x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` in the dtype that it is summed or multiplied in: integers in int64."""
    if dtype is None and x.dtype.is_inexact:
        return x
    return to_dtype(x, as_dtype(name, dtype, dtypes.int64))


def _floats(name: str, x: Tensor, dtype: DTypeLike) -> Tensor:
    if dtype is not None:
        x = to_dtype(x, as_dtype(name, dtype, x.dtype))
    if not x.dtype.is_complex:
        check_floating(name, x)
    return x


@operation(autocast="widen on cuda")
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None
) -> Tensor:
    """The sum along `dim`, or of all elements."""
    return _reduce(reductions.total, _accumulated("sum", input, dtype), dim, keepdim)


@operation(autocast="widen")
def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None
) -> Tensor:
    """The product along `dim`, or of all elements."""
    return _reduce(reductions.product, _accumulated("prod", input, dtype), dim, keepdim)


@operation
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None
) -> Tensor:
    """The mean along `dim`, or of all elements."""
    return _reduce(reductions.mean, _floats("mean", input, dtype), dim, keepdim)


@operation
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest values. Ties share the gradient evenly."""
    return _reduce(reductions.largest, input, dim, keepdim)


@operation
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest values. Ties share the gradient evenly."""
    return _reduce(reductions.smallest, input, dim, keepdim)


# Truth.


def _truth(op: Primitive, x: Tensor, dim: Dims, keepdim: bool, if_empty: bool) -> Tensor:
    dtype = x.dtype if x.dtype is dtypes.uint8 else dtypes.bool_
    if isinstance(dim, (tuple, list)) and not dim:  # here alone, no dimensions does not mean all
        return to_dtype(x != 0, dtype)
    if 0 in x._shape:
        return x.new_full(sum(x, dim, keepdim)._shape, if_empty, dtype=dtype)
    return to_dtype(_reduce(op, to_dtype(x, dtypes.bool_), dim, keepdim), dtype)


@operation
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether all elements along `dim` are true."""
    return _truth(reductions.smallest, input, dim, keepdim, if_empty=True)


@operation
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element along `dim` is true."""
    return _truth(reductions.largest, input, dim, keepdim, if_empty=False)


@operation
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements along `dim` are not zero."""
    return sum(input != 0, dim)


#: Tensors that differ at all mostly do so within this many leading elements.
_GLANCE = 32


@operation
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether both have the same shape and the same values."""
    check_tensors("equal", other)
    if input._shape != other._shape:
        return False
    is_native = input.dtype is other.dtype and input.dtype in pointwise.eq.native
    if is_native and input._storage.backend is other._storage.backend is CPU:
        x, y = input._values("equal"), other._values("equal")
        if x.size <= SMALL:
            return not np.count_nonzero(x != y)
        if np.count_nonzero(x.flat[:_GLANCE] != y.flat[:_GLANCE]):
            return False
    return bool((input == other)._values("equal").all())


@operation
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds for all elements."""
    return bool(all(input.isclose(other, rtol, atol, equal_nan)))


@method
def __contains__(self: Tensor, element: Any) -> bool:
    return bool(any(self.eq(element)))


# Extremes and their positions.


def _extremes_vjp(grad: Tensor, indices: Tensor, types: tuple[TensorType], axis: int) -> Tensor:
    shape = types[0].shape
    chosen = reductions.positions(grad, shape, axis) == indices.reshape(kept(shape, (axis,)))
    return where(chosen, grad.reshape(kept(shape, (axis,))), 0)


@composite(vjp=_extremes_vjp, results=("values", "indices"))
def _extremes(x: Tensor, *, axis: int, keepdim: bool, largest: bool) -> tuple[Tensor, Tensor]:
    extreme = reductions.largest if largest else reductions.smallest
    indices = reductions.arg_extreme(x, axis=axis, keepdim=keepdim, largest=largest)
    return extreme(x, axes=(axis,), keepdim=keepdim), indices


def _search(op: Op, name: str, x: Tensor, dim: int, keepdim: bool, largest: bool) -> Any:
    axis = as_axis(name, dim, len(x._shape))
    if not x._shape:
        x, keepdim = x.reshape(1), False
    if x._shape[axis] == 0:
        raise IndexError(f"{name}: dimension {dim} of shape {list(x._shape)} has no elements.")
    return apply(op, (x,), {"axis": axis, "keepdim": keepdim, "largest": largest})


@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Ranked: ...
@overload
def max(input: Tensor, other: Tensor = ..., /) -> Tensor: ...
@overload
def max(input: Tensor, *, other: Tensor) -> Tensor: ...
@operation
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The largest value; with `dim`, `(values, indices)`; with another tensor, `maximum`.

    Along `dim` the first of equal values is chosen, and gets the whole gradient.
    """
    if other is not None or isinstance(dim, Tensor):
        return input.maximum(dim if other is None else other)
    if dim is None:
        return _reduce(reductions.largest, input, None, keepdim)
    return Ranked(*_search(_extremes, "max", input, dim, keepdim, largest=True))


@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Ranked: ...
@overload
def min(input: Tensor, other: Tensor = ..., /) -> Tensor: ...
@overload
def min(input: Tensor, *, other: Tensor) -> Tensor: ...
@operation
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The smallest value; with `dim`, `(values, indices)`; with another tensor, `minimum`."""
    if other is not None or isinstance(dim, Tensor):
        return input.minimum(dim if other is None else other)
    if dim is None:
        return _reduce(reductions.smallest, input, None, keepdim)
    return Ranked(*_search(_extremes, "min", input, dim, keepdim, largest=False))


def _position(name: str, x: Tensor, dim: int | None, keepdim: bool, largest: bool) -> Tensor:
    if dim is not None:
        return _search(reductions.arg_extreme, name, x, dim, keepdim, largest)
    position = _search(reductions.arg_extreme, name, x.flatten(), 0, False, largest)
    return position.reshape((1,) * len(x._shape)) if keepdim else position


@operation
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first maximum along `dim`, or in the flattened tensor."""
    return _position("argmax", input, dim, keepdim, largest=True)


@operation
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first minimum along `dim`, or in the flattened tensor."""
    return _position("argmin", input, dim, keepdim, largest=False)


# Spread and size.


def _root(x: Tensor, p: float) -> Tensor:
    """`x ** (1 / p)`, with a gradient of zero at zero in place of an infinite one."""
    is_zero = x == 0
    return where(is_zero, 0 if p > 0 else math.inf, where(is_zero, 1, x) ** (1 / p))


#: Terms that are divided by this have a finite sum. Sizes within this factor of 1 can be squared.
_HEADROOM = 2.0**32


@composite()
def _variance(x: Tensor, *, axes: Shape, keepdim: bool, correction: float, root: bool) -> Tensor:
    count = math.prod(x._shape[axis] for axis in axes)

    def average(terms: Tensor) -> Tensor:
        return reduce_sum(terms * (1 / _HEADROOM), axes=axes) / count * _HEADROOM

    wide = widened(x)
    shifted = wide - average(wide.detach())
    # The mean is rounded, and its error would count as spread.
    deviations = shifted - average(shifted)
    if x.dtype.is_complex:
        x, deviations = x.real, deviations.abs()
    if root:  # It may be in range where its square is not.
        size = average(shifted.detach().abs())
        factor = 1 / where((size > _HEADROOM) | ((size < 1 / _HEADROOM) & (size > 0)), size, 1)
        deviations = deviations * factor
    variance = reduce_sum(deviations * deviations, axes=axes) / builtins.max(count - correction, 0)
    return _finish(_root(variance, 2) / factor if root else variance, x, axes, keepdim)


def spread(
    name: str, x: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None
) -> Tensor:
    x = _floats(name, x, None)
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{name}: expected unbiased or correction, but got both.")
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    axes = as_axes(name, dim, len(x._shape))
    return _variance(x, axes=axes, keepdim=keepdim, correction=correction, root=name == "std")


@operation
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """`sum((x - mean(x)) ** 2) / (n - correction)`, where `correction` is one by default."""
    return spread("var", input, dim, unbiased, keepdim, correction)


@operation
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return spread("std", input, dim, unbiased, keepdim, correction)


@composite()
def _norm(x: Tensor, *, p: float, axes: Shape, keepdim: bool) -> Tensor:
    x = x.abs() if x.dtype.is_complex else x
    wide = widened(x)
    if p == 0:
        result = reduce_sum(wide.sign().abs(), axes=axes)
    elif math.isinf(p):
        result = (reduce_max if p > 0 else reduce_min)(wide.abs(), axes=axes)
    elif p == 1:
        result = reduce_sum(wide.abs(), axes=axes)
    else:
        result = _root(reduce_sum(wide * wide if p == 2 else wide.abs() ** p, axes=axes), p)
    return _finish(result, x, axes, keepdim)


@operation(autocast="widen on cuda")
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: DTypeLike = None,
) -> Tensor:
    """`sum(|x| ** p) ** (1 / p)`. Its gradient at zero is zero. "nuc" sums singular values."""
    if isinstance(p, str) and p not in ("fro", "nuc"):
        raise RuntimeError(f"norm: expected a number, 'fro' or 'nuc' for p, but got {p!r}.")
    x = _floats("norm", input, dtype)
    if p == "nuc":
        axes = as_axes("norm", dim, len(x._shape))
        if len(axes) != 2:
            raise ShapeError(f"norm: 'nuc' needs two dimensions, but got {list(axes)}.")
        total = x.movedim(axes, (-2, -1)).svd()[1].sum(-1)
        return total.view(kept(x._shape, axes)) if keepdim else total
    order = 2 if p is None or isinstance(p, str) else as_number("norm", p)
    return _norm(x, p=order, axes=as_axes("norm", dim, len(x._shape)), keepdim=keepdim)


# Exponentials, each shifted by its maximum so that none overflows.


def _logsumexp_vjp(grad: Tensor, x: Tensor, out: Tensor, axes: Shape) -> Tensor:
    shape = kept(x._shape, axes)
    total = widened(out).reshape(shape)
    total = where(total == -math.inf, 0, total)  # a row that is all masked gets no gradient
    return widened(grad).reshape(shape) * (widened(x) - total).exp()


@composite(vjp=_logsumexp_vjp)
def _logsumexp(x: Tensor, *, axes: Shape, keepdim: bool) -> Tensor:
    wide = widened(x)
    if 0 in x._shape:
        return _finish(reduce_sum(wide, axes=axes).log(), x, axes, keepdim)
    top = reduce_max(wide, axes=axes)
    top = where(top.isinf(), 0, top)
    return _finish(reduce_sum((wide - top).exp(), axes=axes).log() + top, x, axes, keepdim)


@operation(autocast="widen on cuda")
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))`."""
    axes = as_axes("logsumexp", dim, len(input._shape))
    return _logsumexp(to_floating(input), axes=axes, keepdim=keepdim)


@any_length
def _shifted(x: Tensor, axes: Shape) -> Tensor:
    wide = widened(x)
    return wide if 0 in x._shape else wide - reduce_max(wide, axes=axes)


def _softmax_vjp(grad: Tensor, out: Tensor, axes: Shape) -> Tensor:
    wide, weights = widened(grad), widened(out)
    return to_dtype(weights * (wide - reduce_sum(wide * weights, axes=axes)), out.dtype)


@composite(vjp=_softmax_vjp)
def _softmax(x: Tensor, *, axes: Shape) -> Tensor:
    powers = _shifted(x, axes).exp()
    return to_dtype(powers * (1 / reduce_sum(powers, axes=axes)), x.dtype)


def _log_softmax_vjp(grad: Tensor, out: Tensor, axes: Shape) -> Tensor:
    wide = widened(grad)
    return to_dtype(wide - widened(out).exp() * reduce_sum(wide, axes=axes), out.dtype)


@composite(vjp=_log_softmax_vjp)
def _log_softmax(x: Tensor, *, axes: Shape) -> Tensor:
    shifted = _shifted(x, axes)
    return to_dtype(shifted - reduce_sum(shifted.exp(), axes=axes).log(), x.dtype)


def _one_axis(name: str, x: Tensor, dim: int) -> dict[str, Shape]:
    axis = as_axis(name, dim, len(x._shape))
    return {"axes": (axis,) if x._shape else ()}


@operation(autocast="widen on cuda")
def softmax(input: Tensor, dim: int, dtype: DTypeLike = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`."""
    return apply(_softmax, (_floats("softmax", input, dtype),), _one_axis("softmax", input, dim))


@operation(autocast="widen on cuda")
def log_softmax(input: Tensor, dim: int, dtype: DTypeLike = None) -> Tensor:
    """`x - logsumexp(x)` along `dim`."""
    x = _floats("log_softmax", input, dtype)
    return apply(_log_softmax, (x,), _one_axis("log_softmax", x, dim))


# Running results.


@composite(vjp=reductions.cumprod_vjp)
def _cumprod(x: Tensor, *, axis: int) -> Tensor:
    """A composite, so that the many steps of its derivative are one call."""
    return reductions.cumprod(x, axis=axis)


def _running(op: Op, x: Tensor, dim: int, dtype: DTypeLike) -> Tensor:
    x, axis = _accumulated(op.name, x, dtype), as_axis(op.name, dim, len(x._shape))
    if not x._shape:
        return pointwise.copy(x)
    return unary(op, x, {"axis": axis}) if isinstance(op, Primitive) else op(x, axis=axis)


@operation(in_place=True, autocast="widen on cuda")
def cumsum(input: Tensor, dim: int, *, dtype: DTypeLike = None) -> Tensor:
    """The running sum along `dim`."""
    return _running(reductions.cumsum, input, dim, dtype)


@operation(in_place=True, autocast="widen on cuda")
def cumprod(input: Tensor, dim: int, *, dtype: DTypeLike = None) -> Tensor:
    """The running product along `dim`."""
    return _running(_cumprod, input, dim, dtype)


@operation(autocast="widen on cpu")
def trace(input: Tensor) -> Tensor:
    """The sum of the diagonal of a matrix."""
    if len(input._shape) != 2:
        raise ShapeError(f"trace: expected a matrix, but got shape {list(input._shape)}.")
    return unary(reductions.trace, _accumulated("trace", input, None))
