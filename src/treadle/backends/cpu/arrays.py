"""Host memory that starts on a cache line: vectors that straddle two cost a fifth more."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from treadle.compiler.memory import ALIGNMENT
from treadle.ir.types import Array, Shape

_HUGE_PAGE = 2 << 20
#: Aligning a result takes a microsecond, which one of fewer bytes does not repay.
ALIGNED_RESULT = 16 << 10


def aligned_empty(shape: Shape, dtype: np.dtype[Any], boundary: int = ALIGNMENT) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(nbytes + boundary, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % boundary
    return np.ndarray(shape, dtype, memory, start)


def lasting_empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """For weights and arenas. NumPy asks for huge pages, but only whole ones can be given."""
    large = math.prod(shape) * dtype.itemsize >= _HUGE_PAGE
    return aligned_empty(shape, dtype, _HUGE_PAGE if large else ALIGNMENT)
