"""The view with freely chosen strides, which may overlap, and its dual."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from treadle.ir.op import Operand, Primitive
from treadle.ir.primitives.creation import iota, zeros
from treadle.ir.primitives.indexing import accumulate, scatter
from treadle.ir.primitives.views import Bound, View, reshape
from treadle.ir.types import Array, Layout, Shape, TensorType


class Walk(NamedTuple):
    """The dimensions that replace `axis`: at `i` they show its element `start + sum(i * steps)`."""

    axis: int
    sizes: Shape
    steps: Shape
    start: int = 0

    @property
    def may_overlap(self) -> bool:
        """False only if no element is shown twice."""
        reach = 0
        for step, size in sorted(zip(self.steps, self.sizes, strict=True)):
            if size > 1 and step <= reach:
                return 0 not in self.sizes
            reach += (size - 1) * step
        return False


def _walked(x: Layout, *, walk: Walk) -> Layout:
    axis, stride = walk.axis, x.strides[walk.axis]
    return Layout(
        (*x.shape[:axis], *walk.sizes, *x.shape[axis + 1 :]),
        (*x.strides[:axis], *[step * stride for step in walk.steps], *x.strides[axis + 1 :]),
        x.offset + walk.start * stride,
    )


def _bind(x: Array, xp: Any = np, *, walk: Walk) -> Bound:
    shape, strides, offset = _walked(Layout(x.shape, x.strides), walk=walk)
    if type(x) is np.ndarray and x.flags.c_contiguous and 0 not in shape:
        return lambda x: np.ndarray(shape, x.dtype, x, offset, strides)  # several times quicker
    key = (slice(None),) * walk.axis + (slice(walk.start, None),)
    return lambda x: xp.lib.stride_tricks.as_strided(x[key], shape, strides)


def _put(put: Any, x: Operand, part: Operand, walk: Walk) -> Operand:
    """`x` with the elements of `part` put where its view shows them."""
    if 0 in part.shape:
        return x
    index = iota.beside(x, size=1) + walk.start
    for size, step in zip(walk.sizes, walk.steps, strict=True):
        index = reshape(index, shape=(*index.shape, 1)) + iota.beside(x, size=size) * step
    before, count, after = x.shape[: walk.axis], math.prod(walk.sizes), x.shape[walk.axis + 1 :]
    index = reshape(index, shape=(*[1] * len(before), count, *[1] * len(after)))
    return put(x, index, reshape(part, shape=(*before, count, *after)), axis=walk.axis)


#: The caller sees to it that the walk stays within its axis.
restride: View = View(
    "restride",
    reference=lambda xp, x, *, walk: _bind(x, xp, walk=walk)(x),
    layout=_walked,
    write_back=lambda x, new, *, walk: _put(scatter, x, new, walk),
    vjp=lambda grad, types, walk: unstride(grad, shape=types[0].shape, walk=walk),
    bind=_bind,
)


def _unstride(xp: Any, part: Array, *, shape: Shape, walk: Walk) -> Array:
    result = xp.zeros(shape, part.dtype)
    seen = restride.reference(xp, result, walk=walk)
    if walk.may_overlap:
        positions = restride.reference(xp, xp.arange(result.size).reshape(shape), walk=walk)
        xp.add.at(result.reshape(-1), positions.ravel(), part.ravel())
    else:
        seen[...] = part
    return result


#: Zeros of `shape`, to which each element of `part` is added where `restride` would take it from.
unstride: Primitive = Primitive(
    "unstride",
    reference=_unstride,
    infer=lambda part, *, shape, walk: TensorType(shape, part.dtype),
    vjp=lambda grad, walk: restride(grad, walk=walk),
    expand=lambda part, *, shape, walk: _put(
        accumulate if walk.may_overlap else scatter,
        zeros(part, TensorType(shape, part.dtype)),
        part,
        walk,
    ),
)
unstride.takes_complex = True
