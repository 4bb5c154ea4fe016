"""Special functions, element by element. SciPy computes most of them, on the host."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treadle.core.missing import lacking as _lacking
from treadle.core.tensor import Tensor
from treadle.ir.op import Primitive
from treadle.ir.primitives import scipy_special as _scipy
from treadle.ops.declaration import function, functions_of, named
from treadle.ops.elementwise import digamma, erf, expm1, lgamma, log1p, round, sigmoid, where
from treadle.ops.promotion import TensorOrNumber, to_floating
from treadle.ops.reductions import log_softmax, logsumexp, softmax
from treadle.ops.special import (
    erfc,
    erfinv,
    exp2,
    floating_pair,
    i0,
    igamma,
    igammac,
    logit,
    mvlgamma,
    polygamma,
    sinc,
    sine_ratio,
    times_logarithm,
    xlogy,
)

expit, gammaln, multigammaln, psi = sigmoid, lgamma, mvlgamma, digamma
gammainc, gammaincc, modified_bessel_i0 = igamma, igammac, i0


def _unary(name: str, op: Primitive, doc: str, **params: Any) -> Callable[[Tensor], Tensor]:
    def body(input: Tensor) -> Tensor:
        return op(to_floating(input), **params)

    return function(named(body, name, doc))


erfcx = _unary("erfcx", _scipy.erfcx, "`exp(x ** 2) * erfc(x)`")
ndtr = _unary("ndtr", _scipy.ndtr, "The cumulative distribution of the standard normal.")
ndtri = _unary("ndtri", _scipy.ndtri, "The inverse of `ndtr`.")
log_ndtr = _unary("log_ndtr", _scipy.log_ndtr, "`log(ndtr(x))`, which stays finite far below zero.")
airy_ai = _unary("airy_ai", _scipy.airy, "The Airy function Ai.", slope=False)


def _bessel(pattern: str, op: Primitive, doc: str) -> list[Callable[[Tensor], Tensor]]:
    return [_unary(pattern.format(n), op, doc.format(n), order=n) for n in (0, 1)]


bessel_j0, bessel_j1 = _bessel("bessel_j{}", _scipy.bessel_j, "The Bessel function J{}.")
bessel_y0, bessel_y1 = _bessel("bessel_y{}", _scipy.bessel_y, "The Bessel function Y{}.")
modified_bessel_i1 = i1 = _unary("i1", _scipy.bessel_i, "The modified Bessel function I1.", order=1)
i0e, i1e = _bessel("i{}e", _scipy.scaled_bessel_i, "`exp(-|x|) * i{}(x)`")
modified_bessel_k0, modified_bessel_k1 = _bessel(
    "modified_bessel_k{}", _scipy.bessel_k, "The modified Bessel function K{}."
)
scaled_modified_bessel_k0, scaled_modified_bessel_k1 = _bessel(
    "scaled_modified_bessel_k{}", _scipy.scaled_bessel_k, "`exp(x) * modified_bessel_k{}(x)`"
)


@function
def spherical_bessel_j0(input: Tensor) -> Tensor:
    """`sin(x) / x`, with its limits at zero and at infinity."""
    x = to_floating(input)
    return where(x.isinf(), 0, sine_ratio(x, scale=1.0))


@function
def entr(input: Tensor) -> Tensor:
    """`-x * log(x)`: zero at zero, and minus infinity below."""
    x = to_floating(input)
    return where(x < 0, -math.inf, -xlogy(x, x))


@function
def xlog1py(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """`input * log1p(other)`, and zero where `input` is zero."""
    return times_logarithm(*floating_pair("special.xlog1py", input, other), shifted=True)


@function
def zeta(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """Hurwitz's `sum((other + k) ** -input)` over `k` from zero."""
    return _scipy.zeta(*floating_pair("special.zeta", input, other))


def _polynomial(name: str, family: str) -> Callable[[TensorOrNumber, TensorOrNumber], Tensor]:
    is_shifted = name.startswith("shifted")

    def body(input: TensorOrNumber, n: TensorOrNumber) -> Tensor:
        x, degree = floating_pair(f"special.{name}", input, n)
        return _scipy.polynomial(2 * x - 1 if is_shifted else x, degree.detach(), family=family)

    where = "on [0, 1]" if is_shifted else "at `input`"
    return function(named(body, name, f"That orthogonal polynomial of degree `n`, {where}."))


chebyshev_polynomial_t = _polynomial("chebyshev_polynomial_t", "chebyt")
chebyshev_polynomial_u = _polynomial("chebyshev_polynomial_u", "chebyu")
chebyshev_polynomial_v = _polynomial("chebyshev_polynomial_v", "chebyv")
chebyshev_polynomial_w = _polynomial("chebyshev_polynomial_w", "chebyw")
shifted_chebyshev_polynomial_t = _polynomial("shifted_chebyshev_polynomial_t", "chebyt")
shifted_chebyshev_polynomial_u = _polynomial("shifted_chebyshev_polynomial_u", "chebyu")
shifted_chebyshev_polynomial_v = _polynomial("shifted_chebyshev_polynomial_v", "chebyv")
shifted_chebyshev_polynomial_w = _polynomial("shifted_chebyshev_polynomial_w", "chebyw")
hermite_polynomial_h = _polynomial("hermite_polynomial_h", "hermite")
hermite_polynomial_he = _polynomial("hermite_polynomial_he", "hermitenorm")
laguerre_polynomial_l = _polynomial("laguerre_polynomial_l", "laguerre")
legendre_polynomial_p = _polynomial("legendre_polynomial_p", "legendre")

# Those that `treadle` has too, some under another name, and then this module's own.
__all__ = [
    "digamma",
    "erf",
    "erfc",
    "erfinv",
    "exp2",
    "expit",
    "expm1",
    "gammainc",
    "gammaincc",
    "gammaln",
    "i0",
    "log1p",
    "log_softmax",
    "logit",
    "logsumexp",
    "modified_bessel_i0",
    "modified_bessel_i1",
    "multigammaln",
    "polygamma",
    "psi",
    "round",
    "sinc",
    "softmax",
    "xlogy",
]
__all__ += functions_of(__name__)

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
