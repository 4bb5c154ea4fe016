"""The less common functions of one or two elements."""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle.core.dispatch import apply, binary, unary
from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.primitives import elementary, pointwise
from treadle.ir.primitives.complex import compose
from treadle.ir.types import DTypeError
from treadle.ops.arguments import check_floating, check_tensors
from treadle.ops.binary import declare_binary
from treadle.ops.declaration import function, operation
from treadle.ops.elementwise import declare_unary, where
from treadle.ops.promotion import (
    TensorOrNumber,
    in_one_dtype,
    promote,
    result_type,
    to_dtype,
    to_floating,
    widened,
)
from treadle.ops.shortcuts import of_one

frac = declare_unary("frac", elementary.frac)
hypot = declare_binary("hypot", elementary.hypot, numbers=False, floating=True)
fmax = declare_binary("fmax", elementary.fmax, numbers=False)
fmin = declare_binary("fmin", elementary.fmin, numbers=False)


def _turned(z: Tensor, sign: int) -> Tensor:
    """`z * 1j * sign`, with the signs of zeros that choose the side of a branch cut."""
    return compose(-sign * z.imag, sign * z.real, dtype=z.dtype)


@operation(aliases=("arcsinh",), in_place="fused", shortcut=of_one(elementary.asinh))
def asinh(input: Tensor) -> Tensor:
    """The inverse of `sinh`."""
    if input.dtype.is_complex:
        return _turned(_turned(input, 1).asin(), -1)
    return unary(elementary.asinh, to_floating(input))


@operation(aliases=("arccosh",), in_place="fused", shortcut=of_one(elementary.acosh))
def acosh(input: Tensor) -> Tensor:
    """The inverse of `cosh`."""
    if input.dtype.is_complex:
        return (input - 1 + (input - 1).sqrt() * (input + 1).sqrt()).log1p()
    return unary(elementary.acosh, to_floating(input))


@operation(out=False)
def positive(input: Tensor) -> Tensor:
    """The tensor itself."""
    return input


@function
def rsub(input: Tensor, other: TensorOrNumber, *, alpha: float = 1) -> Tensor:
    """`other - alpha * input`"""
    return Tensor.sub(other, input, alpha=alpha)  # type: ignore[arg-type]


@operation(in_place=True)
def deg2rad(input: Tensor) -> Tensor:
    """From degrees to radians."""
    return input * (math.pi / 180)


@operation(in_place=True)
def rad2deg(input: Tensor) -> Tensor:
    """From radians to degrees."""
    return input * (180 / math.pi)


@operation
def isposinf(input: Tensor) -> Tensor:
    """Whether each element is infinity."""
    return input == math.inf


@operation
def isneginf(input: Tensor) -> Tensor:
    """Whether each element is minus infinity."""
    return input == -math.inf


@operation
def signbit(input: Tensor) -> Tensor:
    """Whether each element is negative, or minus zero. NaN counts as positive."""
    return unary(elementary.signbit, to_floating(input))


@operation(in_place=True)
def copysign(input: Tensor, other: TensorOrNumber) -> Tensor:
    """The magnitude of `input` with the sign of `other`."""
    return binary(elementary.copysign, *promote("copysign", input, other, floating=True))


@operation(in_place=True)
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """Zero below zero, one above it, and `values` at it."""
    x, at_zero = in_one_dtype("heaviside", (input, values))
    return where(x == 0, at_zero.detach(), to_dtype(x > 0, x.dtype))


@operation
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """`log2(2 ** input + 2 ** other)`"""
    check_tensors("logaddexp2", other)
    x, y = promote("logaddexp2", input, other, floating=True)
    total = (widened(x) * math.log(2)).logaddexp(widened(y) * math.log(2))
    return to_dtype(total / math.log(2), result_type(x, y))


@operation(in_place=True)
def float_power(input: TensorOrNumber, exponent: TensorOrNumber) -> Tensor:
    """`input ** exponent` in double precision."""
    dtype = dtypes.complex128 if result_type(input, exponent).is_complex else dtypes.float64
    x, y = (to_dtype(x, dtype) if isinstance(x, Tensor) else x for x in (input, exponent))
    return Tensor.pow(x, y)  # type: ignore[arg-type]


@operation(in_place=True)
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2 ** other`"""
    check_tensors("ldexp", other)
    if other.dtype.is_inexact or input.dtype.is_complex:
        return input * 2.0**other
    return apply(elementary.ldexp, (to_floating(input), to_dtype(other, dtypes.int64)), {})


class Frexp(NamedTuple):
    """The result of `frexp`."""

    mantissa: Tensor
    exponent: Tensor


@operation
def frexp(input: Tensor) -> Frexp:
    """`(mantissa, exponent)`, the inverse of `ldexp`. The mantissa's magnitude is in [0.5, 1)."""
    check_floating("frexp", input)
    return Frexp(*apply(elementary.frexp, (input,), {}))


@operation(in_place=True)
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The float next to `input` in the direction of `other`."""
    check_tensors("nextafter", other)
    dtype = result_type(input, other)
    x, y = to_dtype(input, dtype), to_dtype(other, dtype)
    check_floating("nextafter", x)
    return apply(elementary.nextafter, (x, y), {})


def _integers(name: str, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    x, y = in_one_dtype(name, (x, y))
    if x.dtype.kind not in pointwise.INTEGERS:
        raise DTypeError(f"{name}: expected integers, but got {x.dtype.name}.")
    return x, y


@operation(in_place=True)
def gcd(input: Tensor, other: Tensor) -> Tensor:
    """The greatest common divisor."""
    return apply(elementary.gcd, _integers("gcd", input, other), {})


@operation(in_place=True)
def lcm(input: Tensor, other: Tensor) -> Tensor:
    """The least common multiple."""
    return apply(elementary.lcm, _integers("lcm", input, other), {})
