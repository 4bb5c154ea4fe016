"""Distributions whose draws are one-hot vectors, or smooth stand-ins for them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.core.tensor import Tensor
from treadle.distributions import constraints
from treadle.distributions.continuous import Normal
from treadle.distributions.derived import TransformedDistribution
from treadle.distributions.discrete import OverClasses, enumerated
from treadle.distributions.distribution import broadcast_all, open_uniform
from treadle.distributions.transforms import ExpTransform, StickBreakingTransform
from treadle.ir.dtypes import int64
from treadle.ops.creation import arange


class OneHotCategorical(OverClasses):
    """`Categorical`, with a 1 in the place of the class."""

    support = constraints.one_hot
    has_enumerate_support = True

    def _one_hot(self, classes: Tensor) -> Tensor:
        places = arange(self._classes, device=classes.device)
        return (classes.unsqueeze(-1) == places).to(self._like.dtype)

    mean = property(lambda self: self.probs)
    mode = property(lambda self: self._one_hot(self.probs.argmax(-1)))
    variance = property(lambda self: self.probs * (1 - self.probs))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._one_hot(self._draw_classes(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        return self._logit_of(value.argmax(-1))

    def entropy(self) -> Tensor:
        return self._entropy_of_classes()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._one_hot(enumerated(self, self._classes, self._like, int64, expand))


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """Its `rsample` has the values of a one-hot draw, and the gradient of `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        probs = self.probs
        return self.sample(sample_shape) + (probs - probs.detach())


class ExpRelaxedCategorical(OverClasses):
    """`log_softmax((logits + Gumbel noise) / temperature)`."""

    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        temperature: Tensor | float,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        if not isinstance(temperature, Tensor):
            temperature = self._like.new_full((), temperature)
        self.temperature = temperature

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = -(-open_uniform(self._extended_shape(sample_shape), self._like).log()).log()
        return ((self.logits + noise.to(self._like.dtype)) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        count, heat = self._classes, self.temperature
        scores = (self.logits - heat * value).log_softmax(-1) + heat.log() * (1 - 1 / count)
        return scores.sum(-1) + math.lgamma(count)


class RelaxedOneHotCategorical(TransformedDistribution):
    """The Gumbel softmax: `softmax((logits + Gumbel noise) / temperature)`."""

    support = constraints.simplex

    def __init__(
        self,
        temperature: Tensor | float,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = ExpRelaxedCategorical(temperature, probs, logits, validate_args)
        super().__init__(base, ExpTransform(), validate_args)

    temperature = property(
        lambda self: self.base_dist.temperature, doc="That of the base distribution."
    )
    probs = property(lambda self: self.base_dist.probs, doc="That of the base distribution.")
    logits = property(lambda self: self.base_dist.logits, doc="That of the base distribution.")


class LogisticNormal(TransformedDistribution):
    """`Normal(loc, scale)` of shape `[..., n]`, which breaks a stick into `n + 1` parts."""

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        loc, scale = (x if x.ndim else x[None] for x in broadcast_all(loc, scale))
        base = Normal(loc, scale, validate_args)
        super().__init__(base, StickBreakingTransform(), validate_args)

    loc = property(lambda self: self.base_dist.base_dist.loc, doc="That of the base distribution.")
    scale = property(
        lambda self: self.base_dist.base_dist.scale, doc="That of the base distribution."
    )
