"""The samples of one shape as points, and float64 products with them in bounded memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import final

import numpy as np

from treadle.backends.base import Device
from treadle.core.fused import Fused
from treadle.core.tensor import Tensor
from treadle.ir.types import Array
from treadle.ops.exchange import from_numpy

#: The most elements in a temporary array, unless a single row needs more.
BLOCK = 1 << 24


def blocks(count: int, width: int, share: int = 1) -> Iterator[slice]:
    """Slices of `count` rows of `width` elements, each within a `share`-th of a block."""
    step = max(1, BLOCK // share // width)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


@Fused
def _add_products(total: Tensor, rows: Tensor, points: Tensor, centre: Tensor) -> None:
    total += (rows.double() - centre) @ (points.double() - centre).T


@Fused
def _combine(weights: Tensor, points: Tensor, centre: Tensor) -> Tensor:
    return (weights @ (points.double() - centre)).float()


@final
class Cloud:
    """`points` is `[N, d]`. Products are taken about its mean, so an offset costs no digits."""

    def __init__(self, points: Array, device: Device) -> None:
        self.points = points
        self.count, self.size = points.shape
        centre = points.mean(0, dtype=np.float64)
        #: The squared distance of each point from the mean.
        parts = blocks(self.count, self.size, share=64)
        self.norms = np.concatenate([squared_distances(points[rows], centre) for rows in parts])
        #: A generous estimate of the error in a product of two points, relative to their norms.
        self.rounding = (8 + math.sqrt(self.size)) * float(np.finfo(np.float64).eps)
        self._points, self._centre = from_numpy(points).to(device), from_numpy(centre).to(device)

    @property
    def is_small(self) -> bool:
        """Whether all of its Gram matrix fits in a block."""
        return self.count**2 <= BLOCK

    def gram(self, rows: slice) -> Array:
        """`[rows, N]`: inner products of the centred points."""
        return self._whole_gram[rows] if self.is_small else self._products(rows)

    @functools.cached_property
    def _whole_gram(self) -> Array:
        return self._products(slice(None))

    def _products(self, rows: slice) -> Array:
        chosen = self._points[rows]
        total = self._centre.new_zeros(len(chosen), self.count)
        for part in blocks(self.size, self.count):
            _add_products(total, chosen[:, part], self._points[:, part], self._centre[part])
        return total.cpu().numpy()

    def combine(self, weights: Array) -> Array:
        """`[n, N] -> [n, d]`: linear combinations of the centred points, rounded to float32."""
        factors = from_numpy(weights).to(self._points.device)
        parts = [
            _combine(factors, self._points[:, part], self._centre[part]).cpu().numpy()
            for part in blocks(self.size, self.count)
        ]
        return parts[0] if len(parts) == 1 else np.hstack(parts)


def squared_distances(points: Array, origin: Array) -> Array:
    """`[n, d], [d] -> [n]`, from differences in float64."""
    offsets = np.subtract(points, origin, dtype=np.float64)
    return np.einsum("nd,nd->n", offsets, offsets)
