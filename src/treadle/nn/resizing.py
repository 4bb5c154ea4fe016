"""Layers that change the size of images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from treadle.core.tensor import Tensor
from treadle.nn import functional as F
from treadle.nn.module import Module


class Upsample(Module):
    """Resamples the spatial dimensions of (N, C, ...), as `functional.interpolate` does."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size = size
        self.scale_factor = scale_factor
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(input, self.size, self.scale_factor, *options)

    def extra_repr(self) -> str:
        return self._settings("scale_factor" if self.size is None else "size", "mode")


class PixelShuffle(Module):
    """Turns channels into resolution: (..., C r^2, H, W) to (..., C, H r, W r)."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_shuffle(input, self.upscale_factor)

    def extra_repr(self) -> str:
        return self._settings("upscale_factor")


class _Pad(Module):
    """Pads the last dimensions as `functional.pad` does. One number serves for all sides."""

    _mode: ClassVar[str]
    _dimensions: ClassVar[int]

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        sides = 2 * self._dimensions
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * sides
        if len(self.padding) != sides:
            name = type(self).__name__
            raise ValueError(f"{name}: expected one amount or {sides}, but got {padding}.")

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode)

    def extra_repr(self) -> str:
        return str(self.padding)


class ReflectionPad1d(_Pad):
    """Pads the last dimension with a mirror image."""

    _mode, _dimensions = "reflect", 1


class ReflectionPad2d(_Pad):
    """Pads the last two dimensions with a mirror image."""

    _mode, _dimensions = "reflect", 2


class ReplicationPad1d(_Pad):
    """Pads the last dimension with copies of the edge."""

    _mode, _dimensions = "replicate", 1


class ReplicationPad2d(_Pad):
    """Pads the last two dimensions with copies of the edge."""

    _mode, _dimensions = "replicate", 2


class ZeroPad1d(_Pad):
    """Pads the last dimension with zeros."""

    _mode, _dimensions = "constant", 1


class ZeroPad2d(_Pad):
    """Pads the last two dimensions with zeros."""

    _mode, _dimensions = "constant", 2
