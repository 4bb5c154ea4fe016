"""Transcendental functions on whole vectors. LLVM's own would call the C library for each lane.

Each reduces its argument to a short interval and evaluates a polynomial there. It is right to a
few units in the last place, and treats NaN, infinities, zeros and denormals as the C library does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from treadle.backends.cpu import coefficients
from treadle.backends.cpu.builder import Carried
from treadle.backends.cpu.values import Number, Vec, overload
from treadle.ir.dtypes import DType, bool_, float32, float64, int32, int64


class _Format(NamedTuple):
    bits: DType
    fraction: int
    bias: int
    #: ln 2 in two parts, the first short enough that its product with any exponent is exact.
    ln2: tuple[float, float]
    #: These two are in parts of full length, each what the ones before it leave over.
    half_pi: tuple[float, float, float]
    two_thirds: tuple[float, float]
    #: Beyond this, exp is zero or infinite.
    exp_limit: float
    #: Beyond this, erf is one.
    erf_limit: float
    #: Beyond this, three parts of pi / 2 are too few to find the quadrant of an angle.
    angle_limit: float


_FORMATS = {
    float32: _Format(
        bits=int32,
        fraction=23,
        bias=127,
        ln2=(0.693359375, math.log(2) - 0.693359375),
        half_pi=(1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
        two_thirds=(2 / 3, -1.9868214925130207e-08),
        exp_limit=105.0,
        erf_limit=4.0,
        angle_limit=2.0**18,
    ),
    float64: _Format(
        bits=int64,
        fraction=52,
        bias=1023,
        ln2=(0.6931471803691238, 1.9082149292705877e-10),
        half_pi=(1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
        two_thirds=(2 / 3, 3.700743415417188e-17),
        exp_limit=746.0,
        erf_limit=6.0,
        angle_limit=2.0**44,
    ),
}

#: Beyond this, e^-x is lost beside e^x in either format.
_ONE_SIDED = 20


def function(name: str) -> Callable[..., Vec]:
    """The function that has this name in the C library."""
    return _FUNCTIONS[name]


def _polynomial(x: Vec, table: Mapping[DType, Sequence[float]]) -> Vec:
    """`c[0] + c[1] x + c[2] x^2 + ...`"""
    *lower, highest = table[x.dtype]
    total = x.code.const(highest, x.dtype)
    for coefficient in reversed(lower):
        total = total.fma(x, coefficient)
    return total


def _odd(x: Vec, square: Vec, table: Mapping[DType, Sequence[float]]) -> Vec:
    """`x + x^3 P(x^2)`."""
    return x.fma(square * _polynomial(square, table), x)


def _at_most(x: Vec, limit: float) -> Vec:
    """NaN stays NaN."""
    return (x > limit).select(limit, x)


def _fused(x: Vec, factor: Number, addend: Number) -> Vec:
    """`x * factor + addend`, rounded once even on a processor that has no such instruction."""
    return x.intrinsic("fma", factor, addend)


def _nearest(x: Vec, scale: float) -> tuple[Vec, Vec]:
    """`x * scale` rounded to a whole number: as a float, and as an integer."""
    form = _FORMATS[x.dtype]
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    shifter = x.code.const(1.5 * 2**form.fraction, x.dtype)
    shifted = x.fma(scale, shifter)
    whole = shifted.convert("bitcast", form.bits) - shifter.convert("bitcast", form.bits)
    return shifted - shifter, whole


def _unless(rare: Vec, usual: Vec, name: str, x: Vec, *others: Vec) -> Vec:
    """`usual`, but in the `rare` lanes the C library's `name(x, *others)`."""
    code, symbol = x.code, f"{name}f" if x.dtype is float32 else name
    result, operands = Carried(usual), x.beside(*others)

    def call(*scalars: Vec) -> Vec:
        return code.value(x.dtype, 1, code.declared(symbol, scalars[0].type, scalars))

    if rare.lanes == 1:
        with code.when(rare, [result]):
            result.value = call(*operands)
        return result.value
    any_lane = code.declared(f"llvm.vector.reduce.or.v{rare.lanes}i1", "i1", [rare])
    with code.when(code.value(bool_, 1, any_lane), [result]):
        # A loop keeps this cold code short, and so quick to compile.
        with code.loop(rare.lanes, 1, [result]) as lane:
            item = call(*(code.value(x.dtype, 1, f"extractelement {v}, {lane}") for v in operands))
            insertion = f"insertelement {result.value}, {item}, {lane}"
            result.value = code.value(x.dtype, rare.lanes, insertion)
        result.value = rare.select(result.value, usual)
    return result.value


def fmod(x: Vec, y: Vec) -> Vec:
    size, step = x.intrinsic("fabs"), y.intrinsic("fabs")
    count = (size / step).intrinsic("trunc")
    rest = _fused(-count, step, size)
    rest = (rest < 0).select(rest + step, rest)  # the quotient was rounded up to a whole number
    inexact = (count >= 2.0 ** _FORMATS[x.dtype].fraction) | step.eq(math.inf)
    return _unless(inexact, rest.intrinsic("copysign", x), "fmod", x, y)


# Exponentials.


def _power_of_two(exponent: Vec, dtype: DType) -> Vec:
    form = _FORMATS[dtype]
    return ((exponent + form.bias) << form.fraction).convert("bitcast", dtype)


def _scaled(x: Vec, exponent: Vec) -> Vec:
    """`x * 2^exponent`, which may be denormal or infinite."""
    if not x.code.has_ldexp:
        half = exponent >> 1
        return x * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)
    exponent = exponent if exponent.dtype is int32 else exponent.convert("trunc", int32)
    name = f"llvm.ldexp.{overload(x.dtype, x.lanes)}.{overload(int32, x.lanes)}"
    return x.code.value(x.dtype, x.lanes, x.code.declared(name, x.type, [x, exponent]))


def _reduce_exponent(x: Vec, low: Vec | None = None) -> tuple[Vec, Vec]:
    """An integer `n` and `e^r - 1`, where `x + low = n ln 2 + r` and `|r| <= ln 2 / 2`."""
    ln2 = _FORMATS[x.dtype].ln2
    n, whole = _nearest(x, 1 / math.log(2))
    r = n.fma(-ln2[1], n.fma(-ln2[0], x))
    r = r if low is None else r + low
    return whole, (r * r).fma(_polynomial(r, coefficients.EXPM1), r)


def exp(x: Vec, low: Vec | None = None) -> Vec:
    """`low` holds further digits of `x`."""
    limit = _FORMATS[x.dtype].exp_limit
    # Arithmetic that underflows is slow, and masked softmax rows are half minus infinity.
    vanishes = x < -limit
    n, rest = _reduce_exponent(vanishes.select(0, _at_most(x, limit)), low)
    return vanishes.select(0, _scaled(rest + 1, n))


def expm1(x: Vec) -> Vec:
    """`2^n (1 + rest) - 1`, with half of the power kept for last, lest it overflow early."""
    least = -2 * _ONE_SIDED
    n, rest = _reduce_exponent((x < least).select(least, _at_most(x, _FORMATS[x.dtype].exp_limit)))
    half = n >> 1
    first, last, inverse_of_last = (_power_of_two(k, x.dtype) for k in (n - half, half, -half))
    return (first.fma(rest, first - inverse_of_last) * last).intrinsic("copysign", x)


def tanh(x: Vec) -> Vec:
    """`t / (t + 2)` with `t = e^2|x| - 1`, which cancels nowhere."""
    n, rest = _reduce_exponent(_at_most(x.intrinsic("fabs"), _ONE_SIDED) * 2)
    scale = _power_of_two(n, x.dtype)
    t = scale.fma(rest, scale - 1)
    return (t / (t + 2)).intrinsic("copysign", x)


def _hyperbolic(x: Vec, twice: Callable[[Vec, Vec], Vec]) -> Vec:
    """Half of `twice(e^|x| - 1, e^|x|)`; or of `(e^|x/2|)^2` far out, where e^|x| may overflow."""
    size = x.intrinsic("fabs")
    far = size > _ONE_SIDED
    t = expm1(far.select(size * 0.5, size))
    power = t + 1
    return far.select(power * 0.5 * power, twice(t, power) * 0.5)


def sinh(x: Vec) -> Vec:
    return _hyperbolic(x, lambda t, power: t + t / power).intrinsic("copysign", x)


def cosh(x: Vec) -> Vec:
    return _hyperbolic(x, lambda t, power: power + 1 / power)


def erf(x: Vec) -> Vec:
    size = _at_most(x.intrinsic("fabs"), _FORMATS[x.dtype].erf_limit)
    near = size.fma(_polynomial(size * size, coefficients.ERF), size)
    n, rest = _reduce_exponent(_polynomial(size - 1, coefficients.ERF_TAIL))
    scale = _power_of_two(n, x.dtype)
    far = 1 - scale.fma(rest, scale)
    return (size > 1).select(far, near).intrinsic("copysign", x)


# Logarithms.


def _reduce_logarithm(x: Vec) -> tuple[Vec, Vec]:
    """`n` and `f`, where `x = 2^n (1 + f)` and `1 + f` is within `sqrt(2)` of one."""
    form = _FORMATS[x.dtype]
    denormal = x < 2.0 ** (1 - form.bias)
    bits = denormal.select(x * 2.0**form.fraction, x).convert("bitcast", form.bits)
    root_half = x.code.const(math.sqrt(0.5), x.dtype).convert("bitcast", form.bits)
    exponent = (bits - root_half) >> form.fraction
    f = (bits - (exponent << form.fraction)).convert("bitcast", x.dtype) - 1
    return denormal.select(exponent - form.fraction, exponent).convert("sitofp", x.dtype), f


def _log_or_special(x: Vec, logarithm: Vec) -> Vec:
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(logarithm, special)


def _finite_log(x: Vec) -> Vec:
    """`n ln 2 + 2 atanh(s)`, where `s = f / (2 + f)` is small."""
    ln2, (n, f) = _FORMATS[x.dtype].ln2, _reduce_logarithm(x)
    s = f / (f + 2)
    square = s * s
    series = square * _polynomial(square, coefficients.LOG)
    return n.fma(ln2[0], n.fma(ln2[1], s.fma(series - f, f)))


def log(x: Vec) -> Vec:
    return _log_or_special(x, _finite_log(x))


def log1p(x: Vec) -> Vec:
    """The logarithm of the rounded sum, corrected to first order for what the rounding lost."""
    total = x + 1
    corrected = _finite_log(total) + (x - (total - 1)) / total
    return _log_or_special(total, corrected).intrinsic("copysign", x)


def atanh(x: Vec) -> Vec:
    size = x.intrinsic("fabs")
    return (log1p((size + size) / (1 - size)) * 0.5).intrinsic("copysign", x)


def _exact_sum(larger: Vec, smaller: Vec) -> tuple[Vec, Vec]:
    """The rounded sum, and what the rounding lost."""
    total = larger + smaller
    return total, larger - total + smaller


def _exact_product(x: Vec, y: Vec) -> tuple[Vec, Vec]:
    """The rounded product, and what the rounding lost."""
    product = x * y
    return product, _fused(x, y, -product)


def _fine_log(x: Vec) -> tuple[Vec, Vec]:
    """As `_finite_log`, but as a sum of two parts: each large term keeps its rounding error."""
    form, (n, f) = _FORMATS[x.dtype], _reduce_logarithm(x)
    divisor, divisor_low = _exact_sum(x.code.const(2, x.dtype), f)
    inverse = 1 / divisor
    s = f * inverse
    s_low = (_fused(-s, divisor, f) - s * divisor_low) * inverse

    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    series = square * _polynomial(square, coefficients.FINE_LOG)
    factor, factor_low = _exact_sum(x.code.const(form.two_thirds[0], x.dtype), series)
    tail, low = _exact_product(cube, factor)
    low = cube.fma(factor_low + form.two_thirds[1], square_low.fma(s, cube_low).fma(factor, low))
    slope = square.fma(square.fma(2, 2), 2)  # of 2 atanh at s
    low = n.fma(form.ln2[1], s_low.fma(slope, low))

    high, first_low = _exact_sum(n * form.ln2[0], s + s)
    high, second_low = _exact_sum(high, tail)
    return _exact_sum(high, low + first_low + second_low)


def power(x: Vec, y: Vec) -> Vec:
    """`exp(y log |x|)`. The error of that exponent becomes the result's, so it gets two parts."""
    size = x.intrinsic("fabs")
    high, low = _fine_log(size)
    exponent, rest = _exact_product(_log_or_special(size, high), y)
    in_range = exponent.intrinsic("fabs") < _FORMATS[x.dtype].exp_limit
    result = exp(exponent, in_range.select(low.fma(y, rest), 0))

    is_whole, half = y.intrinsic("trunc").eq(y), y * 0.5
    is_odd = is_whole & half.intrinsic("trunc").ne(half)
    result = is_odd.select(result.intrinsic("copysign", x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    is_one = y.eq(0) | x.eq(1) | (x.eq(-1) & y.intrinsic("fabs").eq(math.inf))
    return is_one.select(1, result)


# Angles.


def _circular(x: Vec, name: str, combine: Callable[[Vec, Vec, Vec], Vec], *, is_odd: bool) -> Vec:
    """`combine(n, sin r, cos r)`, where `|x| = n pi / 2 + r`, made an even or an odd function."""
    form, size = _FORMATS[x.dtype], x.intrinsic("fabs")
    n, quadrant = _nearest(size, 2 / math.pi)
    r = size
    for part in form.half_pi:
        r = _fused(n, -part, r)
    square = r * r
    cosine = square.fma(_polynomial(square, coefficients.COS), 1)
    result = combine(quadrant, _odd(r, square, coefficients.SIN), cosine)
    result = _is_negative(x).select(-result, result) if is_odd else result
    return _unless(size > form.angle_limit, result, name, x)


def _is_negative(x: Vec) -> Vec:
    """Minus zero is, too."""
    return x.convert("bitcast", _FORMATS[x.dtype].bits) < 0


def _turned_sine(quadrant: Vec, sine: Vec, cosine: Vec) -> Vec:
    chosen = (quadrant & 1).eq(0).select(sine, cosine)
    return (quadrant & 2).eq(0).select(chosen, -chosen)


def _turned_tangent(quadrant: Vec, sine: Vec, cosine: Vec) -> Vec:
    even = (quadrant & 1).eq(0)
    return even.select(sine, -cosine) / even.select(cosine, sine)


def sin(x: Vec) -> Vec:
    return _circular(x, "sin", _turned_sine, is_odd=True)


def cos(x: Vec) -> Vec:
    return _circular(x, "cos", lambda n, *parts: _turned_sine(n + 1, *parts), is_odd=False)


def tan(x: Vec) -> Vec:
    return _circular(x, "tan", _turned_tangent, is_odd=True)


def _right_angles_less(count: int, angle: Vec) -> Vec:
    """`count * pi / 2 - angle`."""
    high, low, _ = _FORMATS[angle.dtype].half_pi
    return count * high - angle + count * low


def _reduce_arcsine(x: Vec) -> tuple[Vec, Vec]:
    """Whether `|x| > 1/2`; and then `acos |x| = 2 asin sqrt((1 - |x|) / 2)`, or else `asin |x|`."""
    size = x.intrinsic("fabs")
    steep = size > 0.5
    square = steep.select(size.fma(-0.5, 0.5), size * size)
    angle = _odd(steep.select(square.intrinsic("sqrt"), size), square, coefficients.ASIN)
    return steep, steep.select(angle + angle, angle)


def asin(x: Vec) -> Vec:
    steep, angle = _reduce_arcsine(x)
    return steep.select(_right_angles_less(1, angle), angle).intrinsic("copysign", x)


def acos(x: Vec) -> Vec:
    steep, angle = _reduce_arcsine(x)
    near_the_ends = (x < 0).select(_right_angles_less(2, angle), angle)
    return steep.select(near_the_ends, _right_angles_less(1, angle.intrinsic("copysign", x)))


def _arctangent(ratio: Vec, steep: Vec) -> Vec:
    """`atan(ratio)` for a ratio in [0, 1], or `atan(1 / ratio)` where `steep`."""
    angle = _odd(ratio, ratio * ratio, coefficients.ATAN)
    return steep.select(_right_angles_less(1, angle), angle)


def atan(x: Vec) -> Vec:
    size = x.intrinsic("fabs")
    steep = size > 1
    return _arctangent(steep.select(1 / size, size), steep).intrinsic("copysign", x)


def atan2(y: Vec, x: Vec) -> Vec:
    rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
    steep = rise > run
    ratio = steep.select(run, rise) / steep.select(rise, run)
    # Two zeros and two infinities have an angle, though they have no ratio.
    ratio = rise.eq(run).select(rise.eq(0).select(rise, 1), ratio)
    angle = _arctangent(ratio, steep)
    return _is_negative(x).select(_right_angles_less(2, angle), angle).intrinsic("copysign", y)


_FUNCTIONS: dict[str, Callable[..., Vec]] = {
    "pow": power,
    **{f.__name__: f for f in (fmod, exp, expm1, tanh, sinh, cosh, erf, log, log1p, atanh)},
    **{f.__name__: f for f in (sin, cos, tan, asin, acos, atan, atan2)},
}
