"""Copy tensors, change their dtype or device, and overwrite them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, final

from treadle.backends.base import Backend, Device
from treadle.backends.cpu import CPU
from treadle.core.dispatch import unary
from treadle.core.errors import CaptureError
from treadle.core.fused import Fused, number
from treadle.core.mode import mode
from treadle.core.mutation import write
from treadle.core.tape import Node, edge_of
from treadle.core.tensor import Tensor, wrap
from treadle.core.views import view_of
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.op import THREADED_COPY, Needs
from treadle.ir.primitives import pointwise, views
from treadle.ir.types import DTypeError, Scalar, ShapeError, broadcast_shapes
from treadle.ops import memory_formats as formats
from treadle.ops.arguments import DeviceLike, as_backend, as_dtype, as_number, check_tensors
from treadle.ops.declaration import attach, method, named, operation
from treadle.ops.limits import LARGEST
from treadle.ops.promotion import NumberOverflowError, check_fits, number_as, to_dtype
from treadle.ops.shortcuts import of_one


@operation(memory_format=True, shortcut=of_one(pointwise.copy))
def clone(input: Tensor) -> Tensor:
    """A contiguous copy, through which gradients flow."""
    return unary(pointwise.copy, input)


@operation(out=False)
def detach(input: Tensor) -> Tensor:
    """A tensor on the same memory, without history."""
    return input._alias()


@method
def _detach_(self: Tensor) -> Tensor:
    """Drop the history, in place."""
    self._edge = self._base = None
    self.requires_grad = False
    return self


@method
def _requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Set `requires_grad`, and return the tensor."""
    self.requires_grad = requires_grad
    return self


def _set_data(self: Tensor, data: Tensor) -> None:
    check_tensors("data", data)
    # `p.data -= step` assigns the memory that the tensor already has.
    if data._storage is self._storage and data._chain == self._chain:
        return
    if self.requires_grad and not data.dtype.is_inexact:
        raise DTypeError(f"data: a tensor that needs a gradient cannot hold {data.dtype.name}.")
    self._rebind(data)


attach(property(Tensor._alias, _set_data, doc="The values, without history."), "data")


# Dtypes and devices.


@final
class _Transfer(Node):
    """The history of a tensor that was copied from another device."""

    __slots__ = ("origin",)

    def __init__(self, source: Tensor, result: Tensor) -> None:
        self.origin = source._storage.backend
        super().__init__((edge_of(source),), (result,))

    def __repr__(self) -> str:
        return "<to backward>"

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        return [None if grad is None else _transferred(grad, self.origin) for grad in grads]


def _transferred(x: Tensor, backend: Backend) -> Tensor:
    origin = x._storage.backend
    if mode.trace is not None:
        raise CaptureError.at(
            f"A tensor is moved from {origin.device} to {backend.device}, but {mode.trace.name} is "
            "being recorded for one device.",
            "Move it before or after the call.",
        )
    array = backend.empty(x._shape, x.dtype)
    # A device's back end knows the host, but the host's knows no device.
    (origin if backend is CPU else backend).assign(array, x._values(".to()"))
    result = wrap(array, backend)
    if mode.grad and x.requires_grad:
        _Transfer(x, result)
    return result


def converted(x: Tensor, dtype: DType, backend: Backend, copy: bool = False) -> Tensor:
    """`x` as `dtype` on `backend`; itself if it is so already and no `copy` is asked for."""
    result = to_dtype(x, dtype)
    if backend is not x._storage.backend:
        return _transferred(result, backend)
    return clone(x) if copy and result is x else result


@method
def _to(
    self: Tensor,
    *targets: Any,
    dtype: Any = None,
    device: DeviceLike = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: formats.memory_format | None = None,
) -> Tensor:
    """`to(dtype)`, `to(device)`, `to(device, dtype)` or `to(other_tensor)`."""
    flags = []
    for target in targets:
        if isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
        elif isinstance(target, bool):
            flags.append(target)  # non_blocking, then copy
        elif isinstance(target, Device | str | int):
            device = target
        elif target is not None:
            dtype = target
    backend = as_backend(device, self._storage.backend)
    result = converted(self, as_dtype("to", dtype, self.dtype), backend, copy or any(flags[1:]))
    return result if memory_format is None else formats.in_format("to", result, memory_format)


@method(memory_format=True)
def _cpu(self: Tensor) -> Tensor:
    """`to("cpu")`"""
    return converted(self, self.dtype, CPU)


@method(memory_format=True)
def _cuda(self: Tensor, device: DeviceLike = None, non_blocking: bool = False) -> Tensor:
    """`to("cuda")`"""
    return converted(self, self.dtype, as_backend("cuda" if device is None else device))


@method
def _pin_memory(self: Tensor) -> Tensor:
    """A speed hint, without effect."""
    return self


@method
def _type_as(self: Tensor, other: Tensor) -> Tensor:
    """Convert to the dtype and the device of `other`."""
    check_tensors("type_as", other)
    return converted(self, other.dtype, other._storage.backend)


def _converter(name: str, dtype: DType) -> Callable[[Tensor], Tensor]:
    def convert(self: Tensor, memory_format: formats.memory_format | None = None) -> Tensor:
        result = to_dtype(self, dtype)
        return result if memory_format is None else formats.in_format(name, result, memory_format)

    return named(convert, name, f"The tensor as {dtype.name}.")


for _name, _dtype in dtypes.BY_METHOD.items():
    method(_converter(_name, _dtype))


# Overwriting.


def checked_number(name: str, value: Any, dtype: DType) -> Scalar:
    """`value` as `dtype` stores it. A finite number beyond its range is refused."""
    value = as_number(name, value)
    if isinstance(value, complex) and dtype.kind in pointwise.NUMBERS:
        raise DTypeError(f"{name}: {dtype.name} cannot hold the complex number {value}.")
    if not dtype.is_floating_point:
        check_fits(name, value, dtype)
    elif LARGEST[dtype] < abs(value) < math.inf:
        raise NumberOverflowError(
            f"{name}: {value} cannot be converted to {dtype.name} without overflow."
        )
    return number_as(value, dtype)


@Fused.with_lengths
def _assign(target: Tensor, source: Tensor) -> None:
    source = to_dtype(source, target.dtype)
    numpy_stretches = mode.trace is None and target._storage.backend is CPU
    if source._shape != target._shape and (source.requires_grad or not numpy_stretches):
        source = view_of(views.expand, source, {"shape": target._shape})
    write(target, source)


def _overwritten(target: Tensor, source: Tensor) -> Tensor:
    is_large = mode.trace is None and math.prod(target._shape) > THREADED_COPY
    if is_large and not (mode.grad and (target.requires_grad or source.requires_grad)):
        _assign(target, source)
    else:
        _assign.function(target, source)
    return target


@method
def _copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    """Take the values of `src`, broadcast and converted."""
    if not isinstance(src, Tensor) or (not src._shape and src._storage.backend is CPU):
        return self.fill_(src)
    shape = self._shape
    is_alike = len(src._shape) == len(shape) and src._shape == shape
    if not is_alike and broadcast_shapes("copy_", shape, src._shape) != shape:
        raise ShapeError(f"copy_: shape {list(src._shape)} does not stretch to {list(shape)}.")
    return _overwritten(self, converted(src, src.dtype, self._storage.backend))


@operation(out=False)
def _fill_(self: Tensor, value: Any) -> Tensor:
    """Set all elements to `value`."""
    if not isinstance(value, Tensor):
        value = number(checked_number("fill_", value, self.dtype), self.dtype)
    elif value._shape:
        raise ShapeError(f"fill_: expected one value, but got shape {list(value._shape)}.")
    return _overwritten(self, value)


@operation(out=False)
def _zero_(self: Tensor) -> Tensor:
    """Set all elements to zero."""
    return self.fill_(0)
