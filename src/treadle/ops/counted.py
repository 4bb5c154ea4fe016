"""Results whose shapes depend on values: read at once, or counted by the program of a trace."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from treadle.core.dispatch import apply
from treadle.core.errors import CaptureError
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.graph import Value
from treadle.ir.lengths import same
from treadle.ir.op import Primitive
from treadle.ir.primitives.views import reshape
from treadle.ir.types import Array

READ_ADVICE = (
    "Keep the shape and mask the values: x[mask].sum() is td.where(mask, x, 0).sum(), and "
    "x[mask].mean() is td.where(mask, x, 0).sum() / mask.sum()."
)
#: How many operations back two masks are compared, to tell whether they are the same.
_DEPTH = 6


def values_for_shape(x: Tensor, use: str, advice: str = READ_ADVICE) -> Array:
    """The array of `x`, for a `use` whose result has a shape that depends on it."""
    if mode.trace is not None:
        raise CaptureError.at(
            f"The shape of {use} depends on values, but {mode.trace.name} is being recorded.",
            advice,
        )
    return x._values(use)


def can_count(x: Tensor) -> bool:
    """Whether a trace is active whose program can find a length from the values of `x`."""
    trace = mode.trace
    return (
        trace is not None and trace.graph.symbols is not None and x._storage.backend.takes_lengths
    )


def counted(op: Primitive, x: Tensor, bound: int, **params: Any) -> Any:
    """`op` of `treadle.ir.primitives.counting`, with a length of at most `bound`.

    The same values give the same length, so that `out[y > 0]` goes with `y[y > 0]`.
    """
    trace = mode.trace
    assert trace is not None and trace.graph.symbols is not None
    symbols, x = trace.graph.symbols, x._alias()
    key = op, _recipe(trace.read(x), _DEPTH), x._shape, *params.items()
    if key not in symbols.memo:
        found = apply(op, (x,), params | {"count": 0 if same(bound, 0) else symbols.counted(bound)})
        symbols.memo[key] = list(map(trace.read, found if op.returns_tuple else [found]))
    results = [trace.tensor(value, x._storage.backend) for value in symbols.memo[key]]
    return results if op.returns_tuple else results[0]


def _recipe(x: Value, depth: int) -> Hashable:
    """Equal for two values only if they have the same elements in the same order."""
    node = x.node
    if node is None or not depth or node.op.effect:
        return x
    if node.op is reshape:
        return _recipe(node.inputs[0], depth)
    operands = tuple((_recipe(y, depth - 1), y.shape) for y in node.inputs)
    return node.op, node.outputs.index(x), operands, tuple(map(_setting, node.params.items()))


def _setting(item: tuple[str, Any]) -> Hashable:
    name, value = item
    if isinstance(value, np.ndarray):
        return name, value.dtype, value.shape, value.tobytes()
    return name, repr(value) if type(value) is float else value  # 0.0 is not -0.0
