"""The ranges of the dtypes."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ops.arguments import as_dtype
from treadle.ops.promotion import get_default_dtype


class finfo:
    """The limits of a floating dtype."""

    def __init__(self, type: DType | None = None) -> None:
        dtype = as_dtype("finfo", type, get_default_dtype())
        dtype = dtype.to_real()
        if not dtype.is_floating_point:
            raise TypeError(f"finfo: expected a floating dtype, but got {dtype.name}. Use iinfo.")
        limits = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        self.dtype = dtype.name
        self.bits = int(limits.bits)
        self.eps = float(limits.eps)
        self.min = float(limits.min)
        self.max = float(limits.max)
        self.tiny = self.smallest_normal = float(limits.smallest_normal)
        self.resolution = 10.0**-limits.precision

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, dtype={self.dtype})"


class iinfo:
    """The limits of an integer dtype."""

    def __init__(self, type: DType) -> None:
        dtype = as_dtype("iinfo", type, get_default_dtype())
        if dtype.kind not in ("signed", "unsigned"):
            raise TypeError(f"iinfo: expected an integer dtype, but got {dtype.name}.")
        limits = np.iinfo(dtype.numpy)
        self.dtype = dtype.name
        self.bits = int(limits.bits)
        self.min = int(limits.min)
        self.max = int(limits.max)

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"


#: The largest finite value of each dtype of numbers.
LARGEST = {
    dtype: (finfo if dtype.is_inexact else iinfo)(dtype).max
    for dtype in dtypes.BY_NUMPY.values()
    if dtype is not dtypes.bool_
}
