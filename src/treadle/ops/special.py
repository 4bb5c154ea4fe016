"""Special functions that are written in other operations."""

from __future__ import annotations

import math

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ops.elementwise import where
from treadle.ops.promotion import to_floating
from treadle.ops.registry import export, in_place, method

_WINITZKI = 0.147
_NEWTON_STEPS = 4


def _erfinv_slope(out: Tensor) -> Tensor:
    return out.square().exp() * (math.sqrt(math.pi) / 2)


@composite(lambda grad, out: grad * _erfinv_slope(out))
def _erfinv(x: Tensor) -> Tensor:
    """Winitzki's closed form, which is good to 0.2%, and then Newton's method, in float64."""
    y = x.double()
    log = (-y * y).log1p()
    centre = 2 / (math.pi * _WINITZKI) + log / 2
    root = y.sign() * ((centre * centre - log / _WINITZKI).sqrt() - centre).clamp(min=0).sqrt()
    for _ in range(_NEWTON_STEPS):
        root = root - (root.erf() - y) * _erfinv_slope(root)
    return where(y.abs() == 1, y * math.inf, root).to(x.dtype)


@in_place
@method
def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`: infinite at -1 and 1, and NaN beyond."""
    return _erfinv(to_floating(input))


export(globals())
