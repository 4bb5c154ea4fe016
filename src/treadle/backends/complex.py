"""Programs with complex inputs or outputs, on back ends that know only real numbers."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import final

from treadle.backends.base import Backend, Executable
from treadle.compiler.complex import in_real_numbers
from treadle.ir.graph import Graph
from treadle.ir.primitives.complex import numbers_of, pairs_of
from treadle.ir.types import Array


@final
class ComplexProgram(Executable):
    """Views complex arrays as real ones on the way in, and the reverse on the way out."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.program = backend.compile(in_real_numbers(graph, split_scalars=True))
        self._inputs = [i for i, x in enumerate(graph.inputs) if x.dtype.is_complex][::-1]
        self._outputs = [i for i, x in enumerate(graph.outputs) if x.dtype.is_complex]

    def run(self, inputs: tuple[Array, ...]) -> tuple[list[Array], Exception | None]:
        arrays = list(inputs)
        for i in self._inputs:
            z = arrays[i]
            arrays[i : i + 1] = [pairs_of(z)] if z.shape else [z.real, z.imag]
        outputs, failure = self.program.run(tuple(arrays))
        for i in self._outputs:
            outputs[i] = numbers_of(outputs[i])
        return outputs, failure

    def at(self, lengths: Sequence[int]) -> Executable:
        sized = copy.copy(self)
        sized.program = self.program.at(lengths)
        return sized

    def describe(self) -> str:
        return self.program.describe()
