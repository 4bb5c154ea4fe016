"""Keep the buffers of a model equal on all ranks, and send none that has not changed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import final

import numpy as np

from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.fabric.collectives import of_rank_zero
from treadle.fabric.world import World
from treadle.nn import Module

#: A module and the name of one of its buffers.
type Place = tuple[Module, str]


def _is_norm(module: Module) -> bool:
    return module._buffers.get("running_mean") is not None


@final
class Buffers:
    """Running statistics are averaged. Any other buffer in the state dict takes rank 0's value."""

    _read_when_called = ("_modules",)

    def __init__(self) -> None:
        self._modules: tuple[Module, ...] = ()
        #: The storage of each buffer and its version, when the ranks last agreed on it.
        self._marks: dict[Place, tuple[object, int]] = {}

    def add(self, root: Module) -> None:
        owners = [module for module in root.modules() if module._buffers]
        self._modules = tuple(dict.fromkeys([*self._modules, *owners]))
        for place, buffer in self._others():
            self._marks.setdefault(place, (buffer._storage, buffer._version))

    def statistics(self) -> list[Tensor]:
        norms = (module for module in self._modules if module.training and _is_norm(module))
        buffers = (buffer for norm in norms for buffer in norm.buffers(recurse=False))
        return [buffer for buffer in buffers if buffer.dtype.is_floating_point]

    def _others(self) -> Iterator[tuple[Place, Tensor]]:
        for module in self._modules:
            for name, buffer in () if _is_norm(module) else module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    yield (module, name), buffer

    def follow_rank_zero(self, world: World) -> None:
        """Exchange the buffers that any rank has changed, or that this recording changes."""
        if not (buffers := dict(self._others())):
            return
        if mode.trace is None:
            own = [self._marks.get(at) != (x._storage, x._version) for at, x in buffers.items()]
            changed = world.reduce("the buffers", np.array(own, np.uint8), "max").tolist()
        else:
            changed = [x._version > x._storage.version for x in buffers.values()]
        places = [place for place, chosen in zip(buffers, changed, strict=True) if chosen]
        values = of_rank_zero(world, "the buffers", [buffers[place] for place in places])
        for place, value in zip(places, values, strict=True):
            (module, name), buffer = place, buffers[place]
            if mode.trace is not None or self._marks.get(place, [None])[0] is buffer._storage:
                buffer.copy_(value)
            else:  # What was assigned to it may share its memory with a batch.
                buffer = module._buffers[name] = value.clone()
            if mode.trace is None:
                self._marks[place] = (buffer._storage, buffer._version)
