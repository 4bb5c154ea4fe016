"""Transcendental functions on whole vectors. LLVM's own would call the C library for each lane."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.backends.cpu.values import Vec
from treadle.ir.dtypes import DType, float32, float64, int32, int64


class _Format(NamedTuple):
    bits: DType
    fraction: int
    bias: int
    #: ln 2 in two parts, the first short enough that its product with any exponent is exact.
    ln2: tuple[float, float]
    #: Beyond this, exp is zero or infinite.
    exp_limit: float
    exp_terms: int
    log_terms: int


_FORMATS = {
    float32: _Format(int32, 23, 127, (0.693359375, math.log(2) - 0.693359375), 105.0, 7, 4),
    float64: _Format(int64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), 746.0, 13, 10),
}


def function(name: str) -> Callable[..., Vec]:
    """The function that has this name in the C library."""
    return _VECTORISED.get(name) or functools.partial(from_c_library, name)


def from_c_library(name: str, x: Vec, *others: Vec) -> Vec:
    def call(*operands: Vec) -> Vec:
        symbol = f"{name}f" if x.dtype is float32 else name
        return x.code.value(x.dtype, 1, x.code.declared(symbol, operands[0].type, operands))

    return x.map_lanes(call, *others)


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """`c[0] + c[1] x + c[2] x^2 + ...`"""
    total = x.code.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _power_of_two(exponent: Vec, dtype: DType) -> Vec:
    form = _FORMATS[dtype]
    return ((exponent + form.bias) << form.fraction).convert("bitcast", dtype)


def _reduce_exponent(x: Vec) -> tuple[Vec, Vec]:
    """An integer `n` and `e^r - 1`, where `x = n ln 2 + r` and `|r| <= ln 2 / 2`."""
    form = _FORMATS[x.dtype]
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    shifter = x.code.const(1.5 * 2**form.fraction, x.dtype)
    shifted = x.fma(1 / math.log(2), shifter)
    n = shifted - shifter
    r = n.fma(-form.ln2[1], n.fma(-form.ln2[0], x))
    series = polynomial(r, [1 / math.factorial(k) for k in range(2, form.exp_terms + 1)])
    whole = shifted.convert("bitcast", form.bits) - shifter.convert("bitcast", form.bits)
    return whole, (r * r).fma(series, r)


def exp(x: Vec) -> Vec:
    limit = _FORMATS[x.dtype].exp_limit
    # Arithmetic that underflows is slow, and masked softmax rows are half minus infinity.
    vanishes = x < -limit
    n, rest = _reduce_exponent(vanishes.select(0, (x > limit).select(limit, x)))
    # In two factors, so that denormal and infinite results come out of the last product.
    half = n >> 1
    result = (rest + 1) * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)
    return vanishes.select(0, result)


def tanh(x: Vec) -> Vec:
    """`t / (t + 2)` with `t = e^2|x| - 1`, which cancels nowhere."""
    size = x.intrinsic("fabs")
    n, rest = _reduce_exponent((size > 20).select(20, size) * 2)
    scale = _power_of_two(n, x.dtype)
    t = scale.fma(rest, scale - 1)
    return (t / (t + 2)).intrinsic("copysign", x)


def log(x: Vec) -> Vec:
    """`n ln 2 + 2 atanh(s)`, where `x = 2^n (1 + f)` and `s = f / (2 + f)` is small."""
    form = _FORMATS[x.dtype]
    denormal = x < 2.0 ** (1 - form.bias)
    bits = denormal.select(x * 2.0**form.fraction, x).convert("bitcast", form.bits)
    root_half = x.code.const(math.sqrt(0.5), x.dtype).convert("bitcast", form.bits)
    exponent = (bits - root_half) >> form.fraction
    f = (bits - (exponent << form.fraction)).convert("bitcast", x.dtype) - 1
    n = denormal.select(exponent - form.fraction, exponent).convert("sitofp", x.dtype)
    s = f / (f + 2)
    square = s * s
    series = square * polynomial(square, [2 / (2 * k + 3) for k in range(form.log_terms)])
    result = n.fma(form.ln2[0], n.fma(form.ln2[1], s.fma(series - f, f)))
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


_VECTORISED: dict[str, Callable[..., Vec]] = {"exp": exp, "tanh": tanh, "log": log}
