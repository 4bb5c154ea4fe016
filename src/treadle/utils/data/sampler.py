"""Orders in which to visit a data set.

A random sampler takes one seed from its generator for each pass, and draws the indices on the host.
So the order does not depend on what else draws random numbers in between.
"""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float64
from treadle.ir.rounding import ceil_div
from treadle.ir.types import Array
from treadle.ops.creation import as_tensor
from treadle.ops.generator import Generator
from treadle.ops.random import randint

#: Indices are drawn and turned into Python numbers this many at a time.
_CHUNK = 4096


def draw_seed(generator: Generator | None) -> int:
    return int(randint(1 << 62, (), generator=generator))


def host_generator(generator: Generator | None) -> np.random.Generator:
    return np.random.default_rng(draw_seed(generator))


def require_count(owner: str, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(
            f"{owner}: expected an integer of at least {least} as {name}, but got {value!r}."
        )
    return int(value)


def _flattened(arrays: Iterable[Array]) -> Iterator[int]:
    chunks = (x[i : i + _CHUNK].tolist() for x in arrays for i in range(0, len(x), _CHUNK))
    return itertools.chain.from_iterable(chunks)


def _drawn(draw: Callable[[int], Array], count: int, most: int = _CHUNK) -> Iterator[int]:
    """`count` indices from calls of `draw(n)`, with `n <= most`, each made when it is needed."""
    return _flattened(draw(min(most, count - done)) for done in range(0, count, most))


def batched(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    remaining = iter(items)
    while len(batch := list(itertools.islice(remaining, size))) == size:
        yield batch
    if batch and not drop_last:
        yield batch


def count_batches(count: int, size: int, drop_last: bool) -> int:
    return count // size if drop_last else ceil_div(count, size)


class Sampler[T]:
    """A subclass defines `__iter__` over indices, and usually `__len__`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class SequentialSampler(Sampler[int]):
    """0, 1, 2 and so on."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """`num_samples` uniform indices. Without `replacement`, one permutation follows another."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if not isinstance(replacement, bool):
            raise TypeError(f"RandomSampler: expected a bool as replacement, got {replacement!r}.")
        if not len(data_source):
            raise ValueError("RandomSampler: expected a data set to shuffle, but it is empty.")
        if num_samples is not None:
            num_samples = require_count("RandomSampler", "num_samples", num_samples)
        self.data_source = data_source
        self.replacement = replacement
        self._num_samples = num_samples
        self.generator = generator

    @property
    def num_samples(self) -> int:
        """How many indices a pass has; by default as many as the data set."""
        return self._num_samples or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        rng, size = host_generator(self.generator), len(self.data_source)
        if self.replacement:
            return _drawn(lambda n: rng.integers(size, size=n), len(self))
        return _drawn(lambda n: rng.choice(size, n, replace=False), len(self), most=size)

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """A permutation of `indices`."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices = indices
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        order = host_generator(self.generator).permutation(len(self))
        indices = self.indices.tolist() if isinstance(self.indices, Tensor) else self.indices
        return map(indices.__getitem__, _flattened([order]))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each `i` with a probability in proportion to `weights[i]`."""

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        self.weights = as_tensor(weights, dtype=float64, device="cpu").detach()
        self.num_samples = require_count("WeightedRandomSampler", "num_samples", num_samples)
        self.replacement = replacement
        self.generator = generator
        self._checked_weights()

    def _checked_weights(self) -> Array:
        weights = np.asarray(self.weights, np.float64)
        if weights.ndim != 1 or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(
                "WeightedRandomSampler: expected a sequence of finite weights that are not "
                f"negative, but got {weights}."
            )
        needed, positive = 1 if self.replacement else self.num_samples, np.count_nonzero(weights)
        if positive < needed:
            raise ValueError(
                f"WeightedRandomSampler: expected at least {needed} positive weights, but got "
                f"{positive}."
            )
        return weights / weights.max()

    def __iter__(self) -> Iterator[int]:
        rng, weights = host_generator(self.generator), self._checked_weights()
        if self.replacement:
            bounds = weights.cumsum()
            bounds /= bounds[-1]
            return _drawn(lambda n: bounds.searchsorted(rng.random(n), "right"), len(self))
        # Exponential clocks that run at these rates ring in the order of successive draws.
        possible = np.flatnonzero(weights)
        times = rng.standard_exponential(len(possible)) / weights[possible]
        return _flattened([possible[times.argsort()[: len(self)]]])

    def __len__(self) -> int:
        return self.num_samples


class DistributedSampler(Sampler[int]):
    """The share of process `rank`, out of `num_replicas`, in an order that all of them agree on.

    Shares are equally long: samples are repeated to fill them, or dropped with `drop_last`. Each
    pass advances `epoch`, so epochs differ even if `set_epoch` is never called.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = require_count("DistributedSampler", "num_replicas", num_replicas)
        self.rank = require_count("DistributedSampler", "rank", rank, least=0)
        if self.rank >= self.num_replicas:
            raise ValueError(
                f"DistributedSampler: expected a rank below {num_replicas}, but got {rank}."
            )
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self.epoch = 0
        self.num_samples = count_batches(len(dataset), self.num_replicas, drop_last)
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        order = np.arange(len(self.dataset))
        if self.shuffle:
            np.random.default_rng([self.seed % (1 << 64), self.epoch]).shuffle(order)
        self.epoch += 1
        return _flattened([np.resize(order, self.total_size)[self.rank :: self.num_replicas]])

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Lists of `batch_size` indices from `sampler`. `drop_last` drops a shorter one at the end."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        if not isinstance(drop_last, bool):
            raise ValueError(f"BatchSampler: expected a bool as drop_last, but got {drop_last!r}.")
        self.sampler = sampler
        self.batch_size = require_count("BatchSampler", "batch_size", batch_size)
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return batched(iter(self.sampler), self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)
