"""Run the programs that would be compiled for the CPU on a GPU, real or simulated, instead.

As a plugin, `pytest -p tests.cuda.transplant tests/capture` holds the real one to the CPU's tests.
"""

import numpy as np

from tests.cuda.simulator import native
from treadle.backends.cpu import CPU
from treadle.backends.cuda.backend import open_gpu
from treadle.backends.cuda.gpu import reach
from treadle.backends.cuda.program import CudaExecutable
from treadle.backends.interrupts import Uninterrupted
from treadle.ir.dtypes import BY_NUMPY
from treadle.ir.types import Layout


class Transplanted:
    """Arrays go to the device with their strides and alignment. Scalars stay on the host."""

    def __init__(self, graph, gpu):
        self.gpu, self.program = gpu, CudaExecutable(graph, gpu)
        self.plan, self.describe = self.program.plan, self.program.describe
        self.written = [i for i, value in enumerate(graph.inputs) if value in graph.writes]

    def run(self, inputs):
        with Uninterrupted(), native():  # The CPU's tests take a program for one foreign call.
            return self._run(inputs)

    def _run(self, inputs):
        moved, memories = list(inputs), []
        for i, x in enumerate(inputs):
            if x.ndim and x.size:
                moved[i], memory = self._moved(x)
                memories.append(memory)
        outputs, failure = self.program.run(tuple(moved))
        for i in self.written:
            if moved[i] is not inputs[i]:
                inputs[i][...] = moved[i].get()
        return [x.get() for x in outputs], failure

    def _moved(self, x):
        low, high = (end * x.itemsize for end in reach(Layout.of(x)))
        first = -low + (x.ctypes.data + low) % 16
        staging = np.zeros(first + high + x.itemsize, np.uint8)
        np.ndarray(x.shape, x.dtype, staging, first, x.strides)[...] = x
        memory = self.gpu.from_host(staging)
        (start,) = self.gpu.addresses([memory])
        return self.gpu.view(start + first, Layout.of(x), BY_NUMPY[x.dtype]), memory


def compile_for(gpu):
    """What to put in the place of `CPU.compile_real`."""
    return lambda graph: Transplanted(graph, gpu)


def pytest_configure():
    CPU.takes_lengths = False
    CPU.compile_real = lambda graph: Transplanted(graph, open_gpu().gpu)
