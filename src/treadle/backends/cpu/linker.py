"""Give each kernel of a plan its machine code, and write the records that the driver reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from treadle.backends.cpu import driver, jit
from treadle.backends.cpu.driver import Record
from treadle.backends.cpu.gemm import gemm_routine, schedule_gemm
from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.nest import nest_routine, schedule_nest, vector_axis_of
from treadle.backends.cpu.routine import GRID_RANK, Lifter, Scratch
from treadle.backends.cpu.tiling import roles_of, stays_packed
from treadle.backends.cpu.turning import across_the_grain, schedule_turning, turning_routine
from treadle.compiler.kernel import Buffer, Kernel, Stage
from treadle.compiler.plan import Gate, Loop, Plan, Slice, Step
from treadle.ir.types import Array, Shape

#: A routine's address and its arguments.
Call = tuple[int, list[int]]
#: What a thread keeps packed during one kernel.
_MOST_RESIDENT_BYTES = 8 << 20


class Entries(NamedTuple):
    """Where the arrays of one plan are in the table: its arena, and the first of each kind."""

    arena: int
    input: int
    output: int
    constant: int

    def locate(self, buffer: Buffer) -> tuple[int | None, int]:
        if buffer.space in ("arena", "task"):
            return self.arena if buffer.space == "arena" else None, buffer.place
        return getattr(self, buffer.space) + buffer.place, 0


class Linker:
    """Owns all that its records point at."""

    def __init__(self, plan: Plan, input_count: int, isa: Isa) -> None:
        self.isa = isa
        self.arena_bytes = plan.arena_bytes
        self.entries = Entries(0, 1, 1 + input_count, 1 + input_count + len(plan.outputs))
        #: The end of the table: constants, and stand-ins for the entries that loops point.
        self.tail: list[Array] = list(plan.constants)
        #: What one thread needs, behind the arena, in the kernel that needs most.
        self.scratch_bytes = 0
        self._owned: list[object] = []

    def link(self, segments: Sequence[Sequence[Step]]) -> list[list[Array]]:
        """For each step of each segment, its records."""
        linked = [[self._step(step, self.entries) for step in steps] for steps in segments]
        for records in (records for segment in linked for records in segment):
            records[:, Record.SCRATCH] = self.arena_bytes
            records[:, Record.SCRATCH_BYTES] = self.scratch_bytes
        return linked

    def _step(self, step: Step, entries: Entries) -> Array:
        if isinstance(step, Loop):
            return self._loop(step, entries)
        if isinstance(step, Gate):
            return self._record((), [], gate=step.failed.buffer.place)
        assert isinstance(step, Kernel)
        # With two tasks, two threads would each pack once anyway.
        return self._record(step.grid, self._calls(step, entries, math.prod(step.grid) > 2))

    def _record(self, grid: Shape, calls: Sequence[Call], gate: int = -1) -> Array:
        record = np.zeros((1, Record.WORDS), np.int64)
        record[0, : Record.STAGES] = math.prod(grid), *grid, *[1] * (GRID_RANK - len(grid))
        record[0, Record.STAGES], record[0, Record.GATE] = self._stages(calls), gate
        return record

    def _stages(self, calls: Sequence[Call]) -> int:
        pairs = (word for routine, arguments in calls for word in (routine, self._words(arguments)))
        return self._words([len(calls), *pairs])

    def _loop(self, loop: Loop, outer: Entries) -> Array:
        parts = [Slice(loop.arena), *loop.inputs, *loop.outputs]
        first = self.entries.constant + len(self.tail)
        inner = Entries(first, first + 1, first + 1 + len(loop.inputs), first + len(parts))
        self.tail += [*[np.empty(0)] * len(parts), *loop.body.constants]

        starts, moves = [len(parts)], [len(parts)]
        for entry, (buffer, start, step) in enumerate(parts, first):
            whole, offset = outer.locate(buffer)
            starts += [entry, whole or 0, offset + start * buffer.dtype.itemsize]
            moves += [entry, entry, step * buffer.dtype.itemsize]
        begin = self._record((), [(self.address(driver.point), starts)])
        advance = (self.address(driver.point), moves)

        if len(loop.body.steps) != 1 or not isinstance(kernel := loop.body.steps[0], Kernel):
            turn = [*(self._step(s, inner) for s in loop.body.steps), self._record((), [advance])]
            return np.concatenate([begin, np.tile(np.concatenate(turn), (loop.turns, 1))])
        # No task of one kernel reads what another writes, so each can run all of the turns.
        moving = {i for i, part in enumerate(loop.inputs) if part.step}
        varying = {b for b in kernel.reads if b.space == "input" and b.place in moving}
        turn_stages = self._stages([*self._calls(kernel, inner, True, varying), advance])
        arguments = [self.entries.constant + len(self.tail), loop.turns, turn_stages]
        whole_loop = self._record(kernel.grid, [(self.address(driver.repeat), arguments)])
        return np.concatenate([begin, whole_loop])

    def _calls(
        self, kernel: Kernel, entries: Entries, recurs: bool, varying: Collection[Buffer] = ()
    ) -> list[Call]:
        """`recurs` says that a thread runs the kernel several times, in which `varying` changes."""
        scratch, changing = Scratch(kernel.temporary_bytes), {*varying, *kernel.writes}

        def call(stage: Stage) -> Call:
            scratch.next_stage()
            if not stage.factors:
                lifter = Lifter(stage, vector_axis_of(stage), entries.locate)
                if across_the_grain(stage, lifter.vector_axis)[1]:
                    turning = schedule_turning(stage, self.isa, lifter, self.address, scratch)
                    return self.address(turning_routine, turning), lifter.arguments
                nest = schedule_nest(stage, self.isa, lifter)
                return self.address(nest_routine, nest), lifter.arguments
            roles = roles_of(stage)
            same = roles.right.buffer not in changing and not any(roles.right.at.steps)
            fits = scratch.end < _MOST_RESIDENT_BYTES and stays_packed(stage, roles)
            whole = all(axis not in (roles.column, *roles.depth) for axis, _ in stage.cuts)
            resident = recurs and same and fits and whole
            lifter = Lifter(stage, roles.column, entries.locate)
            gemm = schedule_gemm(stage, roles, self.isa, lifter, self.address, scratch, resident)
            return self.address(gemm_routine, gemm), lifter.arguments

        calls = list(map(call, kernel.stages))
        self.scratch_bytes = max(self.scratch_bytes, scratch.end)
        return calls

    def address(self, emit: Callable[..., str], *arguments: Hashable) -> int:
        self._owned.append(code := jit.load(self.isa, emit, *arguments))
        return code.address

    def _words(self, numbers: list[int]) -> int:
        self._owned.append(words := np.array(numbers, np.int64))
        return words.ctypes.data
