"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import bool_
from treadle.ir.op import FIXED, Joint, Needs
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.reductions import sum_to
from treadle.ir.types import DTypeError, ShapeError, broadcast_shapes
from treadle.nn.functional.affine import batch_labels
from treadle.nn.functional.common import operand, require_dtype_of, require_floating
from treadle.nn.functional.dropouts import dropped, next_state, require_probability
from treadle.ops.autocast import autocasting
from treadle.ops.elementwise import where
from treadle.ops.promotion import widened

_ROWS = slice(-2, -1)


def _product(x: Tensor, y: Tensor, spec: str) -> Tensor:
    """A product of each pair of matrices, in float32 at least."""
    batch = batch_labels(x.ndim - 2)
    spec = batch + spec.replace(",", f",{batch}").replace("->", f"->{batch}")
    return matmul(widened(x), widened(y), spec=spec)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = _product(query, key, "qe,ke->qk") * scale
    if mask is not None and mask.dtype is bool_:
        scores = where(mask, scores, -math.inf)
    elif mask is not None:
        scores = scores + mask.to(scores.dtype)
    if causal:
        rows, columns = (iota.beside(query, size=size) for size in scores.shape[-2:])
        scores = where(columns <= rows.unsqueeze(1), scores, -math.inf)
    return scores


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Weights that are zero in a row that is all masked, each row's peak, and its shifted sum."""
    peak = scores.detach().amax(-1, keepdim=True)
    peak = where(peak == -math.inf, 0, peak)
    powers = (scores - peak).exp()
    total = powers.sum(-1, keepdim=True)
    total = where(total == 0, 1, total)
    return powers * (1 / total), peak, total


def _thinned(weights: Tensor, state: Tensor | None, p: Tensor | None) -> Tensor:
    return weights if state is None or p is None else dropped(weights, state, p, weights._shape)


def _attention_vjp(
    grads: Sequence[Tensor | None],
    operands: Sequence[Tensor],
    peak: Tensor,
    log_sum_exp: Tensor,
    needs: Needs,
    causal: bool,
    scale: float,
) -> list[Tensor | None]:
    """The weights are computed again, so nothing of the size queries x keys is kept."""
    query, key, value, mask, state, p = operands
    grad = query.new_zeros(*query.shape[:-1], value.shape[-1]) if grads[0] is None else grads[0]
    weights = (_scores(query, key, mask, causal, scale) - peak.detach() - log_sum_exp).exp()
    grad_weights = _thinned(_product(grad, value, "qv,kv->qk"), state, p)
    level = (grad_weights * weights).sum(-1, keepdim=True)
    if grads[2] is not None:  # only when this rule is differentiated
        level = level - grads[2]
    grad_scores = weights * (grad_weights - level)
    scaled = grad_scores * scale
    found = (
        lambda: _product(scaled, key, "qk,ke->qe"),
        lambda: _product(scaled, query, "qk,qe->ke"),
        lambda: _product(_thinned(weights, state, p), grad, "qk,qv->kv"),
        lambda: sum_to(grad_scores, mask._shape),
    )
    return [found[i]().to(operands[i].dtype) if need else None for i, need in enumerate(needs)]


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
    weights, peak, total = _softmax(_scores(query, key, mask, causal, scale))
    out = _product(_thinned(weights, state, p), value, "qk,kv->qv")
    return out.to(query.dtype), peak, total.log()


@composite()
def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, *, causal: bool) -> Tensor:
    """The weights of attention with the usual scale, for those who want to see them."""
    scale = 1 / math.sqrt(query.shape[-1])
    return _softmax(_scores(query, key, mask, causal, scale))[0].to(query.dtype)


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


@autocasting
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
