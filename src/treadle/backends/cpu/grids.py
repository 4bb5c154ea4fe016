"""Cut a contraction that is a kernel by itself. Costs are in units of one multiply-add.

More tasks keep more cores busy, but each packs its factors anew, and a cut across the grain of an
operand makes the cores pass its lines back and forth.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import NamedTuple

from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.routine import GRID_RANK
from treadle.backends.cpu.tiling import roles_of
from treadle.compiler.kernel import Cut, Stage
from treadle.ir.rounding import ceil_div, round_up
from treadle.ir.types import Shape

#: Tasks may not depend on the machine, so they are made to suit these numbers of cores, weighted.
CORES = {2: 1.0, 8: 0.25, 32: 0.1}
_COUNTS = (1, 2, 4, 6, 8, 16, 32, 64)
_TASK = 32768
#: For each element: of the right factor, of the left, and from another core.
_PACKING, _READING, _FETCHING = 12, 6, 32


class _Operand(NamedTuple):
    strides: Shape
    #: Whether a core is going to write it, and so has to take it back from the others.
    written: bool


def cut_contraction(stage: Stage, limit: int, isa: Isa) -> tuple[Cut, ...]:
    """The best grid of at most that many tasks, or of the parts of its depth if those are more."""
    roles = roles_of(stage)
    sides = ((*roles.outer_rows, roles.row), (roles.column,), roles.depth, roles.batch)
    operands = [_Operand(x.at.strides, x.buffer.is_updated) for x in stage.factors]
    operands.append(_Operand(stage.stores[0].access.at.strides, True))
    lanes = isa.lanes(roles.left.buffer.dtype.compute)
    panel = isa.tile_vectors * lanes
    return _best(stage.extents, sides, stage.parts, tuple(operands), limit, lanes, panel)


@functools.lru_cache(1024)
def _best(
    extents: Shape,
    sides: tuple[Shape, ...],
    parts: Cut | None,
    operands: tuple[_Operand, ...],
    limit: int,
    lanes: int,
    panel: int,
) -> tuple[Cut, ...]:
    """`sides` has the axes of the rows, the columns, the depth and the batch."""
    axes = [max(side, key=extents.__getitem__) for side in sides if side]
    axes[2], part = parts or (axes[2], extents[axes[2]])
    limit = max(limit, ceil_div(extents[axes[2]], part))
    wholes = [math.prod(extents[axis] for axis in side) for side in sides]
    fetching = {axis: sum(_foreign(x, axis, extents) for x in operands) for axis in axes}

    def choices(axis: int) -> list[int]:
        if axis in sides[2]:
            return [part]
        blocks = [ceil_div(extents[axis], count) for count in _COUNTS if count <= limit]
        if axis in sides[1]:
            narrow = [round_up(block, lanes) for block in blocks if block < 2 * panel]
            blocks = [round_up(block, panel) for block in blocks] + narrow
        return list(dict.fromkeys(min(block, extents[axis]) for block in blocks))

    def duration(blocks: Shape) -> float:
        counts = [ceil_div(extents[axis], block) for axis, block in zip(axes, blocks, strict=True)]
        tasks = math.prod(counts)
        cut = [a for a, n in zip(axes, counts, strict=True) if n > 1 or (parts and a == parts.axis)]
        if tasks > limit or len(cut) > GRID_RANK:
            return math.inf
        shares = [block / extents[axis] for axis, block in zip(axes, blocks, strict=True)]
        rows, columns, depth, batch = map(operator.mul, wholes, [*shares, 1])
        work = depth * (rows * (round_up(blocks[1], lanes) + _READING) + columns * _PACKING)
        task = batch * work + _TASK
        fixed = _FETCHING * min(fetching[axis] for axis in cut or axes)
        return sum(weight * (task * ceil_div(tasks, n) + fixed) for n, weight in CORES.items())

    best = min(itertools.product(*map(choices, axes)), key=duration)
    cuts = [
        Cut(axis, n)
        for axis, n in zip(axes, best, strict=True)
        if n < extents[axis] or (axis, n) == parts
    ]
    # Each core takes a range of tasks, so the first cut is the one that runs between cores.
    return tuple(sorted(cuts, key=lambda cut: (fetching[cut.axis], cut.axis)))


def _foreign(operand: _Operand, axis: int, extents: Shape) -> float:
    """How much a core fetches from the other, if the two divide `axis` between them."""
    strides = operand.strides
    if abs(strides[axis]) == max(map(abs, strides)):
        return 0
    size = math.prod(n for n, stride in zip(extents, strides, strict=True) if stride)
    return size * (0.25 if strides[axis] else 0.5) * (3 if operand.written else 1)
