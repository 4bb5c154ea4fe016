"""The parts of a captured step that an optimizer may take over."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle import autograd
from treadle.autograd.differentiate import hooks_after_accumulating
from treadle.core.errors import CaptureError
from treadle.core.tensor import Tensor

#: The tensors that several processes keep equal, by their ids. A plain step must not update them.
replicated = weakref.WeakValueDictionary[int, Tensor]()
#: For each of those, by its id: what averages its gradient, `fabric.replicas.Replicas`.
averagers = weakref.WeakValueDictionary[int, Any]()


def averagers_of(parameters: Iterable[Tensor]) -> list[Any]:
    """What has to average the gradients of `parameters` over the ranks before they are used."""
    if not averagers:
        return []
    found = (averagers.get(id(p)) for p in parameters if id(p) in replicated)
    return [averager for averager in dict.fromkeys(found) if averager is not None]


class StepRules:
    """Those of a plain step. An optimizer that has `step_rules`, as Fabric's do, brings its own."""

    def gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """The gradients of one batch, for those `parameters` that `loss` depends on."""
        if any(map(hooks_after_accumulating, parameters)):
            raise CaptureError.at(
                "A parameter has a hook from register_post_accumulate_grad_hook, which would never "
                "run: capture_step fills in no .grad.",
                "Use register_hook or the optimizer's register_step_pre_hook, or call backward() "
                "yourself under treadle.capture.",
            )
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
