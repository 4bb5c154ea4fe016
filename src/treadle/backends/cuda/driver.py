"""The calls of the CUDA driver that load and launch kernels. CuPy cannot build a graph by nodes."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from treadle.backends.cuda.cubins import Cubin
from treadle.backends.cuda.emit import ENTRY

_OUT_OF_MEMORY = 2
_MOST_DYNAMIC_SHARED_BYTES = 8
#: The edge of a graph that lets a kernel start once the one before it has said so.
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def api(name: str) -> Callable[..., int]:
    """A function of the driver that raises if it fails."""

    def check(status: int, *_: Any) -> int:
        if status:
            text = ctypes.c_char_p()
            _library().cuGetErrorString(status, byref(text))
            error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise error(f"CUDA: {name} failed: {(text.value or b'').decode()} ({status}).")
        return status

    function: Any = _library()[name]
    function.errcheck = check
    return function


def is_pinned(address: c_void_p) -> bool:
    """Whether the device reads this memory of the host directly. The driver refuses any other."""
    return not _library().cuMemHostGetFlags(byref(c_uint()), address)


def _new(name: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    api(name)(byref(handle), *arguments)
    return handle


def _release_with(owner: object, name: str, handle: c_void_p) -> None:
    def release() -> None:
        # Any thread may get here, with or without a context, and can do nothing about an error.
        _library().cuCtxSynchronize()
        _library()[name](handle)

    weakref.finalize(owner, release).atexit = False


class Context:
    """The primary context of the GPU `index`, which CuPy uses too."""

    def __init__(self, index: int) -> None:
        device = c_int()
        api("cuDeviceGet")(byref(device), index)
        handle = _new("cuDevicePrimaryCtxRetain", device)
        #: Make it the current one of this thread. That also sets CuPy's current device.
        self.enter: Callable[[], object] = functools.partial(api("cuCtxSetCurrent"), handle)


class Function:
    def __init__(self, cubin: Cubin, warps: int) -> None:
        module = _new("cuModuleLoadData", cubin.image)
        _release_with(self, "cuModuleUnload", module)
        self.handle = _new("cuModuleGetFunction", module, ENTRY.encode())
        self.threads, self.shared_bytes = 32 * warps, cubin.shared_bytes
        api("cuFuncSetAttribute")(self.handle, _MOST_DYNAMIC_SHARED_BYTES, self.shared_bytes)


class Invocation:
    """A function with its number of blocks, and `arguments` for the caller to fill in."""

    def __init__(self, function: Function, blocks: int, count: int) -> None:
        self.function = function
        # Triton adds two pointers to scratch memory, which these kernels do not use.
        self.arguments = (c_uint64 * (count + 2))()
        start = ctypes.addressof(self.arguments)
        self.places = (c_void_p * (count + 2))(*range(start, start + 8 * (count + 2), 8))
        self.sizes = (blocks, 1, 1, function.threads, 1, 1, function.shared_bytes)
        self.launch: Callable[[], object] = functools.partial(
            api("cuLaunchKernel"), function.handle, *self.sizes, None, self.places, None
        )


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


class Graph:
    """Calls, with the arguments that they have now, that one `launch` runs in order.

    Those in `overlapping` may start early, and wait for the one before them themselves.
    """

    def __init__(self, calls: Sequence[Invocation], overlapping: Sequence[bool]) -> None:
        self._calls = calls
        graph, nodes = _new("cuGraphCreate", 0), []
        for call in calls:
            node = _KernelNode(call.function.handle, call.sizes, ctypes.addressof(call.places))
            nodes.append(_new("cuGraphAddKernelNode_v2", graph, None, c_size_t(0), byref(node)))
        for (before, after), early in zip(itertools.pairwise(nodes), overlapping[1:], strict=True):
            edge = _PROGRAMMATIC_EDGE if early else None
            api("cuGraphAddDependencies_v2")(graph, byref(before), byref(after), edge, c_size_t(1))
        executable = _new("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        api("cuGraphDestroy")(graph)
        _release_with(self, "cuGraphExecDestroy", executable)
        self.launch: Callable[[], object] = functools.partial(
            api("cuGraphLaunch"), executable, None
        )
