"""Distributions over a few classes, given by `probs` or by `logits`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from treadle.core.tensor import Size, Tensor
from treadle.distributions import constraints
from treadle.distributions.constraints import Constraint
from treadle.distributions.distribution import Distribution, broadcast_all, one_of, unless_given
from treadle.ir.dtypes import DType, int64
from treadle.ir.types import ShapeError, broadcast_shapes
from treadle.nn.functional import logsigmoid
from treadle.ops.arguments import check_tensors
from treadle.ops.creation import arange
from treadle.ops.elementwise import where
from treadle.ops.limits import finfo
from treadle.ops.random import multinomial, rand


def _off_the_edges(probs: Tensor) -> Tensor:
    """Probabilities whose logarithms, and those of their complements, are finite."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def weighted(weight: Tensor, logarithm: Tensor) -> Tensor:
    """`weight * logarithm`, in which zero times infinity is zero."""
    return weight * where((weight == 0) & ~logarithm.isfinite(), 0, logarithm)


def _enumerated(distribution: Distribution, count: int, like: Tensor, dtype: DType) -> Tensor:
    ones = (1,) * len(distribution.batch_shape)
    return arange(count, dtype=dtype, device=like.device).reshape(count, *ones)


class Bernoulli(Distribution):
    """One with the probability `probs = sigmoid(logits)`, and otherwise zero."""

    has_enumerate_support = True

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = one_of("Bernoulli", probs=probs, logits=logits)
        (parameter,) = broadcast_all(given)
        setattr(self, name, parameter)
        super().__init__(parameter.shape, validate_args=validate_args)

    @unless_given
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    @unless_given
    def logits(self) -> Tensor:
        probs = _off_the_edges(self.probs)
        return probs.log() - (-probs).log1p()

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {"probs": constraints.unit_interval, "logits": constraints.real}

    @property
    def support(self) -> Constraint:
        return constraints.boolean

    @property
    def param_shape(self) -> Size:
        """The shape of `probs` and `logits`."""
        return self.batch_shape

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
        probs = self.probs
        values = _enumerated(self, 2, probs, probs.dtype)
        return values.expand(-1, *self.batch_shape) if expand else values


class Categorical(Distribution):
    """Class `k` with the probability `probs[..., k]`. Both forms are normalised on the way in."""

    has_enumerate_support = True

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = one_of("Categorical", probs=probs, logits=logits)
        check_tensors("Categorical", given)
        if not given.ndim or not given.shape[-1]:
            raise ShapeError(
                f"Categorical: expected {name} whose last dimension holds the classes, but got the "
                f"shape {list(given.shape)}."
            )
        normalised = given.log_softmax(-1) if probs is None else given / given.sum(-1, keepdim=True)
        setattr(self, name, normalised)
        self._classes: int = given.shape[-1]
        super().__init__(given.shape[:-1], validate_args=validate_args)

    @unless_given
    def probs(self) -> Tensor:
        return self.logits.softmax(-1)

    @unless_given
    def logits(self) -> Tensor:
        return _off_the_edges(self.probs).log()

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {"probs": constraints.simplex, "logits": constraints.real_vector}

    @property
    def support(self) -> Constraint:
        return constraints.integer_interval(0, self._classes - 1)

    @property
    def param_shape(self) -> Size:
        """The shape of `probs` and `logits`."""
        return Size((*self.batch_shape, self._classes))

    @property
    def mean(self) -> Tensor:
        """NaN, because classes are not quantities."""
        return self.probs.new_full(self.batch_shape, math.nan)

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        rows = self.probs.detach().reshape(-1, self._classes)
        if 0 in shape:
            return rows.new_empty(shape, dtype=int64)
        return multinomial(rows, math.prod(sample_shape), replacement=True).T.reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        shape = broadcast_shapes("Categorical", value.shape, self.batch_shape)
        chosen = value.long().expand(shape).unsqueeze(-1)
        return self.logits.expand(*shape, self._classes).gather(-1, chosen).squeeze(-1)

    def entropy(self) -> Tensor:
        return -weighted(self.probs, self.logits).sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = _enumerated(self, self._classes, self.probs, int64)
        return values.expand(-1, *self.batch_shape) if expand else values
