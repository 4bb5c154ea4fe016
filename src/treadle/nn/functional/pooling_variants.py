"""What is built on max and average pooling: power means, random strides, and undoing a maximum."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle.core.tensor import Tensor
from treadle.ir.types import ShapeError
from treadle.nn.functional import pooling
from treadle.nn.functional.common import require_floating, require_integers, require_shape
from treadle.nn.functional.windows import Sizes, batched, batched_like, per_axis
from treadle.ops.creation import arange
from treadle.ops.declaration import named
from treadle.ops.elementwise import where
from treadle.ops.random import rand

_MAXIMA = {1: pooling.max_pool1d, 2: pooling.max_pool2d, 3: pooling.max_pool3d}
_MEANS = {1: pooling.avg_pool1d, 2: pooling.avg_pool2d, 3: pooling.avg_pool3d}


def _lp_pool(spatial: int) -> Callable[..., Tensor]:
    name = f"lp_pool{spatial}d"

    def function(
        input: Tensor,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
    ) -> Tensor:
        require_floating(name, input=input)
        if norm_type == 0:
            raise ValueError(f"{name}: expected a norm_type that is not zero.")
        if math.isinf(norm_type):
            sign = math.copysign(1, norm_type)
            return sign * _MAXIMA[spatial](sign * input.abs(), kernel_size, stride, 0, 1, ceil_mode)
        area = math.prod(per_axis(name, "kernel_size", kernel_size, spatial))
        total = area * _MEANS[spatial](input**norm_type, kernel_size, stride, 0, ceil_mode)
        # A window of zeros gets no gradient, where the root has an infinite one.
        return where(total == 0, 0, total) ** (1 / norm_type)

    return named(function, name, "`sum(x ** p) ** (1 / p)` over each window, for `p = norm_type`.")


def _max_unpool(spatial: int) -> Callable[..., Tensor]:
    name = f"max_unpool{spatial}d"

    def function(
        input: Tensor,
        indices: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        x = batched(name, input, spatial)
        require_integers(name, "indices", indices)
        require_shape(name, input.shape, indices=indices)
        kernel = per_axis(name, "kernel_size", kernel_size, spatial)
        steps = per_axis(name, "stride", stride or kernel, spatial)
        pads = per_axis(name, "padding", padding, spatial, 0)
        sliding = zip(x.shape[2:], kernel, steps, pads, strict=True)
        size = usual = [(n - 1) * step + k - 2 * pad for n, k, step, pad in sliding]
        if output_size is not None:
            size = list(per_axis(name, "output_size", output_size[-spatial:], spatial))
            if any(abs(n - m) >= step for n, m, step in zip(size, usual, steps, strict=True)):
                raise ShapeError(
                    f"{name}: expected an output_size less than a stride from {usual}, but got "
                    f"{list(output_size)}."
                )
        places = indices.long().reshape(x.shape).flatten(2)
        out = x.new_zeros(*x.shape[:2], math.prod(size)).scatter(2, places, x.flatten(2))
        return batched_like(input, out.unflatten(2, size))

    doc = f"Zeros, with `input` at the `indices` that `max_pool{spatial}d` gave."
    return named(function, name, doc)


def _random_windows(shift: Tensor, size: int, kernel: int, count: int) -> Tensor:
    """The elements of `count` windows in a row, whose starts are evenly spread and then rounded."""
    numbers = arange(count, device=shift.device)
    step, shift = (size - kernel) / max(count - 1, 1), shift.unsqueeze(-1)
    starts = ((numbers + shift) * step).long() - (shift * step).long()
    starts = where(numbers == count - 1, size - kernel, starts)
    return (starts.unsqueeze(-1) + arange(kernel, device=shift.device)).flatten(-2)


def _fractional_max_pool(spatial: int) -> Callable[..., Any]:
    name = f"fractional_max_pool{spatial}d"

    def function(
        input: Tensor,
        kernel_size: Sizes,
        output_size: Sizes | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> Any:
        x = batched(name, input, spatial)
        require_floating(name, input=x)
        size, kernel = x.shape[2:], per_axis(name, "kernel_size", kernel_size, spatial)
        if output_size is None:
            if output_ratio is None:
                raise ValueError(f"{name}: expected an output_size or an output_ratio.")
            ratios = (
                output_ratio if isinstance(output_ratio, Sequence) else [output_ratio] * spatial
            )
            output_size = [int(n * ratio) for n, ratio in zip(size, ratios, strict=True)]
        counts = per_axis(name, "output_size", output_size, spatial)
        if any(count + k - 1 > n for count, k, n in zip(counts, kernel, size, strict=True)):
            raise ShapeError(
                f"{name}: {list(counts)} windows of {list(kernel)} do not fit into {list(size)}."
            )
        if _random_samples is None:
            _random_samples = rand(*x.shape[:2], spatial, dtype=x.dtype.compute, device=x.device)
        # PyTorch's order of the axes: (W, H), but (D, H, W).
        shifts = _random_samples[: len(x)].unbind(2)[:: -1 if spatial == 2 else 1]
        places = x.new_zeros(x.shape[:2]).long()
        for axis, (shift, n, k, count) in enumerate(zip(shifts, size, kernel, counts, strict=True)):
            along = _random_windows(shift, n, k, count).unflatten(2, (*[1] * axis, count * k))
            places = places.unsqueeze(-1) * n + along
        tiled = x.flatten(2).gather(2, places.flatten(2)).view(places.shape)
        out, taps = _MAXIMA[spatial](tiled, kernel, return_indices=True)
        if not return_indices:
            return batched_like(input, out)
        indices = places.flatten(2).gather(2, taps.flatten(2)).view(out.shape)
        return batched_like(input, out), batched_like(input, indices)

    doc = "Maxima of windows whose strides vary at random, so that the size need not divide."
    return named(function, name, doc)


def _with_indices(pool: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    position = pool.__code__.co_varnames.index("return_indices")

    def function(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if len(args) > position:
            return pool(*args[:position], True, *args[position + 1 :], **kwargs)
        return pool(*args, **kwargs | {"return_indices": True})

    doc = f"`{pool.__name__}` with `return_indices=True`."
    return named(function, f"{pool.__name__}_with_indices", doc)


lp_pool1d, lp_pool2d, lp_pool3d = map(_lp_pool, (1, 2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, (1, 2, 3))
fractional_max_pool2d, fractional_max_pool3d = map(_fractional_max_pool, (2, 3))
max_pool1d_with_indices = _with_indices(pooling.max_pool1d)
max_pool2d_with_indices = _with_indices(pooling.max_pool2d)
max_pool3d_with_indices = _with_indices(pooling.max_pool3d)
adaptive_max_pool1d_with_indices = _with_indices(pooling.adaptive_max_pool1d)
adaptive_max_pool2d_with_indices = _with_indices(pooling.adaptive_max_pool2d)
adaptive_max_pool3d_with_indices = _with_indices(pooling.adaptive_max_pool3d)
fractional_max_pool2d_with_indices = _with_indices(fractional_max_pool2d)
fractional_max_pool3d_with_indices = _with_indices(fractional_max_pool3d)
