"""Kullback-Leibler divergences in closed form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from treadle.core.tensor import Tensor
from treadle.distributions.continuous import LOG_TWO_PI, Normal, Uniform
from treadle.distributions.derived import Independent, TransformedDistribution
from treadle.distributions.discrete import Bernoulli, Categorical
from treadle.distributions.distribution import Distribution, sum_last
from treadle.distributions.multivariate import MultivariateNormal
from treadle.ir.types import ShapeError
from treadle.nn.functional import logsigmoid
from treadle.ops.creation import full_like
from treadle.ops.elementwise import where

type Rule = Callable[[Any, Any], Tensor]

_RULES: dict[tuple[type, type], Rule] = {}


def register_kl(type_p: type[Distribution], type_q: type[Distribution]) -> Callable[[Rule], Rule]:
    """Make the decorated function `kl_divergence` for these classes and their subclasses."""

    def register(rule: Rule) -> Rule:
        _RULES[type_p, type_q] = rule
        return rule

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """`E_p[log p(x) - log q(x)]`, with the broadcast batch shape of `p` and `q`."""
    for pair in itertools.product(type(p).__mro__, type(q).__mro__):
        if pair in _RULES:
            return _RULES[pair](p, q)
    raise NotImplementedError(
        f"kl_divergence: there is no formula from {type(p).__name__} to {type(q).__name__}. "
        "Add one with register_kl."
    )


@register_kl(Normal, Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return 0.5 * (ratio.square() + shift.square() - 1) - ratio.log()


@register_kl(Uniform, Uniform)
def _uniforms(p: Uniform, q: Uniform) -> Tensor:
    return where((q.low > p.low) | (q.high < p.high), math.inf, q.entropy() - p.entropy())


@register_kl(Uniform, Normal)
def _uniform_to_normal(p: Uniform, q: Normal) -> Tensor:
    mean_square = (p.variance + (p.mean - q.loc).square()) / q.variance
    return 0.5 * (mean_square + LOG_TWO_PI) + q.scale.log() - p.entropy()


@register_kl(Normal, Uniform)
def _normal_to_uniform(p: Normal, q: Uniform) -> Tensor:
    return full_like(p.loc + q.low, math.inf)


def _share(p: Tensor, log_p: Tensor, log_q: Tensor, is_excluded: Tensor) -> Tensor:
    """`p log(p / q)`: zero where `p` is zero, and else infinite where `q` excludes the class."""
    gap = where((p == 0) | is_excluded, 0, log_p - log_q)
    return where((p != 0) & is_excluded, math.inf, p * gap)


def _excludes(q: Bernoulli | Categorical, probs: Tensor, logs: Tensor) -> Tensor:
    """Where a class is impossible, by what `q` was given: the other form rounds or is clamped."""
    return probs == 0 if "probs" in q._parameters() else logs == -math.inf


@register_kl(Categorical, Categorical)
def _categoricals(p: Categorical, q: Categorical) -> Tensor:
    log_q = q.logits
    return _share(p.probs, p.logits, log_q, _excludes(q, q.probs, log_q)).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _bernoullis(p: Bernoulli, q: Bernoulli) -> Tensor:
    def share(sign: int, p_side: Tensor, q_side: Tensor) -> Tensor:
        log_p, log_q = logsigmoid(sign * p.logits), logsigmoid(sign * q.logits)
        return _share(p_side, log_p, log_q, _excludes(q, q_side, log_q))

    return share(1, p.probs, q.probs) + share(-1, 1 - p.probs, 1 - q.probs)


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ShapeError(
            f"kl_divergence: expected events of one size, but got {p.event_shape[0]} and "
            f"{q.event_shape[0]}."
        )
    spread = (q._whitening() @ p._factor).square().sum((-2, -1))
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
