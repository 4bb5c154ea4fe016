"""Attention with several heads, between projections."""

from __future__ import annotations

import math
from typing import Any

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType, bool_
from treadle.ir.types import DTypeError, Shape, ShapeError
from treadle.nn.functional.affine import linear
from treadle.nn.functional.attention import attention_weights, scaled_dot_product_attention
from treadle.nn.functional.common import require_rank
from treadle.nn.functional.dropouts import dropout
from treadle.nn.functional.resizing import pad
from treadle.ops.elementwise import where
from treadle.ops.joining import cat

_NAME = "MultiheadAttention"


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `MultiheadAttention` computes from its weights.

    `static_k` and `static_v`, of (batch * heads, S, head width), replace the projected ones.
    """
    require_rank(_NAME, query, 2, 3)
    if query.size(-1) != embed_dim_to_check or embed_dim_to_check % num_heads:
        raise ShapeError(
            f"{_NAME}: expected a query of width {embed_dim_to_check} that splits into "
            f"{num_heads} heads, but got shape {list(query.shape)}."
        )
    batched, head = query.ndim == 3, embed_dim_to_check // num_heads

    def by_head(x: Tensor) -> Tensor:
        """As (batch, heads, length, head width)."""
        require_rank(_NAME, x, 2, 3)
        x = x if x.ndim == 3 else x.unsqueeze(0 if batch_first else 1)
        x = x.unflatten(2, (num_heads, head))
        return x.permute((0, 2, 1, 3) if batch_first else (1, 2, 0, 3))

    separate = q_proj_weight, k_proj_weight, v_proj_weight
    projections = separate if use_separate_proj_weight else in_proj_weight
    q, k, v = map(by_head, _project((query, key, value), projections, in_proj_bias))
    k = k if static_k is None else static_k.unflatten(0, (q.size(0), num_heads))
    v = v if static_v is None else static_v.unflatten(0, (q.size(0), num_heads))
    if not query.ndim == key.ndim == value.ndim or q.size(0) != k.size(0) or k.shape != v.shape:
        raise ShapeError(
            f"{_NAME}: the batches and lengths of the query {list(query.shape)}, "
            f"the key {list(key.shape)} and the value {list(value.shape)} do not agree."
        )

    # Every query may look at the learned position and at that of zeros.
    extras = [] if bias_k is None or bias_v is None else [(bias_k, bias_v)]
    if add_zero_attn:
        extras.append((k.new_zeros(1, 1, embed_dim_to_check),) * 2)
    causal = is_causal and not extras
    if is_causal and extras and attn_mask is None:
        attn_mask = q.new_ones(q.shape[2], k.shape[2], dtype=bool_).triu(1)
    mask = _mask(q, k, None if causal else attn_mask, key_padding_mask, batched)
    for extra in extras:
        k, v = (
            cat([x, by_head(row.reshape(1, 1, -1)).expand(x.size(0), -1, -1, -1)], 2)
            for x, row in zip((k, v), extra, strict=True)
        )
        mask = None if mask is None else pad(mask, (0, 1))

    p, weights = dropout_p if training else 0.0, None
    if need_weights:
        weights = dropout(attention_weights(q, k, mask, causal=causal), p)
        out = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if batched else weights[0]
    else:
        out = scaled_dot_product_attention(q, k, v, mask, p, causal)
    out = out.permute((0, 2, 1, 3) if batch_first else (2, 0, 1, 3)).flatten(2)
    if not batched:
        out = out.squeeze(0 if batch_first else 1)
    return linear(out, out_proj_weight, out_proj_bias), weights


def _project(
    inputs: tuple[Tensor, Tensor, Tensor], weights: Any, bias: Tensor | None
) -> list[Tensor]:
    """`weights` are three matrices, or one that stacks them."""
    query, key, value = inputs
    if isinstance(weights, Tensor):
        if query is key is value:
            return list(linear(query, weights, bias).chunk(3, -1))
        weights = weights.chunk(3)
    return list(map(linear, inputs, weights, (None,) * 3 if bias is None else bias.chunk(3)))


def _mask(
    q: Tensor, k: Tensor, pairs: Tensor | None, padding: Tensor | None, batched: bool
) -> Tensor | None:
    """What both masks add to the scores (batch, heads, L, S)."""
    (batch, heads, queries, _), keys = q._shape, k._shape[2]
    if pairs is not None:
        shapes = (queries, keys), (batch * heads, queries, keys)
        pairs = _additive("attn_mask", pairs, q.dtype, *shapes)
        pairs = pairs if pairs.ndim == 2 else pairs.unflatten(0, (batch, heads))
    if padding is None:
        return pairs
    shape = (batch, keys) if batched else (keys,)
    padding = _additive("key_padding_mask", padding, q.dtype, shape).reshape(batch, 1, 1, keys)
    return padding if pairs is None else pairs + padding


def _additive(name: str, mask: Tensor, dtype: DType, *shapes: Shape) -> Tensor:
    if mask._shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(
            f"{_NAME}: expected {name} of shape {expected}, but got {list(mask.shape)}."
        )
    if mask.dtype is bool_:
        return where(mask, -math.inf, mask.new_zeros((), dtype=dtype))
    if not mask.dtype.is_floating_point:
        raise DTypeError(f"{_NAME}: expected a bool or floating {name}, but got {mask.dtype.name}.")
    return mask
