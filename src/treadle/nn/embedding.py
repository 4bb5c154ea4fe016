"""Tables of learned vectors."""

from __future__ import annotations

from typing import Any, Self

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType
from treadle.nn import functional as F
from treadle.nn import init
from treadle.nn.functional.common import require_rank, require_shape
from treadle.nn.functional.embeddings import padding_row
from treadle.nn.module import Module
from treadle.nn.parameter import Parameter, empty_parameter


class _Table(Module):
    """The vectors start standard normal, but that at `padding_idx` is zero and is not learned."""

    weight: Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        require_shape(name, (num_embeddings, embedding_dim), weight=_weight)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_row(padding_idx, num_embeddings)
        self.max_norm = max_norm
        self.norm_type = norm_type
        self.scale_grad_by_freq = scale_grad_by_freq
        self.sparse = sparse
        if _weight is None:
            self.weight = empty_parameter(num_embeddings, embedding_dim, device=device, dtype=dtype)
            self.reset_parameters()
        else:
            self.weight = Parameter(_weight)
        self.weight.requires_grad = not _freeze

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, *options: Any, **named_options: Any
    ) -> Self:
        """The layer with these vectors. Options are the constructor's, after the two sizes."""
        require_rank(f"{cls.__name__}.from_pretrained", embeddings, 2)
        named_options.update(_weight=embeddings)
        layer = cls(embeddings.shape[0], embeddings.shape[1], *options, **named_options)
        layer.weight.requires_grad = not freeze
        return layer

    def reset_parameters(self) -> None:
        """Draw the weights anew, as the constructor does."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight[self.padding_idx])

    def extra_repr(self) -> str:
        usual = {"padding_idx": None, "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False}
        return ", ".join(
            [str(self.num_embeddings), str(self.embedding_dim), *self._unusual(**usual)]
        )


class Embedding(_Table):
    """From indices (...) to vectors (..., embedding_dim).

    The vectors start standard normal, but the one at `padding_idx` is zero and is not learned.
    """

    def forward(self, input: Tensor) -> Tensor:
        limit = self.max_norm, self.norm_type
        return F.embedding(input, self.weight, self.padding_idx, *limit, self.scale_grad_by_freq)


class EmbeddingBag(_Table):
    """From bags of indices to the "sum", "mean" or "max" of their vectors: see `embedding_bag`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight
        super().__init__(num_embeddings, embedding_dim, *options, device=device, dtype=dtype)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return F.embedding_bag(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._settings('mode')}"
