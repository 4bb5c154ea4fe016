"""How the ranks of a job share the work of training."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.capturing.step.rules import replicated
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched
from treadle.fabric.buffers import Buffers
from treadle.fabric.collectives import average
from treadle.fabric.world import World
from treadle.nn import Module
from treadle.ops.creation import zeros_like
from treadle.optim import LBFGS, Optimizer


class Strategy(Watched):
    """Training in one process, and the base of all strategies. Override what should differ.

    If a strategy has an attribute `model` with a `step` method, as when an engine does the
    stepping, `optimizer_step` is given that in place of the optimizer.
    """

    #: The processes of the job. `Fabric` sets it.
    world = World()

    def setup_module(self, module: Module) -> Module:
        """The module whose forward pass is to run: `module`, or a wrapper around it."""
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """The optimizer that steps in place of this one."""
        return optimizer

    def average(self, purpose: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Combine the gradients of a captured step, and its loss, with those of the other ranks."""
        return list(tensors)

    def synchronize(self, parameters: Sequence[Tensor]) -> None:
        """Combine the `.grad` of `parameters` with those of the other ranks, after a backward."""

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        """`kwargs` has `closure` and `grads` where the step was given them."""
        return optimizer.step(**kwargs)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The state dict of `optimizer`, as one process would have it."""
        return optimizer.state_dict()

    def set_optimizer_state(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        """Load what `get_optimizer_state` gave."""
        optimizer.load_state_dict(state)


class DDPStrategy(Strategy):
    """Each rank has the whole model and optimizer, and they average their gradients."""

    def __init__(self) -> None:
        self._shared = Buffers()

    def setup_module(self, module: Module) -> Module:
        self._start_equal([*module.parameters(), *module.buffers()])
        if self.world.size > 1:
            self._shared.add(module)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._start_equal(parameters_of(optimizer))  # Some may be in no module.
        return optimizer

    def _start_equal(self, tensors: Sequence[Tensor]) -> None:
        if self.world.size == 1:
            return
        replicated.update((id(x), x) for x in tensors)
        types = fingerprint((x.shape, x.dtype) for x in tensors)
        self.world.meet(f"setup of {len(tensors)} tensors whose shapes have the checksum {types}")
        with using(grad=False):
            for x in tensors:
                first = self.world.broadcast("setup", x.detach())
                if self.world.rank and not x.equal(first):  # A constant may not be writable.
                    x.copy_(first)

    def average(self, purpose: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.world.size == 1:
            return list(tensors)
        statistics = self._shared.statistics()
        means = average(self.world, purpose, [*tensors, *statistics])
        for buffer, mean in zip(statistics, means[len(tensors) :], strict=True):
            buffer.copy_(mean)
        self._shared.follow_rank_zero(self.world)
        return means[: len(tensors)]

    def synchronize(self, parameters: Sequence[Tensor]) -> None:
        if self.world.size == 1:
            return
        used = np.array([p.grad is not None for p in parameters], np.uint8)
        if mode.trace is None:  # A recording cannot adapt to the others; it can only be refused.
            used = self.world.reduce("a backward pass", used, "max")
        positions = np.flatnonzero(used).tolist()
        chosen = [parameters[i] for i in positions]
        with using(grad=False):
            grads = [zeros_like(p) if p.grad is None else p.grad for p in chosen]
            for p, mean in zip(chosen, self.average(gradients_of(positions), grads), strict=True):
                p.grad = mean

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if isinstance(optimizer, LBFGS) and "closure" in kwargs and self.world.size > 1:
            kwargs["closure"] = self._with_mean_loss(kwargs["closure"])
        return super().optimizer_step(optimizer, **kwargs)

    def _with_mean_loss(self, closure: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A line search decides by the loss, so all ranks must see the same."""
        return lambda: average(self.world, "the loss of a closure", [closure().detach()])[0]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def fingerprint(items: Iterable[object]) -> str:
    return f"{zlib.crc32(repr(list(items)).encode()):08x}"


def gradients_of(positions: Sequence[int]) -> str:
    """The purpose of an exchange, which differs unless ranks have gradients in the same places."""
    return f"a step with gradients for {len(positions)} parameters, set {fingerprint(positions)}"
