"""Read the counts, keys and samples that callers pass."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.types import Array, DTypeError, ShapeError
from treadle.ops.arguments import as_int, check_floating, check_tensors
from treadle.ops.exchange import refuse_masked


def as_count(operation: str, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool):
        raise TypeError(f"{operation}: {name}: expected an integer, but got {value}.")
    if (count := as_int(f"{operation}: {name}", value)) < least:
        raise ValueError(f"{operation}: expected {name} >= {least}, but got {count}.")
    return count


def as_key(operation: str, key: Any) -> str:
    """An integer stands for its digits, so that positions in a data set can serve as keys."""
    if isinstance(key, Tensor) and key.ndim == 0:
        key = key.item()
    if not isinstance(key, str | numbers.Integral):
        raise TypeError(f"{operation}: expected a string or an integer as a key, but got {key!r}.")
    return str(key)


def as_keys(operation: str, keys: Any) -> list[str]:
    if isinstance(keys, Tensor | np.ndarray):
        keys = keys.tolist()
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise TypeError(f"{operation}: expected a list of keys, but got {keys!r}.")
    return [as_key(operation, key) for key in keys]


def as_floats(operation: str, latents: Any) -> Array:
    """A copy on the host: in float32, or in float64 if the values need it."""
    if isinstance(latents, Tensor):
        latents = latents.detach().cpu()._values(operation)
    refuse_masked(operation, latents)
    array = np.asarray(latents)
    if array.dtype.kind not in "buif" and array.dtype != dtypes.bfloat16.numpy:
        raise DTypeError(f"{operation}: expected real numbers, but got an array of {array.dtype}.")
    return array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64, "C")


def check_batch(operation: str, x: Tensor) -> None:
    check_tensors(operation, x)
    check_floating(operation, x)
    if x.ndim == 0:
        raise ShapeError(f"{operation}: expected a batch [B, ...], but got a scalar.")
