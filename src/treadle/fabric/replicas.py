"""See to it that no gradient is clipped or applied before the ranks have averaged it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, final

from treadle.capturing.step.rules import averagers, replicated
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.fabric.module import FabricModule
from treadle.fabric.strategies import Strategy, gradients_of, parameters_of
from treadle.optim import LBFGS, Optimizer


@final
class Replicas:
    """What one `Fabric` has set up, and which of its gradients have been combined.

    Combining a gradient twice changes nothing, so when in doubt it counts as not combined.
    """

    _read_when_called = ("modules",)

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        #: What has been set up, if `backward` has to know. Otherwise it is not kept alive.
        self.modules: tuple[FabricModule, ...] = ()
        #: The wrapper of each optimizer, likewise.
        self.optimizers: dict[Optimizer, Any] = {}
        #: The mark of each parameter's gradient: those of eager code, and those of each trace.
        self._grads = weakref.WeakKeyDictionary[object, dict[Tensor, object]]()
        self._is_stepping = False

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Have clipping and all optimizers come here before they read these gradients."""
        for p in parameters if self.strategy.world.size > 1 else ():
            replicated[id(p)], averagers[id(p)] = p, self

    def paused(self) -> set[Tensor]:
        """The parameters of the modules that are under `no_backward_sync`."""
        return {p for module in self.modules if module._is_paused() for p in module.parameters()}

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

    def ensure(self, parameters: Sequence[Tensor]) -> None:
        """Combine the gradients now, unless that has been done."""
        if self.strategy.world.size == 1:
            return
        current = self._current()
        if not all(p in current and current[p] == self._mark(p) for p in parameters):
            self.strategy.synchronize(parameters)
            self.add(parameters)

    @contextlib.contextmanager
    def stepping(self, is_stepping: bool = True) -> Iterator[None]:
        """A block that updates by gradients which have been combined, or a closure within one."""
        before, self._is_stepping = self._is_stepping, is_stepping
        try:
            yield
        finally:
            self._is_stepping = before

    # For code that does not go through Fabric.

    def average(
        self, parameters: Iterable[Tensor], grads: MutableMapping[Tensor, Tensor] | None = None
    ) -> None:
        """Combine the `.grad` of those `parameters` that are set up, or their `grads`."""
        if self._is_stepping:
            return
        paused = self.paused()
        own = [p for p in parameters if averagers.get(id(p)) is self and id(p) in replicated]
        own = [p for p in own if p.requires_grad and p not in paused]
        if grads is None:
            self.ensure(own)
        elif used := {i: p for i, p in enumerate(own) if p in grads}:
            with using(grad=False):
                means = self.strategy.average(
                    gradients_of(list(used)), [grads[p] for p in used.values()]
                )
            for p, mean in zip(used.values(), means, strict=True):
                grads[p] = mean

    def step(self, optimizer: Optimizer, step: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        """Call `step`, that of an optimizer which the user holds in place of a wrapper."""
        if self._is_stepping:
            return step(*args, **kw)
        is_plain = len(args) < 2 and all(map(callable, args)) and kw.keys() <= {"closure", "grads"}
        if is_plain and optimizer in self.optimizers:
            return self.optimizers[optimizer].step(*args, **kw)
        if isinstance(optimizer, LBFGS):
            raise ValueError(
                "LBFGS: the model has been set up for several processes, but the optimizer has "
                "not, so they would drift apart. Pass it to fabric.setup too."
            )
        parameters = parameters_of(optimizer)
        if args and callable(args[0]):
            args = (self._averaging(args[0], parameters), *args[1:])
        elif kw.get("closure") is not None:
            kw["closure"] = self._averaging(kw["closure"], parameters)
        elif kw.get("grads") is not None:
            self.average(parameters, grads := dict(kw["grads"]))
            kw["grads"] = grads
        else:
            self.average(parameters)
        with self.stepping():
            return step(*args, **kw)

    def _averaging(self, closure: Callable[[], Any], parameters: list[Tensor]) -> Callable[[], Any]:
        def evaluate() -> Any:
            with self.stepping(False):
                loss = closure()
                self.average(parameters)
            return loss

        return evaluate
