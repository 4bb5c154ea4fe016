"""Probability distributions. They check their arguments in captured code too."""

from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.distributions import constraints, transforms
from treadle.distributions.continuous import Normal, Uniform
from treadle.distributions.derived import Independent, TransformedDistribution
from treadle.distributions.discrete import Bernoulli, Categorical
from treadle.distributions.distribution import Distribution
from treadle.distributions.kl import kl_divergence, register_kl
from treadle.distributions.multivariate import MultivariateNormal
from treadle.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    SigmoidTransform,
    TanhTransform,
    Transform,
)

__all__ = [
    "AffineTransform",
    "Bernoulli",
    "Categorical",
    "ComposeTransform",
    "Distribution",
    "ExpTransform",
    "Independent",
    "MultivariateNormal",
    "Normal",
    "SigmoidTransform",
    "TanhTransform",
    "Transform",
    "TransformedDistribution",
    "Uniform",
    "constraints",
    "kl_divergence",
    "register_kl",
    "transforms",
]

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
