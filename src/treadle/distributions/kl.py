"""Kullback-Leibler divergences in closed form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from treadle.capturing.guards.places import Item
from treadle.capturing.tracing.recorder import guard
from treadle.core.tensor import Tensor
from treadle.distributions.continuous import Normal
from treadle.distributions.counts import Binomial, Geometric, Poisson
from treadle.distributions.cross_entropy import FAMILIES, divergence, no_formula
from treadle.distributions.derived import Independent, TransformedDistribution
from treadle.distributions.discrete import Bernoulli, Binary, Categorical, OverClasses
from treadle.distributions.distribution import Distribution, sum_last
from treadle.distributions.exp_family import ExponentialFamily
from treadle.distributions.gamma import Dirichlet
from treadle.distributions.matrices import Wishart
from treadle.distributions.multivariate import Gaussian, LowRankMultivariateNormal
from treadle.distributions.simplex import OneHotCategorical
from treadle.distributions.tails import Cauchy, HalfCauchy, HalfNormal
from treadle.ir.primitives.control import check
from treadle.ir.types import ShapeError
from treadle.nn.functional import logsigmoid
from treadle.ops.elementwise import where

type Rule = Callable[[Any, Any], Tensor]

_RULES: dict[tuple[type, type], Rule] = {}


def register_kl(type_p: type[Distribution], type_q: type[Distribution]) -> Callable[[Rule], Rule]:
    """Make the decorated function `kl_divergence` for these classes and their subclasses."""

    def register(rule: Rule) -> Rule:
        global _RULES
        _RULES = _RULES | {(type_p, type_q): rule}  # a new dict, which a recording notices
        return rule

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """`E_p[log p(x) - log q(x)]`, with the broadcast batch shape of `p` and `q`."""
    guard(Item(globals(), "_RULES"), "the rules of kl_divergence")
    for pair in itertools.product(type(p).__mro__, type(q).__mro__):
        if pair in _RULES:
            return _RULES[pair](p, q)
    raise no_formula(p, q)


_RULES |= {(p, q): divergence for p in FAMILIES for q in FAMILIES}


@register_kl(Normal, Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return 0.5 * (ratio.square() + shift.square() - 1) - ratio.log()


@register_kl(HalfNormal, HalfNormal)
@register_kl(HalfCauchy, HalfCauchy)
def _folded(p: Any, q: Any) -> Tensor:
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(Cauchy, Cauchy)
def _cauchys(p: Cauchy, q: Cauchy) -> Tensor:
    gap = (p.scale - q.scale).square() + (p.loc - q.loc).square()
    return (gap / (4 * p.scale * q.scale)).log1p()


@register_kl(Dirichlet, Dirichlet)
def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    shift = ((p.concentration - q.concentration) * p._mean_logs()).sum(-1)
    return shift + q._log_normalizer() - p._log_normalizer()


@register_kl(Wishart, Wishart)
def _wisharts(p: Wishart, q: Wishart) -> Tensor:
    return -p.entropy() - q._log_density(p._mean_log_det(), p.df * q._spread(p._factor))


@register_kl(ExponentialFamily, ExponentialFamily)
def _exponential_families(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    if type(p) is not type(q):
        raise no_formula(p, q)
    return p._mean_log_prob(p) - p._mean_log_prob(q)


@register_kl(Poisson, Poisson)
def _poissons(p: Poisson, q: Poisson) -> Tensor:
    return p.rate.xlogy(p.rate) - p.rate.xlogy(q.rate) - p.rate + q.rate


@register_kl(Bernoulli, Poisson)
def _bernoulli_to_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return -p.entropy() - p.probs.xlogy(q.rate) + q.rate


@register_kl(Poisson, Bernoulli)
@register_kl(Poisson, Binomial)
def _poisson_to_bounded(p: Poisson, q: Binary) -> Tensor:
    return p._filled(math.inf) + q._filled(0)


@register_kl(Geometric, Geometric)
def _geometrics(p: Geometric, q: Geometric) -> Tensor:
    return -p.entropy() - q._log_chance(1, p.mean).to(p._like.dtype)


@register_kl(Binomial, Binomial)
def _binomials(p: Binomial, q: Binomial) -> Tensor:
    message = "kl_divergence: there is no formula for a Binomial with fewer trials than the second."
    check((p.total_count < q.total_count).any(), error=NotImplementedError, message=message)
    return where(p.total_count > q.total_count, math.inf, p.total_count * _bernoullis(p, q))


def _share(p: Tensor, log_p: Tensor, log_q: Tensor, is_excluded: Tensor) -> Tensor:
    """`p log(p / q)`: zero where `p` is zero, and else infinite where `q` excludes the class."""
    gap = where((p == 0) | is_excluded, 0, log_p - log_q)
    return where((p != 0) & is_excluded, math.inf, p * gap)


def _excludes(q: Distribution, probs: Tensor, logs: Tensor) -> Tensor:
    """Where a class is impossible, by what `q` was given: the other form rounds or is clamped."""
    return probs == 0 if "probs" in q._parameters() else logs == -math.inf


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _categoricals(p: OverClasses, q: OverClasses) -> Tensor:
    log_q = q.logits
    return _share(p.probs, p.logits, log_q, _excludes(q, q.probs, log_q)).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _bernoullis(p: Binary, q: Binary) -> Tensor:
    def share(sign: int, p_side: Tensor, q_side: Tensor) -> Tensor:
        log_p, log_q = logsigmoid(sign * p.logits), logsigmoid(sign * q.logits)
        return _share(p_side, log_p, log_q, _excludes(q, q_side, log_q))

    return share(1, p.probs, q.probs) + share(-1, 1 - p.probs, 1 - q.probs)


@register_kl(Gaussian, Gaussian)
def _multivariate_normals(p: Any, q: Any) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ShapeError(
            f"kl_divergence: expected events of one size, but got {p.event_shape[0]} and "
            f"{q.event_shape[0]}."
        )
    spread = q._spread(p._factor)
    if isinstance(p, LowRankMultivariateNormal):
        spread = spread + (q._precisions() * p._diagonal).sum(-1)
    mean_square = spread + q._squared_distance(p.loc)
    return 0.5 * (mean_square - p.event_shape[0]) + q._log_volume() - p._log_volume()


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("kl_divergence: both must reinterpret as many dimensions.")
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise NotImplementedError("kl_divergence: both must have the same transforms and events.")
    return kl_divergence(p.base_dist, q.base_dist)
