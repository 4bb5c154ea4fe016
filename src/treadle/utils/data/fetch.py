"""Get one batch out of a data set. This is the same in the main process and in a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from treadle.utils.data.collate import default_collate
from treadle.utils.data.dataset import IterableDataset, gather_rows, resolve_subsets
from treadle.utils.data.sampler import batched


class Signal(Enum):
    #: In place of a batch: the stream of an `IterableDataset` has ended.
    EXHAUSTED = "exhausted"


@dataclass
class Fetcher:
    """Serves one pass over `dataset`. Without `batching`, a request is for a single sample."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batching: bool
    batch_size: int | None
    drop_last: bool
    _stream: Iterator[Any] | None = None

    def restart(self) -> None:
        self._stream = None

    def __call__(self, request: Any) -> Any:
        """The batch at the indices `request`, or the next one of a stream."""
        if isinstance(self.dataset, IterableDataset):
            return self._next_of_stream()
        if not self.batching:
            return self.collate_fn(self.dataset[request])
        dataset, indices = resolve_subsets(self.dataset, request)
        if self.collate_fn is default_collate and (batch := gather_rows(dataset, indices)):
            return batch
        if getattr(dataset, "__getitems__", None):
            return self.collate_fn(dataset.__getitems__(indices))
        return self.collate_fn([dataset[index] for index in indices])

    def _next_of_stream(self) -> Any:
        if self._stream is None:
            self._stream = iter(self.dataset)
            if self.batch_size is not None:
                self._stream = batched(self._stream, self.batch_size, self.drop_last)
        samples = next(self._stream, Signal.EXHAUSTED)
        return samples if samples is Signal.EXHAUSTED else self.collate_fn(samples)
