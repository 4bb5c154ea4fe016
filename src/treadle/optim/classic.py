"""Averaged gradient descent, and resilient backpropagation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle.core.fused import Fused
from treadle.core.tensor import Tensor
from treadle.ops.elementwise import where
from treadle.optim.groups import Number, ParamGroup
from treadle.optim.optimizer import Params
from treadle.optim.rule import RuleOptimizer, narrowed, operands


@Fused
def asgd(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    step: Tensor,
    eta: Tensor,
    mu: Tensor,
    average: Tensor,
    *,
    maximize: bool,
) -> None:
    weight, grad = operands(p, grad, maximize)
    lr, lambd, alpha, start, decay = numbers.unbind()
    keep, rate, share, decay = narrowed(weight.dtype, 1 - lambd * eta, eta, mu, decay)
    weight = keep * weight - rate * (grad + decay * weight)
    p.copy_(weight)
    average.copy_(where(share == 1, weight, average + share * (weight - average)))
    step.add_(1)
    eta.copy_(lr / (1 + lambd * lr * step) ** alpha)
    mu.copy_(1 / (step - start).clamp(min=1))


class ASGD(RuleOptimizer):
    """SGD whose state "ax" is the mean of the weights since step `t0`. After `t` steps:

    ```text
    eta = lr / (1 + lambd * lr * t)^alpha
    p = (1 - lambd * eta) * p - eta * (grad + weight_decay * p)
    ```
    """

    _live = tuple(map(Number, ("lr", "lambd", "alpha", "t0", "weight_decay")))
    _scalars = ("step", "eta", "mu")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "lambd": lambd,
            "alpha": alpha,
            "t0": t0,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "capturable": capturable,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        return {"step": 0, "eta": group["lr"], "mu": 1, "ax": 0}

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        asgd(p, grad, group.numbers, *state.values(), maximize=group["maximize"])


@Fused
def rprop(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    step: Tensor,
    previous: Tensor,
    size: Tensor,
    *,
    maximize: bool,
) -> None:
    weight, grad = operands(p, grad, maximize)
    _, shrink, grow, least, most = narrowed(weight.dtype, *numbers.unbind())
    agreement = grad * previous
    step.add_(1)
    size.copy_(
        (size * where(agreement > 0, grow, where(agreement < 0, shrink, 1))).clamp(least, most)
    )
    previous.copy_(where(agreement < 0, 0, grad))
    p.copy_(weight - previous.sign() * size)


class Rprop(RuleOptimizer):
    """Each element moves against the sign of its gradient, by its own step, at first `lr`.

    The step grows by `etas[1]` while the sign holds. When it turns, the step shrinks by `etas[0]`
    and the element rests once. Steps stay within `step_sizes`.
    """

    _live = (Number("lr"), Number("etas", size=2), Number("step_sizes", size=2))

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Rprop: expected 0 < etas[0] < 1 < etas[1], but got {etas}.")
        defaults: dict[str, Any] = {
            "lr": lr,
            "etas": etas,
            "step_sizes": step_sizes,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "capturable": capturable,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        return {"step": 0, "prev": 0, "step_size": group["lr"]}

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        rprop(p, grad, group.numbers, *state.values(), maximize=group["maximize"])
