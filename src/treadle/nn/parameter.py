"""Parameters, and the memory of everything else that lasts from step to step."""

from __future__ import annotations

import copy
import sys
import weakref
from typing import Any

from treadle.core.mode import mode, using
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor, not_a_tensor, require_writable, wrap
from treadle.ir.dtypes import DType
from treadle.ir.types import Shape
from treadle.ops.creation import empty

#: The storages that `allocate` made, which are therefore contiguous and aligned.
_allocated: weakref.WeakSet[Storage] = weakref.WeakSet()


def allocate(like: Tensor, shape: Shape | None = None, dtype: DType | None = None) -> Tensor:
    """A real tensor without values on the device of `like`, laid out as kernels like it best."""
    backend = like._storage.backend
    array = backend.empty(like._shape if shape is None else shape, dtype or like.dtype)
    tensor = wrap(array, backend)
    _allocated.add(tensor._storage)
    return tensor


def settled(x: Tensor) -> Tensor:
    """A leaf with the values of `x` in memory from `allocate`: that of `x`, if it has such."""
    if mode.trace is not None or (x._storage in _allocated and not x._chain):
        return x._alias()
    with using(grad=False):
        return allocate(x).copy_(x)


def _references(x: Tensor) -> int:
    return sys.getrefcount(x._storage)


def _is_only_user(x: Tensor) -> bool:
    """Whether no other tensor or array sees the memory of `x`, so that it can move unnoticed."""
    return not (x._chain or x._storage.lent) and _references(x) == _references(empty(0))


def _is_writable(x: Tensor) -> bool:
    try:
        require_writable(x)
    except RuntimeError:
        return False
    return True


class Parameter(Tensor):
    """A tensor that a module learns, on the memory of `data`.

    Data that no optimizer could write to, as after `expand`, is copied.
    """

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Parameter:
        data = empty(0) if data is None else data
        if not isinstance(data, Tensor):
            raise not_a_tensor("Parameter", data)
        if mode.trace is None and data._storage not in _allocated and _is_only_user(data):
            # `data` moves along, so that initialising it afterwards reaches the parameter.
            moved = settled(data)
            moved._storage.version = data._storage.version
            data._rebind(moved)
        own = data._alias() if _is_writable(data) else settled(data)
        self = object.__new__(cls)
        self._become(own)
        self.requires_grad = requires_grad
        if mode.trace is not None:
            mode.trace.declare(self)
        return self

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        pass

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (type(self), self._alias(), self.requires_grad, vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        attributes = copy.deepcopy(vars(self), memo)
        return _rebuild(type(self), self._alias().clone(), self.requires_grad, attributes)


def _rebuild(
    cls: type[Parameter], data: Tensor, requires_grad: bool, attributes: dict[str, Any]
) -> Parameter:
    parameter = Parameter.__new__(cls, data, requires_grad)
    vars(parameter).update(attributes)
    return parameter


def empty_parameter(*shape: int, device: Any = None, dtype: DType | None = None) -> Parameter:
    """A parameter that is yet to be initialised."""
    return Parameter(empty(shape, device=device, dtype=dtype))
