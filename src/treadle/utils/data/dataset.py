"""Collections of samples."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from treadle.core.tensor import Tensor
from treadle.ir.types import ShapeError
from treadle.ops.generator import Generator
from treadle.utils.data.sampler import host_generator


class Dataset[T]:
    """Samples by index. A subclass defines `__getitem__`, and usually `__len__`.

    It may also define `__getitems__(indices)`, which returns the list of samples of one batch.
    """

    def __getitem__(self, index: Any) -> T:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def __add__(self, other: Dataset[T]) -> ConcatDataset[T]:
        return ConcatDataset([self, other])


class IterableDataset[T](Dataset[T]):
    """A stream of samples. Each worker iterates over its own copy: see `get_worker_info`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample `i` is row `i` of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError(
                "TensorDataset: expected one or more tensors, but got "
                f"{[type(x).__name__ for x in tensors]}. Convert arrays with treadle.from_numpy."
            )
        if not all(x.shape and x.shape[:1] == tensors[0].shape[:1] for x in tensors):
            raise ShapeError(
                "TensorDataset: expected tensors with the same first dimension, but got the shapes "
                f"{[list(x.shape) for x in tensors]}."
            )
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return self.tensors[0].shape[0]


class Subset[T](Dataset[T]):
    """Sample `i` is `dataset[indices[i]]`."""

    def __init__(self, dataset: Dataset[T], indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: Any) -> T:
        if isinstance(index, list):
            return self.dataset[[self.indices[i] for i in index]]
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset[T](Dataset[T]):
    """The samples of each of `datasets`, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(x, IterableDataset) for x in self.datasets):
            raise ValueError("ConcatDataset: expected one or more data sets that take indices.")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> T:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: index {index} is out of range for {len(self)}.")
        index = int(index) % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Disjoint random subsets. `lengths` are counts, or fractions that add up to one."""
    total = len(dataset)
    counts: list[Any] = list(lengths)
    if math.isclose(sum(lengths), 1) and min(lengths) >= 0:
        counts = [math.floor(total * fraction) for fraction in lengths]
        for i in range(total - sum(counts)):
            counts[i % len(counts)] += 1
        if 0 in counts:
            warnings.warn(f"random_split: part {counts.index(0)} is empty.", stacklevel=2)
    if sum(counts) != total or any(count < 0 or count != int(count) for count in counts):
        raise ValueError(
            f"random_split: expected counts that add up to the {total} samples, or fractions that "
            f"add up to 1, but got {list(lengths)}."
        )
    order = host_generator(generator).permutation(total).tolist()
    bounds = itertools.pairwise(itertools.accumulate(map(int, counts), initial=0))
    return [Subset(dataset, order[start:stop]) for start, stop in bounds]
