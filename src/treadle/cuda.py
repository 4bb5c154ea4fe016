"""Ask about the GPU, and wait for it."""

from __future__ import annotations

from treadle.backends.cuda.backend import open_gpu
from treadle.ops.arguments import DeviceLike, as_backend

#: What is raised when the GPU's memory runs out. CuPy's own error is one too.
OutOfMemoryError = MemoryError


def is_available() -> bool:
    """Whether the `cuda` extra is installed and a GPU answers."""
    try:
        open_gpu()
    except RuntimeError:
        return False
    return True


def device_count() -> int:
    """How many GPUs this process can use: one at most."""
    return int(is_available())


def synchronize(device: DeviceLike = None) -> None:
    """Wait until all work on the GPU has ended."""
    if as_backend(device, open_gpu()) is not open_gpu():
        raise ValueError(f"synchronize: expected a CUDA device, but got {device!r}.")
    open_gpu().gpu.synchronize()


def empty_cache() -> None:
    """Give back to the driver the memory that no tensor uses."""
    if is_available():
        open_gpu().xp.get_default_memory_pool().free_all_blocks()


def memory_allocated() -> int:
    """The bytes that tensors and programs hold on the GPU."""
    return open_gpu().xp.get_default_memory_pool().used_bytes()
