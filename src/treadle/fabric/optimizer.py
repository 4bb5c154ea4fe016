"""The wrapper that sends an optimizer's steps through a strategy and a precision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

from treadle.capturing.step.rules import StepRules
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched
from treadle.fabric.precision import Precision
from treadle.fabric.replicas import Replicas
from treadle.fabric.strategies import Strategy, gradients_of, parameters_of
from treadle.ops.clipping import total_norm
from treadle.ops.creation import zeros
from treadle.optim import LBFGS, Optimizer


@final
class Steering(StepRules, Watched):
    """What a strategy and a precision do to the steps of one optimizer, eager or captured."""

    def __init__(
        self,
        optimizer: Optimizer,
        strategy: Strategy,
        precision: Precision,
        replicas: Replicas,
    ) -> None:
        if precision.scaler is not None and isinstance(optimizer, LBFGS):
            raise TypeError(
                "Fabric: LBFGS cannot skip the evaluations that overflow under "
                "precision='16-mixed'. Use 'bf16-mixed' or '32-true'."
            )
        self.optimizer = optimizer
        self.strategy = strategy
        self._precision = precision
        self._replicas = replicas

    # In `capture_step`.

    def gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        grads = super().gradients(self._precision.scaled(loss), parameters)
        return {p: self._precision.unscaled(grad) for p, grad in grads.items()}

    def combine(
        self, grads: Mapping[Tensor, Tensor], loss: Tensor
    ) -> tuple[Mapping[Tensor, Tensor], Tensor]:
        used = {i: p for i, p in enumerate(parameters_of(self.optimizer)) if p in grads}
        tensors = [*(grads[p] for p in used.values()), loss.to(loss.dtype.compute)]
        *means, loss = self.strategy.average(gradients_of(list(used)), tensors)
        return dict(zip(used.values(), means, strict=True)), loss

    def refuses(self, norm: Tensor, loss: Tensor) -> Tensor:
        return self._precision.is_fault(norm, loss)

    def update(self, optimizer: Any, grads: Mapping[Tensor, Tensor], norm: Tensor) -> None:
        self._apply(lambda: norm, grads=grads)

    # In the user's loop.

    def _synchronize(self) -> None:
        parameters = [p for p in parameters_of(self.optimizer) if p.requires_grad]
        self._replicas.ensure(parameters)

    def step(self, closure: Callable[[], Any] | None) -> Any:
        """Step on `.grad`."""
        try:
            if closure is None:
                self._synchronize()
                return self._apply(self._norm)
            if self._precision.scaler is not None:  # Whether to step depends on what it computes.
                loss = self._evaluate(closure)
                self._apply(self._norm)
                return loss
            if self.strategy.world.size > 1:
                closure = functools.partial(self._evaluate, closure)
            return self._apply(self._norm, closure=closure)
        finally:
            self._replicas.discard(parameters_of(self.optimizer))

    def step_on(self, grads: Mapping[Tensor, Tensor]) -> Any:
        """Step on gradients that were computed on this rank, without the loss scale."""
        with using(grad=False):
            grads, _ = self.combine(grads, zeros(()))
        return self._through_strategy(grads=grads)

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        with using(grad=True), self._replicas.stepping(False):
            loss = closure()
        self._synchronize()
        return loss

    def _norm(self) -> Tensor:
        grads = [p.grad for p in parameters_of(self.optimizer) if p.grad is not None]
        return total_norm(grads) if grads else zeros(())

    def _apply(self, norm: Callable[[], Tensor], **kwargs: Any) -> Any:
        step = functools.partial(self._through_strategy, **kwargs)
        if self._precision.scaler is None:
            return step()
        return self._precision.step_unless_overflowed(step, norm())

    def _through_strategy(self, **kwargs: Any) -> Any:
        model = getattr(self.strategy, "model", None)
        stepper = model if callable(getattr(model, "step", None)) else self.optimizer
        with self._replicas.stepping():
            return self.strategy.optimizer_step(stepper, **kwargs)


class FabricOptimizer:
    """What `Fabric.setup` makes of an optimizer: an instance of its class that shares its state.

    `.optimizer` is the original.
    """

    step_rules: Steering

    @staticmethod
    def around(steering: Steering) -> Any:
        """The wrapper that `Fabric.setup` returns, which steps through `steering`."""
        cls: type = type(steering.optimizer)
        wrapper: Any = object.__new__(_wrapper_class(cls))
        vars(wrapper)["step_rules"] = steering
        return wrapper

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that was set up."""
        return self.step_rules.optimizer

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grads: Mapping[Tensor, Tensor] | None = None,
    ) -> Any:
        """Update by the gradients of all ranks, through the strategy and the loss scale."""
        if grads is None:
            return self.step_rules.step(closure)
        if closure is not None:
            raise ValueError("step: expected a closure or grads, but got both.")
        return self.step_rules.step_on(grads)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """That of the original."""
        self.optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """The whole state. If it is sharded, all ranks must call this."""
        return self.step_rules.strategy.get_optimizer_state(self.optimizer)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a whole state, of which a sharded optimizer keeps its piece."""
        self.step_rules.strategy.set_optimizer_state(self.optimizer, state_dict)

    def _add_hook(self, *args: Any) -> Any:
        return self.optimizer._add_hook(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)

    def __reduce__(self) -> Any:
        raise TypeError(
            "An optimizer that Fabric has set up cannot be copied or pickled. Use its "
            "state_dict(), or fabric.save."
        )


@functools.lru_cache(64)
def _wrapper_class(cls: type[Optimizer]) -> type:
    return type(f"Fabric{cls.__name__}", (FabricOptimizer, cls), {"__module__": __name__})
