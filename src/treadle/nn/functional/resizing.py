"""Padding and interpolation. Both work on one axis at a time, at positions fixed by the shapes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType, bool_, float32, int64, uint8
from treadle.ir.interpreter import QUIET
from treadle.ir.lengths import computed, larger, settled, smaller
from treadle.ir.primitives.creation import tabulated
from treadle.ir.primitives.indexing import gather
from treadle.ir.primitives.views import overwrite
from treadle.ir.rounding import ceil_div
from treadle.ir.spans import span, whole
from treadle.ir.symbolic import LONGEST
from treadle.ir.types import Array, Shape, ShapeError, TensorType
from treadle.nn.functional.common import require_choice, require_floating, require_tensors
from treadle.nn.functional.filters import LOW_PASSES, antialiased, cubic_far, cubic_near, overlaps
from treadle.ops.arguments import as_ints
from treadle.ops.declaration import function
from treadle.ops.elementwise import where
from treadle.ops.promotion import widened

#: How many spatial dimensions each mode works on.
_INTERPOLATIONS = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "area": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
    "lanczos": (2,),
    "inter-area": (2,),
}


#: From one new element to the next, in old ones. With None, the two ends of the axis stay put.
type Step = float | None


def _along(x: Tensor, axis: int, size: int, dtype: DType, *recipe: Any) -> Tensor:
    """A vector that lies along `axis` of `x`. `recipe` is a function and its arguments."""
    shape = tuple(size if i == axis else 1 for i in range(x.ndim))
    return tabulated(x, TensorType(shape, dtype), *recipe)


def _take(x: Tensor, axis: int, size: int, *recipe: Any) -> Tensor:
    """Positions beyond either end read the element at that end, as in any `gather`."""
    return gather(x, _along(x, axis, size, int64, *recipe), axis=axis)


def _item(position: int, function: Callable[..., Any], *arguments: Any) -> Array:
    return function(*arguments)[position]


def _sides(x: Tensor, pad: Shape) -> list[tuple[int, int, int]]:
    """Each padded axis, with what is added before and after it."""
    return [(x.ndim - 1 - i, pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)]


def _pad_with(x: Tensor, pad: Shape, value: float) -> Tensor:
    shape, key = list(x.shape), list(map(whole, x.shape))
    for axis, before, after in _sides(x, pad):
        kept = x.shape[axis] + smaller(before, 0) + smaller(after, 0)
        if kept < 0:
            raise ShapeError(f"pad: {list(pad)} cuts off more than shape {list(x.shape)} has.")
        if kept < x.shape[axis]:
            x = x.narrow(axis, larger(-before, 0), kept)
        shape[axis] += before + after
        key[axis] = span(larger(before, 0), kept)
    return overwrite(x.new_full(shape, value), x, key=tuple(key))


@composite()
def _pad(x: Tensor, *, pad: Shape, mode: str) -> Tensor:
    for axis, before, after in _sides(x, pad):
        size = x.shape[axis]
        kept = size + min(before, 0) + min(after, 0)
        limit = {"reflect": size - 1, "circular": kept}.get(mode, math.inf)
        if max(before, after, 0) > limit or size < 1 or size + before + after < 1:
            raise ShapeError(
                f"pad: dimension {axis} of shape {list(x.shape)} is too small for {mode} padding "
                f"of ({before}, {after})."
            )
        x = _take(x, axis, before + size + after, _padded_positions, size, before, after, mode)
    return x


def _padded_positions(size: int, before: int, after: int, mode: str) -> Array:
    positions, start = np.arange(-before, size + after), max(-before, 0)
    if mode == "reflect":
        return size - 1 - abs(size - 1 - abs(positions))
    if mode == "circular":
        return start + (positions - start) % (size + min(before, 0) + min(after, 0))
    return positions


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`pad` holds pairs (before, after), from the last dimension back. Negative ones cut."""
    require_tensors("pad", input=input)
    require_choice("pad", "mode", mode, ("constant", "reflect", "replicate", "circular"))
    pad = as_ints("pad", (pad,))
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ShapeError(
            f"pad: expected up to {input.ndim} pairs for shape {list(input.shape)}, but got "
            f"{list(pad)}."
        )
    if mode == "constant":
        return _pad_with(input, pad, 0 if value is None else value)
    if value:
        raise ValueError(f"pad: only the mode 'constant' takes a value, but got {mode!r}.")
    return _pad(input, pad=pad, mode=mode)


def _cubic(distance: Array) -> Array:
    return np.where(distance <= 1, cubic_near(distance), cubic_far(distance))


@functools.lru_cache(16)
def _taps(old: int, new: int, step: Step, mode: str, corners: bool) -> list[Array]:
    """Positions and weights in turn, whose weighted sum makes `new` elements out of `old`."""
    outputs, step = np.arange(new), step or old / new
    centres = np.linspace(0, old - 1, new) if corners else (outputs + 0.5) * step - 0.5
    if mode == "bicubic":
        nearby = [np.floor(centres) + tap for tap in (-1, 0, 1, 2)]
        return [x for positions in nearby for x in (positions, _cubic(abs(positions - centres)))]
    below, fraction = np.divmod(centres, 1)
    return [below, 1 - fraction, below + 1, fraction]


def _nearest_positions(old: int, new: int, step: Step, exact: bool) -> Array:
    # In float32, because its rounding decides ties as PyTorch does.
    outputs = np.arange(new, dtype=np.float32)
    return np.floor((outputs + 0.5 if exact else outputs) * np.float32(step or old / new))


def _repeats(old: int, new: int, step: Step, exact: bool = False) -> int:
    """How often each of the `old` elements is the nearest, if all are equally often. Else zero."""
    return settled(computed(_repeats_for(step, exact), old, new, low=0, high=LONGEST))


@functools.lru_cache(64)
def _repeats_for(step: Step, exact: bool) -> Callable[[int, int], int]:
    def repeats(old: int, new: int) -> int:
        positions = _nearest_positions(old, new, step, exact)
        is_even = new % old == 0 and (positions == np.arange(new) // (new // old)).all()
        return new // old if is_even else 0

    return repeats


def _nearest(x: Tensor, axis: int, new: int, step: Step, exact: bool) -> Tensor:
    old = x.shape[axis]
    if not (repeats := _repeats(old, new, step, exact)) or old * repeats != new:
        return _take(x, axis, new, _nearest_positions, old, new, step, exact)
    # Plain repeats need no gather, and their gradient is a sum and no scatter.
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return x.unsqueeze(axis + 1).expand(*before, old, repeats, *after).flatten(axis, axis + 1)


def _is_ambiguous(old: Shape, sizes: Shape, steps: tuple[Step, ...], mode: str) -> bool:
    """Whether some of PyTorch's kernels use the fraction of the factor, and others drop it."""
    if mode == "bicubic":
        return any(step not in (None, 1) for step in steps) and sizes == old
    return mode == "nearest" and any(
        step and new in (n, 2 * n) and not _repeats(n, new, step)
        for n, new, step in zip(old, sizes, steps, strict=True)
    )


def adaptive_windows(old: int, new: int) -> tuple[Array, Array]:
    """The positions of each of `new` windows, at the width of the widest, and where it stops."""
    outputs = np.arange(new)[:, None]
    first, stops = outputs * old // new, -(-(outputs + 1) * old // new)
    return first + np.arange(widest_window(old, new)), stops


def widest_window(old: int, new: int) -> int:
    """No adaptive window is wider: it starts at most `(new - 1) / new` of an element early."""
    return ceil_div(old + new - 1, new)


def _area_tables(old: int, new: int) -> tuple[Array, Array, Array]:
    positions, stops = adaptive_windows(old, new)
    return positions, positions < stops, stops - positions[:, :1]


def _area(x: Tensor, axis: int, new: int) -> Tensor:
    """The means of windows, each read at the width of the widest and then masked."""
    old = x.shape[axis]
    width, tables = widest_window(old, new), (_area_tables, old, new)
    inside = _along(x, axis, new * width, bool_, _item, 1, *tables)
    windows = where(inside, _take(x, axis, new * width, _item, 0, *tables), 0)
    counts = _along(x, axis, new, x.dtype, _item, 2, *tables)
    return windows.unflatten(axis, (new, width)).sum(axis + 1) / counts


@composite()
def _interpolate(
    x: Tensor, *, sizes: Shape, steps: tuple[Step, ...], mode: str, corners: bool
) -> Tensor:
    if not corners and _is_ambiguous(x.shape[2:], sizes, steps, mode):
        raise ValueError(
            f"interpolate: the scale_factor takes {list(x.shape[2:])} to {list(sizes)}, as a whole "
            f"factor would, and PyTorch has no one answer for the mode {mode!r} there. Pass size, "
            "or recompute_scale_factor=True."
        )
    y = widened(x)
    for axis, (new, step) in enumerate(zip(sizes, steps, strict=True), 2):
        if mode.startswith("nearest"):
            y = _nearest(y, axis, new, step, exact=mode != "nearest")
        elif mode == "area":
            y = _area(y, axis, new)
        elif new != y.shape[axis] or (mode == "bicubic" and step not in (None, 1)):
            taps = _taps, y.shape[axis], new, step, mode, corners
            first, *others = (
                _take(y, axis, new, _item, i, *taps)
                * _along(y, axis, new, y.dtype, _item, i + 1, *taps)
                for i in range(0, 8 if mode == "bicubic" else 4, 2)
            )
            y = sum(others, first)
    return y.to(x.dtype)


@composite()
def _filter(x: Tensor, *, sizes: Shape, steps: tuple[float, ...], mode: str) -> Tensor:
    """Resample with as many taps as the scale asks for."""
    y = widened(x)
    for axis, (new, step) in enumerate(zip(sizes, steps, strict=True), 2):
        old = y.shape[axis]
        tables: tuple[Any, ...] = antialiased, old, new, step, mode
        if mode == "inter-area":
            tables = overlaps, old, new, step, min(steps) >= 1
        elif new == old:
            continue
        # The number of taps follows from the step alone.
        taps = len(QUIET.copy().run(tables[0], 2, 1, *tables[3:])[0])
        factors = _along(y, axis, taps * new, y.dtype, _item, 1, *tables)
        terms = where(factors == 0, 0, _take(y, axis, taps * new, _item, 0, *tables)) * factors
        y = terms.unflatten(axis, (taps, new)).sum(axis)
    return y.to(x.dtype)


def _scaled(size: int, factor: float) -> int:
    """`floor(size * factor)`, as a formula wherever rounding plays no part."""
    top, bottom = factor.as_integer_ratio()
    return size * top // bottom if bottom <= 1024 else math.floor(size * factor)


def _for_each_axis(name: str, value: Any, x: Tensor) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value] * (x.ndim - 2)
    if len(values) != x.ndim - 2:
        raise ShapeError(
            f"interpolate: expected a {name} for each of the {x.ndim - 2} spatial dimensions of "
            f"shape {list(x.shape)}, but got {value}."
        )
    return values


@function(autocast="widen on cuda")
def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resample the spatial dimensions of (N, C, ...), to `size` or by `scale_factor`.

    `align_corners` lines up the centres of the first and last elements, not their outer edges.
    `antialias` smooths an image as it shrinks, as Pillow does. uint8 is rounded and saturates.
    """
    require_tensors("interpolate", input=input)
    require_choice("interpolate", "mode", mode, _INTERPOLATIONS)
    if not mode.startswith("nearest"):
        if input.dtype is uint8:
            options = mode, align_corners, recompute_scale_factor, antialias
            out = interpolate(input.to(float32), size, scale_factor, *options)
            return (out + 0.5).clamp(0, 255).to(uint8)
        require_floating("interpolate", input=input)
    if antialias and mode not in LOW_PASSES:
        raise ValueError(f"interpolate: only the modes {list(LOW_PASSES)} can antialias.")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("interpolate: 'lanczos' needs antialias=True, and cannot align corners.")
    if align_corners is not None and mode in ("nearest", "nearest-exact", "area", "inter-area"):
        raise ValueError(f"interpolate: the mode {mode!r} takes no align_corners.")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: expected either size or scale_factor.")
    if input.ndim - 2 not in _INTERPOLATIONS[mode]:
        raise ShapeError(f"interpolate: the mode {mode!r} does not fit shape {list(input.shape)}.")

    old = input.shape[2:]
    if size is None:
        factors = [float(f) for f in _for_each_axis("scale_factor", scale_factor, input)]
        sizes = tuple(map(_scaled, old, factors))
    else:
        sizes = as_ints("interpolate", (_for_each_axis("size", size, input),))
    if any(n < 1 for n in (*old, *sizes)):
        raise ShapeError(f"interpolate: expected positive sizes, but got {old} and {sizes}.")
    steps: tuple[Step, ...] = (None,) * len(old)
    if size is None and not recompute_scale_factor:
        steps = tuple(1 / factor for factor in factors)
    if antialias or mode == "inter-area":
        steps = tuple(step or n / new for n, new, step in zip(old, sizes, steps, strict=True))
        if align_corners:
            steps = tuple(
                (n - 1) / (m - 1) if m > 1 else 0 for n, m in zip(old, sizes, strict=True)
            )
        return _filter(input, sizes=sizes, steps=steps, mode=mode)
    return _interpolate(input, sizes=sizes, steps=steps, mode=mode, corners=bool(align_corners))


def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """An old name for `interpolate` in the mode "nearest"."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """An old name for `interpolate` in the mode "bilinear", with aligned corners."""
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)


upsample = interpolate
