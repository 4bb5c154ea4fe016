"""Read and write at flat positions, by masks, and by several indices: `x[key]` as functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from treadle.core.composite import composite
from treadle.core.dispatch import apply
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import bool_
from treadle.ir.primitives import selection
from treadle.ir.primitives.control import check
from treadle.ir.primitives.indexing import gather
from treadle.ir.primitives.pointwise import where
from treadle.ir.types import DTypeError, ShapeError
from treadle.ops.arguments import as_axis, as_shape, check_tensors
from treadle.ops.conversion import checked_number
from treadle.ops.declaration import function, method, operation
from treadle.ops.indexing import are_positions, as_index, as_index_vector, assign
from treadle.ops.promotion import TensorOrNumber
from treadle.ops.shaping import broadcast_tensors

_FLAT = {name: selection.Sites((0,), name) for name in ("take", "put", "index_fill")}


@functools.cache
def _leading(count: int) -> selection.Sites:
    return selection.Sites(tuple(range(count)), "index_put")


def _check_source(name: str, x: Tensor, source: Tensor) -> None:
    check_tensors(name, source)
    if source.dtype is not x.dtype:
        raise DTypeError(
            f"{name}: expected a source of {x.dtype.name}, but got {source.dtype.name}."
        )


def _index_put_(
    self: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    check_tensors("index_put", values)
    if not isinstance(indices, tuple | list) or all(x is None for x in indices):
        raise TypeError("index_put: expected a tuple of tensors as indices.")
    key = [slice(None) if x is None else x for x in indices]
    assign(self, tuple(key), values, accumulate=bool(accumulate))
    return self


@operation(in_place=_index_put_)
def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """A copy with `out[indices] = values`. With `accumulate` they are added, repeats too."""
    is_plain = isinstance(values, Tensor) and values.dtype is input.dtype
    if is_plain and isinstance(indices, tuple | list) and are_positions(input, indices):
        op, sites = selection.put_add if accumulate else selection.put, _leading(len(indices))
        return apply(op, (input, values, *indices), {"sites": sites})
    return _index_put_(input.clone(), indices, values, accumulate)


@operation
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at the positions `index` of the flattened tensor."""
    operands = (input.reshape(-1), as_index("take", index))
    return apply(selection.take, operands, {"sites": _FLAT["take"]})


@operation(in_place=True)
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """A copy with `source` set, or added, at the positions `index` of the flattened tensor."""
    _check_source("put", input, source)
    index, source = as_index("put", index).reshape(-1), source.reshape(-1)
    if index._shape != source._shape:
        raise ShapeError(f"put: got {len(index)} positions for {len(source)} values.")
    op = selection.put_add if accumulate else selection.put
    flat = apply(op, (input.reshape(-1), source, index), {"sites": _FLAT["put"]})
    return flat.view(input._shape)


@composite()
def _index_fill(x: Tensor, index: Tensor, value: Tensor, *, axis: int) -> Tensor:
    """By a mask, so that a repeated position counts once in the gradient of `value`."""
    shape = x._shape
    unset = x.new_zeros(shape[axis] if shape else 1, dtype=bool_)
    chosen = selection.put(unset, unset.new_ones(()), index, sites=_FLAT["index_fill"])
    return x.masked_fill(chosen.view(shape[axis:][:1] + (1,) * len(shape[axis + 1 :])), value)


@operation(in_place=True)
def index_fill(input: Tensor, dim: int, index: Tensor, value: TensorOrNumber) -> Tensor:
    """A copy in which, for `dim=0`, `out[index[i]] = value`."""
    axis = as_axis("index_fill", dim, len(input._shape))
    index = as_index_vector("index_fill", index)
    if not isinstance(value, Tensor):
        value = checked_number("index_fill", value, input.dtype)
    return _index_fill(input, index, value, axis=axis)


@composite()
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = broadcast_tensors(x, mask)
    if 0 in x._shape:
        return x.clone()
    counts, size = mask.reshape(-1).cumsum(0), math.prod(source._shape)
    message = "masked_scatter: the mask asks for {} elements, but the source has fewer."
    check(counts[-1] > size, counts[-1], error=RuntimeError, message=message)
    if not size:
        return x.clone()
    return where(mask, gather(source.reshape(-1), counts - 1, axis=0).view(x._shape), x)


@operation(in_place=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy that holds the elements of `source`, one after another, where `mask` is true."""
    _check_source("masked_scatter", input, source)
    check_tensors("masked_scatter", mask)
    if mask.dtype is not bool_:
        raise DTypeError(f"masked_scatter: expected a bool mask, but got {mask.dtype.name}.")
    return _masked_scatter(input, mask, source)


@function
def fill(input: Tensor, value: TensorOrNumber) -> Tensor:
    """A tensor like `input` that holds one value."""
    return input.clone().fill_(value)


@method
def _fill_diagonal_(self: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """Set the elements whose positions are all equal. `wrap` goes on down a tall matrix."""
    shape = self._shape
    if len(shape) < 2 or (len(shape) > 2 and shape[1:] != shape[:-1]):
        raise ShapeError(
            f"fill_diagonal_: expected a matrix, or equal sizes, but got shape {list(shape)}."
        )
    for block in self.split(shape[1] + 1) if wrap and shape[0] > shape[1] else (self,):
        while len(block._shape) > 1:
            block = block.diagonal()
        block.fill_(fill_value)
    return self


@function(out=False)
def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """For each dimension of `shape`, the positions that the flat `indices` stand for."""
    if indices.dtype.kind not in ("signed", "unsigned"):
        raise DTypeError(f"unravel_index: expected integers, but got {indices.dtype.name}.")
    sizes, flat = as_shape("unravel_index", (shape,)), indices.long()
    return tuple([flat // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)])
