"""Which tasks suit a CPU. Times are rough estimates, in nanoseconds on one core."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.backends.cpu.grids import CORES, cut_contraction
from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.lowerings import LOWERINGS
from treadle.backends.cpu.nest import lanes_of, vector_axis_of
from treadle.backends.cpu.tiling import roles_of, stays_packed, tiling_of
from treadle.backends.cpu.turning import across_the_grain
from treadle.compiler.kernel import Cut, Stage
from treadle.compiler.residence import CHEAP
from treadle.compiler.tasks import Target, block_multiple, can_cut
from treadle.ir.rounding import ceil_div, round_up

#: Handing out a task costs a few hundred nanoseconds, so none is shorter than this.
_SHORTEST_TASK = 1600
#: Work is spread over this many tasks before tasks are made longer.
_ENOUGH_TASKS = 8
_USUAL_TASK = 16000
_MOST_TASKS = 256
_MOST_STAGES = 96
#: A block of a product with fewer rows spends too long on getting started.
_FEWEST_ROWS = 48
_CACHED_BYTES = 768 << 10
#: Tasks that divide the rows of a scatter each pass over all of them, so they take whole lines.
_SHORTEST_SCATTERED_BYTES = 128


def _tasks_for(time: float) -> int:
    tasks = max(min(time / _SHORTEST_TASK, _ENOUGH_TASKS), min(time / _USUAL_TASK, _MOST_TASKS), 1)
    return 1 << int(math.log2(tasks))


class CpuTarget(Target):
    lowerings = LOWERINGS
    takes_winograd = fixes_sums = True

    def __init__(self, isa: Isa, *, in_a_loop: bool = False) -> None:
        self.isa = isa
        self.in_a_loop = in_a_loop
        self._facts: dict[tuple[Stage, int], tuple[float, int, int]] = {}

    def inside_a_loop(self) -> Target:
        """A body that is one kernel needs no barrier: each task runs all of the turns."""
        return CpuTarget(self.isa, in_a_loop=True)

    def time(self, stage: Stage) -> float:
        """A vector is taken to have 16 lanes."""
        if not stage.extents:
            return len(stage.body)
        axis = roles_of(stage).column if stage.factors else vector_axis_of(stage)
        lanes = 1 if not stage.factors and lanes_of(stage, axis, self.isa) == 1 else 16
        vectors = (
            math.prod(stage.extents) / stage.extents[axis] * ceil_div(stage.extents[axis], lanes)
        )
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
            least = _FEWEST_ROWS if stage.factors else 16 if results > 1 else 1
            least = ceil_div(least, depth)
        elif stage.factors:
            roles = roles_of(stage)
            if axis == roles.column:
                return extents[axis]
            rows = math.prod(extents[a] for a in (roles.row, *roles.outer_rows) if a != axis)
            enough = 8 if self.in_a_loop else _FEWEST_ROWS
            enough = enough if stays_packed(stage, roles, in_a_loop=self.in_a_loop) else 256
            if tiling_of(stage, roles, self.isa, resident=False).pack_right is None:
                enough = min(enough, _FEWEST_ROWS)
            least = 1 if axis in roles.batch else ceil_div(enough, rows)
        else:
            least = 16 if axis == across_the_grain(stage, vector_axis_of(stage))[0] else 1
            for store in stage.stores:
                if store.mode == "scatter" and (stride := abs(store.access.at.strides[axis])):
                    piece = stride * store.access.buffer.dtype.itemsize
                    least = max(least, ceil_div(_SHORTEST_SCATTERED_BYTES, piece))
        return max(least, 16) if not stage.factors and axis == vector_axis_of(stage) else least

    def rows_per_block(self, members: Sequence[tuple[Stage, int]], rows: int) -> int | None:
        time, least, shared = 0.0, 1, 0
        for stage, axis in members:
            if (stage, axis) not in self._facts:
                facts = self.time(stage), self._fewest_rows(stage, axis), _shared_bytes(stage, axis)
                self._facts[stage, axis] = facts
            own_time, own_least, own_shared = self._facts[stage, axis]
            time, shared = time + own_time, shared + own_shared
            least = max(least, ceil_div(own_least * rows, stage.extents[axis]))
        wanted, enough = _tasks_for(time), 2 if self.in_a_loop else _ENOUGH_TASKS
        if any(stage.parts for stage, _ in members):  # which make tasks, however short
            wanted = max(wanted, enough)
        if max(1, rows // least) < min(wanted, enough) or len(members) > _MOST_STAGES:
            return None
        if shared > _CACHED_BYTES:  # each block fetches all of that again, so let there be fewer
            few, longer = (2, 2) if self.in_a_loop else (2 * _ENOUGH_TASKS, 4)
            wanted = min(wanted, max(few, rows // (longer * least)))
        return _block(rows, min(wanted, rows // least))

    def innermost_result(self, stage: Stage) -> int:
        return roles_of(stage).column if stage.factors else super().innermost_result(stage)

    def cut_alone(self, stage: Stage) -> Sequence[Cut]:
        wanted = _tasks_for(self.time(stage))
        if wanted == 1:
            return [stage.parts] if stage.parts else ()
        if stage.factors:
            return cut_contraction(stage, wanted, self.isa)
        possible = {
            axis: min(wanted, extent // self._fewest_rows(stage, axis))
            for axis, extent in enumerate(stage.extents)
            if can_cut(stage, axis)
        }
        axis = max(possible, key=lambda a: min(possible[a], _ENOUGH_TASKS), default=0)
        tasks = possible.get(axis, 0)
        if tasks < 2:
            return ()
        # Tasks that shared a cache line would keep taking it from each other.
        lanes = 16 if axis == vector_axis_of(stage) else 1
        return [Cut(axis, lanes * _block(ceil_div(stage.extents[axis], lanes), tasks))]


def _shared_bytes(stage: Stage, axis: int) -> int:
    """Of the weights, or of their gradients, that every block of `axis` touches."""
    return sum(
        access.buffer.usual_bytes for access in stage.accesses if not access.at.strides[axis]
    )


def _block(extent: int, limit: int) -> int:
    """The block that cuts `extent` into at most `limit`, and keeps the cores evenly busy."""

    def block_of(count: int) -> int:
        block = ceil_div(extent, max(1, count))
        return min(extent, round_up(block, block_multiple(block)))

    def duration(block: int) -> float:
        return sum(w * min(extent, ceil_div(extent, block * n) * block) for n, w in CORES.items())

    power_of_two = 1 << limit.bit_length() >> 1
    return min(
        map(block_of, (limit, limit - limit % 2, limit - limit % 4, power_of_two)), key=duration
    )
