"""Distributions over a few classes, given by `probs` or by `logits`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.core.tensor import Size, Tensor
from treadle.distributions import constraints
from treadle.distributions.constraints import Constraint
from treadle.distributions.distribution import (
    Distribution,
    Univariate,
    one_of,
    require_vectors,
    unless_given,
)
from treadle.distributions.utils import probs_to_logits
from treadle.ir.dtypes import DType, int64
from treadle.ir.types import broadcast_shapes
from treadle.nn.functional import logsigmoid
from treadle.ops.creation import arange
from treadle.ops.elementwise import where
from treadle.ops.random import multinomial, rand


def weighted(weight: Tensor, logarithm: Tensor) -> Tensor:
    """`weight * logarithm`, in which zero times infinity is zero."""
    return weight * where((weight == 0) & ~logarithm.isfinite(), 0, logarithm)


def enumerated(d: Distribution, count: int, like: Tensor, dtype: DType, expand: bool) -> Tensor:
    """The numbers below `count`, in a dimension before those of the batch."""
    values = arange(count, dtype=dtype, device=like.device).reshape(
        count, *[1] * len(d.batch_shape)
    )
    return values.expand(-1, *d.batch_shape) if expand else values


class Binary(Univariate):
    """Has a probability of success, `probs = sigmoid(logits)`."""

    arg_constraints: Mapping[str, Constraint] = {
        "probs": constraints.unit_interval,
        "logits": constraints.real,
    }

    def _take_either(
        self, validate_args: bool | None, probs: Any, logits: Any, **others: Any
    ) -> tuple[Tensor, ...]:
        """As `_take`. It returns the `others`."""
        name, given = one_of(type(self).__name__, probs=probs, logits=logits)
        return self._take(validate_args, **{name: given}, **others)[1:]

    @unless_given
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    @unless_given
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, is_binary=True)

    @property
    def param_shape(self) -> Size:
        """The shape of `probs` and `logits`."""
        return self.batch_shape

    def _logs(self) -> tuple[Tensor, Tensor]:
        """`log(probs)` and `log(1 - probs)` in float64, from the form that was given."""
        if "probs" not in vars(self):
            return logsigmoid(self.logits.double()), logsigmoid(-self.logits.double())
        # At the ends the logarithm is infinite, but a weight of zero must leave no NaN gradient.
        probs = self.probs.double()
        never, always = probs == 0, probs == 1
        success, failure = where(never, 1, probs).log(), (-where(always, 0, probs)).log1p()
        return where(never, -math.inf, success), where(always, -math.inf, failure)

    def _log_chance(self, successes: Tensor | int, failures: Tensor) -> Tensor:
        """The logarithm of the probability of so many of each, in one given order."""
        success, failure = self._logs()
        first = (
            weighted(successes, success) if isinstance(successes, Tensor) else successes * success
        )
        return first + weighted(failures, failure)


class Bernoulli(Binary):
    """One with the probability `probs = sigmoid(logits)`, and otherwise zero."""

    support = constraints.boolean
    has_enumerate_support = True

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._take_either(validate_args, probs, logits)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        probs = self.probs
        return where(probs == 0.5, math.nan, (probs > 0.5).to(probs.dtype))

    @property
    def variance(self) -> Tensor:
        probs = self.probs
        return probs * (1 - probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        probs, shape = self.probs, self._extended_shape(sample_shape)
        return (rand(shape, dtype=probs.dtype.compute, device=probs.device) < probs).to(probs.dtype)

    def _expected_log_prob(self, share_of_ones: Tensor) -> Tensor:
        logits = self.logits
        ones = share_of_ones.to(logits.dtype)
        return weighted(ones, logsigmoid(logits)) + weighted(1 - ones, logsigmoid(-logits))

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return self._expected_log_prob(value)

    def entropy(self) -> Tensor:
        return -self._expected_log_prob(self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return enumerated(self, 2, self._like, self._like.dtype, expand)


class OverClasses(Distribution):
    """Has `probs[..., k]` for class `k`. Both forms are normalised on the way in."""

    arg_constraints: Mapping[str, Constraint] = {
        "probs": constraints.simplex,
        "logits": constraints.real_vector,
    }
    #: Whether a draw has a number for each class.
    _draws_vectors = True

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = one_of(type(self).__name__, probs=probs, logits=logits)
        require_vectors(type(self).__name__, name, given)
        normalised = given.log_softmax(-1) if probs is None else given / given.sum(-1, keepdim=True)
        setattr(self, name, normalised)
        self._classes: int = given.shape[-1]
        super().__init__(
            given.shape[:-1], given.shape[-1:] if self._draws_vectors else (), validate_args
        )

    @unless_given
    def probs(self) -> Tensor:
        return self.logits.softmax(-1)

    @unless_given
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs)

    @property
    def param_shape(self) -> Size:
        """The shape of `probs` and `logits`."""
        return Size((*self.batch_shape, self._classes))

    def _draw_classes(self, sample_shape: Sequence[int]) -> Tensor:
        shape = self._extended_shape(sample_shape)[: -1 if self._draws_vectors else None]
        rows = self.probs.detach().reshape(-1, self._classes)
        if 0 in shape:
            return rows.new_empty(shape, dtype=int64)
        return multinomial(rows, math.prod(sample_shape), replacement=True).T.reshape(shape)

    def _logit_of(self, classes: Tensor) -> Tensor:
        shape = broadcast_shapes(type(self).__name__, classes.shape, self.batch_shape)
        chosen = classes.long().expand(shape).unsqueeze(-1)
        return self.logits.expand(*shape, self._classes).gather(-1, chosen).squeeze(-1)

    def _entropy_of_classes(self) -> Tensor:
        return -weighted(self.probs, self.logits).sum(-1)


class Categorical(OverClasses):
    """Class `k` with the probability `probs[..., k]`. Both forms are normalised on the way in."""

    has_enumerate_support = True
    _draws_vectors = False

    @property
    def support(self) -> Constraint:
        return constraints.integer_interval(0, self._classes - 1)

    @property
    def mean(self) -> Tensor:
        """NaN, because classes are not quantities."""
        return self._filled(math.nan)

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._draw_classes(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return self._logit_of(value)

    def entropy(self) -> Tensor:
        return self._entropy_of_classes()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return enumerated(self, self._classes, self._like, int64, expand)
