"""`all_reduce` and `all_gather` of one tensor or number, as users ask for them."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.fabric import collectives
from treadle.fabric.nested import keys_of
from treadle.fabric.world import World
from treadle.ir.dtypes import int64
from treadle.ops.creation import as_tensor
from treadle.ops.joining import stack

REDUCTIONS = ("mean", "sum", "max", "min")


def is_numeric(x: object) -> bool:
    return isinstance(x, Tensor | numbers.Real | np.ndarray | np.bool_)


def purpose_of(operation: str, data: Any) -> str:
    """Values are paired by position, so ranks whose dicts have other keys must not exchange."""
    keys = keys_of(data)
    return f"{operation} of the keys {keys}" if keys else operation


def reduced(world: World, purpose: str, value: Any, operation: str) -> Tensor:
    """Integers are summed in int64 and 16-bit floats in float32. A mean is always a float."""
    x = as_tensor(value).detach()
    is_float = x.dtype.is_floating_point
    total = x.to(x.dtype.compute if is_float else int64, copy=True)
    if world.size > 1:
        how = "sum" if operation == "mean" else operation
        total = collectives.all_reduce(total, world=world, purpose=purpose, operation=how)
    if operation == "mean":
        total = total / world.size
    return total.to(x.dtype) if is_float or operation in ("max", "min") else total


def gathered(world: World, purpose: str, value: Any, sync_grads: bool) -> Tensor | list[Tensor]:
    """The ranks' tensors along a new first axis, or in a list if their shapes differ."""
    x = as_tensor(value) if sync_grads else as_tensor(value).detach()
    if world.size == 1:
        return stack([x])
    if mode.trace is None and not sync_grads:
        parts = world.gather(purpose, x)
        return stack(parts) if len({part.shape for part in parts}) == 1 else parts
    return collectives.all_gather(x, world=world, purpose=purpose)
