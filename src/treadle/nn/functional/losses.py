"""Losses that compare an input with a target element by element."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

from treadle.core.composite import composite
from treadle.core.errors import PACKAGE
from treadle.core.tensor import Tensor
from treadle.ir.lengths import agree
from treadle.ir.primitives.control import check
from treadle.ir.types import Shape, ShapeError, broadcast_shapes
from treadle.nn.functional.activations import logsigmoid
from treadle.nn.functional.common import (
    operand,
    require_choice,
    require_floating,
    require_shape,
    require_tensors,
)
from treadle.ops.declaration import function
from treadle.ops.elementwise import where
from treadle.ops.promotion import promote_types

REDUCTIONS = ("none", "mean", "sum")


def reduction_from(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """The two flags are how old programs choose a reduction. They win where they are given."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def reduced(name: str, losses: Tensor, reduction: str) -> Tensor:
    require_choice(name, "reduction", reduction, REDUCTIONS)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.mean()


def as_loss(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The loss that weighs and reduces `formula(input, target, *extras, **params)`."""
    name = formula.__name__.lstrip("_")

    def body(
        x: Tensor, y: Tensor, weight: Tensor | None, *extras: Any, reduction: str, **params: Any
    ) -> Tensor:
        _require_fit(name, "weight", weight, broadcast_shapes(name, x.shape, y.shape))
        dtype = promote_types(x.dtype, y.dtype)
        require_floating(name, input=x.to(dtype))
        operands = [t if t is None else t.to(dtype.compute) for t in (x, y, *extras)]
        losses = formula(*operands, **params)
        if weight is not None:
            losses = losses * weight.to(dtype.compute)
        return reduced(name, losses, reduction).to(dtype)

    body.__name__ = name
    return composite()(body)


def _check_pair(name: str, input: Tensor, target: Tensor, weight: Tensor | None = None) -> None:
    require_tensors(name, input=input, target=target)
    require_shape(name, input._shape, weight=weight)
    if not agree(input._shape, target._shape):
        shape = broadcast_shapes(name, input._shape, target._shape)
        warnings.warn(
            f"{name}: an input of shape {list(input.shape)} and a target of shape "
            f"{list(target.shape)} are broadcast to {list(shape)}, which is rarely what is meant.",
            skip_file_prefixes=(PACKAGE,),
        )


def _require_fit(name: str, label: str, weight: Tensor | None, shape: Shape) -> None:
    if weight is not None and broadcast_shapes(name, shape, weight.shape) != shape:
        raise ShapeError(
            f"{name}: a {label} of shape {list(weight.shape)} does not fit {list(shape)}."
        )


def _weighted(
    loss: Callable[..., Tensor], x: Tensor, y: Tensor, weight: Tensor | None, reduction: str
) -> Tensor:
    """Here "mean" divides by the sum of the weights."""
    if weight is None or reduction != "mean":
        return loss(x, y, weight, reduction=reduction)
    return loss(x, y, weight, reduction="sum") / weight.sum()


@as_loss
def _mse_loss(x: Tensor, y: Tensor) -> Tensor:
    error = x - y
    return error * error


@function(autocast="widen")
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`(input - target)^2`"""
    _check_pair("mse_loss", input, target, weight)
    reduction = reduction_from(size_average, reduce, reduction)
    return _weighted(_mse_loss, input, target, weight, reduction)


@as_loss
def _l1_loss(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).abs()


@function(autocast="widen")
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`|input - target|`"""
    _check_pair("l1_loss", input, target, weight)
    reduction = reduction_from(size_average, reduce, reduction)
    return _weighted(_l1_loss, input, target, weight, reduction)


def _huber(error: Tensor, delta: Tensor) -> Tensor:
    size = error.abs()
    near = where(size < delta, error, 0)  # or an infinite error would make the gradient NaN
    return where(size < delta, 0.5 * near * near, delta * (size - 0.5 * delta))


@as_loss
def _huber_loss(x: Tensor, y: Tensor, delta: Tensor) -> Tensor:
    return _huber(x - y, delta)


@function(autocast="widen")
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """`e^2 / 2` for an error `e` smaller than `delta`, else `delta * (|e| - delta / 2)`."""
    if not delta > 0:
        raise ValueError(f"huber_loss: expected a positive delta, but got {delta}.")
    _check_pair("huber_loss", input, target, weight)
    return _huber_loss(input, target, weight, operand(delta), reduction=reduction)


@as_loss
def _smooth_l1_loss(x: Tensor, y: Tensor, beta: Tensor) -> Tensor:
    return _huber(x - y, beta) / beta


@function(autocast="widen")
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`e^2 / (2 beta)` for an error `e` smaller than `beta`, else `|e| - beta / 2`."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: expected a beta of 0 or more, but got {beta}.")
    _check_pair("smooth_l1_loss", input, target)
    reduction = reduction_from(size_average, reduce, reduction)
    if beta == 0:
        return _l1_loss(input, target, None, reduction=reduction)
    return _smooth_l1_loss(input, target, None, operand(beta), reduction=reduction)


def _check_probabilities(name: str, x: Tensor) -> None:
    if x.numel():
        outside = ~((x >= 0) & (x <= 1))
        message = f"binary_cross_entropy: expected {name} between 0 and 1, but got {{}}."
        worst = where(outside, x.detach(), -float("inf")).amax()
        check(outside.any(), worst, error=RuntimeError, message=message)


def _floored_logs(x: Tensor) -> tuple[Tensor, Tensor]:
    """`log(x)` and `log(1 - x)`, kept finite."""
    return x.log().clamp(min=-100), (-x).log1p().clamp(min=-100)


@composite(
    (
        lambda grad, x, y: grad * (x - y) / (x * (1 - x)).clamp(min=1e-12),
        lambda grad, x: -grad * operator.sub(*_floored_logs(x)),
    )
)
def _surprise(x: Tensor, y: Tensor) -> Tensor:
    _check_probabilities("inputs", x)
    _check_probabilities("targets", y)
    yes, no = _floored_logs(x)
    return (y - 1) * no - y * yes


@as_loss
def _binary_cross_entropy(x: Tensor, y: Tensor) -> Tensor:
    require_shape("binary_cross_entropy", x._shape, target=y)
    return _surprise(x, y)


@function(autocast="widen")
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`-(y log(x) + (1 - y) log(1 - x))`, with neither logarithm below -100."""
    require_tensors("binary_cross_entropy", input=input, target=target)
    reduction = reduction_from(size_average, reduce, reduction)
    return _binary_cross_entropy(input, target, weight, reduction=reduction)


@as_loss
def _binary_cross_entropy_with_logits(x: Tensor, y: Tensor, pos_weight: Tensor | None) -> Tensor:
    require_shape("binary_cross_entropy_with_logits", x._shape, target=y)
    _require_fit("binary_cross_entropy_with_logits", "pos_weight", pos_weight, x._shape)
    if pos_weight is None:
        return (1 - y) * x - logsigmoid(x)
    return (1 - y) * x - (1 + (pos_weight - 1) * y) * logsigmoid(x)


@function(autocast="widen")
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`-(pos_weight * y log(sigmoid(x)) + (1 - y) log(1 - sigmoid(x)))`, without overflow."""
    require_tensors("binary_cross_entropy_with_logits", input=input, target=target)
    reduction = reduction_from(size_average, reduce, reduction)
    return _binary_cross_entropy_with_logits(input, target, weight, pos_weight, reduction=reduction)


@as_loss
def _kl_div(x: Tensor, y: Tensor, *, log_target: bool) -> Tensor:
    if log_target:
        return y.exp() * (y - x)
    return y * (where(y == 0, 1, y).log() - x)


@function(autocast="widen")
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`. "batchmean" divides the sum by the number of rows."""
    require_tensors("kl_div", input=input, target=target)
    reduction = reduction_from(size_average, reduce, reduction)
    require_choice("kl_div", "reduction", reduction, (*REDUCTIONS, "batchmean"))
    if reduction != "batchmean":
        return _kl_div(input, target, None, reduction=reduction, log_target=log_target)
    total = _kl_div(input, target, None, reduction="sum", log_target=log_target)
    return total / input.shape[0] if input.ndim else total


@as_loss
def _poisson_nll_loss(x: Tensor, y: Tensor, eps: Tensor, *, log_input: bool, full: bool) -> Tensor:
    losses = x.exp() - y * x if log_input else x - y * (x + eps).log()
    if not full:
        return losses
    many = where(y > 1, y, 1)
    return losses + where(y > 1, many * many.log() - many + 0.5 * (2 * math.pi * many).log(), 0)


@function(autocast="widen")
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`rate - target * log(rate)`. `full` adds Stirling's estimate of `log(target!)`."""
    require_tensors("poisson_nll_loss", target=target)
    reduction = reduction_from(size_average, reduce, reduction)
    options = {"log_input": bool(log_input), "full": bool(full)}
    return _poisson_nll_loss(input, target, None, operand(eps), reduction=reduction, **options)


@as_loss
def _gaussian_nll_loss(x: Tensor, y: Tensor, var: Tensor, eps: Tensor, *, full: bool) -> Tensor:
    if var.ndim and var.shape == x.shape[:-1]:
        var = var.unsqueeze(-1)
    elif var.ndim not in (0, x.ndim):
        raise ValueError(
            f"gaussian_nll_loss: a var of shape {list(var.shape)} does not fit {list(x.shape)}."
        )
    _require_fit("gaussian_nll_loss", "var", var, x._shape)
    message = "gaussian_nll_loss: expected variances of 0 or more."
    check((var < 0).any(), error=ValueError, message=message)
    # A variance below `eps` still gets its gradient, so that it can grow again.
    var = where(var < eps, eps + (var - var.detach()), var)
    losses = 0.5 * (var.log() + (x - y).square() / var)
    return losses + 0.5 * math.log(2 * math.pi) if full else losses


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """`(log(var) + (input - target)^2 / var) / 2`, with `var` at least `eps`.

    `var` broadcasts to `input`, or lacks its last dimension. `full` adds `log(2 pi) / 2`.
    """
    require_tensors("gaussian_nll_loss", input=input, target=target)
    operands = input, target, None, operand(var), operand(eps)
    return _gaussian_nll_loss(*operands, reduction=reduction, full=bool(full))
