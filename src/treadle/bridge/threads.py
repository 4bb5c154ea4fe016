"""Keep PyTorch's threads and Treadle's out of each other's way."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable

import threadpoolctl
import torch

from treadle import system
from treadle.backends.cpu import threads

_SOFT_PAUSE = 1
#: PyTorch's count when Treadle last took it over. One that Treadle was given stands until then.
_followed = torch.get_num_threads() if threads.chosen or os.getenv("TREADLE_NUM_THREADS") else 0


@functools.cache
def _pauses() -> list[Callable[[int], int]]:
    pools = threadpoolctl.ThreadpoolController().select(prefix="libgomp").info()
    found = (getattr(ctypes.CDLL(x["filepath"]), "omp_pause_resource_all", None) for x in pools)
    return [pause for pause in found if pause is not None]


def take_cores() -> None:
    """Call this before a program runs.

    After each parallel operation PyTorch's OpenMP threads spin for milliseconds, on the cores
    that Treadle's are about to need. They are sent away, and come back when PyTorch needs them.
    """
    global _followed
    count = torch.get_num_threads()
    if count != _followed:
        _followed = count
        threads.set_num_threads(min(count, system.available_cores()))
    if count > 1 and threads.chosen != 1:
        for pause in _pauses():
            pause(_SOFT_PAUSE)
