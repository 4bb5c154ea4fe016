"""Distributions of how often something happens."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.distributions import constraints
from treadle.distributions.constraints import Constraint, nonnegative, nonnegative_integer
from treadle.distributions.discrete import Binary, OverClasses, enumerated, weighted
from treadle.distributions.distribution import Univariate, open_uniform
from treadle.distributions.sampling import draw, standard_gamma
from treadle.ops.elementwise import where


class Poisson(Univariate):
    """The probability `rate^k exp(-rate) / k!` of `k`."""

    arg_constraints: Mapping[str, Constraint] = {"rate": nonnegative}
    support = nonnegative_integer

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        (self.rate,) = self._take(validate_args, rate=rate)

    mean = variance = property(lambda self: self.rate)
    mode = property(lambda self: self.rate.floor())

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rate = self.rate.expand(self._extended_shape(sample_shape))
        return draw("poisson", rate).to(rate.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        # Here and below, terms as large as `k log k` cancel, which float32 would not survive.
        k, rate = self._checked(value).double(), self.rate.double()
        return (k.xlogy(rate) - rate - (k + 1).lgamma()).to(self.rate.dtype)


class Geometric(Binary):
    """The number of failures before the first success."""

    arg_constraints: Mapping[str, Constraint] = {
        "probs": constraints.positive_probability,
        "logits": constraints.real,
    }
    support = nonnegative_integer

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._take_either(validate_args, probs, logits)

    mean = property(lambda self: 1 / self.probs - 1)
    mode = property(lambda self: self._filled(0))
    variance = property(lambda self: self.mean / self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with using(grad=False):
            u = open_uniform(self._extended_shape(sample_shape), self._like)
            return (u.log() / self._logs()[1]).floor().to(self._like.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_chance(1, self._checked(value)).to(self._like.dtype)

    def entropy(self) -> Tensor:
        return -self._log_chance(1, self.mean).to(self._like.dtype)


class Binomial(Binary):
    """The number of successes in `total_count` trials."""

    arg_constraints: Mapping[str, Constraint] = {
        **Binary.arg_constraints,
        "total_count": nonnegative_integer,
    }
    has_enumerate_support = True

    def __init__(
        self,
        total_count: Tensor | int = 1,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        #: A number is known while a function is being recorded too.
        self._count = None if isinstance(total_count, Tensor) else int(total_count)
        (self.total_count,) = self._take_either(
            validate_args, probs, logits, total_count=total_count
        )

    support = property(lambda self: constraints.integer_interval(0, self.total_count))
    mean = property(lambda self: self.total_count * self.probs)
    variance = property(lambda self: self.mean * (1 - self.probs))

    @property
    def mode(self) -> Tensor:
        return ((self.total_count + 1) * self.probs).floor().minimum(self.total_count)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        count = self.total_count.expand(self._extended_shape(sample_shape))
        return draw("binomial", count, self._logs()[0].exp()).to(count.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        k, n = self._checked(value).double(), self.total_count.double()
        ways = (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
        return (ways + self._log_chance(k, n - k)).to(self._like.dtype)

    def entropy(self) -> Tensor:
        logs = self.log_prob(self.enumerate_support(expand=False))
        return -weighted(logs.exp(), logs).sum(0)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        count = int(self.total_count.max()) if self._count is None else self._count
        if self._count is None and count != self.total_count.min():
            raise NotImplementedError("Binomial: this needs one total_count for the whole batch.")
        return enumerated(self, count + 1, self.total_count, self._like.dtype, expand)


class NegativeBinomial(Binary):
    """The number of successes before `total_count` failures, which need not be a whole number."""

    arg_constraints: Mapping[str, Constraint] = {
        "probs": constraints.half_open_interval(0, 1),
        "logits": constraints.real,
        "total_count": nonnegative,
    }
    support = nonnegative_integer

    def __init__(
        self,
        total_count: Tensor | float,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        (self.total_count,) = self._take_either(
            validate_args, probs, logits, total_count=total_count
        )

    @property
    def _odds(self) -> Tensor:
        success, failure = self._logs()
        return (success - failure).exp().to(self._like.dtype)

    mean = property(lambda self: self.total_count * self._odds)
    mode = property(lambda self: ((self.total_count - 1) * self._odds).floor().clamp(min=0))
    variance = property(lambda self: self.mean * (1 + self._odds))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with using(grad=False):
            count = self.total_count.expand(self._extended_shape(sample_shape))
            return draw("poisson", standard_gamma(count) * self._odds).to(count.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        k, n = self._checked(value).double(), self.total_count.double()
        some = where(n + k == 0, 1, n)
        ways = (some + k).lgamma() - (k + 1).lgamma() - some.lgamma()
        return (ways + self._log_chance(k, n)).to(self._like.dtype)


class Multinomial(OverClasses):
    """How often each class comes up in `total_count` draws. `log_prob` takes any total."""

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError(
                f"Multinomial: expected an int as total_count: {total_count}."
            )
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    support = property(lambda self: constraints.multinomial(self.total_count))
    mean = property(lambda self: self.total_count * self.probs)
    variance = property(lambda self: self.mean * (1 - self.probs))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        probs = self.probs.expand(self._extended_shape(sample_shape))
        return draw("multinomial", probs, float(self.total_count)).to(probs.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        k, logits = value.double(), self.logits
        ways = (k.sum(-1) + 1).lgamma() - (k + 1).lgamma().sum(-1)
        return (ways + weighted(k, logits.double()).sum(-1)).to(logits.dtype)

    def entropy(self) -> Tensor:
        probs, n = self.probs.double(), self.total_count
        each = Binomial(n, probs, validate_args=False)
        k = each.enumerate_support(expand=False)
        factorials = (each.log_prob(k).exp() * (k + 1).lgamma()).sum((0, -1))
        total = factorials - n * weighted(probs, self.logits.double()).sum(-1) - math.lgamma(n + 1)
        return total.to(self._like.dtype)
