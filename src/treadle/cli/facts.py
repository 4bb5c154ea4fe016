"""What `treadle info` and `treadle cache` report. A part that does not work says why."""

from __future__ import annotations

import importlib.metadata
import os
import platform

from treadle import system
from treadle.backends import cache
from treadle.backends.cpu import isa, threads
from treadle.backends.cuda.backend import open_gpu
from treadle.fabric.launcher import find_mpiexec

_LIBRARIES = ("numpy", "llvmlite", "ml_dtypes")


def versions() -> str:
    libraries = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES)
    own = importlib.metadata.version("treadle")
    return f"{own} (Python {platform.python_version()}, {libraries})"


def processor() -> str:
    host = isa.host()
    return f"{host.cpu} ({host.triple})"


def vectors() -> str:
    host = isa.host()
    return f"{host.name}, {8 * host.vector_bytes} bits, {host.registers} registers"


def thread_count() -> str:
    return f"{threads.get_num_threads()} (cores available: {system.available_cores()})"


def gpus() -> str:
    runtime = open_gpu().xp.cuda.runtime
    devices = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    return "; ".join(
        f"{device['name'].decode()}, {device['totalGlobalMem'] / 2**30:.0f} GiB"
        for device in devices
    )


def mpi() -> str:
    mpiexec = find_mpiexec()
    return f"mpi4py {importlib.metadata.version('mpi4py')}, {mpiexec}"


def kernel_cache() -> str:
    kernels, nbytes = cache.usage()
    folder, limit = cache.directory().absolute(), cache.limit() // cache.MEGABYTE
    text = f"{folder}: {kernels:,} kernels, {nbytes / cache.MEGABYTE:.1f} of {limit} MB"
    if not limit:
        return f"{text} (turned off by TREADLE_CACHE_MB)"
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return text if os.access(nearest, os.W_OK) else f"{text} (read-only)"


#: The lines of `treadle info`.
ALL = {
    "Treadle": versions,
    "Processor": processor,
    "Vectors": vectors,
    "Threads": thread_count,
    "GPUs": gpus,
    "MPI": mpi,
    "Cache": kernel_cache,
}
