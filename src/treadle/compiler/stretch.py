"""Cut stages whose extents depend on lengths that are known only when the program runs."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.compiler.kernel import Cut, Stage
from treadle.compiler.sums import count_blocks
from treadle.compiler.tasks import Target, block_multiple
from treadle.ir.lengths import at_most, larger, usual, varies
from treadle.ir.rounding import ceil_div, round_up

#: A block that was made of whole vectors stays so.
_LANES = 16


class Stretching(Target):
    """As many tasks as `target` wants at the usual lengths, in blocks that follow the actual."""

    def __init__(self, target: Target) -> None:
        self.target, self.takes_winograd = target, target.takes_winograd
        self.lowerings, self.fixes_sums = target.lowerings, target.fixes_sums
        self._usual: dict[Stage, Stage] = {}

    def inside_a_loop(self) -> Target:
        return Stretching(self.target.inside_a_loop())

    def innermost_result(self, stage: Stage) -> int:
        return self.target.innermost_result(self._as_usual(stage))

    def cut_alone(self, stage: Stage) -> Sequence[Cut]:
        def stretched(axis: int, block: int) -> Cut:
            if stage.parts and stage.parts.axis == axis:
                return stage.parts
            in_rows = any(usual(store.access.at.strides[axis]) == 1 for store in stage.stores)
            multiple = max(block_multiple(block), _LANES if in_rows else 1)
            return Cut(axis, _stretched(block, stage.extents[axis], multiple))

        return [stretched(*cut) for cut in self.target.cut_alone(self._as_usual(stage))]

    def rows_per_block(self, members: Sequence[tuple[Stage, int]], rows: int) -> int | None:
        block = self.target.rows_per_block(
            [(self._as_usual(s), a) for s, a in members], usual(rows)
        )
        return block and _stretched(block, rows, block_multiple(block))

    def _as_usual(self, stage: Stage) -> Stage:
        if stage not in self._usual:
            self._usual[stage] = stage.sized(usual)
        return self._usual[stage]


def _stretched(block: int, extent: int, multiple: int) -> int:
    if not varies(extent):
        return block
    tasks = ceil_div(usual(extent), block)
    if tasks == 1:
        return extent
    # A counted length may be far below the usual, and then fewer tasks will do.
    block = round_up(larger(ceil_div(extent, tasks), ceil_div(block, 2)), multiple)
    at_most(count_blocks(extent, block), tasks)
    return block
