"""Optimizers that treat a weight as a matrix: Muon and Adafactor."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from treadle.core.fused import Fused
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import bfloat16, float64
from treadle.ir.types import Shape
from treadle.nn.functional.common import require_choice
from treadle.ops.limits import finfo
from treadle.optim.groups import Number, ParamGroup
from treadle.optim.optimizer import Params
from treadle.optim.rule import RuleOptimizer, flushed, narrowed, operands

#: What Muon multiplies its rate by, for a matrix of so many rows and columns.
_RATE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys((None, "original"), lambda rows, columns: math.sqrt(max(1, rows / columns))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def _orthogonalized(x: Tensor, coefficients: tuple[float, ...], steps: int, eps: Tensor) -> Tensor:
    """`x` with its singular values near 1: each step maps them to `a s + b s^3 + c s^5`."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalized(x.T, coefficients, steps, eps).T
    a, b, c = coefficients
    x = x.to(bfloat16)
    x = x / x.float().square().sum().sqrt().clamp(min=eps.float()).to(bfloat16)
    for _ in range(steps):
        gram = x @ x.T
        blend = (b * gram.float() + c * (gram @ gram).float()).to(bfloat16)
        x = (a * x.float() + (blend @ x).float()).to(bfloat16)
    return x


@Fused
def muon(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    velocity: Tensor,
    *,
    nesterov: bool,
    coefficients: tuple[float, ...],
    steps: int,
    factor: float,
) -> None:
    weight, grad = operands(p, grad, maximize=False)
    lr, decay, momentum, eps = numbers.unbind()
    rate, keep, momentum = narrowed(weight.dtype, lr * factor, 1 - lr * decay, momentum)
    velocity.copy_(flushed(grad + momentum * (velocity - grad)))
    direction = grad + momentum * (velocity - grad) if nesterov else velocity
    p.copy_(
        keep * weight - rate * _orthogonalized(direction, coefficients, steps, eps).to(keep.dtype)
    )


class Muon(RuleOptimizer):
    """For the matrices of hidden layers. Give embeddings, heads and vectors to AdamW.

    ```text
    m = momentum * m + (1 - momentum) * grad
    d = momentum * m + (1 - momentum) * grad       without `nesterov`, d = m
    p = (1 - lr * weight_decay) * p - lr * f * O(d)
    ```

    `O` is `ns_steps` of a Newton-Schulz iteration in bfloat16, towards the nearest orthogonal
    matrix. `adjust_lr_fn` chooses `f` by the shape.
    """

    _live = tuple(map(Number, ("lr", "weight_decay", "momentum", "eps")))
    is_elementwise = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)

    def _checked_group(self, items: Mapping[str, Any]) -> ParamGroup:
        require_choice("Muon", "adjust_lr_fn", items["adjust_lr_fn"], tuple(_RATE_FACTORS))
        if len(items["ns_coefficients"]) != 3 or items["ns_steps"] not in range(100):
            raise ValueError(
                "Muon: expected three ns_coefficients and fewer than 100 ns_steps, but got "
                f"{items['ns_coefficients']} and {items['ns_steps']}."
            )
        for p in items["params"]:
            if p.ndim != 2:
                raise ValueError(
                    f"Muon: expected matrices, but got a parameter of shape {list(p.shape)}. Give "
                    "it to another optimizer, such as AdamW."
                )
        return super()._checked_group(items)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        return {"momentum_buffer": 0}

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        if p.numel():
            form = {"nesterov": group["nesterov"], "steps": group["ns_steps"]}
            form["coefficients"] = tuple(group["ns_coefficients"])
            form["factor"] = _RATE_FACTORS[group["adjust_lr_fn"]](*p.shape)
            muon(p, grad, group.numbers, state["momentum_buffer"], **form)


def _root_mean_square(x: Tensor) -> Tensor:
    return x.square().mean().sqrt().to(float64)


@Fused
def adafactor(
    p: Tensor,
    grad: Tensor,
    numbers: Tensor,
    step: Tensor,
    rows: Tensor,
    columns: Tensor | None = None,
    *,
    floors: tuple[float | None, float],
    maximize: bool,
) -> None:
    """A vector has no `columns`, and its `rows` are its variance."""
    weight, grad = operands(p, grad, maximize)
    dtype, floor = weight.dtype, finfo(p.dtype).eps if floors[0] is None else floors[0]
    lr, exponent, limit, decay = numbers.unbind()
    share = (step.add_(1) ** exponent).to(dtype)

    def averaged(old: Tensor, new: Tensor) -> Tensor:
        return old.copy_(flushed((1 - share) * old + share * new))

    if columns is None:
        variance = averaged(rows, grad * grad)
    else:
        averaged(rows, (grad * grad).mean(-1, keepdim=True))
        averaged(columns, (grad * grad).mean(-2, keepdim=True))
        variance = rows / rows.mean(-2, keepdim=True).clamp(min=floor) * columns
    change = grad * variance.clamp(min=floor * floor).rsqrt()
    rate = _root_mean_square(weight).clamp(min=floors[1]) * lr.clamp(max=step.rsqrt())
    rate = rate / (_root_mean_square(change) / limit).clamp(min=1)
    p.copy_((1 - lr * decay).to(dtype) * weight - rate.to(dtype) * change)


class Adafactor(RuleOptimizer):
    """Keeps a matrix's mean squared gradients only by row and by column, and `v` is their product.

    ```text
    u = grad / max(sqrt(v), eps[0])                the newest gradient has the weight t^beta2_decay
    rate = max(rms(p), eps[1]) * min(lr, 1 / sqrt(t))
    p = (1 - lr * weight_decay) * p - rate * u / max(1, rms(u) / d)
    ```
    """

    _live = (
        Number("lr"),
        Number("beta2_decay", least=-math.inf),
        Number("d", least=1),
        Number("weight_decay"),
    )
    is_elementwise = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        if beta2_decay > 0 or min(eps[0] or 0, eps[1]) < 0:
            raise ValueError(
                f"Adafactor: expected beta2_decay <= 0 <= eps, but got {beta2_decay} and {eps}."
            )
        defaults: dict[str, Any] = {
            "lr": lr,
            "beta2_decay": beta2_decay,
            "eps": eps,
            "d": d,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: ParamGroup, state: Mapping[str, Tensor]) -> dict[str, float]:
        return dict.fromkeys(("step", "variance", "row_var", "col_var"), 0)

    def _needed(
        self, group: ParamGroup, p: Tensor, state: Mapping[str, Tensor]
    ) -> dict[str, float]:
        unused = ["variance"] if p.ndim > 1 else ["row_var", "col_var"]
        return {
            name: x for name, x in self._first_state(group, state).items() if name not in unused
        }

    def _state_shape(self, p: Tensor, name: str) -> Shape:
        shape = list(super()._state_shape(p, name))
        if name in ("row_var", "col_var") and p.ndim > 1:
            shape[-1 if name == "row_var" else -2] = 1
        return tuple(shape)

    def _update(self, group: ParamGroup, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        form = {"floors": tuple(group["eps"]), "maximize": group["maximize"]}
        adafactor(p, grad, group.numbers, *state.values(), **form)
