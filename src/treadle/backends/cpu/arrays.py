"""Host memory that starts on a cache line: vectors that straddle two cost a fifth more."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from treadle.compiler.memory import ALIGNMENT
from treadle.ir.types import Array, Shape

_HUGE_PAGE = 2 << 20


def aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    # NumPy asks for huge pages from 4 MB on, but only whole ones can be given.
    boundary = _HUGE_PAGE if nbytes >= _HUGE_PAGE else ALIGNMENT
    memory = np.empty(nbytes + boundary, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % boundary
    return np.ndarray(shape, dtype, memory, start)
