"""Convolution layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType
from treadle.ir.types import Shape, ShapeError
from treadle.nn import functional as F
from treadle.nn.functional.common import require_choice
from treadle.nn.functional.convolutions import as_pad, padding_pairs, transposed_size
from treadle.nn.functional.windows import Sizes, batched, per_axis
from treadle.nn.linear import draw_affine
from treadle.nn.module import Module
from treadle.nn.parameter import Parameter, empty_parameter


class _ConvNd(Module):
    """Weight and bias start uniform within `1 / sqrt(weight[0].numel())` of zero."""

    _spatial: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]
    transposed: ClassVar[bool] = False

    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        name, spatial = type(self).__name__, self._spatial
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: expected a number of groups that divides both {in_channels} and "
                f"{out_channels} channels, but got {groups}."
            )
        modes = ["zeros"] if self.transposed else ["zeros", "reflect", "replicate", "circular"]
        require_choice(name, "padding_mode", padding_mode, modes)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, spatial)
        self.stride = per_axis(name, "stride", stride, spatial)
        self.dilation = per_axis(name, "dilation", dilation, spatial)
        self.padding: Any = (
            padding if isinstance(padding, str) else per_axis(name, "padding", padding, spatial, 0)
        )
        self.output_padding: Shape = (0,) * spatial
        self.groups = groups
        self.padding_mode = padding_mode
        self._sides()  # refuses a padding that is spelled wrong or does not go with the stride

        first, second = in_channels, out_channels
        if not self.transposed:
            first, second = second, first
        shape = (first, second // groups, *self.kernel_size)
        self.weight = empty_parameter(*shape, device=device, dtype=dtype)
        self.register_parameter("bias", None)
        if bias:
            self.bias = empty_parameter(out_channels, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights anew, as the constructor does."""
        draw_affine(self.weight, self.bias)

    def _sides(self) -> list[int]:
        sliding = self.kernel_size, self.stride, self.dilation
        return as_pad(padding_pairs(type(self).__name__, self.padding, *sliding))

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._spatial, (1,) * self._spatial
        unusual = self._unusual(padding=zeros, dilation=ones, output_padding=zeros, groups=1)
        settings = ", ".join([self._settings("kernel_size", "stride"), *unusual]).replace("'", "")
        text = f"{self.in_channels}, {self.out_channels}, {settings}"
        text += ", bias=False" if self.bias is None else ""
        return text if self.padding_mode == "zeros" else f"{text}, padding_mode={self.padding_mode}"


class _Conv(_ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Subclasses that transform their weight call this, by PyTorch's name for it."""
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._sides(), self.padding_mode), 0
        convolve = type(self)._function
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """`conv1d` with its own weight, from (N, in_channels, L) to (N, out_channels, L')."""

    _spatial, _function = 1, staticmethod(F.conv1d)


class Conv2d(_Conv):
    """`conv2d` with its own weight, from (N, in_channels, H, W) to (N, out_channels, H', W')."""

    _spatial, _function = 2, staticmethod(F.conv2d)


class Conv3d(_Conv):
    """`conv3d` with its own weight, from (N, in_channels, D, H, W) to (N, out_channels, ...)."""

    _spatial, _function = 3, staticmethod(F.conv3d)


class _ConvTranspose(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        sliding = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *sliding, bias, padding_mode, device, dtype)
        name = type(self).__name__
        self.padding = per_axis(name, "padding", padding, self._spatial, 0)  # and not "same"
        self.output_padding = per_axis(name, "output_padding", output_padding, self._spatial, 0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size` chooses among the sizes that a strided convolution maps to the input's."""
        extra = self.output_padding if output_size is None else self._extra(input, output_size)
        sliding = self.stride, self.padding, extra, self.groups, self.dilation
        return type(self)._function(input, self.weight, self.bias, *sliding)

    def _extra(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        name, spatial = type(self).__name__, self._spatial
        size = batched(name, input, spatial)._shape[2:]
        least = transposed_size(size, self.kernel_size, self.stride, self.padding, self.dilation)
        if len(output_size) in (spatial, input.ndim):
            extra = tuple(n - low for n, low in zip(output_size[-spatial:], least, strict=True))
            if all(0 <= e < stride for e, stride in zip(extra, self.stride, strict=True)):
                return extra
        most = [low + stride - 1 for low, stride in zip(least, self.stride, strict=True)]
        raise ShapeError(
            f"{name}: for an input of shape {list(input.shape)}, expected an output_size from "
            f"{list(least)} to {most}, but got {list(output_size)}."
        )


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d` with its own weight, from (N, in_channels, L)."""

    _spatial, _function = 1, staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_ConvTranspose):
    """`conv_transpose2d` with its own weight, from (N, in_channels, H, W)."""

    _spatial, _function = 2, staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_ConvTranspose):
    """`conv_transpose3d` with its own weight, from (N, in_channels, D, H, W)."""

    _spatial, _function = 3, staticmethod(F.conv_transpose3d)
