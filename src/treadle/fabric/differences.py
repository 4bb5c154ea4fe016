"""What a checkpoint keeps for each rank, beside the state of rank 0."""

from __future__ import annotations

import functools
import operator
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.core.tensor import Tensor
from treadle.fabric.state import Trail, walk
from treadle.fabric.world import World
from treadle.serialization.container import bytes_of


def differing(content: Mapping[Any, Any], world: World) -> dict[Trail, Any]:
    """The tensors and arrays in `content` in whose place rank 0 has others."""
    found = {trail: x for trail, x in walk(content) if isinstance(x, Tensor | np.ndarray)}
    own = {trail: _digest(x) for trail, x in found.items()}
    first = world.broadcast("save", own)
    return {trail: found[trail] for trail in own if first.get(trail, own[trail]) != own[trail]}


def _digest(x: Any) -> tuple[Any, ...]:
    array = x.detach().cpu()._values("Fabric.save") if isinstance(x, Tensor) else x
    return array.shape, array.dtype.hasobject or zlib.crc32(bytes_of(array))


def at(content: Any, trail: Trail) -> Any:
    return functools.reduce(operator.getitem, trail, content)


def replaced(content: Any, trail: Trail, value: Any) -> Any:
    """`content` with `value` at the end of `trail`. Only tuples are copied."""
    if not trail:
        return value
    items = list(content) if type(content) is tuple else content
    items[trail[0]] = replaced(content[trail[0]], trail[1:], value)
    return tuple(items) if type(content) is tuple else items


def shared_equally(gathered: Sequence[Mapping[str, Any] | None]) -> dict[str, Any] | None:
    """What each rank of another job takes of the gradients that these ranks had accumulated."""
    count, sums = 0.0, dict[int, Tensor]()
    for own in filter(None, gathered):
        count += own["count"] / len(gathered)
        for number, total in own["sums"].items():
            sums[number] = sums.get(number, 0) + total / len(gathered)
    return {"count": count, "sums": sums} if sums else None
