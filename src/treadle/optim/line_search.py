"""A search along a line for a step that meets the strong Wolfe conditions.

It follows algorithms 3.5 and 3.6 of Nocedal and Wright, "Numerical Optimization", with PyTorch's
constants and safeguards so that both try the same steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from treadle.core.tensor import Tensor

_DECREASE = 1e-4
_CURVATURE = 0.9
_RESOLUTION = 1e-9


class Point(NamedTuple):
    """The objective after a step of some `length`; `slope` is its derivative along the line."""

    length: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: Point, b: Point, least: float, most: float) -> float:
    """Where the cubic through `a` and `b` is lowest, within bounds. Failing that, their middle."""
    if a.length != b.length:
        a, b = (a, b) if a.length < b.length else (b, a)
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
        square = bend * bend - a.slope * b.slope
        root = math.sqrt(square) if square >= 0 else math.nan
        if divisor := b.slope - a.slope + 2 * root:
            best = b.length - (b.length - a.length) * (b.slope + root - bend) / divisor
            if not math.isnan(best):
                return min(max(best, least), most)
    return (least + most) / 2


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, length: float, reach: float, budget: int
) -> Point:
    """The point to move to, after trying `length` and at most `budget` more steps.

    `reach` is the largest element of the direction. A loss that is not finite counts as too high.
    """

    def low_enough(point: Point) -> bool:
        return point.loss <= start.loss + _DECREASE * point.length * start.slope

    def flat_enough(point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    # Go further and further, until two points enclose a good one.
    before, point, tries = start, probe(length), 0
    while tries < budget:
        if not low_enough(point) or (tries > 1 and point.loss >= before.loss):
            break
        if flat_enough(point):
            return point
        if point.slope >= 0:
            break
        least = point.length + 0.01 * (point.length - before.length)
        before, point = point, probe(_cubic_minimum(before, point, least, 10 * point.length))
        tries += 1
    else:
        before = start

    # Close in on it, keeping the lowest point so far as one of the ends.
    low, high = (point, before) if point.loss < before.loss else (before, point)
    was_near_an_end = False
    for _ in range(tries, budget):
        left, right = sorted((low.length, high.length))
        if (right - left) * reach < _RESOLUTION:
            break
        length, margin = _cubic_minimum(low, high, left, right), 0.1 * (right - left)
        near_an_end = min(right - length, length - left) < margin
        # Steps that hug an end shrink the interval too slowly, so only one in a row may.
        if near_an_end and (was_near_an_end or not left < length < right):
            length, near_an_end = min(max(length, left + margin), right - margin), False
        was_near_an_end = near_an_end

        point = probe(length)
        if not low_enough(point) or point.loss >= low.loss:
            high = point
        elif flat_enough(point):
            return point
        else:
            if point.slope * (high.length - low.length) >= 0:
                high = low
            low = point
    return low
