"""Run primitives and graphs through their references: the meaning that kernels are held to."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from treadle.ir.op import Params, Primitive
from treadle.ir.types import Array, Typed

if TYPE_CHECKING:
    from treadle.ir.graph import Graph, Node

#: NumPy keeps its error settings in a context variable. Running in a copy of this context
#: silences warnings about overflow and NaN at a tenth of the cost of `np.errstate`.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


def run_reference(
    xp: ModuleType, op: Primitive, arrays: Sequence[Array], params: Params, types: Sequence[Typed]
) -> list[Array]:
    """The results of `op` as contiguous arrays of `types`. 16-bit floats compute in float32."""
    widened = [x.astype(np.float32) if _is_half(x) and not op.moves_only else x for x in arrays]
    results = QUIET.copy().run(op.reference, xp, *widened, **params)
    pairs = zip(results if op.returns_tuple else (results,), types, strict=True)
    return [QUIET.copy().run(xp.asarray, x, t.dtype.numpy, order="C") for x, t in pairs]


def _is_half(x: Array) -> bool:
    return hasattr(x, "dtype") and x.dtype.itemsize == 2 and x.dtype.kind != "i"


def interpret(xp: ModuleType, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of `graph`, after its writes have been stored into `inputs`."""

    def run(node: Node, arrays: list[Array]) -> list[Array]:
        if node.regions:  # its body says where values are 16 bits wide
            return list(node.op.reference(xp, *arrays, **node.params))
        return run_reference(xp, node.op, arrays, node.params, node.outputs)

    arrays = graph.evaluate(inputs, run)
    outputs = [xp.array(arrays[value], order="C") for value in graph.outputs]
    for target, new in [(arrays[t], arrays[value].copy()) for t, value in graph.writes.items()]:
        target[...] = new
    return outputs
