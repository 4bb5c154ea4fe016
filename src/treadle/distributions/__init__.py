"""Probability distributions. They check their arguments in captured code too."""

from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.distributions import constraints, transforms, utils
from treadle.distributions.bounded import (
    ContinuousBernoulli,
    Kumaraswamy,
    LogitRelaxedBernoulli,
    RelaxedBernoulli,
    VonMises,
)
from treadle.distributions.constraint_registry import biject_to, transform_to
from treadle.distributions.continuous import LogNormal, Normal, Uniform
from treadle.distributions.counts import Binomial, Geometric, Multinomial, NegativeBinomial, Poisson
from treadle.distributions.derived import Independent, TransformedDistribution
from treadle.distributions.discrete import Bernoulli, Categorical
from treadle.distributions.distribution import Distribution
from treadle.distributions.exp_family import ExponentialFamily
from treadle.distributions.gamma import (
    Beta,
    Chi2,
    Dirichlet,
    FisherSnedecor,
    Gamma,
    InverseGamma,
    StudentT,
)
from treadle.distributions.kl import kl_divergence, register_kl
from treadle.distributions.matrices import LKJCholesky, Wishart
from treadle.distributions.mixture import MixtureSameFamily
from treadle.distributions.multivariate import LowRankMultivariateNormal, MultivariateNormal
from treadle.distributions.simplex import (
    ExpRelaxedCategorical,
    LogisticNormal,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    RelaxedOneHotCategorical,
)
from treadle.distributions.tails import (
    Cauchy,
    Exponential,
    GeneralizedPareto,
    Gumbel,
    HalfCauchy,
    HalfNormal,
    Laplace,
    Pareto,
    Weibull,
)
from treadle.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    CatTransform,
    ComposeTransform,
    CorrCholeskyTransform,
    CumulativeDistributionTransform,
    ExpTransform,
    IndependentTransform,
    LowerCholeskyTransform,
    PositiveDefiniteTransform,
    PowerTransform,
    ReshapeTransform,
    SigmoidTransform,
    SoftmaxTransform,
    SoftplusTransform,
    StackTransform,
    StickBreakingTransform,
    TanhTransform,
    Transform,
    identity_transform,
)

__all__ = [
    "AbsTransform",
    "AffineTransform",
    "Bernoulli",
    "Beta",
    "Binomial",
    "CatTransform",
    "Categorical",
    "Cauchy",
    "Chi2",
    "ComposeTransform",
    "ContinuousBernoulli",
    "CorrCholeskyTransform",
    "CumulativeDistributionTransform",
    "Dirichlet",
    "Distribution",
    "ExpRelaxedCategorical",
    "ExpTransform",
    "Exponential",
    "ExponentialFamily",
    "FisherSnedecor",
    "Gamma",
    "GeneralizedPareto",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "Independent",
    "IndependentTransform",
    "InverseGamma",
    "Kumaraswamy",
    "LKJCholesky",
    "Laplace",
    "LogNormal",
    "LogisticNormal",
    "LogitRelaxedBernoulli",
    "LowRankMultivariateNormal",
    "LowerCholeskyTransform",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "OneHotCategorical",
    "OneHotCategoricalStraightThrough",
    "Pareto",
    "Poisson",
    "PositiveDefiniteTransform",
    "PowerTransform",
    "RelaxedBernoulli",
    "RelaxedOneHotCategorical",
    "ReshapeTransform",
    "SigmoidTransform",
    "SoftmaxTransform",
    "SoftplusTransform",
    "StackTransform",
    "StickBreakingTransform",
    "StudentT",
    "TanhTransform",
    "Transform",
    "TransformedDistribution",
    "Uniform",
    "VonMises",
    "Weibull",
    "Wishart",
    "biject_to",
    "constraints",
    "identity_transform",
    "kl_divergence",
    "register_kl",
    "transform_to",
    "transforms",
    "utils",
]

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
