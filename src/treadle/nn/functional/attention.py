"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.core.composite import composite
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.op import ALL, FIXED, LEADING, Joint, Needs
from treadle.ir.primitives.attention import (
    attention,
    attention_backward,
    backward,
    masked_scores,
    softmax_parts,
)
from treadle.ir.types import DTypeError, ShapeError, broadcast_shapes
from treadle.nn.functional.common import operand, require_dtype_of, require_floating
from treadle.nn.functional.dropouts import next_state, require_probability
from treadle.ops.creation import zeros_like
from treadle.ops.declaration import function

_OPERANDS = ("query", "key", "value", "mask", "state", "p")


def _named(operands: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {name: x for name, x in zip(_OPERANDS, operands, strict=True) if x is not None}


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
    given = _named(operands)
    grad = zeros_like(out) if grads[0] is None else grads[0]
    given |= {"out": out, "peak": peak.detach(), "log_sum_exp": log_sum_exp, "grad": grad}
    if not (mode.grad or needs[3] or grads[2] is not None):
        found = attention_backward(*given.values(), names=tuple(given), causal=causal, scale=scale)
        return [*found, None, None, None]
    # Only the formula has derivatives of its own, and gives that of a mask.
    if grads[2] is not None:
        given["grad_log_sum_exp"] = grads[2]
    if needs[3]:
        given["learned_mask"] = given["mask"]
    return [*backward(given, causal, scale), None, None, None][: len(needs)]


@composite(
    Joint(_attention_vjp),
    results=("out", "peak", "log_sum_exp"),
    lengths=(LEADING, LEADING, LEADING, ALL, FIXED, FIXED, LEADING),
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
    given = _named((query, key, value, mask, state, p))
    return attention(*given.values(), names=tuple(given), causal=causal, scale=scale)


@composite()
def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, *, causal: bool) -> Tensor:
    """The weights of attention with the usual scale, for those who want to see them."""
    scale = 1 / math.sqrt(query.shape[-1])
    scores = masked_scores(query, key, mask, 0 if causal else None, scale)
    powers, _, total = softmax_parts(scores, Tensor.detach)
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
