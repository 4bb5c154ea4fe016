"""`E_p[log q(x)]` between families on the real line, from the few expectations that `q` needs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from treadle.core.tensor import Tensor
from treadle.distributions.bounded import ContinuousBernoulli
from treadle.distributions.continuous import LOG_TWO_PI, Normal, Uniform
from treadle.distributions.gamma import Beta, Gamma, log_beta
from treadle.distributions.tails import Exponential, Gumbel, Laplace, Pareto
from treadle.ops.elementwise import where

FAMILIES = Beta, ContinuousBernoulli, Exponential, Gamma, Gumbel, Laplace, Normal, Pareto, Uniform


def no_formula(p: object, q: object) -> NotImplementedError:
    return NotImplementedError(
        f"kl_divergence: there is no formula from {type(p).__name__} to {type(q).__name__}. "
        "Add one with register_kl."
    )


def divergence(p: Any, q: Any) -> Tensor:
    """It is infinite where `p` reaches past the support of `q`."""
    (low, high), (least, most) = _bounds(p), _bounds(q)
    outside: Any = _is_below(low, least, isinstance(q, Pareto)) | _is_below(-high, -most, False)
    if outside is True:
        return (p._filled(0) + q._filled(0)) + math.inf
    gap = -p.entropy() - _mean_log_prob(p, q)
    return gap if outside is False else where(outside, math.inf, gap)


def _bounds(d: Any) -> tuple[Any, Any]:
    return getattr(d.support, "lower_bound", -math.inf), getattr(d.support, "upper_bound", math.inf)


def _is_below(x: Any, bound: Any, is_positive: bool) -> Any:
    """`x < bound`: a bool wherever the values of tensors do not matter."""
    if not isinstance(bound, Tensor) and bound == -math.inf:
        return False
    if not isinstance(x, Tensor) and (x == -math.inf or (is_positive and x <= 0)):
        return True
    return x < bound


def _mean_log_prob(p: Any, q: Any) -> Tensor:
    match q:
        case Normal():
            mean_square = (p.variance + (p.mean - q.loc).square()) / q.variance
            return -0.5 * (mean_square + LOG_TWO_PI) - q.scale.log()
        case Uniform():
            return -q.entropy()
        case Exponential():
            return q.rate.log() - q.rate * p.mean
        case ContinuousBernoulli():
            return q.logits * p.mean - q._log_normalizer()
        case Gamma(concentration=a, rate=rate):
            return a * rate.log() + (a - 1) * _mean_log(p, q) - rate * p.mean - a.lgamma()
        case Beta(concentration1=a, concentration0=b):
            return (a - 1) * _mean_log(p, q) + (b - 1) * _mean_log(p, q, True) - log_beta(a, b)
        case Pareto(alpha=alpha):
            return alpha.log() + alpha * q.scale.log() - (alpha + 1) * _mean_log(p, q)
        case Laplace():
            return -_mean_distance(p, q) / q.scale - (2 * q.scale).log()
    return (
        (q.loc - p.mean) / q.scale - (q.loc / q.scale + _log_mean_exp(p, q)).exp() - q.scale.log()
    )


def _mean_log(p: Any, q: Any, mirrored: bool = False) -> Tensor:
    """`E[log x]`, or `E[log(1 - x)]`."""
    match p:
        case Beta():
            return p._dirichlet._mean_logs()[..., int(mirrored)]
        case Uniform():
            low, high = (1 - p.high, 1 - p.low) if mirrored else (p.low, p.high)
            return (high.xlogy(high) - low.xlogy(low)) / (high - low) - 1
        case Exponential():
            return -np.euler_gamma - p.rate.log()
        case Gamma():
            return p.concentration.digamma() - p.rate.log()
        case Pareto():
            return p.scale.log() + 1 / p.alpha
    raise no_formula(p, q)


def _mean_distance(p: Any, q: Laplace) -> Tensor:
    """`E[|x - q.loc|]`"""
    if not isinstance(p, Laplace | Normal):
        raise no_formula(p, q)
    z = (p.loc - q.loc) / p.scale
    if isinstance(p, Laplace):
        return p.scale * (z.abs() + (-z.abs()).exp())
    return p.scale * (
        math.sqrt(2 / math.pi) * (-z.square() / 2).exp() + z * (z / math.sqrt(2)).erf()
    )


def _log_mean_exp(p: Any, q: Gumbel) -> Tensor:
    """`log E[exp(-x / q.scale)]`"""
    t = 1 / q.scale
    match p:
        case Normal():
            return (t * p.scale).square() / 2 - t * p.loc
        case Gumbel():
            return (1 + t * p.scale).lgamma() - t * p.loc
        case Exponential():
            return -(t / p.rate).log1p()
        case Gamma():
            return -p.concentration * (t / p.rate).log1p()
        case Uniform():
            width = t * (p.high - p.low)
            return (-(-width).expm1() / width).log() - t * p.low
    raise no_formula(p, q)
