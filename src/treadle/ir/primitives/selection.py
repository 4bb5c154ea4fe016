"""Primitives that index with several integer arrays at once, and refuse positions out of range.

They mean what NumPy's indexing means: one int64 index stands for each of `sites.axes`, and the
indices broadcast to one shape. That shape takes the place of the axes if they are neighbours, and
otherwise comes first. Eagerly most need no program, so shapes that change from call to call cost
nothing; compiled, they become checks and a `gather` or a `scatter`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.ir.lengths import agree
from treadle.ir.op import ALWAYS, SMALL, THREADED_COPY, Needs, Operand, Primitive, Saves
from treadle.ir.primitives.control import check
from treadle.ir.primitives.creation import full, zeros
from treadle.ir.primitives.indexing import accumulate, gather, scatter
from treadle.ir.primitives.pointwise import where
from treadle.ir.primitives.reductions import reduce_max, reduce_min
from treadle.ir.primitives.views import expand, inverse, permute, reshape
from treadle.ir.types import Array, Shape, ShapeError, TensorType, Typed, broadcast_shapes, type_of


class Sites(NamedTuple):
    """Which axes are indexed, in ascending order, and on what terms."""

    axes: Shape
    #: The name that errors give.
    operation: str = "index"
    #: Whether negative positions count from the end; otherwise they are out of range.
    wraps: bool = True

    def complaint(self, axis: int) -> str:
        """The message for a position that is out of range, with a `{}` for it and for the size."""
        return f"{self.operation}: index {{}} is out of bounds for dimension {axis} with size {{}}."

    def others(self, rank: int) -> tuple[Shape, Shape]:
        """The axes without an index: those that come before the indices' shape, and after it."""
        return _others(self.axes, rank)


@functools.cache
def along(axis: int, operation: str) -> Sites:
    """The sites of a function that takes one index, whose positions cannot be negative."""
    return Sites((axis,), operation, wraps=False)


@functools.cache
def _others(axes: Shape, rank: int) -> tuple[Shape, Shape]:
    others = tuple(axis for axis in range(rank) if axis not in axes)
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return others[:place], others[place:]


def check_range(shape: Shape, indices: Sequence[Operand], sites: Sites) -> None:
    """Record checks that all of `indices` lie within their axes of `shape`."""
    for axis, index in zip(sites.axes, indices, strict=True):
        if 0 not in index.shape:
            # Flattening an index that `expand_as` has made would store all of its repeats.
            size, shaped = shape[axis], index if index.shape else reshape(index, shape=(1,))
            axes = tuple(range(len(shaped.shape)))
            lowest, highest = (
                reshape(f(shaped, axes=axes), shape=()) for f in (reduce_min, reduce_max)
            )
            worst = where(highest >= size, highest, lowest)
            failed = (highest >= size) | (lowest < (-size if sites.wraps else 0))
            limit = full.beside(worst, shape=(), dtype=worst.dtype, value=size)
            check(failed, worst, limit, error=IndexError, message=sites.complaint(axis))


def _array_key(indices: Sequence[Array], sites: Sites) -> tuple[Any, ...]:
    if sites.axes[-1] < len(indices):  # the leading axes
        return tuple(indices)
    key: list[Any] = [slice(None)] * (sites.axes[-1] + 1)
    for axis, index in zip(sites.axes, indices, strict=True):
        key[axis] = index
    return tuple(key)


def least(vector: Array) -> int:
    """A search takes less time to start than `min` does."""
    return int(vector[vector.argmin()])


def _check_arrays(x: Array, indices: Sequence[Array], sites: Sites) -> None:
    for axis, index in zip(sites.axes, indices, strict=True):
        if index.size:
            size, lowest, highest = x.shape[axis], int(index.min()), int(index.max())
            if highest >= size or lowest < (-size if sites.wraps else 0):
                culprit = highest if highest >= size else lowest
                raise IndexError(sites.complaint(axis).format(culprit, size))


def _checked(access: Callable[..., Array]) -> Callable[..., Array]:
    """Make `access` refuse positions out of range, before it writes anything.

    NumPy does so itself, unless it has no elements to move; but it lets negative positions count
    from the end. CuPy checks nothing.
    """

    def checked(xp: Any, x: Array, indices: Sequence[Array], sites: Sites, *rest: Array) -> Array:
        for index in indices:
            is_plain = xp is np and x.size and index.size
            if not is_plain or (not sites.wraps and least(index.ravel()) < 0):
                _check_arrays(x, indices, sites)
                break
        try:
            return access(xp, x, indices, sites, *rest)
        except IndexError as error:
            failure = error
        _check_arrays(x, indices, sites)  # says what is wrong in our own words
        raise failure

    return checked


def _common_shape(indices: Sequence[Typed]) -> Shape:
    if len(indices) == 1:
        return indices[0].shape
    try:
        return broadcast_shapes("index", *(index.shape for index in indices))
    except ShapeError as error:
        raise IndexError(str(error)) from None


@functools.lru_cache(1024)
def _taken_shape(shape: Shape, common: Shape, sites: Sites) -> Shape:
    for axis in sites.axes:
        if shape[axis] == 0 and 0 not in common:
            raise IndexError(
                f"{sites.operation}: dimension {axis} has size 0, so no index fits it."
            )
    before, after = sites.others(len(shape))
    return (*(shape[a] for a in before), *common, *(shape[a] for a in after))


def _taken_type(x: Typed, *indices: Typed, sites: Sites) -> TensorType:
    return TensorType(_taken_shape(x.shape, _common_shape(indices), sites), x.dtype)


class _Merged:
    """`x` with its indexed axes merged into `axis`, and the one `index` that goes with that."""

    def __init__(self, x: Operand, indices: Sequence[Operand], sites: Sites) -> None:
        before, after = sites.others(len(x.shape))
        self.order = (*before, *sites.axes, *after)
        self.axis = len(before)
        self._around = [tuple(x.shape[a] for a in axes) for axes in (before, after)]
        merged_size = math.prod(x.shape[a] for a in sites.axes)
        self.x = reshape(permute(x, axes=self.order), shape=self.shape(merged_size))

        position = None
        for axis, index in zip(sites.axes, indices, strict=True):
            if sites.wraps:
                index = where(index < 0, index + x.shape[axis], index)
            position = index if position is None else position * x.shape[axis] + index
        self.count = math.prod(_common_shape(indices))
        self.index = reshape(position, shape=(*[1] * len(before), self.count, *[1] * len(after)))

    def shape(self, size: int) -> Shape:
        """The shape of `x` with `size` in place of the merged axis."""
        return (*self._around[0], size, *self._around[1])


@_checked
def _read(xp: Any, x: Array, indices: Sequence[Array], sites: Sites) -> Array:
    if len(indices) == 1 and x.flags.c_contiguous:
        return x.take(indices[0], sites.axes[0])
    return x[_array_key(indices, sites)]


def _take_by_gather(x: Operand, *indices: Operand, sites: Sites) -> Operand:
    check_range(x.shape, indices, sites)
    result = _taken_type(x, *indices, sites=sites)
    if 0 in result.shape:
        return zeros(x, result)
    merged = _Merged(x, indices, sites)
    return reshape(gather(merged.x, merged.index, axis=merged.axis), shape=result.shape)


class _Indexed(Primitive):
    """A primitive whose last operands are its indices. Its rule sees only those in `operands`."""

    def saves(self, needs: Needs) -> Saves:
        return Saves(tuple(range(len(self.operands), len(needs))), (), True)


#: The shortest slices that a kernel takes.
_LONG = 64


class _Take(_Indexed):
    def work(self, sizes: Sequence[int], results: Sequence[TensorType]) -> int:
        """Threads copy long slices sooner. For single elements by one index, NumPy does as well."""
        moved = math.prod(results[0].shape)
        return moved if len(sizes) > 2 or moved >= _LONG * max(sizes[1:]) else 0


def _take_vjp(
    grad: Operand, operands: Sequence[Operand], types: Sequence[TensorType], sites: Sites
) -> Operand:
    return put_add(zeros(grad, types[0]), grad, *operands[1:], sites=sites)


#: `x[indices]`.
take: Primitive = _Take(
    "take",
    reference=lambda xp, x, *indices, sites: _read(xp, x, indices, sites),
    infer=_taken_type,
    vjp=_take_vjp,
    expand=_take_by_gather,
    direct=THREADED_COPY,
    effect=True,
    moves_only=True,
)


@functools.lru_cache(1024)
def _stretches(shape: Shape, target: Shape) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(
        size == 1 or agree(size, whole) for size, whole in sizes
    )


def _put_type(x: Typed, source: Typed, *indices: Typed, sites: Sites) -> TensorType:
    selected = _taken_shape(x.shape, _common_shape(indices), sites)
    if not _stretches(source.shape, selected):
        raise ShapeError(
            f"{sites.operation}: a value of shape {list(source.shape)} does not stretch to the "
            f"shape {list(selected)} that the index selects."
        )
    return type_of(x)


@_checked
def _assign(xp: Any, x: Array, indices: Sequence[Array], sites: Sites, source: Array) -> None:
    x[_array_key(indices, sites)] = source


@_checked
def _add_at(xp: Any, x: Array, indices: Sequence[Array], sites: Sites, source: Array) -> None:
    xp.add.at(x, _array_key(indices, sites), source)


class Put(_Indexed):
    """A copy of `x` that `source`, which broadcasts against `x[indices]`, has been put into.

    Args:
        in_place: the same on arrays, without the copy.
        along_axis: the same for one index, in primitives.
        kept: `(grad, *indices, sites)`, the gradient of `x`.
    """

    def __init__(
        self,
        name: str,
        in_place: Callable[..., None],
        along_axis: Callable[..., Operand],
        kept: Callable[..., Operand],
        direct: int,
    ) -> None:
        def reference(xp: Any, x: Array, source: Array, *indices: Array, sites: Sites) -> Array:
            result = x.copy()
            in_place(xp, result, indices, sites, source)
            return result

        def by_scatter(x: Operand, source: Operand, *indices: Operand, sites: Sites) -> Operand:
            check_range(x.shape, indices, sites)
            selected = _taken_type(x, *indices, sites=sites).shape
            if 0 in selected:
                return x
            merged = _Merged(x, indices, sites)
            source = reshape(expand(source, shape=selected), shape=merged.shape(merged.count))
            result = along_axis(merged.x, merged.index, source, axis=merged.axis)
            result = reshape(result, shape=tuple(x.shape[axis] for axis in merged.order))
            return permute(result, axes=inverse(merged.order))

        super().__init__(
            name,
            reference=reference,
            infer=_put_type,
            vjp=(
                lambda grad, operands, sites: kept(grad, *operands[2:], sites=sites),
                lambda grad, operands, sites: take(grad, *operands[2:], sites=sites),
            ),
            expand=by_scatter,
            direct=direct,
            effect=True,
            moves_only=along_axis is scatter,
        )
        self.in_place = in_place


def _cleared(grad: Operand, *indices: Operand, sites: Sites) -> Operand:
    return put(grad, zeros(grad, TensorType((), grad.dtype)), *indices, sites=sites)


#: `x[indices] = source`. Of repeated positions the last wins.
put: Put = Put("put", _assign, scatter, _cleared, ALWAYS)
#: `x[indices] += source`, where repeated positions add up.
put_add: Put = Put("put_add", _add_at, accumulate, lambda grad, *_, sites: grad, SMALL)


def _repeated_positions(xp: Any, counts: Array, *, total: int) -> Array:
    if total and (not counts.size or least(counts) < 0 or counts.sum() != total):
        return xp.zeros(total)  # a compiled program runs on after the caller's check has failed
    return xp.arange(counts.size).repeat(counts if total else 0)


#: `0, 1, ...`, each as often as the vector `counts` says. Those add up to `total`.
repeated_positions = Primitive(
    "repeated_positions",
    reference=_repeated_positions,
    infer=lambda counts, *, total: TensorType((total,), counts.dtype),
    direct=ALWAYS,
)
