"""Padding and interpolation. Both work on one axis at a time, at positions fixed by the shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float32, uint8
from treadle.ir.primitives.creation import constant
from treadle.ir.primitives.indexing import gather
from treadle.ir.primitives.views import overwrite
from treadle.ir.types import Array, Shape, ShapeError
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


def _along(x: Tensor, axis: int, values: Array) -> Tensor:
    """The vector `values` as a tensor that lies along `axis` of `x`."""
    shape = [len(values) if i == axis else 1 for i in range(x.ndim)]
    return constant.beside(x, array=values.reshape(shape).copy())


def _take(x: Tensor, axis: int, positions: Array) -> Tensor:
    """Positions beyond either end read the element at that end."""
    positions = positions.clip(0, x.shape[axis] - 1).astype(np.int64)
    return gather(x, _along(x, axis, positions), axis=axis)


def _sides(x: Tensor, pad: Shape) -> list[tuple[int, int, int]]:
    """Each padded axis, with what is added before and after it."""
    return [(x.ndim - 1 - i, pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)]


def _pad_with(x: Tensor, pad: Shape, value: float) -> Tensor:
    shape, key = list(x.shape), [range(size) for size in x.shape]
    for axis, before, after in _sides(x, pad):
        kept = x.shape[axis] + min(before, 0) + min(after, 0)
        if kept < 0:
            raise ShapeError(f"pad: {list(pad)} cuts off more than shape {list(x.shape)} has.")
        if kept < x.shape[axis]:
            x = x.narrow(axis, max(-before, 0), kept)
        shape[axis] += before + after
        key[axis] = range(max(before, 0), max(before, 0) + kept)
    return overwrite(x.new_full(shape, value), x, key=tuple(key))


@composite()
def _pad(x: Tensor, *, pad: Shape, mode: str) -> Tensor:
    for axis, before, after in _sides(x, pad):
        size = x.shape[axis]
        start, kept = max(-before, 0), size + min(before, 0) + min(after, 0)
        most = {"reflect": size - 1, "circular": kept}.get(mode, math.inf)
        if max(before, after, 0) > most or min(size, size + before + after) < 1:
            raise ShapeError(
                f"pad: dimension {axis} of shape {list(x.shape)} is too small for {mode} padding "
                f"of ({before}, {after})."
            )
        positions = np.arange(-before, size + after)
        if mode == "reflect":
            positions = most - abs(most - abs(positions))
        elif mode == "circular":
            positions = start + (positions - start) % kept
        x = _take(x, axis, positions)
    return x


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


def _taps(old: int, new: int, step: float, mode: str, corners: bool) -> list[tuple[Array, Array]]:
    """Pairs of positions and weights, whose weighted sum makes `new` elements out of `old`."""
    outputs = np.arange(new)
    centres = np.linspace(0, old - 1, new) if corners else (outputs + 0.5) * step - 0.5
    if mode == "bicubic":
        nearby = [np.floor(centres) + tap for tap in (-1, 0, 1, 2)]
        return [(positions, _cubic(abs(positions - centres))) for positions in nearby]
    below, fraction = np.divmod(centres, 1)
    return [(below, 1 - fraction), (below + 1, fraction)]


def _nearest_positions(new: int, step: float, exact: bool = False) -> Array:
    # In float32, because its rounding decides ties as PyTorch does.
    outputs = np.arange(new, dtype=np.float32)
    return np.floor((outputs + 0.5 if exact else outputs) * np.float32(step))


def _repeats(positions: Array, old: int) -> bool:
    """Whether `positions` takes each of `old` elements equally often."""
    new = len(positions)
    return new % old == 0 and (positions == np.arange(new) // (new // old)).all()


def _nearest(x: Tensor, axis: int, new: int, step: float, exact: bool) -> Tensor:
    old, positions = x.shape[axis], _nearest_positions(new, step, exact)
    if not _repeats(positions, old):
        return _take(x, axis, positions)
    # Plain repeats need no gather, and their gradient is a sum and no scatter.
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return x.unsqueeze(axis + 1).expand(*before, old, new // old, *after).flatten(axis, axis + 1)


def _is_ambiguous(old: Shape, sizes: Shape, steps: tuple[float, ...], mode: str) -> bool:
    """Whether some of PyTorch's kernels use the fraction of the factor, and others drop it."""
    if mode == "bicubic":
        return sizes == old and any(step != 1 for step in steps)
    return mode == "nearest" and any(
        new in (n, 2 * n) and not _repeats(_nearest_positions(new, step), n)
        for n, new, step in zip(old, sizes, steps, strict=True)
    )


def _area(x: Tensor, axis: int, new: int) -> Tensor:
    """The means of windows, each read at the width of the widest and then masked."""
    old, outputs = x.shape[axis], np.arange(new)
    first, stop = outputs * old // new, -(-(outputs + 1) * old // new)
    positions = first[:, None] + np.arange((stop - first).max())
    inside = _along(x, axis, (positions < stop[:, None]).ravel())
    windows = where(inside, _take(x, axis, positions.ravel()), 0).unflatten(axis, positions.shape)
    return windows.sum(axis + 1) / _along(x, axis, (stop - first).astype(x.dtype.numpy))


@composite()
def _interpolate(
    x: Tensor, *, sizes: Shape, steps: tuple[float, ...], mode: str, corners: bool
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
        elif new != y.shape[axis] or (mode == "bicubic" and step != 1):
            first, *others = (
                _take(y, axis, positions) * _along(y, axis, weights.astype(y.dtype.numpy))
                for positions, weights in _taps(y.shape[axis], new, step, mode, corners)
            )
            y = sum(others, first)
    return y.to(x.dtype)


@composite()
def _filter(x: Tensor, *, sizes: Shape, steps: tuple[float, ...], mode: str) -> Tensor:
    """Resample with as many taps as the scale asks for."""
    y = widened(x)
    for axis, (new, step) in enumerate(zip(sizes, steps, strict=True), 2):
        old = y.shape[axis]
        if mode == "inter-area":
            positions, weights = overlaps(old, new, step, shrinking=min(steps) >= 1)
        elif new == old:
            continue
        else:
            positions, weights = antialiased(old, new, step, mode)
        factors = _along(y, axis, weights.ravel().astype(y.dtype.numpy))
        terms = where(factors == 0, 0, _take(y, axis, positions.ravel())) * factors
        y = terms.unflatten(axis, positions.shape).sum(axis)
    return y.to(x.dtype)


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
        sizes = tuple(math.floor(n * factor) for n, factor in zip(old, factors, strict=True))
    else:
        sizes = as_ints("interpolate", (_for_each_axis("size", size, input),))
    if min(*old, *sizes) < 1:
        raise ShapeError(f"interpolate: expected positive sizes, but got {old} and {sizes}.")
    if size is None and not recompute_scale_factor:
        steps = tuple(1 / factor for factor in factors)
    else:
        steps = tuple(n / new for n, new in zip(old, sizes, strict=True))
    if antialias or mode == "inter-area":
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
