"""Maps of each number on its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from treadle.core.tensor import Size, Tensor
from treadle.distributions import constraints
from treadle.distributions.distribution import Distribution, broadcast_all, sum_last
from treadle.distributions.transforms.base import Fixed, Transform
from treadle.ir.types import broadcast_shapes
from treadle.nn.functional import logsigmoid
from treadle.ops.limits import finfo


class _Rising(Fixed):
    """An increasing function of each real number, without parameters."""

    bijective = True
    domain = constraints.real
    sign = 1


class ExpTransform(_Rising):
    """`y = exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Rising):
    """`y = 1 / (1 + exp(-x))`, kept off 0 and 1 so that the inverse is finite."""

    codomain = constraints.unit_interval

    @staticmethod
    def _inside(y: Tensor) -> Tensor:
        limits = finfo(y.dtype)
        return y.clamp(limits.tiny, 1 - limits.eps)

    def _call(self, x: Tensor) -> Tensor:
        return self._inside(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        y = self._inside(y)
        return y.log() - (-y).log1p()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)


class TanhTransform(_Rising):
    """`y = tanh(x)`. Use `cache_size=1` where `y` may round to 1."""

    codomain = constraints.interval(-1, 1)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        # 1 - tanh(x)^2 = 4 sigmoid(2x)^2 exp(-2x), whose logarithm does not overflow.
        return 2 * (math.log(2) + logsigmoid(2 * x) - x)


class AffineTransform(Transform):
    """`y = loc + scale * x`, on events that span the last `event_dim` dimensions."""

    bijective = True

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, event_dim: int = 0, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = constraints.independent(constraints.real, event_dim)

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        _, scale = broadcast_all(x, self.scale)
        return sum_last(scale.abs().log(), self.event_dim)

    @property
    def sign(self) -> Any:
        return _sign(self.scale)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return _broadcast(self, shape, self.loc, self.scale)

    inverse_shape = forward_shape

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, AffineTransform)
            and self.event_dim == other.event_dim
            and _same(self.loc, other.loc)
            and _same(self.scale, other.scale)
        )


def _sign(x: Tensor | float) -> Any:
    return x.sign() if isinstance(x, Tensor) else math.copysign(1, x)


def _broadcast(owner: Transform, shape: Sequence[int], *parameters: Tensor | float) -> Size:
    own = (getattr(x, "shape", ()) for x in parameters)
    return Size(broadcast_shapes(type(owner).__name__, tuple(shape), *own))


def _same(a: Tensor | float, b: Tensor | float) -> bool:
    equal: Any = a is b or a == b  # no values are read for a shared one, so it can be captured
    return bool(equal.all() if isinstance(equal, Tensor) else equal)


class SoftplusTransform(_Rising):
    """`y = log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return -logsigmoid(-x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x)


class AbsTransform(Fixed):
    """`y = |x|`, which has no true inverse."""

    domain, codomain = constraints.real, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class PowerTransform(Transform):
    """`y = x^exponent`, of positive numbers."""

    bijective = True
    domain = codomain = constraints.positive

    def __init__(self, exponent: Tensor | float, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.exponent = exponent

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        x, exponent = broadcast_all(x, self.exponent)
        return exponent.abs().log() + (exponent - 1) * x.log()

    @property
    def sign(self) -> Any:
        return _sign(self.exponent)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return _broadcast(self, shape, self.exponent)

    inverse_shape = forward_shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PowerTransform) and _same(self.exponent, other.exponent)


class CumulativeDistributionTransform(Transform):
    """`y = distribution.cdf(x)`."""

    bijective = True
    codomain = constraints.unit_interval
    sign = 1

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution, self.domain = distribution, distribution.support

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)
