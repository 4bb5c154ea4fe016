"""The memory that a tensor and its views share."""

from __future__ import annotations

from typing import final

from treadle.backends.base import Backend
from treadle.ir.types import Array, Layout, Shape


@final
class Storage:
    """An array and a count of the writes to it. The array is never replaced.

    `array` is None for a value that exists only in a trace. It is contiguous unless it is lent.
    """

    __slots__ = ("__weakref__", "array", "backend", "lent", "shape", "version", "watched")

    def __init__(self, array: Array, shape: Shape, backend: Backend) -> None:
        self.array = array
        self.shape = shape
        self.backend = backend
        self.version = 0
        #: Whether the array came from outside, as through `from_numpy`, or was handed out. Other
        #: storages may then overlap it.
        self.lent = False
        #: Whether a recording depends on it, so that changes to its tensors bump the epoch.
        self.watched = False

    @property
    def layout(self) -> Layout:
        return Layout.contiguous(self.shape) if self.array is None else Layout.of(self.array)
