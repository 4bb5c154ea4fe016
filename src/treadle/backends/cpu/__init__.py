"""The CPU back end: NumPy arrays, and kernels that are emitted as LLVM IR."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from treadle.backends.base import Backend, Device, Executable, totals
from treadle.backends.cpu.arrays import lasting_empty
from treadle.ir.dtypes import DType
from treadle.ir.graph import Graph
from treadle.ir.types import Array, Shape

if TYPE_CHECKING:
    from treadle.backends.cpu.isa import Isa


class CpuBackend(Backend):
    device = Device("cpu")
    xp = np
    #: The instruction set to compile for, if not the best that the processor has.
    isa: Isa | None = None

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return lasting_empty(shape, dtype.numpy)

    def compile(self, graph: Graph) -> Executable:
        # LLVM is loaded by the first compile, not by `import treadle`.
        from treadle.backends.cpu.isa import host
        from treadle.backends.cpu.program import Program

        totals.compiles += 1
        return Program(graph, self.isa or host())


CPU = CpuBackend()
