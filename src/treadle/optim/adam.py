"""Adam, Adam with decoupled weight decay, and rectified Adam."""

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

_ADAM_ONLY = ("amsgrad", "fused")


@Fused
def adam(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    step: Tensor,
    mean: Tensor,
    square: Tensor,
    peak: Tensor | None = None,
    *,
    decoupled: bool,
    maximize: bool,
    rectified: bool,
) -> None:
    weight, grad = operands(p, grad, maximize)
    dtype = weight.dtype
    lr, beta1, beta2, eps, decay = numbers.unbind()
    if decoupled:
        weight = weight * (1 - lr * decay).to(dtype)
    else:
        grad = grad + decay.to(dtype) * weight

    keep1, take1, keep2, take2 = narrowed(dtype, beta1, 1 - beta1, beta2, 1 - beta2)
    mean.copy_(flushed(keep1 * mean + take1 * grad))
    square.copy_(flushed(keep2 * square + take2 * grad * grad))
    if peak is not None:
        square = peak.copy_(maximum(peak, square))

    # Both bias corrections go into two numbers, which leaves one root and one division each.
    step.add_(1)
    root = (1 - beta2**step).sqrt()
    if rectified:
        factor, trusted = _rectification(beta2, step)
        plain = lr / (1 - beta1**step)
        plain, rate, eps = narrowed(dtype, plain, plain * root * factor, eps)
        p.copy_(weight - mean * where(trusted, rate / (square.sqrt() + eps), plain))
    else:
        rate, eps = narrowed(dtype, lr * root / (1 - beta1**step), eps * root)
        p.copy_(weight - rate * mean / (square.sqrt() + eps))


def _rectification(beta2: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """The factor that steadies the variance of the step, and whether there are samples enough."""
    limit = 2 / (1 - beta2) - 1
    samples = limit - 2 * step * beta2**step / (1 - beta2**step)
    ratio = (samples - 4) * (samples - 2) * limit / ((limit - 4) * (limit - 2) * samples)
    return ratio.sqrt(), samples > 5


class Adam(RuleOptimizer):
    """At step `t`, with `g = grad + weight_decay * p`:

    ```text
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g^2              `amsgrad` uses the largest v so far
    p = p - lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)
    ```
    """

    _live = (Number("lr"), Number("betas", size=2, limit=1), Number("eps"), Number("weight_decay"))
    _rectified = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        peak = ["max_exp_avg_sq"] if group.get("amsgrad") else []
        return dict.fromkeys(["step", "exp_avg", "exp_avg_sq", *peak], 0)

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        form = {"decoupled": group["decoupled_weight_decay"], "maximize": group["maximize"]}
        adam(p, grad, group.numbers, *state.values(), **form, rectified=self._rectified)


class AdamW(Adam):
    """Adam that shrinks `p` by `1 - lr * weight_decay`, and leaves the gradient as it is.

    `options` are the keyword-only arguments of `Adam`.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    def _checked_group(self, items: Mapping[str, Any]) -> ParamGroup:
        """It stays AdamW, even if it is given the state dict of an Adam."""
        return super()._checked_group({**items, "decoupled_weight_decay": True})


class RAdam(Adam):
    """Adam with a built-in warm-up: while `v` averages too few gradients, it is left out."""

    _rectified = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        options["decoupled_weight_decay"] = decoupled_weight_decay
        super().__init__(params, lr, betas, eps, weight_decay, False, **options)
        for name in _ADAM_ONLY:
            del self.defaults[name]

    def _checked_group(self, items: Mapping[str, Any]) -> ParamGroup:
        return super()._checked_group({k: x for k, x in items.items() if k not in _ADAM_ONLY})
