"""The DataLoader, and its position in an epoch."""

from __future__ import annotations

import itertools
import multiprocessing
import numbers
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from treadle.ops.generator import Generator, default_generator
from treadle.utils.data.collate import default_collate, default_convert
from treadle.utils.data.dataset import IterableDataset
from treadle.utils.data.fetch import Fetcher, Signal
from treadle.utils.data.sampler import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    count_batches,
    draw_seed,
    require_count,
)
from treadle.utils.data.workers import Task, WorkerPool, default_context, unwrap


@dataclass
class _Position:
    """How far an epoch has got. From `start`, the same epoch can be made again."""

    #: The state of the default generator and of the loader's own, before the epoch drew from them.
    start: list[Any]
    #: The indices of its first batch, to tell whether it does come out the same.
    opening: list[int] | None = None
    batches: int = 0


class DataLoader[T]:
    """Batches of `dataset`, with PyTorch's arguments. docs/data.md describes resuming and seeding.

    A batch of a `TensorDataset`, also through `Subset`s, is one gather for each tensor. Batches
    always come in order: `in_order` and `pin_memory` are speed hints, without effect.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
    ) -> None:
        self._is_stream = isinstance(dataset, IterableDataset)
        ordering = {"shuffle": shuffle or None, "sampler": sampler}
        if self._is_stream:
            _refuse("an IterableDataset", **ordering, batch_sampler=batch_sampler)
        if batch_sampler is not None:
            size = None if batch_size == 1 else batch_size
            _refuse("a batch_sampler", **ordering, batch_size=size, drop_last=drop_last or None)
            batch_size = None
        if sampler is not None:
            _refuse("a sampler", shuffle=shuffle or None)
        if batch_size is None:
            _refuse("batch_size=None", drop_last=drop_last or None)
        else:
            batch_size = require_count("DataLoader", "batch_size", batch_size)
        if require_count("DataLoader", "num_workers", num_workers, least=0):
            prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
            require_count("DataLoader", "prefetch_factor", prefetch_factor)
        else:
            _refuse(
                "num_workers=0",
                timeout=timeout or None,
                multiprocessing_context=multiprocessing_context,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers or None,
            )
        if timeout < 0:
            raise ValueError(f"DataLoader: expected a timeout of at least 0, but got {timeout}.")
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)

        if not self._is_stream and batch_sampler is None:
            if shuffle:
                sampler = RandomSampler(dataset, generator=generator)
            elif sampler is None:
                sampler = SequentialSampler(dataset)
            if batch_size is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self._batching = batch_size is not None or batch_sampler is not None
        self.dataset = dataset
        self.batch_size = batch_size
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.num_workers = num_workers
        self.collate_fn = collate_fn or (default_collate if self._batching else default_convert)
        self.pin_memory = pin_memory
        self.drop_last = drop_last
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.generator = generator
        self.prefetch_factor = prefetch_factor
        self.persistent_workers = persistent_workers
        self.in_order = in_order
        self._idle_pool: WorkerPool | None = None
        #: That of the latest epoch; None once it has ended.
        self._position: _Position | None = None
        self._resuming = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("dataset", "batch_size", "drop_last", "sampler") and name in vars(self):
            raise ValueError(
                f"DataLoader: {name} cannot be changed, because the batch sampler was built from "
                "it. Make a new DataLoader."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_pool": None}

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._batching else self.sampler

    def __len__(self) -> int:
        if self._is_stream:
            return count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self._index_sampler)

    def __iter__(self) -> Iterator[Any]:
        sources = [default_generator, *self._own_sources()]
        now = [_state_of(source) for source in sources]
        if self._resuming and self._position is not None:
            position = self._position
            # The epoch has drawn its seeds once already. Drawing them again must leave no mark.
            try:
                _restore(sources, position.start)
                batches = self._begin(position)
            finally:
                _restore(sources, now)
        else:
            position = _Position(now)
            batches = self._begin(position)
        self._position, self._resuming = position, False
        return _Epoch(self, position, batches)

    def _begin(self, position: _Position) -> Iterator[Any]:
        """Draw the seeds of an epoch, and return its batches from `position` on."""
        seed, skipped = draw_seed(self.generator), position.batches
        requests = itertools.repeat(None) if self._is_stream else self._requests(position)
        # A stream cannot jump, nor can workers that the user seeds: their batches are made again.
        replays = self._is_stream or bool(self.num_workers and self.worker_init_fn)
        if not replays:
            _discard(requests, skipped)
        fetcher = Fetcher(
            self.dataset, self.collate_fn, self._batching, self.batch_size, self.drop_last
        )
        batches: Iterator[Any]
        if self.num_workers:
            seeds = itertools.repeat(None) if replays else itertools.count(seed + skipped)
            batches = map(unwrap, self._from_workers(fetcher, map(Task, requests, seeds), seed))
        else:
            # No generator function here: the epoch goes on after a batch that raised an error.
            batches = map(fetcher.fetch, requests)
            if self._is_stream:
                batches = itertools.takewhile(lambda x: x is not Signal.EXHAUSTED, batches)
        if replays:
            _discard(batches, skipped)
        return batches

    def _requests(self, position: _Position) -> Iterator[Any]:
        requests = iter(self._index_sampler)
        first = list(itertools.islice(requests, 1))
        # A batch that is an iterator would be used up by looking at it.
        is_list = first and self._batching and isinstance(first[0], Sized)
        indices = first[0] if is_list else first
        opening = [int(index) for index in indices if isinstance(index, numbers.Integral)]
        if position.opening not in (None, opening):
            raise RuntimeError(
                "DataLoader: cannot resume, because the epoch does not begin as the saved one did. "
                "Use the same data set, sampler and batch size, and let the sampler draw from "
                "Treadle's generators and not from NumPy's or Python's."
            )
        position.opening = opening
        return itertools.chain(first, requests)

    def _from_workers(self, fetcher: Fetcher, tasks: Iterator[Task], seed: int) -> Iterator[Any]:
        context = self.multiprocessing_context or default_context()
        pool, self._idle_pool = self._idle_pool, None
        pool = pool or WorkerPool(context, fetcher, self.num_workers, self.worker_init_fn)
        try:
            yield from pool.run(tasks, seed, self.prefetch_factor or 2, self.timeout or None)
            if self.persistent_workers:
                self._idle_pool = pool
        finally:
            if pool is not self._idle_pool:
                pool.close()

    def _own_sources(self) -> list[Generator | DistributedSampler]:
        """What decides the order of an epoch, apart from the default generator."""
        found: list[Any] = [self.generator]
        sampler = self._index_sampler
        while sampler is not None:
            found += [sampler, getattr(sampler, "generator", None)]
            sampler = getattr(sampler, "sampler", None)
        kinds = Generator | DistributedSampler
        return [x for x in found if isinstance(x, kinds) and x is not default_generator]

    def state_dict(self) -> dict[str, Any]:
        """The position in the epoch under way, and the state of the loader's own generators."""
        return {
            "sources": [_state_of(source) for source in self._own_sources()],
            "position": self._position and dict(vars(self._position)),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass over the loader continue where `state_dict` was taken."""
        if set(state_dict) != {"sources", "position"}:
            raise ValueError(
                "DataLoader.load_state_dict: expected the keys 'sources' and 'position', but got "
                f"{list(state_dict)}."
            )
        sources, saved = self._own_sources(), state_dict["sources"]
        if [type(_state_of(source)) for source in sources] != list(map(type, saved)):
            raise ValueError(
                "DataLoader.load_state_dict: the state is that of a loader with other generators "
                "or another sampler. Build the loader with the same arguments."
            )
        self._position = state_dict["position"] and _Position(**state_dict["position"])
        self._resuming = True
        _restore(sources, saved)


class _Epoch:
    """One pass over a loader, which counts the batches that it has handed out."""

    def __init__(
        self, loader: DataLoader[Any], position: _Position, batches: Iterator[Any]
    ) -> None:
        self._loader, self._position, self._batches = loader, position, batches
        self._asked = position.batches

    def __iter__(self) -> _Epoch:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        self._asked += 1
        try:
            batch = next(self._batches)
        except StopIteration:
            if self._loader._position is self._position:
                self._loader._position = None
            raise
        self._position.batches = self._asked
        return batch


def _refuse(setting: str, **others: Any) -> None:
    if given := [name for name, value in others.items() if value is not None]:
        raise ValueError(f"DataLoader: {' and '.join(given)} cannot be used with {setting}.")


def _discard(items: Iterator[Any], count: int) -> None:
    deque(itertools.islice(items, count), maxlen=0)


def _state_of(source: Generator | DistributedSampler) -> Any:
    return int(source.epoch) if isinstance(source, DistributedSampler) else source.get_state()


def _restore(sources: Iterable[Generator | DistributedSampler], states: Iterable[Any]) -> None:
    for source, state in zip(sources, states, strict=True):
        if isinstance(source, DistributedSampler):
            source.set_epoch(state)
        else:
            source.set_state(state)
