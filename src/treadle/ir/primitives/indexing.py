"""Primitives that read and write at computed positions.

`index` is int64, has the rank of `x`, and broadcasts against it in every dimension but `axis`.
Positions are clamped into range, so that no kernel leaves its memory: it is for the caller to
`check` them, and to refuse an `axis` without elements.
"""

from __future__ import annotations

import functools
from typing import Any

from treadle.ir.op import Operand, Primitive
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.pointwise import cast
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


#: For `axis=0`, `out[i, j] = x[index[i, j], j]`.
gather: Primitive = Primitive(
    "gather",
    reference=lambda xp, x, index, *, axis: x[_positions(xp, x, index, axis)],
    infer=_gathered_type,
    vjp=lambda grad, index, types, axis: accumulate(zeros(grad, types[0]), index, grad, axis=axis),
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


def _scatter_add(xp: Any, x: Array, index: Array, source: Array, *, axis: int) -> Array:
    result = x.copy()
    xp.add.at(result, _positions(xp, x, index, axis), source)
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
    moves_only=True,
)

#: A copy of `x` with `out[index[i, j], j] += source[i, j]`.
scatter_add: Primitive = Primitive(
    "scatter_add",
    reference=_scatter_add,
    infer=_scattered_type,
    vjp=(lambda grad: grad, None, _source_vjp),
)


def accumulate(x: Operand, index: Operand, source: Operand, *, axis: int) -> Operand:
    """`scatter_add`, in float32 for 16-bit floats, whose running sums would soon stop growing."""
    wide = x.dtype.compute
    if wide is x.dtype:
        return scatter_add(x, index, source, axis=axis)
    total = scatter_add(cast(x, dtype=wide), index, cast(source, dtype=wide), axis=axis)
    return cast(total, dtype=x.dtype)
