"""Distributions of one real number."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from treadle.core.tensor import Tensor
from treadle.distributions import constraints
from treadle.distributions.constraints import Constraint
from treadle.distributions.derived import TransformedDistribution
from treadle.distributions.distribution import Distribution, broadcast_all
from treadle.distributions.transforms import ExpTransform
from treadle.ops.arguments import check_tensors
from treadle.ops.elementwise import where
from treadle.ops.random import rand, randn
from treadle.ops.special import erfinv

LOG_TWO_PI = math.log(2 * math.pi)


class Normal(Distribution):
    """The density `exp(-z^2 / 2) / (scale * sqrt(2 pi))`, where `z = (x - loc) / scale`."""

    has_rsample = True

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {"loc": constraints.real, "scale": constraints.positive}

    @property
    def support(self) -> Constraint:
        return constraints.real

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return self.loc + self.scale * randn(shape, dtype=self.loc.dtype, device=self.loc.device)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        z = (value - self.loc) / self.scale
        return -0.5 * (z.square() + LOG_TWO_PI) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return 0.5 + 0.5 * ((value - self.loc) / (math.sqrt(2) * self.scale)).erf()

    def icdf(self, value: Tensor) -> Tensor:
        check_tensors("Normal.icdf", value)
        # In float32, `2 p - 1` would lose the lower tail.
        z = math.sqrt(2) * erfinv(2 * value.double() - 1)
        return self.loc + self.scale * z.to(value.dtype)

    def entropy(self) -> Tensor:
        return self.scale.log() + 0.5 * (1 + LOG_TWO_PI)


class LogNormal(TransformedDistribution):
    """The exponential of `Normal(loc, scale)`."""

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        super().__init__(Normal(loc, scale, validate_args), ExpTransform(), validate_args)

    loc = property(lambda self: self.base_dist.loc, doc="That of the base distribution.")
    scale = property(lambda self: self.base_dist.scale, doc="That of the base distribution.")
    mean = property(lambda self: (self.loc + self.scale.square() / 2).exp())
    mode = property(lambda self: (self.loc - self.scale.square()).exp())
    variance = property(lambda self: self.scale.square().expm1() * self.mean.square())

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class Uniform(Distribution):
    """The density `1 / (high - low)` on `[low, high)`."""

    has_rsample = True

    def __init__(
        self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, validate_args=validate_args)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @property
    def support(self) -> Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def _width(self) -> Tensor:
        return self.high - self.low

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def variance(self) -> Tensor:
        return self._width.square() / 12

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return self.icdf(rand(shape, dtype=self.low.dtype, device=self.low.device))

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return where((self.low <= value) & (value < self.high), -self.entropy(), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return ((value - self.low) / self._width).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * self._width

    def entropy(self) -> Tensor:
        return self._width.log()
