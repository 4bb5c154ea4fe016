"""Convolutions as products over sliding windows, which are views: nothing is unrolled in memory.

Channels go last, so that the taps of a row and their channels form one contiguous axis to sum over,
and the filters form the vectors. The results are only seen through PyTorch's order of dimensions,
and what is computed from them keeps their layout.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

from treadle.compiler import winograd
from treadle.compiler.windows import channels_first, channels_last, in_order, padded, slide
from treadle.ir.graph import Value
from treadle.ir.lengths import larger, same
from treadle.ir.primitives.convolution import Padding, Windows
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.views import overwrite, permute, reshape, subscript
from treadle.ir.rounding import ceil_div
from treadle.ir.spans import Run, span, whole
from treadle.ir.types import Shape, TensorType

_MANY_CHANNELS = 128


def _labels(rank: int) -> tuple[str, str, str]:
    """Of the windows of the input, of the filters, and of the result."""
    positions, taps = "pqrstu"[:rank], "PQRSTU"[:rank]
    return f"n{positions}{taps}gc", f"g{taps}co", f"n{positions}go"


def _correlate(image: Value, filters: Value, windows: Windows) -> Value:
    met, labels, result = _labels(len(windows.size))
    order = _groups_last(labels) if filters.shape[-2:] == (1, 1) else labels
    filters = in_order(permute(filters, axes=tuple(map(labels.index, order))))
    return matmul(slide(image, windows=windows), filters, spec=f"{met},{order}->{result}")


def _groups_last(labels: str) -> str:
    """With one channel in each group, the groups form the vectors."""
    return labels.replace("g", "") + "g"


def _filters(weight: Value, groups: int, *, turned: bool = False) -> Value:
    """`[groups, *kernel, channels, filters]`, or with the last two swapped if `turned`."""
    count, channels, *kernel = weight.shape
    grouped = reshape(weight, shape=(groups, count // groups, channels, *kernel))
    return permute(grouped, axes=(0, *range(3, 3 + len(kernel)), *((1, 2) if turned else (2, 1))))


def conv(x: Value, weight: Value, *, use_winograd: bool, groups: int, **sliding: Any) -> Value:
    windows = Windows(x.shape[2:], weight.shape[2:], **sliding)
    x, filters = channels_last(x, groups), _filters(weight, groups)
    if use_winograd and winograd.repays(x, weight.shape[0], windows):
        return channels_first(winograd.correlate(x, filters, windows))
    return channels_first(in_order(_correlate(padded(x, windows.padding), filters, windows)))


def conv_weight_grad(
    x: Value, y: Value, *, use_winograd: bool, kernel: Shape, groups: int, **sliding: Any
) -> Value:
    windows, shape = (
        Windows(x.shape[2:], kernel, **sliding),
        (y.shape[1], x.shape[1] // groups, *kernel),
    )
    if same(x.shape[0], 1) and groups > 1 and shape[0] > groups:
        return reshape(_for_each_image(x, y, windows, groups), shape=shape)
    x, y = channels_last(x, groups), channels_last(y, groups)
    met, filters, result = _labels(len(kernel))
    taps = filters[1:-2]
    if use_winograd and winograd.repays(x, shape[0], windows):
        filters, grads = f"gc{taps}o", winograd.filters_grad(x, y, windows)
    else:
        # With the taps beside the channels, the weight's own layout is one plain transpose away.
        # But a few channels alone do not fill the rows of a tile.
        filters = f"gc{taps}o" if x.shape[-1] >= _MANY_CHANNELS else filters
        if x.shape[-1] == y.shape[-1] == 1:
            filters, y = _groups_last(filters), in_order(y)
        seen = slide(padded(x, windows.padding), windows=windows)
        grads = matmul(seen, y, spec=f"{met},{result}->{filters}")
    grouped = permute(in_order(grads), axes=tuple(map(filters.index, f"goc{taps}")))
    return reshape(grouped, shape=shape)


def _for_each_image(x: Value, y: Value, windows: Windows, groups: int) -> Value:
    """The gradients of the groups of one image, as those of so many images with one group.

    That is what they are under `vmap`, so they keep the layout that the forward pass gave them.
    """
    x, y = (reshape(z, shape=(groups, z.shape[1] // groups, *z.shape[2:])) for z in (x, y))
    met, filters, result = _labels(len(windows.size))
    seen = slide(padded(channels_last(x, 1), windows.padding), windows=windows)
    grads = in_order(matmul(seen, channels_last(y, 1), spec=f"{met},{result}->n{filters}"))
    return permute(grads, axes=tuple(map(f"n{filters}".index, f"ngoc{filters[1:-2]}")))


def conv_input_grad(
    y: Value,
    weight: Value,
    *,
    use_winograd: bool,
    size: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Value:
    """Inputs that are a stride apart meet the same taps, so each such phase is one correlation."""
    y, filters = channels_last(y, groups), _filters(weight, groups, turned=True)
    margins = tuple((2 - before, 2 - after) for before, after in padding)
    back = Windows(y.shape[1:-2], weight.shape[2:], stride, margins, dilation)
    if use_winograd and winograd.repays(y, weight.shape[1], back):
        flipped = subscript(filters, key=(range(1), *[range(2, -1, -1)] * len(size)))
        return channels_first(winograd.correlate(y, flipped, back))
    result = zeros(y, TensorType((y.shape[0], *size, groups, weight.shape[1]), y.dtype))
    gaps = tuple(d // math.gcd(d, s) for d, s in zip(dilation, stride, strict=True))
    dimensions = zip(size, y.shape[1:-2], weight.shape[2:], stride, padding, dilation, strict=True)
    phases = list(itertools.starmap(_phases, dimensions))
    # One padded copy serves all phases.
    widest = tuple(_widest([margins for *_, margins in along]) for along in phases)
    image = padded(y, widest)
    for phase in itertools.product(*phases):
        inputs, taps, margins = zip(*phase, strict=True)
        windows = Windows(y.shape[1:-2], tuple(map(len, taps)), (1,) * len(size), margins, gaps)
        starts = (most - before for (most, _), (before, _) in zip(widest, margins, strict=True))
        ranges = map(span, starts, windows.padded)
        met = subscript(image, key=(whole(y.shape[0]), *ranges))
        part = _correlate(met, subscript(filters, key=(range(groups), *taps)), windows)
        result = overwrite(result, part, key=(whole(y.shape[0]), *inputs))
    return channels_first(in_order(result))


def _widest(margins: list[tuple[int, int]]) -> tuple[int, int]:
    befores, afters = zip(*margins or [(0, 0)], strict=True)
    return larger(*befores), larger(*afters)


def _phases(
    size: int, positions: int, kernel: int, stride: int, padding: tuple[int, int], dilation: int
) -> list[tuple[Run, range, tuple[int, int]]]:
    """For each phase that taps meet: its inputs, those taps, and the gradient's padding."""
    phases = []
    for start in range(min(stride, size)):
        count, shift = ceil_div(size - start, stride), start + padding[0]
        met = [tap for tap in range(kernel) if (shift - tap * dilation) % stride == 0]
        if met:
            taps = range(met[0], met[-1] + 1, stride // math.gcd(dilation, stride))[::-1]
            first, last = ((shift - tap * dilation) // stride for tap in (taps[0], taps[-1]))
            phases.append((span(start, count, stride), taps, (-first, last + count - positions)))
    return phases
