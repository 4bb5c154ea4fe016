"""Tensors that see the memory of another, and share its history."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numpy import ndarray

from treadle.core import epoch
from treadle.core.errors import CaptureError
from treadle.core.mode import mode, using
from treadle.core.tape import record
from treadle.core.tensor import Chain, Size, Tensor, make, root
from treadle.ir.op import Params
from treadle.ir.primitives.complex import RETYPING, as_complex
from treadle.ir.primitives.pointwise import copy
from treadle.ir.primitives.views import Bound, View, reshape
from treadle.ir.spans import Span
from treadle.ir.symbolic import Symbolic
from treadle.ir.types import Array, Shape


def view_of(view: View, x: Tensor, params: Params) -> Tensor:
    """`view(x, **params)`."""
    result = take_view(view, x, params)
    if x._requires_grad or x._base is not None:
        record(view, (x,), params, (result,))
    return result


def take_view(view: View, x: Tensor, params: Params) -> Tensor:
    """`view` of `x`, not yet on the tape. A reshape that strides cannot express views a copy."""
    array = x._array
    if view is reshape and not can_reshape(x, params["shape"]):
        return take_view(view, copy(x._alias()), params)._alias()
    if view in RETYPING:
        return _retyped(view, x, params)
    if array is not None and mode.trace is not None and _has_lengths(params):
        # A view such as `table[:n]` exists only in the trace, which must know whose it is.
        mode.trace.meet(x)
        array = None
    if array is None:
        return _joined(x, None, view.infer(x, **params).shape, ((view, params),))
    try:
        array = view.reference(x._storage.backend.xp, array, **params)
    except ValueError:
        view.infer(x, **params)  # says what is wrong in our own words
        raise
    return _joined(x, array, array.shape, ((view, params),))


def _has_lengths(params: Params) -> bool:
    parts = (part for value in params.values() if isinstance(value, tuple) for part in value)
    return any(type(part) in (Symbolic, Span) for part in parts)


def _retyped(view: View, x: Tensor, params: Params) -> Tensor:
    """A view of complex numbers as real ones, or the reverse, which may need a copy too."""
    array = x._array
    may_be_strided = x._chain or x._storage.lent
    if view is as_complex and may_be_strided and view.layout(x._layout()) is None:
        return _retyped(view, copy(x._alias()), params)._alias()
    if array is not None:
        array = view.reference(x._storage.backend.xp, array, **params)
    shape = view.infer(x, **params).shape if array is None else array.shape
    result = _joined(x, array, shape, ((view, params),))
    result.dtype = RETYPING[view](x.dtype)
    return result


def _joined(x: Tensor, array: Array, shape: Shape, steps: Chain) -> Tensor:
    """The tensor of `array`, which is that of `x` seen through `steps`."""
    result = make(x._storage, array, shape, x.dtype, x._chain + steps)
    if mode.grad:
        base = x if x._base is None else root(x)
        result._base = (base, base._edge)
    return result


def can_reshape(x: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `x` can take `shape` without a copy."""
    if x._array is not None and x._array.flags.c_contiguous:
        return True
    return reshape.layout(x._layout(), shape=shape) is not None


def become_view(x: Tensor, view: Callable[[Tensor], Tensor]) -> None:
    """Turn `x` itself into `view(x)`, as `unsqueeze_` does."""
    trace, storage = mode.trace, x._storage
    if x.requires_grad and x.is_leaf:
        raise RuntimeError("A leaf tensor that needs a gradient cannot change its shape in place.")
    if trace is not None and (storage.array is not None or storage in trace.inputs):
        raise CaptureError.at(
            f"A tensor from outside {trace.name} changes its shape in place, which a replay would "
            "not do again.",
            "Use the method without the final underscore.",
        )
    former = x._alias()
    former._become(x)
    with using(grad=True):
        x._become(view(former))
    if storage.watched:
        epoch.bump()


# A view computes nothing, so most of its time goes into reading its arguments.

_MOST_MEMOS = 1024
_MOST_PARTS = 16
_ABSENT: Any = object()

#: How to take a view of one step again: of the array, and then its shape and that step.
type _Memo = tuple[Bound, Shape, Chain]


def memoised[Function: Callable[..., Any]](function: Function) -> Function:
    """Remember which view, or tuple of views, `function(x, ...)` takes of a CPU tensor.

    That must follow from the layout of `x` and the other arguments alone. Calls that raise, copy
    or have arguments other than literals are not remembered.
    """
    memos: dict[Hashable, _Memo | list[_Memo]] = {}

    @functools.wraps(function)
    def wrapper(x: Any = _ABSENT, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, Tensor) or type(array := x._array) is not ndarray:
            return function(**kwargs) if x is _ABSENT else function(x, *args, **kwargs)
        literals: Any = args
        for value in args:
            if type(value) is not int and not _is_tuple_of_ints(value):
                literals = _literal(args)
                break
        if kwargs:
            named = _literal((*args, *kwargs.values()))
            literals = named and (*kwargs, named)
        if literals is None:
            return function(x, *args, **kwargs)

        key = (x._shape, array.strides, x.dtype, literals)
        memo = memos.get(key)
        if type(memo) is tuple:
            bound, shape, steps = memo
            result = _joined(x, bound(array), shape, steps)
            if x._requires_grad or x._base is not None:
                record(steps[0][0], (x,), steps[0][1], (result,))
            return result
        if type(memo) is list and not x.requires_grad:  # or else the parts may share a node
            return _parts(x, memo)

        result = function(x, *args, **kwargs)
        if memo is None and (memo := _memo_of(x, result)):
            if len(memos) >= _MOST_MEMOS:
                memos.clear()
            memos[key] = memo
        return result

    return wrapper  # type: ignore[return-value]


def _parts(x: Tensor, memos: list[_Memo]) -> tuple[Tensor, ...]:
    return tuple([_joined(x, bound(x._array), shape, steps) for bound, shape, steps in memos])


def _is_tuple_of_ints(values: Any) -> bool:
    if type(values) is not tuple:
        return False
    for value in values:  # noqa: SIM110, a generator costs half as much as a view
        if type(value) is not int:
            return False
    return True


def _literal(values: Sequence[Any]) -> tuple[Any, ...] | None:
    """`values` as a key, or None unless all are literals. 1.0 and True would pass for 1."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or value is None or value is ...:
            key.append(value)
            continue
        if kind is slice:
            value = (value.start, value.stop, value.step)
        elif kind not in (tuple, list, Size) or len(value) > _MOST_PARTS:
            return None
        if (parts := _literal(value)) is None:
            return None
        key.append((kind, parts))
    return tuple(key)


def _memo_of(x: Tensor, result: Any) -> _Memo | list[_Memo] | None:
    """How `result` was made, if it is one view of `x` or a few of them."""
    parts = result if type(result) is tuple else (result,)
    if len(parts) > _MOST_PARTS:
        return None
    memos = []
    for part in parts:
        steps = part._chain[len(x._chain) :]
        if part._storage is not x._storage or len(steps) != 1:
            return None
        view, params = steps[0]
        memos.append((view.bind(x._array, **params), part._shape, steps))
    return memos if parts is result else memos[0]
