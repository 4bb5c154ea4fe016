"""A compiled graph on the GPU."""

from __future__ import annotations

import math

from treadle.backends.base import Executable, timelines
from treadle.backends.cuda.attention import place_sweeps
from treadle.backends.cuda.gpu import Gpu
from treadle.backends.cuda.launches import Launch, schedule
from treadle.backends.cuda.linker import VECTOR
from treadle.backends.cuda.runners import Direct, Replay, Runner
from treadle.backends.cuda.target import CudaTarget
from treadle.backends.interrupts import Uninterrupted
from treadle.backends.precision import matmul
from treadle.compiler import make_plan
from treadle.ir.graph import Graph
from treadle.ir.types import Array

#: Up to this many launches cost less than a graph does.
_FEW_LAUNCHES = 3


class CudaExecutable(Executable):
    """Its code is made by the first run, which shows which inputs lie on the host."""

    def __init__(self, graph: Graph, gpu: Gpu) -> None:
        self.gpu = gpu
        self.plan = plan = make_plan(graph, CudaTarget())
        place_sweeps(plan)
        self._summary = plan.summary()
        schedule(plan)
        self._outputs = [(like.shape, like.dtype.numpy) for like in plan.outputs]
        self._runners: dict[object, Runner] = {}
        # An interrupt can fall between two launches, and so between two writes.
        writing = sum(any(b.space == "input" for b in step.writes) for step in plan.steps)
        plain = all(isinstance(step, Launch) for step in plan.steps) and writing <= 1
        self._kind = Direct if plain and len(plan.steps) <= _FEW_LAUNCHES else Replay

    def describe(self) -> str:
        return self._summary

    def run(self, inputs: tuple[Array, ...]) -> tuple[list[Array], Exception | None]:
        gpu = self.gpu
        gpu.enter()
        outputs = [gpu.empty(*like) for like in self._outputs]
        addresses = gpu.addresses((*inputs, *outputs))
        precision = matmul.precision if gpu.chip.has_tensor_cores else "ieee"
        key: tuple[object, ...] = (precision, *map(type, inputs))
        if math.gcd(VECTOR, *addresses) != VECTOR:
            key += tuple([address % VECTOR == 0 for address in addresses])
        with gpu.lock:
            runner = self._runners.get(key)
            if runner is None:
                runner = self._runners[key] = self._kind(gpu, self.plan, inputs, precision)
            gpu.reported = []
            if not (runner.written_on_host or timelines):
                return outputs, runner.run(inputs, outputs, addresses)
            with Uninterrupted():  # its writes are not all made by one launch
                return outputs, runner.run(inputs, outputs, addresses)
