"""Choose how a contraction is laid over registers and caches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.microkernels import Grain
from treadle.compiler.kernel import Access, Stage
from treadle.ir.rounding import ceil_div, round_up
from treadle.ir.symbolic import most, varies

#: Each row of a tile takes a general register for its address.
_MOST_ROWS = 12
#: The packed block of the right factor stays in the second-level cache while rows pass it.
_BLOCK_BYTES = 256 * 1024
_FIRST_LEVEL_BYTES = 32 * 1024
_MOST_BYTES_IN_A_LOOP = 4 << 20
#: Of one row of the left factor, in one pass.
_DEEPEST_BYTES, _DEEPEST_RESIDENT_BYTES = 4096, 16384
_DEEP = 1024
#: A tile covers the two innermost axes of the depth. With fewer steps, its set-up shows.
_SHALLOW = 64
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
    result = stage.stores[0].access.at.strides

    def own_axes(factor: Access, other: Access) -> list[int]:
        return [a for a in stage.kept if factor.at.strides[a] and not other.at.strides[a]]

    left, right = stage.factors
    column = min(own_axes(left, right) + own_axes(right, left), key=lambda a: abs(result[a]))
    longest = max(
        own_axes(left, right) + own_axes(right, left), key=lambda a: min(stage.extents[a], 16)
    )
    # Storing across the grain is slow, and only a long sum hides it.
    deep = math.prod(stage.extents[axis] for axis in stage.reduced) >= _DEEP
    if deep and stage.extents[column] <= 4:
        column = longest
    if left.at.strides[column]:
        left, right = right, left
    rows = own_axes(left, right)
    row = max(reversed(rows), key=lambda axis: min(stage.block[axis], _STRIP_ROWS))
    depth = sorted(stage.reduced, key=lambda axis: -abs(left.at.strides[axis]))
    if (
        math.prod(stage.block[axis] for axis in depth[-2:])
        < _SHALLOW
        < math.prod(stage.block[axis] for axis in depth)
    ):
        depth.sort(key=stage.block.__getitem__)
    return Roles(
        left,
        right,
        column,
        row,
        tuple(axis for axis in rows if axis != row),
        tuple(axis for axis in stage.kept if axis != column and axis not in rows),
        tuple(depth),
    )


def stays_packed(stage: Stage, roles: Roles, *, in_a_loop: bool) -> bool:
    """Whether a thread can pack all of the right factor once, for all of its tasks and turns."""
    depth = math.prod(stage.extents[axis] for axis in roles.depth)
    size = roles.right.buffer.dtype.compute.itemsize
    # A loop would pack it again at every turn, which is worse than reading it from a far cache.
    deepest = _DEEPEST_RESIDENT_BYTES if in_a_loop else _DEEPEST_BYTES
    largest = _MOST_BYTES_IN_A_LOOP if in_a_loop else 2 * _BLOCK_BYTES
    one_pass = len(roles.depth) <= 2 and depth * size <= deepest
    return one_pass and depth * stage.extents[roles.column] * size <= largest and not roles.batch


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
    dtype, block = roles.left.buffer.dtype, tuple(map(most, stage.block))
    lanes, paired = isa.lanes(dtype.compute), isa.multiplies_pairs(dtype)
    tile_rows, edge_rows, vectors = _tile_shape(stage, roles, isa)
    ragged = bool(stage.block[roles.column] % lanes or stage.extents[roles.column] % lanes)
    pack_left = (
        None if _left_is_readable(stage, roles, paired) else _grain(roles.left, roles.row, roles)
    )
    rows = math.prod(block[axis] for axis in (roles.row, *roles.outer_rows))
    unaligned = ragged and (resident or rows >= _MANY_ROWS or not isa.is_avx512)
    pack_right = _right_packing(
        stage, roles, must=unaligned, repays=resident or rows > 2 * tile_rows
    )

    result = stage.stores[0].access
    plain = len(stage.body) == len(stage.stores) == 1 and result.buffer.dtype is dtype.compute
    direct = plain and result.at.strides[roles.column] == 1 and (isa.is_avx512 or not ragged)

    size = dtype.itemsize if paired else dtype.compute.itemsize
    deepest = _DEEPEST_RESIDENT_BYTES if resident else _DEEPEST_BYTES // (4 if pack_left else 1)
    depth_blocks = _depth_blocks([block[axis] for axis in roles.depth], deepest // size, lanes)
    widest = min(_WIDEST_BLOCK, _BLOCK_BYTES // (math.prod(depth_blocks) * size))
    panel = vectors * lanes
    return Tiling(
        lanes=lanes,
        tile_rows=tile_rows,
        edge_rows=edge_rows,
        tile_vectors=vectors,
        depth_blocks=depth_blocks,
        block_columns=_even_block(block[roles.column], max(1, widest // panel) * panel, panel),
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
    tile_rows = min(_MOST_ROWS, (isa.registers - 1) // vectors - 1)
    if varies(rows):
        return tile_rows, tile_rows, vectors
    tile_rows = _even_block(rows, tile_rows)
    return tile_rows, (rows < _MANY_ROWS and rows % tile_rows) or tile_rows, vectors


def _grain(factor: Access, across: int, roles: Roles) -> Grain:
    strides = factor.at.strides
    return (
        "across"
        if strides[across] == 1
        else "along"
        if strides[roles.depth[-1]] == 1
        else "neither"
    )


def _left_is_readable(stage: Stage, roles: Roles, paired: bool) -> bool:
    dtype, strides, inner = roles.left.buffer.dtype, roles.left.at.strides, roles.depth[-1]
    if not paired:
        return dtype.compute is dtype
    # No row may start or end in the middle of a pair.
    steps = (n for axis, n in enumerate(strides) if axis != inner)
    sizes = (*steps, stage.block[inner], stage.extents[inner])
    return strides[inner] == 1 and all(n % 2 == 0 for n in sizes)


def _right_packing(stage: Stage, roles: Roles, *, must: bool, repays: bool) -> Grain | None:
    dtype, inner = roles.right.buffer.dtype, roles.depth[-1]
    grain = _grain(roles.right, roles.column, roles)
    readable = dtype.compute is dtype and grain == "across" and not must
    reach = abs(roles.right.at.strides[inner]) * most(stage.block[inner]) * dtype.itemsize
    return None if readable and not (repays and reach > _FIRST_LEVEL_BYTES) else grain


def _depth_blocks(depth: Sequence[int], deepest: int, lanes: int) -> tuple[int, ...]:
    """A pass takes about `deepest` steps, of the two innermost axes."""
    *outer, inner = depth
    inner = min(inner, _even_block(inner, deepest, lanes))
    swept = [_even_block(n, max(1, deepest // inner)) for n in outer[-1:]]
    return *[1] * len(outer[:-1]), *swept, inner
