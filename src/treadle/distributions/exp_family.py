"""A base for distributions of your own that derives their entropy and divergence."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import autograd
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.distributions.distribution import Distribution, sum_last


class ExponentialFamily(Distribution):
    """The density `exp(<t(x), n> - F(n) + k(x))`, of the natural parameters `n`.

    A subclass defines `_natural_params`, `_log_normalizer` and `_mean_carrier_measure`, `E[k(x)]`.
    """

    @property
    def _natural_params(self) -> Sequence[Tensor]:
        raise self._lacks("_natural_params")

    @property
    def _mean_carrier_measure(self) -> Tensor | float:
        raise self._lacks("_mean_carrier_measure")

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        raise self._lacks("_log_normalizer")

    def _mean_log_prob(self, other: ExponentialFamily) -> Tensor:
        """`E[log q(x) - k(x)]` for a `q` of this family. `E[t(x)]` is the gradient of `F`."""
        with using(grad=True):
            own = [x.clone().requires_grad_() for x in self._natural_params]
            means = autograd.grad(self._log_normalizer(*own).sum(), own, create_graph=True)
        total = -other._log_normalizer(*other._natural_params)
        for natural, mean in zip(other._natural_params, means, strict=True):
            total = total + sum_last(natural * mean, mean.ndim - len(self.batch_shape))
        return total

    def entropy(self) -> Tensor:
        return -self._mean_log_prob(self) - self._mean_carrier_measure
