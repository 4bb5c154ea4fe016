"""Adam with Nesterov's momentum, with the maximum norm, and for gradients in a few rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle.core.fused import Fused
from treadle.core.tensor import Tensor
from treadle.ops.binary import maximum
from treadle.ops.elementwise import where
from treadle.optim.groups import Number, ParamGroup
from treadle.optim.optimizer import Params
from treadle.optim.rule import RuleOptimizer, flushed, narrowed, operands

_ADAM_NUMBERS = (Number("lr"), Number("betas", size=2, limit=1), Number("eps"))


@Fused
def nadam(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    step: Tensor,
    product: Tensor,
    mean: Tensor,
    square: Tensor,
    *,
    decoupled: bool,
    maximize: bool,
) -> None:
    weight, grad = operands(p, grad, maximize)
    dtype = weight.dtype
    lr, beta1, beta2, eps, decay, warming = numbers.unbind()
    if decoupled:
        weight = weight * (1 - lr * decay).to(dtype)
    else:
        grad = grad + decay.to(dtype) * weight
    keep1, take1, keep2, take2 = narrowed(dtype, beta1, 1 - beta1, beta2, 1 - beta2)
    mean.copy_(flushed(keep1 * mean + take1 * grad))
    square.copy_(flushed(keep2 * square + take2 * grad * grad))

    step.add_(1)
    now, then = (beta1 * (1 - 0.5 * 0.96 ** (t * warming)) for t in (step, step + 1))
    product.copy_(flushed(product * now))
    root = (1 - beta2**step).sqrt()
    of_grad, of_mean = (1 - now) / (1 - product), then / (1 - product * then)
    of_grad, of_mean, eps = narrowed(dtype, lr * root * of_grad, lr * root * of_mean, eps * root)
    p.copy_(weight - (of_grad * grad + of_mean * mean) / (square.sqrt() + eps))


class NAdam(RuleOptimizer):
    """Adam that looks one step ahead, with a momentum that warms up. With its `g`, `m` and `v`:

    ```text
    u(t) = beta1 * (1 - 0.96^(t * momentum_decay) / 2)
    U(t) = u(1) * ... * u(t)
    n = u(t + 1) * m / (1 - U(t + 1)) + (1 - u(t)) * g / (1 - U(t))
    p = p - lr * n / (sqrt(v / (1 - beta2^t)) + eps)
    ```
    """

    _live = (*_ADAM_NUMBERS, Number("weight_decay"), Number("momentum_decay"))
    _scalars = ("step", "mu_product")

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum_decay": momentum_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        return {"step": 0, "mu_product": 1, "exp_avg": 0, "exp_avg_sq": 0}

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        form = {"decoupled": group["decoupled_weight_decay"], "maximize": group["maximize"]}
        nadam(p, grad, group.numbers, *state.values(), **form)


@Fused
def adamax(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    step: Tensor,
    mean: Tensor,
    peak: Tensor,
    *,
    maximize: bool,
) -> None:
    weight, grad = operands(p, grad, maximize)
    lr, beta1, *rest = numbers.unbind()
    rate = lr / (1 - beta1 ** step.add_(1))
    rate, keep, take, fade, eps, decay = narrowed(weight.dtype, rate, beta1, 1 - beta1, *rest)
    grad = grad + decay * weight
    mean.copy_(flushed(keep * mean + take * grad))
    peak.copy_(maximum(fade * peak, grad.abs() + eps))
    p.copy_(weight - rate * mean / peak)


class Adamax(RuleOptimizer):
    """Adam with a fading maximum in place of the root mean square. With its `g` and `m`:

    ```text
    u = max(beta2 * u, |g| + eps)
    p = p - lr * m / ((1 - beta1^t) * u)
    ```
    """

    _live = (*_ADAM_NUMBERS, Number("weight_decay"))

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "capturable": capturable,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        return dict.fromkeys(("step", "exp_avg", "exp_inf"), 0)

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        adamax(p, grad, group.numbers, *state.values(), maximize=group["maximize"])


@Fused
def sparse_adam(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    step: Tensor,
    mean: Tensor,
    square: Tensor,
    *,
    maximize: bool,
) -> None:
    weight, grad = operands(p, grad, maximize)
    is_used = (grad != 0).any(tuple(range(1, grad.ndim)), True) if grad.ndim > 1 else grad != 0
    lr, beta1, beta2, eps = numbers.unbind()
    rate = lr * (1 - beta2 ** step.add_(1)).sqrt() / (1 - beta1**step)
    rate, take1, take2, eps = narrowed(weight.dtype, rate, 1 - beta1, 1 - beta2, eps)
    mean.copy_(where(is_used, flushed(mean + take1 * (grad - mean)), mean))
    square.copy_(where(is_used, flushed(square + take2 * (grad * grad - square)), square))
    p.copy_(where(is_used, weight - rate * mean / (square.sqrt() + eps), weight))


class SparseAdam(RuleOptimizer):
    """Adam for embeddings: a row whose gradient is all zero keeps its weights and its moments."""

    _live = _ADAM_NUMBERS
    is_elementwise = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        return dict.fromkeys(("step", "exp_avg", "exp_avg_sq"), 0)

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        sparse_adam(p, grad, group.numbers, *state.values(), maximize=group["maximize"])
