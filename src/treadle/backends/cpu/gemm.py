"""Emit a contraction: loops over cache blocks, around shared microkernels and its own epilogue.

for each batch, block of columns and block of depth:
    pack the right factor into panels, unless the tiles can read it where it lies
    for each strip of rows:                pack the left factor, if it has to be converted
        for each tile of rows:
            for each panel:                sums in scratch (+)= left @ panel
            after the last block of depth: run the epilogue on the sums
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from treadle.backends.cpu import microkernels
from treadle.backends.cpu.builder import Carried
from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.nest import Nest, NestEmitter, block_ends
from treadle.backends.cpu.routine import Argument, Blocks, Lifter, Place, Routine, Scratch
from treadle.backends.cpu.tiling import Roles, tiling_of
from treadle.backends.cpu.values import Int, Pointer, Vec, smaller, times
from treadle.compiler.kernel import Access, Instr, Stage
from treadle.compiler.memory import ALIGNMENT
from treadle.ir.dtypes import bool_, float32, int64
from treadle.ir.lengths import most, same, varies
from treadle.ir.rounding import ceil_div, round_up

_DISTANT_BYTES = 64 << 10


class Packing(NamedTuple):
    function: Argument
    #: Where in scratch memory the packed factor goes, and the elements from one line to the next.
    offset: Argument
    pitch: Argument


class Gemm(NamedTuple):
    """A lifted and scheduled contraction: everything that its machine code depends on."""

    epilogue: Nest
    left: Place
    right: Place
    sums: Place
    batch: tuple[int, ...]
    outer_rows: tuple[int, ...]
    #: Each reduced axis, with its block if it has several.
    depth: tuple[tuple[int, Argument | None], ...]
    block_columns: Argument
    panel_columns: Argument
    strip_rows: Argument
    tile_rows: Argument
    edge_rows: Argument
    #: The first of a table: a whole tile and that of `edge_rows`, for one vector, two, and so on.
    tiles: Argument
    pack_left: Packing | None
    pack_right: Packing | None
    #: Whether the packed right factor is still there from the thread's task or turn before.
    resident: bool
    paired: bool
    #: What a pass does with the sums of the one before.
    earlier: microkernels.Earlier
    #: Whether the tiles store the result themselves, and the epilogue is not needed.
    direct: bool
    #: What the epilogue touches outside the near caches: it is fetched while the tiles compute.
    distant: tuple[Place, ...]


def schedule_gemm(
    stage: Stage,
    roles: Roles,
    isa: Isa,
    lifter: Lifter,
    address: Callable[..., int],
    scratch: Scratch,
    *,
    resident: bool,
    in_a_loop: bool,
) -> Gemm:
    """`address(emitter, *arguments)` gives the address of the function that the emitter builds."""
    tiling, lift = tiling_of(stage, roles, isa, resident=resident), lifter.lift
    block, columns = tuple(map(most, stage.block)), stage.extents[roles.column]
    dtype, lanes = roles.left.buffer.dtype, tiling.lanes
    panel = tiling.tile_vectors * lanes

    def take(elements: int, lasting: bool = False) -> Argument:
        return lift(scratch.take(elements * dtype.compute.itemsize, lasting=lasting))

    def packing(
        grain: microkernels.Grain | None, width: int, pitch: int, lasting: bool = False
    ) -> Packing | None:
        *sweeps, inner = tiling.depth_blocks
        steps = most(math.prod(sweeps) * ceil_div(inner, 1 + tiling.paired))
        elements = min(steps, tiling.most_steps) * width + lanes * pitch
        function = grain and address(microkernels.pack, dtype, lanes, grain, tiling.paired)
        return Packing(lift(function), take(elements, lasting), lift(pitch)) if function else None

    def tile(rows: int, vectors: int) -> Argument:
        used = varies(columns) or any(
            n and (n - 1) % panel // lanes + 1 == vectors
            for n in (columns, block[roles.column], columns % block[roles.column], panel)
        )
        shape = dtype.compute, lanes, rows, vectors, tiling.paired, tiling.ragged
        return lift(address(microkernels.tile, *shape) if used else 0)

    heights = tiling.tile_rows, tiling.edge_rows
    tiles = [tile(rows, vectors + 1) for vectors in range(tiling.tile_vectors) for rows in heights]
    depth = tuple(
        (axis, None if same(size, stage.block[axis]) else lift(size))
        for axis, size in zip(roles.depth, tiling.depth_blocks, strict=True)
    )
    rows_kept = tiling.tile_rows
    if any(size for _, size in depth):
        others = math.prod(block[axis] for axis in roles.outer_rows)
        rows_kept = others * round_up(block[roles.row], tiling.tile_rows)
    block_columns = lift(tiling.block_columns)
    strides = {roles.row: block_columns, roles.column: 1}
    motion: Any = tuple(strides.get(axis, 0) for axis in range(len(block)))
    kept = 0 if tiling.direct else rows_kept * tiling.block_columns
    sums = Place(dtype.compute, None, take(kept), motion)
    body = (Instr("load", i.dtype, (), sums) if i.op == "product" else i for i in lifter.body())
    epilogue = Nest(
        lifter.extents(),
        tuple(body),
        lifter.stores(),
        (roles.row, roles.column),
        (),
        roles.column,
        lanes,
        *block_ends(stage, roles.column, lanes),
        has_ldexp=isa.is_avx512,
    )
    strip_pitch = round_up(tiling.strip_rows, lanes)
    packed_columns = round_up(block[roles.column], panel) if resident else tiling.block_columns
    distant = [] if tiling.direct else [a for a in stage.accesses if _is_distant(a, stage, roles)]
    # Only where the passes follow from the depth alone may they show in the result.
    continues = stage.parts or in_a_loop or dtype.compute is not dtype
    return Gemm(
        epilogue=epilogue,
        left=lifter.access(roles.left),
        right=lifter.access(roles.right),
        sums=sums,
        batch=roles.batch,
        outer_rows=roles.outer_rows,
        depth=depth,
        block_columns=block_columns,
        panel_columns=lift(panel),
        strip_rows=lift(tiling.strip_rows),
        tile_rows=lift(tiling.tile_rows),
        edge_rows=lift(tiling.edge_rows),
        tiles=tiles[0],
        pack_left=packing(tiling.pack_left, strip_pitch, strip_pitch),
        pack_right=packing(tiling.pack_right, packed_columns, panel, resident),
        resident=resident,
        paired=tiling.paired,
        earlier=microkernels.Earlier.CONTINUE if continues else microkernels.Earlier.ADD,
        direct=tiling.direct,
        distant=tuple(dict.fromkeys(map(lifter.access, distant))),
    )


def _is_distant(access: Access, stage: Stage, roles: Roles) -> bool:
    streams = same(access.at.strides[roles.column], 1) and not same(access.at.strides[roles.row], 0)
    large = access.buffer.space != "task" and access.buffer.usual_bytes >= _DISTANT_BYTES
    is_factor = any(access is factor for factor in stage.factors)
    return streams and large and not access.gathered and not is_factor


def gemm_routine(gemm: Gemm) -> str:
    emitter = _GemmEmitter(gemm)
    emitter.emit()
    return emitter.code.finish()


class _Factor(NamedTuple):
    """A factor as a tile reads it: strides along its own side, the depth and the sweeps."""

    start: Pointer
    side: Int
    k: Int
    sweep: Int


class _GemmEmitter(Blocks):
    def __init__(self, gemm: Gemm) -> None:
        epilogue = gemm.epilogue
        super().__init__(
            Routine(has_ldexp=epilogue.has_ldexp),
            [gemm.left, gemm.right, *epilogue.places],
            epilogue.extents,
        )
        self.gemm = gemm
        self.row, self.column = epilogue.order
        self.sums = Carried(self.cursors.pop(gemm.sums))
        self.result, self.store = epilogue.stores[0]
        self.inner = gemm.depth[-1][0]
        self.swept = gemm.depth[-2][0] if len(gemm.depth) > 1 else None
        self.in_passes = not gemm.direct and any(block for _, block in gemm.depth)

    def emit(self) -> None:
        gemm, code = self.gemm, self.code
        with ExitStack() as loops:
            for axis in gemm.batch:
                loops.enter_context(self.along(axis))
            column = loops.enter_context(self.along(self.column, code.number(gemm.block_columns)))
            first = last = code.const(1, bool_)
            if gemm.direct and self.store.mode == "total":
                first = code.is_at_first_block()
            for axis, block in gemm.depth:
                if block:
                    extent = self.extents[axis]
                    start = loops.enter_context(self.along(axis, code.number(block)))
                    first, last = (
                        first & start.eq(0),
                        last & (start + self.extents[axis]).eq(extent),
                    )
            right = self._right_factor(column)
            # In several passes, the sums of every row have to be kept from one to the next.
            kept = [self.sums] if self.in_passes else []
            for axis in gemm.outer_rows:
                loops.enter_context(self.along(axis, 1, kept))
            if gemm.pack_left:
                loops.enter_context(self.along(self.row, code.number(gemm.strip_rows), kept))
            left = self._pack(gemm.left, self.row, gemm.pack_left, self.cursors[gemm.left])
            tile_rows = code.number(gemm.tile_rows)
            start = loops.enter_context(self.along(self.row, tile_rows, kept))
            self._tiles(
                left._replace(start=left.start + times(start, left.side)), right, first, last
            )
            if not gemm.direct:
                with code.when(last):
                    self._epilogue()
            if self.in_passes:
                self.sums.value += times(tile_rows, code.number(gemm.block_columns))

    @property
    def sweeps(self) -> Int:
        return 1 if self.swept is None else self.extents[self.swept]

    @property
    def steps(self) -> Int:
        """The steps that a tile takes along the innermost axis of the depth."""
        return (self.extents[self.inner] + 1) >> 1 if self.gemm.paired else self.extents[self.inner]

    def _right_factor(self, column: Vec) -> _Factor:
        """Its `side` is the distance between panels, divided by the width of one."""
        gemm, code = self.gemm, self.code
        if gemm.pack_right is None:
            return self._pack(gemm.right, self.column, None, self.cursors[gemm.right])
        depth = times(self.sweeps, self.steps)
        packed, base = self._packed(gemm.pack_right, depth), column * depth if gemm.resident else 0
        stale = code.starts_afresh() if gemm.resident else code.const(1, bool_)
        with code.when(stale), self.along(self.column, code.number(gemm.panel_columns)) as start:
            source = self.cursors[gemm.right]
            self._pack(gemm.right, self.column, gemm.pack_right, source, start * depth + base)
        return packed._replace(start=packed.start + base)

    def _packed(self, packing: Packing, side: Int) -> _Factor:
        pitch = self.code.number(packing.pitch)
        start = self.code.scratch(packing.offset, self.sums.value.dtype)
        return _Factor(start, side, pitch, times(pitch, self.steps))

    def _pack(
        self, place: Place, side: int, packing: Packing | None, start: Pointer, offset: Int = 0
    ) -> _Factor:
        """The current block of a factor. If packed, it goes `offset` elements into its scratch."""
        stride = self.walker.stride
        sweep = 0 if self.swept is None else stride(place, self.swept)
        source = _Factor(start, stride(place, side), stride(place, self.inner), sweep)
        if packing is None and self.gemm.paired:
            return _Factor(start.to(float32), source.side >> 1, 1, sweep >> 1)
        if packing is None:
            return source
        packed = self._packed(packing, 1)
        with self.code.loop(self.sweeps) as index:
            self.code.call(
                self.code.function(packing.function),
                source.start + times(index, source.sweep),
                packed.start + (index * packed.sweep + offset),
                *(self.extents[self.inner], self.extents[side], source.k, source.side, packed.k),
            )
        return packed

    def _tiles(self, left: _Factor, right: _Factor, first: Vec, last: Vec) -> None:
        gemm, code = self.gemm, self.code
        columns, panel = self.extents[self.column], code.number(gemm.panel_columns)
        sums = self.cursors[self.result] if gemm.direct else self.sums.value
        pitch = self.walker.stride(self.result if gemm.direct else gemm.sums, self.row)
        is_edge = code.number(gemm.edge_rows) >= self.extents[self.row]
        height = code.const(is_edge, bool_).select(gemm.tiles.slot + 1, gemm.tiles.slot)
        with code.loop(columns, panel) as start:
            width = smaller(panel, columns - start)
            if gemm.distant:
                with code.when(last):
                    self._prefetch(start, width)
            slot: Any = (width - 1) // gemm.epilogue.lanes * 2 + height
            code.call(
                code.function(Argument(slot)),
                *(left.start, right.start + times(start, right.side), sums + start),
                *(self.extents[self.row], width, first.select(0, gemm.earlier, int64)),
                *(self.steps, self.sweeps, pitch),
                *(left.side, left.k, left.sweep, right.k, right.sweep),
            )

    def _prefetch(self, start: Vec, count: Int) -> None:
        corners = {place: self.cursors[place] + start for place in self.gemm.distant}
        with self.code.loop(self.extents[self.row]) as row:
            for line in self.walker.advance(corners, self.row, row).values():
                with self.code.loop(count, ALIGNMENT // line.dtype.itemsize) as column:
                    (line + column).prefetch()

    def _epilogue(self) -> None:
        nest = self.gemm.epilogue
        cursors = {**self.cursors, self.gemm.sums: self.sums.value}
        own = {place: cursors[place] for place in nest.places}
        NestEmitter(self.code, nest, self.walker, self.extents).emit(own)
