"""Turn a list of samples into one batch of the same structure."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from treadle.core.tensor import Tensor
from treadle.ir.types import ShapeError
from treadle.ops.creation import as_tensor
from treadle.ops.exchange import refuse_masked
from treadle.ops.joining import stack


def _is_numeric(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"


def _mapping_like(model: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    if type(model) is dict or not isinstance(model, MutableMapping):
        return items
    result = copy.copy(model)
    for key, value in items.items():
        result[key] = value
    return result


def _sequence_like(model: Sequence[Any], items: list[Any]) -> Sequence[Any]:
    """A named tuple keeps its type. Any other sequence becomes a list."""
    return model._make(items) if hasattr(model, "_make") else items


def default_convert(data: Any) -> Any:
    """`data` with tensors in place of its NumPy arrays."""
    if _is_numeric(data):
        return as_tensor(data)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(data[key]) for key in data})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [default_convert(item) for item in data])
    return data


def _require_alike(what: str, values: Sequence[Any]) -> None:
    for position, value in enumerate(values):
        if value != values[0]:
            raise ShapeError(
                f"default_collate: expected samples with the same {what}, but sample 0 has "
                f"{values[0]} and sample {position} has {value}. Pass a collate_fn that pads them."
            )


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the tensors, arrays and numbers of the samples along a new first dimension.

    Dicts, tuples and lists are collated item by item, and strings are left in a sequence. Python
    floats become float64.
    """
    if not len(batch):
        raise ValueError("default_collate: expected at least one sample, but got none.")
    first = batch[0]
    if isinstance(first, Tensor):
        _require_alike("shape", [list(sample.shape) for sample in batch])
        return stack(list(batch))
    if isinstance(first, str | bytes):
        return batch
    if _is_numeric(first) or isinstance(first, int | float):
        _require_alike("shape", [list(getattr(sample, "shape", ())) for sample in batch])
        for sample in batch:
            refuse_masked("default_collate", sample)
        return as_tensor(np.array(batch))
    if isinstance(first, Mapping):
        _require_alike("keys", [sample.keys() for sample in batch])
        columns = {key: default_collate([sample[key] for sample in batch]) for key in first}
        return _mapping_like(first, columns)
    if isinstance(first, Sequence):
        _require_alike("length", [len(sample) for sample in batch])
        return _sequence_like(first, [default_collate(part) for part in zip(*batch, strict=True)])
    got = f"an array of {first.dtype}" if isinstance(first, np.ndarray) else type(first).__name__
    raise TypeError(
        "default_collate: expected tensors, numeric arrays, numbers, strings, or dicts, tuples and "
        f"lists of them, but got {got}. Pass a collate_fn that handles it."
    )
