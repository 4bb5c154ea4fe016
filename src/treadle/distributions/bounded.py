"""Distributions on the unit interval and on the circle."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from treadle import special
from treadle.core.tensor import Tensor
from treadle.distributions.constraints import Constraint, positive, real, unit_interval
from treadle.distributions.derived import TransformedDistribution
from treadle.distributions.discrete import Binary
from treadle.distributions.distribution import ByQuantile, Univariate
from treadle.distributions.gamma import log_beta
from treadle.distributions.sampling import draw
from treadle.distributions.transforms import SigmoidTransform
from treadle.nn.functional import logsigmoid
from treadle.ops.elementwise import where
from treadle.ops.limits import finfo


class Kumaraswamy(ByQuantile):
    """The cdf `1 - (1 - x^concentration1)^concentration0`."""

    arg_constraints: Mapping[str, Constraint] = {
        "concentration1": positive,
        "concentration0": positive,
    }
    support = unit_interval

    def __init__(
        self,
        concentration1: Tensor | float,
        concentration0: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        taken = self._take(
            validate_args, concentration1=concentration1, concentration0=concentration0
        )
        self.concentration1, self.concentration0 = taken

    def _moment(self, order: int) -> Tensor:
        b = self.concentration0
        return b * log_beta(1 + order / self.concentration1, b).exp()

    mean = property(lambda self: self._moment(1))
    variance = property(lambda self: self._moment(2) - self.mean.square())

    @property
    def mode(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return where((a < 1) | (b < 1), math.nan, ((a - 1) / (a * b - 1)) ** (1 / a))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        limits = finfo(self.concentration1.dtype)
        return super().rsample(sample_shape).clamp(limits.tiny, 1 - limits.eps / 2)

    def log_prob(self, value: Tensor) -> Tensor:
        value, a, b = self._checked(value), self.concentration1, self.concentration0
        return (a * b).log() + (a - 1).xlogy(value) + (b - 1).xlogy(-(a * value.log()).expm1())

    def cdf(self, value: Tensor) -> Tensor:
        power = self._checked(value) ** self.concentration1
        return -(self.concentration0 * (-power).log1p()).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return (-((-value).log1p() / self.concentration0).expm1()) ** (1 / self.concentration1)

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return 1 - 1 / b + (1 - 1 / a) * ((b + 1).digamma() + np.euler_gamma) - (a * b).log()


class ContinuousBernoulli(Binary, ByQuantile):
    """On the unit interval, a density in proportion to `probs^x (1 - probs)^(1 - x)`.

    Near `probs = 0.5` its formulas cancel, and series take over. `lims` has no effect on where.
    """

    support = unit_interval

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        self._take_either(validate_args, probs, logits)

    def _slopes(self, limit: float) -> tuple[Tensor, Tensor, Tensor]:
        """The logits in float64, where they are within `limit` of 0, and elsewhere their size."""
        logits = self.logits.double()
        is_flat = logits.abs() < limit
        return logits, is_flat, where(is_flat, 1, logits.abs())

    def _log_normalizer(self) -> Tensor:
        """The logarithm of the integral of `exp(logits x)`."""
        t, is_flat, size = self._slopes(1e-2)
        exact = t.clamp(min=0) + (-(-size).expm1() / size).log()
        return where(is_flat, t / 2 + t**2 / 24 - t**4 / 2880, exact).to(self._like.dtype)

    @property
    def mean(self) -> Tensor:
        t, is_flat, size = self._slopes(1e-2)
        low = 1 / size + (-size).exp() / (-size).expm1()
        mean = where(is_flat, 0.5 + t / 12 - t**3 / 720, where(t < 0, low, 1 - low))
        return mean.to(self._like.dtype)

    @property
    def variance(self) -> Tensor:
        t, is_flat, size = self._slopes(3e-2)
        exact = 1 / size**2 - (-size).exp() / (-size).expm1().square()
        return where(is_flat, 1 / 12 - t**2 / 240 + t**4 / 6048, exact).to(self._like.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits * self._checked(value) - self._log_normalizer()

    def cdf(self, value: Tensor) -> Tensor:
        x, (t, is_flat, size) = self._checked(value).clamp(0, 1), self._slopes(1e-6)
        falling = (-size * x).expm1() / (-size).expm1()
        exact = where(t < 0, falling, falling * (size * (x - 1)).exp())
        return where(is_flat, x + t * x * (x - 1) / 2, exact).to(self._like.dtype)

    def icdf(self, value: Tensor) -> Tensor:
        t, is_flat, size = self._slopes(1e-6)
        falling = -(where(t < 0, value, 1 - value) * (-size).expm1()).log1p() / size
        exact = where(t < 0, falling, 1 - falling).clamp(0, 1)
        return where(is_flat, value - t * value * (value - 1) / 2, exact).to(self._like.dtype)

    def entropy(self) -> Tensor:
        return self._log_normalizer() - self.logits * self.mean


class LogitRelaxedBernoulli(Binary, ByQuantile):
    """`(logits + logistic noise) / temperature`."""

    support = real

    def __init__(
        self,
        temperature: Tensor | float,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        (self.temperature,) = self._take_either(
            validate_args, probs, logits, temperature=temperature
        )

    arg_constraints: Mapping[str, Constraint] = {**Binary.arg_constraints, "temperature": positive}

    def log_prob(self, value: Tensor) -> Tensor:
        noise = self.temperature * self._checked(value) - self.logits
        return self.temperature.log() + logsigmoid(noise) + logsigmoid(-noise)

    def icdf(self, value: Tensor) -> Tensor:
        return (self.logits + value.log() - (-value).log1p()) / self.temperature


class RelaxedBernoulli(TransformedDistribution):
    """The sigmoid of `(logits + logistic noise) / temperature`: a Bernoulli, if that is low."""

    def __init__(
        self,
        temperature: Tensor | float,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = LogitRelaxedBernoulli(temperature, probs, logits, validate_args)
        super().__init__(base, SigmoidTransform(), validate_args)

    temperature = property(
        lambda self: self.base_dist.temperature, doc="That of the base distribution."
    )
    probs = property(lambda self: self.base_dist.probs, doc="That of the base distribution.")
    logits = property(lambda self: self.base_dist.logits, doc="That of the base distribution.")


class VonMises(Univariate):
    """Angles, with a density in proportion to `exp(concentration cos(x - loc))`."""

    arg_constraints: Mapping[str, Constraint] = {"loc": real, "concentration": positive}
    support = real

    def __init__(
        self, loc: Tensor | float, concentration: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.loc, self.concentration = self._take(
            validate_args, loc=loc, concentration=concentration
        )

    mean = mode = property(lambda self: self.loc)

    @property
    def variance(self) -> Tensor:
        """The circular variance."""
        k = self.concentration.double()
        return (1 - special.i1e(k) / special.i0e(k)).to(self.loc.dtype)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        turn = draw("von_mises", self.concentration.expand(self._extended_shape(sample_shape)))
        return ((turn + self.loc.detach() + math.pi) % math.tau - math.pi).to(self.loc.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        drop = 2 * self.concentration * ((self._checked(value) - self.loc) / 2).sin().square()
        return -drop - (math.tau * special.i0e(self.concentration)).log()
