"""The gamma distribution, and those that are made of its draws. All can be reparameterised."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from treadle import special
from treadle.core.tensor import Tensor
from treadle.distributions import constraints
from treadle.distributions.constraints import Constraint, positive, real
from treadle.distributions.derived import TransformedDistribution
from treadle.distributions.distribution import Distribution, Univariate, require_vectors
from treadle.distributions.sampling import standard_gamma
from treadle.distributions.transforms import PowerTransform
from treadle.ir.dtypes import DType, float64
from treadle.ops.creation import arange
from treadle.ops.elementwise import where
from treadle.ops.joining import stack
from treadle.ops.limits import finfo
from treadle.ops.random import randn


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _above_zero(x: Tensor, dtype: DType) -> Tensor:
    return x.to(dtype).clamp(min=finfo(dtype).tiny)


def _log_gamma_draw(concentration: Tensor) -> Tensor:
    """The logarithm of a gamma draw, which for a small concentration would itself round to zero."""
    a = concentration.double()
    return standard_gamma(a + 1).log() - a.new_empty(a.shape).exponential_() / a


class Gamma(Univariate):
    """A density in proportion to `x^(concentration - 1) exp(-rate x)`."""

    arg_constraints: Mapping[str, Constraint] = {"concentration": positive, "rate": positive}
    support = constraints.nonnegative
    has_rsample = True

    def __init__(
        self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.concentration, self.rate = self._take(
            validate_args, concentration=concentration, rate=rate
        )

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        drawn = standard_gamma(self.concentration.expand(self._extended_shape(sample_shape)))
        return _above_zero(drawn / self.rate, self.rate.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        value, a = self._checked(value), self.concentration
        return a * self.rate.log() + (a - 1).xlogy(value) - self.rate * value - a.lgamma()

    def cdf(self, value: Tensor) -> Tensor:
        return special.gammainc(self.concentration, self.rate * self._checked(value))

    def entropy(self) -> Tensor:
        a = self.concentration
        return a - self.rate.log() + a.lgamma() + (1 - a) * a.digamma()


class Chi2(Gamma):
    """The sum of the squares of `df` standard normal numbers."""

    def __init__(self, df: Tensor | float, validate_args: bool | None = None) -> None:
        super().__init__(0.5 * df, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom."""
        return 2 * self.concentration


class InverseGamma(TransformedDistribution):
    """The reciprocal of `Gamma(concentration, rate)`."""

    base_dist: Gamma

    def __init__(
        self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None
    ) -> None:
        super().__init__(
            Gamma(concentration, rate, validate_args), PowerTransform(-1), validate_args
        )

    concentration = property(
        lambda self: self.base_dist.concentration, doc="That of the base distribution."
    )
    rate = property(lambda self: self.base_dist.rate, doc="That of the base distribution.")

    @property
    def mean(self) -> Tensor:
        return where(self.concentration > 1, self.rate / (self.concentration - 1), math.inf)

    @property
    def mode(self) -> Tensor:
        return self.rate / (self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        return where(
            self.concentration > 2, self.mean.square() / (self.concentration - 2), math.inf
        )

    def entropy(self) -> Tensor:
        a = self.concentration
        return a + self.rate.log() + a.lgamma() - (1 + a) * a.digamma()


class Dirichlet(Distribution):
    """On the simplex, a density in proportion to the product of `x^(concentration - 1)`."""

    arg_constraints: Mapping[str, Constraint] = {
        "concentration": constraints.independent(positive, 1)
    }
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        self.concentration = require_vectors("Dirichlet", "concentration", concentration)
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def _total(self) -> Tensor:
        return self.concentration.sum(-1, keepdim=True)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self._total

    @property
    def mode(self) -> Tensor:
        """If all concentrations are below 1, each corner is a mode, and this is the first."""
        excess = (self.concentration - 1).clamp(min=0)
        corner = arange(self.event_shape[0], device=excess.device) == 0
        excess = where((self.concentration < 1).all(-1, keepdim=True), corner, excess)
        return excess / excess.sum(-1, keepdim=True)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self._total + 1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        a = self.concentration.expand(self._extended_shape(sample_shape))
        limits = finfo(a.dtype)
        return _log_gamma_draw(a).softmax(-1).to(a.dtype).clamp(limits.tiny, 1 - limits.eps / 2)

    def _log_normalizer(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def _mean_logs(self) -> Tensor:
        return self.concentration.digamma() - self._total.digamma()

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return (self.concentration - 1).xlogy(value).sum(-1) - self._log_normalizer()

    def entropy(self) -> Tensor:
        return self._log_normalizer() - ((self.concentration - 1) * self._mean_logs()).sum(-1)


class Beta(Univariate):
    """A density in proportion to `x^(concentration1 - 1) (1 - x)^(concentration0 - 1)`."""

    arg_constraints: Mapping[str, Constraint] = {
        "concentration1": positive,
        "concentration0": positive,
    }
    support = constraints.unit_interval
    has_rsample = True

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

    @property
    def _dirichlet(self) -> Dirichlet:
        return Dirichlet(stack([self.concentration1, self.concentration0], -1), False)

    @property
    def mean(self) -> Tensor:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        value, a, b = self._checked(value), self.concentration1, self.concentration0
        return (a - 1).xlogy(value) + special.xlog1py(b - 1, -value) - log_beta(a, b)

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()


class StudentT(Univariate):
    """`loc + scale * z / sqrt(Chi2(df) / df)` for a standard normal `z`."""

    arg_constraints: Mapping[str, Constraint] = {"df": positive, "loc": real, "scale": positive}
    support = real
    has_rsample = True

    def __init__(
        self,
        df: Tensor | float,
        loc: Tensor | float = 0.0,
        scale: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.df, self.loc, self.scale = self._take(validate_args, df=df, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return where(self.df > 1, self.loc, math.nan)

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * self.df / (self.df - 2)
        return where(self.df > 1, where(self.df > 2, finite, math.inf), math.nan)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        half = (self.df / 2).expand(self._extended_shape(sample_shape))
        z = randn(half.shape, dtype=float64, device=half.device)
        return self.loc + self.scale * (z * (half / standard_gamma(half)).sqrt()).to(half.dtype)

    def _log_normalizer(self) -> Tensor:
        df = self.df.double()  # The two logarithms of the gamma function all but cancel.
        constant = (df / 2).lgamma() - ((df + 1) / 2).lgamma() + 0.5 * (math.pi * df).log()
        return self.scale.log() + constant.to(self.df.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        z = (self._checked(value) - self.loc) / self.scale
        return -0.5 * (self.df + 1) * (z.square() / self.df).log1p() - self._log_normalizer()

    def entropy(self) -> Tensor:
        half = self.df.double() / 2
        spread = (half + 0.5) * ((half + 0.5).digamma() - half.digamma())
        return self._log_normalizer() + spread.to(self.df.dtype)


class FisherSnedecor(Univariate):
    """`(Chi2(df1) / df1) / (Chi2(df2) / df2)`."""

    arg_constraints: Mapping[str, Constraint] = {"df1": positive, "df2": positive}
    support = positive
    has_rsample = True

    def __init__(
        self, df1: Tensor | float, df2: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.df1, self.df2 = self._take(validate_args, df1=df1, df2=df2)

    @property
    def mean(self) -> Tensor:
        return where(self.df2 > 2, self.df2 / (self.df2 - 2), math.nan)

    @property
    def mode(self) -> Tensor:
        return where(self.df1 > 2, (1 - 2 / self.df1) * self.df2 / (self.df2 + 2), math.nan)

    @property
    def variance(self) -> Tensor:
        m, n = self.df1, self.df2
        return where(n > 4, 2 * self.mean.square() * (m + n - 2) / (m * (n - 4)), math.nan)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        above, below = (_log_gamma_draw((df / 2).expand(shape)) for df in (self.df1, self.df2))
        return _above_zero((above - below).exp() * self.df2 / self.df1, self.df1.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        value, a, b = self._checked(value), self.df1 / 2, self.df2 / 2
        scaled = value * a / b
        return a * scaled.log() - value.log() - (a + b) * scaled.log1p() - log_beta(a, b)
