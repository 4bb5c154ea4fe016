"""Values on their way into and out of Treadle: Python numbers, NumPy, DLPack, pickle."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.core import epoch
from treadle.core.mode import mode
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor, wrap
from treadle.core.trace import through
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.types import Array, DTypeError, Scalar, ShapeError
from treadle.ops.arguments import as_backend
from treadle.ops.conversion import converted
from treadle.ops.declaration import attach, function, method

# Python numbers.


def _only_value(x: Tensor, use: str) -> Any:
    array = x._values(use)
    if array.size != 1:
        raise ShapeError(f"{use} needs a tensor of one element, but got shape {list(x._shape)}.")
    if type(array) is np.ndarray:
        return array.item()
    storage = x._storage
    return storage.backend.item(array, unchanged=not (storage.version or storage.lent))


@method
def _item(self: Tensor) -> Scalar:
    """The only element, as a Python number."""
    return _only_value(self, ".item()")


@method
def _tolist(self: Tensor) -> Any:
    """The elements, as nested lists of Python numbers."""
    return self._values(".tolist()").tolist()


@method
def __bool__(self: Tensor) -> bool:
    return bool(_only_value(self, "A truth test"))


@method
def __float__(self: Tensor) -> float:
    return float(_only_value(self, "float()"))


@method
def __complex__(self: Tensor) -> complex:
    return complex(_only_value(self, "complex()"))


@method
def __int__(self: Tensor) -> int:
    return int(_only_value(self, "int()"))


@method
def __index__(self: Tensor) -> int:
    if self.dtype.is_inexact or self.shape.numel() != 1:
        raise TypeError("Only an integer tensor of one element can be used as an integer.")
    return int(_only_value(self, "Using a tensor as an integer"))


# Shared memory.


def refuse_arrays_in_a_trace(name: str) -> None:
    if mode.trace is not None:
        mode.trace.from_host(name)


def refuse_masked(name: str, array: Array) -> None:
    if type(array) is not np.ndarray and isinstance(array, np.ndarray) and np.ma.is_masked(array):
        raise TypeError(
            f"{name}: a tensor has no mask, so the masked elements of this array would count as "
            "values. Replace them with .filled(value), or drop the mask with .data."
        )


def dtype_of_array(name: str, array: Array) -> DType:
    """The dtype that holds the values of `array`: a wider, signed one for wide unsigned ones."""
    if array.dtype.kind == "u" and array.itemsize > 1:
        if array.itemsize == 8 and array.size and int(array.max()) >> 63:
            raise OverflowError(f"{name}: {array.max()} does not fit into int64.")
        return dtypes.int32 if array.itemsize == 2 else dtypes.int64
    dtype = dtypes.BY_NUMPY.get(array.dtype.newbyteorder("="))
    if dtype is None:
        raise DTypeError(
            f"{name}: Treadle has no dtype for NumPy's {array.dtype}. Convert it with .astype()."
        )
    return dtype


def is_shareable(array: Array) -> bool:
    """Whether a tensor can use the memory of `array` as it is."""
    is_aligned = not isinstance(array, np.ndarray) or array.flags.aligned
    return is_aligned and dtypes.BY_NUMPY.get(array.dtype, dtypes.uint32) is not dtypes.uint32


def _borrowed(name: str, array: Array, backend: Backend) -> Tensor:
    refuse_arrays_in_a_trace(name)
    if not is_shareable(array):
        if (dtype := dtype_of_array(name, array)).kind != "unsigned" and array.dtype.kind == "u":
            raise DTypeError(
                f"{name}: Treadle has no dtype for NumPy's {array.dtype}. treadle.tensor() copies "
                f"it as {dtype.name}."
            )
        raise ValueError(
            f"{name}: an array that is unaligned or byte-swapped cannot be shared. Copy it with "
            "treadle.tensor()."
        )
    # A view of its own, because the owner may assign to the shape of the array.
    result = wrap(array.view(), backend)
    result._storage.lent = True
    return result


@function(out=False)
def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """A tensor on the memory of `array`."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, but got {type(array).__name__}.")
    refuse_masked("from_numpy", array)
    return _borrowed("from_numpy", np.asarray(array), CPU)


@function(out=False)
def frombuffer(
    buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """A vector of `count` elements on the memory of `buffer`, from the byte `offset` on."""
    array = np.frombuffer(buffer, dtype.numpy, count, offset)
    return from_numpy(array).requires_grad_(requires_grad)


@function(out=False)
def from_dlpack(source: Any) -> Tensor:
    """A tensor on the memory of any object that has `__dlpack__`."""
    if not hasattr(source, "__dlpack_device__"):
        raise TypeError(f"from_dlpack: expected an array, but got {type(source).__name__}.")
    refuse_masked("from_dlpack", source)
    kind, index = source.__dlpack_device__()
    backend = as_backend(index) if kind == _DLPACK_CUDA else CPU
    return _borrowed("from_dlpack", backend.xp.from_dlpack(source), backend)


_DLPACK_CPU, _DLPACK_CUDA = 1, 2


def _lent(x: Tensor, use: str) -> Array:
    array, storage = x._values(use), x._storage
    if mode.grad and x.requires_grad:
        raise RuntimeError(f"{use} would lose the history of a tensor. Call .detach() first.")
    if not storage.lent:
        storage.lent = True
        if storage.watched:
            epoch.bump()
    return array.view()


def reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    """The bytes of `x` as another dtype, on the same memory and without history."""
    if dtype is x.dtype:
        return x.detach()
    array = _lent(x.detach(), ".view(dtype)")
    try:
        array = array.view(dtype.numpy)
        fits = is_shareable(array)
    except ValueError:
        fits = False
    if not fits:
        raise ShapeError(
            f"view: to see {x.dtype.name} as {dtype.name}, expected a last dimension that is "
            f"contiguous and holds whole, aligned elements of it, but got shape {list(x._shape)} "
            f"and strides {list(x._layout().strides)}."
        )
    return _borrowed("view", array, x._storage.backend)


@method
def _numpy(self: Tensor, *, force: bool = False) -> np.ndarray[Any, Any]:
    """An array on the same memory. `force` detaches the tensor and moves it to the CPU first."""
    if force:
        self = converted(self._alias(), self.dtype, CPU)
    if self._storage.backend is not CPU:
        raise TypeError(
            f".numpy() needs a tensor on the CPU, not {self.device}. Call .cpu() first."
        )
    return _lent(self, ".numpy()")


@method
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
    return np.array(_numpy(self), dtype, copy=copy)


@method
def __dlpack__(self: Tensor, **options: Any) -> Any:
    return _lent(self, "DLPack").__dlpack__(**options)


@method
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    device = self.device
    return (_DLPACK_CPU, 0) if device.type == "cpu" else (_DLPACK_CUDA, device.index or 0)


@method
def _data_ptr(self: Tensor) -> int:
    """The address of the first element."""
    array = self._values(".data_ptr()")
    return array.ctypes.data if self._storage.backend is CPU else array.data.ptr


# Makes `array * tensor` a call of the tensor's operator.
attach(1000, "__array_priority__")


# Copies. Both keep the class of the tensor and its attributes, and neither calls its `__init__`.


def _copied(array: Array, backend: Backend) -> Tensor:
    fresh = backend.empty(array.shape, dtypes.BY_NUMPY[array.dtype])
    backend.assign(fresh, array)
    return wrap(fresh, backend)


def _attributes(x: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name != "_hooks"}


def _restore(cls: type[Tensor], array: Array, device: str, requires_grad: bool) -> Tensor:
    return _copied(array, as_backend(device))._as(cls, requires_grad)


@method
def __reduce_ex__(self: Tensor, protocol: int) -> tuple[Any, ...]:
    array = converted(self._alias(), self.dtype, CPU)._values("Pickling")
    return (
        _restore,
        (type(self), array, str(self.device), self.requires_grad),
        _attributes(self) or None,
    )


@method
def __copy__(self: Tensor) -> Tensor:
    result = self._as(type(self), self.requires_grad)
    vars(result).update(_attributes(self))
    return result


@method
def __deepcopy__(self: Tensor, memo: dict[Any, Any]) -> Tensor:
    """Tensors that share a storage have copies that share one too."""
    self._values("deepcopy")
    if not self.is_leaf:
        raise RuntimeError("deepcopy: expected a leaf tensor. Use .detach().clone() for a result.")
    storage = self._storage
    key = (Storage, storage)
    if key not in memo:
        memo[key] = _copied(storage.array, storage.backend)
    result: Tensor = through(self._chain, memo[key])._as(type(self), self.requires_grad)
    memo[id(self)] = result
    if self._grad is not None:
        result._grad = copy.deepcopy(self._grad._alias(), memo)
    vars(result).update(copy.deepcopy(_attributes(self), memo))
    return result
