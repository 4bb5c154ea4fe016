"""Layers that change the size of images."""

from __future__ import annotations

from collections.abc import Sequence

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
