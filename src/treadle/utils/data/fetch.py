"""Get one batch out of a data set. This is the same in the main process and in a worker."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import numpy as np

from treadle.backends.cpu import CPU
from treadle.core.fused import Fused
from treadle.core.mode import mode
from treadle.core.tensor import Tensor, wrap
from treadle.ir.types import Array
from treadle.ops.exchange import from_numpy
from treadle.utils.data.collate import default_collate
from treadle.utils.data.dataset import Dataset, IterableDataset, Subset, TensorDataset
from treadle.utils.data.sampler import batched

#: From about here on, one core cannot read the rows as fast as memory delivers them.
_LARGE_BATCH_BYTES = 1 << 18


class Signal(Enum):
    #: In place of a batch: the stream of an `IterableDataset` has ended.
    EXHAUSTED = "exhausted"


def _indexes_like(dataset: Any, kind: type[Dataset[Any]]) -> bool:
    """Whether `dataset` is a `kind` whose way of getting samples no subclass has changed."""
    inherited = getattr(type(dataset), "__getitem__", None) is kind.__getitem__
    return inherited and not hasattr(dataset, "__getitems__")


def _pick(choices: Any, positions: Any) -> list[Any]:
    if isinstance(choices, Tensor | np.ndarray):
        return choices[list(positions)].tolist()
    return [choices[i] for i in positions]


def _as_rows(request: Any) -> Array | None:
    """The indices as int64, or None if they are something else, such as slices or lists."""
    try:
        return np.frombuffer(struct.pack(f"{len(request)}q", *request), np.int64)
    except (struct.error, TypeError):
        return None


@Fused
def _gather_on_all_threads(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor[rows]


def _gather(tensor: Tensor, rows: Array) -> Tensor:
    """`tensor[rows]`. For plain data, dispatch would cost far more than a small batch."""
    array = tensor._array
    if tensor._storage.backend is not CPU or tensor.requires_grad or mode.trace is not None:
        return tensor[from_numpy(rows)]
    if len(rows) * array.nbytes > _LARGE_BATCH_BYTES * len(array):
        return _gather_on_all_threads(tensor, wrap(rows, CPU))
    # `take` is the quicker, but it would first copy the whole of an array that has gaps.
    return wrap(array.take(rows, 0) if array.flags.c_contiguous else array[rows].copy(), CPU)


class Fetcher:
    """Makes the batches of `dataset`. Without `batching`, a request is for a single sample."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        batching: bool,
        batch_size: int | None,
        drop_last: bool,
    ) -> None:
        self.dataset = dataset
        self._collate = collate_fn
        self._batching, self._batch_size, self._drop_last = batching, batch_size, drop_last
        self._is_stream = isinstance(dataset, IterableDataset)
        self._stream: Iterator[Any] | None = None
        #: The `Subset`s around `_source`, outermost first.
        self._subsets = []
        while _indexes_like(dataset, Subset):
            self._subsets.append(dataset)
            dataset = dataset.dataset
        self._source = dataset
        self._gathers = collate_fn is default_collate and _indexes_like(dataset, TensorDataset)

    def restart(self) -> None:
        self._stream = None

    def fetch(self, request: Any) -> Any:
        """The batch at the indices `request`, or the next one of a stream."""
        if self._is_stream:
            return self._next_of_stream()
        if not self._batching:
            return self._collate(self.dataset[request])
        for subset in self._subsets:
            request = _pick(subset.indices, request)
        if self._gathers and (rows := _as_rows(request)) is not None:
            return [_gather(tensor, rows) for tensor in self._source.tensors]
        if getattr(self._source, "__getitems__", None):
            return self._collate(self._source.__getitems__(request))
        return self._collate([self._source[index] for index in request])

    def _next_of_stream(self) -> Any:
        if self._stream is None:
            self._stream = iter(self.dataset)
            if self._batch_size is not None:
                self._stream = batched(self._stream, self._batch_size, self._drop_last)
        samples = next(self._stream, Signal.EXHAUSTED)
        return samples if samples is Signal.EXHAUSTED else self._collate(samples)
