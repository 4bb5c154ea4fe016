"""Functions of layers that PyTorch has at its top level with other arguments than in `functional`.

`treadle.<name>` loads them on first use.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.core.tensor import Tensor
from treadle.nn import functional as F
from treadle.nn.functional.sampling import MODES, PADDINGS
from treadle.ops.promotion import widened

type _WithStatistics = tuple[Tensor, Tensor, Tensor]


def constant_pad_nd(input: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    """`functional.pad` with a constant."""
    return F.pad(input, pad, value=value)


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """`functional.dropout`"""
    return F.dropout(input, p, train)


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`functional.grid_sample`, with the modes by their numbers."""
    mode, padding = MODES[interpolation_mode], PADDINGS[padding_mode]
    return F.grid_sample(input, grid, mode, padding, align_corners)


grid_sampler_2d = grid_sampler_3d = grid_sampler


def _statistics(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    """The mean, and the reciprocal of the standard deviation."""
    y = widened(x)
    return y.mean(dims).to(x.dtype), (y.var(dims, correction=0) + eps).rsqrt().to(x.dtype)


def native_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> _WithStatistics:
    """`functional.layer_norm`, with the means and the reciprocal deviations that it used."""
    out, count = F.layer_norm(input, normalized_shape, weight, bias, eps), len(normalized_shape)
    mean, scale = _statistics(input.detach(), list(range(-count, 0)), eps)
    shape = (*mean.shape, *[1] * count)
    return out, mean.view(shape), scale.view(shape)


def native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> _WithStatistics:
    """`functional.group_norm`, with the means and the reciprocal deviations that it used."""
    out = F.group_norm(input, group, weight, bias, eps)
    return out, *_statistics(input.reshape(N, group, C // group * HxW), [2], eps)


def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> _WithStatistics:
    """`functional.batch_norm`, with the batch's means and reciprocal deviations in training."""
    out = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if not training:
        return out, input.new_empty(0), input.new_empty(0)
    return out, *_statistics(input.detach(), [0, *range(2, input.ndim)], eps)
