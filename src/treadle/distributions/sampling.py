"""Draws that take a varying number of trials, and the derivative of a gamma draw.

NumPy makes them on the host, seeded by the state of Treadle's generator. So they are captured, and
resumed, like any other draw.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float64
from treadle.ir.op import ALWAYS, Batch, Operand, Primitive
from treadle.ir.primitives.batches import for_each
from treadle.ir.primitives.control import check
from treadle.ir.primitives.views import subscript
from treadle.ir.types import Array, TensorType
from treadle.ops.arguments import check_floating
from treadle.ops.declaration import function
from treadle.ops.elementwise import where
from treadle.ops.generator import Draw, Generator
from treadle.ops.limits import finfo
from treadle.ops.shaping import broadcast_tensors

#: NumPy counts in int64. From here on a count is its mean, to nine digits.
_HUGE = 1e18


def _poisson(rng: np.random.Generator, rate: Array, _: Array) -> Array:
    return np.where(rate < _HUGE, rng.poisson(np.minimum(rate, _HUGE)), rate)


def _binomial(rng: np.random.Generator, count: Array, probs: Array) -> Array:
    drawn = rng.binomial(np.minimum(count, _HUGE).astype(np.int64), np.minimum(probs, 1))
    return np.where(count < _HUGE, drawn, count * probs)


def _multinomial(rng: np.random.Generator, probs: Array, count: Array) -> Array:
    totals = probs.sum(-1, keepdims=True)
    return rng.multinomial(count[..., 0].astype(np.int64), probs / np.where(totals > 0, totals, 1))


_SAMPLERS: dict[str, Callable[[np.random.Generator, Array, Array], Array]] = {
    "poisson": _poisson,
    "binomial": _binomial,
    "multinomial": _multinomial,
    "gamma": lambda rng, concentration, _: rng.standard_gamma(concentration),
    "von_mises": lambda rng, concentration, _: rng.vonmises(0, concentration),
}


def _draw_on_host(xp: Any, state: Array, first: Array, second: Array, *, kind: str) -> Array:
    """A program runs on after a check has failed, so bad parameters give NaN and no error."""
    rng = np.random.default_rng([word % (1 << 64) for word in state.tolist()])
    valid = (first >= 0) & (first < math.inf) & (second >= 0)
    drawn = _SAMPLERS[kind](rng, np.where(valid, first, 0), np.where(valid, second, 0))
    return np.where(valid, drawn, np.where(first == math.inf, first, math.nan))


def _draw_batch(batch: Batch, *operands: Operand, kind: str) -> Operand | None:
    """One stream serves all samples. With one state for all, they could not share their noise."""
    states, first, second = for_each(batch, operands)
    if not batch.has[0]:
        return None
    return _host_draw(subscript(states, key=(0,)), first, second, kind=kind)


_host_draw: Primitive = Primitive(
    "host_draw",
    reference=_draw_on_host,
    infer=lambda state, first, second, *, kind: TensorType(first.shape, float64),
    batch=_draw_batch,
    direct=ALWAYS,
)


@Draw
def _drawn(state: Tensor, first: Tensor, second: Tensor, *, kind: str) -> Tensor:
    return _host_draw(state, *broadcast_tensors(first.double(), second.double()), kind=kind)


def draw(
    kind: str, first: Tensor, second: Tensor | float = 0.0, generator: Generator | None = None
) -> Tensor:
    """In float64 and without history, from one of `_SAMPLERS` with up to two parameters."""
    return _drawn.new(generator, first._storage.backend, (first, second), {"kind": kind})


@function
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Counts from Poisson distributions with the rates `input`."""
    check_floating("poisson", input)
    check(~(input >= 0).all(), error=RuntimeError, message="poisson: expected rates >= 0.")
    return draw("poisson", input, generator=generator).to(input.dtype)


@function
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """The number of successes in `count` trials, each with the probability `prob`."""
    check_floating("binomial", count)
    message = "binomial: expected counts >= 0 and probabilities in [0, 1]."
    check(~((count >= 0) & (prob >= 0) & (prob <= 1)).all(), error=RuntimeError, message=message)
    return draw("binomial", count, prob, generator).to(count.dtype)


def standard_gamma(concentration: Tensor) -> Tensor:
    """Gamma draws with a rate of 1, in float64. They are differentiable, and above zero."""
    drawn = draw("gamma", concentration).clamp(min=finfo(float64).tiny)
    return _as_function_of(concentration.double(), drawn)


#: A series serves draws below `_SMALL`. For the others, the integral ends at `exp(-_DEPTH)`.
_SMALL, _TERMS, _DEPTH, _NODES = 2, 17, 22, 18


@composite()
def _gamma_slope(a: Tensor, x: Tensor) -> Tensor:
    """`dx/da` for a draw `x` that keeps its quantile: `-(dP/da) / p`, by the cdf and density."""
    low, high = x.clamp(max=_SMALL), x.clamp(min=_SMALL)
    # P / p is the sum of the terms x^(k + 1) / (a (a + 1) ... (a + k)).
    term, gap = low / a, (a + 1).digamma() - low.log()
    series = term * gap
    for k in range(1, _TERMS):
        share = 1 / (a + k)
        term, gap = term * low * share, gap + share
        series = series + term * gap

    # With t = x exp(s), it is the integral of (log t - digamma(a)) p(t) / p(x) over either tail.
    excess, offset = high - a, high.log() - a.digamma()
    right = 2 * _DEPTH / (excess.abs() + (excess.square() + 2 * _DEPTH * high).sqrt())
    right = right.minimum(((_DEPTH + a * right) / high).log1p())
    bend = 2 * excess.abs() - _DEPTH
    left = 4 * _DEPTH / (bend + (bend.square() + 8 * _DEPTH * a.clamp(min=_SMALL)).sqrt())
    end, integral = where(excess >= 0, right, -left).detach(), x.new_zeros(())
    for node, weight in zip(*np.polynomial.legendre.leggauss(_NODES), strict=True):
        s = end * float((node + 1) / 2)
        integral = integral + float(weight / 2) * (offset + s) * (a * s - high * s.expm1()).exp()
    return where(x < _SMALL, series, high * end * integral)


@composite((lambda grad, concentration, out: grad * _gamma_slope(concentration, out), None))
def _as_function_of(concentration: Tensor, drawn: Tensor) -> Tensor:
    return drawn.clone()
