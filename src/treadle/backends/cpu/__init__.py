"""The CPU back end: NumPy arrays, and kernels that are emitted as LLVM IR."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from treadle.backends.base import Backend, Device, Executable
from treadle.backends.cpu.arrays import ALIGNED_RESULT, lasting_empty
from treadle.ir.dtypes import DType
from treadle.ir.graph import Graph
from treadle.ir.types import Array, Shape

if TYPE_CHECKING:
    from treadle.backends.cpu.isa import Isa


class CpuBackend(Backend):
    device = Device("cpu")
    xp = np
    takes_lengths = True
    #: The instruction set to compile for, if not the best that the processor has.
    isa: Isa | None = None

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return lasting_empty(shape, dtype.numpy)

    def for_result(self, shape: Shape, dtype: DType) -> Array:
        small = math.prod(shape) * dtype.itemsize < ALIGNED_RESULT
        return np.empty(shape, dtype.numpy) if small else self.empty(shape, dtype)

    def compile_real(self, graph: Graph) -> Executable:
        # LLVM is loaded by the first compile, not by `import treadle`.
        from treadle.backends.cpu.isa import host
        from treadle.backends.cpu.program import CpuExecutable

        return CpuExecutable(graph, self.isa or host())


CPU = CpuBackend()
