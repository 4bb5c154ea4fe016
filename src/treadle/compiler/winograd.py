"""Convolutions with three taps along each dimension, in fewer multiplications.

Two neighbouring results take four products in place of six (Winograd's F(2, 3)):

    y = FINISH @ ((FILTERS @ w) * (INPUTS @ x))

Nested over two dimensions, that is 16 matrix products for every 36. All factors are 0, ±1 or ±1/2,
so whole numbers stay exact. But terms cancel that a plain sum never forms: a huge input under a
weight of zero leaves its rounding error, a sum of positive terms can come out negative, and an
infinity gives NaN. No cheap test of the operands rules that out, so the user has to ask for it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from treadle.compiler.windows import in_order, padded, slide
from treadle.ir.graph import Value
from treadle.ir.op import Primitive
from treadle.ir.primitives.convolution import Windows
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.views import overwrite, permute, reshape, subscript
from treadle.ir.rounding import round_up
from treadle.ir.spans import whole
from treadle.ir.substitution import decisive
from treadle.ir.types import Shape, TensorType, Typed

type Matrix = tuple[tuple[float, ...], ...]

_INPUTS: Matrix = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
_FILTERS: Matrix = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
_FINISH: Matrix = ((1, 1, 1, 0), (0, 1, -1, -1))
#: Channels are padded to whole vectors of this many.
_LANES = 16
#: By rank. With fewer, transforming the images takes as long as it saves.
_FEWEST_CHANNELS = {1: 40, 2: 20}
#: With fewer, transforming the filters takes as long as it saves.
_FEWEST_TILES = 48


def _mix(xp: Any, x: Any, *, matrix: Matrix, axes: Shape, use: str = "") -> Any:
    for axis in axes:
        x = xp.moveaxis(xp.tensordot(xp.asarray(matrix, x.dtype), x, (1, axis)), 0, axis)
    return x


def _mixed_type(x: Typed, *, matrix: Matrix, axes: Shape, use: str = "") -> TensorType:
    shape = (len(matrix) if axis in axes else size for axis, size in enumerate(x.shape))
    return TensorType(tuple(shape), x.dtype)


#: Multiply by a small constant matrix along each of `axes`, which happens in registers. Nodes
#: of different `use` are not merged: keeping the result would cost more than computing it again.
mix = Primitive("mix", reference=_mix, infer=_mixed_type)


def repays(x: Value, filters: int, windows: Windows) -> bool:
    """For `x` of `[N, *size, groups, channels]`. The transforms cost a pass over each operand."""
    rank = len(windows.size)
    plain = windows.kernel == (3,) * rank and windows.stride == windows.dilation == (1,) * rank
    if (
        not plain
        or rank not in _FEWEST_CHANNELS
        or x.dtype.compute is not x.dtype
        or x.shape[-2] > 1
    ):
        return False
    tiles = x.shape[0] * math.prod(n // 2 for n in windows.positions)
    return min(x.shape[-1], filters) >= _FEWEST_CHANNELS[rank] and decisive(tiles) >= _FEWEST_TILES


def correlate(x: Value, filters: Value, windows: Windows) -> Value:
    """From `[N, *size, 1, C]` and `[1, *kernel, C, O]` to `[N, *positions, 1, O]`."""
    rank, count = len(windows.size), filters.shape[-1]
    tiles, taps = _tile_labels(rank)
    filters = mix(_widened(filters), matrix=_FILTERS, axes=tuple(range(1, 1 + rank)))
    spec = f"n{tiles}{taps}gc,g{taps}co->n{tiles}{taps}go"
    products = _narrowed(matmul(_inputs(x, windows, "forward"), filters, spec=spec), count)
    pairs = [axis for d in range(1, 1 + rank) for axis in (d, d + rank)]
    products = permute(products, axes=(0, *pairs, 2 * rank + 1, 2 * rank + 2))
    results = mix(products, matrix=_FINISH, axes=tuple(range(2, 2 * rank + 1, 2)))
    even = reshape(results, shape=(x.shape[0], *_even(windows.positions), 1, count))
    return subscript(even, key=tuple(map(whole, (x.shape[0], *windows.positions))))


def filters_grad(x: Value, y: Value, windows: Windows) -> Value:
    """The gradient of `correlate`'s filters as `[1, C, *kernel, O]`, from that of its result."""
    rank, (tiles, taps) = len(windows.size), _tile_labels(len(windows.size))
    pairs = _tiling(windows.positions, [(0, round_up(n, 2) - n) for n in windows.positions], 2)
    seeds = _mixed_tiles(y, pairs, _transposed(_FINISH))
    spec = f"n{tiles}{taps}gc,n{tiles}{taps}go->gc{taps}o"
    products = _narrowed(matmul(_inputs(x, windows, "backward"), seeds, spec=spec), y.shape[-1])
    return mix(products, matrix=_transposed(_FILTERS), axes=tuple(range(2, 2 + rank)))


def _inputs(x: Value, windows: Windows, use: str) -> Value:
    sides = zip(windows.padding, windows.positions, strict=True)
    padding = [(before, after + round_up(n, 2) - n) for (before, after), n in sides]
    fours = _tiling(windows.size, padding, 4)
    return _narrowed(_mixed_tiles(x, fours, _INPUTS, use), x.shape[-1])


def _tiling(size: Shape, padding: Sequence[tuple[int, int]], side: int) -> Windows:
    rank = len(size)
    return Windows(size, (side,) * rank, (2,) * rank, tuple(padding), (1,) * rank)


def _mixed_tiles(x: Value, tiling: Windows, matrix: Matrix, use: str = "") -> Value:
    rank = len(tiling.size)
    tiles = slide(padded(x, tiling.padding, round_up(x.shape[-1], _LANES)), windows=tiling)
    return mix(tiles, matrix=matrix, axes=tuple(range(1 + rank, 1 + 2 * rank)), use=use)


def _tile_labels(rank: int) -> tuple[str, str]:
    return "pq"[:rank], "PQ"[:rank]


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _even(sizes: Shape) -> Shape:
    return tuple(round_up(size, 2) for size in sizes)


def _widened(x: Value) -> Value:
    blank = zeros(x, TensorType((*x.shape[:-1], round_up(x.shape[-1], _LANES)), x.dtype))
    return in_order(overwrite(blank, x, key=tuple(map(whole, x.shape))))


def _narrowed(x: Value, channels: int) -> Value:
    return subscript(x, key=(*map(whole, x.shape[:-1]), range(channels)))
