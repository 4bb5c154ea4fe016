"""Which tasks suit a GPU.

A launch costs about two microseconds and a barrier within a block a tenth of that, so stages share
a kernel wherever each block of threads is left with little to do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.backends.cuda.attention import SWEEPS
from treadle.backends.cuda.tiling import (
    ENOUGH,
    LONG_SUM,
    PROCESSORS,
    SHORTEST,
    clamp,
    power_of_two,
    tiling_of,
)
from treadle.compiler.kernel import Cut, Stage
from treadle.compiler.tasks import Target, can_cut
from treadle.ir.rounding import ceil_div

#: Bounds the time to compile a kernel.
_MOST_STAGES = 48
#: What one block of threads does in about a microsecond: elements, and products.
_BRIEF_ELEMENTS = 4096
_BRIEF_PRODUCTS = 16 * 128 * 128


class CudaTarget(Target):
    def __init__(self, *, in_a_loop: bool = False) -> None:
        self.lowerings = {} if in_a_loop else SWEEPS  # which are placed only in the outermost plan

    def inside_a_loop(self) -> Target:
        return CudaTarget(in_a_loop=True)

    def cut_alone(self, stage: Stage) -> Sequence[Cut]:
        """Its tiles are spread over the GPU anyway, so only long sums with few results are cut."""
        if not stage.reduced:
            return ()
        tiling = tiling_of(stage, spread=True)
        axis = max(stage.reduced, key=stage.extents.__getitem__)
        if stage.factors:
            depth = math.prod(stage.extents[a] for a in stage.reduced)
            tasks = min(depth // 128, 4 * PROCESSORS // tiling.count)
            worthwhile = depth > LONG_SUM and tiling.count < ENOUGH
        else:
            tasks = min(tiling.turns, 8 * PROCESSORS // tiling.count)
            worthwhile = tiling.turns > 4
        if not worthwhile or tasks < 2 or not can_cut(stage, axis):
            return ()
        block = power_of_two(ceil_div(stage.extents[axis], tasks))
        return [Cut(axis, block)] if block < stage.extents[axis] else ()

    def rows_per_block(self, members: Sequence[tuple[Stage, int]], rows: int) -> int | None:
        stages = [stage for stage, _ in members]
        if len(members) > _MOST_STAGES or any(_is_solitary(*member) for member in members):
            return None
        widest = max(math.prod(_tile_extents(stage)) for stage in stages)
        if widest <= 1024 and all(_is_brief(stage, 1) for stage in stages):
            return rows
        elements = clamp(widest // (2 * PROCESSORS), 256, _BRIEF_ELEMENTS)
        least = max(_fewest_rows(stage, axis, rows) for stage, axis in members)
        block = min(rows, power_of_two(max(least, elements * rows // widest)))
        plentiful = rows // block >= PROCESSORS
        fits = (_is_brief(s, block / rows) or (plentiful and not s.factors) for s in stages)
        return block if all(fits) else None


def _tile_extents(stage: Stage) -> Sequence[int]:
    return [stage.extents[axis] for axis in stage.kept] if stage.factors else stage.extents


def _is_brief(stage: Stage, share: float) -> bool:
    most = _BRIEF_PRODUCTS if stage.factors else 2 * _BRIEF_ELEMENTS
    return math.prod(stage.extents) * share <= most


def _is_solitary(stage: Stage, axis: int) -> bool:
    if stage.stores[0].mode == "scatter":
        return tiling_of(stage, spread=False).turns > 4
    return bool(stage.factors) and axis in stage.reduced


def _fewest_rows(stage: Stage, axis: int, rows: int) -> int:
    """The fewest of `rows` with which a task fills a tile, or repays its partial results."""
    least = 1
    if stage.factors:
        tiling = tiling_of(stage, spread=False)
        for side in (tiling.rows, tiling.columns):
            if axis in side.axes:
                least = ceil_div(SHORTEST * stage.extents[axis], side.total)
    elif axis in stage.reduced and stage.kept:
        least = 8
    return ceil_div(least * rows, stage.extents[axis])
