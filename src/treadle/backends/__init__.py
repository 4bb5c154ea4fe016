"""Back ends: where arrays live and how graphs run there."""

from __future__ import annotations

from treadle.backends.base import Backend, Device
from treadle.backends.cpu import CPU


def backend_for(device: Device) -> Backend:
    if device.type == "cpu":
        return CPU
    from treadle.backends.cuda.backend import open_gpu  # It would slow `import treadle`.

    return open_gpu(device.index)
