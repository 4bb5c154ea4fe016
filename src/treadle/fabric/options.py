"""Read the arguments of `Fabric`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from treadle import cuda
from treadle.backends.base import Device
from treadle.fabric.gpus import gpu_of
from treadle.fabric.sharding import ShardedStrategy
from treadle.fabric.strategies import DDPStrategy, Strategy
from treadle.fabric.world import World
from treadle.utils.data.sampler import require_count

_STRATEGIES = {"single_device": Strategy, "ddp": DDPStrategy, "sharded": ShardedStrategy}


def choice(name: str, value: Any, known: Collection[str], **aliases: str) -> str:
    if not isinstance(value, str) or (value not in known and value not in aliases):
        listing = ", ".join(map(repr, [*known, *aliases]))
        raise ValueError(f"Fabric: expected {name} to be one of {listing}, but got {value!r}.")
    return aliases.get(value, value)


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def world_size(devices: Any, num_nodes: int | None, world: World) -> int:
    """How many processes are asked for. Those that a launcher has started must be the same."""
    if devices == [0]:
        devices = 1
    elif isinstance(devices, str) and devices.isdecimal():
        devices = int(devices)
    local = world.local_size if devices == "auto" else require_count("Fabric", "devices", devices)
    nodes = world.nodes if num_nodes is None else require_count("Fabric", "num_nodes", num_nodes)
    if world.size == 1:
        if nodes > 1:
            raise RuntimeError(
                f"Fabric: num_nodes={nodes} needs a launcher that reaches the other machines. "
                "Start the script with mpiexec or srun."
            )
        return local
    if nodes != world.nodes or (devices != "auto" and local * nodes != world.size):
        raise ValueError(
            f"Fabric: got devices={devices!r} and num_nodes={num_nodes}, but the launcher has "
            f"started {world.size} processes on {world.nodes} machines. Leave both out."
        )
    return world.size


def device(accelerator: str, processes: int, world: World) -> Device:
    kind = choice("accelerator", accelerator, ("auto", "cpu", "cuda"), gpu="cuda")
    if kind == "cpu" or (kind == "auto" and (processes > 1 or not cuda.is_available())):
        return Device("cpu")
    launched = world.size > 1
    return gpu_of(world.local_rank, world.local_size if launched else processes, launched=launched)


def strategy(wanted: str | Strategy, processes: int) -> Strategy:
    if not isinstance(wanted, Strategy):
        usual = "ddp" if processes > 1 else "single_device"
        wanted = _STRATEGIES[choice("strategy", wanted, _STRATEGIES, auto=usual)]()
    if processes > 1 and type(wanted).synchronize is Strategy.synchronize:
        raise ValueError(
            f"Fabric: {type(wanted).__name__} combines no gradients, so {processes} processes "
            "would drift apart. Use 'ddp' or 'sharded', or derive from DDPStrategy."
        )
    return wanted
