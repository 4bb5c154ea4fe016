"""The maximum or the mean of each window of each channel, over (N, C, ...) or (C, ...)."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.core.composite import composite
from treadle.core.fused import Fused
from treadle.core.tensor import Tensor
from treadle.ir.primitives.convolution import Windows
from treadle.ir.primitives.creation import constant
from treadle.ir.primitives.pointwise import add, floor_divide, remainder
from treadle.ir.primitives.pooling import are_tiles, max_pool, padded, part, tiles
from treadle.ir.primitives.reductions import positions
from treadle.ir.types import Array, DTypeError, Shape, ShapeError
from treadle.nn.functional.common import require_floating
from treadle.nn.functional.resizing import interpolate
from treadle.nn.functional.windows import Sizes, batched, batched_like, per_axis
from treadle.ops.arguments import as_int
from treadle.ops.creation import arange
from treadle.ops.promotion import widened


def _windows(
    name: str,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Windows:
    size = x._shape[2:]
    kernel = per_axis(name, "kernel_size", kernel, len(size))
    if stride is None or (isinstance(stride, Sequence) and not stride):
        stride = kernel
    stride = per_axis(name, "stride", stride, len(size))
    padding = per_axis(name, "padding", padding, len(size), 0)
    dilation = per_axis(name, "dilation", dilation, len(size))
    return _fitted(name, size, kernel, stride, padding, dilation, bool(ceil_mode))


@functools.lru_cache(256)
def _fitted(
    name: str,
    size: Shape,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    ceil: bool,
) -> Windows:
    """With `ceil`, more padding completes a last window, if that starts before the end."""
    if any(2 * p > k for p, k in zip(padding, kernel, strict=True)):
        raise ShapeError(
            f"{name}: expected a padding of at most half the kernel {kernel}, but got {padding}."
        )
    windows = Windows(size, kernel, stride, tuple((p, p) for p in padding), dilation)
    if ceil:
        pairs = []
        for n, p, span, step in zip(size, padding, windows.spans, stride, strict=True):
            missing = (span - n - 2 * p) % step
            pairs.append((p, p + missing if p + missing < span else p))
        windows = windows._replace(padding=tuple(pairs))
    windows.require_fit(name)
    return windows


@Fused
def _flat_indices(tap: Tensor, *, windows: Windows) -> Tensor:
    """Where the chosen taps lie in the flattened spatial dimensions of the input."""
    rest, parts, scale = tap.long(), [], 1
    axes = list(enumerate(zip(*windows, strict=True), 2))
    for axis, (size, kernel, stride, (before, _), dilation) in reversed(axes):
        start = positions(tap, tap._shape, axis) * stride - before
        parts.append((start + remainder(rest, kernel) * dilation) * scale)
        rest, scale = floor_divide(rest, kernel), scale * size
    return functools.reduce(add, parts)


def _max_pool(spatial: int) -> Callable[..., Any]:
    name = f"max_pool{spatial}d"

    def function(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The maximum of each window. Of equal ones the first gets the gradient, and NaN wins.

        `stride` defaults to `kernel_size`. Indices count through the flattened spatial dimensions.
        """
        x = batched(name, input, spatial)
        if x.dtype.kind == "bool":
            raise DTypeError(f"{name}: expected numbers, but got bool.")
        windows = _windows(name, x, kernel_size, stride, padding, dilation, ceil_mode)
        _, kernel, stride, pairs, dilation = windows
        out, tap = max_pool(x, kernel=kernel, stride=stride, padding=pairs, dilation=dilation)
        if not return_indices:
            return batched_like(input, out)
        return batched_like(input, out), batched_like(input, _flat_indices(tap, windows=windows))

    function.__name__ = function.__qualname__ = name
    return function


def _counts(windows: Windows, with_padding: bool) -> Array:
    """How many elements each window has. What only `ceil_mode` added never counts."""
    counts = np.ones(())
    for n, size, kernel, stride, (before, _), _ in zip(windows.positions, *windows, strict=True):
        starts, margin = np.arange(n) * stride - before, before if with_padding else 0
        along = np.minimum(starts + kernel, size + margin) - np.maximum(starts, -margin)
        counts = counts[..., None] * along
    return counts


@composite()
def _avg_pool(x: Tensor, *, windows: Windows, with_padding: bool, divisor: int | None) -> Tensor:
    wide = padded(widened(x), windows, 0)
    if are_tiles(windows):
        tiled, axes = tiles(wide, windows)
        total = tiled.sum(axes)
    else:
        total = _sliding_sums(wide, windows)
    counts = _counts(windows, with_padding)
    if divisor is not None or counts.min() == counts.max():
        return (total / (divisor or float(counts.min()))).to(x.dtype)
    return (total / constant.beside(x, array=counts.astype(total.dtype.numpy))).to(x.dtype)


def _sliding_sums(x: Tensor, windows: Windows) -> Tensor:
    """One dimension after another, which takes `2k` additions in place of `k * k`."""
    for axis, count in enumerate(windows.positions):
        before, step = tuple(map(range, windows.positions[:axis])), windows.stride[axis]
        taps = (range(k, k + (count - 1) * step + 1, step) for k in range(windows.kernel[axis]))
        x = functools.reduce(add, [part(x, (*before, met)) for met in taps])
    return x


def _average_pool(spatial: int) -> Callable[..., Tensor]:
    name = f"avg_pool{spatial}d"

    def function(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window, padded with zeros. `stride` defaults to `kernel_size`."""
        x = batched(name, input, spatial)
        require_floating(name, input=x)
        divisor = None if divisor_override is None else as_int(name, divisor_override)
        if divisor == 0:
            raise ShapeError(f"{name}: expected a divisor_override that is not zero.")
        windows = _windows(name, x, kernel_size, stride, padding, 1, ceil_mode)
        out = _avg_pool(x, windows=windows, with_padding=bool(count_include_pad), divisor=divisor)
        return batched_like(input, out)

    function.__name__ = function.__qualname__ = name
    return function


def _output_size(name: str, x: Tensor, sizes: Any) -> Shape:
    old = x._shape[2:]
    if isinstance(sizes, Sequence) and len(sizes) == len(old):
        sizes = [n if size is None else size for n, size in zip(old, sizes, strict=True)]
    return per_axis(name, "output_size", sizes, len(old))


def _adaptive_average_pool(average: Callable[..., Tensor], spatial: int) -> Callable[..., Tensor]:
    name = f"adaptive_avg_pool{spatial}d"

    def function(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        """Means over windows from `floor(i * n / size)` to `ceil((i + 1) * n / size)`.

        A size of None keeps that dimension as it is.
        """
        x = batched(name, input, spatial)
        require_floating(name, input=x)
        sizes = _output_size(name, x, output_size)
        kernel, rests = zip(*map(divmod, x._shape[2:], sizes), strict=True)
        out = interpolate(x, sizes, mode="area") if any(rests) else average(x, kernel)
        return batched_like(input, out)

    function.__name__ = function.__qualname__ = name
    return function


def _as_tiles(x: Tensor, sizes: Shape) -> Tensor:
    """The adaptive windows of `x` side by side. A short one repeats its last element."""
    for axis, size in enumerate(sizes, 2):
        if (n := x._shape[axis]) % size:
            cuts = np.arange(size + 1) * n
            starts, ends = cuts[:-1, None] // size, -(-cuts[1:, None] // size)
            taps = np.minimum(starts + np.arange((ends - starts).max()), ends - 1)
            x = x.index_select(axis, constant.beside(x, array=taps.ravel()))
    return x


def _adaptive_max_pool(maximum: Callable[..., Any], spatial: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{spatial}d"
    gapless = {"padding": ((0, 0),) * spatial, "dilation": (1,) * spatial}

    def function(
        input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> Any:
        """Maxima over windows from `floor(i * n / size)` to `ceil((i + 1) * n / size)`.

        A size of None keeps that dimension as it is.
        """
        x = batched(name, input, spatial)
        require_floating(name, input=x)
        sizes = _output_size(name, x, output_size)
        tiled = _as_tiles(x, sizes)
        kernel = tuple(map(operator.floordiv, tiled._shape[2:], sizes))
        if not return_indices:
            out, _ = max_pool(tiled, kernel=kernel, stride=kernel, **gapless)
            return batched_like(input, out)
        out, indices = maximum(tiled, kernel, return_indices=True)
        places = arange(math.prod(x._shape[2:]), device=x.device).view(1, 1, *x._shape[2:])
        indices = _as_tiles(places, sizes).flatten()[indices]
        return batched_like(input, out), batched_like(input, indices)

    function.__name__ = function.__qualname__ = name
    return function


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_average_pool, (1, 2, 3))
adaptive_avg_pool1d = _adaptive_average_pool(avg_pool1d, 1)
adaptive_avg_pool2d = _adaptive_average_pool(avg_pool2d, 2)
adaptive_avg_pool3d = _adaptive_average_pool(avg_pool3d, 3)
adaptive_max_pool1d = _adaptive_max_pool(max_pool1d, 1)
adaptive_max_pool2d = _adaptive_max_pool(max_pool2d, 2)
adaptive_max_pool3d = _adaptive_max_pool(max_pool3d, 3)
