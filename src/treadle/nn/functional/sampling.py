"""Reading images at positions that are themselves tensors, as spatial transformers and flows do.

A position has the coordinates (x, y) or (x, y, z), each from -1 to 1 across the image.
`align_corners` puts those ends at the centres of the outer pixels, and not at their edges.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.primitives.indexing import gather
from treadle.ir.types import Shape, ShapeError
from treadle.nn.functional.activations import clipped
from treadle.nn.functional.common import (
    require_choice,
    require_dtype_of,
    require_floating,
    require_tensors,
)
from treadle.nn.functional.filters import cubic_far, cubic_near
from treadle.ops.arguments import as_ints
from treadle.ops.creation import arange
from treadle.ops.declaration import function
from treadle.ops.elementwise import where
from treadle.ops.joining import stack
from treadle.ops.promotion import widened

MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")


class _Tap(NamedTuple):
    """One of the pixels along an axis that go into each sample."""

    place: Tensor
    weight: Tensor
    inside: Tensor


def _padded(x: Tensor, size: int, padding: str, corners: bool) -> Tensor:
    """The place within the image that has the value of `x`."""
    if padding == "reflection" and size > 1:
        start, span = (0.0, size - 1) if corners else (-0.5, size)
        phase = (x - start).abs() % (2 * span)
        x = start + where(phase < span, phase, 2 * span - phase)
    return x if padding == "zeros" else clipped(x, 0, size - 1)


def _taps(coordinate: Tensor, size: int, mode: str, padding: str, corners: bool) -> list[_Tap]:
    x = (coordinate + 1) / 2 * (size - 1) if corners else ((coordinate + 1) * size - 1) / 2
    if padding == "zeros":
        x = clipped(x, -3, size + 2)  # so that an infinite position has finite weights
    if mode != "bicubic":
        x = _padded(x, size, padding, corners)
    below = x.detach().floor()
    t = x - below
    if mode == "nearest":
        places, weights = [x.detach().round()], [1 + 0 * t]  # which gives the grid zero gradients
    elif mode == "bilinear":
        places, weights = [below, below + 1], [1 - t, t]
    else:
        places = [_padded(below + step, size, padding, corners) for step in (-1, 0, 1, 2)]
        weights = [cubic_far(1 + t), cubic_near(t), cubic_near(1 - t), cubic_far(2 - t)]
    insides = [(place >= 0) & (place < size) for place in places]
    return [
        _Tap(where(inside, place, 0).long(), weight, inside)
        for place, weight, inside in zip(places, weights, insides, strict=True)
    ]


@composite()
def _grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding: str, corners: bool) -> Tensor:
    # Checks in here run once for each kind of call, not on every call.
    require_floating("grid_sample", input=x, grid=grid)
    require_dtype_of("grid_sample", x, grid=grid)
    require_choice("grid_sample", "mode", mode, MODES)
    require_choice("grid_sample", "padding_mode", padding, PADDINGS)
    image, at = x._shape, grid._shape
    if (
        len(image) not in (4, 5)
        or len(at) != len(image)
        or (at[0], at[-1]) != (image[0], len(image) - 2)
    ):
        raise ShapeError(
            "grid_sample: expected an input [N, C, H, W] and a grid [N, H', W', 2], or the like in "
            f"three dimensions, but got {list(image)} and {list(at)}."
        )
    if 0 in image[2:]:
        raise ShapeError(
            f"grid_sample: expected an image with pixels, but got shape {list(image)}."
        )
    size, pixels = x.shape[2:], widened(x).flatten(2)
    coordinates = widened(grid).flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]
    axes = [_taps(c, n, mode, padding, corners) for c, n in zip(coordinates, size, strict=True)]
    terms = []
    for taps in itertools.product(*axes):
        index, weight, inside = taps[0]
        for tap, n in zip(taps[1:], size[1:], strict=True):
            index, weight, inside = index * n + tap.place, weight * tap.weight, inside & tap.inside
        terms.append(where(inside, gather(pixels, index, axis=2), 0) * weight)
    return functools.reduce(operator.add, terms).unflatten(2, grid.shape[1:-1]).to(x.dtype)


@function(autocast="widen")
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """The values of (N, C, H, W) at the positions (N, H', W', 2); likewise in three dimensions.

    `mode` is "bilinear", "nearest" or "bicubic". Outside the image are "zeros", its "border" or its
    "reflection".
    """
    require_tensors("grid_sample", grid=grid)
    return _grid_sample(input, grid, mode=mode, padding=padding_mode, corners=bool(align_corners))


@composite()
def _affine_grid(theta: Tensor, *, size: Shape, corners: bool) -> Tensor:
    wide, coordinates = widened(theta), []
    for axis, n in enumerate(reversed(size)):
        twice = 2 * arange(n, dtype=wide.dtype, device=wide.device) - (n - 1)
        line = twice / (n - 1 if corners and n > 1 else n)
        coordinates.append(line.view(n, *[1] * axis).expand(size))
    points = stack([*coordinates, wide.new_ones(size)]).view(-1, math.prod(size))
    return (wide @ points).mT.unflatten(1, size).to(theta.dtype)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The positions of the pixels of images of `size` (N, C, H, W), moved by `theta` (N, 2, 3).

    In three dimensions `theta` is (N, 3, 4). The result is a grid for `grid_sample`.
    """
    require_floating("affine_grid", theta=theta)
    size = as_ints("affine_grid", (size,))
    spatial = len(size) - 2
    if spatial not in (2, 3) or theta.shape != (size[0], spatial, spatial + 1) or min(size) < 1:
        raise ShapeError(
            "affine_grid: expected matrices [N, 2, 3] and a positive size [N, C, H, W], or the "
            f"like in three dimensions, but got {list(theta.shape)} and {list(size)}."
        )
    return _affine_grid(theta, size=size[2:], corners=bool(align_corners))
