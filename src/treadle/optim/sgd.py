"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle.core.fused import Fused
from treadle.core.tensor import Tensor
from treadle.ops.elementwise import where
from treadle.optim.groups import Number, ParamGroup
from treadle.optim.optimizer import Params
from treadle.optim.rule import RuleOptimizer, flushed, narrowed, operands


@Fused
def sgd(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    velocity: Tensor | None,
    step: Tensor | None,
    *,
    nesterov: bool,
    maximize: bool,
) -> None:
    weight, grad = operands(p, grad, maximize)
    lr, momentum, dampening, decay = numbers.unbind()
    lr, momentum, share, decay = narrowed(weight.dtype, lr, momentum, 1 - dampening, decay)
    grad = grad + decay * weight
    if velocity is not None:
        damped = grad
        if step is not None:
            damped = grad * where(step.add_(1) == 1, 1, share)
        velocity.copy_(flushed(momentum * velocity + damped))
        grad = grad + momentum * velocity if nesterov else velocity
    p.copy_(weight - lr * grad)


class SGD(RuleOptimizer):
    """With `g = grad + weight_decay * p`:

    ```text
    v = momentum * v + (1 - dampening) * g         at the first step, v = g
    p = p - lr * v                                 with `nesterov`, lr * (g + momentum * v)
    ```
    """

    _live = (
        Number("lr"),
        Number("momentum", switches=True),
        Number("dampening", switches=True),
        Number("weight_decay"),
    )

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                f"SGD: nesterov needs a momentum and no dampening, but got {momentum=} and "
                f"{dampening=}."
            )
        defaults: dict[str, Any] = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        if not group["momentum"]:
            return {}
        if not group["dampening"]:
            return {"momentum_buffer": 0}
        # Only dampening makes the first step differ. A velocity without a count is past it.
        return {"step": int("momentum_buffer" in state), "momentum_buffer": 0}

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        kept = state.get("momentum_buffer"), state.get("step")
        sgd(p, grad, group.numbers, *kept, nesterov=group["nesterov"], maximize=group["maximize"])
