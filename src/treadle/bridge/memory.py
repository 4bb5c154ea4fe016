"""Tensors of either library on the memory of the other's."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from treadle.backends.cpu import CPU
from treadle.core.tensor import Tensor, wrap
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.types import Array

DTYPES: dict[torch.dtype, DType] = {
    getattr(torch, dtype.name): dtype
    for dtype in dtypes.BY_NUMPY.values()
    if dtype.name.startswith(("bool", "int", "uint8", "float", "bfloat"))
}
_BFLOAT16 = dtypes.bfloat16.numpy


def obstacle(x: torch.Tensor) -> str | None:
    """What kind of tensor `x` is, if Treadle cannot share its memory."""
    if x.device.type != "cpu":
        return f"tensors on {x.device}"
    if x.dtype not in DTYPES:
        return f"tensors of {x.dtype}"
    if x.layout is not torch.strided or x.is_nested or x.is_neg():
        return "tensors that are not plain arrays"
    return None


def array_of(x: torch.Tensor) -> Array:
    """The NumPy array on the memory of `x`."""
    # By DLPack, since after `.numpy()` the owner could never resize it again.
    if x.dtype is torch.bfloat16:  # PyTorch does not know that NumPy can hold it
        return np.from_dlpack(x.detach().view(torch.int16)).view(_BFLOAT16)
    return np.from_dlpack(x.detach())


def from_array(array: Array) -> torch.Tensor:
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_torch(x: Tensor) -> torch.Tensor:
    return from_array(x._array)


def from_torch(x: torch.Tensor, requires_grad: bool = False) -> Tensor:
    """A leaf on the memory of `x`. Whoever writes to it has to see to `overlap` first."""
    array = array_of(x)
    tensor = wrap(array, CPU)
    # Treadle compares each lent tensor with each other, so only those that have to be are.
    tensor._storage.lent = not array.flags.c_contiguous
    tensor._requires_grad = requires_grad
    return tensor


def placement(x: torch.Tensor) -> tuple[Any, ...]:
    """Changes when `x` gets other memory, as by `x.data = ...` or `model.double()`."""
    return x.data_ptr(), x.shape, x.stride(), x.dtype


_lasting: dict[int, tuple[Any, bool, Tensor, weakref.ref[torch.Tensor]]] = {}


def lasting(x: torch.Tensor, requires_grad: bool) -> Tensor:
    """`from_torch` for weights and buffers, which are wrapped once."""
    key, place = id(x), placement(x)
    entry = _lasting.get(key)
    if entry is None or entry[0] != place or entry[1] is not requires_grad:
        owner = weakref.ref(x, lambda _: _lasting.pop(key, None))
        entry = _lasting[key] = place, requires_grad, from_torch(x, requires_grad), owner
    return entry[2]


def span(x: torch.Tensor) -> tuple[int, int]:
    """The addresses at which its memory starts and ends."""
    start = x.data_ptr()
    if x.is_contiguous():
        return start, start + x.nbytes
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return start, start + (last + 1) * x.element_size()


def overlap(written: Sequence[torch.Tensor], read: Sequence[torch.Tensor]) -> bool:
    """Whether one of the `written` tensors may share memory with any other of either kind."""
    if not written:
        return False
    spans = [(*span(x), True) for x in written] + [(*span(x), False) for x in read]
    end_of_any = end_of_written = 0
    for start, end, is_written in sorted(spans):
        if start < end and start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any = max(end_of_any, end)
        if is_written:
            end_of_written = max(end_of_written, end)
    return False
