"""Read, write and add at the positions that an index gives along one dimension."""

from __future__ import annotations

import math
from typing import Any

from treadle.core.composite import composite
from treadle.core.dispatch import apply
from treadle.core.fused import number
from treadle.core.mode import mode
from treadle.core.mutation import write
from treadle.core.tensor import Tensor
from treadle.ir.callers import any_length
from treadle.ir.lengths import agree
from treadle.ir.primitives import indexing
from treadle.ir.primitives.creation import iota, zeros
from treadle.ir.primitives.pointwise import copy, where
from treadle.ir.primitives.reductions import kept
from treadle.ir.primitives.selection import Put, Sites, along, check_range, put, put_add
from treadle.ir.primitives.views import overwrite, subscript
from treadle.ir.spans import Run, count_of, whole
from treadle.ir.types import DTypeError, Shape, ShapeError, TensorType, broadcast_shapes
from treadle.ops.arguments import as_axis, check_tensors
from treadle.ops.conversion import checked_number
from treadle.ops.declaration import operation
from treadle.ops.indexing import as_index, as_index_vector, update


def _with_dimensions(x: Tensor) -> Tensor:
    return x if x._shape else x.reshape(1)


def reach(shape: Shape, index: Tensor, axis: int) -> tuple[Run, ...]:
    """The key of the corner of a tensor of `shape` that `index` can point into."""
    return tuple(whole(shape[i] if i == axis else size) for i, size in enumerate(index._shape))


def check_index_shape(name: str, x: Tensor, index: Tensor, axis: int) -> None:
    sizes = enumerate(zip(index._shape, x._shape, strict=False))
    if len(index._shape) != len(x._shape) or any(i != axis and n > m for i, (n, m) in sizes):
        raise ShapeError(
            f"{name}: an index of shape {list(index._shape)} must have the rank of shape "
            f"{list(x._shape)}, and not exceed it outside dimension {axis}."
        )


def _check_index(name: str, x: Tensor, index: Tensor, axis: int) -> None:
    """Refuse an `index` that does not lie within `x`, by its shape or by its values."""
    check_index_shape(name, x, index, axis)
    if x._shape[axis] == 0:
        raise IndexError(f"{name}: dimension {axis} has size 0, so no index fits it.")
    check_range(x._shape, (index,), along(axis, name))


def _read(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return indexing.gather(subscript(x, key=reach(x._shape, index, axis)), index, axis=axis)


def _written(x: Tensor, index: Tensor, source: Tensor, axis: int, add: bool) -> Tensor:
    key, op = reach(x._shape, index, axis), indexing.accumulate if add else indexing.scatter
    if tuple(map(count_of, key)) == x._shape:
        return op(x, index, source, axis=axis)
    return overwrite(x, op(subscript(x, key=key), index, source, axis=axis), key=key)


def _gather_vjp(grad: Tensor, index: Tensor, types: tuple[TensorType, ...], axis: int) -> Tensor:
    return _written(zeros(grad, types[0]), index, grad, axis, add=True)


@composite(vjp=_gather_vjp)
def _gather(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    _check_index("gather", x, index, axis)
    return _read(x, index, axis)


@operation
@any_length
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """For `dim=0`, `out[i, j] = input[index[i, j], j]`. The gradient is always dense."""
    axis = as_axis("gather", dim, len(input._shape))
    if isinstance(index, Tensor) and 0 in index._shape:
        return copy(input.flatten()[:0].reshape(index._shape))
    index = as_index("gather", index)
    result = apply(_gather, (_with_dimensions(input), _with_dimensions(index)), {"axis": axis})
    return result if index._shape else result.reshape(())


@operation
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """As `gather`, but outside `dim` the two broadcast. Without `dim`, both are flattened."""
    indices = as_index("take_along_dim", indices)
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    axis = as_axis("take_along_dim", dim, len(input._shape))
    if len(input._shape) != len(indices._shape):
        raise ShapeError(
            f"take_along_dim: expected one rank, but got shapes {list(input._shape)} and "
            f"{list(indices._shape)}."
        )
    return _take_along(input, indices, axis=axis)


@composite()
def _take_along(input: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    others = (kept(x._shape, (axis,)) for x in (input, indices))
    shape = [
        -1 if i == axis else n for i, n in enumerate(broadcast_shapes("take_along_dim", *others))
    ]
    indices = where(indices < 0, indices + input.size(axis), indices)
    return gather(input.expand(shape), axis, indices.expand(shape))


def _kept_vjp(grad: Tensor, index: Tensor, axis: int, add: bool) -> Tensor:
    if add:
        return grad
    return _written(grad, index, zeros(grad, TensorType(index._shape, grad.dtype)), axis, add)


@composite(vjp=(_kept_vjp, None, lambda grad, index, axis: _read(grad, index, axis)))
def _scatter(x: Tensor, index: Tensor, source: Tensor, *, axis: int, add: bool) -> Tensor:
    _check_index("scatter_add" if add else "scatter", x, index, axis)
    return _written(x, index, source.expand(index._shape), axis, add)


def source_for(name: str, x: Tensor, index: Tensor, src: Any) -> Tensor:
    """One number, or the corner of the tensor `src` that has the shape of `index`."""
    if not isinstance(src, Tensor):
        return number(checked_number(name, src, x.dtype), x.dtype)
    _check_dtypes(name, x, src)
    if src._shape == index._shape:
        return src
    src = _with_dimensions(src)
    sizes = zip(index._shape, src._shape, strict=False)
    if len(src._shape) != len(index._shape) or any(size > limit for size, limit in sizes):
        raise ShapeError(
            f"{name}: an index of shape {list(index._shape)} must have the rank of the source, of "
            f"shape {list(src._shape)}, and not exceed it."
        )
    return subscript(src, key=tuple(map(whole, index._shape)))


def _check_dtypes(name: str, x: Tensor, source: Tensor) -> None:
    if source.dtype is not x.dtype:
        raise DTypeError(
            f"{name}: expected a source of {x.dtype.name}, but got {source.dtype.name}."
        )


@any_length
def _scattered(
    x: Tensor, dim: int, index: Tensor, src: Any, *, add: bool, in_place: bool
) -> Tensor:
    name = "scatter_add" if add else "scatter"
    axis, index = as_axis(name, dim, len(x._shape)), _with_dimensions(as_index(name, index))
    if 0 in index._shape:
        return x if in_place else copy(x)
    target, source = _with_dimensions(x), source_for(name, x, index, src)
    if in_place and mode.trace is None and math.prod(index._shape) * 16 < math.prod(x._shape):
        check_index_shape(name, x, index, axis)
        sites = Sites(tuple(range(len(x._shape))), name, wraps=False)
        update(put_add if add else put, x, source, _coordinates(index, axis), sites)
        return x
    result = apply(_scatter, (target, index, source), {"axis": axis, "add": add})
    if in_place:
        write(target, result, derived=True)
        return x
    return result if x._shape else result.reshape(())


def _coordinates(index: Tensor, axis: int) -> list[Tensor]:
    """An index for each dimension: `index` for `axis`, and for the others each element's own."""
    rank = len(index._shape)
    return [
        index if i == axis else iota.beside(index, size=size).reshape(size, *[1] * (rank - 1 - i))
        for i, size in enumerate(index._shape)
    ]


def _one_source(src: Any, value: Any) -> Any:
    if (src is None) == (value is None):
        raise TypeError("scatter: expected either src, a tensor, or value, a number.")
    return value if src is None else src


def _combined(x: Tensor, dim: int, index: Tensor, src: Any, reduce: str) -> Tensor:
    if reduce not in ("add", "multiply"):
        raise RuntimeError(f"scatter: expected reduce 'add' or 'multiply', but got {reduce!r}.")
    check_tensors("scatter", index)
    src = src if isinstance(src, Tensor) else x.new_full(index._shape, src)
    return x.scatter_reduce(dim, index, src, "sum" if reduce == "add" else "prod")


def _scatter_(
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Any = None,
    *,
    value: Any = None,
    reduce: str | None = None,
) -> Tensor:
    if reduce is not None:
        return self.copy_(_combined(self.clone(), dim, index, _one_source(src, value), reduce))
    return _scattered(self, dim, index, _one_source(src, value), add=False, in_place=True)


@operation(in_place=_scatter_)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Any = None,
    *,
    value: Any = None,
    reduce: str | None = None,
) -> Tensor:
    """A copy in which, for `dim=0`, `out[index[i, j], j] = src[i, j]`; or "add", or "multiply"."""
    if reduce is not None:
        return _combined(input, dim, index, _one_source(src, value), reduce)
    return _scattered(input, dim, index, _one_source(src, value), add=False, in_place=False)


def _scatter_add_(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    check_tensors("scatter_add", src)
    return _scattered(self, dim, index, src, add=True, in_place=True)


@operation(in_place=_scatter_add_)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy of `input` in which, for `dim=0`, `out[index[i, j], j] += src[i, j]`."""
    check_tensors("scatter_add", src)
    return _scattered(input, dim, index, src, add=True, in_place=False)


# Whole slices.


def check_slices(name: str, x: Tensor, index: Tensor, source: Tensor, axis: int) -> None:
    """Refuse a `source` that does not hold one slice of `x` for each of `index`."""
    _check_dtypes(name, x, source)
    expected = (*x._shape[:axis], *index._shape, *x._shape[axis + 1 :])
    if not agree(source._shape or (1,), expected):
        raise ShapeError(
            f"{name}: expected a source of shape {list(expected)}, but got {list(source._shape)}."
        )


def _put_slices(
    name: str, op: Put, x: Tensor, dim: int, index: Tensor, source: Tensor, in_place: bool
) -> Tensor:
    axis, index = as_axis(name, dim, len(x._shape)), as_index_vector(name, index)
    target, sites = _with_dimensions(x), along(axis, name)
    check_slices(name, target, index, source, axis)
    if in_place:
        update(op, target, source, (index,), sites)
        return x
    result = apply(op, (target, source, index), {"sites": sites})
    return result if x._shape else result.reshape(())


def _scaled(source: Tensor, alpha: Any) -> Tensor:
    check_tensors("index_add", source)
    return source if type(alpha) is int and alpha == 1 else source * alpha


def _index_add_(
    self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    return _put_slices("index_add", put_add, self, dim, index, _scaled(source, alpha), True)


@operation(in_place=_index_add_)
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    """A copy of `input` in which, for `dim=0`, `out[index[i]] += alpha * source[i]`."""
    return _put_slices("index_add", put_add, input, dim, index, _scaled(source, alpha), False)


def _index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    check_tensors("index_copy", source)
    return _put_slices("index_copy", put, self, dim, index, source, True)


@operation(in_place=_index_copy_)
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy of `input` in which, for `dim=0`, `out[index[i]] = source[i]`."""
    check_tensors("index_copy", source)
    return _put_slices("index_copy", put, input, dim, index, source, False)
