"""Sums, means and maxima of groups of embeddings."""

from __future__ import annotations

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import int64
from treadle.ir.op import ALL, FIXED
from treadle.ir.primitives.control import check
from treadle.ir.types import ShapeError
from treadle.nn.functional.common import (
    require_choice,
    require_dtype_of,
    require_integers,
    require_shape,
)
from treadle.nn.functional.embeddings import embedding, padding_row
from treadle.ops.creation import arange
from treadle.ops.elementwise import where
from treadle.ops.promotion import widened
from treadle.ops.searching import searchsorted

_BAD_OFFSETS = "embedding_bag: expected offsets that ascend from 0 to at most {}."


def _bags(input: Tensor, offsets: Tensor | None, has_end: bool) -> tuple[Tensor, int]:
    """The bag of each index, and the number of bags. Indices past the end are in one more."""
    places = arange(input.numel(), device=input.device)
    if input.ndim == 2 and offsets is None:
        return places // max(input.shape[1], 1), input.shape[0]
    if offsets is not None:
        require_integers("embedding_bag", "offsets", offsets)
    if input.ndim != 1 or offsets is None or offsets.ndim != 1 or not offsets.shape[0]:
        raise ShapeError(
            "embedding_bag: expected indices [bags, size] alone, or indices [n] and at least one "
            f"offset, but got {list(input.shape)} and "
            f"{'no offsets' if offsets is None else list(offsets.shape)}."
        )
    size = places.new_full((), input.shape[0])
    disordered = (offsets[0] != 0) | (offsets[-1] > size) | (offsets[1:] < offsets[:-1]).any()
    check(disordered, size, error=RuntimeError, message=_BAD_OFFSETS)
    return searchsorted(offsets.to(int64), places, right=True) - 1, offsets.shape[0] - has_end


def _maxima(rows: Tensor, bags: Tensor, sizes: Tensor) -> Tensor:
    """Each column is put in order of bag and then of falling value, so a maximum comes first."""
    falling = rows.detach().argsort(dim=0, descending=True, stable=True)
    order = falling.gather(0, bags[falling].argsort(dim=0, stable=True))
    firsts = (sizes.cumsum(0) - sizes).clamp(max=rows.shape[0] - 1)
    return where(sizes[:, None] > 0, rows.gather(0, order[firsts]), 0)


@composite(lengths=(FIXED, ALL))
def _equal_bags(weight: Tensor, indices: Tensor, *, mode: str) -> Tensor:
    rows = widened(embedding(indices, weight))
    if mode == "max":
        return rows.max(1).values.to(weight.dtype)
    return (rows.sum(1) / (indices.shape[1] if mode == "mean" else 1)).to(weight.dtype)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the rows of `weight` in each bag. An empty bag gives zeros.

    Args:
        input: indices (bags, size); or (n,), in which each bag starts at one of `offsets`.
        per_sample_weights: a factor for each index, only with "sum".
        include_last_offset: whether `offsets` also has the end of the last bag.
        padding_idx: an index that counts for nothing.
    """
    require_integers("embedding_bag", "indices", input)
    require_choice("embedding_bag", "mode", mode, ("sum", "mean", "max"))
    require_shape("embedding_bag", input.shape, per_sample_weights=per_sample_weights)
    options = (
        offsets,
        max_norm,
        per_sample_weights,
        padding_idx,
        scale_grad_by_freq or None,
    )
    if input.ndim == 2 and input.numel() and all(option is None for option in options):
        return _equal_bags(weight, input, mode=mode)
    bags, count = _bags(input, offsets, bool(include_last_offset))
    indices = input.flatten()
    rows = embedding(indices, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    require_dtype_of("embedding_bag", rows, per_sample_weights=per_sample_weights)
    rows = widened(rows)
    if per_sample_weights is not None:
        if mode != "sum":
            raise NotImplementedError(
                f"embedding_bag: per_sample_weights need the mode 'sum', but got {mode!r}."
            )
        rows = rows * per_sample_weights.reshape(rows.shape[0], 1)
    if padding_idx is not None:
        bags = where(indices == padding_row(padding_idx, weight.shape[0]), count, bags)

    def totals(x: Tensor) -> Tensor:
        return x.new_zeros(count + 1, *x.shape[1:]).index_add(0, bags, x)[:count]

    if mode == "sum" or not rows.shape[0]:
        return totals(rows).to(weight.dtype)
    sizes = totals(bags.new_ones(bags.shape[0]))
    if mode == "max":
        return _maxima(rows, bags, sizes).to(weight.dtype)
    return (totals(rows) / sizes[:, None].clamp(min=1)).to(weight.dtype)
