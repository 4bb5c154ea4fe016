"""Bring activations to a standard size. Statistics are taken in float32 at least."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from treadle.core.composite import composite
from treadle.core.fused import Fused
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.lengths import larger
from treadle.ir.op import FIXED, LEADING, Joint, Needs
from treadle.ir.primitives.reductions import reduce_sum, sum_to
from treadle.ir.types import Shape, ShapeError, TensorType, broadcast_shapes
from treadle.nn.functional.common import operand, require_floating, require_shape, require_tensors
from treadle.nn.functional.resizing import pad
from treadle.ops.arguments import as_ints
from treadle.ops.creation import zeros_like
from treadle.ops.declaration import function
from treadle.ops.limits import finfo
from treadle.ops.promotion import promote_types, widened


class _Plan(NamedTuple):
    """All that tells one norm from another."""

    #: The axes that statistics are taken over.
    axes: Shape
    #: The shape, of the same rank, that weight and bias are seen as.
    affine: Shape
    eps: float
    #: How many neighbouring channels share their statistics.
    group: int = 1
    #: How many values each statistic covers. As a parameter it has none, and so fits any length.
    size: int = 0

    def of(self, x: Tensor) -> _Plan:
        return self._replace(size=math.prod([x._shape[axis] for axis in self.axes]) * self.group)

    def mean(self, x: Tensor) -> Tensor:
        total = _sum(x, self.axes)
        if self.group > 1:
            # Each channel gets a copy, since a loop over the few of one group fills no vector.
            groups = total.reshape(x.shape[0], x.shape[1] // self.group, self.group)
            total = _sum(groups, [2]).expand(groups.shape).reshape(total.shape)
        return total / larger(self.size, 1)

    def scale(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else x * weight.to(x.dtype).reshape(self.affine)

    def shift(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return x if bias is None else x + bias.to(x.dtype).reshape(self.affine)


def _sum(x: Tensor, axes: Iterable[int]) -> Tensor:
    axes = tuple(axis for axis in axes if x.shape[axis] != 1)
    return reduce_sum(x, axes=axes) if axes else x


def _standardize_vjp(
    grads: Sequence[Tensor | None],
    x: Tensor,
    weight: Tensor | None,
    estimate: Tensor,
    correction: Tensor,
    variance: Tensor,
    types: Sequence[TensorType],
    needs: Needs,
    plan: _Plan,
) -> list[Tensor | None]:
    """With `u` the standardized input and `h = grad * weight`:

    dx = (h - mean(h) - u * mean(h * u)) / sqrt(variance + eps)
    """
    plan, grad = plan.of(x), widened(zeros_like(x) if grads[0] is None else grads[0])
    inverse = (variance + plan.eps).rsqrt()
    centered = widened(x) - estimate - correction
    unit = centered * inverse
    # Sums along which the weight is constant serve all three gradients.
    shared = [axis for axis in plan.axes if plan.affine[axis] == 1]
    along_unit, along_ones = _sum(grad * unit, shared), _sum(grad, shared)
    slope, level = (plan.mean(plan.scale(total, weight)) for total in (along_unit, along_ones))
    grad_x = (plan.scale(grad, weight) - level - unit * slope) * inverse
    # The statistics get gradients of their own when this rule is differentiated. The estimate
    # counts as a constant, since the correction makes up for any change in it.
    if grads[2] is not None:
        grad_x = grad_x + plan.mean(grads[2])
    if grads[3] is not None:
        grad_x = grad_x + 2 * plan.mean(grads[3]) * centered
    found = grad_x, sum_to(along_unit, plan.affine), sum_to(along_ones, plan.affine)
    return [
        grad.reshape(like.shape).to(like.dtype) if need else None
        for grad, like, need in zip(found, types, needs, strict=True)
    ]


def _standardize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, plan: _Plan
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The corrected two-pass algorithm. The mean is `estimate + correction`.

    The two stay apart, since the rounding of a large mean can exceed the spread around it.
    """
    plan, wide = plan.of(x), widened(x)
    estimate = plan.mean(wide)
    deviations = wide - estimate
    correction = plan.mean(deviations)
    excess = (correction * correction).clamp(max=finfo(wide.dtype).max)  # no `inf - inf`
    variance = (plan.mean(deviations * deviations) - excess).clamp(min=0)
    unit = (deviations - correction) * (variance + plan.eps).rsqrt()
    return plan.shift(plan.scale(unit, weight), bias).to(x.dtype), estimate, correction, variance


_STATISTICS = ("out", "estimate", "correction", "variance")
_standardize_channels = composite(Joint(_standardize_vjp), _STATISTICS)(_standardize)
_standardize_rows = composite(Joint(_standardize_vjp), _STATISTICS, (LEADING,))(_standardize)


def _row_norm(
    name: str,
    norm: Callable[..., Tensor],
    x: Tensor,
    shape: Sequence[int],
    eps: float | None,
    **affine: Tensor | None,
) -> Tensor:
    """`norm` over the last dimensions of `x`, seen as one. Its plan holds none of the others."""
    require_floating(name, input=x)
    shape = as_ints(name, (shape,))
    if not shape or x._shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{name}: expected an input whose shape ends in {list(shape)}, but got {list(x.shape)}."
        )
    require_shape(name, shape, **affine)
    leading = x.ndim - len(shape)
    eps = finfo(x.dtype.compute).eps if eps is None else eps
    plan = _Plan((leading,), (1,) * leading + (math.prod(shape),), eps)
    if len(shape) == 1:
        return norm(x, *affine.values(), plan=plan)
    vectors = [None if y is None else y.flatten() for y in affine.values()]
    return norm(x.flatten(leading), *vectors, plan=plan).reshape(x.shape)


def _layer_norm(*operands: Tensor | None, plan: _Plan) -> Tensor:
    return _standardize_rows(*operands, plan=plan)[0]


@function(autocast="widen on cuda")
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimensions."""
    affine = {"weight": weight, "bias": bias}
    return _row_norm("layer_norm", _layer_norm, input, normalized_shape, eps, **affine)


def _rms_norm_vjp(
    grad: Tensor, x: Tensor, weight: Tensor | None, plan: _Plan
) -> tuple[Tensor, Tensor | None]:
    plan, grad, y = plan.of(x), widened(grad), widened(x)
    inverse = (plan.mean(y * y) + plan.eps).rsqrt()
    unit, scaled = y * inverse, plan.scale(grad, weight)
    grad_x = ((scaled - unit * plan.mean(scaled * unit)) * inverse).to(x.dtype)
    return grad_x, None if weight is None else sum_to(grad * unit, weight._shape).to(weight.dtype)


@composite(Joint(_rms_norm_vjp), lengths=(LEADING,))
def _rms_norm(x: Tensor, weight: Tensor | None, *, plan: _Plan) -> Tensor:
    plan, y = plan.of(x), widened(x)
    return plan.scale(y * (plan.mean(y * y) + plan.eps).rsqrt(), weight).to(x.dtype)


@function(autocast="widen on cuda")
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight` over the last dimensions."""
    return _row_norm("rms_norm", _rms_norm, input, normalized_shape, eps, weight=weight)


def _channel_plan(name: str, x: Tensor, eps: float, **per_channel: Tensor | None) -> _Plan:
    """The plan for statistics of each channel of each sample."""
    require_floating(name, input=x)
    if x.ndim < 2:
        raise ShapeError(
            f"{name}: expected an input of shape [batch, channels, ...], but got {list(x.shape)}."
        )
    channels = x._shape[1]
    for label, vector in per_channel.items():
        if vector is not None and vector._shape != (channels,):
            raise ShapeError(
                f"{name}: an input of shape {list(x.shape)} has {channels} channels, but the "
                f"{label} has shape {list(vector.shape)}."
            )
    affine = (1, channels) + (1,) * (x.ndim - 2)
    return _Plan(tuple(range(2, x.ndim)), affine, eps)


@function(autocast="widen on cuda")
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each group of channels of each sample of (N, C, ...)."""
    plan = _channel_plan("group_norm", input, eps, weight=weight, bias=bias)
    channels = input._shape[1]
    if num_groups < 1 or channels % num_groups:
        raise ShapeError(f"group_norm: {channels} channels do not split into {num_groups} groups.")
    plan = plan._replace(group=channels // num_groups)
    return _standardize_channels(input, weight, bias, plan=plan)[0]


@composite()
def _standardize_by(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    plan: _Plan,
) -> Tensor:
    mean, variance = (given.to(x.dtype.compute).reshape(plan.affine) for given in (mean, variance))
    factor = plan.scale((variance + plan.eps).rsqrt(), weight)
    return plan.shift((widened(x) - mean) * factor, bias).to(x.dtype)


@functools.partial(Fused, lengths=(FIXED, FIXED, slice(1)))
def _track(
    running_mean: Tensor,
    running_var: Tensor,
    estimate: Tensor,
    correction: Tensor,
    variance: Tensor,
    momentum: Tensor,
    size: Tensor,
) -> None:
    mean = estimate + correction
    momentum = momentum.to(mean.dtype)
    unbiased = variance * (size.double() / (size - 1).double()).to(mean.dtype)
    for running, seen in (running_mean, mean), (running_var, unbiased):
        running.copy_((1 - momentum) * running + momentum * seen.mean(0).flatten())


def _channel_norm(
    name: str,
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    measure: bool,
    momentum: float | Tensor,
    eps: float,
    across_batch: bool,
) -> Tensor:
    """Standardize by measured statistics and move the running ones, or by the running ones."""
    vectors = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
    plan = _channel_plan(name, x, eps, **vectors)
    if across_batch:
        plan = plan._replace(axes=(0, *plan.axes))
    if (mean is None) != (variance is None) or (mean is None and not measure):
        raise ValueError(f"{name}: expected both running_mean and running_var.")
    if not measure:
        assert mean is not None and variance is not None
        if mode.grad:  # a training call may move them before the backward pass
            mean, variance = mean.clone(), variance.clone()
        return _standardize_by(x, mean, variance, weight, bias, plan=plan)
    if (size := plan.of(x).size) == 1:
        raise ValueError(
            f"{name}: expected more than 1 value per channel when training, but got an input of "
            f"shape {list(x.shape)}."
        )
    out, *measured = _standardize_channels(x, weight, bias, plan=plan)
    if mean is not None and x.numel():
        _track(mean, variance, *measured, operand(momentum), size)
    return out


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each channel of (N, C, ...) across the batch.

    `training` uses the batch's statistics, and moves the running ones a share `momentum` of the way
    to its mean and unbiased variance.
    """
    vectors = running_mean, running_var, weight, bias
    return _channel_norm("batch_norm", input, *vectors, training, momentum, eps, across_batch=True)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `batch_norm`, but with statistics for each sample."""
    vectors = running_mean, running_var, weight, bias
    return _channel_norm(
        "instance_norm", input, *vectors, use_input_stats, momentum, eps, across_batch=False
    )


@composite()
def _normalize(x: Tensor, *, p: float, dim: int | Shape, eps: float) -> Tensor:
    y = widened(x)
    return (y / y.norm(p, dim, keepdim=True).clamp(min=eps)).to(x.dtype)


@function
def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12
) -> Tensor:
    """`x / max(norm(x), eps)`, with the `p`-norm along `dim`."""
    require_floating("normalize", input=input)
    return _normalize(input, p=p, dim=tuple(dim) if isinstance(dim, Sequence) else dim, eps=eps)


@composite()
def _cosine_similarity(x: Tensor, y: Tensor, *, dim: int, eps: float) -> Tensor:
    shape = broadcast_shapes("cosine_similarity", x.shape, y.shape)
    dtype = promote_types(x.dtype, y.dtype)
    x, y = (normalize(z.to(dtype.compute).expand(shape), 2.0, dim, eps) for z in (x, y))
    return (x * y).sum(dim).to(dtype)


@function(autocast="widen on cuda")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """`sum(normalize(x1) * normalize(x2))` along `dim`."""
    require_tensors("cosine_similarity", x1=x1, x2=x2)
    return _cosine_similarity(x1, x2, dim=dim, eps=eps)


@composite()
def _local_response_norm(x: Tensor, alpha: Tensor, beta: Tensor, k: Tensor, *, size: int) -> Tensor:
    y = widened(x)
    squares = pad(y * y, (0, 0) * (y.ndim - 2) + (size // 2, (size - 1) // 2))
    first, *others = (squares.narrow(1, start, y.shape[1]) for start in range(size))
    level = k.to(y.dtype) + (alpha / size).to(y.dtype) * sum(others, first)
    return (y * (-beta.to(y.dtype) * level.log()).exp()).to(x.dtype)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`x / (k + alpha * mean(x^2)) ** beta`, with the mean over `size` neighbouring channels."""
    require_floating("local_response_norm", input=input)
    if input.ndim < 3 or size < 1:
        raise ShapeError(
            "local_response_norm: expected an input of shape [N, C, ...] and a positive size, but "
            f"got {list(input.shape)} and {size}."
        )
    return _local_response_norm(input, operand(alpha), operand(beta), operand(k), size=size)
