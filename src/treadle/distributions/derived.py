"""Distributions that are made from another one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.distributions.constraints import Constraint, over_events
from treadle.distributions.distribution import Distribution, sum_last
from treadle.distributions.transforms import ComposeTransform, Transform
from treadle.ir.types import ShapeError
from treadle.ops.elementwise import where


class _Derived(Distribution):
    base_dist: Distribution

    def expand(self, batch_shape: Sequence[int]) -> Self:
        expanded = super().expand(batch_shape)
        in_events = self.base_dist.batch_shape[len(self.batch_shape) :]
        expanded.base_dist = self.base_dist.expand((*batch_shape, *in_events))
        return expanded


class Independent(_Derived):
    """`base_distribution` with its last `reinterpreted_batch_ndims` batch dimensions as one event.

    `Independent(Normal(loc, scale), 1)` is a normal distribution with a diagonal covariance.
    """

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        batch = base_distribution.batch_shape
        if not 0 <= reinterpreted_batch_ndims <= len(batch):
            raise ShapeError(
                f"Independent: expected from 0 to {len(batch)} dimensions of the batch shape "
                f"{list(batch)}, but got {reinterpreted_batch_ndims}."
            )
        self.base_dist = base_distribution
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.has_rsample = base_distribution.has_rsample
        kept = len(batch) - reinterpreted_batch_ndims
        super().__init__(batch[:kept], batch[kept:] + base_distribution.event_shape, validate_args)

    @property
    def support(self) -> Constraint:
        return over_events(self.base_dist.support, len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def __repr__(self) -> str:
        return f"Independent({self.base_dist}, {self.reinterpreted_batch_ndims})"


class TransformedDistribution(_Derived):
    """The distribution of `y = f(x)`, where `f` is each of `transforms` in turn.

    `log p(y) = log p(x) - log |det dy/dx|`.
    """

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        parts = transforms if isinstance(transforms, Sequence) else [transforms]
        self._map = ComposeTransform(parts)
        self.transforms = self._map.parts
        base, needed = base_distribution, self._map.domain.event_dim
        base_shape = base._extended_shape()
        if len(base_shape) < needed:
            raise ShapeError(
                f"TransformedDistribution: the transforms need {needed} dimensions, but samples of "
                f"the base have the shape {list(base_shape)}."
            )
        # A transform with parameters may broadcast the base, or need larger events than it has.
        shape = self._map.forward_shape(base_shape)
        broadcast = tuple(self._map.inverse_shape(shape))
        if broadcast != base_shape:
            base = base.expand(broadcast[: len(broadcast) - len(base.event_shape)])
        if needed > len(base.event_shape):
            base = Independent(base, needed - len(base.event_shape))
        self.base_dist = base
        self.has_rsample = base.has_rsample
        kept = len(base.batch_shape)
        super().__init__(shape[:kept], shape[kept:], validate_args)

    @property
    def support(self) -> Constraint:
        if not self.transforms:
            return self.base_dist.support
        return over_events(self.transforms[-1].codomain, len(self.event_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with using(grad=False):
            return self._map(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._map(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        values = [value]
        for transform in reversed(self.transforms):
            values.insert(0, transform.inv(values[0]))
        stretch = self._map.log_stretch(values, len(self.base_dist.event_shape))
        return self.base_dist.log_prob(values[0]) - stretch

    def _upright(self, probability: Tensor) -> Tensor:
        """A falling map swaps the probabilities of below and above."""
        sign = self._map.sign
        if not isinstance(sign, Tensor):
            return probability if sign > 0 else 1 - probability
        return where(sign > 0, probability, 1 - probability)

    def cdf(self, value: Tensor) -> Tensor:
        return self._upright(self.base_dist.cdf(self._map.inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return self._map(self.base_dist.icdf(self._upright(value)))
