"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import bool_
from treadle.ir.op import FIXED, Joint, Needs
from treadle.ir.primitives.control import opaque
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.reductions import sum_to
from treadle.ir.primitives.views import embed
from treadle.ir.rounding import ceil_div, round_up
from treadle.ir.symbolic import varies
from treadle.ir.types import DTypeError, ShapeError, broadcast_shapes
from treadle.nn.functional.affine import batch_labels
from treadle.nn.functional.common import operand, require_dtype_of, require_floating
from treadle.nn.functional.dropouts import dropped, next_state, require_probability
from treadle.ops.creation import zeros_like
from treadle.ops.declaration import function
from treadle.ops.elementwise import where
from treadle.ops.joining import cat
from treadle.ops.promotion import widened

_ROWS = slice(-2, -1)
#: Causal attention takes its queries in up to this many bands, of at least this many rows.
_MOST_BANDS, _BAND_ROWS = 4, 64
_LONG = 256


def _product(x: Tensor, y: Tensor, spec: str) -> Tensor:
    """A product of each pair of matrices, in float32 at least."""
    batch = batch_labels(x.ndim - 2)
    spec = batch + spec.replace(",", f",{batch}").replace("->", f"->{batch}")
    return matmul(widened(x), widened(y), spec=spec)


class _Band(NamedTuple):
    """The queries from `start` to `stop`, and as many keys as any of them may look at."""

    start: int
    stop: int
    key_count: int

    def queries(self, x: Tensor) -> Tensor:
        return _part(x, -2, self.start, self.stop)

    def keys(self, x: Tensor) -> Tensor:
        return _part(x, -2, 0, self.key_count)

    def scores(self, x: Tensor) -> Tensor:
        return _part(self.queries(x), -1, 0, self.key_count)


def _part(x: Tensor, dim: int, start: int, stop: int) -> Tensor:
    return x if (start, stop) == (0, x.shape[dim]) else x.narrow(dim, start, stop - start)


def _bands(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> list[_Band]:
    """They leave out most of the scores that causality masks."""
    rows, columns = query.shape[-2], key.shape[-2]
    # Bands need the actual lengths, which only long sequences repay a plan for.
    short = rows <= _LONG if varies(rows, columns) else rows < 2 * _BAND_ROWS
    if short or not causal or mask is not None:
        return [_Band(0, rows, columns)]
    height = round_up(ceil_div(rows, min(_MOST_BANDS, rows // _BAND_ROWS)), 16)
    edges = itertools.pairwise([*range(0, rows, height), rows])
    return [_Band(start, stop, min(stop, columns)) for start, stop in edges]


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, first: int | None, scale: float
) -> Tensor:
    """`first` is the position of the first query, if they may not look beyond their own."""
    scores = _product(query, key, "qe,ke->qk") * scale
    if mask is not None and mask.dtype is bool_:
        scores = where(mask, scores, -math.inf)
    elif mask is not None:
        scores = scores + mask.to(scores.dtype)
    if first is not None:
        rows, columns = (iota.beside(query, size=size).int() for size in scores.shape[-2:])
        scores = where(columns <= rows.unsqueeze(1) + first, scores, -math.inf)
    return scores


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`exp(scores - peak)`, each row's peak, and its sum, which is one if it is all masked."""
    peak = scores.detach().amax(-1, keepdim=True)
    peak = where(peak == -math.inf, 0, peak)
    powers = (scores - peak).exp()
    total = powers.sum(-1, keepdim=True)
    return powers, peak, where(total == 0, 1, total)


def _thinning(
    query: Tensor, key: Tensor, state: Tensor | None, p: Tensor | None
) -> Callable[[Tensor, _Band], Tensor]:
    """The function that applies dropout to the scores of a band."""
    if state is None or p is None:
        return lambda x, band: x
    factors = dropped(widened(query.new_ones(())), state, p, (*query.shape[:-1], key.shape[-2]))
    return lambda x, band: x * band.scores(factors)


def _attention_vjp(
    grads: Sequence[Tensor | None],
    operands: Sequence[Tensor],
    out: Tensor,
    peak: Tensor,
    log_sum_exp: Tensor,
    needs: Needs,
    causal: bool,
    scale: float,
) -> list[Tensor | None]:
    """The scores are computed again, so nothing of the size queries x keys is kept.

    With `P = exp(scores - peak)` and `g = grad / sum(P)`: `dscores = P * (g @ value.mT - g . out)`.
    """
    query, key, value, mask, state, p = operands
    thinned, inverse = _thinning(query, key, state, p), (-log_sum_exp).exp()
    grad = widened(zeros_like(out) if grads[0] is None else grads[0]) * inverse
    level = (grad * out).sum(-1, keepdim=True)
    if grads[2] is not None:  # only when this rule is differentiated
        level = level - grads[2] * inverse
    if min(query.shape[-2], key.shape[-2]) > _LONG:  # or a captured step would keep the scores
        query = opaque(query)
    by_query, by_key, by_value = [], [], []
    for band in _bands(query, key, mask, causal):
        q, g, k, v = band.queries(query), band.queries(grad), band.keys(key), band.keys(value)
        scores = _scores(q, k, mask, band.start if causal else None, scale)
        powers = (scores - band.queries(peak.detach())).exp()
        grad_scores = powers * (thinned(_product(g, v, "qv,kv->qk"), band) - band.queries(level))
        scaled = grad_scores * scale
        by_query.append(_product(scaled, k, "qk,ke->qe"))
        by_key.append(_product(scaled, q, "qk,qe->ke"))
        by_value.append(_product(thinned(powers, band), g, "qk,qv->kv"))
    found = (
        lambda: _joined(by_query),
        lambda: _summed(by_key, key),
        lambda: _summed(by_value, value),
        lambda: sum_to(grad_scores, mask._shape),
    )
    return [found[i]().to(operands[i].dtype) if need else None for i, need in enumerate(needs)]


def _joined(bands: Sequence[Tensor]) -> Tensor:
    return cat(bands, -2) if len(bands) > 1 else bands[0]


def _summed(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    """The sum of gradients that each cover the first so many keys."""

    def padded(x: Tensor) -> Tensor:
        return (
            x
            if x.shape == like.shape
            else embed(x, shape=like._shape, key=tuple(map(range, x.shape)))
        )

    return functools.reduce(operator.add, map(padded, reversed(parts)))


@composite(
    Joint(_attention_vjp),
    results=("out", "peak", "log_sum_exp"),
    lengths=(_ROWS, _ROWS, _ROWS, slice(-2, None), FIXED, FIXED, _ROWS),
)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    state: Tensor | None,
    p: Tensor | None,
    *,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-sum-exp is that of `scores - peak`. Their sum would lose it to a mask of -1e9."""
    thinned, results = _thinning(query, key, state, p), []
    for band in _bands(query, key, mask, causal):
        first = band.start if causal else None
        powers, peak, total = _softmax(
            _scores(band.queries(query), band.keys(key), mask, first, scale)
        )
        out = _product(thinned(powers, band), band.keys(value), "qk,kv->qv") * (1 / total)
        results.append((out.to(query.dtype), peak, total.log()))
    out, peak, log_sum_exp = map(_joined, zip(*results, strict=True))
    return out, peak, log_sum_exp


@composite()
def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, *, causal: bool) -> Tensor:
    """The weights of attention with the usual scale, for those who want to see them."""
    scale = 1 / math.sqrt(query.shape[-1])
    powers, _, total = _softmax(_scores(query, key, mask, 0 if causal else None, scale))
    return (powers * (1 / total)).to(query.dtype)


def _require_fit(query: Tensor, key: Tensor, value: Tensor) -> None:
    name = "scaled_dot_product_attention"
    require_floating(name, query=query, key=key, value=value)
    require_dtype_of(name, query, key=key, value=value)
    q, k, v = query._shape, key._shape, value._shape
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ShapeError(
            f"{name}: expected shapes [..., L, E], [..., S, E] and [..., S, V], but got "
            f"{list(q)}, {list(k)} and {list(v)}."
        )


def _share_heads(x: Tensor, query: Tensor) -> Tensor:
    if min(x.ndim, query.ndim) < 3 or query.shape[-3] % x.shape[-3]:
        raise ShapeError(
            f"scaled_dot_product_attention: the heads of shape {list(x.shape)} do not divide "
            f"those of the query's {list(query.shape)}."
        )
    *batch, heads, length, width = x.shape
    return (
        x.unsqueeze(-3)
        .expand(*batch, heads, query.shape[-3] // heads, length, width)
        .flatten(-4, -3)
    )


@function(autocast="narrow")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`dropout(softmax(query @ key.mT * scale + mask)) @ value`.

    From (..., L, E), (..., S, E) and (..., S, V) to (..., L, V); `scale` defaults to `1 / sqrt(E)`.
    A boolean mask is True where a query may look. A query that may look nowhere gets zeros.
    """
    name = "scaled_dot_product_attention"
    _require_fit(query, key, value)
    require_probability(name, dropout_p)
    if enable_gqa:
        key, value = _share_heads(key, query), _share_heads(value, query)
    batch = broadcast_shapes(name, *(x._shape[:-2] for x in (query, key, value)))
    query, key, value = (
        x if x._shape[:-2] == batch else x.expand(*batch, *x._shape[-2:])
        for x in (query, key, value)
    )
    if attn_mask is not None:
        if attn_mask.dtype.kind not in ("bool", "float"):
            raise DTypeError(
                f"{name}: expected a bool or floating mask, not {attn_mask.dtype.name}."
            )
        shape = (*batch, query.shape[-2], key.shape[-2])
        if broadcast_shapes(name, shape, attn_mask._shape) != shape:
            raise ShapeError(
                f"{name}: a mask of shape {list(attn_mask.shape)} does not fit scores of shape "
                f"{list(shape)}."
            )
    if not key._shape[-2]:
        return query @ key.mT @ value
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)
    noise = (next_state(query), operand(dropout_p)) if dropout_p else (None, None)
    return _attention(query, key, value, attn_mask, *noise, causal=bool(is_causal), scale=scale)[0]
