"""Sorting. A compiled program orders short rows itself, and leaves long ones to the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from treadle.ir.dtypes import int32, int64
from treadle.ir.lengths import bit_length, is_counted, with_elements
from treadle.ir.op import ALWAYS, SMALL, Operand, Primitive
from treadle.ir.primitives.creation import iota, zeros
from treadle.ir.primitives.indexing import gather, scatter
from treadle.ir.primitives.pointwise import cast, eq, ne, where
from treadle.ir.primitives.reductions import reduce_max, reduce_min, reduce_sum, share_among_ties
from treadle.ir.primitives.views import concat, expand, reshape, subscript
from treadle.ir.spans import Run, count_of, span, whole
from treadle.ir.types import Array, Shape, TensorType, type_of

#: From this many elements on, a faster way to sort repays the extra calls that it takes.
_LARGE = 2048
#: How many elements one stands for when a long row is sieved.
_GROUP = 16


def _ordered_bits(xp: Any, x: Array) -> Array:
    """Integers that compare as the elements of `x` sort: NaN last, and both zeros equal."""
    if x.dtype.kind != "f":
        return x.astype(xp.int32)
    bits = xp.where(x == x, x + 0, xp.nan).view(f"i{x.itemsize}")
    sign = 8 * x.itemsize - 1
    return bits ^ ((bits >> sign) & ((1 << sign) - 1))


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
    # CuPy's partition compares with `<`, so a NaN would stay wherever it is.
    keys = _ordered_bits(xp, x) if x.dtype.kind == "f" and xp is not np else x
    chosen = xp.sort(xp.argpartition(keys, sorted(cuts))[..., start:stop])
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
        (*x.shape[:axis], count_of(ranks), *x.shape[axis + 1 :]), int64
    ),
    batch="stacks",
    direct=ALWAYS,
)

#: The integers of each row in ascending order.
sort_keys = Primitive(
    "sort_keys", reference=lambda xp, x: xp.sort(x), infer=type_of, batch="stacks", direct=ALWAYS
)


def is_short(shape: Shape, axis: int) -> bool:
    """Whether comparing all pairs along `axis` takes less time than a call to the host."""
    if 0 in shape or is_counted(size := shape[axis]):
        return False
    return size <= 32 or (not is_counted(*shape) and size * math.prod(shape) <= 1 << 15)


def _sorts_before(x: Operand, y: Operand) -> Operand:
    return (x < y) | (eq(x, x) & ne(y, y)) if x.dtype.is_floating_point else x < y


def is_few_of_many(shape: Shape, axis: int, ranks: Run) -> bool:
    """Whether `ranks` are the first few of so long a row that most of it can be sieved out."""
    if is_counted(*shape) or ranks.start != 0:
        return False
    return 0 < 4 * _GROUP * count_of(ranks) <= shape[axis] and math.prod(shape) > SMALL


def order(x: Operand, *, axis: int, descending: bool, ranks: Run) -> Operand:
    """`ranked`, with as much of the work as suits them done in kernels."""
    if is_short(x.shape, axis):
        return _by_counting(x, axis, descending, ranks)
    if is_few_of_many(x.shape, axis, ranks):
        return _by_sieving(x, axis, descending, ranks)
    return ranked(x, axis=axis, descending=descending, ranks=ranks)


def _by_sieving(x: Operand, axis: int, descending: bool, ranks: Run) -> Operand:
    """The first `k` elements lie in the `k` groups whose own first elements come first."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count, ones = size // _GROUP, (1,) * len(after)
    # A group is every `count`-th element, so that a vector holds one member of many groups.
    grouped = subscript(x, key=(*map(whole, before), whole(_GROUP * count)))
    grouped = reshape(grouped, shape=(*before, _GROUP, count, *after))
    firsts = reduce_max(grouped, axes=(axis,)) if descending else _least(grouped, axis)
    groups = order(firsts, axis=axis + 1, descending=descending, ranks=ranks)
    members = groups + reshape(iota.beside(x, size=_GROUP), shape=(_GROUP, 1, *ones)) * count
    candidates = reshape(members, shape=(*before, _GROUP * count_of(ranks), *after))
    if rest := size % _GROUP:
        ungrouped = reshape(iota.beside(x, size=rest), shape=(rest, *ones)) + (size - rest)
        candidates = concat(candidates, expand(ungrouped, shape=(*before, rest, *after)), axis=axis)
    values = gather(x, candidates, axis=axis)
    return gather(
        candidates, order(values, axis=axis, descending=descending, ranks=ranks), axis=axis
    )


def _least(x: Operand, axis: int) -> Operand:
    """The minimum in the order of sorting, which is NaN only if all are."""
    if not x.dtype.is_floating_point:
        return reduce_min(x, axes=(axis,))
    is_nan = ne(x, x)
    least = reduce_min(where(is_nan, math.inf, x), axes=(axis,))
    return where(reduce_min(is_nan, axes=(axis,)), math.nan, least)


def _by_counting(x: Operand, axis: int, descending: bool, ranks: Run) -> Operand:
    """The rank of an element is the count of those that go before it."""
    shape = tuple(x.shape)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    own = reshape(x, shape=(*before, 1, size, *after))
    other = reshape(x, shape=(*before, size, 1, *after))
    first, second = (own, other) if descending else (other, own)
    places = reshape(iota.beside(x, size=size), shape=(size, *[1] * len(after)))
    narrow = cast(places, dtype=int32)
    wins_ties = reshape(narrow, shape=(size, 1, *[1] * len(after))) < narrow
    goes_before = where(wins_ties, ~_sorts_before(second, first), _sorts_before(first, second))
    rank = reshape(reduce_sum(cast(goes_before, dtype=int32), axes=(axis,)), shape=shape)
    rank = cast(rank, dtype=int64)
    positions = scatter(zeros(x, rank), rank, expand(places, shape=shape), axis=axis)
    return subscript(positions, key=(*map(whole, before), ranks))


def count_before(ascending: Operand, values: Operand, *, with_ties: bool) -> Operand:
    """By bisection, how many of each row of `ascending` lie below each of that row's `values`."""
    size, axis = ascending.shape[-1], len(ascending.shape) - 1
    count = zeros(values, TensorType(tuple(values.shape), int64))
    for bit in reversed(range(bit_length(size))):
        more = count + (1 << bit)
        last = gather(ascending, more - 1, axis=axis)
        is_beyond = last > values if with_ties else last >= values
        count = where((more > size) | is_beyond, count, more)
    return count


def _median_of_array(xp: Any, x: Array) -> Array:
    ordered = x.flatten()
    ordered.sort()
    return ordered[(x.size - 1) // 2 if ordered[-1] == ordered[-1] else -1]


def _median_by_order(x: Operand) -> Operand:
    flat = reshape(x, shape=(math.prod(x.shape),))
    rank = (with_elements(flat.shape[0]) - 1) // 2
    place = order(flat, axis=0, descending=False, ranks=span(rank, 1))
    middle = gather(flat, place, axis=0)
    if x.dtype.is_floating_point:
        middle = where(reduce_max(ne(flat, flat), axes=(0,)), math.nan, middle)
    return reshape(middle, shape=())


#: The lower of the middle elements, of at least one; or NaN if there is one. Ties share the
#: gradient.
median = Primitive(
    "median",
    reference=_median_of_array,
    infer=lambda x: TensorType((), x.dtype),
    vjp=lambda grad, x, out: share_among_ties(grad, x, out, tuple(range(len(x.shape)))),
    expand=_median_by_order,
)
