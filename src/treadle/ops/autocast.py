"""What autocast does to the operands of an operation, by the class in its declaration.

The classes follow PyTorch's lists. Casts are ordinary operations on the tape and are never cached,
so nothing that one call does can affect the next.
"""

from __future__ import annotations

from typing import Any, Literal

from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float32, float64
from treadle.ops.promotion import to_dtype

#: To narrow is to run in the 16-bit dtype, and to widen is to run in float32.
type AutocastClass = Literal["narrow", "narrow on cuda", "widen", "widen on cpu", "widen on cuda"]

_NARROWED = {"cpu": {"narrow"}, "cuda": {"narrow", "narrow on cuda"}}
_WIDENED = {"cpu": {"widen", "widen on cpu"}, "cuda": {"widen", "widen on cuda"}}


def cast_for(kind: AutocastClass, x: Any) -> Any:
    """An argument as an operation of that class takes it. Only floats of up to 32 bits change."""
    if not mode.autocast:
        return x
    if type(x) in (tuple, list):
        return type(x)([cast_for(kind, item) for item in x])
    if not isinstance(x, Tensor) or not x.dtype.is_floating_point or x.dtype is float64:
        return x
    for device, dtype in mode.autocast:
        if device == x.device.type:
            if kind in _NARROWED[device]:
                return to_dtype(x, dtype)
            if kind in _WIDENED[device]:
                return to_dtype(x, float32)
    return x
