"""Trace a function with symbolic lengths, and run it at other sizes."""

import numpy as np

from treadle.backends.cpu import CPU
from treadle.core.mode import using
from treadle.core.programs import program_for
from treadle.core.trace import Trace
from treadle.ir.dtypes import BY_NUMPY
from treadle.ir.symbolic import Symbols
from treadle.ir.types import TensorType


class Stretched:
    """`function` takes tensors of the shapes and dtypes `types(*sizes)`, and gives a list."""

    def __init__(self, function, types, sizes, symbolic=True):
        self.symbols, trace = Symbols(), Trace("stretched")
        if symbolic:
            trace.graph.symbols, sizes = self.symbols, list(map(self.symbols.new, sizes))
        likes = [TensorType(shape, BY_NUMPY[np.dtype(dtype)]) for shape, dtype in types(*sizes)]
        arguments = [trace.placeholder(like, CPU) for like in likes]
        with using(trace=trace):
            self.graph = trace.finish(function(*arguments))
        self.symbols.close()
        self.state = [storage.array for storage in trace.inputs][len(arguments) :]
        self.program, self.symbolic = program_for(self.graph, CPU), symbolic

    def __call__(self, sizes, arrays):
        """The outputs, and then the state as the call would leave it."""
        assert not self.symbolic or self.symbols.admit(sizes), f"no recording for {sizes}"
        state = [array.copy() for array in self.state]
        outputs, failure = self.program.at(sizes if self.symbolic else ()).run((*arrays, *state))
        if failure:
            raise failure
        return [*outputs, *state]
