"""Primitives that combine elements along axes. Reduced axes stay, with size one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import NATIVE, float64, int64
from treadle.ir.lengths import with_elements
from treadle.ir.op import Operand, Primitive, Vjp
from treadle.ir.primitives import pointwise
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.pointwise import Elementwise, cast, eq, ne, where
from treadle.ir.primitives.views import diagonal, embed_diagonal, expand, reshape, subscript
from treadle.ir.spans import backward, whole
from treadle.ir.types import Array, Shape, ShapeError, TensorType, Typed

#: `(xp, x, *, axes, keepdim)`
type Fold = Callable[..., Array]


def kept(shape: Shape, axes: Shape) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def without(shape: Shape, axes: Shape) -> Shape:
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


class Reduction(Primitive):
    """Folds `combine` over the ascending `axes` of its operand, in the operand's own dtype."""

    def __init__(
        self, name: str, combine: Elementwise, fold: Fold, vjp: Vjp, *, needs_elements: bool = False
    ) -> None:
        def reference(xp: Any, x: Array, *, axes: Shape) -> Array:
            return fold(xp, x, axes=axes, keepdim=True)

        def infer(x: Typed, *, axes: Shape) -> TensorType:
            if needs_elements and any(x.shape[axis] == 0 for axis in axes):
                raise ShapeError(
                    f"{name}: dimensions {list(axes)} of shape {list(x.shape)} hold no elements."
                )
            return TensorType(kept(x.shape, axes), x.dtype)

        super().__init__(name, reference=reference, infer=infer, vjp=vjp)
        self.combine, self.needs_elements = combine, needs_elements
        self.native = NATIVE


def _count(x: Typed, axes: Shape) -> int:
    shape, count = x.shape, 1
    for axis in axes:
        count *= shape[axis]
    return count


#: NumPy sums pairwise only along contiguous rows. Elsewhere a longer float32 sum would drift.
_LONGEST_RUNNING_SUM = 256


def _sum(xp: Any, x: Array, *, axes: Shape, keepdim: bool) -> Array:
    is_long = x.size > _LONGEST_RUNNING_SUM < _count(x, axes)
    if is_long and not (x.flags.c_contiguous and axes[0] == x.ndim - len(axes)):
        return xp.add.reduce(x, axes, _widest(x), None, keepdim)
    return xp.add.reduce(x, axes, None, None, keepdim)


def _prod(xp: Any, x: Array, *, axes: Shape, keepdim: bool) -> Array:
    return x.prod(axes, None, None, keepdim)


def _is_everything(xp: Any, x: Array, axes: Shape, keepdim: bool) -> bool:
    """Whether NumPy is to find one number. Its searches take less time to start than its folds."""
    return len(axes) == x.ndim and not keepdim and xp is np


def _max(xp: Any, x: Array, *, axes: Shape, keepdim: bool) -> Array:
    if _is_everything(xp, x, axes, keepdim):
        return x.flat[x.argmax()]
    return x.max(axes, None, keepdim)


def _min(xp: Any, x: Array, *, axes: Shape, keepdim: bool) -> Array:
    if _is_everything(xp, x, axes, keepdim):
        return x.flat[x.argmin()]
    return x.min(axes, None, keepdim)


def share_among_ties(grad: Operand, x: Operand, out: Operand, axes: Shape) -> Operand:
    chosen = cast(eq(x, out) | ne(x, x), dtype=grad.dtype.compute)
    return chosen * (cast(grad, dtype=chosen.dtype) / reduce_sum(chosen, axes=axes))


def _absorbed(products: Operand, has_zero: Operand) -> Operand:
    """`products` with zero in place of the NaN that a zero factor and an infinite one give."""
    return where(has_zero & ne(products, products), 0, products)


def _product_of_the_others(grad: Operand, x: Operand, axes: Shape) -> Operand:
    """Dividing the product by `x` fails at zeros, so they are set apart, to second order."""
    is_zero = eq(x, 0)
    nonzero, zero = where(is_zero, 1, x), where(is_zero, x, 0)
    count = cast(is_zero, dtype=x.dtype.compute)
    other_zeros = reduce_sum(count, axes=axes) - count
    the_other_zero = where(eq(other_zeros, 1), reduce_sum(zero, axes=axes) - zero, 0)
    rest = reduce_prod(nonzero, axes=axes) / nonzero
    has_zero = ne(other_zeros, 0)
    return grad * _absorbed(rest * where(has_zero, the_other_zero, 1), has_zero)


reduce_sum: Reduction = Reduction(
    "sum", pointwise.add, _sum, lambda grad, types: expand(grad, shape=types[0].shape)
)
reduce_prod: Reduction = Reduction("prod", pointwise.mul, _prod, _product_of_the_others)
reduce_max = Reduction("amax", pointwise.maximum, _max, share_among_ties, needs_elements=True)
reduce_min = Reduction("amin", pointwise.minimum, _min, share_among_ties, needs_elements=True)


def _whole(
    name: str, reduction: Reduction, reference: Callable[..., Array], vjp: Vjp, body: Any = None
) -> Primitive:
    """A reduction and the reshape that drops its axes unless `keepdim`, as one eager step."""

    def infer(x: Typed, *, axes: Shape, keepdim: bool) -> TensorType:
        if reduction.needs_elements:
            with_elements(_count(x, axes))
        result = reduction.infer(x, axes=axes)
        return result if keepdim else TensorType(without(x.shape, axes), x.dtype)

    def in_two_steps(x: Operand, *, axes: Shape, keepdim: bool) -> Operand:
        result = (body or reduction)(x, axes=axes)
        return result if keepdim else reshape(result, shape=without(x.shape, axes))

    both = Primitive(name, reference=reference, infer=infer, vjp=vjp, expand=in_two_steps)
    both.native = NATIVE
    return both


def _with_axes(reduced: Operand, shape: Shape, axes: Shape) -> Operand:
    """`reduced` in a shape that broadcasts against the `shape` that it was reduced from."""
    if len(reduced.shape) in (0, len(shape)):
        return reduced
    return reshape(reduced, shape=kept(shape, axes))


def _spread(grad: Operand, types: Sequence[Typed], axes: Shape) -> Operand:
    return expand(_with_axes(grad, types[0].shape, axes), shape=types[0].shape)


def _mean(x: Operand, *, axes: Shape) -> Operand:
    wide = pointwise.as_dtype(x, x.dtype.compute)
    return pointwise.as_dtype(reduce_sum(wide, axes=axes) / _count(x, axes), x.dtype)


def _extreme_vjp(grad: Operand, x: Operand, out: Operand, axes: Shape) -> Operand:
    shape = tuple(x.shape)
    return share_among_ties(_with_axes(grad, shape, axes), x, _with_axes(out, shape, axes), axes)


total = _whole("sum", reduce_sum, _sum, _spread)
mean = _whole(
    "mean",
    reduce_sum,
    lambda xp, x, *, axes, keepdim: _sum(xp, x, axes=axes, keepdim=keepdim) / _count(x, axes),
    lambda grad, types, axes: _spread(grad / _count(types[0], axes), types, axes),
    body=_mean,
)
product = _whole(
    "prod",
    reduce_prod,
    _prod,
    lambda grad, x, axes: _product_of_the_others(_with_axes(grad, x.shape, axes), x, axes),
)
largest = _whole("amax", reduce_max, _max, _extreme_vjp)
smallest = _whole("amin", reduce_min, _min, _extreme_vjp)


def _square(x: Operand) -> Operand:
    side = whole(min(x.shape))
    return subscript(x, key=(side, side))


@functools.lru_cache(64)
def _ones(xp: Any, size: int, dtype: Any) -> Array:
    return xp.ones(size, dtype)


def _trace(xp: Any, x: Array) -> Array:
    elements = x.diagonal()
    return elements.dot(_ones(xp, len(elements), x.dtype))  # it starts in half the time of a sum


def _trace_vjp(grad: Operand, types: Sequence[Typed]) -> Operand:
    shape = types[0].shape
    return embed_diagonal(expand(grad, shape=(min(shape),)), shape)


#: The sum of the diagonal of a matrix.
trace = Primitive(
    "trace",
    reference=_trace,
    infer=lambda x: TensorType((), x.dtype),
    vjp=_trace_vjp,
    expand=lambda x: total(diagonal(_square(x)), axes=(0,), keepdim=False),
    direct=1 << 26,  # BLAS takes threads to a longer diagonal
)
trace.native = NATIVE


def positions(neighbour: Operand, shape: Shape, axis: int) -> Operand:
    """The position along `axis`, shaped to broadcast against `shape`."""
    counted = iota.beside(neighbour, size=shape[axis])
    return reshape(counted, shape=(shape[axis],) + (1,) * len(shape[axis + 1 :]))


def _first_extreme(x: Operand, *, axis: int, keepdim: bool, largest: bool) -> Operand:
    best = (reduce_max if largest else reduce_min)(x, axes=(axis,))
    candidates = where(eq(x, best) | ne(x, x), positions(x, x.shape, axis), x.shape[axis])
    return smallest(candidates, axes=(axis,), keepdim=keepdim)


#: The position of the first NaN, or else of the first largest or smallest element.
arg_extreme = Primitive(
    "arg_extreme",
    reference=lambda xp, x, *, axis, keepdim, largest: (x.argmax if largest else x.argmin)(
        axis, keepdims=keepdim
    ),
    infer=lambda x, *, axis, keepdim, largest: TensorType(
        smallest.infer(x, axes=(axis,), keepdim=keepdim).shape, int64
    ),
    expand=_first_extreme,
)


def sum_to(x: Operand, shape: Shape) -> Operand:
    """Undo broadcasting: add up the copies that stretching `shape` to that of `x` would make."""
    stretched = x.shape
    added = len(stretched) - len(shape)
    if added and stretched[added:] == shape:
        return total(x, axes=tuple(range(added)), keepdim=False)
    sizes = enumerate(zip((1,) * added + shape, stretched, strict=True))
    axes = tuple([axis for axis, (old, new) in sizes if old == 1 != new])
    summed = reduce_sum(x, axes=axes) if axes else x
    return reshape(summed, shape=shape) if added else summed


class Running(Primitive):
    """Folds `combine` along `axis`, and keeps every intermediate result."""

    def __init__(
        self, name: str, combine: Elementwise, reference: Callable[..., Array], vjp: Vjp
    ) -> None:
        super().__init__(
            name,
            reference=reference,
            infer=lambda x, *, axis: TensorType(tuple(x.shape), x.dtype),
            vjp=vjp,
        )
        self.combine = combine
        self.native = NATIVE


def _widest(x: Array) -> Any:
    """A running float32 sum drifts, so floats run in float64."""
    return float64.numpy if x.dtype.kind == "f" else x.dtype


def reverse(x: Operand, axis: int) -> Operand:
    key = (*map(whole, x.shape[:axis]), backward(x.shape[axis]))
    return subscript(x, key=key)


def _sum_from_the_end(x: Operand, axis: int) -> Operand:
    return reverse(cumsum(reverse(x, axis), axis=axis), axis)


def cumprod_vjp(grad: Operand, x: Operand, out: Operand, axis: int) -> Operand:
    """As for a product, with the first two zeros along the axis set apart."""
    if 0 in x.shape:
        return grad
    with_elements(x.shape[axis])
    is_zero, places = eq(x, 0), positions(x, x.shape, axis)
    first = reduce_min(where(is_zero, places, x.shape[axis]), axes=(axis,))
    second = reduce_min(where(is_zero & (places > first), places, x.shape[axis]), axes=(axis,))
    sums = _sum_from_the_end(grad * _absorbed(out, places >= first), axis)
    result = where(is_zero, 0, sums / where(is_zero, 1, x))
    for zero, other in (first, second), (second, first):
        here = eq(places, zero)
        products = _absorbed(cumprod(where(here, 1, x), axis=axis), places >= other)
        terms = where(places >= zero, grad * products, 0)
        result = where(here, reduce_sum(terms, axes=(axis,)), result)
    return result


cumsum: Running = Running(
    "cumsum",
    pointwise.add,
    lambda xp, x, *, axis: xp.add.accumulate(x, axis, _widest(x)),
    lambda grad, axis: _sum_from_the_end(grad, axis),
)
cumprod: Running = Running(
    "cumprod",
    pointwise.mul,
    lambda xp, x, *, axis: xp.multiply.accumulate(x, axis, _widest(x)),
    cumprod_vjp,
)
