"""Moving pixels into channels and back."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.primitives.convolution import Windows
from treadle.ir.primitives.pooling import are_tiles, padded, part, tiles
from treadle.ir.types import Shape, ShapeError, TensorType
from treadle.nn.functional.common import require_tensors
from treadle.nn.functional.windows import Sizes, Sliding, batched, per_axis
from treadle.ops.joining import stack
from treadle.ops.promotion import widened


def _windows(
    name: str, size: Shape, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Windows:
    windows = Windows(
        size,
        per_axis(name, "kernel_size", kernel, 2),
        per_axis(name, "stride", stride, 2),
        tuple((p, p) for p in per_axis(name, "padding", padding, 2, 0)),
        per_axis(name, "dilation", dilation, 2),
    )
    windows.require_fit(name)
    return windows


def _keys(windows: Windows, axis: int) -> Iterator[tuple[Any, ...]]:
    """For each tap along the rows (0) or the columns (1), the key of the elements that it meets."""
    step = windows.stride[axis]
    reach = (windows.positions[axis] - 1) * step + 1
    for start in range(0, windows.spans[axis], windows.dilation[axis]):
        yield ..., slice(start, start + reach, step), *[slice(None)] * (1 - axis)


# Each of the two is the gradient of the other. Both go one axis after the other, which takes `2k`
# copies in place of `k * k`.


def _unfold_vjp(grad: Tensor, types: tuple[TensorType], sliding: Sliding) -> Tensor:
    return _fold(grad, size=types[0].shape[2:], sliding=sliding)


@composite(_unfold_vjp)
def _unfold(x: Tensor, *, sliding: Sliding) -> Tensor:
    windows = Windows(x._shape[2:], *sliding)
    x = padded(x, windows, 0)
    if are_tiles(windows):
        x = tiles(x, windows)[0].permute(0, 1, 3, 5, 2, 4)
    else:
        for axis in (1, 0):
            x = stack([x[key] for key in _keys(windows, axis)], 2)
    return x.flatten(4).flatten(1, 3)


@composite(lambda grad, sliding: _unfold(grad, sliding=sliding))
def _fold(columns: Tensor, *, size: Shape, sliding: Sliding) -> Tensor:
    windows = Windows(size, *sliding)
    channels = columns.shape[1] // math.prod(windows.kernel)
    x = widened(columns).unflatten(2, windows.positions).unflatten(1, (channels, *windows.kernel))
    for axis in (0, 1):
        shape = [*x.shape[:2], *x.shape[3:]]
        shape[axis - 2] = windows.padded[axis]
        total = x.new_zeros(shape)
        for key, tap in zip(_keys(windows, axis), x.unbind(2), strict=True):
            total[key] = total[key] + tap
        x = total
    return part(x, windows.interior).to(columns.dtype)


def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Each window of (N, C, H, W) as a column of (N, C * kernel area, number of windows)."""
    x = batched("unfold", input, 2)
    windows = _windows("unfold", x._shape[2:], kernel_size, dilation, padding, stride)
    out = _unfold(x, sliding=windows[1:])
    return out if x is input else out.squeeze(0)


def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """Put the columns of `unfold` back into an image of `output_size`, and add where they meet."""
    x = batched("fold", input, 1)
    size = per_axis("fold", "output_size", output_size, 2)
    windows = _windows("fold", size, kernel_size, dilation, padding, stride)
    area, count = math.prod(windows.kernel), math.prod(windows.positions)
    if x._shape[1] % area or x._shape[2] != count:
        raise ShapeError(
            f"fold: expected {count} columns whose length is a multiple of {area}, but got shape "
            f"{list(input.shape)}."
        )
    out = _fold(x, size=size, sliding=windows[1:])
    return out if x is input else out.squeeze(0)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(..., C r^2, H, W) to (..., C, H r, W r): each r^2 channels become a square of pixels."""
    require_tensors("pixel_shuffle", input=input)
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % r**2:
        raise ShapeError(
            f"pixel_shuffle: expected a shape (..., C r^2, H, W) and r > 0, but got "
            f"{list(input.shape)} and r = {r}."
        )
    *batch, channels, height, width = input.shape
    squares = input.unflatten(-3, (channels // r**2, r, r)).movedim((-4, -3), (-3, -1))
    return squares.reshape(*batch, channels // r**2, height * r, width * r)


@composite()
def _pixel_unshuffle(x: Tensor, *, r: int) -> Tensor:
    if x.ndim < 3 or r < 1 or x.shape[-2] % r or x.shape[-1] % r:
        raise ShapeError(
            f"pixel_unshuffle: expected a shape (..., C, H r, W r) and r > 0, but got "
            f"{list(x.shape)} and r = {r}."
        )
    *batch, height, width = x.shape
    squares = x.reshape(*batch, height // r, r, width // r, r).movedim((-3, -1), (-4, -3))
    return squares.flatten(-5, -3)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """(..., C, H r, W r) to (..., C r^2, H, W), which undoes `pixel_shuffle`."""
    require_tensors("pixel_unshuffle", input=input)
    return _pixel_unshuffle(input, r=downscale_factor)


@composite()
def _channel_shuffle(x: Tensor, *, groups: int) -> Tensor:
    if x.ndim < 3 or groups < 1 or x.shape[1] % groups:
        raise ShapeError(
            f"channel_shuffle: expected a shape (N, C, ...) whose channels split into {groups} "
            f"groups, but got {list(x.shape)}."
        )
    return x.unflatten(1, (groups, x.shape[1] // groups)).transpose(1, 2).flatten(1, 2)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave the `groups` runs of channels of (N, C, ...)."""
    require_tensors("channel_shuffle", input=input)
    return _channel_shuffle(input, groups=groups)
