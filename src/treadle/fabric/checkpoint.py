"""One file for the state of a whole job, which a job of any size can load.

The file has the user's keys with rank 0's values, and under `_KEY` what goes along unasked: the
loss scale, and for each rank its random state and the positions of its loaders.
"""

from __future__ import annotations

import functools
import operator
import os
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from treadle import serialization
from treadle.backends.base import Device
from treadle.capturing import trees
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.fabric.loader import FabricDataLoader
from treadle.fabric.nested import moved
from treadle.fabric.precision import Precision
from treadle.fabric.world import World
from treadle.ir.types import ShapeError
from treadle.nn import Module, Parameter
from treadle.ops.generator import get_rng_state, set_rng_state
from treadle.utils.data import DataLoader

_KEY = "treadle.fabric"

File: TypeAlias = str | os.PathLike[str]
#: For some keys of the state, which entries of its state dict to keep.
Filters: TypeAlias = Mapping[str, Callable[[str, Any], bool]]
#: The keys and positions that lead from the state to a value.
Trail: TypeAlias = tuple[Any, ...]


def save(
    path: File,
    state: Mapping[str, Any],
    filters: Filters,
    world: World,
    precision: Precision,
    device: Device,
) -> None:
    _require_dict("save", state, Mapping)
    if unknown := filters.keys() - state.keys():
        raise ValueError(f"Fabric.save: the filter names {sorted(unknown)}, which the state lacks.")
    together = world.meet(f"save to {path}", optional=True)
    content = {key: _snapshot(value) for key, value in state.items()}
    for key, keep in filters.items():
        content[key] = {name: x for name, x in content[key].items() if keep(name, x)}
    kinds = (FabricDataLoader, DataLoader)
    loaders = {trail: x.state_dict() for trail, x in walk(state) if isinstance(x, kinds)}
    own = {"random": _random_state(device), "loaders": loaders}
    ranks = world.gather("save", own) if together else [own]
    scaler = precision.scaler and precision.scaler.state_dict()
    content[_KEY] = {"ranks": ranks, "scaler": scaler}
    if together:
        _on_rank_zero(world, lambda: _write(content, path))
        return
    _write(content, path)
    warnings.warn(
        f"Fabric.save: rank {world.rank} has saved without the others, so {path} lacks their "
        "random state. To resume exactly, call save on all ranks.",
        stacklevel=3,
    )


def _write(content: dict[str, Any], path: File) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    serialization.save(content, path)


def _on_rank_zero(world: World, action: Callable[[], None]) -> None:
    """The other ranks wait for `action`, and raise if it does."""
    error = None
    if world.rank == 0:
        try:
            action()
        except Exception as caught:
            error = caught
    if (error := world.broadcast("save", error)) is not None:
        raise error


def load(
    path: File,
    state: MutableMapping[str, Any] | None,
    strict: bool,
    world: World,
    precision: Precision,
    device: Device,
) -> dict[str, Any]:
    content = serialization.load(path, map_location="cpu")
    _require_dict("load", content, dict)
    extras = content.pop(_KEY, None)
    if state is None:
        return content
    _require_dict("load", state, MutableMapping)
    if strict and (missing := list(_missing(state, content))):
        raise KeyError(
            f"Fabric.load: {path} lacks {', '.join(missing)}; it has {list(content)}. Nothing was "
            "loaded. Pass strict=False to load the rest."
        )
    own = extras and extras["ranks"][world.rank % len(extras["ranks"])]
    for trail, loader_state in own["loaders"].items() if own else ():
        *way, last = trail
        functools.reduce(operator.getitem, way, content)[last] = loader_state
    rest = {key: value for key, value in content.items() if key not in state}
    for key in [key for key in state if key in content]:
        state[key] = _restored(state[key], content[key], strict)
    if own:
        _set_random_state(own["random"], device)
        if precision.scaler is not None and extras["scaler"]:
            precision.scaler.load_state_dict(extras["scaler"])
    return rest


def _require_dict(operation: str, state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(
            f"Fabric.{operation}: expected a dict such as {{'model': model}}, but got "
            f"{type(state).__name__}."
        )


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _holds_objects(value: Any) -> bool:
    """Whether this is a container of things that are restored in place, and not a plain value."""
    inside = _children(value).values()
    return any(_is_stateful(x) or isinstance(x, Parameter) or _holds_objects(x) for x in inside)


def _snapshot(value: Any) -> Any:
    if _is_stateful(value):
        return value.state_dict()
    if not _holds_objects(value):
        return value
    parts = {key: _snapshot(child) for key, child in _children(value).items()}
    return parts if isinstance(value, Mapping) else list(parts.values())


def walk(value: Any, trail: Trail = ()) -> Iterator[tuple[Trail, Any]]:
    """`value` and everything that is nested in it."""
    yield trail, value
    for key, child in _children(value).items():
        yield from walk(child, (*trail, key))


def _missing(value: Any, saved: Any, name: str = "state") -> Iterator[str]:
    present = _children(saved)
    for key, child in _children(value).items():
        if key not in present:
            yield f"{name}[{key!r}]"
        elif _holds_objects(child):
            yield from _missing(child, present[key], f"{name}[{key!r}]")


def _restored(value: Any, saved: Any, strict: bool) -> Any:
    """`value` with the state `saved`, where it can take that on, or else `saved` itself."""
    if isinstance(value, Module):
        value.load_state_dict(saved, strict=strict)
    elif _is_stateful(value):
        value.load_state_dict(saved)
    elif isinstance(value, Tensor) and _is_like(value, saved):
        with using(grad=False):
            value.copy_(saved)
    elif _holds_objects(value):
        present = _children(saved)
        parts = {
            key: _restored(child, present[key], strict) if key in present else child
            for key, child in _children(value).items()
        }
        if isinstance(value, tuple):
            return trees.split(value)[0].build(*parts.values())  # type: ignore[index]
        for key, part in parts.items():
            value[key] = part
    else:
        return moved(saved, value.device) if isinstance(value, Tensor) else _refilled(value, saved)
    return value


def _refilled(value: Any, saved: Any) -> Any:
    """A plain container takes the saved contents, so that other names for it stay in the state.

    What it held is replaced, never written to: that may be shared, as in `[[]] * 2`.
    """
    if isinstance(value, list) and isinstance(saved, list):
        value[:] = saved
    elif any(isinstance(value, kind) and isinstance(saved, kind) for kind in (dict, set)):
        value.clear()
        value.update(saved)
    elif _is_like_array(value, saved):
        value[...] = saved
    else:
        return saved
    return value


def _is_like_array(value: Any, saved: Any) -> bool:
    if not (isinstance(value, np.ndarray) and isinstance(saved, np.ndarray)):
        return False
    return value.flags.writeable and (value.shape, value.dtype) == (saved.shape, saved.dtype)


def _is_like(tensor: Tensor, saved: Any) -> bool:
    if not isinstance(saved, Tensor):
        return False
    if isinstance(tensor, Parameter) and tensor.shape != saved.shape:
        raise ShapeError(
            f"Fabric.load: expected a parameter of shape {list(tensor.shape)}, but the file has "
            f"{list(saved.shape)}."
        )
    return tensor.shape == saved.shape and (tensor.requires_grad or tensor.dtype is saved.dtype)


def _random_state(device: Device) -> dict[str, Any]:
    return {
        "treadle": {kind: get_rng_state(kind).cpu() for kind in {"cpu", device.type}},
        "python": random.getstate(),
        "numpy": np.random.get_state(),
    }


def _set_random_state(state: Mapping[str, Any], device: Device) -> None:
    for kind in {"cpu", device.type} & state["treadle"].keys():
        set_rng_state(state["treadle"][kind], kind)
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
