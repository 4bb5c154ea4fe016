"""Ask about the GPU, and wait for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.backends.cuda.backend import CudaBackend, count_gpus, opened_gpu
from treadle.core.missing import lacking as _lacking
from treadle.ops.arguments import DeviceLike, as_backend
from treadle.ops.generator import default_for

#: What is raised when the GPU's memory runs out. CuPy's own error is one too.
OutOfMemoryError = MemoryError


def is_available() -> bool:
    """Whether the `cuda` extra is installed and a GPU answers."""
    return device_count() > 0


def device_count() -> int:
    """How many GPUs are visible. A process uses one of them."""
    try:
        return count_gpus()
    except RuntimeError:
        return 0


def set_device(device: DeviceLike) -> None:
    """Choose the GPU that "cuda" stands for. It cannot change once a GPU has been used."""
    _require_gpu("set_device", device)


def current_device() -> int:
    """The index of the GPU that "cuda" stands for."""
    if backend := opened_gpu():
        return backend.gpu.index
    count_gpus()  # says what is missing
    return 0


def manual_seed(seed: int) -> None:
    """Seed the generator of the GPU alone. Without a GPU it does nothing."""
    if is_available():
        default_for(as_backend("cuda")).manual_seed(seed)


manual_seed_all = manual_seed


def synchronize(device: DeviceLike = None) -> None:
    """Wait until all work on the GPU has ended."""
    _require_gpu("synchronize", "cuda" if device is None else device).gpu.synchronize()


def empty_cache() -> None:
    """Give back to the driver the memory that no tensor uses."""
    if backend := opened_gpu():
        backend.xp.get_default_memory_pool().free_all_blocks()


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes that tensors and programs hold on the GPU."""
    backend = opened_gpu() if device is None else _require_gpu("memory_allocated", device)
    return backend.xp.get_default_memory_pool().used_bytes() if backend else 0


def _require_gpu(operation: str, device: DeviceLike) -> CudaBackend:
    backend = as_backend(device)
    if not isinstance(backend, CudaBackend):
        raise ValueError(f"{operation}: expected a CUDA device, but got {device!r}.")
    return backend


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
