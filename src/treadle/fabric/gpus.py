"""Which GPU a rank takes, and how its tensors arrive on the GPU of another."""

from __future__ import annotations

import io
import pickle
from typing import Any, final

from treadle.backends.base import Device
from treadle.backends.cuda.backend import count_gpus, open_gpu, opened_gpu
from treadle.core.tensor import Tensor


def gpu_of(local_rank: int, local_size: int, *, launched: bool) -> Device:
    """The GPU of one of the `local_size` processes of this machine, which may be yet to start."""
    if local_size == 1:
        return open_gpu().device
    count = count_gpus()
    if launched and count == 1:  # A scheduler may show each process only its own.
        return open_gpu().device
    if count < local_size:
        raise RuntimeError(
            f"Fabric: expected a GPU for each of {local_size} processes, but {count} are visible. "
            "Ask for fewer devices, or look at CUDA_VISIBLE_DEVICES."
        )
    return open_gpu(local_rank).device if launched else Device("cuda", local_rank)


def portable(value: Any) -> Any:
    """What unpickles as `value`, but with the tensors of this GPU on that of the receiver."""
    return _Portable(value) if opened_gpu() else value


@final
class _Portable:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(self.value)
        return pickle.loads, (file.getvalue(),)


@final
class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if not (isinstance(obj, Tensor) and obj.device.type == "cuda"):
            return NotImplemented
        restore, arguments, *rest = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        here = str(obj.device)
        anywhere = ("cuda" if isinstance(x, str) and x == here else x for x in arguments)
        return restore, tuple(anywhere), *rest
