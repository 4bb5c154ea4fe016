"""Max-pooling, and the pieces that other operations on sliding windows are written in."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.ir.dtypes import BY_NUMPY, DType, int32, uint8
from treadle.ir.lengths import same
from treadle.ir.op import Operand, Params, Primitive
from treadle.ir.primitives.control import opaque
from treadle.ir.primitives.convolution import Windows, pad_array, trailing
from treadle.ir.primitives.creation import full, tabulated
from treadle.ir.primitives.pointwise import as_dtype, cast, eq, ne, where
from treadle.ir.primitives.reductions import largest, positions, smallest
from treadle.ir.primitives.views import expand, overwrite, reshape, subscript
from treadle.ir.spans import Run, whole
from treadle.ir.types import Array, Scalar, Shape, TensorType, Typed

#: Beyond this, windows that tile are reduced in a loop, and not with one expression for each tap.
_MOST_UNROLLED_TAPS = 16


def part(x: Operand, ranges: tuple[Run, ...]) -> Operand:
    """`ranges` of the spatial dimensions of `[N, C, ...]`."""
    return subscript(x, key=(*map(whole, x.shape[:2]), *ranges))


def _placed(x: Operand, size: Shape, ranges: tuple[Run, ...], value: Scalar) -> Operand:
    """`x` as `ranges` of a tensor that has the spatial `size` and is `value` elsewhere."""
    if same(tuple(x.shape[2:]), size):
        return x
    background = full.beside(x, shape=(*x.shape[:2], *size), dtype=x.dtype, value=value)
    return overwrite(background, x, key=(*map(whole, x.shape[:2]), *ranges))


def padded(x: Operand, windows: Windows, value: Scalar) -> Operand:
    return _placed(x, windows.padded, windows.interior, value)


def are_tiles(windows: Windows) -> bool:
    """Whether each window begins where the last one ended."""
    sizes = zip(windows.kernel, windows.spans, windows.stride, windows.positions, strict=True)
    return all(kernel == span and (stride == span or n == 1) for kernel, span, stride, n in sizes)


def _interleaved(first: Shape, second: Shape) -> Shape:
    return tuple(size for pair in zip(first, second, strict=True) for size in pair)


def _covered(windows: Windows) -> Shape:
    return tuple(n * k for n, k in zip(windows.positions, windows.kernel, strict=True))


def tiles(x: Operand, windows: Windows) -> tuple[Operand, Shape]:
    """The padded `x` as `[N, C, H / k, k, W / k, k]`, and the axes that run within a window."""
    shape = (*x.shape[:2], *_interleaved(windows.positions, windows.kernel))
    covered = part(x, tuple(map(whole, _covered(windows))))
    return reshape(covered, shape=shape), tuple(range(3, len(shape), 2))


def _by_tile(x: Operand) -> Operand:
    """One element for each window, shaped to broadcast against `tiles`."""
    size = tuple(x.shape[2:])
    return reshape(x, shape=(*x.shape[:2], *_interleaved(size, (1,) * len(size))))


def _tap_numbers(x: Operand, kernel: Shape, dtype: DType) -> Operand:
    """The number of each tap, shaped to broadcast against `tiles`."""
    like = TensorType(_interleaved((1,) * len(kernel), kernel), dtype)
    return tabulated(x, like, np.arange, math.prod(kernel))


def _tap_dtype(kernel: Shape) -> DType:
    return uint8 if math.prod(kernel) <= 256 else int32


def _lowest(dtype: DType) -> Scalar:
    return -math.inf if dtype.is_floating_point else int(np.iinfo(dtype.numpy).min)


def _first_taps(windows: Windows, count: Callable[[int, int], Any], where: Any) -> Any:
    """For each window the first tap that is no padding, which a maximum of -inf comes from.

    `count(n, trailing)` counts to `n`, before so many dimensions of size one.
    """
    first = 0
    for axis, size in enumerate(windows.positions):
        starts = count(size, len(windows.size) - 1 - axis) * windows.stride[axis]
        skipped = starts * 0
        for tap in range(1, windows.kernel[axis]):
            if (short := windows.padding[axis][0] - (tap - 1) * windows.dilation[axis]) > 0:
                skipped = where(starts < short, tap, skipped)
        first = first * windows.kernel[axis] + skipped
    return first


def _max_pool(xp: Any, x: Array, **sliding: Any) -> tuple[Array, Array]:
    windows = Windows(x.shape[2:], **sliding)
    lowest = _lowest(BY_NUMPY[x.dtype])
    x = pad_array(xp, x, windows, lowest)
    out = xp.asarray(lowest, x.dtype)
    tap = _first_taps(windows, lambda n, ones: xp.arange(n).reshape(n, *[1] * ones), xp.where)
    for number, (_, met) in enumerate(windows.taps()):
        value = x[trailing(met)]
        wins = (value > out) | (value != value)
        out, tap = xp.where(wins, value, out), xp.where(wins, number, tap)
    return out, tap


def _max_pool_types(x: Typed, **sliding: Any) -> tuple[TensorType, TensorType]:
    windows = Windows(tuple(x.shape[2:]), **sliding)
    windows.require_fit("max_pool")
    shape = (*x.shape[:2], *windows.positions)
    return TensorType(shape, x.dtype), TensorType(shape, _tap_dtype(windows.kernel))


def _expand(x: Operand, **sliding: Any) -> tuple[Operand, Operand]:
    windows = Windows(tuple(x.shape[2:]), **sliding)
    starts_inside = not any(before for before, _ in windows.padding)
    x = padded(x, windows, _lowest(x.dtype))
    if starts_inside and are_tiles(windows) and math.prod(windows.kernel) > _MOST_UNROLLED_TAPS:
        return _max_of_tiles(x, windows)
    out, *others = (part(x, met) for _, met in windows.taps())
    tap = full.beside(x, shape=out.shape, dtype=_tap_dtype(windows.kernel), value=0)
    if not starts_inside:
        first = _first_taps(windows, lambda n, ones: positions(x, (n, *[1] * ones), 0), where)
        tap = tap + opaque(cast(first, dtype=tap.dtype))
    for number, value in enumerate(others, 1):
        wins = (value > out) | ne(value, value)
        out, tap = where(wins, value, out), where(wins, number, tap)
    return out, tap


def _max_of_tiles(x: Operand, windows: Windows) -> tuple[Operand, Operand]:
    x, axes = tiles(x, windows)
    out = largest(x, axes=axes, keepdim=False)
    numbers = _tap_numbers(x, windows.kernel, int32)
    # NaNs rank below zero and in reverse, so that the lowest rank is the last of them.
    ranks = where(eq(x, _by_tile(out)), numbers, math.prod(windows.kernel))
    rank = smallest(where(ne(x, x), ~numbers, ranks), axes=axes, keepdim=False)
    return out, cast(where(rank < 0, ~rank, rank), dtype=_tap_dtype(windows.kernel))


def _max_pool_vjp(grad: Operand, tap: Operand, types: list[TensorType], params: Params) -> Operand:
    windows = Windows(types[0].shape[2:], **params)
    grad = expand(grad, shape=(*types[0].shape[:2], *windows.positions))  # which ties the lengths
    spread = _spread_over_tiles if are_tiles(windows) else _spread_tap_by_tap
    return part(spread(grad, tap, windows), windows.interior)


def _spread_over_tiles(grad: Operand, tap: Operand, windows: Windows) -> Operand:
    chosen = eq(_by_tile(tap), _tap_numbers(grad, windows.kernel, tap.dtype))
    covered = _covered(windows)
    spread = reshape(where(chosen, _by_tile(grad), 0), shape=(*grad.shape[:2], *covered))
    return _placed(spread, windows.padded, tuple(map(whole, covered)), 0)


def _spread_tap_by_tap(grad: Operand, tap: Operand, windows: Windows) -> Operand:
    leading, wide = tuple(grad.shape[:2]), as_dtype(grad, grad.dtype.compute)
    total = full.beside(grad, shape=(*leading, *windows.padded), dtype=wide.dtype, value=0)
    for number, (_, met) in enumerate(windows.taps()):
        share = where(eq(tap, number), wide, 0)
        total = overwrite(total, part(total, met) + share, key=(*map(whole, leading), *met))
    return total


#: `max_pool(x, *, kernel, stride, padding, dilation)`: the maximum of each window of `[N, C, ...]`,
#: and the number of its tap in row-major order: that of the last NaN, or of the first maximum.
max_pool = Primitive(
    "max_pool",
    reference=_max_pool,
    infer=_max_pool_types,
    vjp=_max_pool_vjp,
    results=("out", "tap"),
    expand=_expand,
    direct=0,
)
