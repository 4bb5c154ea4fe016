"""The samples that a preprocessor has been given, grouped by shape."""

from __future__ import annotations

import hashlib
import json
from typing import final

import numpy as np

from treadle.ir.types import Array, Shape, ShapeError

#: The squares of distances between larger values might not fit in the cache's float32.
_LARGEST = 1e15


@final
class Group:
    """Samples of one shape."""

    def __init__(self) -> None:
        self._parts: list[Array] = []
        self._indices: list[int] = []

    def add(self, rows: Array, indices: list[int]) -> None:
        self._parts.append(rows)
        self._indices += indices

    @property
    def indices(self) -> list[int]:
        return sorted(self._indices)

    def points(self) -> Array:
        """`[N, d]` in the order of `indices`, so that the order of arrival decides nothing."""
        if len(self._parts) > 1 or self._indices != self.indices:
            self._parts, self._indices = [self._merged()], self.indices
        return self._parts[0]

    def _merged(self) -> Array:
        dtype = np.result_type(*{part.dtype for part in self._parts})
        merged = np.empty((len(self._indices), self._parts[0].shape[1]), dtype)
        places, start = np.searchsorted(self.indices, self._indices), 0
        for part in self._parts:
            merged[places[start : start + len(part)]] = part
            start += len(part)
        return merged


@final
class Samples:
    def __init__(self) -> None:
        self.groups: dict[Shape, Group] = {}
        #: The key of each global index.
        self.keys: dict[int, str] = {}
        self._digests: dict[str, bytes] = {}

    def add(self, operation: str, latents: Array, indices: list[int], keys: list[str]) -> None:
        """Take over `latents [n, ...]`: all of them, or none if one is refused."""
        if not keys:
            return
        shape, rows = latents.shape[1:], latents.reshape(len(keys), -1)
        if rows.size == 0:
            raise ShapeError(f"{operation}: the latent {keys[0]!r} has no elements: {list(shape)}.")
        digests = {}
        for row, index, key in zip(rows, indices, keys, strict=True):
            if key in self._digests or key in digests:
                raise ValueError(f"{operation}: the key {key!r} is repeated. Keys must be unique.")
            if index in self.keys:
                raise ValueError(
                    f"{operation}: the global_idx {index} of {key!r} is repeated: "
                    f"{self.keys[index]!r} has it."
                )
            _check_values(operation, key, row)
            digest = hashlib.sha256(json.dumps([key, shape, row.dtype.name]).encode())
            digest.update(row)
            digests[key] = digest.digest()
        self.groups.setdefault(shape, Group()).add(rows, indices)
        self.keys.update(zip(indices, keys, strict=True))
        self._digests.update(digests)

    def fingerprint(self) -> str:
        """A hash of every key, shape and value, in the order of the global indices."""
        digests = (self._digests[self.keys[index]] for index in sorted(self.keys))
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _check_values(operation: str, key: str, row: Array) -> None:
    largest = np.abs(row).max()
    if not np.isfinite(largest):
        raise ValueError(f"{operation}: the latent {key!r} is not finite: it holds {largest}.")
    if largest > _LARGEST:
        raise ValueError(
            f"{operation}: expected values up to {_LARGEST:g} in size, but the latent {key!r} "
            f"reaches {largest:g}. Rescale the data."
        )
