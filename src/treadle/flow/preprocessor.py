"""`CDCPreprocessor`: take samples, estimate their geometry, and write it to a cache."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from rich.console import Console
from rich.progress import Progress
from threadpoolctl import ThreadpoolController

from treadle.backends.cpu.threads import get_num_threads
from treadle.flow import cache
from treadle.flow.arguments import as_count, as_floats, as_key, as_keys
from treadle.flow.cloud import Cloud
from treadle.flow.geometry import Geometry
from treadle.flow.samples import Group, Samples
from treadle.flow.settings import checked_settings
from treadle.ir.types import Array, ShapeError
from treadle.ops.arguments import DeviceLike, as_backend, as_shape

SMALLEST_GROUP = 5


@dataclass
class Summary:
    """How many samples there were, and how many got no geometry for each reason."""

    samples: int
    groups: int
    in_small_groups: int = 0
    duplicates: int = 0
    #: All of their weight lies on one point, or their scale is zero.
    degenerate: int = 0

    @property
    def without_geometry(self) -> int:
        """How many samples got none, for any reason."""
        return self.in_small_groups + self.duplicates + self.degenerate

    def __str__(self) -> str:
        return (
            f"Samples: {self.samples:,}. Shapes: {self.groups:,}. Without geometry: "
            f"{self.without_geometry:,} ({self.in_small_groups:,} in groups under "
            f"{SMALLEST_GROUP}, {self.duplicates:,} with a duplicate, {self.degenerate:,} "
            "degenerate)."
        )


@final
class CDCPreprocessor:
    """Estimates the directions in which the data extends around each sample.

    Args:
        k_neighbors: how many nearest samples of the same shape make a neighbourhood.
        k_bandwidth: which neighbour's distance is the width of the kernel that weights them.
        d_cdc: how many eigenpairs of their covariance are kept.
        gamma: scales the eigenvalues, and so the variance of the added noise.
        device: where products with a whole group run. Eigenproblems are solved on the CPU.
    """

    def __init__(
        self,
        k_neighbors: int = 256,
        k_bandwidth: int = 8,
        d_cdc: int = 8,
        gamma: float = 1.0,
        device: DeviceLike = "cpu",
    ) -> None:
        self.settings = checked_settings(k_neighbors, k_bandwidth, d_cdc, gamma)
        self.device = as_backend(device).device
        self._samples = Samples()
        self._next_index = 0

    def __len__(self) -> int:
        return len(self._samples.keys)

    def add_latent(
        self,
        latent: Any,
        global_idx: int,
        shape: Sequence[int] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Copy one sample, a tensor or an array. `shape` is its shape if it comes flattened.

        Its key is `metadata["image_key"]`, or `global_idx` if there is no metadata.
        """
        name = "add_latent"
        index = as_count(name, "global_idx", global_idx, least=0)
        if metadata is not None and not (isinstance(metadata, Mapping) and "image_key" in metadata):
            raise ValueError(f"{name}: expected an 'image_key' in metadata, but got {metadata!r}.")
        key = as_key(name, index if metadata is None else metadata["image_key"])
        array = as_floats(name, latent)
        sizes = array.shape if shape is None else as_shape(name, [shape])
        if array.size != math.prod(sizes) or (array.ndim > 1 and array.shape != sizes):
            raise ShapeError(
                f"{name}: expected the latent {key!r} to have the shape {list(sizes)}, or that "
                f"flattened, but got {list(array.shape)}."
            )
        self._add(name, array.reshape(1, *sizes), index, [key])

    def add_latents(self, latents: Any, keys: Iterable[str | int] | None = None) -> None:
        """Copy the samples `[n, ...]`. Their global indices continue from the highest so far.

        Without `keys`, those indices are the keys.
        """
        name, first = "add_latents", self._next_index
        array = as_floats(name, latents)
        if array.ndim == 0:
            raise ShapeError(f"{name}: expected samples along a first dimension, but got a scalar.")
        names = as_keys(name, range(first, first + len(array)) if keys is None else keys)
        if len(names) != len(array):
            raise ValueError(f"{name}: expected {len(array)} keys, but got {len(names)}.")
        self._add(name, array, first, names)

    def _add(self, operation: str, latents: Array, first: int, keys: list[str]) -> None:
        self._samples.add(operation, latents, list(range(first, first + len(keys))), keys)
        self._next_index = max(self._next_index, first + len(keys))

    def is_current(self, path: str | os.PathLike[str]) -> bool:
        """Whether a cache at `path` was made from exactly these samples and settings."""
        if not os.path.exists(path):
            return False
        with cache.GammaBDataset(path) as found:
            same_data = found.fingerprint == self._samples.fingerprint()
            return same_data and found.settings == self.settings

    def compute_all(self, save_path: str | os.PathLike[str], *, progress: bool = True) -> Summary:
        """Estimate the geometry and stream it into a cache that atomically replaces `save_path`.

        With `progress`, a bar and then the summary appear on standard error.
        """
        if not len(self):
            raise ValueError("compute_all: there are no samples. Call add_latent first.")
        groups = dict(sorted(self._samples.groups.items()))
        keys = {shape: [self._samples.keys[i] for i in groups[shape].indices] for shape in groups}
        contents = cache.Contents(self.settings, self._samples.fingerprint(), keys)
        summary = Summary(len(self), len(groups))
        one_blas_thread = functools.partial(ThreadpoolController().limit, limits=1, user_api="blas")
        console = Console(stderr=True, quiet=not progress)
        with (
            Progress(console=console, disable=not progress) as bar,
            # Small eigenproblems go faster side by side than each on all of the BLAS's threads.
            # Some libraries have that limit for the process, and others for each thread.
            one_blas_thread(),
            ThreadPoolExecutor(get_num_threads(), initializer=one_blas_thread) as pool,
        ):
            # Each sample counts once for its neighbours, and once for its eigenpairs.
            task = bar.add_task("Estimating the geometry", total=2 * len(self))
            advance = functools.partial(bar.advance, task)
            estimates = (self._estimate(x, summary, pool, advance) for x in groups.values())
            cache.write(save_path, contents, estimates)
        console.print(str(summary), soft_wrap=True)
        return summary

    def _estimate(
        self, group: Group, summary: Summary, pool: Executor, advance: Callable[[int], None]
    ) -> Iterator[tuple[Array, Array]]:
        points = group.points()
        count, size = points.shape
        if count < SMALLEST_GROUP:
            summary.in_small_groups += count
            vectors = np.zeros((count, self.settings.d_cdc, size), np.float32)
            yield vectors, np.zeros(vectors.shape[:2], np.float32)
            advance(2 * count)
            return
        geometry = Geometry(Cloud(points, self.device), self.settings, pool, advance)
        lacking = 0
        for vectors, values in geometry.eigenpairs():
            lacking += int(np.count_nonzero(values[:, 0] == 0))
            yield vectors, values
            advance(len(values))
        summary.duplicates += geometry.duplicates
        summary.degenerate += lacking - geometry.duplicates
