"""Give each kernel of a plan its machine code, and write the records that the driver reads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from treadle.backends.cpu import jit
from treadle.backends.cpu.driver import Record
from treadle.backends.cpu.gemm import gemm_routine, schedule_gemm
from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.nest import nest_routine, schedule_nest
from treadle.backends.cpu.routine import Lifter
from treadle.backends.cpu.target import GRID_RANK
from treadle.backends.cpu.tiling import roles_of
from treadle.compiler.kernel import Buffer, Kernel, Stage
from treadle.compiler.plan import Gate, Plan
from treadle.ir.types import Array


class Linker:
    """Owns all that its records point at. The table is the arena, inputs, outputs and constants."""

    def __init__(self, plan: Plan, input_count: int, isa: Isa) -> None:
        self.isa = isa
        self.arena_bytes = plan.arena_bytes
        outputs = 1 + input_count
        self.first = {"input": 1, "output": outputs, "constant": outputs + len(plan.outputs)}
        #: What one thread needs, behind the arena, in the kernel that needs most.
        self.scratch_bytes = 0
        self._owned: list[object] = []

    def locate(self, buffer: Buffer) -> tuple[int | None, int]:
        if buffer.space in self.first:
            return self.first[buffer.space] + buffer.place, 0
        return 0 if buffer.space == "arena" else None, buffer.place

    def records(self, steps: Sequence[Kernel | Gate]) -> Array:
        records = np.zeros((len(steps) + 1, Record.WORDS), np.int64)
        records[:, Record.GATE] = -1
        for record, step in zip(records, steps, strict=False):
            kernel = Kernel((), []) if isinstance(step, Gate) else step
            pairs, scratch_bytes = [], 0
            for stage in kernel.stages:
                address, arguments, scratch_end = self._routine(stage, kernel.temporary_bytes)
                pairs += [address, self._words(arguments)]
                scratch_bytes = max(scratch_bytes, scratch_end)
            grid = (*kernel.grid, *[1] * (GRID_RANK - len(kernel.grid)))
            record[Record.TASKS] = np.prod(grid)
            record[Record.GRID : Record.GRID + GRID_RANK] = grid
            record[Record.STAGE_COUNT], record[Record.STAGES] = (
                len(kernel.stages),
                self._words(pairs),
            )
            record[Record.SCRATCH] = self.arena_bytes
            self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
            if isinstance(step, Gate):
                record[Record.GATE] = step.failed.buffer.place
        self._owned.append(records)
        return records

    def _routine(self, stage: Stage, scratch: int) -> tuple[int, list[int], int]:
        """The routine's address, its arguments, and the end of the scratch memory that it uses."""
        if not stage.factors:
            lifter = Lifter(stage, len(stage.extents) - 1, self.locate)
            nest = schedule_nest(stage, self.isa, lifter)
            return self.address(nest_routine, nest), lifter.arguments, scratch
        roles = roles_of(stage)
        lifter = Lifter(stage, roles.column, self.locate)
        gemm, scratch = schedule_gemm(stage, roles, self.isa, lifter, self.address, scratch)
        return self.address(gemm_routine, gemm), lifter.arguments, scratch

    def address(self, emit: Callable[..., str], *arguments: Hashable) -> int:
        self._owned.append(code := jit.load(self.isa, emit, *arguments))
        return code.address

    def _words(self, numbers: list[int]) -> int:
        self._owned.append(words := np.array(numbers, np.int64))
        return words.ctypes.data
