"""Optimizers that scale each element's step by the size of its past gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle.core.fused import Fused
from treadle.core.tensor import Tensor
from treadle.optim.groups import Number, ParamGroup
from treadle.optim.optimizer import Params
from treadle.optim.rule import RuleOptimizer, flushed, narrowed, operands


@Fused
def rmsprop(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    step: Tensor,
    square: Tensor,
    velocity: Tensor | None,
    mean: Tensor | None,
    *,
    maximize: bool,
) -> None:
    weight, grad = operands(p, grad, maximize)
    lr, keep, eps, decay, momentum, take = narrowed(weight.dtype, *numbers.unbind(), 1 - numbers[1])
    grad = grad + decay * weight
    step.add_(1)
    variance = square.copy_(flushed(keep * square + take * grad * grad))
    if mean is not None:
        mean.copy_(flushed(keep * mean + take * grad))
        variance = square - mean * mean
    change = grad / (variance.sqrt() + eps)
    if velocity is not None:
        change = velocity.copy_(flushed(momentum * velocity + change))
    p.copy_(weight - lr * change)


class RMSprop(RuleOptimizer):
    """With `g = grad + weight_decay * p`:

    ```text
    v = alpha * v + (1 - alpha) * g^2              `centered` takes off the squared mean of g
    b = momentum * b + g / (sqrt(v) + eps)
    p = p - lr * b
    ```
    """

    _live = (
        *map(Number, ("lr", "alpha", "eps", "weight_decay")),
        Number("momentum", switches=True),
    )

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "momentum": momentum,
            "alpha": alpha,
            "eps": eps,
            "centered": centered,
            "weight_decay": weight_decay,
            "capturable": capturable,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return dict.fromkeys(["step", "square_avg", *filter(optional.get, optional)], 0)

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        kept = map(state.get, ("step", "square_avg", "momentum_buffer", "grad_avg"))
        rmsprop(p, grad, group.numbers, *kept, maximize=group["maximize"])


@Fused
def adagrad(
    p: Tensor, grad: Tensor, numbers: Tensor, step: Tensor, total: Tensor, *, maximize: bool
) -> None:
    weight, grad = operands(p, grad, maximize)
    lr, lr_decay, eps, decay = numbers.unbind()
    rate, eps, decay = narrowed(weight.dtype, lr / (1 + step * lr_decay), eps, decay)
    grad = grad + decay * weight
    step.add_(1)
    total.add_(grad * grad)
    p.copy_(weight - rate * grad / (total.sqrt() + eps))


class Adagrad(RuleOptimizer):
    """After `t` steps, with `g = grad + weight_decay * p`:

    ```text
    s = s + g^2
    p = p - lr / (1 + t * lr_decay) * g / (sqrt(s) + eps)
    ```
    """

    _live = tuple(map(Number, ("lr", "lr_decay", "eps", "weight_decay")))

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if not initial_accumulator_value >= 0:
            raise ValueError(f"Adagrad: expected {initial_accumulator_value=} to be 0 or more.")
        defaults: dict[str, Any] = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        return {"step": 0, "sum": group["initial_accumulator_value"]}

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        adagrad(p, grad, group.numbers, *state.values(), maximize=group["maximize"])


@Fused
def adadelta(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    step: Tensor,
    square: Tensor,
    moved: Tensor,
    *,
    maximize: bool,
) -> None:
    weight, grad = operands(p, grad, maximize)
    lr, keep, eps, decay, take = narrowed(weight.dtype, *numbers.unbind(), 1 - numbers[1])
    grad = grad + decay * weight
    step.add_(1)
    square.copy_(flushed(keep * square + take * grad * grad))
    change = grad * ((moved + eps) / (square + eps)).sqrt()
    moved.copy_(flushed(keep * moved + take * change * change))
    p.copy_(weight - lr * change)


class Adadelta(RuleOptimizer):
    """With `g = grad + weight_decay * p`:

    ```text
    v = rho * v + (1 - rho) * g^2
    d = g * sqrt((u + eps) / (v + eps))
    u = rho * u + (1 - rho) * d^2
    p = p - lr * d
    ```
    """

    _live = tuple(map(Number, ("lr", "rho", "eps", "weight_decay")))

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if rho > 1:
            raise ValueError(f"Adadelta: expected rho in [0, 1], but got {rho}.")
        defaults: dict[str, Any] = {
            "lr": lr,
            "rho": rho,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "capturable": capturable,
            "foreach": foreach,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        return dict.fromkeys(("step", "square_avg", "acc_delta"), 0)

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        adadelta(p, grad, group.numbers, *state.values(), maximize=group["maximize"])
