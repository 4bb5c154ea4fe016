"""Element types."""

from __future__ import annotations

from typing import Any, Literal, final

import ml_dtypes
import numpy as np

Kind = Literal["bool", "unsigned", "signed", "float", "complex"]


@final
class DType:
    """An element type. There is one instance of each, so compare them with `is`."""

    __slots__ = (
        "compute",
        "is_complex",
        "is_floating_point",
        "is_inexact",
        "is_signed",
        "itemsize",
        "kind",
        "name",
        "numpy",
    )

    def __init__(self, scalar: type, kind: Kind, compute: DType | None = None) -> None:
        self.numpy: np.dtype[Any] = np.dtype(scalar)
        self.name = self.numpy.name
        self.itemsize = self.numpy.itemsize
        self.kind = kind
        self.is_floating_point = kind == "float"
        self.is_complex = kind == "complex"
        #: Floating or complex: what can have a gradient.
        self.is_inexact = kind in ("float", "complex")
        self.is_signed = kind == "signed" or self.is_inexact
        #: The type that arithmetic and sums use: float32 for the 16-bit floats, which only store.
        self.compute: DType = compute or self
        BY_NUMPY[self.numpy] = self

    def to_real(self) -> DType:
        """The dtype of the parts of a complex one; any other itself."""
        return (float64 if self is complex128 else float32) if self.is_complex else self

    def to_complex(self) -> DType:
        """The complex dtype that holds the values of this floating one."""
        return complex128 if self in (float64, complex128) else complex64

    def __repr__(self) -> str:
        return f"treadle.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


BY_NUMPY: dict[np.dtype[Any], DType] = {}

bool_ = DType(np.bool_, "bool")
uint8 = DType(np.uint8, "unsigned")
uint32 = DType(np.uint32, "unsigned")  # the words of the random generator; not offered to users
int8 = DType(np.int8, "signed")
int16 = DType(np.int16, "signed")
int32 = DType(np.int32, "signed")
int64 = DType(np.int64, "signed")
float32 = DType(np.float32, "float")
float64 = DType(np.float64, "float")
float16 = DType(np.float16, "float", compute=float32)
bfloat16 = DType(ml_dtypes.bfloat16, "float", compute=float32)

#: The real ones that arithmetic is done in.
NATIVE = frozenset(dtype for dtype in BY_NUMPY.values() if dtype.compute is dtype)

complex64 = DType(np.complex64, "complex")
complex128 = DType(np.complex128, "complex")


def named(name: str) -> DType:
    return BY_NUMPY[np.dtype(name)]


#: The methods that convert a tensor, as in `x.long()`.
BY_METHOD = {
    "bool": bool_,
    "byte": uint8,
    "char": int8,
    "short": int16,
    "int": int32,
    "long": int64,
    "half": float16,
    "bfloat16": bfloat16,
    "float": float32,
    "double": float64,
    "cfloat": complex64,
    "cdouble": complex128,
}
