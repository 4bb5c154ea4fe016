"""Images as convolutions take them: channels last, padded, and seen through sliding windows."""

from __future__ import annotations

from typing import Any

from treadle.ir.graph import Value
from treadle.ir.lengths import larger, smaller
from treadle.ir.op import Primitive
from treadle.ir.primitives.convolution import Padding, Windows
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.views import View, overwrite, permute, reshape, subscript
from treadle.ir.spans import span, whole
from treadle.ir.types import Layout, TensorType, type_of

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


def channels_last(x: Value, groups: int) -> Value:
    batch, channels, *size = x.shape
    moved = permute(x, axes=(0, *range(2, len(x.shape)), 1))
    return reshape(moved, shape=(batch, *size, groups, channels // groups))


def channels_first(x: Value) -> Value:
    *outer, groups, channels = x.shape
    joined = reshape(x, shape=(*outer, groups * channels))
    return permute(joined, axes=(0, len(outer), *range(1, len(outer))))


def padded(x: Value, padding: Padding, channels: int | None = None) -> Value:
    """`x` has its channels last, and gets more if asked. Negative padding cuts it short."""
    batch, *sizes, groups, own = x.shape
    kept, placed, outer = [whole(batch)], [whole(batch)], []
    for size, (before, after) in zip(sizes, padding, strict=True):
        start = larger(0, -before)
        count = larger(0, size + smaller(after, 0) - start)
        kept.append(span(start, count))
        placed.append(span(larger(0, before), count))
        outer.append(before + size + after)
    blank = zeros(x, TensorType((batch, *outer, groups, channels or own), x.dtype))
    return in_order(
        overwrite(blank, subscript(x, key=tuple(kept)), key=(*placed, whole(groups), whole(own)))
    )
