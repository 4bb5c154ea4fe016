"""How the ranks of a job share the work of training."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import numpy as np

from treadle.capturing.step.rules import replicated
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched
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
        #: The layers that keep running statistics, which are averaged along with the gradients.
        self._norms: tuple[Module, ...] = ()

    def setup_module(self, module: Module) -> Module:
        self._start_equal([*module.parameters(), *module.buffers()])
        norms = (m for m in module.modules() if m._buffers.get("running_mean") is not None)
        self._norms = tuple(dict.fromkeys([*self._norms, *norms]))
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
        statistics = [
            buffer
            for norm in self._norms
            for buffer in norm.buffers(recurse=False)
            if norm.training and buffer.dtype.is_floating_point
        ]
        means = average(self.world, purpose, [*tensors, *statistics])
        for buffer, mean in zip(statistics, means[len(tensors) :], strict=True):
            buffer.copy_(mean)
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


@final
class Synchronized:
    """Which gradients have been combined, so that no step takes one that has not.

    Combining a gradient twice changes nothing, so when in doubt it counts as not combined.
    """

    _read_when_called = ()

    def __init__(self) -> None:
        #: The mark of each parameter's gradient: those of eager code, and those of each trace.
        self._grads = weakref.WeakKeyDictionary[object, dict[Tensor, object]]()

    @staticmethod
    def _mark(p: Tensor) -> object:
        """Equal at two times only if the gradient has been neither replaced nor written to."""
        return None if p.grad is None else (p.grad._storage, p.grad._version)

    def _current(self) -> dict[Tensor, object]:
        return self._grads.setdefault(mode.trace or self, {})

    def add(self, parameters: Iterable[Tensor]) -> None:
        self._current().update((p, self._mark(p)) for p in parameters)

    def discard(self, parameters: Iterable[Tensor]) -> None:
        current = self._current()
        for p in parameters:
            current.pop(p, None)

    def ensure(self, strategy: Strategy, parameters: Sequence[Tensor]) -> None:
        """Combine the gradients now, unless that has been done."""
        if strategy.world.size == 1:
            return
        current = self._current()
        if not all(p in current and current[p] == self._mark(p) for p in parameters):
            strategy.synchronize(parameters)
            self.add(parameters)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def fingerprint(items: Iterable[object]) -> str:
    return f"{zlib.crc32(repr(list(items)).encode()):08x}"


def gradients_of(positions: Sequence[int]) -> str:
    """The purpose of an exchange, which differs unless ranks have gradients in the same places."""
    return f"a step with gradients for {len(positions)} parameters, set {fingerprint(positions)}"
