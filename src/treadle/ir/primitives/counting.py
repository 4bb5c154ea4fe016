"""Primitives whose results have a length that depends on values.

That length is their parameter `count`, a counted symbol, which a program learns from the size of
what the reference returns. Later nodes may use it without using any result, so these have effects.
"""

from __future__ import annotations

from typing import Any

from treadle.ir.dtypes import int64
from treadle.ir.op import ALWAYS, Primitive
from treadle.ir.types import Array, TensorType, Typed

#: The positions at which a vector of booleans is true.
true_positions = Primitive(
    "true_positions",
    reference=lambda xp, mask, *, count: mask.nonzero()[0],
    infer=lambda mask, *, count: TensorType((count,), int64),
    direct=ALWAYS,
    effect=True,
)

#: `0, 1, ...`, each as often as the vector `counts` says, and never if that is negative.
repeats_of = Primitive(
    "repeats_of",
    reference=lambda xp, counts, *, count: xp.arange(counts.size).repeat(counts.clip(0)),
    infer=lambda counts, *, count: TensorType((count,), int64),
    direct=ALWAYS,
    effect=True,
)


def unique_parts(
    xp: Any, x: Array, *, axis: int | None, with_inverse: bool, **_: Any
) -> list[Array]:
    # Asked for the counts, NumPy sorts, which is quicker than the hashing that it does otherwise.
    found, *inverse, counts = xp.unique(
        x, return_inverse=with_inverse, return_counts=True, axis=axis, equal_nan=False
    )
    return [found, *(y.reshape(x.shape if axis is None else -1) for y in inverse), counts]


def _unique_types(
    x: Typed, *, axis: int | None, with_inverse: bool, count: int
) -> list[TensorType]:
    shape = (count,) if axis is None else (*x.shape[:axis], count, *x.shape[axis + 1 :])
    inverse = TensorType(tuple(x.shape) if axis is None else (x.shape[axis],), int64)
    return [TensorType(shape, x.dtype), *[inverse] * with_inverse, TensorType((count,), int64)]


#: The distinct elements, or slices along `axis`; if asked, where each of `x` is among them;
#: and how often each occurs.
distinct = Primitive(
    "distinct", reference=unique_parts, infer=_unique_types, results=(), direct=ALWAYS, effect=True
)
