"""Special functions that SciPy computes on the host, in float64.

Their operands have one floating dtype, and broadcast.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from treadle.ir.op import ALWAYS, Operand, Primitive, Vjp
from treadle.ir.primitives.derived import sign
from treadle.ir.primitives.pointwise import eq, exp, log, where
from treadle.ir.primitives.special import lgamma
from treadle.ir.types import Array, TensorType, Typed, broadcast_shapes


def _by_scipy(name: str, vjp: Vjp, formula: Callable[..., Array] | None = None) -> Primitive:
    """SciPy's function `name`, or `formula(scipy.special, x, *others, **params)`."""

    def reference(xp: Any, x: Array, y: Array = None, **params: Any) -> Array:
        from scipy import special

        wide = [z.astype(np.float64, copy=False) for z in (x, y) if z is not None]
        return formula(special, *wide, **params) if formula else getattr(special, name)(*wide)

    def infer(*operands: Typed, **params: Any) -> TensorType:
        shape = broadcast_shapes(name, *[tuple(x.shape) for x in operands])
        return TensorType(shape, operands[0].dtype)

    return Primitive(
        name, reference=reference, infer=infer, vjp=vjp, batch="broadcasts", direct=ALWAYS
    )


def _no_rule(what: str) -> Callable[[], NoReturn]:
    def refuse() -> NoReturn:
        raise NotImplementedError(f"There is no derivative of {what}. Detach that operand.")

    return refuse


# The normal distribution.

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_ROOT_TAU = math.sqrt(math.tau)

erfc = _by_scipy("erfc", lambda grad, x: -_ERF_SLOPE * grad * exp(-x * x))
erfcx = _by_scipy("erfcx", lambda grad, x, out: grad * (2 * x * out - _ERF_SLOPE))
ndtr = _by_scipy("ndtr", lambda grad, x: grad * exp(-0.5 * x * x) / _ROOT_TAU)
ndtri = _by_scipy("ndtri", lambda grad, out: grad * exp(0.5 * out * out) * _ROOT_TAU)


def _log_ndtr_vjp(grad: Operand, x: Operand, out: Operand) -> Operand:
    # Far to the left, the density and the distribution vanish together.
    left = _ERF_SLOPE / math.sqrt(2) / erfcx(where(x < 0, x, 0) * -math.sqrt(0.5))
    return grad * where(x < 0, left, exp(where(x < 0, 0, -0.5 * x * x - out)) / _ROOT_TAU)


log_ndtr = _by_scipy("log_ndtr", _log_ndtr_vjp)


# Relatives of the gamma function. The rules call the first operand `x` and the second `y`.


def _gamma_density(shape: Operand, at: Operand) -> Operand:
    return exp((shape - 1) * log(where(eq(shape, 1) & eq(at, 0), 1, at)) - at - lgamma(shape))


gammainc = _by_scipy(
    "gammainc",
    (_no_rule("gammainc by its first operand"), lambda grad, x, y: grad * _gamma_density(x, y)),
)
gammaincc = _by_scipy(
    "gammaincc",
    (_no_rule("gammaincc by its first operand"), lambda grad, x, y: -grad * _gamma_density(x, y)),
)
zeta: Primitive = _by_scipy(
    "zeta", (_no_rule("zeta by its first operand"), lambda grad, x, y: -grad * x * zeta(x + 1, y))
)


# Bessel functions of whole orders, whose derivatives come from the neighbouring orders.


def _bessel(
    name: str, below: float, above: float, own: Callable[[Operand], Operand] | None = None
) -> Primitive:
    """`f'(n) = below * f(n - 1) + above * f(n + 1) + own(x) * f(n)`, for SciPy's `name(n, x)`."""

    def formula(special: Any, x: Array, *, order: int) -> Array:
        quick = getattr(special, name.replace("v", str(order)), None)
        return quick(x) if quick else getattr(special, name)(order, x)

    def vjp(grad: Operand, x: Operand, out: Operand, order: int) -> Operand:
        higher = op(x, order=order + 1)
        # The order -1 gives as much as the order 1.
        slope = below * op(x, order=order - 1) + above * higher if order else 2 * above * higher
        return grad * (slope + own(x) * out if own else slope)

    op = _by_scipy(name, vjp, formula)
    return op


bessel_j = _bessel("jv", 0.5, -0.5)
bessel_y = _bessel("yv", 0.5, -0.5)
bessel_i = _bessel("iv", 0.5, 0.5)
bessel_k = _bessel("kv", -0.5, -0.5)
#: Times `exp(-|x|)`, and times `exp(x)`.
scaled_bessel_i = _bessel("ive", 0.5, 0.5, lambda x: -sign(x))
scaled_bessel_k = _bessel("kve", -0.5, -0.5, lambda x: 1)

#: Ai, or its `slope`.
airy: Primitive = _by_scipy(
    "airy",
    lambda grad, x, slope: grad * (x * airy(x, slope=False) if slope else airy(x, slope=True)),
    lambda special, x, *, slope: np.where(x > 1e3, 0, special.airy(x)[slope]),
)


def _polynomial(special: Any, x: Array, degree: Array, *, family: str) -> Array:
    n = np.where(degree >= 0, degree, 0).astype(np.int64)
    if family in ("chebyv", "chebyw"):
        lower = special.eval_chebyu(n - 1, x)
        values = special.eval_chebyu(n, x) + (lower if family == "chebyw" else -lower)
    else:
        values = getattr(special, f"eval_{family}")(n, x)
    return np.where(degree > -1, values, 0)


#: The orthogonal polynomial of a `family`, at `x`, of the degree `y`. Negative degrees give zero.
polynomial = _by_scipy("polynomial", (_no_rule("an orthogonal polynomial"), None), _polynomial)
