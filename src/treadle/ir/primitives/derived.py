"""Elementwise primitives that are formulas in simpler ones, so that no back end has to learn them.

A formula is written once, against an array namespace: NumPy's or CuPy's makes it the reference,
and `PRIMITIVES` makes it the expansion.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from treadle.ir.dtypes import bool_
from treadle.ir.op import Operand, Primitive, Vjp
from treadle.ir.primitives import pointwise
from treadle.ir.primitives.control import check
from treadle.ir.primitives.pointwise import (
    ANY,
    INTEGERS,
    NUMBERS,
    Elementwise,
    as_dtype,
    cast,
    trunc,
    where,
)
from treadle.ir.primitives.reductions import largest
from treadle.ir.types import Array

#: Primitives under the names that NumPy gives them.
PRIMITIVES = SimpleNamespace(
    abs=pointwise.absolute,
    equal=pointwise.eq,
    exp=pointwise.exp,
    floor=pointwise.floor,
    floor_divide=pointwise.floor_divide,
    log=pointwise.log,
    log1p=pointwise.log1p,
    maximum=pointwise.maximum,
    minimum=pointwise.minimum,
    not_equal=pointwise.ne,
    remainder=pointwise.remainder,
    right_shift=pointwise.shift_right,
    rint=pointwise.rint,
    sin=pointwise.sin,
    sqrt=pointwise.sqrt,
    tan=pointwise.tan,
    where=pointwise.where,
    ones_like=lambda x: cast(pointwise.eq(x, x) | pointwise.ne(x, x), dtype=x.dtype),
)


def formula(
    name: str,
    function: Callable[..., Any],
    vjp: Vjp = None,
    *,
    reference: Callable[..., Any] | None = None,
    **options: Any,
) -> Elementwise:
    """The primitive `function(xp, *operands)`. Give a `reference` if NumPy has one."""

    def expand(*operands: Operand, **params: Any) -> Operand:
        wide = [as_dtype(x, x.dtype.compute) for x in operands]
        return as_dtype(function(PRIMITIVES, *wide, **params), op.infer(*operands, **params).dtype)

    op = Elementwise(name, reference or function, vjp, expand=expand, **options)
    return op


def _flat(grad: Operand) -> Operand:
    return grad * 0


square = formula("square", lambda xp, x: x * x, lambda grad, x: grad * (2 * x), kinds=NUMBERS)
reciprocal = formula("reciprocal", lambda xp, x: 1 / x, lambda grad, out: -grad * (out * out))
rsqrt = formula(
    "rsqrt", lambda xp, x: 1 / xp.sqrt(x), lambda grad, out: -0.5 * grad * (out * out * out)
)
sigmoid: Elementwise = formula(
    "sigmoid", lambda xp, x: 1 / (1 + xp.exp(-x)), lambda grad, out: grad * (1 - out) * out
)


def _logarithm(name: str, base: int) -> Elementwise:
    def function(xp: Any, x: Operand) -> Operand:
        # The quotient may miss the whole result of an exact power, which `floor` would show.
        rough = xp.log(x) / math.log(base)
        whole = xp.rint(rough)
        slack = 2 * float(np.finfo(x.dtype.numpy).eps)
        return xp.where(xp.abs(rough - whole) < slack * xp.abs(whole), whole, rough)

    return formula(
        name,
        function,
        lambda grad, x: grad / (x * math.log(base)),
        reference=lambda xp, x: getattr(xp, name)(x, dtype=xp.float64),
    )


log2 = _logarithm("log2", 2)
log10 = _logarithm("log10", 10)


def _sign(xp: Any, x: Array) -> Array:
    signs = xp.sign(x)
    is_clean = xp is np and not np.count_nonzero(np.isnan(signs))
    return signs if is_clean else xp.where(x == x, signs, 0)


#: The sign of NaN is zero.
sign = formula(
    "sign",
    lambda xp, x: xp.where(x > 0, xp.ones_like(x), 0) - xp.where(x < 0, xp.ones_like(x), 0),
    _flat,
    reference=_sign,
    kinds=NUMBERS,
)
isnan = formula("isnan", lambda xp, x: xp.not_equal(x, x), kinds=ANY, returns=bool_)
isinf = formula(
    "isinf",
    lambda xp, x: xp.equal(xp.abs(x), math.inf),
    reference=lambda xp, x: xp.isinf(x),
    returns=bool_,
)
isfinite = formula(
    "isfinite",
    lambda xp, x: xp.abs(x) < math.inf,
    reference=lambda xp, x: xp.isfinite(x),
    returns=bool_,
)


def _logical(name: str, combine: Elementwise) -> Elementwise:
    return formula(
        name,
        lambda xp, x, y: combine(xp.not_equal(x, 0), xp.not_equal(y, 0)),
        reference=lambda xp, x, y: getattr(xp, name)(x, y),
        kinds=ANY,
        returns=bool_,
    )


logical_and = _logical("logical_and", pointwise.bit_and)
logical_or = _logical("logical_or", pointwise.bit_or)
logical_xor = _logical("logical_xor", pointwise.bit_xor)


def _nan_to_num(xp: Any, x: Operand, nan: Operand, high: Operand, low: Operand) -> Operand:
    bounded = xp.where(xp.equal(x, math.inf), high, xp.where(xp.equal(x, -math.inf), low, x))
    return xp.where(xp.not_equal(x, x), nan, bounded)


def _nan_to_num_if_any(xp: Any, x: Array, *replacements: Any) -> Array:
    is_clean = xp is np and np.count_nonzero(np.isfinite(x)) == x.size
    return x.copy() if is_clean else _nan_to_num(xp, x, *replacements)


nan_to_num = formula(
    "nan_to_num",
    _nan_to_num,
    lambda grad, x: where(isfinite(x), grad, 0),
    reference=_nan_to_num_if_any,
)


def _whole_power(xp: Any, x: Operand, *, exponent: int) -> Operand:
    if exponent < 0:
        return 1 / _whole_power(xp, x, exponent=-exponent)
    if exponent < 2:
        return x * 1 if exponent else xp.ones_like(x)
    half = x if exponent < 4 else _whole_power(xp, x, exponent=exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _whole_power_vjp(grad: Operand, x: Operand, exponent: int) -> Operand:
    return grad * (exponent * whole_power(x, exponent=exponent - 1) if exponent else 0)


#: `x ** exponent` by multiplication.
whole_power: Elementwise = formula("pow", _whole_power, _whole_power_vjp, kinds=NUMBERS)


def _integer_power(xp: Any, x: Operand, y: Operand) -> Operand:
    result, factor = xp.ones_like(x), x
    for bit in range(8 * x.dtype.itemsize):
        result = xp.where(xp.not_equal(xp.right_shift(y, bit) & 1, 0), result * factor, result)
        factor = factor * factor
    return xp.where((y < 0) & xp.not_equal(xp.abs(x), 1), 0, result)


def _power_of_arrays(xp: Any, x: Array, y: Array) -> Array:
    magnitude = xp.abs(y)
    try:
        powers = xp.asarray(xp.power(x, magnitude))
    except ValueError:  # the lowest integer has no magnitude
        return _power_of_arrays(xp, x, xp.where(magnitude < 0, -2, y))
    xp.putmask(powers, (magnitude != y) & (xp.sign(x) != x), 0)
    return powers


#: Negative powers round towards zero.
integer_power = formula(
    "pow",
    _integer_power,
    reference=_power_of_arrays,
    kinds=INTEGERS,
)


def _floored_quotient(xp: Any, x: Operand, y: Operand) -> Operand:
    # Flooring the rounded quotient would make 1 // 0.1 ten, though ten times 0.1 is above one.
    whole = xp.rint((x - xp.remainder(x, y)) / y)
    beyond = xp.where(x * y < 0, x * 0 - 1, x * 0)
    return xp.where(xp.equal(y, 0), x / y, xp.where(xp.equal(xp.abs(y), math.inf), beyond, whole))


floored_quotient = formula(
    "floor_divide",
    _floored_quotient,
    (_flat, _flat),
    reference=lambda xp, x, y: xp.floor_divide(x, y),
)


def _truncated_quotient(xp: Any, x: Operand, y: Operand) -> Operand:
    floored = xp.floor_divide(x, y)
    return xp.where((floored < 0) & xp.not_equal(floored * y, x), floored + 1, floored)


def _fmod(xp: Any, x: Operand, y: Operand) -> Operand:
    if not x.dtype.is_floating_point:  # the lowest integer has no magnitude
        return x - _truncated_quotient(xp, x, y) * y
    magnitude = xp.remainder(xp.abs(x), xp.abs(y))
    return xp.where(x < 0, -magnitude, magnitude)


fmod = formula(
    "fmod",
    _fmod,
    (lambda grad: grad, lambda grad, x, y: -grad * trunc(x / y)),
    reference=lambda xp, x, y: xp.fmod(x, y),
    kinds=NUMBERS,
)


#: The quotient of integers, rounded towards zero.
truncated_quotient = formula(
    "div",
    _truncated_quotient,
    reference=lambda xp, x, y: xp.floor_divide(x - xp.fmod(x, y), y),
    kinds=INTEGERS,
)


class IntegerDivisionError(ZeroDivisionError, RuntimeError):
    """PyTorch raises the second base for this."""


BY_ZERO = "{}: integer division by zero."


def _check_divisor(xp: Any, y: Array, *, operation: str) -> Any:
    if xp.count_nonzero(y) < y.size:
        raise IntegerDivisionError(BY_ZERO.format(operation))
    return ()


def _check_divisor_by_reduction(y: Operand, *, operation: str) -> Any:
    if 0 in y.shape:
        return ()
    any_zero = largest(pointwise.eq(y, 0), axes=tuple(range(len(y.shape))), keepdim=False)
    return check(any_zero, error=IntegerDivisionError, message=BY_ZERO.format(operation))


#: Raise if `y` holds a zero.
check_divisor = Primitive(
    "check_divisor",
    reference=_check_divisor,
    infer=lambda y, *, operation: (),
    results=(),
    expand=_check_divisor_by_reduction,
    effect=True,
)


def _logaddexp(xp: Any, x: Operand, y: Operand) -> Operand:
    # Equal infinities have no difference.
    distance = xp.where(xp.equal(x, y), 0, xp.abs(x - y))
    return xp.maximum(x, y) + xp.log1p(xp.exp(-distance))


def _logaddexp_vjp(grad: Operand, x: Operand, y: Operand) -> Operand:
    # A term of minus infinity adds nothing, and equal infinities have no difference.
    is_tie = pointwise.eq(x, y) & isinf(x)
    return where(pointwise.eq(x, -math.inf), 0, grad * sigmoid(where(is_tie, 0, x - y)))


logaddexp = formula(
    "logaddexp",
    _logaddexp,
    (_logaddexp_vjp, lambda grad, x, y: _logaddexp_vjp(grad, y, x)),
    reference=lambda xp, x, y: xp.logaddexp(x, y),
)

# Bounds that are numbers. Unlike `maximum` and `minimum`, these give `x` no gradient on a tie.
clamp_min = formula(
    "clamp",
    lambda xp, x, low: xp.maximum(x, low),
    (lambda grad, x, low: where(x > low, grad, 0), None),
    kinds=NUMBERS,
)
clamp_max = formula(
    "clamp",
    lambda xp, x, high: xp.minimum(x, high),
    (lambda grad, x, high: where(x < high, grad, 0), None),
    kinds=NUMBERS,
)


def _clamp(xp: Any, x: Operand, low: Operand, high: Operand) -> Operand:
    return xp.minimum(xp.maximum(x, low), high)


clamp = formula(
    "clamp",
    _clamp,
    (lambda grad, x, low, high: where((x > low) & (x < high), grad, 0), None, None),
    kinds=NUMBERS,
)


# Bounds that are tensors share the gradient with `x` on a tie.
clamp_between = formula(
    "clamp",
    _clamp,
    (
        lambda grad, x, low, high: where(
            (x < low) | (x > high),
            0,
            where(((x == low) | (x == high)) & (low < high), grad / 2, grad),
        ),
        lambda grad, x, low, high: where(
            (x < low) & (low <= high), grad, where((x == low) & (low < high), grad / 2, 0)
        ),
        lambda grad, x, low, high: where(
            (x > high) | (high < low), grad, where((x == high) & (low < high), grad / 2, 0)
        ),
    ),
    kinds=NUMBERS,
)


def _lerp(xp: Any, x: Operand, end: Operand, weight: Operand) -> Operand:
    step, is_near_start = end - x, weight < 0.5
    from_start = x + weight * step
    if is_near_start is True:  # a Python number, as in a moving average
        return from_start
    return xp.where(is_near_start, from_start, end - step * (1 - weight))


lerp = formula(
    "lerp",
    _lerp,
    (
        lambda grad, weight: grad * (1 - weight),
        lambda grad, weight: grad * weight,
        lambda grad, x, end: grad * (end - x),
    ),
)


def _times(scale: Operand, x: Operand) -> Operand:
    return x if type(scale) is float and scale == 1 else scale * x


addcmul = formula(
    "addcmul",
    lambda xp, x, a, b, scale: x + _times(scale, a) * b,
    (
        lambda grad: grad,
        lambda grad, b, scale: grad * (b * scale),
        lambda grad, a, scale: grad * (a * scale),
        lambda grad, a, b: grad * a * b,
    ),
    kinds=NUMBERS,
)
addcdiv = formula(
    "addcdiv",
    lambda xp, x, a, b, scale: x + _times(scale, a) / b,
    (
        lambda grad: grad,
        lambda grad, b, scale: grad * (scale / b),
        lambda grad, a, b, scale: -grad * (scale * a / b / b),
        lambda grad, a, b: grad * a / b,
    ),
)
