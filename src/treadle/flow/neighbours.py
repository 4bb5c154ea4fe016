"""Exact nearest neighbours: by inner products, and by differences where those are in doubt."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from treadle.flow.cloud import Cloud, blocks, squared_distances
from treadle.ir.types import Array

#: The relative error that a squared distance may have.
_TOLERANCE = 1e-7


class Neighbours(NamedTuple):
    """Both are `[N, k]`, nearest first. Of equally distant points the earlier comes first."""

    indices: Array
    squares: Array


def nearest(cloud: Cloud, k: int, advance: Callable[[int], None]) -> Neighbours:
    found = Neighbours(np.empty((cloud.count, k), np.intp), np.empty((cloud.count, k)))
    for rows in blocks(cloud.count, cloud.count):
        for i, products in enumerate(cloud.gram(rows), rows.start):
            found.indices[i], found.squares[i] = _nearest_to(cloud, i, products, k)
        advance(rows.stop - rows.start)
    return found


def _nearest_to(cloud: Cloud, i: int, products: Array, k: int) -> tuple[Array, Array]:
    squares = cloud.norms - 2 * products + cloud.norms[i]
    squares[i] = np.inf
    reach = np.partition(squares, k - 1)[k - 1]
    # A point within reach has a norm of at most 2 * (norms[i] + reach).
    error = 4 * cloud.rounding * (cloud.norms[i] + abs(reach))
    candidates = np.flatnonzero(squares <= reach + 2 * error)
    squares = squares[candidates]
    if len(candidates) > k or error >= _TOLERANCE * squares.min():
        squares = _measured(cloud, i, candidates, k)
    order = np.argsort(squares, kind="stable")[:k]
    return candidates[order], squares[order]


def _measured(cloud: Cloud, i: int, candidates: Array, k: int) -> Array:
    squares = np.full(len(candidates), np.inf)
    for part in blocks(len(candidates), cloud.size, share=64):
        squares[part] = squared_distances(cloud.points[candidates[part]], cloud.points[i])
        if np.count_nonzero(squares == 0) >= k:
            break  # Nothing is nearer than a copy, and a blank sample may have thousands.
    return squares
