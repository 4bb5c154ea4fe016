"""Build graphs from functions of graph values, and hold their programs to the interpreter."""

import numpy as np

from treadle.backends.cpu import CPU
from treadle.compiler.kernel import Kernel
from treadle.ir.dtypes import BY_NUMPY
from treadle.ir.graph import Graph
from treadle.ir.interpreter import interpret
from treadle.ir.types import Layout, TensorType


def arrays(*operands, dtype=np.float32):
    """Seeded normal arrays in place of the operands that are shapes."""
    rng = np.random.default_rng(0)
    return tuple(
        np.asarray(rng.standard_normal(x), dtype) if isinstance(x, tuple) else x for x in operands
    )


def graph_of(function, *inputs):
    graph = Graph()
    values = [
        graph.add_input(TensorType(x.shape, BY_NUMPY[x.dtype]), Layout.of(x).strides)
        for x in inputs
    ]
    results = function(*values)
    graph.outputs = list(results) if isinstance(results, tuple | list) else [results]
    return graph


def checked(function, *operands, dtype=np.float32, tolerance=1e-5):
    """The plan of `function`, once its results are within `tolerance` of the largest one."""
    inputs = arrays(*operands, dtype=dtype)
    graph = graph_of(function, *inputs)
    program = CPU.compile(graph)
    expected_inputs = [x.copy() for x in inputs]
    expected = interpret(np, graph, expected_inputs)
    outputs, failure = program.run(inputs)
    assert failure is None
    for got, want in zip([*outputs, *inputs], [*expected, *expected_inputs], strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = got.astype(np.float64), want.astype(np.float64)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(initial=0))
    return program.plan


def kernels(plan):
    return [step for step in plan.steps if isinstance(step, Kernel)]


def kinds(plan):
    return [stage.kind for kernel in kernels(plan) for stage in kernel.stages]
