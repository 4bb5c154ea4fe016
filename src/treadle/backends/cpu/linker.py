"""Give each kernel of a plan its machine code, and write the records that the driver reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from treadle.backends.cpu import driver, jit
from treadle.backends.cpu.gemm import gemm_routine, schedule_gemm
from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.nest import nest_routine, schedule_nest, vector_axis_of
from treadle.backends.cpu.routine import GRID_RANK, Lifter, Scratch
from treadle.backends.cpu.tiling import roles_of, stays_packed
from treadle.backends.cpu.turning import across_the_grain, schedule_turning, turning_routine
from treadle.compiler.kernel import FOLDING, Buffer, Cut, Instr, Kernel, Stage, Store, identity
from treadle.compiler.plan import Command, Gate, Loop, Plan, Slice
from treadle.ir.lengths import is_counted, same, usual
from treadle.ir.types import Array, Shape

#: What a thread keeps packed during one kernel.
_MOST_RESIDENT_BYTES = 8 << 20


class Link(int):
    """The address of another word, counted in bytes from the first until they are loaded."""


class _Unloaded(int):
    """Stands for the address of a routine until all are loaded together. The first is 1."""


class Invocation(NamedTuple):
    #: Its address.
    routine: int
    arguments: list[int]
    #: What it computes, unless it only steers other routines.
    stage: Stage | None = None


class _Record(NamedTuple):
    """See `driver.Record`."""

    grid: Shape
    stages: int
    gate: int = -1
    #: In records.
    back: int = 0
    counter: int = 0


_END = _Record((0,), 0)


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
        #: The numbers that the driver and the routines read.
        self.words: list[int] = []
        #: For each stage, the word that has the address of its routine.
        self.places: dict[Stage, int] = {}
        self._requests: dict[jit.Request, _Unloaded] = {}
        self._code: list[jit.MachineCode] = []

    def link(self, segments: Sequence[Sequence[Command]]) -> list[int]:
        """For each segment, the word at which its records start."""
        linked = [
            [r for step in steps for r in self._step(step, self.entries)] for steps in segments
        ]
        self._code = code = jit.load_all(list(self._requests))
        self._requests.clear()
        self.words = [code[x - 1].address if type(x) is _Unloaded else x for x in self.words]
        return [self._write([*records, _END]) for records in linked]

    def _write(self, records: Sequence[_Record]) -> int:
        start = len(self.words)
        for grid, stages, gate, back, counter in records:
            self.words += math.prod(grid), *grid, *[1] * (GRID_RANK - len(grid))
            self.words += stages, self.arena_bytes, self.scratch_bytes, gate
            self.words += back * driver.Record.WORDS, counter
        return start

    def _step(self, step: Command, entries: Entries) -> list[_Record]:
        if isinstance(step, Loop):
            return self._loop(step, entries)
        if isinstance(step, Gate):
            return [_Record((), self._stages([]), step.failed.buffer.place)]
        assert isinstance(step, Kernel)
        calls = self._calls(step, entries)
        if (first := step.stages[0]).parts and first.is_nested:
            (axis, part), block = first.parts, first.cuts[0].block
            arguments = [first.extents[axis], part, block, self._stages(calls)]
            calls = [Invocation(self.address(driver.run_blocks), arguments)]
        return [_Record(step.grid, self._stages(calls))]

    def _stages(self, calls: Sequence[Invocation]) -> int:
        pairs = [word for call in calls for word in (call.routine, self._words(call.arguments))]
        for i, call in enumerate(calls):
            if call.stage:
                self.places[call.stage] = len(self.words) + 1 + 2 * i
        return self._words([len(calls), *pairs])

    def _loop(self, loop: Loop, outer: Entries) -> list[_Record]:
        parts = [Slice(loop.arena), *loop.inputs, *loop.outputs]
        first = self.entries.constant + len(self.tail)
        counter = first + len(parts)
        inner = Entries(first, first + 1, first + 1 + len(loop.inputs), counter + 1)
        self.tail += [*[np.empty(0)] * (len(parts) + 1), *loop.body.constants]

        starts = [len(parts) + 1, counter, 0, loop.turns]
        moves = [len(parts) + 1, counter, counter, -1]
        for entry, (buffer, start, step) in enumerate(parts, first):
            whole, offset = outer.locate(buffer)
            starts += [entry, whole or 0, offset + start * buffer.dtype.itemsize]
            moves += [entry, entry, step * buffer.dtype.itemsize]
        begin = _Record((), self._stages([Invocation(self.address(driver.point), starts)]))
        advance = Invocation(self.address(driver.point), moves)

        if len(loop.body.steps) != 1 or not isinstance(kernel := loop.body.steps[0], Kernel):
            turn = [record for step in loop.body.steps for record in self._step(step, inner)]
            end = _Record((), self._stages([advance]), back=len(turn) + 1, counter=counter)
            return [begin, *turn, end]
        # No task of one kernel reads what another writes, so each can run all of the turns.
        moving = {i for i, part in enumerate(loop.inputs) if not same(part.step, 0)}
        varying = {b for b in kernel.reads if b.space == "input" and b.place in moving}
        turn_stages = self._stages([*self._calls(kernel, inner, varying), advance])
        arguments = [self.entries.constant + len(self.tail), loop.turns, turn_stages]
        turns = Invocation(self.address(driver.repeat), arguments)
        return [begin, _Record(kernel.grid, self._stages([turns]))]

    def _calls(
        self, kernel: Kernel, entries: Entries, varying: Collection[Buffer] | None = None
    ) -> list[Invocation]:
        """If each task runs the kernel in a loop, `varying` is what changes between turns."""
        scratch, changing = Scratch(kernel.temporary_bytes), {*(varying or ()), *kernel.writes}
        in_a_loop = varying is not None
        # With two tasks, two threads would each pack once anyway.
        recurs = in_a_loop or usual(math.prod(kernel.grid)) > 2

        def call(stage: Stage) -> Invocation:
            usual_call = call_with_elements(stage)
            if not is_counted(*stage.extents):
                return usual_call._replace(stage=stage)
            # Loops run at least once, so where there is nothing to loop over, another routine runs.
            terms = math.prod(stage.extents[axis] for axis in stage.reduced)
            results = math.prod(stage.extents[axis] for axis in stage.kept)
            empty = _without_terms(stage) if is_counted(terms) else None
            otherwise = [call_with_elements(empty)] if empty else []
            stages = self._stages([usual_call]), self._stages(otherwise)
            return Invocation(self.address(driver.choose), [results, terms, *stages], stage)

        def call_with_elements(stage: Stage) -> Invocation:
            scratch.next_stage()
            if not stage.factors:
                lifter = Lifter(stage, vector_axis_of(stage), entries.locate)
                if across_the_grain(stage, lifter.vector_axis)[1]:
                    turning = schedule_turning(stage, self.isa, lifter, self.address, scratch)
                    return Invocation(self.address(turning_routine, turning), lifter.arguments)
                nest = schedule_nest(stage, self.isa, lifter)
                return Invocation(self.address(nest_routine, nest), lifter.arguments)
            roles = roles_of(stage)
            stays = all(same(step, 0) for step in roles.right.at.steps)
            stays &= roles.right.buffer not in changing
            fits = scratch.end - kernel.temporary_bytes < _MOST_RESIDENT_BYTES and stays_packed(
                stage, roles, in_a_loop=in_a_loop
            )
            whole = all(axis not in (roles.column, *roles.depth) for axis, _ in stage.cuts)
            resident = recurs and stays and fits and whole
            lifter = Lifter(stage, roles.column, entries.locate)
            gemm = schedule_gemm(
                stage,
                roles,
                self.isa,
                lifter,
                self.address,
                scratch,
                resident=resident,
                in_a_loop=entries is not self.entries,
            )
            return Invocation(self.address(gemm_routine, gemm), lifter.arguments)

        calls = list(map(call, kernel.stages))
        self.scratch_bytes = max(self.scratch_bytes, scratch.end)
        return calls

    def address(self, emit: Callable[..., str], *arguments: Hashable) -> int:
        request = jit.Request(self.isa, emit, arguments)
        return self._requests.setdefault(request, _Unloaded(1 + len(self._requests)))

    def _words(self, numbers: list[int]) -> Link:
        start = len(self.words)
        self.words += numbers
        return Link(8 * start)


def _without_terms(stage: Stage) -> Stage | None:
    """The map that stores what `stage` does when it has nothing to sum, if it stores anything."""
    body = [Instr.const(0, i.dtype) if i.op == "product" else i for i in stage.body]
    stores = [Store(store.access, store.value) for store in stage.stores]
    if not stage.factors:
        folds = [(s, s.combine or "add") for s in stage.stores if s.mode in FOLDING]
        dtypes = [stage.body[store.value].dtype for store, _ in folds]
        body = [Instr.const(identity(f[1], t), t) for f, t in zip(folds, dtypes, strict=True)]
        stores = [Store(store.access, i) for i, (store, _) in enumerate(folds)]
    if not stores:
        return None
    return Stage(
        tuple(1 if axis in stage.reduced else n for axis, n in enumerate(stage.extents)),
        tuple(body),
        tuple(stores),
        cuts=tuple(Cut(-1, 1) if cut.axis in stage.reduced else cut for cut in stage.cuts),
        parts=None if stage.parts and stage.parts.axis in stage.reduced else stage.parts,
    )
