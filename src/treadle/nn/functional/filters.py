"""The weights with which resampling mixes neighbouring elements of one axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.ir.types import Array


def cubic_near(distance: Any, a: float = -0.75) -> Any:
    """Keys's convolution kernel, for distances up to 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Any, a: float = -0.75) -> Any:
    """Keys's convolution kernel, for distances from 1 to 2."""
    return a * (((distance - 5) * distance + 8) * distance - 4)


#: For each mode that can antialias, the radius of its filter and its value within that.
LOW_PASSES: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda d: 1 - d),
    "bicubic": (2, lambda d: np.where(d < 1, cubic_near(d, -0.5), cubic_far(d, -0.5))),
    "lanczos": (3, lambda d: np.sinc(d) * np.sinc(d / 3)),
}


def antialiased(old: int, new: int, step: float, mode: str) -> tuple[Array, Array]:
    """Positions and weights, both (taps, new), of a filter that widens as the image shrinks."""
    radius, shape = LOW_PASSES[mode]
    stretch, centres = max(step, 1), (np.arange(new) + 0.5) * step
    first = np.floor(centres - radius * stretch + 0.5)
    positions = first + np.arange(np.ceil(2 * radius * stretch))[:, None]
    distances = abs(positions + 0.5 - centres) / stretch
    counted = (distances < radius) & (positions >= 0) & (positions < old)
    weights = np.where(counted, shape(distances), 0)
    return positions, weights / weights.sum(0)


def overlaps(old: int, new: int, step: float, shrinking: bool) -> tuple[Array, Array]:
    """As `antialiased`, for OpenCV's INTER_AREA: how much of each old element a new one covers.

    Unless all axes are `shrinking`, that is only estimated, from two elements.
    """
    starts = np.arange(new) * step
    first = np.floor(starts)
    if not shrinking:
        second = np.maximum(np.arange(1, new + 1) - (first + 1) / step, 0) % 1
        return np.stack([first, first + 1]), np.stack([1 - second, second])
    positions = first + np.arange(np.ceil(step) + 1)[:, None]
    ends = np.minimum(starts + step, old)
    weights = (np.minimum(positions + 1, ends) - np.maximum(positions, starts)).clip(0)
    return positions, weights / weights.sum(0)
