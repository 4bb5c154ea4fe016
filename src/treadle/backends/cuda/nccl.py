"""Exchanges between the GPUs of several processes. They join the work on the default stream."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, final

from treadle.backends.cuda.gpu import Gpu
from treadle.ir.types import Array

_DEFAULT_STREAM = 0


@final
class Communicator:
    """All ranks make theirs together. `gather` gives each the Python objects of all of them."""

    def __init__(
        self, gpu: Gpu, rank: int, machine: int, gather: Callable[[Any], list[Any]]
    ) -> None:
        # CuPy loads NCCL only when this module is imported.
        self.gpu, self._nccl = gpu, importlib.import_module("cupy.cuda.nccl")
        gpu.enter()
        # NCCL waits for every rank, so what one of them lacks, all have to learn first.
        if not all(gather(self._nccl.available)):
            raise RuntimeError(
                "Fabric: several GPUs need NCCL, which CuPy cannot load on every rank. Install it: "
                "pip install nvidia-nccl-cu13"
            )
        places = gather((machine, gpu.xp.cuda.Device(gpu.index).pci_bus_id))
        if len(set(places)) < len(places):
            raise RuntimeError(
                f"Fabric: expected a GPU for each of the {len(places)} processes, but they share "
                f"{len(set(places))}. Start fewer, or look at CUDA_VISIBLE_DEVICES."
            )
        self.size = len(places)
        meeting = gather(None if rank else self._nccl.get_unique_id())[0]
        self._handle = self._nccl.NcclCommunicator(self.size, meeting, rank)

    def reduce(self, array: Array, operation: str) -> Array:
        """The elementwise "sum", "max" or "min" over the ranks."""
        names = (array.dtype.name, operation)
        dtype, how = (getattr(self._nccl, f"NCCL_{name.upper()}") for name in names)
        result = self.gpu.empty(array.shape, array.dtype)
        return self._exchange(self._handle.allReduce, array, result, array.size, dtype, how)

    def stack(self, array: Array) -> Array:
        """The arrays of all ranks along a new first axis. As bytes, any dtype can travel."""
        result, as_bytes = (
            self.gpu.empty((self.size, *array.shape), array.dtype),
            self._nccl.NCCL_UINT8,
        )
        return self._exchange(self._handle.allGather, array, result, array.nbytes, as_bytes)

    def _exchange(
        self, call: Callable[..., None], array: Array, result: Array, *rest: int
    ) -> Array:
        if array.size:
            source = self.gpu.xp.ascontiguousarray(array)
            call(*self.gpu.addresses([source, result]), *rest, _DEFAULT_STREAM)
        return result

    def close(self) -> None:
        """All ranks call it, while CUDA and MPI still work."""
        self.gpu.synchronize()
        self._handle.destroy()
