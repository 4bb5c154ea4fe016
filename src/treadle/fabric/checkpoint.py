"""One file for the state of a whole job, which a job of any size can load.

The file has the user's keys with rank 0's values, and under `_KEY` what goes along unasked: the
loss scale, and for each rank its random state, the positions of its loaders, the gradients that it
has accumulated, and the tensors in which it differs from rank 0.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from treadle import serialization
from treadle.amp import GradScaler
from treadle.backends.base import Device
from treadle.capturing.step.rules import replicated
from treadle.fabric.differences import at, differing, replaced, shared_equally
from treadle.fabric.loader import FabricDataLoader
from treadle.fabric.precision import Precision
from treadle.fabric.rollback import undoing_on_failure
from treadle.fabric.state import missing, restore, snapshot, walk
from treadle.fabric.world import World
from treadle.nn import Module
from treadle.ops.generator import Generator, get_rng_state, set_rng_state
from treadle.optim.optimizer import GATHERED, Optimizer
from treadle.serialization.errors import damaged, naming
from treadle.utils.data import DataLoader
from treadle.utils.data.resuming import check_host_state, host_state, set_host_state

_KEY = "treadle.fabric"

type File = str | os.PathLike[str]
#: For some keys of the state, which entries of its state dict to keep.
type Filters = Mapping[str, Callable[[str, Any], bool]]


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
    kinds = (FabricDataLoader, DataLoader)
    loaders = {trail: x.state_dict() for trail, x in walk(state) if isinstance(x, kinds)}
    content = {key: snapshot(value) for key, value in state.items()}
    for key, keep in filters.items():
        content[key] = {name: x for name, x in content[key].items() if keep(name, x)}
    own: dict[str, Any] = {"random": _random_state(device), "loaders": loaders}
    if together and world.size > 1:
        optimizers = [trail for trail, x in walk(state) if isinstance(x, Optimizer)]
        own[GATHERED] = {trail: at(content, trail).pop(GATHERED, None) for trail in optimizers}
        own["tensors"] = differing(content, world)
        _warn_of_drift(state, own["tensors"])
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


def _warn_of_drift(state: Mapping[str, Any], differences: Mapping[Any, Any]) -> None:
    modules = (x for _, x in walk(state) if isinstance(x, Module))
    shared = {p._storage for module in modules for p in module.parameters() if id(p) in replicated}
    for trail, x in differences.items():
        if getattr(x, "_storage", None) in shared:
            warnings.warn(
                f"Fabric.save: the ranks have drifted apart in the parameter {list(trail)}. An "
                "update that is written by hand needs fabric.backward(loss).",
                stacklevel=4,
            )
            return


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
    if not isinstance(content, dict):
        raise TypeError(
            f"Fabric.load: expected a dict in {path}, but it holds a {type(content).__name__}. "
            "Read it with treadle.load."
        )
    extras = content.pop(_KEY, None)
    if state is None:
        return content
    _require_dict("load", state, MutableMapping)
    if strict and (absent := list(missing(state, content))):
        raise KeyError(
            f"Fabric.load: {path} lacks {', '.join(absent)}; it has {list(content)}. Nothing was "
            "loaded. Pass strict=False to load the rest."
        )
    if extras is not None:
        with naming("Fabric.load", path):
            own = _unpack(extras, content, world, precision)
    rest = {key: value for key, value in content.items() if key not in state}
    entries = {key: value for key, value in state.items() if key in content}
    with undoing_on_failure(entries):
        state.update(restore(entries, content, strict))
    if extras is not None:
        _set_random_state(own["random"], device)
        if precision.scaler is not None and extras["scaler"]:
            precision.scaler.load_state_dict(extras["scaler"])
    return rest


def _unpack(extras: Any, content: dict[str, Any], world: World, precision: Precision) -> Any:
    """This rank's record, tried out on copies. What is its own replaces rank 0's in `content`."""
    try:
        ranks = extras["ranks"]
        own, is_same_job = ranks[world.rank % len(ranks)], len(ranks) == world.size
        _try_random_state(own["random"])
        if precision.scaler is not None and extras["scaler"]:
            GradScaler("cpu").load_state_dict(extras["scaler"])
        tensors = own.get("tensors", {}) if is_same_job else {}
        for trail, value in (tensors | own["loaders"]).items():
            replaced(content, trail, value)
        for trail, gathered in own.get(GATHERED, {}).items():
            if not is_same_job:
                gathered = shared_equally([rank[GATHERED][trail] for rank in ranks])
            if gathered:
                at(content, trail)[GATHERED] = gathered
    except Exception as error:  # Each generator has errors of its own.
        raise damaged(
            f"its random state, loss scale or loader positions are not valid ({error!r})"
        ) from error
    return own


def _require_dict(operation: str, state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(
            f"Fabric.{operation}: expected a dict such as {{'model': model}}, but got "
            f"{type(state).__name__}."
        )


def _random_state(device: Device) -> dict[str, Any]:
    return {
        "treadle": {kind: get_rng_state(kind).cpu() for kind in ("cpu", device.type)},
        **host_state(),
    }


def _try_random_state(state: Mapping[str, Any]) -> None:
    for words in state["treadle"].values():
        Generator().set_state(words)
    check_host_state(state)


def _set_random_state(state: Mapping[str, Any], device: Device) -> None:
    for kind in {"cpu", device.type} & state["treadle"].keys():
        set_rng_state(state["treadle"][kind], kind)
    set_host_state(state)
