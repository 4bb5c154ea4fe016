"""Ask a tensor for its shape, its strides and its kind."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, overload

from treadle.core.tensor import Size, Tensor
from treadle.ops import memory_formats as formats
from treadle.ops.arguments import (
    as_axis,
    check_tensors,
)
from treadle.ops.declaration import attach, function, method, operation


@function
def is_tensor(obj: object) -> bool:
    """Whether it is a `Tensor`."""
    return isinstance(obj, Tensor)


@operation
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a float."""
    return input.dtype.is_floating_point


@operation(aliases=("nelement",))
def numel(input: Tensor) -> int:
    """The number of elements."""
    return math.prod(input._shape)


@method(aliases=("ndimension",))
def _dim(self: Tensor) -> int:
    """The number of dimensions."""
    return len(self._shape)


@overload
def _size(self: Tensor, dim: None = None) -> Size: ...
@overload
def _size(self: Tensor, dim: int) -> int: ...
@method
def _size(self: Tensor, dim: int | None = None) -> Any:
    """The shape, or the size of `dim`."""
    if dim is None:
        return Size(self._shape)
    if not self._shape:
        raise IndexError(f"size: asked for dimension {dim} of a tensor without dimensions.")
    return self._shape[as_axis("size", dim, len(self._shape))]


@method
def _stride(self: Tensor, dim: int | None = None) -> Any:
    """How many elements apart the neighbours along each dimension are."""
    strides = self._layout().strides
    return strides if dim is None else strides[as_axis("stride", dim, len(strides))]


@method
def _element_size(self: Tensor) -> int:
    """The bytes of one element."""
    return self.dtype.itemsize


@method
def _is_contiguous(self: Tensor, memory_format: formats.memory_format | None = None) -> bool:
    """Whether the elements lie in memory row by row, or in `memory_format`, without gaps."""
    if memory_format is not None:
        return formats.has_format("is_contiguous", self, memory_format)
    array = self._array
    return self._layout().is_contiguous if array is None else array.flags.c_contiguous


@method
def __len__(self: Tensor) -> int:
    if not self._shape:
        raise TypeError("len() of a tensor without dimensions")
    return self._shape[0]


def _attribute(name: str, getter: Callable[[Tensor], Any], doc: str) -> None:
    attach(property(getter, doc=doc), name)


_attribute("ndim", lambda self: len(self._shape), "The number of dimensions.")
_attribute("is_cuda", lambda self: self.device.type == "cuda", "Whether it lies on a GPU.")
_attribute("is_cpu", lambda self: self.device.type == "cpu", "Whether it lies on the CPU.")
_attribute("nbytes", lambda self: self.numel() * self.dtype.itemsize, "The size of its elements.")
_attribute("itemsize", _element_size, "The bytes of one element.")
attach(formats.strided, "layout")
attach(False, "is_sparse", "is_sparse_csr", "is_nested", "is_quantized")
attach(False, "is_meta", "is_mps", "is_xla", "is_xpu")


@operation
def get_device(input: Tensor) -> int:
    """The number of its GPU, or -1."""
    return -1 if input.is_cpu else input.device.index or 0


@operation
def is_signed(input: Tensor) -> bool:
    """Whether the dtype has negative numbers."""
    return input.dtype.is_signed


@operation
def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether both have one shape."""
    check_tensors("is_same_size", other)
    return input._shape == other._shape


@operation
def is_nonzero(input: Tensor) -> bool:
    """Whether the only element is not zero."""
    return bool(input)


@method
def _to_dense(self: Tensor) -> Tensor:
    """The tensor itself, since all are dense."""
    return self


@method(aliases=("is_shared", "is_inference"))
def _is_pinned(self: Tensor) -> bool:
    """False: Treadle has no such tensors."""
    return False
