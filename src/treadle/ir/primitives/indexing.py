"""Primitives that read and write at computed positions.

`index` is int64, has the rank of `x`, and broadcasts against it in every dimension but `axis`.
Positions are clamped into range, so that no kernel leaves its memory: it is for the caller to
`check` them, and to refuse an `axis` without elements.
"""

from __future__ import annotations

import functools
from typing import Any

from treadle.ir.op import Batch, Joint, Operand, Primitive, Vjp
from treadle.ir.primitives.batches import joined, parted
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.pointwise import Elementwise, add, cast, eq, maximum, minimum, mul, where
from treadle.ir.types import Array, Shape, ShapeError, TensorType, Typed


def _gathered_type(x: Typed, index: Typed, *, axis: int) -> TensorType:
    shape = (*x.shape[:axis], index.shape[axis], *x.shape[axis + 1 :])
    if any(size not in (1, whole) for size, whole in zip(index.shape, shape, strict=True)):
        raise ShapeError(
            f"gather: an index of shape {list(index.shape)} does not fit shape {list(x.shape)} "
            f"outside dimension {axis}."
        )
    return TensorType(shape, x.dtype)


@functools.lru_cache(64)
def _grid(xp: Any, shape: Shape) -> tuple[Array, ...]:
    return tuple(xp.indices(shape, sparse=True))


def _positions(xp: Any, x: Array, index: Array, axis: int) -> tuple[Array, ...]:
    positions = list(_grid(xp, (*x.shape[:axis], 1, *x.shape[axis + 1 :])))
    positions[axis] = xp.minimum(xp.maximum(index, 0), x.shape[axis] - 1)
    return tuple(positions)


def _gather_batch(batch: Batch, x: Operand, index: Operand, *, axis: int) -> Any:
    if batch.has[0] or 0 in index.shape:
        return "stacks"
    return parted(gather(x, joined(index, axis), axis=axis), axis, batch.size)


#: For `axis=0`, `out[i, j] = x[index[i, j], j]`.
gather: Primitive = Primitive(
    "gather",
    reference=lambda xp, x, index, *, axis: x[_positions(xp, x, index, axis)],
    infer=_gathered_type,
    vjp=lambda grad, index, types, axis: accumulate(zeros(grad, types[0]), index, grad, axis=axis),
    batch=_gather_batch,
    moves_only=True,
)


def _scattered_type(x: Typed, index: Typed, source: Typed, *, axis: int) -> TensorType:
    expected, got = _gathered_type(x, index, axis=axis), TensorType(source.shape, source.dtype)
    if got != expected:
        raise ShapeError(f"scatter: expected a source of {expected}, but got {got}.")
    return TensorType(tuple(x.shape), x.dtype)


def _scatter(xp: Any, x: Array, index: Array, source: Array, *, axis: int) -> Array:
    result = x.copy()
    result[_positions(xp, x, index, axis)] = source
    return result


def _source_vjp(grad: Operand, index: Operand, axis: int) -> Operand:
    return gather(grad, index, axis=axis)


#: A copy of `x` with `out[index[i, j], j] = source[i, j]`. Of repeated positions the last wins.
scatter: Primitive = Primitive(
    "scatter",
    reference=_scatter,
    infer=_scattered_type,
    vjp=(
        lambda grad, index, types, axis: scatter(grad, index, zeros(grad, types[2]), axis=axis),
        None,
        _source_vjp,
    ),
    batch="stacks",
    moves_only=True,
)


class Combining(Primitive):
    """A copy of `x` in which `combine` folds `source[i, j]` into `out[index[i, j], j]`."""

    def __init__(self, name: str, combine: Elementwise, ufunc: str, vjp: Vjp) -> None:
        def reference(xp: Any, x: Array, index: Array, source: Array, *, axis: int) -> Array:
            result = x.copy()
            getattr(xp, ufunc).at(result, _positions(xp, x, index, axis), source)
            return result

        super().__init__(name, reference=reference, infer=_scattered_type, vjp=vjp, batch="stacks")
        self.combine = combine


def _extreme_vjp(
    grad: Operand, x: Operand, index: Operand, source: Operand, out: Operand, axis: int
) -> tuple[Operand | None, ...]:
    """Ties share the gradient evenly."""
    kept = cast(eq(x, out), dtype=grad.dtype)
    chosen = cast(eq(source, gather(out, index, axis=axis)), dtype=grad.dtype)
    share = grad / scatter_add(kept, index, chosen, axis=axis)
    return kept * share, None, chosen * gather(share, index, axis=axis)


def _product_vjp(
    grad: Operand, x: Operand, index: Operand, source: Operand, axis: int
) -> tuple[Operand | None, ...]:
    """Dividing the product by a factor fails at zeros, so they are set apart, to second order."""

    def of_the_others(terms: Operand) -> Operand:
        totals = scatter_add(zeros(x, x), index, terms, axis=axis)
        return gather(totals, index, axis=axis) - terms

    is_zero = eq(source, 0)
    nonzero, other_zeros = where(is_zero, 1, source), of_the_others(cast(is_zero, dtype=x.dtype))
    the_other_zero = where(eq(other_zeros, 1), of_the_others(where(is_zero, source, 0)), 0)
    rest = gather(scatter_mul(grad * x, index, nonzero, axis=axis), index, axis=axis) / nonzero
    kept = scatter_mul(grad, index, source, axis=axis)
    return kept, None, rest * where(eq(other_zeros, 0), 1, the_other_zero)


scatter_add: Combining = Combining(
    "scatter_add", add, "add", (lambda grad: grad, None, _source_vjp)
)
scatter_mul: Combining = Combining("scatter_mul", mul, "multiply", Joint(_product_vjp))
scatter_max = Combining("scatter_max", maximum, "maximum", Joint(_extreme_vjp))
scatter_min = Combining("scatter_min", minimum, "minimum", Joint(_extreme_vjp))
COMBINING = (scatter_add, scatter_mul, scatter_max, scatter_min)


def accumulate(x: Operand, index: Operand, source: Operand, *, axis: int) -> Operand:
    """`scatter_add`, in float32 for 16-bit floats, whose running sums would soon stop growing."""
    wide = x.dtype.compute
    if wide is x.dtype:
        return scatter_add(x, index, source, axis=axis)
    total = scatter_add(cast(x, dtype=wide), index, cast(source, dtype=wide), axis=axis)
    return cast(total, dtype=x.dtype)
