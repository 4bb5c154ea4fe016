"""`Tensor(...)`, `FloatTensor(...)` and their kin: integers are sizes, and all else is data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.backends.cpu import CPU
from treadle.core.tensor import Size, Tensor
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ops.arguments import (
    DeviceLike,
    as_dtype,
)
from treadle.ops.creation import tensor, zeros
from treadle.ops.declaration import attach, method
from treadle.ops.promotion import (
    get_default_dtype,
    to_dtype,
)

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "ShortTensor",
]


def _constructed(args: Sequence[Any], dtype: DType, device: DeviceLike) -> Tensor:
    if all(isinstance(x, int | np.integer) for x in args):
        return zeros(args or (0,), dtype=dtype, device=device)
    if len(args) > 1 or isinstance(args[0], float):
        raise TypeError(f"Tensor: expected sizes or one sequence, but got {args}.")
    if isinstance(args[0], Size):
        return zeros(args[0], dtype=dtype, device=device)
    return tensor(args[0], dtype=dtype, device=device)


def _init(self: Tensor, *args: Any, device: DeviceLike = None, **others: Any) -> None:
    if type(self).__new__ is not object.__new__ and hasattr(self, "_storage"):
        return  # the `__new__` of a subclass has made the whole tensor
    if others:
        raise TypeError(f"Tensor: got the unexpected argument {min(others)!r}.")
    self._become(_constructed(args, get_default_dtype(), device))


attach(_init, "__init__")


@method
def _new(self: Tensor, *args: Any) -> Tensor:
    """A new tensor with this dtype and device, from sizes or from data."""
    return _constructed(args, self.dtype, self.device)


class _TensorType(type):
    """`FloatTensor` and its kin make plain tensors, and recognise them in `isinstance`."""

    dtype: DType

    def __call__(cls, *args: Any, device: DeviceLike = None) -> Tensor:
        return _constructed(args, cls.dtype, device)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Tensor) and x.dtype is cls.dtype and x._storage.backend is CPU


_TYPE_NAMES = {
    dtypes.bool_: "BoolTensor",
    dtypes.uint8: "ByteTensor",
    dtypes.int8: "CharTensor",
    dtypes.int16: "ShortTensor",
    dtypes.int32: "IntTensor",
    dtypes.int64: "LongTensor",
    dtypes.float16: "HalfTensor",
    dtypes.bfloat16: "BFloat16Tensor",
    dtypes.float32: "FloatTensor",
    dtypes.float64: "DoubleTensor",
    dtypes.complex64: "ComplexFloatTensor",
    dtypes.complex128: "ComplexDoubleTensor",
}


def _tensor_type(dtype: DType) -> _TensorType:
    doc = f"Makes a tensor of {dtype.name} from sizes or from data."
    members = {"dtype": dtype, "__module__": __name__, "__doc__": doc}
    return _TensorType(_TYPE_NAMES[dtype], (), members)


BoolTensor = _tensor_type(dtypes.bool_)
ByteTensor = _tensor_type(dtypes.uint8)
CharTensor = _tensor_type(dtypes.int8)
ShortTensor = _tensor_type(dtypes.int16)
IntTensor = _tensor_type(dtypes.int32)
LongTensor = _tensor_type(dtypes.int64)
HalfTensor = _tensor_type(dtypes.float16)
BFloat16Tensor = _tensor_type(dtypes.bfloat16)
FloatTensor = _tensor_type(dtypes.float32)
DoubleTensor = _tensor_type(dtypes.float64)


@method
def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The name of the tensor's type, or the tensor as a dtype, a tensor type or a type's name."""
    if dtype is None:
        return f"treadle.{_TYPE_NAMES[self.dtype]}"
    if isinstance(dtype, _TensorType):
        dtype = dtype.dtype
    elif isinstance(dtype, str):
        dtype = next((d for d, name in _TYPE_NAMES.items() if dtype.endswith(f".{name}")), dtype)
    return to_dtype(self, as_dtype("type", dtype, self.dtype))
