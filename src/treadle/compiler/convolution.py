"""Convolutions as products over sliding windows, which are views: nothing is unrolled in memory.

Channels go last, so that the taps of a row and their channels form one contiguous axis to sum over,
and the filters form the vectors. The results are only seen through PyTorch's order of dimensions,
and what is computed from them keeps their layout.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

from treadle.ir.graph import Value
from treadle.ir.op import Primitive
from treadle.ir.primitives.convolution import Padding, Windows
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.views import View, overwrite, permute, reshape, subscript
from treadle.ir.types import Layout, Shape, TensorType, type_of

_MANY_CHANNELS = 128

#: The identity, but its operand lies in memory in the order of its dimensions.
in_order = Primitive("in_order", reference=lambda xp, x: x.copy(), infer=lambda x: type_of(x))


def _slid(x: Layout, *, windows: Windows) -> Layout:
    (batch, *_, groups, channels), (first, *spatial, between, last) = x.shape, x.strides
    steps = (a * b for a, b in zip(spatial * 2, windows.stride + windows.dilation, strict=True))
    shape = (batch, *windows.positions, *windows.kernel, groups, channels)
    return Layout(shape, (first, *steps, between, last), x.offset)


def _slide(xp: Any, x: Any, *, windows: Windows) -> Any:
    shape, strides, _ = _slid(Layout.of(x), windows=windows)
    return xp.lib.stride_tricks.as_strided(x, shape, [step * x.itemsize for step in strides])


#: From `[N, *padded, groups, channels]` to `[N, *positions, *kernel, groups, channels]`.
slide = View("slide", reference=_slide, layout=_slid, write_back=NotImplemented, vjp=None)


def _labels(rank: int) -> tuple[str, str, str]:
    """Of the windows of the input, of the filters, and of the result."""
    positions, taps = "pqrstu"[:rank], "PQRSTU"[:rank]
    return f"n{positions}{taps}gc", f"g{taps}co", f"n{positions}go"


def _channels_last(x: Value, groups: int) -> Value:
    batch, channels, *size = x.shape
    moved = permute(x, axes=(0, *range(2, len(x.shape)), 1))
    return reshape(moved, shape=(batch, *size, groups, channels // groups))


def _channels_first(x: Value) -> Value:
    *outer, groups, channels = x.shape
    joined = reshape(in_order(x), shape=(*outer, groups * channels))
    return permute(joined, axes=(0, len(outer), *range(1, len(outer))))


def _padded(x: Value, padding: Padding) -> Value:
    """`x` has its channels last. Negative padding cuts it short."""
    batch, *sizes, groups, channels = x.shape
    kept, placed, padded = [range(batch)], [range(batch)], []
    for size, (before, after) in zip(sizes, padding, strict=True):
        kept.append(part := range(size)[max(0, -before) : max(0, size + after)])
        placed.append(range(max(0, before), max(0, before) + len(part)))
        padded.append(before + size + after)
    blank = zeros(x, TensorType((batch, *padded, groups, channels), x.dtype))
    return in_order(overwrite(blank, subscript(x, key=tuple(kept)), key=tuple(placed)))


def _correlate(padded: Value, filters: Value, windows: Windows) -> Value:
    spec = "{},{}->{}".format(*_labels(len(windows.size)))
    return matmul(slide(padded, windows=windows), in_order(filters), spec=spec)


def _filters(weight: Value, groups: int, *, turned: bool = False) -> Value:
    """`[groups, *kernel, channels, filters]`, or with the last two swapped if `turned`."""
    count, channels, *kernel = weight.shape
    grouped = reshape(weight, shape=(groups, count // groups, channels, *kernel))
    return permute(grouped, axes=(0, *range(3, 3 + len(kernel)), *((1, 2) if turned else (2, 1))))


def conv(x: Value, weight: Value, *, groups: int, **sliding: Any) -> Value:
    windows = Windows(x.shape[2:], weight.shape[2:], **sliding)
    padded = _padded(_channels_last(x, groups), windows.padding)
    return _channels_first(_correlate(padded, _filters(weight, groups), windows))


def conv_weight_grad(x: Value, y: Value, *, kernel: Shape, groups: int, **sliding: Any) -> Value:
    padded = _padded(_channels_last(x, groups), sliding["padding"])
    met = slide(padded, windows=Windows(x.shape[2:], kernel, **sliding))
    windows, filters, result = _labels(len(kernel))
    taps = filters[1:-2]
    # With the taps beside the channels, the weight's own layout is one plain transpose away. But
    # a few channels alone do not fill the rows of a tile.
    filters = f"gc{taps}o" if met.shape[-1] >= _MANY_CHANNELS else filters
    grads = matmul(met, _channels_last(y, groups), spec=f"{windows},{result}->{filters}")
    grouped = permute(in_order(grads), axes=tuple(map(filters.index, f"goc{taps}")))
    return reshape(grouped, shape=(y.shape[1], x.shape[1] // groups, *kernel))


def conv_input_grad(
    y: Value,
    weight: Value,
    *,
    size: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Value:
    """Inputs that are a stride apart meet the same taps, so each such phase is one correlation."""
    y, filters = _channels_last(y, groups), _filters(weight, groups, turned=True)
    result = zeros(y, TensorType((y.shape[0], *size, groups, weight.shape[1]), y.dtype))
    gaps = tuple(d // math.gcd(d, s) for d, s in zip(dilation, stride, strict=True))
    dimensions = zip(size, y.shape[1:-2], weight.shape[2:], stride, padding, dilation, strict=True)
    phases = list(itertools.starmap(_phases, dimensions))
    # One padded copy serves all phases.
    widest = tuple(_widest([margins for *_, margins in along]) for along in phases)
    padded = _padded(y, widest)
    for phase in itertools.product(*phases):
        inputs, taps, margins = zip(*phase, strict=True)
        windows = Windows(y.shape[1:-2], tuple(map(len, taps)), (1,) * len(size), margins, gaps)
        starts = (most - before for (most, _), (before, _) in zip(widest, margins, strict=True))
        ranges = (range(start, start + n) for start, n in zip(starts, windows.padded, strict=True))
        met = subscript(padded, key=(range(y.shape[0]), *ranges))
        part = _correlate(met, subscript(filters, key=(range(groups), *taps)), windows)
        result = overwrite(result, part, key=(range(y.shape[0]), *inputs))
    return _channels_first(result)


def _widest(margins: list[tuple[int, int]]) -> tuple[int, int]:
    befores, afters = zip(*margins or [(0, 0)], strict=True)
    return max(befores), max(afters)


def _phases(
    size: int, positions: int, kernel: int, stride: int, padding: tuple[int, int], dilation: int
) -> list[tuple[range, range, tuple[int, int]]]:
    """For each phase that taps meet: its inputs, those taps, and the gradient's padding."""
    phases = []
    for start in range(min(stride, size)):
        inputs, shift = range(start, size, stride), start + padding[0]
        met = [tap for tap in range(kernel) if (shift - tap * dilation) % stride == 0]
        if met:
            taps = range(met[0], met[-1] + 1, stride // math.gcd(dilation, stride))[::-1]
            first, last = ((shift - tap * dilation) // stride for tap in (taps[0], taps[-1]))
            phases.append((inputs, taps, (-first, last + len(inputs) - positions)))
    return phases
