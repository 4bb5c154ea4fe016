"""Sorting, which a compiled program leaves to the host."""

from __future__ import annotations

from typing import Any

from treadle.ir.dtypes import int64
from treadle.ir.op import ALWAYS, Primitive
from treadle.ir.types import Array, TensorType, type_of

#: From this many elements on, a faster way to sort repays the extra calls that it takes.
_LARGE = 2048


def _ordered_bits(xp: Any, x: Array) -> Array:
    """int32 keys that compare as the elements of `x` sort: NaN last, and both zeros equal."""
    if x.dtype.kind != "f":
        return x.astype(xp.int32)
    bits = xp.where(x == x, x + 0, xp.nan).view(xp.int32)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _stable_order(xp: Any, x: Array, descending: bool) -> Array:
    """The positions that sort the last axis, with equal elements left in their order."""
    size = x.shape[-1]
    if x.size >= _LARGE and x.itemsize <= 4 and size < 1 << 32:
        # With its position in the low half each key is unique, so the vectorised sort, which is
        # not stable, will do. It is several times as fast as a stable `argsort`.
        bits = _ordered_bits(xp, x)
        keys = xp.left_shift(~bits if descending else bits, 32, dtype=xp.int64)
        keys |= xp.arange(size)
        keys.sort()
        keys &= 0xFFFFFFFF
        return keys
    if descending:
        return size - 1 - x[..., ::-1].argsort(kind="stable")[..., ::-1]
    return x.argsort(kind="stable")


def _some_of_the_order(xp: Any, x: Array, descending: bool, ranks: range) -> Array:
    """A part of the order, in time that is linear in what lies outside that part."""
    size = x.shape[-1]
    start, stop = (
        (size - ranks.stop, size - ranks.start) if descending else (ranks.start, ranks.stop)
    )
    cuts = {cut for cut, needed in ((start, start > 0), (stop - 1, stop < size)) if needed}
    chosen = xp.sort(xp.argpartition(x, sorted(cuts))[..., start:stop])
    order = _stable_order(xp, xp.take_along_axis(x, chosen, -1), descending)
    return xp.take_along_axis(chosen, order, -1)


def _ranked(xp: Any, x: Array, *, axis: int, descending: bool, ranks: range) -> Array:
    x = x.swapaxes(axis, -1)
    if x.size >= _LARGE and 0 < len(ranks) <= x.shape[-1] // 4:
        order = _some_of_the_order(xp, x, descending, ranks)
    else:
        order = _stable_order(xp, x, descending)[..., ranks.start : ranks.stop]
    return order.swapaxes(axis, -1)


#: The positions along `axis` of the elements that sorting would put at `ranks`. NaN is the
#: greatest value. The whole order is stable; a part may hold any of the ties at its ends.
ranked = Primitive(
    "ranked",
    reference=_ranked,
    infer=lambda x, *, axis, descending, ranks: TensorType(
        (*x.shape[:axis], len(ranks), *x.shape[axis + 1 :]), int64
    ),
    direct=ALWAYS,
)

#: The integers of a vector in ascending order.
sort_keys = Primitive("sort_keys", reference=lambda xp, x: xp.sort(x), infer=type_of, direct=ALWAYS)
