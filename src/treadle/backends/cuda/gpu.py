"""The device: its memory, through CuPy, and its kernels. All work goes to the default stream."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

from treadle.backends.base import totals
from treadle.backends.cuda import driver
from treadle.backends.cuda.cubins import Chip, cubins
from treadle.backends.cuda.emit import Module
from treadle.compiler.kernel import Index
from treadle.ir.dtypes import DType
from treadle.ir.types import Array, Layout, Scalar, Shape

#: The oldest that CUDA 13 supports.
_OLDEST_CAPABILITY = 75


class Gpu:
    """All that a program asks of the hardware. The tests put Triton's interpreter in its place."""

    Invocation = driver.Invocation
    Context = driver.Context
    Graph = driver.Graph

    def __init__(self, cupy: Any, index: int) -> None:
        self.xp, self.index = cupy, index
        #: `(shape, NumPy dtype)`
        self.empty: Callable[[Shape, Any], Array] = cupy.ndarray
        device = cupy.cuda.Device(index)
        shared_bytes = device.attributes["MaxSharedMemoryPerBlockOptin"]
        self.chip = Chip(int(device.compute_capability), shared_bytes)
        if self.chip.capability < _OLDEST_CAPABILITY:
            raise RuntimeError(
                f"The device 'cuda' needs compute capability {_OLDEST_CAPABILITY / 10} or more, "
                f"as of a T4 or an RTX 20, but this GPU has {self.chip.capability / 10}."
            )
        #: Whether a kernel can start before the one ahead of it has ended.
        self.overlaps = self.chip.capability >= 90
        #: Call it before all else, since each thread has its own current context.
        self.enter = self.Context(index).enter
        self._functions = weakref.WeakValueDictionary[Module, driver.Function]()
        #: Held while a program runs.
        self.lock = threading.RLock()
        #: The memory that all graphs share, as they run in turn. It is taken out while in use.
        self.spare_scratch: list[Array] = []
        #: The scalar outputs of the last program, with their values, if it reported them.
        self.reported: list[tuple[Array, Scalar]] = []

    def load(self, modules: Sequence[Module]) -> list[driver.Function | None]:
        """None for each that does not fit into the shared memory of a block."""
        with self.lock:
            known = {m: function for m in modules if (function := self._functions.get(m))}
            new = [module for module in dict.fromkeys(modules) if module not in known]
            for module, cubin in zip(new, cubins(new, self.chip), strict=True):
                if cubin is not None:
                    known[module] = self._functions[module] = driver.Function(cubin, module.warps)
        return [known.get(module) for module in modules]

    @staticmethod
    def addresses(arrays: Iterable[Array]) -> list[int]:
        """Zero for those on the host."""
        return [0 if type(x) is np.ndarray else x.data.ptr for x in arrays]

    def synchronize(self) -> None:
        self.enter()
        self.xp.cuda.runtime.deviceSynchronize()

    def pinned(self, nbytes: int) -> Array:
        """Bytes on the host that kernels can reach, at the same address."""
        return np.frombuffer(self.xp.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def view(self, address: int, layout: Layout, dtype: DType) -> Array:
        """An array on memory that somebody else keeps alive."""
        cuda, size = self.xp.cuda, dtype.itemsize
        low, high = (size * end for end in reach(layout))
        memory = cuda.UnownedMemory(address + low, high - low + size, None, self.index)
        first = cuda.MemoryPointer(memory, size * layout.offset - low)
        strides = [size * stride for stride in layout.strides]
        return self.xp.ndarray(layout.shape, dtype.numpy, first, strides)

    def upload(self, address: int, array: Array) -> None:
        """Copy a contiguous array, which may be changed as soon as this returns."""
        totals.uploads += 1
        self.enter()
        source, nbytes = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        driver.api("cuMemcpyHtoDAsync_v2")(c_uint64(address), source, nbytes, None)
        # The driver has taken a copy of ordinary memory by now, but reads pinned memory later.
        if driver.is_pinned(source):
            self.synchronize()

    def from_host(self, array: Array) -> Array:
        self.enter()
        copy = self.empty(array.shape, array.dtype)
        if array.size:
            self.upload(self.addresses([copy])[0], np.asarray(array, order="C"))
        return copy

    def download(self, array: Array) -> Array:
        totals.downloads += 1
        self.enter()
        return array.get()

    def durations(self, calls: Sequence[driver.Invocation]) -> list[float]:
        """Launch each, and return the seconds that it took."""
        events = [self.xp.cuda.Event() for _ in range(len(calls) + 1)]
        events[0].record()
        for call, event in zip(calls, events[1:], strict=True):
            call.launch()
            event.record()
        events[-1].synchronize()
        return [ms / 1e3 for ms in map(self.xp.cuda.get_elapsed_time, events, events[1:])]


def reach(layout: Layout) -> tuple[int, int]:
    """The least and the greatest position of an element."""
    return Index(layout.strides, layout.offset).reach(layout.shape)
