"""Special functions that are written in other operations."""

from __future__ import annotations

import math

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float64
from treadle.ir.op import LEADING
from treadle.ir.primitives.special import polynomial
from treadle.ops.declaration import operation
from treadle.ops.elementwise import where
from treadle.ops.promotion import to_floating, widened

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


@composite(lambda grad, out: grad * _erfinv_slope(out), lengths=(LEADING,))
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
