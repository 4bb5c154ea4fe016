"""The maximum or the mean of each window of each channel, over (N, C, ...) or (C, ...)."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.core.composite import composite
from treadle.core.fused import Fused
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import int64
from treadle.ir.lengths import settled
from treadle.ir.primitives.convolution import Windows
from treadle.ir.primitives.creation import tabulated
from treadle.ir.primitives.pointwise import add, floor_divide, remainder
from treadle.ir.primitives.pooling import are_tiles, max_pool, padded, part, tiles
from treadle.ir.primitives.reductions import positions
from treadle.ir.spans import span, whole
from treadle.ir.types import Array, DTypeError, Shape, ShapeError, TensorType
from treadle.nn.functional.common import require_floating
from treadle.nn.functional.resizing import adaptive_windows, interpolate, widest_window
from treadle.nn.functional.windows import Sizes, Sliding, batched, batched_like, per_axis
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
        for n, p, reach, step in zip(size, padding, windows.spans, stride, strict=True):
            missing = settled((reach - n - 2 * p) % step)
            pairs.append((p, p + missing if p + missing < reach else p))
        windows = windows._replace(padding=tuple(pairs))
    windows.require_fit(name)
    return windows


@Fused.with_lengths
def _flat_indices(tap: Tensor, *, size: Shape, sliding: Sliding) -> Tensor:
    """Where the chosen taps lie in the flattened spatial dimensions of the input."""
    rest, parts, scale = tap.long(), [], 1
    axes = list(enumerate(zip(size, *sliding, strict=True), 2))
    for axis, (n, kernel, stride, (before, _), dilation) in reversed(axes):
        start = positions(tap, tap._shape, axis) * stride - before
        parts.append((start + remainder(rest, kernel) * dilation) * scale)
        rest, scale = floor_divide(rest, kernel), scale * n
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
        indices = _flat_indices(tap, size=windows.size, sliding=windows[1:])
        return batched_like(input, out), batched_like(input, indices)

    function.__name__ = function.__qualname__ = name
    return function


def _counts(x: Tensor, windows: Windows, with_padding: bool) -> Tensor | int:
    """How many elements each window has. What only `ceil_mode` added never counts."""
    counts: Any = 1
    axes = enumerate(zip(windows.positions, *windows, strict=True))
    for axis, (n, size, kernel, stride, (before, after), _) in axes:
        margin = before if with_padding else 0
        if before <= margin >= after:
            counts = counts * kernel
        else:
            like = TensorType((n, *[1] * (len(windows.size) - 1 - axis)), x.dtype)
            counts = counts * tabulated(x, like, _covered, n, size, kernel, stride, before, margin)
    return counts


def _covered(count: int, size: int, kernel: int, stride: int, before: int, margin: int) -> Array:
    starts = np.arange(count) * stride - before
    return np.minimum(starts + kernel, size + margin) - np.maximum(starts, -margin)


@composite()
def _avg_pool(x: Tensor, *, sliding: Sliding, with_padding: bool, divisor: int | None) -> Tensor:
    windows = Windows(x._shape[2:], *sliding)
    wide = padded(widened(x), windows, 0)
    if are_tiles(windows):
        tiled, axes = tiles(wide, windows)
        total = tiled.sum(axes)
    else:
        total = _sliding_sums(wide, windows)
    return (total / (divisor or _counts(total, windows, with_padding))).to(x.dtype)


def _sliding_sums(x: Tensor, windows: Windows) -> Tensor:
    """One dimension after another, which takes `2k` additions in place of `k * k`."""
    for axis, count in enumerate(windows.positions):
        before, step = tuple(map(whole, windows.positions[:axis])), windows.stride[axis]
        taps = (span(k, count, step) for k in range(windows.kernel[axis]))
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
        with_padding = bool(count_include_pad)
        out = _avg_pool(x, sliding=windows[1:], with_padding=with_padding, divisor=divisor)
        return batched_like(input, out)

    function.__name__ = function.__qualname__ = name
    return function


def _output_size(name: str, x: Tensor, sizes: Any) -> Shape:
    old = x._shape[2:]
    if isinstance(sizes, Sequence) and len(sizes) == len(old):
        sizes = [n if size is None else size for n, size in zip(old, sizes, strict=True)]
    return per_axis(name, "output_size", sizes, len(old))


def _tiling(x: Tensor, sizes: Shape) -> Windows:
    """The windows that cut `x` evenly into `sizes`."""
    kernel = tuple(map(operator.floordiv, x._shape[2:], sizes))
    return Windows(x._shape[2:], kernel, kernel, ((0, 0),) * len(sizes), (1,) * len(sizes))


@composite()
def _tile_means(x: Tensor, *, counts: Shape) -> Tensor:
    kernel = _tiling(x, counts).kernel
    tiled = widened(x).reshape(*x._shape[:2], *itertools.chain(*zip(counts, kernel, strict=True)))
    return (tiled.sum(tuple(range(3, tiled.ndim, 2))) / math.prod(kernel)).to(x.dtype)


def _adaptive_average_pool(spatial: int) -> Callable[..., Tensor]:
    name = f"adaptive_avg_pool{spatial}d"

    def function(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        """Means over windows from `floor(i * n / size)` to `ceil((i + 1) * n / size)`.

        A size of None keeps that dimension as it is.
        """
        x = batched(name, input, spatial)
        require_floating(name, input=x)
        sizes = _output_size(name, x, output_size)
        is_uneven = any(map(operator.mod, x._shape[2:], sizes))
        out = interpolate(x, sizes, mode="area") if is_uneven else _tile_means(x, counts=sizes)
        return batched_like(input, out)

    function.__name__ = function.__qualname__ = name
    return function


def _as_tiles(x: Tensor, sizes: Shape) -> Tensor:
    """The adaptive windows of `x` side by side. A short one repeats its last element."""
    for axis, size in enumerate(sizes, 2):
        if (n := x._shape[axis]) % size:
            like = TensorType((size * widest_window(n, size),), int64)
            x = x.index_select(axis, tabulated(x, like, _adaptive_taps, n, size))
    return x


def _adaptive_taps(old: int, new: int) -> Array:
    positions, stops = adaptive_windows(old, new)
    return np.minimum(positions, stops - 1)


@composite(results=("out", "indices"))
def _tile_maxima(x: Tensor, *, counts: Shape, with_indices: bool) -> tuple[Tensor, Tensor]:
    tiled = _as_tiles(x, counts)
    size, kernel, *_, padding, dilation = windows = _tiling(tiled, counts)
    out, tap = max_pool(tiled, kernel=kernel, stride=kernel, padding=padding, dilation=dilation)
    if not with_indices:
        return out, tap
    places = arange(math.prod(x._shape[2:]), device=x.device).view(1, 1, *x._shape[2:])
    indices = _flat_indices(tap, size=size, sliding=windows[1:])
    return out, _as_tiles(places, counts).flatten()[indices]


def _adaptive_max_pool(spatial: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{spatial}d"

    def function(
        input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> Any:
        """Maxima over windows from `floor(i * n / size)` to `ceil((i + 1) * n / size)`.

        A size of None keeps that dimension as it is.
        """
        x = batched(name, input, spatial)
        require_floating(name, input=x)
        sizes = _output_size(name, x, output_size)
        out, indices = _tile_maxima(x, counts=sizes, with_indices=bool(return_indices))
        if not return_indices:
            return batched_like(input, out)
        return batched_like(input, out), batched_like(input, indices)

    function.__name__ = function.__qualname__ = name
    return function


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_average_pool, (1, 2, 3))
adaptive_avg_pool1d = _adaptive_average_pool(1)
adaptive_avg_pool2d = _adaptive_average_pool(2)
adaptive_avg_pool3d = _adaptive_average_pool(3)
adaptive_max_pool1d = _adaptive_max_pool(1)
adaptive_max_pool2d = _adaptive_max_pool(2)
adaptive_max_pool3d = _adaptive_max_pool(3)
