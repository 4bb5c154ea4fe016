"""The parts of a captured step that an optimizer may take over."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from treadle import autograd
from treadle.core.tensor import Tensor

#: The tensors that several processes keep equal, by their ids. A plain step must not update them.
replicated = weakref.WeakValueDictionary[int, Tensor]()


class StepRules:
    """Those of a plain step. An optimizer that has `step_rules`, as Fabric's do, brings its own."""

    def gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """The gradients of one batch, for those `parameters` that `loss` depends on."""
        found = autograd.grad(loss, parameters, allow_unused=True)
        return {p: grad for p, grad in zip(parameters, found, strict=True) if grad is not None}

    def combine(
        self, grads: Mapping[Tensor, Tensor], loss: Tensor
    ) -> tuple[Mapping[Tensor, Tensor], Tensor]:
        """The gradients to clip and apply, and the loss to judge them by."""
        if any(id(p) in replicated for p in grads):
            raise ValueError(
                "capture_step: the model has been set up for several processes, but the optimizer "
                "has not, so they would drift apart. Pass the one that "
                "fabric.setup(model, optimizer) returns."
            )
        return grads, loss

    def refuses(self, norm: Tensor, loss: Tensor) -> Tensor:
        """Whether the step counts as non-finite."""
        return ~norm.isfinite()

    def update(self, optimizer: Any, grads: Mapping[Tensor, Tensor], norm: Tensor) -> None:
        optimizer.step(grads=grads)
