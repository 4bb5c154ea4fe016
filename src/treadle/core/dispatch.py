"""The one road that every operation on tensors takes: compute or trace, then record on the tape.

The way to a result depends on the operands alone, never on what was called before, so a run that
is resumed gives the same bits as one that never stopped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import asarray, ndarray

from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.core.composite import Composite
from treadle.core.fused import Fused, number, shared_backend
from treadle.core.mode import mode
from treadle.core.mutation import take_view
from treadle.core.storage import Storage
from treadle.core.tape import OpNode, edge_of
from treadle.core.tensor import Tensor, leaked, make, wrap
from treadle.ir.dtypes import DType
from treadle.ir.interpreter import QUIET, run_reference
from treadle.ir.op import Op, Params, Primitive
from treadle.ir.primitives.pointwise import Elementwise
from treadle.ir.primitives.views import View, pieces, split, subscript
from treadle.ir.types import Array

_NO_PARAMS: Params = {}
_quiet = QUIET.copy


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


def view_of(view: View, x: Tensor, params: Params) -> Tensor:
    """`view(x, **params)`, by a short cut."""
    result = take_view(view, x, params)
    if (x._requires_grad or x._base is not None) and mode.grad:
        edge = edge_of(x)
        if edge is not None:
            OpNode(view, (edge,), (x,), params, (result,))
    return result


def unary(op: Elementwise, x: Tensor) -> Tensor:
    """`op(x)`, by a short cut where `x` is small and NumPy can take it as it is."""
    array, dtype = x._array, x.dtype
    if (
        type(array) is not ndarray
        or array.size > op.direct
        or dtype not in op.native
        or mode.trace is not None
    ):
        return apply(op, (x,), _NO_PARAMS)
    result = _adopt(_quiet().run(op.reference, np, array), op.returns or dtype)
    if (x._requires_grad or x._base is not None) and op.differentiable and mode.grad:
        edge = edge_of(x)
        if edge is not None:
            OpNode(op, (edge,), (x,), _NO_PARAMS, (result,))
    return result


def binary(op: Elementwise, x: Any, y: Any) -> Tensor:
    """`op(x, y)`, by the same short cut. One of them may be a Python number."""
    if not isinstance(y, Tensor):
        a, b, dtype = x._array, y, x.dtype
        plain = type(a) is ndarray and a.size <= op.direct
        tracked = x._requires_grad or x._base is not None
    elif not isinstance(x, Tensor):
        a, b, dtype = x, y._array, y.dtype
        plain = type(b) is ndarray and b.size <= op.direct
        tracked = y._requires_grad or y._base is not None
    else:
        a, b, dtype = x._array, y._array, x.dtype
        plain = type(a) is type(b) is ndarray and a.size <= op.direct >= b.size and y.dtype is dtype
        tracked = x._requires_grad or y._requires_grad or x._base is not None or y._base is not None
    if not plain or dtype not in op.native or mode.trace is not None:
        return apply(op, (x, y), _NO_PARAMS)
    try:
        result = _adopt(_quiet().run(op.reference, np, a, b), op.returns or dtype)
    except ValueError:
        op.infer(x, y)  # says what is wrong in our own words
        raise
    if tracked and op.differentiable and mode.grad:
        edges = (edge_of(x), edge_of(y))
        if edges[0] is not None or edges[1] is not None:
            OpNode(op, edges, (x, y), _NO_PARAMS, (result,))
    return result


def _adopt(result: Array, dtype: DType) -> Tensor:
    """A tensor of what NumPy returned, which may be a scalar or lie in another order."""
    array = asarray(result, dtype.numpy, "C")
    shape = array.shape
    return make(Storage(array, shape, CPU), array, shape, dtype)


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
    if type(op) is Elementwise and not params:
        if len(operands) == 2:
            return binary(op, *operands)
        if len(operands) == 1:
            return unary(op, self)
    return apply(op, operands, params, self._storage.backend)


Tensor._apply = _apply
