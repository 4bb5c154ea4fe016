"""Distributions of one unbounded number, which are drawn through their quantiles."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from treadle.core.tensor import Tensor
from treadle.distributions import constraints
from treadle.distributions.constraints import Constraint, nonnegative, positive, real
from treadle.distributions.continuous import Normal
from treadle.distributions.distribution import ByQuantile
from treadle.ops.elementwise import where


class _Located(ByQuantile):
    """`loc + scale * z`."""

    arg_constraints: Mapping[str, Constraint] = {"loc": real, "scale": positive}
    support = real

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale = self._take(validate_args, loc=loc, scale=scale)

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _z(self, value: Tensor) -> Tensor:
        return (self._checked(value) - self.loc) / self.scale


class Laplace(_Located):
    """The density `exp(-|z|) / (2 scale)`, where `z = (x - loc) / scale`."""

    mean = _Located.mode

    @property
    def variance(self) -> Tensor:
        return 2 * self.scale.square()

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._z(value).abs() - (2 * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        z = self._z(value)
        tail = 0.5 * where(z < 0, z, -z).exp()
        return where(z < 0, tail, 1 - tail)

    def icdf(self, value: Tensor) -> Tensor:
        z = (2 * where(value < 0.5, value, 1 - value)).log()
        return self.loc + self.scale * where(value < 0.5, z, -z)

    def entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()


class Cauchy(_Located):
    """The density `1 / (pi scale (1 + z^2))`, where `z = (x - loc) / scale`."""

    mean = property(lambda self: self._filled(math.nan))
    variance = property(lambda self: self._filled(math.inf))

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._z(value).square().log1p() - (math.pi * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._z(value).atan() / math.pi + 0.5

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (math.pi * (value - 0.5)).tan()

    def entropy(self) -> Tensor:
        return (4 * math.pi * self.scale).log()


class Gumbel(_Located):
    """The cdf `exp(-exp(-z))`, where `z = (x - loc) / scale`."""

    @property
    def mean(self) -> Tensor:
        return self.loc + np.euler_gamma * self.scale

    @property
    def variance(self) -> Tensor:
        return (math.pi * self.scale).square() / 6

    def log_prob(self, value: Tensor) -> Tensor:
        z = self._z(value)
        return -z - (-z).exp() - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return (-(-self._z(value)).exp()).exp()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * (-value.log()).log()

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + np.euler_gamma)


class _Folded(ByQuantile):
    """The absolute value of a distribution that is symmetric about zero."""

    arg_constraints: Mapping[str, Constraint] = {"scale": positive}
    support = nonnegative
    _whole: type[Normal | Cauchy]

    def __init__(self, scale: Tensor | float, validate_args: bool | None = None) -> None:
        (self.scale,) = self._take(validate_args, scale=scale)

    @property
    def base_dist(self) -> Normal | Cauchy:
        """The distribution before it was folded."""
        return self._whole(0, self.scale, validate_args=False)

    mode = property(lambda self: self._filled(0))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value)
        return where(value >= 0, self.base_dist.log_prob(value) + math.log(2), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(self._checked(value)) - 1

    def icdf(self, value: Tensor) -> Tensor:
        return self.base_dist.icdf((value + 1) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    """`|Normal(0, scale)|`."""

    _whole = Normal
    mean = property(lambda self: self.scale * math.sqrt(2 / math.pi))
    variance = property(lambda self: self.scale.square() * (1 - 2 / math.pi))


class HalfCauchy(_Folded):
    """`|Cauchy(0, scale)|`."""

    _whole = Cauchy
    mean = variance = property(lambda self: self._filled(math.inf))


class Exponential(ByQuantile):
    """The density `rate exp(-rate x)`."""

    arg_constraints: Mapping[str, Constraint] = {"rate": positive}
    support = nonnegative

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        (self.rate,) = self._take(validate_args, rate=rate)

    mean = stddev = property(lambda self: 1 / self.rate)
    mode = property(lambda self: self._filled(0))
    variance = property(lambda self: 1 / self.rate.square())

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * self._checked(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * self._checked(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Weibull(ByQuantile):
    """The cdf `1 - exp(-(x / scale)^concentration)`."""

    arg_constraints: Mapping[str, Constraint] = {"scale": positive, "concentration": positive}
    support = positive

    def __init__(
        self,
        scale: Tensor | float,
        concentration: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self.scale, self.concentration = self._take(
            validate_args, scale=scale, concentration=concentration
        )

    def _moment(self, order: int) -> Tensor:
        return self.scale**order * (1 + order / self.concentration).lgamma().exp()

    mean = property(lambda self: self._moment(1))
    variance = property(lambda self: self._moment(2) - self.mean.square())

    @property
    def mode(self) -> Tensor:
        return self.scale * (1 - 1 / self.concentration).clamp(min=0) ** (1 / self.concentration)

    def log_prob(self, value: Tensor) -> Tensor:
        z, k = self._checked(value) / self.scale, self.concentration
        return (k / self.scale).log() + (k - 1).xlogy(z) - z**k

    def cdf(self, value: Tensor) -> Tensor:
        return -(-((self._checked(value) / self.scale) ** self.concentration)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * (-(-value).log1p()) ** (1 / self.concentration)

    def entropy(self) -> Tensor:
        k = self.concentration
        return np.euler_gamma * (1 - 1 / k) + (self.scale / k).log() + 1


class Pareto(ByQuantile):
    """The cdf `1 - (scale / x)^alpha`, from `scale` on."""

    arg_constraints: Mapping[str, Constraint] = {"scale": positive, "alpha": positive}

    def __init__(
        self, scale: Tensor | float, alpha: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.scale, self.alpha = self._take(validate_args, scale=scale, alpha=alpha)

    support = property(lambda self: constraints.greater_than_eq(self.scale))
    mode = property(lambda self: self.scale)

    @property
    def mean(self) -> Tensor:
        return where(self.alpha > 1, self.scale * self.alpha / (self.alpha - 1), math.inf)

    @property
    def variance(self) -> Tensor:
        return where(self.alpha > 2, self.mean.square() / (self.alpha * (self.alpha - 2)), math.inf)

    def _log_ratio(self, value: Tensor) -> Tensor:
        return (self._checked(value) / self.scale).log()

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.alpha / self.scale).log() - (self.alpha + 1) * self._log_ratio(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.alpha * self._log_ratio(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * (-(-value).log1p() / self.alpha).exp()

    def entropy(self) -> Tensor:
        return (self.scale / self.alpha).log() + 1 + 1 / self.alpha


class GeneralizedPareto(ByQuantile):
    """The cdf `1 - (1 + concentration z)^(-1 / concentration)`, where `z = (x - loc) / scale`."""

    arg_constraints: Mapping[str, Constraint] = {
        "loc": real,
        "scale": positive,
        "concentration": real,
    }

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float,
        concentration: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        taken = self._take(validate_args, loc=loc, scale=scale, concentration=concentration)
        self.loc, self.scale, self.concentration = taken

    @property
    def support(self) -> Constraint:
        end = where(self.concentration < 0, self.loc - self.scale / self.concentration, math.inf)
        return constraints.interval(self.loc, end)

    mode = property(lambda self: self.loc)

    @property
    def mean(self) -> Tensor:
        return where(
            self.concentration < 1, self.loc + self.scale / (1 - self.concentration), math.nan
        )

    @property
    def variance(self) -> Tensor:
        c = self.concentration
        return where(c < 0.5, (self.scale / (1 - c)).square() / (1 - 2 * c), math.nan)

    def _bent(self, z: Tensor, sign: int) -> Tensor:
        """`expm1(c z) / c`, or for a negative `sign` its inverse. Near `c = 0` it is a series."""
        c = self.concentration
        is_flat = (c * z).abs() < 1e-5
        divisor = where(is_flat, 1, c)
        bend = where(is_flat, 0, c * z)
        exact = (bend.expm1() if sign > 0 else bend.log1p()) / divisor
        return where(is_flat, z * (1 + c * z * (sign / 2 + c * z * (3 - sign) / 12)), exact)

    def log_survival_function(self, value: Tensor) -> Tensor:
        """`log P(x > value)`"""
        return -self._bent((self._checked(value) - self.loc) / self.scale, -1)

    def log_cdf(self, value: Tensor) -> Tensor:
        """`log P(x <= value)`"""
        return self.cdf(value).log()

    def log_prob(self, value: Tensor) -> Tensor:
        return (1 + self.concentration) * self.log_survival_function(value) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return -self.log_survival_function(value).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._bent(-(-value).log1p(), 1)

    def entropy(self) -> Tensor:
        return self.scale.log() + self.concentration + 1
