"""The one road that every operation on tensors takes: compute or trace, then record on the tape.

The way to a result depends on the operands alone, never on what was called before, so a run that
is resumed gives the same bits as one that never stopped.

A small operation costs about a microsecond in all, of which each Python call is a twentieth. That
is why `unary` and `binary` stand beside `apply`, and why loops here are written out.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import asarray, ndarray

from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.core.composite import Composite
from treadle.core.fused import Fused, number, shared_backend
from treadle.core.mode import mode
from treadle.core.storage import Storage
from treadle.core.tape import record
from treadle.core.tensor import Tensor, leaked, make, wrap
from treadle.core.views import take_view, view_of
from treadle.ir.dtypes import DType
from treadle.ir.interpreter import QUIET
from treadle.ir.op import Op, Params, Primitive
from treadle.ir.primitives.creation import constant
from treadle.ir.primitives.pointwise import Elementwise
from treadle.ir.primitives.views import View, pieces, split, subscript
from treadle.ir.types import Array, TensorType

_NO_PARAMS: Params = {}
_quiet = QUIET.copy


def apply(op: Any, operands: Sequence[Any], params: Params, backend: Backend = CPU) -> Any:
    """Call `op`. `backend` is where it runs if no operand says so."""
    if type(op) is Composite:
        return op.call(operands, params)
    if type(op) is View:
        return view_of(op, operands[0], params)
    if op is split or mode.trace is not None:
        result = _without_computing(op, operands, params, backend)
        record(op, operands, params, result if op.returns_tuple else (result,))
        return result

    arrays, tracked = [], False
    key = [op, backend, *params.items()]
    for x in operands:
        if isinstance(x, Tensor):
            key += (x._shape, x.dtype, x._storage.backend)
            if x._requires_grad or x._base is not None:
                tracked = True
            if (x := x._array) is None:
                raise leaked()
        else:
            key.append(None)
        arrays.append(x)
    route = op is not constant and _routes.get(tuple(key))
    if not route:
        route = _plan(op, operands, params, backend, tuple(key))
    if not route.plain:
        result = _run(route, op, operands, arrays, params)
    elif op.returns_tuple:
        found = _quiet().run(op.reference, np, *arrays, **params)
        result = found and tuple(map(_adopt, found, route.dtypes))
    else:
        result = _adopt(_quiet().run(op.reference, np, *arrays, **params), route.dtypes[0])
    if tracked or mode.keeper:
        record(op, operands, params, result if op.returns_tuple else (result,))
    return result


def _without_computing(
    op: Primitive, operands: Sequence[Any], params: Params, backend: Backend
) -> Any:
    if op is split:
        return _split(operands[0], params)
    assert mode.trace is not None
    results = mode.trace.apply(op, operands, params, shared_backend(op.name, operands, backend))
    return tuple(results) if op.returns_tuple else results[0]


def _split(x: Tensor, params: Params) -> tuple[Tensor, ...]:
    sizes, axis = params["sizes"], params["axis"]
    if sum(sizes) != x._shape[axis]:
        split.infer(x, **params)  # says what is wrong
    return tuple([take_view(subscript, x, cut) for cut in pieces(x._shape, axis, sizes)])


# Small CPU tensors of one dtype, which NumPy takes as they are.


def unary(op: Primitive, x: Tensor, params: Params = _NO_PARAMS) -> Tensor:
    """`op(x, **params)`."""
    array, dtype = x._array, x.dtype
    plain = type(array) is ndarray and array.size <= op.direct
    if not plain or dtype not in op.native or mode.trace is not None:
        return apply(op, (x,), params)
    try:
        if params:
            array = _quiet().run(op.reference, np, array, **params)
        else:
            array = _quiet().run(op.reference, np, array)
    except ValueError:
        op.infer(x, **params)  # says what is wrong in our own words
        raise
    result = _adopt(array, op.returns or params.get("dtype", dtype))
    if x._requires_grad or x._base is not None or mode.keeper:
        record(op, (x,), params, (result,))
    return result


def binary(op: Elementwise, x: Any, y: Any) -> Tensor:
    """`op(x, y)`. One of them may be a Python number."""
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
        if plain and a.size * b.size > op.direct and x._shape != y._shape:
            plain = False  # two small operands may broadcast to a large result
    if not plain or dtype not in op.native or mode.trace is not None:
        return apply(op, (x, y), _NO_PARAMS)
    try:
        result = _adopt(_quiet().run(op.reference, np, a, b), op.returns or dtype)
    except ValueError:
        op.infer(x, y)  # says what is wrong in our own words
        raise
    if tracked or mode.keeper:
        record(op, (x, y), _NO_PARAMS, (result,))
    return result


def _adopt(result: Array, dtype: DType) -> Tensor:
    """A tensor of what NumPy returned, which may be a scalar, wider, or in another order."""
    array = asarray(result, None, "C")
    if array.dtype is not dtype.numpy:
        array = _quiet().run(array.astype, dtype.numpy)
    shape = array.shape
    return make(Storage(array, shape, CPU), array, shape, dtype)


# Routes.


@dataclass(slots=True)
class _Route:
    """What is decided by the types of the operands, once they have been found valid."""

    backend: Backend
    types: Sequence[TensorType]
    dtypes: Sequence[DType]
    #: Whether the reference runs, and not a compiled program.
    direct: bool
    #: Whether it also runs on the CPU and needs no widening.
    plain: bool
    has_numbers: bool


_routes: dict[Hashable, _Route] = {}
_MOST_ROUTES = 4096
_LONGEST_KEY = 64


def _run(
    route: _Route, op: Any, operands: Sequence[Any], arrays: Sequence[Array], params: Params
) -> Any:
    """Run a program, or a reference that needs more than a plain call."""
    if route.backend is not CPU:  # which CPU tensors may go along is not told by their types
        shared_backend(op.name, operands)
    if not route.direct:
        if route.has_numbers:
            operands = _with_tensors_for_numbers(op, operands)
        return _compiled(op).call(operands, params)
    backend = route.backend
    results = [wrap(x, backend) for x in backend.run_reference(op, arrays, params, route.types)]
    return tuple(results) if op.returns_tuple else results[0]


def _plan(
    op: Primitive,
    operands: Sequence[Any],
    params: Params,
    backend: Backend,
    key: tuple[Hashable, ...],
) -> _Route:
    backend = shared_backend(op.name, operands, backend)
    op.check_complex(operands)
    types = op.infer(*operands, **params)
    types = types if op.returns_tuple else (types,)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    sizes = [x._array.size for x in tensors]
    # Without operands, a program would not know its device.
    work = op.work(sizes, types) if tensors or backend is CPU else 0
    direct = backend.interprets(op, work)
    widens = not op.moves_only and any(x.dtype.compute is not x.dtype for x in tensors)
    plain = direct and backend is CPU and not widens
    has_numbers = isinstance(op, Elementwise) and len(tensors) < len(operands)
    route = _Route(backend, types, [t.dtype for t in types], direct, plain, has_numbers)
    if op is not constant and len(key) <= _LONGEST_KEY:
        if len(_routes) >= _MOST_ROUTES:
            _routes.clear()
        _routes[key] = route
    return route


def _with_tensors_for_numbers(op: Elementwise, operands: Sequence[Any]) -> Sequence[Any]:
    return [x if isinstance(x, Tensor) else number(x, op.scalar_dtype(operands)) for x in operands]


@functools.lru_cache(_MOST_ROUTES)
def _compiled(op: Primitive) -> Fused:
    return Fused(lambda *operands, **params: apply(op, operands, params), op.name, op.lengths)


def apply_beside(self: Tensor, op: Op, operands: Sequence[Any], params: Params) -> Any:
    """`Tensor._apply`, to which an operation hands a call that has `self` among its operands."""
    if type(op) is View:
        return view_of(op, self, params)
    if len(operands) == 2 and type(op) is Elementwise and not params:
        return binary(op, *operands)
    if len(operands) == 1 and isinstance(op, Primitive) and op.native:
        return unary(op, self, params)
    return apply(op, operands, params, self._storage.backend)
