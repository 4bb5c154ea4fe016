"""The parts of complex numbers."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable

from treadle.core.composite import composite
from treadle.core.dispatch import apply, unary
from treadle.core.tensor import Tensor
from treadle.core.views import view_of
from treadle.ir.dtypes import float32, float64
from treadle.ir.primitives import complex as primitives
from treadle.ir.primitives import pointwise
from treadle.ir.primitives.pointwise import where
from treadle.ir.types import DTypeError, ShapeError
from treadle.ops.arguments import check_tensors
from treadle.ops.declaration import attach, function, operation
from treadle.ops.promotion import to_floating

# It says which primitives take complex numbers, so it does not wait for a lazy import.
importlib.import_module("treadle.ir.primitives.complex")


def _require_complex(name: str, z: Tensor) -> None:
    if not z.dtype.is_complex:
        raise DTypeError(f"{name}: expected a complex dtype, but got {z.dtype.name}.")


def _require_parts(name: str, *parts: Tensor) -> None:
    check_tensors(name, *parts)
    if {x.dtype for x in parts} not in ({float32}, {float64}):
        got = " and ".join(x.dtype.name for x in parts)
        raise DTypeError(f"{name}: expected either float32 or float64, but got {got}.")


@operation
def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex."""
    return input.dtype.is_complex


@function(out=False)
def real(input: Tensor) -> Tensor:
    """A view of the real parts; a real tensor itself."""
    return view_of(primitives.part, input, {"index": 0}) if input.dtype.is_complex else input


@function(out=False)
def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts."""
    _require_complex("imag", input)
    return view_of(primitives.part, input, {"index": 1})


def _assignable(part: Callable[[Tensor], Tensor]) -> property:
    def assign(self: Tensor, value: Tensor | float) -> None:
        part(self).copy_(value)

    return property(part, assign)


attach(_assignable(real), "real")
attach(_assignable(imag), "imag")


@function(out=False)
def view_as_real(input: Tensor) -> Tensor:
    """A view that has the real and the imaginary part along a new last dimension."""
    _require_complex("view_as_real", input)
    return view_of(primitives.as_real, input, {})


@function(out=False)
def view_as_complex(input: Tensor) -> Tensor:
    """The inverse of `view_as_real`. It is a copy unless the two parts are neighbours in memory."""
    _require_parts("view_as_complex", input)
    if input._shape[-1:] != (2,):
        raise ShapeError(
            f"view_as_complex: expected a last dimension of 2, but got shape {list(input._shape)}."
        )
    return view_of(primitives.as_complex, input, {})


def as_pairs(x: Tensor) -> Tensor:
    """`view_as_real` of a complex tensor; a real one itself."""
    return view_as_real(x) if x.dtype.is_complex else x


@function
def _complex(real: Tensor, imag: Tensor) -> Tensor:
    """`real + 1j * imag`"""
    _require_parts("complex", real, imag)
    return apply(primitives.compose, (real, imag), {"dtype": real.dtype.to_complex()})


@function
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """`abs * exp(1j * angle)`"""
    _require_parts("polar", abs, angle)
    return _complex(abs * angle.cos(), abs * angle.sin())


@operation(aliases=("conj_physical",), in_place=True)
def conj(input: Tensor) -> Tensor:
    """The conjugate, which is a copy; a real tensor itself."""
    return unary(primitives.conj, input) if input.dtype.is_complex else input


@operation(aliases=("resolve_neg",), out=False)
def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself, since none is conjugated or negated lazily."""
    return input


@operation(aliases=("is_neg",))
def is_conj(input: Tensor) -> bool:
    """False, since no tensor is conjugated or negated lazily."""
    return False


@operation(out=False)
def adjoint(input: Tensor) -> Tensor:
    """The conjugate, with the last two dimensions swapped."""
    return conj(input.mT) if input._shape else conj(input)


def _adjoint_of_matrix(self: Tensor) -> Tensor:
    """The conjugate transpose of a matrix."""
    if len(self._shape) not in (0, 2):
        raise ShapeError(f"H: expected a matrix, but got shape {list(self._shape)}. Use .mH.")
    return adjoint(self)


attach(property(adjoint), "mH")
attach(property(_adjoint_of_matrix), "H")


@operation
def isreal(input: Tensor) -> Tensor:
    """Whether the imaginary part of each element is zero."""
    return imag(input) == 0 if input.dtype.is_complex else (input == input) | (input != input)


@composite()
def magnitude(z: Tensor) -> Tensor:
    """`abs(z)`, scaled so that no square overflows. Its gradient at zero is zero."""
    x, y = real(z), imag(z)
    scale = pointwise.maximum(x.abs(), y.abs()).detach()
    is_zero, is_infinite = scale == 0, x.isinf() | y.isinf()
    scale = where(is_zero, 1, scale)
    squares = (x / scale).square() + (y / scale).square()
    size = scale * where(is_zero, 1, squares).sqrt()
    return where(is_zero, 0, where(is_infinite, math.inf, size))


@operation
def angle(input: Tensor) -> Tensor:
    """The phase in radians: of a real number 0, or pi if it is negative."""
    if input.dtype.is_complex:
        return imag(input).atan2(real(input))
    x = to_floating(input)
    return x.sign().clamp(max=0).abs() * math.pi + where(x != x, x, 0)


@operation(in_place=True)
def sgn(input: Tensor) -> Tensor:
    """`z / abs(z)`, and zero at zero. Of real numbers, `sign`."""
    if not input.dtype.is_complex:
        return input.sign()
    is_zero = input == 0
    return where(is_zero, 0, input / where(is_zero, 1, magnitude(input)))
