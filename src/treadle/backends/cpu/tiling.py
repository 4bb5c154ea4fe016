"""Choose how a contraction is laid over registers and caches."""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.microkernels import Grain
from treadle.compiler.kernel import Access, Stage
from treadle.ir.symbolic import most, varies

#: Each row of a tile takes a general register for its address.
_MOST_ROWS = 12
#: The packed block of the right factor stays in the second-level cache while rows pass it.
_BLOCK_BYTES = 256 * 1024
_FIRST_LEVEL_BYTES = 32 * 1024
_DEEPEST_BLOCK = 1024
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
    deep = math.prod(stage.extents[axis] for axis in stage.reduced) >= _DEEPEST_BLOCK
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
    deepest, largest = (4, 16) if in_a_loop else (1, 2)
    one_pass = len(roles.depth) <= 2 and depth * size <= deepest * 4 * _DEEPEST_BLOCK
    small = depth * stage.extents[roles.column] * size <= largest * _BLOCK_BYTES
    return one_pass and small and not roles.batch


def even_block(count: int, about: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks of `about` that cover `count`."""
    return round_up(-(-count // -(-count // about)), multiple)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def panel_vectors(columns: int, lanes: int, isa: Isa) -> int:
    vectors, usual = -(-columns // lanes), isa.registers // 8
    # With a fifth vector, the tile still has enough rows.
    return 5 if usual == 4 and vectors in (5, 9, 10) else even_block(vectors, usual)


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
    size, lanes = dtype.compute.itemsize, isa.lanes(dtype.compute)
    vectors = isa.registers // 8
    if not varies(stage.extents[roles.column]):
        vectors = panel_vectors(block[roles.column], lanes, isa)
    tile_rows = min(_MOST_ROWS, (isa.registers - 1) // vectors - 1)
    edge_rows = tile_rows
    if not varies(stage.block[roles.row]):
        tile_rows = even_block(block[roles.row], tile_rows)
        edge_rows = (block[roles.row] < _MANY_ROWS and block[roles.row] % tile_rows) or tile_rows
    panel, inner = vectors * lanes, roles.depth[-1]
    rows = math.prod(block[axis] for axis in (roles.row, *roles.outer_rows))

    def grain(factor: Access, across: int) -> Grain:
        strides = factor.at.strides
        return "across" if strides[across] == 1 else "along" if strides[inner] == 1 else "neither"

    def reach(factor: Access) -> int:
        return abs(factor.at.strides[inner]) * block[inner] * size

    paired = isa.multiplies_pairs(dtype)
    # Pairs can be read where they lie, if no row starts or ends in the middle of one.
    steps = (n for axis, n in enumerate(roles.left.at.strides) if axis != inner)
    even = all(n % 2 == 0 for n in (*steps, stage.block[inner], stage.extents[inner]))
    as_it_is = roles.left.at.strides[inner] == 1 and even if paired else dtype.compute is dtype
    pack_left = not as_it_is
    ragged = bool(stage.block[roles.column] % lanes or stage.extents[roles.column] % lanes)
    in_lines = dtype.compute is dtype and grain(roles.right, roles.column) == "across"
    readable = in_lines and (not ragged or (isa.has_masks and not resident and rows < _MANY_ROWS))
    result = stage.stores[0].access
    plain = len(stage.body) == len(stage.stores) == 1 and result.buffer.dtype is dtype.compute
    direct = plain and result.at.strides[roles.column] == 1 and (isa.has_masks or not ragged)
    repays = resident or rows > 2 * tile_rows
    pack_right = not readable or (repays and reach(roles.right) > _FIRST_LEVEL_BYTES)

    size >>= paired
    deepest = _DEEPEST_BLOCK * (16 if resident else 1 if pack_left else 4) // size
    depth_blocks = [1] * len(roles.depth)
    depth_blocks[-1] = min(block[inner], even_block(block[inner], deepest, lanes))
    if len(roles.depth) > 1:
        depth_blocks[-2] = even_block(block[roles.depth[-2]], max(1, deepest // depth_blocks[-1]))
    widest = min(_WIDEST_BLOCK, _BLOCK_BYTES // (math.prod(depth_blocks) * size))
    return Tiling(
        lanes,
        tile_rows,
        edge_rows,
        vectors,
        tuple(depth_blocks),
        even_block(block[roles.column], max(1, widest // panel) * panel, panel),
        _STRIP_ROWS // tile_rows * tile_rows,
        grain(roles.left, roles.row) if pack_left else None,
        grain(roles.right, roles.column) if pack_right else None,
        paired,
        direct,
        ragged and (direct or not pack_right),
    )
