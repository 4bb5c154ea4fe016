"""The less common functions of the C library: formulas where there are any, or else host calls."""

from __future__ import annotations

import math
from typing import Any

from treadle.ir.dtypes import bool_, int32
from treadle.ir.op import ALWAYS, Operand, Primitive, Vjp
from treadle.ir.primitives.derived import formula, isinf, isnan, sign
from treadle.ir.primitives.pointwise import ANY, eq, ne, sqrt, trunc, where
from treadle.ir.types import TensorType, broadcast_shapes, type_of

#: Beyond this, one is lost beside a square even in float64.
_HUGE = 2.0**28


def _asinh(xp: Any, x: Operand) -> Operand:
    size = xp.abs(x)
    is_huge = size > _HUGE
    excess = where(is_huge, 0, size * size / (1 + xp.sqrt(1 + size * size)))
    result = xp.log1p(size + excess)
    result = where(is_huge, result + math.log(2), result)
    return where(x > 0, result, where(x < 0, -result, x))


def _acosh(xp: Any, x: Operand) -> Operand:
    is_huge = x > _HUGE
    result = xp.log1p(x - 1 + where(is_huge, 0, xp.sqrt(x - 1) * xp.sqrt(x + 1)))
    return where(is_huge, result + math.log(2), result)


asinh = formula(
    "asinh", _asinh, lambda grad, x: grad / sqrt(x * x + 1), reference=lambda xp, x: xp.arcsinh(x)
)
acosh = formula(
    "acosh", _acosh, lambda grad, x: grad / sqrt(x * x - 1), reference=lambda xp, x: xp.arccosh(x)
)
frac = formula(
    "frac", lambda xp, x: x - trunc(x), lambda grad: grad, reference=lambda xp, x: x - xp.trunc(x)
)


def _hypot(xp: Any, x: Operand, y: Operand) -> Operand:
    """Scaled, so that no square overflows or vanishes."""
    longer = xp.maximum(xp.abs(x), xp.abs(y))
    ratio = xp.minimum(xp.abs(x), xp.abs(y)) / where(eq(longer, 0), 1, longer)
    return where(isinf(x) | isinf(y), math.inf, longer * xp.sqrt(1 + ratio * ratio))


hypot = formula(
    "hypot",
    _hypot,
    (
        lambda grad, x, out: grad * (x / where(eq(out, 0), 1, out)),
        lambda grad, y, out: grad * (y / where(eq(out, 0), 1, out)),
    ),
    reference=lambda xp, x, y: xp.hypot(x, y),
)

# A formula cannot see the sign of NaN, so on every route that counts as positive.
signbit = formula("signbit", lambda xp, x: (x < 0) | (1 / x < 0), returns=bool_)
copysign = formula(
    "copysign",
    lambda xp, x, y: where(signbit(y), -xp.abs(x), xp.abs(x)),
    (lambda grad, x, out: grad * (sign(x) * sign(out)), lambda grad: grad * 0),
    reference=lambda xp, x, y: xp.copysign(x, xp.fmin(y, math.inf)),
)


def _ignoring_nan(name: str, prefers_first: Any) -> Any:
    def is_first(x: Operand, y: Operand) -> Operand:
        return prefers_first(x, y) | ne(y, y)

    return formula(
        name,
        lambda xp, x, y: where(is_first(x, y), x, y),
        (
            lambda grad, x, y: where(ne(x, y), where(is_first(x, y), grad, 0), grad * 0.5),
            lambda grad, x, y: where(ne(x, y), where(is_first(x, y), 0, grad), grad * 0.5),
        ),
        reference=lambda xp, x, y: getattr(xp, name)(x, y),
        kinds=ANY,
    )


fmax = _ignoring_nan("fmax", lambda x, y: x >= y)
fmin = _ignoring_nan("fmin", lambda x, y: x <= y)
without_nan = formula(
    "without_nan",
    lambda xp, x: xp.where(xp.equal(x, x), x, 0),
    lambda grad, x: where(isnan(x), 0, grad),
)


def _on_host(name: str, vjp: Vjp = None, *, moves_only: bool = False) -> Primitive:
    """NumPy's function of two operands, which broadcast. The result has the dtype of the first."""
    return Primitive(
        name,
        reference=lambda xp, x, y: getattr(xp, name)(x, y),
        infer=lambda x, y: TensorType(broadcast_shapes(name, x.shape, y.shape), x.dtype),
        vjp=vjp,
        batch="broadcasts",
        direct=ALWAYS,
        moves_only=moves_only,
    )


gcd, lcm = _on_host("gcd"), _on_host("lcm")
nextafter = _on_host(
    "nextafter", (lambda grad, x, y: where(ne(x, y), grad, 0), None), moves_only=True
)
#: `x * 2 ** y` for integers `y`, without an overflow on the way.
ldexp: Primitive = _on_host("ldexp", (lambda grad, y: ldexp(grad, y), None))
frexp = Primitive(
    "frexp",
    reference=lambda xp, x: xp.frexp(x),
    infer=lambda x: (type_of(x), TensorType(tuple(x.shape), int32)),
    vjp=lambda grad, exponent: ldexp(grad, -exponent),
    results=("mantissa", "exponent"),
    batch="stacks",
    direct=ALWAYS,
)
