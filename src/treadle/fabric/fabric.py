"""The object that a training loop talks to."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from treadle.core.errors import CaptureError
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched
from treadle.fabric import checkpoint, exchange, launcher, nested, options
from treadle.fabric.loader import FabricDataLoader, sharded
from treadle.fabric.loggers import agree_on_folders
from treadle.fabric.module import FabricModule
from treadle.fabric.optimizer import FabricOptimizer, Steering
from treadle.fabric.precision import Precision
from treadle.fabric.replicas import Replicas
from treadle.fabric.sharding import ShardedStrategy
from treadle.fabric.state import walk
from treadle.fabric.strategies import DDPStrategy, Strategy, parameters_of
from treadle.fabric.world import World, current_world
from treadle.nn import Module
from treadle.nn.utils import clip_grad_norm_, clip_grad_value_
from treadle.ops.arguments import as_int
from treadle.ops.generator import manual_seed
from treadle.optim import Optimizer
from treadle.utils.data import DataLoader


class Fabric(Watched):
    """Devices, precision, many processes and checkpoints for a loop of your own.

    Args:
        accelerator: "cpu"; "gpu" (or "cuda"): one for each process, by its local rank; or "auto":
            the GPU, if there is one and a single process.
        devices: the processes on each machine; "auto" for as many as a launcher has started.
        strategy: "ddp", "sharded", a `Strategy`, or "auto": "ddp" if there are several processes.
        num_nodes: the machines; by default as many as the launcher has used.
        precision: "32-true", "64-true", "bf16-true", "bf16-mixed" or "16-mixed".
        loggers: what `log` writes to.
        callbacks: the objects whose methods `call` calls.
    """

    _read_when_called = ("strategy", "_precision", "_replicas", "_optimizers")

    def __init__(
        self,
        accelerator: str = "auto",
        devices: int | str | list[int] = "auto",
        strategy: str | Strategy = "auto",
        num_nodes: int | None = None,
        precision: str | int | None = None,
        loggers: Any = None,
        callbacks: Any = None,
    ) -> None:
        self._joined = current_world()
        self.world_size = options.world_size(devices, num_nodes, self._joined)
        self.global_rank, self.local_rank = self._joined.rank, self._joined.local_rank
        self.node_rank, self.is_global_zero = self._joined.node_rank, self._joined.rank == 0
        self.device = options.device(accelerator, self.world_size, self._joined)
        self.strategy = options.strategy(strategy, self.world_size)
        self.strategy.world = self._joined
        self._precision = Precision("32-true" if precision is None else precision, self.device)
        self.loggers, self._callbacks = options.listed(loggers), options.listed(callbacks)
        self._replicas = Replicas(self.strategy)
        self._optimizers: tuple[Optimizer, ...] = ()
        self._latest_metrics: dict[str, float] = {}

    def __init_subclass__(cls) -> None:
        if run := vars(cls).get("run"):

            @functools.wraps(run)
            def launch_and_run(self: Fabric, /, *args: Any, **kwargs: Any) -> Any:
                return self.launch(lambda fabric: run(fabric, *args, **kwargs))

            cls.run = launch_and_run  # type: ignore[attr-defined]

    # Processes.

    def launch(self, function: Callable[..., Any] | None = None, *args: Any, **kw: Any) -> Any:
        """Start the ranks, unless they run already, and return `function(self, *args, **kw)`.

        Starting them replaces this process: each rank runs the script from its first line.
        """
        if not (function is None or callable(function)):
            raise TypeError(f"Fabric.launch: expected a function, but got {function!r}.")
        if function is None and (args or kw):
            raise TypeError("Fabric.launch: got arguments, but no function to call with them.")
        if self._joined.size != self.world_size:
            launcher.restart_as_ranks(self.world_size)
        return None if function is None else function(self, *args, **kw)

    @property
    def _world(self) -> World:
        if self._joined.size != self.world_size:
            raise RuntimeError(
                f"Fabric: {self.world_size} processes were asked for, but not started. Call "
                "fabric.launch() first."
            )
        return self._joined

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks."""
        self._world.meet("barrier" if name is None else f"barrier {name!r}")

    def broadcast[T](self, obj: T, src: int = 0) -> T:
        """The object of rank `src`, which may be anything that can be pickled."""
        if not 0 <= operator.index(src) < self.world_size:
            raise ValueError(f"broadcast: expected a rank below {self.world_size}, but got {src}.")
        return self._world.broadcast("broadcast", obj, src)

    def all_gather(self, data: Any, *, sync_grads: bool = False) -> Any:
        """For each tensor or number nested in `data`, those of all ranks: [world_size, ...].

        Tensors whose shapes differ come as a list, with an item for each rank and no padding.
        """
        purpose = exchange.purpose_of("all_gather", data)
        gather = functools.partial(exchange.gathered, self._world, purpose, sync_grads=sync_grads)
        return nested.mapped(lambda x: gather(x) if exchange.is_numeric(x) else x, data)

    def all_reduce(self, data: Any, *, reduce_op: str = "mean") -> Any:
        """For each tensor or number nested in `data`, its "mean", "sum", "max" or "min"."""
        operation = options.choice("reduce_op", reduce_op, exchange.REDUCTIONS, avg="mean")
        purpose = exchange.purpose_of("all_reduce", data)
        reduce = functools.partial(exchange.reduced, self._world, purpose, operation=operation)
        return nested.mapped(lambda x: reduce(x) if exchange.is_numeric(x) else x, data)

    @contextlib.contextmanager
    def rank_zero_first(self, local: bool = False) -> Iterator[None]:
        """Let rank 0, or with `local` the first rank of each machine, run the block first."""
        leads = (self.local_rank if local else self.global_rank) == 0
        if not leads:
            self.barrier("rank_zero_first")
        yield
        if leads:
            self.barrier("rank_zero_first")

    @staticmethod
    def seed_everything(seed: int | None = None, workers: bool = True) -> int:
        """Seed Treadle, NumPy and `random`, by default with 0. Workers are always seeded."""
        seed = 0 if seed is None else operator.index(seed)
        if not 0 <= seed < 1 << 32:
            raise ValueError(f"seed_everything: expected a seed in [0, 2**32), but got {seed}.")
        random.seed(seed)
        np.random.seed(seed)
        manual_seed(seed)
        return seed

    # Setting up.

    def setup(self, module: Module, *optimizers: Optimizer, move_to_device: bool = True) -> Any:
        """The wrapped module, followed by the wrapped optimizers if there are any."""
        for optimizer in optimizers:
            _require("setup", optimizer, Optimizer, FabricOptimizer)
        wrapper = self.setup_module(module, move_to_device)
        return (wrapper, *map(self._setup_optimizer, optimizers)) if optimizers else wrapper

    def setup_module(self, module: Module, move_to_device: bool = True) -> FabricModule:
        """Give `module` the device, the dtype and rank 0's weights, in place, and wrap it."""
        _require("setup", module, Module, FabricModule)
        keeps_track = self._keeps_track
        placed = FabricModule(module, module, self._precision)
        if self._precision.weights is not None:
            placed.to(self._precision.weights)
        if move_to_device:
            placed.to(self.device)
        placed._runner = self.strategy.setup_module(module)
        if keeps_track:
            self._replicas.modules += (placed,)
            self._replicas.watch(module.parameters())
        if isinstance(self.strategy, DDPStrategy):  # Its ranks have just met.
            agree_on_folders(self.loggers, self._world)
        self.call("on_after_setup", fabric=self, module=placed)
        return placed

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """The wrapped optimizer, or a tuple of them if there are several."""
        if not optimizers:
            raise ValueError("Fabric.setup_optimizers: expected at least one optimizer.")
        return _one_or_all([self._setup_optimizer(optimizer) for optimizer in optimizers])

    def _setup_optimizer(self, optimizer: Optimizer) -> Any:
        _require("setup_optimizers", optimizer, Optimizer, FabricOptimizer)
        keeps_track = self._keeps_track
        if optimizer.state:  # The state follows its parameters to their device and dtype.
            optimizer.load_state_dict(optimizer.state_dict())
        optimizer = self.strategy.setup_optimizer(optimizer)
        steering = Steering(optimizer, self.strategy, self._precision, self._replicas)
        wrapper = FabricOptimizer.around(steering)
        if keeps_track:
            self._optimizers += (optimizer,)
            self._replicas.optimizers[optimizer] = wrapper
            self._replicas.watch(parameters_of(optimizer))
        return wrapper

    @property
    def _keeps_track(self) -> bool:
        combines = type(self.strategy).synchronize is not Strategy.synchronize
        return self._world.size > 1 or combines or self._precision.scaler is not None

    def setup_dataloaders(
        self,
        *dataloaders: DataLoader[Any],
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
        pad: bool | None = None,
    ) -> Any:
        """Loaders of this rank's share of the samples: one, or a tuple if there are several.

        Args:
            pad: whether to repeat a few samples so that all shares are equally long, as training
                needs. By default a loader is padded unless it goes through its data in order.
        """
        if not dataloaders:
            raise ValueError("Fabric.setup_dataloaders: expected at least one DataLoader.")
        world, device = self._world, self.device if move_to_device else None
        wrappers = []
        for loader in dataloaders:
            _require("setup_dataloaders", loader, DataLoader, FabricDataLoader)
            own = sharded(loader, world, pad) if use_distributed_sampler else loader
            wrappers.append(FabricDataLoader(own, device, world))
        return _one_or_all(wrappers)

    def init_module(self) -> contextlib.AbstractContextManager[None]:
        """A block in which new weights have the precision's dtype from the start."""
        return self._precision.initializing()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """A block that computes at the precision, for code outside a wrapped module."""
        return self._precision.computing()

    def to_device[T](self, obj: T) -> T:
        """Move a module, or the tensors that are nested in `obj`."""
        return obj.to(self.device) if isinstance(obj, Module) else nested.moved(obj, self.device)

    # Gradients.

    def backward(self, tensor: Tensor, *args: Any, model: Any = None, **kwargs: Any) -> None:
        """`tensor.backward(...)`, after which `.grad` is the mean over the ranks.

        With `model`, only its gradients are averaged now; any others are by their optimizer's step.
        """
        replicas = self._replicas
        parameters = self._trainable(replicas.modules, self._optimizers)
        replicas.discard(parameters)
        self._precision.backward(tensor, parameters, *args, **kwargs)
        if (waiting := replicas.paused()) or model is not None:
            # Parameters that are in no module wait for their optimizer.
            modules = replicas.modules if model is None else [model]
            parameters = [p for p in self._trainable(modules) if p not in waiting]
        if parameters:
            self.strategy.synchronize(parameters)
            replicas.add(parameters)

    @staticmethod
    def _trainable(modules: Iterable[Module], optimizers: Iterable[Optimizer] = ()) -> list[Tensor]:
        found: list[Tensor] = [p for module in modules for p in module.parameters()]
        found += [p for optimizer in optimizers for p in parameters_of(optimizer)]
        return [p for p in dict.fromkeys(found) if p.requires_grad]

    @contextlib.contextmanager
    def no_backward_sync(self, module: FabricModule, enabled: bool = True) -> Iterator[None]:
        """In this block `backward` leaves the gradients of `module` to add up on each rank."""
        if not isinstance(module, FabricModule):
            raise TypeError(
                "Fabric.no_backward_sync: expected a module that fabric.setup has returned, but "
                f"got {type(module).__name__}."
            )
        before = module._synchronizes
        module._synchronizes = before and not (enabled and self.world_size > 1)
        try:
            yield
        finally:
            module._synchronizes = before

    def clip_gradients(
        self,
        module: Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Clip the optimizer's gradients by value, or by their norm, which is then returned.

        Under loss scaling an overflow is no error: the step that follows is skipped.
        """
        if (clip_val is None) == (max_norm is None):
            raise ValueError("Fabric.clip_gradients: expected either clip_val or max_norm.")
        parameters, norm = self._trainable((), [optimizer]), None
        self._replicas.ensure(parameters)
        if clip_val is not None:
            clip_grad_value_(parameters, clip_val)
        if max_norm is not None:
            raises = error_if_nonfinite and self._precision.scaler is None
            norm = clip_grad_norm_(parameters, max_norm, norm_type, raises)
        if self.world_size > 1:
            self._replicas.add(parameters)
        return norm

    # Checkpoints.

    def save(
        self,
        path: str | os.PathLike[str],
        state: Mapping[str, Any],
        filter: checkpoint.Filters | None = None,
    ) -> None:
        """Replace `path`, atomically, by `state`, the random state and the loss scale.

        Args:
            state: modules, optimizers, schedulers, loaders and plain values, which may be nested.
            filter: for some keys, `keep(name, value)`, which chooses entries of the state dict.
        """
        _refuse_traces("save")
        self._refuse_pieces("save", state)
        checkpoint.save(path, state, filter or {}, self._world, self._precision, self.device)

    def load(
        self,
        path: str | os.PathLike[str],
        state: MutableMapping[str, Any] | None = None,
        strict: bool = True,
    ) -> dict[str, Any]:
        """Restore all of `state` in place, or nothing, and return the file's other entries.

        The random state and the loss scale are restored too, unless `state` is None.
        """
        _refuse_traces("load")
        self._refuse_pieces("load", state)
        return checkpoint.load(path, state, strict, self._world, self._precision, self.device)

    def _refuse_pieces(self, method: str, state: Any) -> None:
        if self.world_size == 1 or not isinstance(self.strategy, ShardedStrategy):
            return
        originals = set(map(id, self._optimizers))
        for _, value in walk(state):
            if id(value) in originals:
                raise ValueError(
                    f"Fabric.{method}: under strategy='sharded' the original optimizer has only "
                    "this rank's piece of the state. Use the one that fabric.setup has returned."
                )

    # Reporting.

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on the first rank of each machine."""
        _refuse_traces("print")
        if self.local_rank == 0:
            print(*args, **kwargs)

    @property
    def logger(self) -> Any:
        """The first logger."""
        return self.loggers[0]

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        """Give rank 0's number, or tensor of one element, to each logger."""
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """`log` for several values."""
        _refuse_traces("log")
        numbers = {name: _number(name, value) for name, value in metrics.items()}
        step = None if step is None else as_int("Fabric.log: step", step)
        self._latest_metrics.update(numbers)
        for logger in self.loggers if self.is_global_zero else ():
            logger.log_metrics(metrics=numbers, step=step)

    def progress[T](self, items: Iterable[T], description: str = "") -> Iterable[T]:
        """`items`, with a bar of the throughput and the latest logged values on a terminal."""
        if not (self.is_global_zero and launcher.has_terminal()):
            return items
        from treadle.fabric.progress import shown  # rich takes a while to load

        return shown(items, description, self._latest_metrics)

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Call the method `hook_name` of each callback that has it."""
        for callback in self._callbacks:
            if (hook := getattr(callback, hook_name, None)) is not None:
                hook(*args, **kwargs)


def _require(operation: str, value: object, kind: type, wrapped: type) -> None:
    if isinstance(value, wrapped):
        raise ValueError(f"Fabric.{operation}: this {kind.__name__} has been set up already.")
    if not isinstance(value, kind):
        raise TypeError(
            f"Fabric.{operation}: expected a treadle {kind.__name__}, but got "
            f"{type(value).__name__}."
        )


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def _refuse_traces(method: str) -> None:
    if mode.trace is not None:
        raise CaptureError.at(
            f"{mode.trace.name} calls fabric.{method}, which a replay would not do again.",
            "Return the values, and call it after the captured function.",
        )


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor | np.ndarray):
        if (shape := list(value.shape)) != [1] * len(shape):
            raise ValueError(f"Fabric.log: expected one number as {name!r}, but got shape {shape}.")
        return value.item()
    if not exchange.is_numeric(value):
        raise TypeError(f"Fabric.log: expected a number as {name!r}, but got {value!r}.")
    return value
