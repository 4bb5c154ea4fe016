"""The top eigenpairs of the weighted covariance of each sample's neighbours.

With the neighbours less their weighted mean, times the roots of their weights, as the rows of `A`,
the covariance is `A^T A`. The Gram matrix `A A^T` is only `[k, k]` and has the same eigenvalues
`L`. Each of its eigenvectors `u` gives one of the covariance, `u A / sqrt(L)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import final

import numpy as np

from treadle.flow.cloud import Cloud, blocks
from treadle.flow.neighbours import nearest
from treadle.flow.settings import Settings
from treadle.ir.types import Array

#: An eigenvalue under this share of the largest is taken for rounding error, and becomes zero.
_NEGLIGIBLE = 1e-9
#: A thread takes this fraction of a block at a time, which its cache can hold.
_TASKS_PER_BLOCK = 128


@final
class Geometry:
    """Finds the neighbours at once, and then the eigenpairs block by block."""

    def __init__(
        self, cloud: Cloud, settings: Settings, pool: Executor, advance: Callable[[int], None]
    ) -> None:
        self._cloud, self._pool, self._rank = cloud, pool, settings.d_cdc
        self._k = min(settings.k_neighbors, cloud.count - 1)
        self._neighbours, self._squares = nearest(cloud, self._k, advance)
        self._bandwidths = np.sqrt(self._squares[:, min(settings.k_bandwidth, self._k) - 1])
        spacing = self._squares[:, 0] / 9
        self._scales = settings.gamma * np.minimum(spacing, np.percentile(spacing, 90))
        self.duplicates = int(np.count_nonzero(self._squares[:, 0] == 0))

    def eigenpairs(self) -> Iterator[tuple[Array, Array]]:
        """`V [n, r, d]` and the rescaled `L [n, r]` in float32, a block of samples at a time."""
        cloud = self._cloud
        shares_gram = cloud.is_small and cloud.size > self._k
        width = self._rank * max(cloud.size, cloud.count if shares_gram else 0)
        for rows in blocks(cloud.count, width, share=2):
            samples = np.arange(rows.start, rows.stop)
            vectors, values = (self._from_gram if shares_gram else self._from_points)(samples)
            ratios = _divided(values, values[:, :1])
            values = (self._scales[rows, None] * ratios).astype(np.float32)
            vectors[values == 0] = 0
            yield vectors, values

    def _weights(self, samples: Array) -> Array:
        """`[n, k]`. A neighbour with a bandwidth of zero has no weight, as in the limit."""
        widths = self._bandwidths[samples, None] * self._bandwidths[self._neighbours[samples]]
        exponents = np.where(widths > 0, _divided(self._squares[samples], widths), np.inf)
        least = np.nan_to_num(exponents.min(1, keepdims=True), posinf=0)
        weights = np.exp(least - exponents)
        return _divided(weights, weights.sum(1, keepdims=True))

    def _in_parallel(self, work: Callable[[slice], None], count: int, width: int) -> None:
        list(self._pool.map(work, blocks(count, width, _TASKS_PER_BLOCK)))

    def _from_gram(self, samples: Array) -> tuple[Array, Array]:
        """Cut each small Gram matrix out of the group's, and make all vectors in one product."""
        cloud, gram = self._cloud, self._cloud.gram(slice(None))
        neighbours, weights = self._neighbours[samples], self._weights(samples)
        values = np.zeros((len(samples), self._rank))
        factors = np.zeros((len(samples), self._rank, cloud.count))

        def work(part: slice) -> None:
            near = neighbours[part]
            products = gram.take(near[:, :, None] * cloud.count + near[:, None, :])
            mixtures, values[part] = _mixtures(products, weights[part], self._rank)
            np.put_along_axis(factors[part], near[:, None, :], mixtures, axis=2)

        self._in_parallel(work, len(samples), self._k**2)
        vectors = cloud.combine(factors.reshape(-1, cloud.count)).reshape(*values.shape, -1)
        # A neighbourhood that is tiny beside its distance from the group's mean drowns in rounding.
        errors = cloud.rounding * (weights * cloud.norms[neighbours]).sum(1)
        drowned = (errors > _NEGLIGIBLE * values[:, 0]) & (self._scales[samples] > 0)
        vectors[drowned], values[drowned] = self._from_points(samples[drowned])
        return vectors, values

    def _from_points(self, samples: Array) -> tuple[Array, Array]:
        """Gather each neighbourhood, and solve the smaller of its two eigenproblems."""
        points, size = self._cloud.points, self._cloud.size
        values = np.zeros((len(samples), self._rank))
        vectors = np.zeros((len(samples), self._rank, size), np.float32)

        def work(part: slice) -> None:
            near, weights = self._neighbours[samples[part]], self._weights(samples[part])
            # The heaviest neighbour is near the weighted mean, however uneven the weights are.
            heaviest = np.take_along_axis(near, weights.argmax(1, keepdims=True), axis=1)
            offsets = points[near] - points[heaviest].astype(np.float64)
            if size > self._k:
                mixtures, values[part] = _mixtures(offsets @ offsets.mT, weights, self._rank)
                vectors[part] = mixtures @ offsets
            else:
                offsets -= weights[:, None, :] @ offsets
                offsets *= np.sqrt(weights)[:, :, None]
                vectors[part], values[part] = _top_eigenpairs(offsets.mT @ offsets, self._rank)

        self._in_parallel(work, len(samples), self._k * size)
        return vectors, values


def _mixtures(products: Array, weights: Array, rank: int) -> tuple[Array, Array]:
    """The eigenvectors as combinations `[n, r, k]` of the neighbours, and the eigenvalues.

    `products` is `[n, k, k]`: inner products of the neighbours about any origin. It is overwritten.
    """
    weights = weights[:, None, :]
    roots = np.sqrt(weights)
    products -= weights @ products
    products -= products @ weights.mT
    products *= roots
    products *= roots.mT
    vectors, values = _top_eigenpairs(products, rank)
    mixtures = _divided(vectors * roots, np.sqrt(values)[:, :, None])
    return mixtures - mixtures.sum(2, keepdims=True) * weights, values


def _top_eigenpairs(matrices: Array, rank: int) -> tuple[Array, Array]:
    """`[n, m, m] -> [n, rank, m], [n, rank]`, largest first and padded with zeros."""
    count, size, _ = matrices.shape
    vectors, values = np.zeros((count, rank, size)), np.zeros((count, rank))
    ascending, columns = np.linalg.eigh(matrices)
    values[:, :size] = ascending[:, ::-1][:, :rank]
    vectors[:, :size] = columns.mT[:, ::-1][:, :rank]
    values[values <= _NEGLIGIBLE * values[:, :1]] = 0
    return vectors, values


def _divided(x: Array, y: Array) -> Array:
    """`x / y`, and zero where `y` is."""
    return np.divide(x, y, out=np.zeros_like(x), where=y != 0)
