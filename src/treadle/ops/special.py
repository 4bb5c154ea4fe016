"""Special functions that `treadle` offers beside `treadle.special`."""

from __future__ import annotations

import math

from treadle.core.composite import composite
from treadle.core.fused import number
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float64
from treadle.ir.op import Joint
from treadle.ir.primitives import scipy_special, special
from treadle.ir.primitives.special import polynomial
from treadle.ops.arguments import as_int, check_tensors
from treadle.ops.creation import arange
from treadle.ops.declaration import function, method, operation
from treadle.ops.elementwise import where
from treadle.ops.promotion import TensorOrNumber, promote, to_floating, widened

#: With `w = -log(1 - x * x)`, polynomials that interpolate `erfinv(x) / x` at Chebyshev points, to
#: 5e-8: in `w - 2.5` up to `w = 5`, and in `sqrt(w) - 4` from there to the last float64 below one.
_CENTRE = (
    *(1.501409360e00, 2.466402791e-01, -4.177392875e-03, -1.252726392e-03, 2.183493862e-04),
    *(-4.972419687e-06, -3.463985269e-06, 4.681313474e-07, 2.333596730e-08, -8.931925923e-09),
)
_TAILS = (
    *(3.839783923e00, 1.009492842e00, 1.257013379e-03, -8.655246430e-04, 3.313191816e-04),
    *(-1.267904570e-04, 4.185897031e-05, -2.205979819e-05, 2.676109213e-05, -1.524924817e-05),
    *(1.170348593e-06, 1.558248390e-06, -3.643451673e-07),
)


def _erfinv_slope(out: Tensor) -> Tensor:
    return out.square().exp() * (math.sqrt(math.pi) / 2)


@composite(lambda grad, out: grad * _erfinv_slope(out))
def _erfinv(x: Tensor) -> Tensor:
    """The polynomials, and for float64 two steps of Newton's method."""
    y = widened(x)
    w = -((1 - y) * (1 + y)).log()
    root = y * where(w < 5, polynomial(_CENTRE, w - 2.5), polynomial(_TAILS, w.sqrt() - 4))
    for _ in range(2 if x.dtype is float64 else 0):
        root = root - (root.erf() - y) * _erfinv_slope(root)
    return where(y.abs() == 1, y * math.inf, root).to(x.dtype)


@operation(in_place=True)
def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`: infinite at -1 and 1, and NaN beyond."""
    return _erfinv(to_floating(input))


@operation(in_place=True)
def erfc(input: Tensor) -> Tensor:
    """`1 - erf(x)`, which stays exact where that is tiny."""
    return scipy_special.erfc(to_floating(input))


# Relatives of the gamma function.


def floating_pair(name: str, x: TensorOrNumber, y: TensorOrNumber) -> list[Tensor]:
    """Two operands, of which one may be a number, as tensors of one floating dtype."""
    check_tensors(name, y if isinstance(y, Tensor) else x)
    both = promote(name, x, y, floating=True)
    dtype = next(z.dtype for z in both if isinstance(z, Tensor))
    return [z if isinstance(z, Tensor) else number(z, dtype) for z in both]


@function
def polygamma(n: int, input: Tensor) -> Tensor:
    """The derivative of `digamma` of order `n`."""
    check_tensors("polygamma", input)
    if as_int("polygamma", n) < 0:
        raise RuntimeError(f"polygamma: the order cannot be negative, but got {n}.")
    return special.polygamma(to_floating(input), order=int(n))


@method(in_place=True)
def _polygamma(self: Tensor, n: int) -> Tensor:
    """The derivative of `digamma` of order `n`."""
    return polygamma(n, self)


@operation(in_place=True)
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the gamma function of `p` dimensions."""
    if as_int("mvlgamma", p) < 1:
        raise RuntimeError(f"mvlgamma: expected p to be at least 1, but got {p}.")
    x = to_floating(input)
    shifts = arange(p, dtype=x.dtype.compute, device=x.device) / 2
    total = (widened(x).unsqueeze(-1) - shifts).lgamma().sum(-1)
    return (total + p * (p - 1) / 4 * math.log(math.pi)).to(x.dtype)


@operation(in_place=True)
def igamma(input: Tensor, other: Tensor) -> Tensor:
    """The regularised lower incomplete gamma function of the shape `input`, up to `other`."""
    return scipy_special.gammainc(*floating_pair("igamma", input, other))


@operation(in_place=True)
def igammac(input: Tensor, other: Tensor) -> Tensor:
    """`1 - igamma(input, other)`, which stays exact where that is tiny."""
    return scipy_special.gammaincc(*floating_pair("igammac", input, other))


@operation(in_place=True)
def i0(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind and order zero."""
    return scipy_special.bessel_i(to_floating(input), order=0)


# Exponentials and logarithms.


@operation(in_place=True)
def exp2(input: Tensor) -> Tensor:
    """`2 ** x`"""
    return 2 ** to_floating(input)


def _logit_vjp(grad: Tensor, x: Tensor, eps: float | None) -> list[Tensor]:
    p, margin = widened(x), eps or 0.0
    is_outside = (p < margin) | (p > 1 - margin)
    slope = 1 / where(is_outside, 1, p * (1 - p))
    return [widened(grad) * where(is_outside, math.nan if eps is None else 0, slope)]


@composite(Joint(_logit_vjp))
def _logit(x: Tensor, *, eps: float | None) -> Tensor:
    p = widened(x)
    if eps is not None:
        p = where(p < eps, eps, where(p > 1 - eps, 1 - eps, p))
    return (p / (1 - p)).log().to(x.dtype)


@operation(in_place=True)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """`log(x / (1 - x))`, the inverse of `sigmoid`, of `x` clamped to `[eps, 1 - eps]`."""
    return _logit(to_floating(input), eps=None if eps is None else float(eps))


def _times_logarithm_vjp(grad: Tensor, x: Tensor, y: Tensor, shifted: bool) -> list[Tensor]:
    g, x, y = widened(grad), widened(x), widened(y)
    argument = y + 1 if shifted else y
    is_void = (x == 0) & (argument <= 0)
    logarithm = where(is_void, 0, y).log1p() if shifted else where(is_void, 1, y).log()
    return [g * logarithm, g * x / where(is_void, 1, argument)]


@composite(Joint(_times_logarithm_vjp))
def times_logarithm(x: Tensor, y: Tensor, *, shifted: bool) -> Tensor:
    """`x * log(y)`, or `x * log1p(y)` if `shifted`: zero where `x` is, unless `y` is NaN."""
    product = widened(x) * (widened(y).log1p() if shifted else widened(y).log())
    return where((x == 0) & (y == y), 0, product).to(x.dtype)


@operation(in_place=True)
def xlogy(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """`input * log(other)`, and zero where `input` is zero."""
    return times_logarithm(*floating_pair("xlogy", input, other), shifted=False)


#: The series of `sin(x) / x` in `x * x`, whose derivatives do not cancel near zero.
_SINC = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)]


@composite()
def sine_ratio(x: Tensor, *, scale: float) -> Tensor:
    """`sin(y) / y` for `y = scale * x`."""
    y = widened(x) * scale
    is_near = y.abs() < 0.5
    near, far = where(is_near, y, 0), where(is_near, 1, y)
    return where(is_near, polynomial(_SINC, near * near), far.sin() / far).to(x.dtype)


@operation(in_place=True)
def sinc(input: Tensor) -> Tensor:
    """`sin(pi * x) / (pi * x)`, and one at zero."""
    return sine_ratio(to_floating(input), scale=math.pi)
