"""The DataLoader, and its position in an epoch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import numbers
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from treadle.ops.generator import Generator, default_generator
from treadle.utils.data.collate import default_collate, default_convert
from treadle.utils.data.dataset import IterableDataset
from treadle.utils.data.fetch import Fetcher, Signal
from treadle.utils.data.resuming import Journal, Position, host_state, set_host_state
from treadle.utils.data.sampler import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    count_batches,
    draw_seed,
    require_count,
)
from treadle.utils.data.workers import Start, Task, WorkerPool, default_context, rank_seed, unwrap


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
        self._position: Position | None = None
        self._resuming = False
        #: After how many batches the loop left the epoch before that one, if it did.
        self._cut: int | None = None
        #: Whether the next epoch finds workers that have served one, or would without a resume.
        self._warm = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("dataset", "batch_size", "drop_last", "sampler") and name in vars(self):
            raise ValueError(
                f"DataLoader: {name} cannot be changed, because the batch sampler was built from "
                "it. Make a new DataLoader."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_pool": None, "_warm": False}

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._batching else self.sampler

    @property
    def _prefetch(self) -> int:
        return self.prefetch_factor or 2

    def __len__(self) -> int:
        if self._is_stream:
            return count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self._index_sampler)

    def __iter__(self) -> Iterator[Any]:
        previous, resuming = self._position, self._resuming
        if previous and resuming and (batches := self._take_up(previous)):
            position = previous
        else:
            position = Position([_state_of(source) for source in self._sources()], warm=self._warm)
            if self._has_own_order():
                position.host, position.journal = host_state(), Journal()
            batches = self._begin(position)
            if previous or not resuming:
                self._cut = previous.batches if previous else None
        self._position, self._resuming = position, False
        return _Epoch(self, position, batches)

    def _take_up(self, position: Position) -> Iterator[Any] | None:
        """The rest of a saved epoch; None if the loop had left it and there is no rest."""
        sources = self._sources()
        now, host = [_state_of(source) for source in sources], host_state()
        # The epoch has drawn its seeds once already. Drawing them again must leave no mark.
        try:
            _restore(sources, position.start)
            if position.host:
                set_host_state(position.host)
            batches = self._begin(position)
        finally:
            _restore(sources, now)
            set_host_state(host)
        left, position.left = position.left, False
        if left and self._length() is None:
            first = list(itertools.islice(batches, 1))
            return itertools.chain(first, batches) if first else None
        return batches

    def _length(self) -> int | None:
        """The number of batches, where it can be relied on: not that of a stream."""
        with contextlib.suppress(TypeError, NotImplementedError):
            return None if self._is_stream else len(self)
        return None

    def _begin(self, position: Position) -> Iterator[Any]:
        """Draw the seeds of an epoch, and return its batches from `position` on."""
        seed, skipped = draw_seed(self.generator), position.batches
        requests: Iterator[Any] = (
            itertools.repeat(None) if self._is_stream else self._requests(position)
        )
        # A stream cannot jump, nor can workers that the user seeds: their batches are made again.
        replays = self._is_stream or bool(self.num_workers and self.worker_init_fn)
        if not replays:
            _discard(requests, skipped)
            if skipped and position.host:  # The sampler had drawn for the prefetched batches too.
                ahead = list(itertools.islice(requests, self.num_workers * self._prefetch))
                requests = itertools.chain(ahead, requests)
        fetcher = Fetcher(
            self.dataset, self.collate_fn, self._batching, self.batch_size, self.drop_last
        )
        batches: Iterator[Any]
        if self.num_workers:
            own = rank_seed(seed)
            seeds = itertools.repeat(None) if replays else itertools.count(own + skipped)
            # Ranks that each take a share of one stream need a common seed to shuffle it with.
            start = Start(own, seed if self._is_stream else own, position.warm)
            batches = map(unwrap, self._from_workers(fetcher, map(Task, requests, seeds), start))
        else:
            fetch: Callable[[Any], Any] = fetcher.fetch
            if self._is_stream and position.journal:
                fetch = functools.partial(position.journal.take, fetch)
            # No generator function here: the epoch goes on after a batch that raised an error.
            batches = map(fetch, requests)
            if self._is_stream:
                batches = itertools.takewhile(lambda x: x is not Signal.EXHAUSTED, batches)
        if replays:
            _discard(batches, skipped)
        return batches

    def _requests(self, position: Position) -> Iterator[Any]:
        requests = iter(self._index_sampler)
        if position.journal:
            end = Signal.EXHAUSTED
            requests = iter(functools.partial(position.journal.take, next, requests, end), end)
        first = list(itertools.islice(requests, 1))
        # A batch that is an iterator would be used up by looking at it.
        is_list = first and self._batching and isinstance(first[0], Sized)
        indices = first[0] if is_list else first
        opening = [int(index) for index in indices if isinstance(index, numbers.Integral)]
        if position.opening not in (None, opening):
            raise RuntimeError(
                "DataLoader: cannot resume, because the epoch does not begin as the saved one did. "
                "Use the same data set, sampler and batch size, and let the sampler draw from a "
                "global generator, or from a treadle.Generator in its attribute `generator`."
            )
        position.opening = opening
        return itertools.chain(first, requests)

    def _from_workers(self, fetcher: Fetcher, tasks: Iterator[Task], start: Start) -> Iterator[Any]:
        context = self.multiprocessing_context or default_context()
        pool, self._idle_pool, self._warm = self._idle_pool, None, False
        pool = pool or WorkerPool(context, fetcher, self.num_workers, self.worker_init_fn)
        try:
            yield from pool.run(tasks, start, self._prefetch, self.timeout or None)
            if self.persistent_workers:
                self._idle_pool, self._warm = pool, True
        finally:
            if pool is not self._idle_pool:
                pool.close()

    def _samplers(self) -> Iterator[Any]:
        """The sampler that it reads from, the one that this reads from, and so on."""
        sampler = self._index_sampler
        while sampler is not None:
            yield sampler
            sampler = getattr(sampler, "sampler", None)

    def _has_own_order(self) -> bool:
        """Whether the user's code decides the order, in this process. It may draw at any time."""
        if self._is_stream:
            return not self.num_workers
        modules = (type(x).__module__ for x in self._samplers() if type(x) not in (list, range))
        return not all(name.startswith(("treadle.utils.", "treadle.fabric.")) for name in modules)

    def _sources(self) -> list[Generator | DistributedSampler]:
        return [default_generator, *self._own_sources()]

    def _own_sources(self) -> list[Generator | DistributedSampler]:
        """What decides the order of an epoch, apart from the default generator."""
        found: list[Any] = [self.generator]
        for sampler in self._samplers():
            found += [sampler, getattr(sampler, "generator", None)]
        kinds = Generator | DistributedSampler
        return [x for x in found if isinstance(x, kinds) and x is not default_generator]

    def state_dict(self) -> dict[str, Any]:
        """The position in the epoch under way, and the state of the loader's own generators."""
        position = self._position
        # A loop has ended an epoch if it left at the last batch, or where it left the one before.
        if position and position.left and position.batches in (self._length(), self._cut):
            position = None
        return {
            "sources": [_state_of(source) for source in self._own_sources()],
            "position": position and position.saved(),
            "cut": self._position.batches if self._position and not position else self._cut,
            "warm": self._warm,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass over the loader continue where `state_dict` was taken."""
        if not {"sources", "position"} <= set(state_dict):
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
        self._position = state_dict["position"] and Position.of(state_dict["position"])
        self._cut, self._warm = state_dict.get("cut"), state_dict.get("warm", False)
        self._resuming = True
        _restore(sources, saved)


class _Epoch:
    """One pass over a loader, which counts the batches that it has handed out."""

    def __init__(self, loader: DataLoader[Any], position: Position, batches: Iterator[Any]) -> None:
        self._loader, self._position, self._batches = loader, position, batches
        self._asked = position.batches

    def __del__(self) -> None:
        self._position.left = True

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
