"""Back ends: where arrays live and how graphs run there."""

from __future__ import annotations

from treadle.backends.base import Backend, Device
from treadle.backends.cpu import CPU


def backend_for(device: Device) -> Backend:
    if device.type != "cpu":
        raise RuntimeError(f"Treadle has no back end for the device '{device}'.")
    return CPU
