"""Losses over classes, which lie along dimension 1, or 0 for a single sample.

A target's class is picked by comparing with an iota, not by gathering, so that the pick fuses with
the softmax and its gradient needs no scatter.
"""

from __future__ import annotations

from typing import Any

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.lengths import agree
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.selection import Sites, check_range
from treadle.ir.types import ShapeError
from treadle.nn.functional.affine import linear
from treadle.nn.functional.common import (
    operand,
    require_choice,
    require_floating,
    require_integers,
    require_rank,
    require_shape,
    require_tensors,
)
from treadle.nn.functional.losses import REDUCTIONS, reduced, reduction_from
from treadle.ops.declaration import function
from treadle.ops.elementwise import where
from treadle.ops.promotion import promote_types, widened


class _Targets:
    """Class indices laid beside scores `x`. Values for each sample keep the class axis, as one."""

    def __init__(self, x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> None:
        self.axis = _class_axis(x)
        self.classes = x.shape[self.axis]
        index = target.to(dtypes.int64).unsqueeze(self.axis)
        self.counted = index != ignore_index
        self.chosen = _along_classes(iota.beside(x, size=self.classes), x) == index
        self.class_weights = None if weight is None else _along_classes(weight.to(x.dtype), x)
        #: The weight of each sample: that of its class, or zero if it is ignored.
        self.weights = self.counted.to(x.dtype)
        if self.class_weights is not None:
            self.weights = self.weights * self.pick(self.class_weights)

    def total(self, x: Tensor) -> Tensor:
        return x.sum(self.axis, keepdim=True)

    def pick(self, x: Tensor) -> Tensor:
        return self.total(where(self.chosen, x, 0))

    def weigh(self, x: Tensor) -> Tensor:
        return x if self.class_weights is None else x * self.class_weights

    def reduce(self, losses: Tensor, reduction: str) -> Tensor:
        losses = where(self.counted, losses, 0).squeeze(self.axis)
        if reduction == "none":
            return losses
        return losses.sum() if reduction == "sum" else losses.sum() / self.weights.sum()

    def spread(self, grad: Tensor, reduction: str) -> Tensor:
        """The gradient of each sample's loss, from that of `reduce`'s result."""
        if reduction == "none":
            grad = grad.unsqueeze(self.axis)
        elif reduction == "mean":
            total = self.weights.sum()
            grad = grad / where(total == 0, 1, total)
        return where(self.counted, grad, 0)


def _class_axis(x: Tensor) -> int:
    return min(x.ndim - 1, 1)


def _along_classes(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(vector.shape[0], *[1] * (x.ndim - _class_axis(x) - 1))


def _validate_scores(name: str, x: Tensor, weight: Tensor | None, reduction: str) -> None:
    require_floating(name, input=x)
    require_choice(name, "reduction", reduction, REDUCTIONS)
    if not x.ndim or not x.shape[_class_axis(x)]:
        raise ShapeError(
            f"{name}: expected an input of shape [classes] or [batch, classes, ...], but got "
            f"{list(x.shape)}."
        )
    require_shape(name, (x.shape[_class_axis(x)],), weight=weight)


def _validate_indices(name: str, x: Tensor, target: Tensor, ignore_index: int) -> None:
    axis = _class_axis(x)
    expected = (*x.shape[:axis], *x.shape[axis + 1 :])
    if not agree(target.shape, expected):
        raise ShapeError(
            f"{name}: expected a target of shape {list(expected)} for an input of shape "
            f"{list(x.shape)}, but got {list(target.shape)}."
        )
    require_integers(name, "class indices", target)
    index = target.to(dtypes.int64)
    index = where(index == ignore_index, 0, index)
    check_range(x._shape, [index], Sites((axis,), name, wraps=False))


def _shifted(x: Tensor, axis: int) -> Tensor:
    return x - x.detach().amax(axis, keepdim=True)


def _cross_entropy_vjp(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    smoothing: Tensor | None,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    """The loss is `-sum(q * log_softmax(x))`, whose gradient is `softmax(x) * sum(q) - q`.

    A captured step shares the softmax with the forward pass.
    """
    scores = widened(x)
    targets = _Targets(scores, target, weight, ignore_index)
    mass, q = targets.weights, where(targets.chosen, targets.weights, 0)
    if smoothing is not None:
        smoothing = smoothing.to(scores.dtype)
        share = q.new_zeros(()) + smoothing / targets.classes  # on the device of `q`
        even = targets.weigh(share.expand_as(q))
        mass, q = (1 - smoothing) * mass + targets.total(even), (1 - smoothing) * q + even
    powers = _shifted(scores, targets.axis).exp()
    slopes = powers * (mass / targets.total(powers)) - q
    grad = targets.spread(widened(grad), reduction)
    return where(targets.counted, grad * slopes, 0).to(x.dtype)


@composite(_cross_entropy_vjp)
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    smoothing: Tensor | None,
    *,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    _validate_scores("cross_entropy", x, weight, reduction)
    _validate_indices("cross_entropy", x, target, ignore_index)
    scores = widened(x)
    targets = _Targets(scores, target, weight, ignore_index)
    shifted = _shifted(scores, targets.axis)
    normalizer = targets.total(shifted.exp()).log()
    losses = targets.weights * (normalizer - targets.pick(shifted))
    if smoothing is not None:
        smoothing = smoothing.to(scores.dtype)
        even = targets.total(targets.weigh(normalizer - shifted)) / targets.classes
        losses = (1 - smoothing) * losses + smoothing * even
    return targets.reduce(losses, reduction).to(x.dtype)


@composite()
def _soft_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, smoothing: Tensor | None, *, reduction: str
) -> Tensor:
    _validate_scores("cross_entropy", x, weight, reduction)
    require_floating("cross_entropy", **{"target where it has the input's shape": target})
    dtype, axis = promote_types(x.dtype, target.dtype), _class_axis(x)
    q = target.to(dtype.compute)
    if smoothing is not None:
        smoothing = smoothing.to(q.dtype)
        q = (1 - smoothing) * q + smoothing / x.shape[axis]
    if weight is not None:
        q = q * _along_classes(weight.to(q.dtype), x)
    losses = -(q * x.to(q.dtype).log_softmax(axis)).sum(axis)
    return reduced("cross_entropy", losses, reduction).to(dtype)


def _require_constant(name: str, weight: Tensor | None) -> None:
    if weight is None:
        return
    require_tensors(name, weight=weight)
    if weight.requires_grad:
        raise RuntimeError(f"{name} has no gradient for the class weights. Pass weight.detach().")


@function(autocast="widen")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-sum(weight * target * log_softmax(input))` over the classes.

    `input` is (N, C, ...) or (C,). `target` is probabilities of that shape, or class indices of
    that shape without C. For those, "mean" divides by the weight of the samples not ignored.
    """
    require_tensors("cross_entropy", input=input, target=target)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: expected {label_smoothing=} to be between 0 and 1.")
    operands = input, target, weight, operand(label_smoothing) if label_smoothing else None
    reduction = reduction_from(size_average, reduce, reduction)
    if target.ndim != input.ndim or not agree(target._shape, input._shape):
        _require_constant("cross_entropy", weight)
        return _cross_entropy(*operands, ignore_index=ignore_index, reduction=reduction)
    if ignore_index >= 0:
        raise ValueError("cross_entropy: ignore_index needs class indices, not probabilities.")
    return _soft_cross_entropy(*operands, reduction=reduction)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`cross_entropy` of the logits that `linear` gives, with a weight of (C, ..., in).

    `options` tell PyTorch how to divide the work, and have no effect.
    """
    require_tensors("linear_cross_entropy", input=input, linear_weight=linear_weight)
    require_rank("linear_cross_entropy", input, 1, 2)
    require_shape("linear_cross_entropy", linear_weight.shape[:-1], linear_bias=linear_bias)
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = linear(input, linear_weight.flatten(0, -2), bias)
    return cross_entropy(
        logits.unflatten(-1, linear_weight.shape[:-1]),
        target,
        weight,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


@composite()
def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, *, ignore_index: int, reduction: str
) -> Tensor:
    _validate_scores("nll_loss", x, weight, reduction)
    _validate_indices("nll_loss", x, target, ignore_index)
    targets = _Targets(widened(x), target, weight, ignore_index)
    return targets.reduce(-targets.weights * targets.pick(widened(x)), reduction).to(x.dtype)


@function(autocast="widen")
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`-weight[target] * input[target]`, with shapes and "mean" as for `cross_entropy`."""
    require_tensors("nll_loss", input=input, target=target)
    _require_constant("nll_loss", weight)
    reduction = reduction_from(size_average, reduce, reduction)
    return _nll_loss(input, target, weight, ignore_index=ignore_index, reduction=reduction)
