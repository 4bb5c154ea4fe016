"""The wrapper that gives each rank its share of a loader's batches, on its device."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, final

from treadle.backends.base import Device
from treadle.fabric.nested import moved
from treadle.fabric.world import World
from treadle.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler
from treadle.utils.data.sampler import batched, count_batches

#: The order travels in parts of this many items for each rank, so a sampler may be endless.
_PART = 8192


@final
class Shard:
    """Every `world.size`-th item of `sampler`, in the order that rank 0 draws.

    Args:
        uneven: what becomes of a last round that has no item for some ranks: "keep" it, "drop"
            it, or "pad" it with the first items.
    """

    def __init__(self, sampler: Any, world: World, uneven: str) -> None:
        self.sampler = sampler
        self._world = world
        self._uneven = uneven

    def __len__(self) -> int:
        count = len(self.sampler) - (self._world.rank if self._uneven == "keep" else 0)
        return count_batches(count, self._world.size, self._uneven == "drop")

    def __iter__(self) -> Iterator[Any]:
        rank, size = self._world.rank, self._world.size
        first: list[Any] = []
        for part in self._parts():
            first = first or part[:size]
            if self._uneven == "pad":
                part += itertools.islice(itertools.cycle(first), -len(part) % size)
            elif self._uneven == "drop":
                del part[len(part) - len(part) % size :]
            yield from part[rank::size]

    def _parts(self) -> Iterator[list[Any]]:
        length = _PART * self._world.size
        # All ranks draw, which keeps their generators in step.
        parts = batched(self.sampler, length, drop_last=False)
        if type(self.sampler) is SequentialSampler:
            yield from parts
            return
        while True:
            part = self._world.broadcast("the order of a loader", next(parts, []))
            is_last = len(part) < length
            yield part
            if is_last:
                return


def sharded(loader: DataLoader[Any], world: World, pad: bool | None) -> DataLoader[Any]:
    """A loader of this rank's share, or `loader` if that divides itself."""
    batches: Any = loader.batch_sampler
    is_plain = batches is None or type(batches) is BatchSampler
    order = loader.sampler if batches is None else batches
    if type(batches) is BatchSampler:
        order = batches.sampler
    if world.size == 1 or _is_divided(loader):
        return loader
    if order is None:
        # Taking every n-th item would lose data if the stream divides itself or shuffles unseeded.
        raise ValueError(
            f"Fabric.setup_dataloaders: {type(loader.dataset).__name__} is an IterableDataset, "
            f"which has no indices to divide, so all {world.size} ranks might train on the same "
            "data. Let it yield one rank's share, such as itertools.islice(items, "
            "fabric.global_rank, None, fabric.world_size), and pass use_distributed_sampler=False."
        )
    if is_plain and batches is not None and batches.drop_last:
        uneven = "drop"
    else:
        pads = type(order) is not SequentialSampler if pad is None else pad
        uneven = "pad" if pads else "keep"
    shard, own = Shard(order, world, uneven), copy.copy(loader)
    if not is_plain:
        vars(own).update(batch_sampler=shard)
    elif batches is None:
        vars(own).update(sampler=shard)
    else:
        batches = BatchSampler(shard, batches.batch_size, batches.drop_last)
        vars(own).update(sampler=shard, batch_sampler=batches)
    return own


def _is_divided(loader: DataLoader[Any]) -> bool:
    return any(isinstance(x, DistributedSampler | Shard) for x in loader._samplers())


@final
class FabricDataLoader:
    """What `Fabric.setup_dataloaders` makes of a loader. It has the loader's attributes."""

    def __init__(self, loader: DataLoader[Any], device: Device | None, world: World) -> None:
        self._loader = loader
        self.device = device
        size = getattr(loader.batch_sampler, "batch_size", None) or loader.batch_size or 1
        #: This rank, the number of ranks and the batch size, which say what a position means.
        self._layout = (world.rank, world.size, size) if _is_divided(loader) else (0, 1, size)
        #: The number of the next pass.
        self._epoch = 0

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # as while it is copied
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for sampler in self._loader._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)
        self._epoch += 1
        for batch in self._loader:
            yield batch if self.device is None else moved(batch, self.device)

    def state_dict(self) -> dict[str, Any]:
        """The position in the pass under way, and the number of that pass."""
        state = self._loader.state_dict()
        # A pass that is under way will be taken up again, under its own number.
        under_way = state["position"] is not None and not self._loader._resuming
        return {"loader": state, "epoch": self._epoch - under_way, "layout": self._layout}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """With other ranks or another batch size, go on from the batch that has the next sample."""
        state, layout = state_dict["loader"], state_dict["layout"]
        if state["position"] is not None and layout != self._layout:
            (_, ranks, size), (_, new_ranks, new_size) = layout, self._layout
            batches = state["position"]["batches"] * ranks * size // (new_ranks * new_size)
            state = state | {"position": state["position"] | {"batches": batches, "opening": None}}
        self._loader.load_state_dict(state)
        self._epoch = state_dict["epoch"]
