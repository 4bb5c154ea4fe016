"""Give each temporary an offset, reusing the memory of those that are dead."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence

from treadle.compiler.kernel import Buffer, Kernel, Space
from treadle.compiler.plan import Command, Plan
from treadle.ir.rounding import round_up

#: A cache line, and the widest vector.
ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


def assign_memory(plan: Plan) -> None:
    moments: list[Command] = []
    for step in plan.steps:
        # Tasks are at different stages at one time, so what a kernel touches lives all through it.
        moments += step.stages if isinstance(step, Kernel) and not step.grid else [step]
        if isinstance(step, Kernel) and step.temporaries:
            step.temporary_bytes = _pack(step.stages, "task")
    plan.arena_bytes = _pack(moments, "arena")


def _pack(moments: Sequence[Command], space: Space) -> int:
    """Place the buffers of `space`, and return the bytes that they need together."""
    births: dict[int, list[Buffer]] = defaultdict(list)
    last_use: dict[Buffer, int] = {}
    for time, moment in enumerate(moments):
        for buffer in (*moment.writes, *moment.reads):
            if buffer.space == space and buffer.nbytes:
                if buffer not in last_use:
                    births[time].append(buffer)
                last_use[buffer] = time
    deaths: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, time in last_use.items():
        deaths[time].append(buffer)

    heap = _Heap()
    for time in range(len(moments)):
        for buffer in sorted(births[time], key=lambda buffer: -buffer.nbytes):
            buffer.place = heap.take(aligned(buffer.nbytes))
        for buffer in deaths[time]:
            heap.give_back(buffer.place, buffer.place + aligned(buffer.nbytes))
    return heap.size


class _Heap:
    """Best fit over the gaps in a range that grows when none is wide enough."""

    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int:
        fitting = [gap for gap in self.gaps if gap[1] - gap[0] >= nbytes]
        if not fitting:
            start = self.gaps.pop()[0] if self.gaps and self.gaps[-1][1] == self.size else self.size
            self.size = start + nbytes
            return start
        start, stop = min(fitting, key=lambda gap: gap[1] - gap[0])
        self.gaps.remove((start, stop))
        if start + nbytes < stop:
            bisect.insort(self.gaps, (start + nbytes, stop))
        return start

    def give_back(self, start: int, stop: int) -> None:
        at = bisect.bisect(self.gaps, (start, stop))
        if at < len(self.gaps) and self.gaps[at][0] == stop:
            stop = self.gaps.pop(at)[1]
        if at and self.gaps[at - 1][1] == start:
            at -= 1
            start = self.gaps.pop(at)[0]
        self.gaps.insert(at, (start, stop))
