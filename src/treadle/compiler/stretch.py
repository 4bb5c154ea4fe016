"""Cut stages whose extents depend on lengths that are known only when the program runs."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.compiler.kernel import Cut, Stage
from treadle.compiler.tasks import Target, block_multiple
from treadle.ir.rounding import ceil_div
from treadle.ir.symbolic import most, usual, varies


class Stretching(Target):
    """As many tasks as `target` wants at the usual lengths, in blocks that follow the actual.

    Each task takes one block.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.takes_winograd = target, target.takes_winograd
        self.lowerings = target.lowerings
        self._usual: dict[Stage, Stage] = {}

    def inside_a_loop(self) -> Target:
        return Stretching(self.target.inside_a_loop())

    def cut_alone(self, stage: Stage) -> Sequence[Cut]:
        cuts = self.target.cut_alone(self._as_usual(stage))
        return [Cut(axis, _stretched(block, stage.extents[axis])) for axis, block in cuts]

    def rows_per_block(self, members: Sequence[tuple[Stage, int]], rows: int) -> int | None:
        block = self.target.rows_per_block(
            [(self._as_usual(s), a) for s, a in members], usual(rows)
        )
        return block and _stretched(block, rows)

    def _as_usual(self, stage: Stage) -> Stage:
        if stage not in self._usual:
            self._usual[stage] = stage.sized(usual)
        return self._usual[stage]


def _stretched(block: int, extent: int) -> int:
    if not varies(extent):
        return block
    multiple = block_multiple(block)

    def block_for(extent: int, tasks: int) -> int:
        return ceil_div(extent, tasks * multiple) * multiple

    # Memory is planned for the longest lengths, so no others may give more tasks than they do.
    tasks = ceil_div(most(extent), block_for(most(extent), ceil_div(usual(extent), block)))
    return block_for(extent, tasks) if tasks > 1 else extent
