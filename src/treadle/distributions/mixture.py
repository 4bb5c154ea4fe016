"""A weighted mixture of distributions of one kind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from treadle.core.tensor import Tensor
from treadle.distributions.constraints import Constraint, MixtureSameFamilyConstraint
from treadle.distributions.discrete import Categorical
from treadle.distributions.distribution import Distribution
from treadle.ir.types import ShapeError, broadcast_shapes


class MixtureSameFamily(Distribution):
    """`mixture_distribution` chooses along the last batch dimension of `component_distribution`."""

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        weights, parts = mixture_distribution, component_distribution
        if not (isinstance(weights, Categorical) and isinstance(parts, Distribution)):
            raise ValueError("MixtureSameFamily: expected a Categorical and a Distribution.")
        if parts.batch_shape[-1:] != weights.param_shape[-1:]:
            raise ShapeError(
                f"MixtureSameFamily: expected {weights.param_shape[-1]} components in the last "
                f"batch dimension, but the batch shape is {list(parts.batch_shape)}."
            )
        shape = broadcast_shapes("MixtureSameFamily", weights.param_shape, parts.batch_shape)
        self.mixture_distribution = (
            weights if weights.param_shape == shape else weights.expand(shape[:-1])
        )
        self.component_distribution = parts if parts.batch_shape == shape else parts.expand(shape)
        #: The dimension of the components in their samples.
        self._axis = -1 - len(parts.event_shape)
        super().__init__(shape[:-1], parts.event_shape, validate_args)

    def expand(self, batch_shape: Sequence[int]) -> Self:
        expanded, parts = super().expand(batch_shape), self.component_distribution
        expanded.mixture_distribution = self.mixture_distribution.expand(batch_shape)
        expanded.component_distribution = parts.expand((*batch_shape, parts.batch_shape[-1]))
        return expanded

    @property
    def support(self) -> Constraint:
        return MixtureSameFamilyConstraint(self.component_distribution.support)

    def _average(self, values: Tensor) -> Tensor:
        probs = self.mixture_distribution.probs
        return (probs.reshape(*probs.shape, *[1] * len(self.event_shape)) * values).sum(self._axis)

    @property
    def mean(self) -> Tensor:
        return self._average(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        parts = self.component_distribution
        return self._average(
            parts.variance + (parts.mean - self.mean.unsqueeze(self._axis)).square()
        )

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        chosen = self.mixture_distribution.sample(sample_shape)
        places = chosen.reshape(*chosen.shape, *[1] * -self._axis)
        places = places.expand(*chosen.shape, 1, *self.event_shape)
        draws = self.component_distribution.sample(sample_shape)
        return draws.gather(self._axis, places).squeeze(self._axis)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        logs = self.component_distribution.log_prob(value.unsqueeze(self._axis))
        return (logs + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return self._average(self.component_distribution.cdf(value.unsqueeze(self._axis)))

    def __repr__(self) -> str:
        return f"MixtureSameFamily({self.mixture_distribution}, {self.component_distribution})"
