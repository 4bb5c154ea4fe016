"""Views and new tensors whose strides the caller chooses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from treadle.core.mode import mode
from treadle.core.tape import edge_of, with_history
from treadle.core.tensor import Tensor, make, root
from treadle.core.trace import write_through
from treadle.core.views import memoised, view_of
from treadle.ir.primitives.complex import RETYPING
from treadle.ir.primitives.strides import Walk, restride
from treadle.ir.types import Shape, ShapeError, contiguous_strides
from treadle.ops.arguments import DeviceLike, DTypeLike, as_axis, as_int, as_shape, check_tensors
from treadle.ops.creation import empty
from treadle.ops.declaration import function, method, operation
from treadle.ops.storing import reshaping, take_memory


@method(view=True)
def _unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows of `size` along `dimension`, `step` apart, as a new last dimension."""
    axis = as_axis("unfold", dimension, len(self._shape))
    size, step = as_int("unfold", size), as_int("unfold", step)
    length = self._shape[axis] if self._shape else 1
    if not 0 <= size <= length or step < 1:
        raise ShapeError(
            f"unfold: expected a size in [0, {length}] and a positive step, but got {size} and "
            f"{step}."
        )
    if not self._shape:
        return self.view(1)[:size]
    walk = Walk(axis, ((length - size) // step + 1, size), (step, 1))
    windows = view_of(restride, self, {"walk": walk})
    return windows if axis == len(self._shape) - 1 else windows.movedim(axis + 1, -1)


@method
def _storage_offset(self: Tensor) -> int:
    """How many elements of its memory lie before its first."""
    if mode.trace is not None:
        mode.trace.depends_on_offset(self, "storage_offset")
    return self._layout().offset


@method
def _dim_order(self: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in memory to the innermost."""
    strides = self._layout().strides
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _memory(name: str, x: Tensor) -> Tensor:
    """All of the memory that `x` lies in, without history."""
    storage = x._storage
    if not storage.layout.is_contiguous or any(view in RETYPING for view, _ in x._chain):
        raise RuntimeError(
            f"{name}: the memory of this tensor is no plain row of {x.dtype.name}. Use a .clone()."
        )
    return make(storage, storage.array, storage.shape, x.dtype)


def _reach(size: Shape, stride: Shape) -> int:
    """How many elements there are from the first to the last."""
    return 0 if 0 in size else 1 + sum((n - 1) * s for n, s in zip(size, stride, strict=True))


def _sizes_and_strides(name: str, size: Any, stride: Any) -> tuple[Shape, Shape]:
    size, stride = as_shape(name, (size,)), as_shape(name, (stride,))
    if len(size) != len(stride):
        raise ShapeError(f"{name}: got sizes {list(size)}, but strides {list(stride)}.")
    return size, stride


@memoised
def _strided(memory: Tensor, size: Any, stride: Any, offset: int) -> Tensor:
    """A view of the vector `memory`."""
    name = "as_strided"
    (size, stride), count = _sizes_and_strides(name, size, stride), memory._shape[0]
    if offset < 0 or (0 not in size and offset + _reach(size, stride) > count):
        raise ShapeError(
            f"{name}: sizes {list(size)} and strides {list(stride)}, from offset {offset}, leave "
            f"the {count} elements of the tensor's memory."
        )
    return view_of(restride, memory, {"walk": Walk(0, size, stride, offset)})


def _offset(name: str, x: Tensor, given: int | None) -> int:
    if given is None:
        return x._layout().offset if x._chain else 0
    if mode.trace is not None:
        mode.trace.depends_on_offset(x, name)
    return as_int(name, given)


def _memory_with_history(name: str, x: Tensor) -> Tensor:
    """`_memory`, whose gradient goes to the tensor that `x` is a view of."""
    base = root(x)
    if base._storage is not x._storage:
        base = x
    if not (base._chain or x._storage.lent) and base.dtype is x.dtype:
        return base
    memory = _memory(name, x)
    if not base._chain:
        return base
    if not (mode.grad and base.requires_grad):
        return memory
    # The base is a part of its memory. A copy in which it is put back says where gradients go.
    return with_history(memory, edge_of(write_through(base._chain, memory, base)))


def _as_strided_(
    self: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    return reshaping(as_strided)(self, size, stride, storage_offset)


@operation(in_place=_as_strided_, out=False)
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A view of the memory of `input`, which by default begins where `input` does."""
    offset = _offset("as_strided", input, storage_offset)
    return _strided(_memory_with_history("as_strided", input).flatten(), size, stride, offset)


@operation
def as_strided_scatter(
    input: Tensor,
    src: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Tensor:
    """A copy of `input` in whose memory the view `as_strided` has been set to `src`."""
    name = "as_strided_scatter"
    check_tensors(name, src)
    memory = _memory_with_history(name, input).clone().flatten()
    _strided(memory, size, stride, _offset(name, input, storage_offset)).copy_(src)
    return _strided(memory, *input._layout())


@function
def empty_strided(
    size: Sequence[int],
    stride: Sequence[int],
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of unset values, with these strides."""
    size, stride = _sizes_and_strides("empty_strided", size, stride)
    if stride == contiguous_strides(size):
        return empty(size, dtype=dtype, device=device, requires_grad=requires_grad)
    memory = empty(_reach(size, stride), dtype=dtype, device=device)
    return _strided(memory, size, stride, 0).detach().requires_grad_(requires_grad)


@method
def _new_empty_strided(
    self: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`empty_strided`, by default with this dtype and device."""
    dtype, device = dtype or self.dtype, self.device if device is None else device
    return empty_strided(size, stride, dtype=dtype, device=device, requires_grad=requires_grad)


@function
def empty_permuted(
    size: Sequence[int],
    physical_layout: Sequence[int],
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of unset values, whose dimensions lie in memory in the order `physical_layout`."""
    order = list(physical_layout)
    if sorted(order) != list(range(len(size))):
        raise ShapeError(f"empty_permuted: {order} is no order of {len(size)} dimensions.")
    memory = empty([size[axis] for axis in order], dtype=dtype, device=device)
    result = memory.permute([order.index(axis) for axis in range(len(order))])
    return result.detach().requires_grad_(requires_grad)


@method
def _resize_(self: Tensor, *sizes: Any) -> Tensor:
    """Take this shape, contiguous from its first element on. Memory that is added is unset."""
    shape = as_shape("resize_", sizes)
    if shape == self._shape:
        return self
    if self.requires_grad:
        raise RuntimeError("resize_: a tensor that needs a gradient cannot be resized.")
    rest, count = _memory("resize_", self).view(-1)[self._layout().offset :], math.prod(shape)
    if count <= len(rest):
        resized = rest[:count].view(shape)
    else:
        resized = self.new_empty(shape)
        resized.view(-1)[: len(rest)] = rest
    take_memory(self, resized.detach())
    return self


@operation(out=False)
def resize_as_(input: Tensor, other: Tensor) -> Tensor:
    """`input.resize_(other.shape)`"""
    check_tensors("resize_as_", other)
    return _resize_(input, other._shape)
