"""Choose the tiles in which a block of threads works through a stage.

Every tile has two dimensions, and each of those runs over several axes as if they were one. A
small stage waits for memory and not for arithmetic, so it gets small tiles, and many of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from treadle.backends.cuda.attention import Sweep
from treadle.compiler.kernel import Stage
from treadle.ir.rounding import ceil_div

#: About how many blocks of threads keep a large GPU busy. It is not read from the device, so that
#: the order of every sum follows from shapes alone.
PROCESSORS = 128
ENOUGH = PROCESSORS * 3 // 4
#: A contraction that sums more products than this for each result may be cut into several.
LONG_SUM = 1500
#: The shortest side of a tile that the tensor cores take.
SHORTEST = 16
_PRODUCT_TILES = ((128, 128), (64, 128), (64, 64), (32, 64), (32, 32), (16, 32), (16, 16))
#: Positions are dealt out by their remainder, which a prime spreads whatever their stride.
_OWNERS = (1, 7, 31, 127, 509, 2039)
#: Up to this many results, each warp takes a slice of the sum and not a part of the tile.
_SLICED_AREA = 16 * 32
#: Attention, by the bytes of an element and the width of a head: the rows that a block owns, those
#: that it takes in a turn, and its warps; first if it owns queries, then if keys. They are about
#: the largest that ptxas fits into the registers of an H100.
_SWEEP_TILES = {
    (2, 64): ((128, 64, 8), (128, 64, 8)),
    (2, 128): ((128, 64, 8), (128, 32, 8)),
    (2, 256): ((64, 32, 8), (64, 32, 8)),
    (4, 64): ((64, 32, 4), (64, 32, 4)),
    (4, 128): ((64, 16, 4), (32, 16, 4)),
    (8, 64): ((32, 16, 4), (32, 16, 4)),
}


@dataclass(frozen=True)
class Side:
    """`axes`, the last one fastest, as one range of `total` indices, taken `size` at a time."""

    axes: tuple[int, ...] = ()
    total: int = 1
    size: int = 1
    #: Among how many warps those are shared out, along a third dimension.
    slices: int = 1

    @property
    def count(self) -> int:
        return ceil_div(self.total, self.size)


_NONE = Side()


@dataclass(frozen=True)
class Tiling:
    rows: Side
    columns: Side = _NONE
    #: What each tile loops over: the reduced axes, or the axis of a scatter.
    depth: Side = _NONE
    #: The axes of which a tile takes one index.
    batch: Side = _NONE
    #: The same for one turn of the loop.
    outer_depth: Side = _NONE
    #: Among how many tiles the destinations of a scatter are shared out.
    owners: int = 1
    warps: int = 4

    @property
    def counts(self) -> tuple[int, int, int, int]:
        return self.batch.count, self.owners, self.rows.count, self.columns.count

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def turns(self) -> int:
        return self.outer_depth.count * self.depth.count

    def halved(self, beyond: int) -> Tiling:
        """With the longest side of a product's tile half as long, if it is `beyond` this length."""
        name = max(("depth", "rows", "columns"), key=lambda name: _per_warp(getattr(self, name)))
        side = getattr(self, name)
        if _per_warp(side) <= beyond:
            return self
        return replace(self, **{name: replace(side, size=side.size // 2)})


def _per_warp(side: Side) -> int:
    return side.size // side.slices


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def needed_for(stage: Stage, results: Iterable[int]) -> list[int]:
    """The positions of the instructions that those at `results` are computed from, in order."""
    needed = set(results)
    for position in reversed(range(len(stage.body))):
        if position in needed:
            needed.update(stage.body[position].args)
    return sorted(needed)


def tiling_of(stage: Stage, *, spread: bool) -> Tiling:
    """The tiles of one task. If they are not `spread` over the GPU, one block takes all in turn."""
    if isinstance(stage, Sweep):
        return _sweep(stage)
    if stage.factors:
        return _contraction(stage, spread)
    if stage.stores[0].mode == "scatter":
        return _scatter(stage, spread)
    return _fold(stage, spread) if stage.reduced else _map(stage, spread)


def _side(stage: Stage, axes: Sequence[int], most: int = 1, least: int = 1) -> Side:
    total = math.prod(stage.block[axis] for axis in axes)
    return Side(tuple(axes), total, clamp(power_of_two(total), least, most))


def _elements(stage: Stage, most: int) -> int:
    """The size of a tile, which shrinks with the number of values that it keeps in registers."""
    return max(512, most // power_of_two(ceil_div(len(stage.accesses), 3)))


def _map(stage: Stage, spread: bool) -> Tiling:
    axes = list(range(len(stage.extents)))
    small = spread and math.prod(stage.extents) < 4 * PROCESSORS * 1024
    elements = 512 if small else _elements(stage, 1024 if spread else 2048)
    outer, last = axes[:-1], axes[-1:]
    # What is transposed wants a square tile, so that both sides touch whole cache lines.
    strides = [a.at.strides for a in stage.accesses if axes and abs(a.at.strides[-1]) > 1]
    across = [axis for axis in outer if any(abs(s[axis]) == 1 for s in strides)]
    outer.sort(key=across.__contains__)
    columns = _side(stage, last, 32 if across else elements)
    return Tiling(_side(stage, outer, elements // columns.size), columns)


def _fold(stage: Stage, spread: bool) -> Tiling:
    elements = _elements(stage, 4096)
    kept = _side(stage, stage.kept).total
    if len(stage.extents) - 1 in stage.reduced:
        depth = _side(stage, stage.reduced, elements)
        wanted = power_of_two(kept // (4 * PROCESSORS)) if spread else elements
        fewest = 1024 if kept * depth.size <= 1024 else 256
        most = min(max(wanted, fewest // depth.size), elements // depth.size)
        return Tiling(_side(stage, stage.kept, most), depth=depth)
    shallow = elements // _side(stage, stage.reduced, elements).size
    narrowest = 32 if math.prod(stage.extents) > PROCESSORS * elements else 16
    wide = clamp(power_of_two(kept // PROCESSORS), narrowest, clamp(shallow // 2, 128, 1024))
    rows = _side(stage, stage.kept, max(wide, min(shallow, 32) if spread else shallow))
    return Tiling(rows, depth=_side(stage, stage.reduced, elements // rows.size))


def _scatter(stage: Stage, spread: bool) -> Tiling:
    (store,) = stage.stores
    assert store.offset is not None
    axes = range(len(stage.extents))
    along = [axis for axis in axes if not store.access.at.strides[axis]]
    others = [axis for axis in axes if axis not in along]
    leading = (stage.body[position] for position in needed_for(stage, [store.offset]))
    indices = [
        i.attr.at if i.op == "load" else i.attr for i in leading if i.op in ("load", "index")
    ]
    batch = _side(stage, [a for a in others if any(index.strides[a] for index in indices)])
    columns = _side(stage, [axis for axis in others if axis not in batch.axes], 1024)
    depth = _side(stage, along, 1024)
    most = min(depth.total // 2, 32 * PROCESSORS // (batch.count * columns.count))
    if not spread or most < _OWNERS[1]:
        return Tiling(Side(), _side(stage, others, 256), _side(stage, along))
    return Tiling(Side(), columns, depth, batch, owners=max(n for n in _OWNERS if n <= most))


def _contraction(stage: Stage, spread: bool) -> Tiling:
    left, right = (factor.at.strides for factor in stage.factors)
    row_axes = [axis for axis in stage.kept if left[axis] and not right[axis]]
    column_axes = [axis for axis in stage.kept if right[axis] and not left[axis]]
    batch = _side(stage, [axis for axis in stage.kept if axis not in row_axes + column_axes])
    dtype = stage.factors[0].buffer.dtype
    # Each value that the epilogue loads takes as many registers as the sums do.
    largest = 128 * 128 if dtype.itemsize <= 4 and dtype.is_floating_point else 64 * 64
    largest = largest if spread else 32 * 128
    for height, width in _PRODUCT_TILES:
        rows = _side(stage, row_axes, height, SHORTEST)
        columns = _side(stage, column_axes, width, SHORTEST)
        area, count = rows.size * columns.size, batch.count * rows.count * columns.count
        slight = count == 1 and area * _side(stage, stage.reduced).total <= 32**3
        pieces = _pieces(stage) if area <= 64 * 64 else 1
        enough = not spread or slight or count * pieces >= ENOUGH
        if area <= largest and enough:
            break
    if not on_tensor_cores(stage):
        return Tiling(rows, columns, _side(stage, stage.reduced), batch)
    deepest = 128 if area <= 16 * 32 else 64 if area <= 32 * 64 or dtype.itemsize == 2 else 32
    depth, outer = _side(stage, stage.reduced, deepest, SHORTEST), Side()
    # A loop over the last axis alone needs no division for each element.
    *leading, last = stage.reduced
    inner = _side(stage, [last], deepest, SHORTEST)
    if leading and inner.count * inner.size <= 1.25 * inner.total:
        depth, outer = inner, _side(stage, leading)
    if area <= _SLICED_AREA and depth.size >= 4 * SHORTEST and dtype.itemsize <= 4:
        depth = replace(depth, slices=4)
    return Tiling(rows, columns, depth, batch, outer, warps=8 if area >= 128 * 128 else 4)


def head_side(stage: Sweep, letter: str) -> Side:
    """The width of the queries or of the values, which one tile spans."""
    axis = stage.axis(letter)
    return _side(stage, [axis], max(SHORTEST, power_of_two(stage.extents[axis])), SHORTEST)


def _sweep(stage: Sweep) -> Tiling:
    width = max(64, *(head_side(stage, letter).size for letter in "ev"))
    for_queries, for_keys = _SWEEP_TILES[stage.dtype.itemsize, width]
    owned, swept, warps = for_keys if stage.owned == "k" else for_queries
    return Tiling(
        _side(stage, [stage.axis(stage.owned)], owned),
        depth=_side(stage, [stage.axis(stage.swept)], swept),
        batch=_side(stage, range(stage.axis("q"))),
        warps=warps,
    )


def _pieces(stage: Stage) -> int:
    """Into how many tasks the sums of a contraction are cut, or could be."""
    if stage.cuts:
        return math.prod(ceil_div(stage.extents[axis], block) for axis, block in stage.cuts)
    depth = _side(stage, stage.reduced).total
    longest = max(stage.extents[axis] for axis in stage.reduced)
    return min(depth // 256, longest) if depth > LONG_SUM else 1


def on_tensor_cores(stage: Stage) -> bool:
    """Whether a contraction is made of products of matrices, and not of vectors."""
    depth = math.prod(stage.block[axis] for axis in stage.reduced)
    return depth > 4 and stage.factors[0].buffer.dtype.is_floating_point
