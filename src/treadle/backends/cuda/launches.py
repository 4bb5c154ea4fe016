"""Arrange the kernels of a plan into as few launches as their order allows.

Kernels that do not depend on each other share a launch, each with its own blocks of threads.
Kernels that are too small for more than one block follow each other within that block. What is
left is a straight line of launches, which is the cheapest kind of CUDA graph to replay.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from treadle.backends.cuda.attention import Sweep
from treadle.backends.cuda.tiling import PROCESSORS, SHORTEST, tiling_of
from treadle.compiler.kernel import Body, Buffer, Kernel, Stage, Store
from treadle.compiler.memory import aligned, assign_memory
from treadle.compiler.plan import Gate, Loop, Plan
from treadle.ir.dtypes import float64, uint8

#: How many kernels may be put off in order to reach one that joins the launch.
_LOOKAHEAD = 64
#: Bound the time to compile a launch, and its arguments, of which CUDA allows 4 KB.
_MOST_INSTRUCTIONS = 900
_MOST_BUFFERS = 200
#: This many kernels, one after another in a block, take about as long as a launch.
_FEW_KERNELS = 6


class Part:
    """A kernel as blocks of threads: one for each task, or if it has one stage, for each tile."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.spread = len(kernel.stages) == 1
        self.tilings = [tiling_of(stage, spread=self.spread) for stage in kernel.stages]
        tasks = math.prod(kernel.grid)
        self.warps = max(tiling.warps for tiling in self.tilings)
        #: Holds the temporaries of all tasks.
        self.scratch = Buffer(uint8, tasks * kernel.temporary_bytes)
        self.reads = [buffer for buffer in kernel.reads if buffer.space != "task"]
        self.writes = [buffer for buffer in kernel.writes if buffer.space != "task"]
        self.writes += [self.scratch] if self.scratch.size else []
        self.instructions = sum(len(stage.body) + 8 for stage in kernel.stages)
        self.contracts = any(stage.factors for stage in kernel.stages)

    @property
    def blocks(self) -> int:
        return math.prod(self.kernel.grid) * (self.tilings[0].count if self.spread else 1)


@dataclass(eq=False)
class Launch:
    parts: list[Part]

    @property
    def blocks(self) -> int:
        return sum(part.blocks for part in self.parts)

    @property
    def stages(self) -> list[Stage]:
        return [stage for part in self.parts for stage in part.kernel.stages]

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for part in self.parts for buffer in part.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for part in self.parts for buffer in part.writes]

    @property
    def is_compact(self) -> bool:
        instructions = sum(part.instructions for part in self.parts)
        buffers = {*self.reads, *self.writes}
        return instructions <= _MOST_INSTRUCTIONS and len(buffers) <= _MOST_BUFFERS

    def shrink(self, beyond: int = SHORTEST) -> bool:
        """Halve the tiles of products with a side `beyond` this length, and those of attention."""
        before = [part.tilings for part in self.parts]
        for part in self.parts:
            pairs = zip(part.kernel.stages, part.tilings, strict=True)
            part.tilings = [
                tiling.halved(SHORTEST if isinstance(stage, Sweep) else beyond)
                if stage.factors
                else tiling
                for stage, tiling in pairs
            ]
        return before != [part.tilings for part in self.parts]

    def admits(self, part: Part) -> bool:
        joined = Launch([*self.parts, part])
        # All blocks get the registers and shared memory of the greediest, so fewer fit at a time.
        crowded = joined.blocks > 8 * PROCESSORS and any(p.contracts for p in joined.parts)
        return part.warps == self.parts[0].warps and not crowded and joined.is_compact


def schedule(plan: Plan) -> None:
    """Put launches in the place of the kernels of `plan`, and plan its memory anew."""
    steps: list[Any] = []
    for are_kernels, group in itertools.groupby(plan.steps, lambda step: isinstance(step, Kernel)):
        run: list[Any] = list(group)
        steps += _in_series(_side_by_side(deque(_parts(run)))) if are_kernels else run
    for step in steps:
        if isinstance(step, Loop):
            schedule(step.body)
            step.arena.size = step.body.arena_bytes
    plan.steps = steps
    assign_memory(plan)
    for step in steps:
        if isinstance(step, Gate):  # every later launch reads it
            step.failed.buffer.place = plan.arena_bytes
            plan.arena_bytes += aligned(1)


def _parts(kernels: list[Kernel]) -> Iterator[Part]:
    for kernel in kernels:
        if kernel.grid:
            yield Part(kernel)
        else:
            yield from (Part(Kernel((), [s])) for stage in kernel.stages for s in _apart(stage))


def _powers(stage: Stage) -> int:
    return sum(instr.op == "pow" and instr.dtype is float64 for instr in stage.body)


def _apart(stage: Stage) -> list[Stage]:
    """A thread takes a microsecond for a float64 power, and Adam has two for each parameter."""
    if stage.extents or _powers(stage) <= 2:
        return [stage]
    pieces: list[Stage] = []
    for store in stage.stores:
        piece = _only(stage, [store])
        tied = [other for other in pieces if conflict(piece, other)]
        pieces = [other for other in pieces if other not in tied]
        pieces.append(_only(stage, [s for s in stage.stores if _is_among(s, [piece, *tied])]))
    return pieces


def _is_among(store: Store, stages: list[Stage]) -> bool:
    return any(store.access == other.access for stage in stages for other in stage.stores)


def _only(stage: Stage, stores: list[Store]) -> Stage:
    body = Body()
    stores = body.include(replace(stage, stores=tuple(stores)))
    return replace(stage, body=tuple(body.instructions), stores=tuple(stores))


def conflict(first: Stage, second: Stage) -> bool:
    """Whether one of them writes what the other touches."""
    pairs = ((first, second), (second, first))
    return any(_overlap(x, y) for a, b in pairs for x in a.writes for y in b.reads + b.writes)


def _overlap(x: Buffer, y: Buffer) -> bool:
    if x.space == y.space == "task":
        return x.place < y.place + y.nbytes and y.place < x.place + x.nbytes
    return x is y


def _side_by_side(waiting: deque[Part]) -> Iterator[Launch]:
    while waiting:
        launch = Launch([waiting.popleft()])
        read, written = set(launch.reads), set(launch.writes)
        put_off: list[Part] = []
        while waiting and len(put_off) < _LOOKAHEAD:
            part = waiting.popleft()
            free = written.isdisjoint(part.reads + part.writes) and read.isdisjoint(part.writes)
            (launch.parts if free and launch.admits(part) else put_off).append(part)
            read.update(part.reads)
            written.update(part.writes)
        waiting.extendleft(reversed(put_off))
        yield launch


def _in_series(launches: Iterator[Launch]) -> list[Launch]:
    joined: list[Launch] = []
    for launch in launches:
        if joined and _is_slight(joined[-1]) and _is_slight(launch):
            series = Launch([Part(Kernel((), joined[-1].stages + launch.stages))])
            if series.is_compact:
                joined[-1] = series
                continue
        joined.append(launch)
    return joined


def _is_slight(launch: Launch) -> bool:
    lone = [(part.kernel.stages[0], part.tilings[0]) for part in launch.parts if part.spread]
    waits = sum(_powers(s) + (1 if t.depth.total <= 4 else t.turns) for s, t in lone)
    return launch.blocks == len(launch.parts) and waits <= _FEW_KERNELS
