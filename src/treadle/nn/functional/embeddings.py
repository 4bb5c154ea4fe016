"""From indices to vectors."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.core.composite import composite
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import int64
from treadle.ir.op import ALL, FIXED, LEADING
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.indexing import gather, scatter_add
from treadle.ir.primitives.selection import Sites, check_range
from treadle.ir.types import ShapeError, TensorType
from treadle.nn.functional.common import require_integers, require_tensors
from treadle.ops.elementwise import where
from treadle.ops.promotion import widened


def _column(name: str, indices: Tensor) -> Tensor:
    require_integers(name, "indices", indices)
    return indices.to(int64).reshape(indices.numel(), 1)


def _embedding_vjp(
    grad: Tensor,
    indices: Tensor,
    types: Sequence[TensorType],
    padding_idx: int | None,
    by_frequency: bool,
) -> Tensor:
    table, column = types[0], _column("embedding", indices)
    rows = widened(grad).reshape(column.shape[0], table.shape[1])
    if padding_idx is not None:
        rows = where(column == padding_idx, 0, rows)
    total = scatter_add(rows.new_zeros(table.shape), column, rows, axis=0)
    if by_frequency:
        ones = rows.new_ones(column.shape)
        counts = scatter_add(rows.new_zeros(table.shape[0], 1), column, ones, axis=0)
        total = total / counts.clamp(min=1)
    return total.to(table.dtype)


@composite(_embedding_vjp, lengths=(FIXED, ALL, LEADING))
def _embedding(
    weight: Tensor, indices: Tensor, *, padding_idx: int | None, by_frequency: bool
) -> Tensor:
    column = _column("embedding", indices)
    check_range(weight._shape, [column], Sites((0,), "embedding", wraps=False))
    return gather(weight, column, axis=0).reshape(*indices.shape, weight.shape[1])


def padding_row(padding_idx: int | None, count: int) -> int | None:
    """`padding_idx` counted from the front."""
    if padding_idx is not None and not -count <= padding_idx < count:
        raise IndexError(f"embedding: {padding_idx=} is out of range for {count} embeddings.")
    return None if padding_idx is None else padding_idx % count


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at the indices `input`: from (...) and (count, width) to (..., width).

    The row `padding_idx` gets no gradient. With `max_norm`, the rows that are used are first shrunk
    in place to at most that norm. `sparse` has no effect: the gradient is always dense.
    """
    require_tensors("embedding", input=input, weight=weight)
    if weight.ndim != 2 or not weight.shape[0]:
        raise ShapeError(
            f"embedding: expected a weight of shape [count, width] with at least one row, but got "
            f"{list(weight.shape)}."
        )
    if max_norm is not None:
        with using(grad=False):
            rows = embedding(input, weight)
            norms = rows.norm(norm_type, -1, keepdim=True)
            weight[input.long()] = where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    padding_idx = padding_row(padding_idx, weight.shape[0])
    return _embedding(weight, input, padding_idx=padding_idx, by_frequency=scale_grad_by_freq)


@composite()
def _one_hot(indices: Tensor, *, classes: int) -> Tensor:
    column, shape = _column("one_hot", indices), (*indices.shape, classes)
    check_range(shape, [column], Sites((indices.ndim,), "one_hot", wraps=False))
    return (column == iota.beside(indices, size=classes)).to(int64).reshape(shape)


def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """From indices (...) to int64 (..., num_classes). With -1 the largest index is read."""
    require_tensors("one_hot", input=input)
    if num_classes < -1 or (num_classes == -1 and not input.numel()):
        raise ShapeError(
            f"one_hot: expected a number of classes, or -1 and some indices to find it from, but "
            f"got {num_classes} and {input.numel()} indices."
        )
    if num_classes == -1:
        num_classes = max(int(input.max()), 0) + 1
    return _one_hot(input, classes=int(num_classes))
