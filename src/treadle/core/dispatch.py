"""The one road that every operation on tensors takes: compute or trace, then record on the tape.

The way to a result depends on the operands alone, never on what was called before, so a run that
is resumed gives the same bits as one that never stopped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.core.composite import Composite
from treadle.core.fused import Fused, number, shared_backend
from treadle.core.mode import mode
from treadle.core.mutation import take_view
from treadle.core.tape import OpNode, edge_of
from treadle.core.tensor import Tensor, leaked, wrap
from treadle.ir.interpreter import run_reference
from treadle.ir.op import Op, Params, Primitive
from treadle.ir.primitives.pointwise import Elementwise
from treadle.ir.primitives.views import View, pieces, split, subscript


def apply(op: Op, operands: Sequence[Any], params: Params, backend: Backend = CPU) -> Any:
    """Call `op`. `backend` is where it runs if no operand says so."""
    edges = [edge_of(x) for x in operands] if mode.grad and op.differentiable else ()
    results: Sequence[Tensor]
    if isinstance(op, View):
        results = (take_view(op, operands[0], params),)
    elif isinstance(op, Composite):
        result = op.body.call(operands, params)
        results = result if op.returns_tuple else (result,)
    elif op is split:
        split.infer(*operands, **params)
        cuts = pieces(operands[0]._shape, params["axis"], params["sizes"])
        results = [take_view(subscript, operands[0], cut) for cut in cuts]
    else:
        assert isinstance(op, Primitive)
        backend = shared_backend(op.name, operands, backend)
        if mode.trace is not None:
            results = mode.trace.apply(op, operands, params, backend)
        elif _is_small(op, operands):
            results = _run_directly(op, operands, params, backend)
        else:
            operands = _with_tensors_for_numbers(op, operands)
            results = _compiled.call(operands, {"op": op, "params": tuple(params.items())})
    for edge in edges:
        if edge is not None:
            OpNode(op, edges, operands, params, results)
            break
    return tuple(results) if op.returns_tuple else results[0]


def _is_small(op: Primitive, operands: Sequence[Any]) -> bool:
    for x in operands:
        if isinstance(x, Tensor):
            if x._array is None:
                raise leaked()
            if x._array.size > op.direct:
                return False
    return True


def _run_directly(
    op: Primitive, operands: Sequence[Any], params: Params, backend: Backend
) -> list[Tensor]:
    types = op.infer(*operands, **params)
    arrays = [x._array if isinstance(x, Tensor) else x for x in operands]
    results = run_reference(backend.xp, op, arrays, params, types if op.returns_tuple else (types,))
    return [wrap(array, backend) for array in results]


def _with_tensors_for_numbers(op: Primitive, operands: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(op, Elementwise):
        return operands
    return [x if isinstance(x, Tensor) else number(x, op.scalar_dtype(operands)) for x in operands]


@Fused
def _compiled(*operands: Tensor, op: Primitive, params: Any) -> Any:
    result = apply(op, operands, dict(params))
    return result if op.returns_tuple else (result,)


def _apply(self: Tensor, op: Op, operands: Sequence[Any], params: Params) -> Any:
    return apply(op, operands, params, self._storage.backend)


Tensor._apply = _apply
