"""Norms as layers. Weights start at one and biases at zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType, float64, int64
from treadle.ir.types import Shape, ShapeError
from treadle.nn import functional as F
from treadle.nn import init
from treadle.nn.functional.common import require_rank
from treadle.nn.module import Module
from treadle.nn.parameter import Parameter, empty_parameter, settled
from treadle.ops.creation import empty


class _Norm(Module):
    weight: Parameter | None
    bias: Parameter | None

    def _add_affine(self, shape: Shape, device: Any, dtype: DType | None, **wanted: bool) -> None:
        for name, want in wanted.items():
            parameter = empty_parameter(*shape, device=device, dtype=dtype) if want else None
            self.register_parameter(name, parameter)

    def reset_parameters(self) -> None:
        """Set the weight to one and the bias to zero."""
        for name, value in ("weight", 1), ("bias", 0):
            if (parameter := self._parameters.get(name)) is not None:
                init.constant_(parameter, value)


def _as_shape(shape: int | Sequence[int]) -> Shape:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


class LayerNorm(_Norm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimensions."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = _as_shape(normalized_shape)
        self.eps = eps
        self.elementwise_affine = affine = elementwise_affine
        self._add_affine(self.normalized_shape, device, dtype, weight=affine, bias=affine and bias)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {self._settings('eps', 'elementwise_affine')}"


class RMSNorm(_Norm):
    """`x / sqrt(mean(x^2) + eps) * weight` over the last dimensions."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = _as_shape(normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self._add_affine(self.normalized_shape, device, dtype, weight=elementwise_affine)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {self._settings('eps', 'elementwise_affine')}"


class GroupNorm(_Norm):
    """Standardizes each group of channels of each sample of (N, C, ...)."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ShapeError(
                f"GroupNorm: {num_channels} channels do not split into {num_groups} groups."
            )
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = affine
        self._add_affine((num_channels,), device, dtype, weight=affine, bias=affine and bias)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {self._settings('eps', 'affine')}"


class _RunningNorm(_Norm):
    """A norm of channels that can keep running statistics, for use in `eval()` mode."""

    #: The numbers of dimensions that an input may have.
    _ranks: ClassVar[tuple[int, ...]]
    # Many published weights are older than this counter.
    _optional_state = ("num_batches_tracked",)

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        self._add_affine((num_features,), device, dtype, weight=affine, bias=affine and bias)
        buffers = {
            "running_mean": empty(num_features, device=device, dtype=dtype),
            "running_var": empty(num_features, device=device, dtype=dtype),
            "num_batches_tracked": empty((), device=device, dtype=int64),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, settled(buffer) if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Set the running mean and the count to zero, and the running variance to one."""
        for name, value in ("running_mean", 0), ("running_var", 1), ("num_batches_tracked", 0):
            if (buffer := self._buffers[name]) is not None:
                init.constant_(buffer, value)

    def reset_parameters(self) -> None:
        """Reset the weight, the bias and the running statistics."""
        super().reset_parameters()
        self.reset_running_stats()

    def extra_repr(self) -> str:
        settings = self._settings("eps", "momentum", "affine", "track_running_stats")
        return f"{self.num_features}, {settings}"


class _BatchNorm(_RunningNorm):
    """With `momentum=None` the running statistics are the plain mean of all batches so far."""

    def forward(self, input: Tensor) -> Tensor:
        require_rank(type(self).__name__, input, *self._ranks)
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if self.training and not self.track_running_stats:
            mean = variance = None
        measure = self.training or mean is None
        counting = self.training and mean is not None
        momentum: float | Tensor = self.momentum or 0.0
        if counting and count is not None and self.momentum is None:
            momentum = 1 / (count + 1).to(float64)
        out = F.batch_norm(
            input, mean, variance, self.weight, self.bias, measure, momentum, self.eps
        )
        if counting and count is not None:
            count.add_(1)
        return out


class BatchNorm1d(_BatchNorm):
    """Standardizes each channel of (N, C) or (N, C, L) across the batch."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Standardizes each channel of (N, C, H, W) across the batch."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Standardizes each channel of (N, C, D, H, W) across the batch."""

    _ranks = (5,)


class _InstanceNorm(_RunningNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: Tensor) -> Tensor:
        require_rank(type(self).__name__, input, *self._ranks)
        single = input.ndim == self._ranks[0]
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        measure = self.training or not self.track_running_stats
        batch = input[None] if single else input
        out = F.instance_norm(batch, *vectors, measure, self.momentum or 0.0, self.eps)
        return out[0] if single else out


class InstanceNorm1d(_InstanceNorm):
    """Standardizes each channel of each sample of (N, C, L) or (C, L)."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Standardizes each channel of each sample of (N, C, H, W) or (C, H, W)."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Standardizes each channel of each sample of (N, C, D, H, W) or (C, D, H, W)."""

    _ranks = (4, 5)


class LocalResponseNorm(Module):
    """`x / (k + alpha * mean(x^2)) ** beta`, with the mean over `size` neighbouring channels."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size = size
        self.alpha = alpha
        self.beta = beta
        self.k = k

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)

    def extra_repr(self) -> str:
        return self._settings("size", "alpha", "beta", "k")
