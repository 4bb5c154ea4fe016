"""Which tasks suit a CPU. Times are rough estimates, in nanoseconds on one core."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.nest import lanes_of
from treadle.backends.cpu.tiling import even_block, panel_vectors, roles_of, round_up
from treadle.compiler.kernel import Cut, Stage
from treadle.compiler.residence import CHEAP
from treadle.compiler.tasks import Target, can_cut

#: Handing out a task costs a few hundred nanoseconds, so none is shorter than this.
_SHORTEST_TASK = 2500
#: Work is spread over this many tasks before tasks are made longer.
_ENOUGH_TASKS = 8
_USUAL_TASK = 16000
_MOST_TASKS = 256
_MOST_STAGES = 96
#: Each task packs the factor that it shares with the others, and these many rows repay that.
_ROWS_PER_PACKING = 64
GRID_RANK = 3


def _tasks_for(time: float) -> int:
    tasks = max(min(time / _SHORTEST_TASK, _ENOUGH_TASKS), min(time / _USUAL_TASK, _MOST_TASKS), 1)
    return 1 << int(math.log2(tasks))


class CpuTarget(Target):
    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self._facts: dict[tuple[int, int], tuple[Stage, float, int]] = {}

    def time(self, stage: Stage) -> float:
        """Counted in vectors of 64 bytes, so that tasks, and with them sums, are alike on any CPU."""
        if not stage.extents:
            return len(stage.body)
        axis = roles_of(stage).column if stage.factors else len(stage.extents) - 1
        lanes = 1 if not stage.factors and lanes_of(stage, self.isa) == 1 else 16
        vectors = math.prod(stage.extents) / stage.extents[axis] * -(-stage.extents[axis] // lanes)
        memory = (
            a.at.strides[axis] or a.gathered for a in stage.accesses if a not in stage.factors
        )
        each = sum(0 if not step else 0.7 if step == 1 else 8 for step in memory)
        each += sum(0.1 if i.op in CHEAP else 1.5 if i.args else 0 for i in stage.body)
        if not stage.factors:
            return vectors * each + 2 * math.prod(stage.extents[:-1])
        depth = math.prod(stage.extents[axis] for axis in stage.reduced)
        return vectors * (stage.factors[0].buffer.dtype.compute.itemsize / 28 + each / depth)

    def _fewest_rows(self, stage: Stage, axis: int) -> int:
        """The shortest block of `axis` at which a task still runs well."""
        extents = stage.extents
        results = math.prod(extents[a] for a in stage.kept)
        if axis in stage.reduced:  # each task stores partial results, which have to be summed
            depth = math.prod(extents[a] for a in stage.reduced if a != axis)
            least = max(64, results // 64) if stage.factors else 16 if results > 1 else 1
            least = -(-least // depth)
        elif stage.factors:
            roles = roles_of(stage)
            if axis == roles.column:
                return extents[axis]
            rows = math.prod(extents[a] for a in (roles.row, *roles.outer_rows) if a != axis)
            least = 1 if axis in roles.batch else -(-_ROWS_PER_PACKING // rows)
        else:
            least = 1
        return max(least, 16) if axis == len(extents) - 1 else least

    def rows_per_task(self, members: Sequence[tuple[Stage, int]], rows: int) -> int | None:
        time, least = 0.0, 1
        for stage, axis in members:
            if (id(stage), axis) not in self._facts:
                facts = stage, self.time(stage), self._fewest_rows(stage, axis)
                self._facts[id(stage), axis] = facts
            _, own_time, own_least = self._facts[id(stage), axis]
            time += own_time
            least = max(least, -(-own_least * rows // stage.extents[axis]))
        wanted, possible = _tasks_for(time), max(1, rows // least)
        if possible < min(wanted, _ENOUGH_TASKS) or len(members) > _MOST_STAGES:
            return None
        return _block(rows, min(wanted, possible))

    def cut_alone(self, stage: Stage) -> Sequence[Cut]:
        wanted = _tasks_for(self.time(stage))
        if wanted == 1:
            return ()
        if stage.factors:
            return self._cut_contraction(stage, wanted)
        possible = {
            axis: min(wanted, extent // self._fewest_rows(stage, axis))
            for axis, extent in enumerate(stage.extents)
            if can_cut(stage, axis)
        }
        axis = max(possible, key=lambda a: min(possible[a], _ENOUGH_TASKS), default=0)
        tasks = possible.get(axis, 0)
        return [Cut(axis, _block(stage.extents[axis], tasks))] if tasks > 1 else ()

    def _cut_contraction(self, stage: Stage, wanted: int) -> list[Cut]:
        """Cut first where that costs nothing, and where it repeats packing only for want of tasks."""
        roles, extents = roles_of(stage), stage.extents
        lanes = self.isa.lanes(roles.left.buffer.dtype.compute)
        panel = panel_vectors(extents[roles.column], lanes, self.isa) * lanes
        rows = max((*roles.outer_rows, roles.row), key=extents.__getitem__)
        depth = max(roles.depth, key=extents.__getitem__)
        few, least_rows = min(wanted, _ENOUGH_TASKS // 2), self._fewest_rows(stage, rows)
        blocks = dict(enumerate(extents))

        def count() -> int:
            return math.prod(-(-extents[axis] // block) for axis, block in blocks.items())

        for axis, least, enough in (
            *((axis, 1, wanted) for axis in roles.batch[:1]),
            (roles.column, 256, wanted),
            (rows, 8 * least_rows, wanted),
            (depth, 8 * self._fewest_rows(stage, depth), few),
            (roles.column, panel, few),
            (rows, least_rows // 2, few),
            (depth, self._fewest_rows(stage, depth), few),
        ):
            multiple = panel if axis == roles.column else 1
            cut = {a for a, block in blocks.items() if block < extents[a]}
            allowed = len(cut | {axis}) <= GRID_RANK
            while allowed and count() < enough and blocks[axis] >= 2 * max(least, multiple):
                blocks[axis] = round_up(-(-blocks[axis] // 2), multiple)
        return [Cut(axis, block) for axis, block in blocks.items() if block < extents[axis]]


def _block(extent: int, tasks: int) -> int:
    """Long blocks are made whole vectors, in case they run along the vector axis."""
    block = even_block(extent, -(-extent // tasks))
    return min(extent, round_up(block, 64)) if block > 1024 else block
