"""`all_reduce` and `all_gather` of one tensor or number, as users ask for them."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import numpy as np

from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.fabric import collectives
from treadle.fabric.nested import keys_of
from treadle.fabric.world import OutOfStep, World
from treadle.ir.dtypes import int64
from treadle.ops.complex import view_as_complex, view_as_real
from treadle.ops.creation import as_tensor
from treadle.ops.joining import stack
from treadle.ops.promotion import promote_types

REDUCTIONS = ("mean", "sum", "max", "min")


def is_numeric(x: object) -> bool:
    return isinstance(x, Tensor | numbers.Real | np.ndarray | np.bool_)


def purpose_of(operation: str, data: Any) -> str:
    """Values are paired by position, so ranks whose dicts have other keys must not exchange."""
    keys = keys_of(data)
    return f"{operation} of the keys {keys}" if keys else operation


def reduced(world: World, purpose: str, value: Any, operation: str) -> Tensor:
    """Integers are summed in int64 and 16-bit floats in float32. A mean is always a float."""
    x, purpose = as_tensor(value).detach(), f"{purpose}, as a {operation} of "
    try:
        return _reduced(world, purpose, x, operation)
    except OutOfStep as error:
        # A rank without samples may still hold the 0 that its sum began with.
        if not all(other.startswith(purpose) for other in error.purposes):
            raise
        is_number = not isinstance(value, Tensor | np.ndarray)
        kinds = world.gather(purpose, (x.new_empty(0).cpu(), None if is_number else x._shape))
        shapes = {shape for _, shape in kinds if shape is not None} or {()}
        if len(shapes) > 1:
            raise
    dtype = functools.reduce(promote_types, (empty.dtype for empty, _ in kinds))
    x = as_tensor(value, dtype=dtype).detach().expand(shapes.pop())
    return _reduced(world, purpose, x, operation)


def _reduced(world: World, purpose: str, x: Tensor, operation: str) -> Tensor:
    if x.dtype.is_complex and operation in ("mean", "sum"):
        return view_as_complex(_reduced(world, f"{purpose}pairs of ", view_as_real(x), operation))
    purpose += x.dtype.name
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
