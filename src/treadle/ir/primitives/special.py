"""The logarithm of the gamma function, and its derivatives of every order.

Each is moved up by the recurrence until its asymptotic series converges, and reflected for
negative arguments. That cancels digits, so they are computed in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.dtypes import float64
from treadle.ir.op import Operand, Vjp
from treadle.ir.primitives.derived import PRIMITIVES
from treadle.ir.primitives.pointwise import Elementwise, as_dtype

_SHIFT = 10
#: B(2), B(4), ...
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


def polynomial(coefficients: Sequence[float], x: Operand) -> Operand:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _lgamma(xp: Any, x: Operand) -> Operand:
    positive = xp.where(x <= 0, 1 - x, x)
    is_low = positive < _SHIFT
    rising = math.prod((positive + k for k in range(1, _SHIFT)), start=positive)
    z = xp.where(is_low, positive + _SHIFT, positive)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    series = polynomial(terms, 1 / (z * z)) / z + math.log(2 * math.pi) / 2
    value = (z - 0.5) * xp.log(z) - z + series - xp.log(xp.where(is_low, rising, 1))
    reflected = xp.log(math.pi / xp.abs(xp.sin(math.pi * (x - xp.rint(x))))) - value
    value = xp.where(xp.equal(x, 1) | xp.equal(x, 2), 0, xp.where(x <= 0, reflected, value))
    return xp.where(xp.equal(xp.abs(x), math.inf), math.inf, value)


def _cotangent_derivative(order: int) -> list[float]:
    """The derivative of `pi * cot(pi * x)` of that order, as a polynomial in the cotangent."""
    coefficients = [0.0, math.pi]
    for _ in range(order):
        slope = [k * c for k, c in enumerate(coefficients)][1:]
        coefficients = [
            -math.pi * (a + b) for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)
        ]
    return coefficients


def _polygamma(xp: Any, x: Operand, *, order: int) -> Operand:
    def inverse_power(v: Operand, exponent: int) -> Operand:
        return 1 / math.prod([v] * (exponent - 1), start=v)

    sign = (-1) ** order
    positive = xp.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    steps = sum(inverse_power(positive + k if k else positive, order + 1) for k in range(_SHIFT))
    terms = [
        b * math.factorial(2 * k + order - 1) / math.factorial(2 * k)
        for k, b in enumerate(_BERNOULLI, 1)
    ]
    leading = math.factorial(order - 1) * inverse_power(z, order) if order else -xp.log(z)
    series = polynomial(terms, 1 / (z * z)) * inverse_power(z, order + 2)
    value = -sign * (
        leading + series + math.factorial(order) * (steps + inverse_power(z, order + 1) / 2)
    )
    offset = x - xp.rint(x)
    reflected = sign * value - polynomial(
        _cotangent_derivative(order), 1 / xp.tan(math.pi * offset)
    )
    at_pole = math.inf if order % 2 else math.nan
    return xp.where(x < 0, xp.where(xp.equal(offset, 0), at_pole, reflected), value)


def _in_float64(name: str, function: Callable[..., Operand], vjp: Vjp) -> Elementwise:
    return Elementwise(
        name,
        lambda xp, x, **params: function(xp, x.astype(xp.float64), **params),
        vjp,
        expand=lambda x, **params: as_dtype(
            function(PRIMITIVES, as_dtype(x, float64), **params), x.dtype
        ),
        direct=0,  # one kernel is quicker than fifty calls of NumPy
    )


#: The derivative of `lgamma` of order `order + 1`.
polygamma: Elementwise = _in_float64(
    "polygamma", _polygamma, lambda grad, x, order: grad * polygamma(x, order=order + 1)
)
lgamma = _in_float64("lgamma", _lgamma, lambda grad, x: grad * polygamma(x, order=0))
