"""Back ends: where arrays live and how graphs run there."""

from __future__ import annotations

from treadle.backends.base import Backend, Device
from treadle.backends.cpu import CPU


def backend_for(device: Device) -> Backend:
    if device.type == "cpu":
        return CPU
    if device.index:
        raise RuntimeError(
            f"A process uses one GPU, 'cuda:0', but got '{device}'. Choose which one that is with "
            "the environment variable CUDA_VISIBLE_DEVICES."
        )
    from treadle.backends.cuda.backend import open_gpu  # It would slow `import treadle`.

    return open_gpu()
