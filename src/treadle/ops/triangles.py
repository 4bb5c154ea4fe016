"""Triangles and diagonals of matrices."""

from __future__ import annotations

import functools

from treadle.backends.base import Backend
from treadle.core.composite import composite
from treadle.core.dispatch import apply
from treadle.core.fused import Fused
from treadle.core.mode import mode
from treadle.core.tensor import Tensor, wrap
from treadle.ir.dtypes import DType, int64
from treadle.ir.op import SMALL
from treadle.ir.primitives import views
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.pointwise import where
from treadle.ir.types import ShapeError
from treadle.ops.arguments import DeviceLike, DTypeLike, as_backend, as_dtype, as_int, as_shape
from treadle.ops.creation import empty
from treadle.ops.declaration import function, operation
from treadle.ops.promotion import to_dtype


def _above_diagonal(x: Tensor, height: int, width: int) -> Tensor:
    """For each place in a matrix, its column minus its row."""
    return iota.beside(x, size=width) - iota.beside(x, size=height).unsqueeze(1)


def _triangle_vjp(grad: Tensor, diagonal: Tensor, upper: bool) -> Tensor:
    return _triangle(grad, diagonal, upper=upper)


@composite(vjp=(_triangle_vjp, None))
def _triangle(x: Tensor, diagonal: Tensor, *, upper: bool) -> Tensor:
    distance = _above_diagonal(x, *x._shape[-2:])
    return x.masked_fill(distance < diagonal if upper else distance > diagonal, 0)


def _checked_triangle(name: str, x: Tensor, diagonal: int, upper: bool) -> Tensor:
    if len(x._shape) < 2:
        raise ShapeError(f"{name}: expected at least 2 dimensions, but got shape {list(x._shape)}.")
    return _triangle(x, as_int(name, diagonal), upper=upper)


@operation(in_place=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements above the `diagonal`-th diagonal."""
    return _checked_triangle("tril", input, diagonal, upper=False)


@operation(in_place=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements below the `diagonal`-th diagonal."""
    return _checked_triangle("triu", input, diagonal, upper=True)


@operation
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices, in `dim1` and `dim2`, with the last dimension on a diagonal."""
    if not input._shape:
        raise ShapeError("diag_embed: expected a tensor with at least one dimension.")
    offset = as_int("diag_embed", offset)
    result: Tensor = apply(views.on_diagonal, (input,), {"offset": offset})
    if (dim1, dim2) == (-2, -1):
        return result
    return result.movedim((-2, -1), (dim1, dim2)).contiguous()


@operation
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The square matrix with all elements on its `offset`-th diagonal."""
    return diag_embed(input.flatten(), offset)


@operation
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on its diagonal, or a copy of the diagonal of a matrix."""
    if len(input._shape) not in (1, 2):
        raise ShapeError(
            f"diag: expected a vector or a matrix, but got shape {list(input._shape)}."
        )
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@Fused
def _places(
    beside: Tensor, *, height: int, width: int, offset: int, upper: bool, dtype: DType
) -> Tensor:
    """The row and the column of each place in a triangle, from its number.

    The rows of a lower triangle grow by one each until they are full, so the first `n` of them
    hold `n * shortest + n * (n - 1) / 2` places. An upper triangle is a lower one upside down.
    """
    offset = width - height - offset if upper else offset
    empty_rows, shortest = min(max(-offset, 0), height), min(max(offset, 0) + 1, width)
    growing = min(width - shortest, height - empty_rows)
    in_growing = growing * shortest + growing * (growing - 1) // 2
    count = in_growing + (height - empty_rows - growing) * width

    place = iota.beside(beside, size=count).double()
    place = count - 1 - place if upper else place
    is_growing, half = place < in_growing, shortest - 0.5
    row = ((half * half + 2 * place).sqrt() - half).floor()
    full_row = ((place - in_growing) / width).floor()
    start = where(is_growing, row * (half + row / 2), in_growing + full_row * width)
    row, column = where(is_growing, row, growing + full_row) + empty_rows, place - start
    if upper:
        row, column = height - 1 - row, width - 1 - column
    return views.stack(to_dtype(row, dtype), to_dtype(column, dtype), axis=0)


def _found(
    backend: Backend, height: int, width: int, offset: int, upper: bool, dtype: DType
) -> Tensor:
    beside = empty(0, device=backend.device)
    return _places(beside, height=height, width=width, offset=offset, upper=upper, dtype=dtype)


#: Models ask for the same small triangle in every step.
_remembered = functools.lru_cache(16)(_found)


def _triangle_indices(
    name: str, row: int, col: int, offset: int, dtype: DTypeLike, device: DeviceLike
) -> Tensor:
    (row, col), backend = as_shape(name, (row, col)), as_backend(device)
    offset, wanted = as_int(name, offset), as_dtype(name, dtype, int64)
    upper = name == "triu_indices"
    if mode.trace is None and row * col <= SMALL:
        return wrap(_remembered(backend, row, col, offset, upper, wanted)._array.copy(), backend)
    return _found(backend, row, col, offset, upper, wanted)


@function
def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: DTypeLike = None, device: DeviceLike = None
) -> Tensor:
    """`[2, count]`: the rows and columns of what `tril` keeps of a `row` by `col` matrix."""
    return _triangle_indices("tril_indices", row, col, offset, dtype, device)


@function
def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: DTypeLike = None, device: DeviceLike = None
) -> Tensor:
    """`[2, count]`: the rows and columns of what `triu` keeps of a `row` by `col` matrix."""
    return _triangle_indices("triu_indices", row, col, offset, dtype, device)
