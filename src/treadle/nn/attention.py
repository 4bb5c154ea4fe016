"""Attention with several heads and its own projections."""

from __future__ import annotations

import math
from typing import Any

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType, bool_
from treadle.ir.types import DTypeError, Shape, ShapeError
from treadle.nn import functional as F
from treadle.nn import init
from treadle.nn.functional.attention import attention_weights
from treadle.nn.functional.common import require_rank
from treadle.nn.functional.dropouts import require_probability
from treadle.nn.linear import Linear
from treadle.nn.module import Module
from treadle.nn.parameter import empty_parameter
from treadle.ops.elementwise import where
from treadle.ops.joining import cat


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in each head, and projects the joined results.

    Inputs are (length, batch, width), with `batch_first` (batch, length, width), or without batch.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ShapeError(
                f"MultiheadAttention: a width of {embed_dim} does not split into {num_heads} heads."
            )
        require_probability("MultiheadAttention", dropout)
        self.embed_dim = embed_dim
        self.kdim = embed_dim if kdim is None else kdim
        self.vdim = embed_dim if vdim is None else vdim
        self.num_heads = num_heads
        self.head_dim = embed_dim // num_heads
        self.dropout = dropout
        self.add_zero_attn = add_zero_attn
        self.batch_first = batch_first

        packed = self.kdim == self.vdim == embed_dim
        for name, wanted, shape in (
            ("in_proj_weight", packed, (3 * embed_dim, embed_dim)),
            ("q_proj_weight", not packed, (embed_dim, embed_dim)),
            ("k_proj_weight", not packed, (embed_dim, self.kdim)),
            ("v_proj_weight", not packed, (embed_dim, self.vdim)),
            ("in_proj_bias", bias, (3 * embed_dim,)),
            ("bias_k", add_bias_kv, (1, 1, embed_dim)),
            ("bias_v", add_bias_kv, (1, 1, embed_dim)),
        ):
            parameter = empty_parameter(*shape, device=device, dtype=dtype) if wanted else None
            self.register_parameter(name, parameter)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)
            elif name in ("bias_k", "bias_v"):
                init.xavier_normal_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, shaped like `query`, and the weights (batch, L, S) if they are wanted.

        `key_padding_mask` is (batch, S), and `attn_mask` (L, S) or (batch * heads, L, S). A boolean
        mask is True where a query may *not* look; a floating one is added to the scores.
        `is_causal` promises that `attn_mask`, if there is one, is the causal mask.
        """
        require_rank("MultiheadAttention", query, 2, 3)
        batched = query.ndim == 3
        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))
        if not query.ndim == key.ndim == value.ndim or len(q) != len(k) or k.shape != v.shape:
            raise ShapeError(
                f"MultiheadAttention: the batches and lengths of the query {list(query.shape)}, "
                f"the key {list(key.shape)} and the value {list(value.shape)} do not agree."
            )
        extended = self.bias_k is not None or self.add_zero_attn
        causal = is_causal and not extended
        if is_causal and extended and attn_mask is None:
            attn_mask = q.new_ones(q.shape[2], k.shape[2], dtype=bool_).triu(1)
        mask = self._mask(q, k, None if causal else attn_mask, key_padding_mask, batched)
        k, v, mask = self._extend(k, v, mask)

        p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = F.dropout(attention_weights(q, k, mask, causal=causal), p)
            out = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            out = F.scaled_dot_product_attention(q, k, v, mask, p, causal)
        out = out.permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)).flatten(2)
        if not batched:
            out = out.squeeze(0 if self.batch_first else 1)
        return F.linear(out, self.out_proj.weight, self.out_proj.bias), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is None:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif query is key is value:
            return list(F.linear(query, packed, bias).chunk(3, -1))
        else:
            weights = packed.chunk(3)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return list(map(F.linear, (query, key, value), weights, biases))

    def _split_heads(self, x: Tensor) -> Tensor:
        """As (batch, heads, length, head_dim)."""
        require_rank("MultiheadAttention", x, 2, 3)
        if x.ndim == 2:
            x = x.unsqueeze(0 if self.batch_first else 1)
        x = x.unflatten(2, (self.num_heads, self.head_dim))
        return x.permute((0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))

    def _mask(
        self, q: Tensor, k: Tensor, pairs: Tensor | None, padding: Tensor | None, batched: bool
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

    def _extend(
        self, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Append the learned and the zero position, which every query may look at."""
        extras = [] if self.bias_k is None else [(self.bias_k, self.bias_v)]
        if self.add_zero_attn:
            extras.append((k.new_zeros(1, 1, self.embed_dim),) * 2)
        for extra in extras:
            k, v = (
                cat([x, self._split_heads(row).expand(len(x), -1, -1, -1)], 2)
                for x, row in zip((k, v), extra, strict=True)
            )
            mask = None if mask is None else F.pad(mask, (0, 1))
        return k, v, mask


def _additive(name: str, mask: Tensor, dtype: DType, *shapes: Shape) -> Tensor:
    if mask._shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(
            f"MultiheadAttention: expected {name} of shape {expected}, but got {list(mask.shape)}."
        )
    if mask.dtype is bool_:
        return where(mask, -math.inf, mask.new_zeros((), dtype=dtype))
    if not mask.dtype.is_floating_point:
        raise DTypeError(
            f"MultiheadAttention: expected a bool or floating {name}, but got {mask.dtype.name}."
        )
    return mask
