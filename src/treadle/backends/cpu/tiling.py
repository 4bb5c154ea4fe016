"""Choose how a contraction is laid over registers and caches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.microkernels import Grain
from treadle.compiler.kernel import Access, Stage
from treadle.compiler.sums import depth_order
from treadle.ir.lengths import computed, divides, most, same, usual, varies
from treadle.ir.rounding import ceil_div, round_up

#: The packed block of the right factor stays in the second-level cache while rows pass it.
_BLOCK_BYTES = 256 * 1024
_FIRST_LEVEL_BYTES = 32 * 1024
_MOST_BYTES_IN_A_LOOP = 4 << 20
#: Of one row of the left factor, in one pass.
_DEEPEST_BYTES, _DEEPEST_RESIDENT_BYTES = 4096, 16384
_DEEP = 1024
_WIDEST_BLOCK = 512
#: How many rows of the left factor are packed at a time: a few whole cache lines.
_STRIP_ROWS = 48
#: From this many on, a ragged last tile no longer shows, and aligning the right factor repays.
_MANY_ROWS = 200


class Roles(NamedTuple):
    """A contraction's axes as those of `out[row, column] = Σ left[row, k] right[k, column]`."""

    left: Access
    right: Access
    column: int
    row: int
    #: More axes that only the left factor moves along: they share the packed right factor.
    outer_rows: tuple[int, ...]
    batch: tuple[int, ...]
    #: The reduced axes, from the outside in.
    depth: tuple[int, ...]


def roles_of(stage: Stage) -> Roles:
    """Columns become vectors: the axis that lies closest in the result, unless it is too short."""
    result = [abs(usual(stride)) for stride in stage.stores[0].access.at.strides]
    extents = list(map(usual, stage.extents))

    def own_axes(factor: Access, other: Access) -> list[int]:
        return [a for a in stage.kept if _moves(factor, a) and not _moves(other, a)]

    left, right = stage.factors
    column = min(own_axes(left, right) + own_axes(right, left), key=result.__getitem__)
    longest = max(own_axes(left, right) + own_axes(right, left), key=lambda a: min(extents[a], 16))
    # Storing across the grain is slow, and only a long sum hides it.
    deep = math.prod(extents[axis] for axis in stage.reduced) >= _DEEP
    if deep and extents[column] <= 4:
        column = longest
    if _moves(left, column):
        left, right = right, left
    rows = own_axes(left, right)
    row = max(reversed(rows), key=lambda axis: min(usual(stage.block[axis]), _STRIP_ROWS))
    return Roles(
        left,
        right,
        column,
        row,
        tuple(axis for axis in rows if axis != row),
        tuple(axis for axis in stage.kept if axis != column and axis not in rows),
        tuple(depth_order(stage)),
    )


def _moves(factor: Access, axis: int) -> bool:
    return not same(factor.at.strides[axis], 0)


def stays_packed(stage: Stage, roles: Roles, *, in_a_loop: bool) -> bool:
    """Whether a thread can pack all of the right factor once, for all of its tasks and turns."""
    depth = most(math.prod(stage.extents[axis] for axis in roles.depth))
    size = roles.right.buffer.dtype.compute.itemsize
    # A loop would pack it again at every turn, which is worse than reading it from a far cache.
    deepest = _DEEPEST_RESIDENT_BYTES if in_a_loop else _DEEPEST_BYTES
    largest = _MOST_BYTES_IN_A_LOOP if in_a_loop else 2 * _BLOCK_BYTES
    one_pass = len(roles.depth) <= 2 and depth * size <= deepest
    fits = depth * most(stage.extents[roles.column]) * size <= largest
    return one_pass and fits and not roles.batch


def _even_block(count: int, about: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks of `about` that cover `count`."""
    return round_up(ceil_div(count, ceil_div(count, about)), multiple)


class Tiling(NamedTuple):
    lanes: int
    tile_rows: int
    #: The height of the tile for the rows that whole ones leave over.
    edge_rows: int
    tile_vectors: int
    #: How many of the indices of each of `Roles.depth` one pass over the rows takes.
    depth_blocks: tuple[int, ...]
    #: No pass takes more steps.
    most_steps: int
    block_columns: int
    strip_rows: int
    #: How each factor is packed; None where the tile reads it where it lies.
    pack_left: Grain | None
    pack_right: Grain | None
    #: Whether the tile takes two steps of the depth at once.
    paired: bool
    #: Whether the tiles store the result themselves, for want of an epilogue.
    direct: bool
    #: Whether they must not touch memory beyond the last column.
    ragged: bool


def tiling_of(stage: Stage, roles: Roles, isa: Isa, *, resident: bool) -> Tiling:
    """`resident` says that the right factor is packed once and for all."""
    dtype, block = roles.left.buffer.dtype, stage.block
    lanes, paired = isa.lanes(dtype.compute), isa.multiplies_pairs(dtype)
    tile_rows, edge_rows, vectors = _tile_shape(stage, roles, isa)
    ragged = not all(divides(lanes, size) for size in stage.lengths_along(roles.column))
    pack_left = (
        None if _left_is_readable(stage, roles, paired) else _grain(roles.left, roles.row, roles)
    )
    rows = math.prod(usual(block[axis]) for axis in (roles.row, *roles.outer_rows))
    unaligned = ragged and (resident or rows >= _MANY_ROWS or not isa.is_avx512)
    pack_right = _right_packing(
        stage, roles, must=unaligned, repays=resident or rows > 2 * tile_rows
    )

    result = stage.stores[0].access
    plain = len(stage.body) == len(stage.stores) == 1 and result.buffer.dtype is dtype.compute
    masks = isa.is_avx512 or stage.is_nested  # whose next block goes on from what the tiles stored
    direct = plain and same(result.at.strides[roles.column], 1) and (masks or not ragged)

    size = dtype.itemsize if paired else dtype.compute.itemsize
    deepest = _DEEPEST_RESIDENT_BYTES if resident else _DEEPEST_BYTES // (4 if pack_left else 1)
    depth_blocks = _depth_blocks([block[axis] for axis in roles.depth], deepest // size, lanes)
    most_steps = min(most(math.prod(depth_blocks)), deepest // size + lanes)
    widest = min(_WIDEST_BLOCK, _BLOCK_BYTES // (most_steps * size))
    panel = vectors * lanes
    return Tiling(
        lanes=lanes,
        tile_rows=tile_rows,
        edge_rows=edge_rows,
        tile_vectors=vectors,
        depth_blocks=depth_blocks,
        most_steps=most_steps,
        block_columns=_even_block(
            most(block[roles.column]), max(1, widest // panel) * panel, panel
        ),
        strip_rows=_STRIP_ROWS // tile_rows * tile_rows,
        pack_left=pack_left,
        pack_right=pack_right,
        paired=paired,
        direct=direct,
        ragged=ragged and (direct or not pack_right),
    )


def _tile_shape(stage: Stage, roles: Roles, isa: Isa) -> tuple[int, int, int]:
    """The rows of a whole tile, those of the last one, and the vectors of both."""
    rows, vectors = stage.block[roles.row], isa.tile_vectors
    if not varies(stage.extents[roles.column]):
        needed = ceil_div(stage.block[roles.column], isa.lanes(roles.left.buffer.dtype.compute))
        # With a fifth vector, the tile still has enough rows.
        vectors = 5 if vectors == 4 and needed in (5, 9, 10) else _even_block(needed, vectors)
    tile_rows = isa.tile_rows(vectors)
    if varies(rows):
        return tile_rows, ceil_div(tile_rows, 2 if usual(rows) < _MANY_ROWS else 1), vectors
    tile_rows = _even_block(rows, tile_rows)
    return tile_rows, (rows < _MANY_ROWS and rows % tile_rows) or tile_rows, vectors


def _grain(factor: Access, across: int, roles: Roles) -> Grain:
    strides = factor.at.strides
    return (
        "across"
        if same(strides[across], 1)
        else "along"
        if same(strides[roles.depth[-1]], 1)
        else "neither"
    )


def _left_is_readable(stage: Stage, roles: Roles, paired: bool) -> bool:
    dtype, strides, inner = roles.left.buffer.dtype, roles.left.at.strides, roles.depth[-1]
    if not paired:
        return dtype.compute is dtype
    # No row may start or end in the middle of a pair.
    steps = (n for axis, n in enumerate(strides) if axis != inner)
    sizes = (*steps, *stage.lengths_along(inner))
    return same(strides[inner], 1) and all(divides(2, n) for n in sizes)


def _right_packing(stage: Stage, roles: Roles, *, must: bool, repays: bool) -> Grain | None:
    dtype, inner = roles.right.buffer.dtype, roles.depth[-1]
    grain = _grain(roles.right, roles.column, roles)
    readable = dtype.compute is dtype and grain == "across" and not must
    reach = abs(usual(roles.right.at.strides[inner])) * usual(stage.block[inner]) * dtype.itemsize
    return None if readable and not (repays and reach > _FIRST_LEVEL_BYTES) else grain


def _depth_blocks(depth: Sequence[int], deepest: int, lanes: int) -> tuple[int, ...]:
    """A pass takes about `deepest` steps, of the two innermost axes."""
    *outer, inner = depth
    if most(inner) > deepest:
        inner = computed(_inner_pass, inner, deepest, lanes, low=1, high=deepest + lanes)
    swept = outer[-1:]
    if swept and most(swept[0] * inner) > deepest:
        swept = [computed(_swept_pass, swept[0], inner, deepest, low=1, high=most(swept[0]))]
    return *[1] * len(outer[:-1]), *swept, inner


def _inner_pass(inner: int, deepest: int, lanes: int) -> int:
    return min(inner, _even_block(inner, deepest, lanes)) if inner else 1


def _swept_pass(sweeps: int, inner: int, deepest: int) -> int:
    return _even_block(sweeps, max(1, deepest // inner)) if sweeps and inner else 1
