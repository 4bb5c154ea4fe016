"""Determinants, norms, powers and products."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from treadle.core.tensor import Tensor
from treadle.ir.primitives.reductions import kept
from treadle.ir.types import DTypeError, ShapeError
from treadle.linalg import primitives
from treadle.linalg.factorizations import svdvals
from treadle.linalg.operands import by_lapack, check_matrices, check_shape, identity_like
from treadle.linalg.primitives import require_success
from treadle.linalg.solving import inv, inv_ex
from treadle.ops.arguments import (
    Dims,
    DTypeLike,
    as_axis,
    as_dtype,
    as_int,
    as_ints,
    check_floating,
    check_tensors,
)
from treadle.ops.declaration import function
from treadle.ops.joining import cat
from treadle.ops.promotion import to_dtype, widened


class LogDeterminant(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@by_lapack
def det(A: Tensor) -> Tensor:
    """The determinant. Its gradient is right for singular matrices too."""
    check_matrices("linalg.det", A, square=True)
    return primitives.det(A)[0]


@by_lapack
def slogdet(A: Tensor) -> LogDeterminant:
    """The sign of the determinant and the logarithm of its size, which does not overflow."""
    check_matrices("linalg.slogdet", A, square=True)
    return LogDeterminant(*primitives.slogdet(A)[:2])


# Norms.


def _inexact(name: str, x: Tensor, dtype: DTypeLike) -> Tensor:
    x = to_dtype(x, as_dtype(name, dtype, x.dtype))
    if not x.dtype.is_complex:
        check_floating(name, x)
    return x


@function
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None
) -> Tensor:
    """`sum(|x| ** ord) ** (1 / ord)` along `dim`, or of all elements."""
    return _inexact("linalg.vector_norm", x, dtype).norm(ord, dim, keepdim)


@function
def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DTypeLike = None,
) -> Tensor:
    """The norm of the matrices along `dim`.

    `ord` is "fro", "nuc" (the sum of the singular values), 2 (the largest of those), 1 (the largest
    sum of a column) or inf (of a row); a negative one takes the smallest.
    """
    x, dims = _inexact("linalg.norm", input, dtype), as_ints("linalg.norm", (dim,))
    axes = [as_axis("linalg.norm", dim, x.ndim) for dim in dims]
    if len(axes) != 2 or axes[0] == axes[1]:
        raise ShapeError(
            f"linalg.norm: ord={ord!r} cannot be taken over dimensions {list(dims)} of shape "
            f"{list(x._shape)}."
        )
    if ord == "fro":
        return x.norm(2, axes, keepdim)
    result = _matrix_norm(x.movedim(axes, (-2, -1)), ord)
    return result.reshape(kept(x._shape, tuple(axes))) if keepdim else result


def _matrix_norm(a: Tensor, order: float | str) -> Tensor:
    if order in ("nuc", 2, -2):
        parts = svdvals(a)
    elif order in (1, -1, math.inf, -math.inf):
        parts = a.norm(1, -2 if order in (1, -1) else -1)
    else:
        raise RuntimeError(
            f"linalg.norm: of matrices, expected ord 'fro', 'nuc', or 1, 2 or inf with either "
            f"sign, but got {order!r}."
        )
    if isinstance(order, str) or (order > 0 and parts._shape[-1] == 0):
        return parts.sum(-1)
    return parts.amax(-1) if order > 0 else parts.amin(-1)


@function(autocast="widen on cuda")
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike = None,
) -> Tensor:
    """`vector_norm` along one `dim`, or `matrix_norm` along two; by default the Euclidean."""
    x = _inexact("linalg.norm", input, dtype)
    if ord is None and dim is None:
        return x.norm(2, None, keepdim)
    dims = tuple(range(x.ndim)) if dim is None else as_ints("linalg.norm", (dim,))
    if len(dims) == 1 and not isinstance(ord, str):
        return x.norm(ord, dims, keepdim)
    return matrix_norm(x, "fro" if ord is None else ord, dims, keepdim)


@by_lapack
def cond(A: Tensor, p: float | str | None = None) -> Tensor:
    """The condition number `matrix_norm(A, p) * matrix_norm(inv(A), p)`, by default for 2."""
    check_matrices("linalg.cond", A, square=p not in (None, 2, -2))
    if not A.numel():
        return A.real.sum((-2, -1))
    if p is None or p in (2, -2):
        values = svdvals(A)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    inverse, info = inv_ex(A)
    inverse = inverse.masked_fill(info[..., None, None] != 0, 0)
    return (matrix_norm(A, p) * matrix_norm(inverse, p)).masked_fill(info != 0, math.inf)


# Functions of matrices.


@function
def matrix_exp(A: Tensor) -> Tensor:
    """`sum(matrix_power(A, k) / k!)`. It is NaN for a matrix that is not finite."""
    check_matrices("linalg.matrix_exp", wide := widened(A), square=True)
    return to_dtype(primitives.exponential(wide)[0], A.dtype)


@by_lapack
def matrix_sqrth(A: Tensor) -> Tensor:
    """The positive definite `X` with `X @ X = A`, from the lower triangle of such an `A`."""
    check_matrices("linalg.matrix_sqrth", A, square=True)
    root, info = primitives.square_root(A)
    require_success("linalg.matrix_sqrth", info, "the input is not positive semidefinite.")
    return root


@function
def matrix_power(A: Tensor, n: int) -> Tensor:
    """The product of `n` copies of `A`, or of its inverse if `n` is negative."""
    check_shape("linalg.matrix_power", A, square=True)
    if (n := as_int("linalg.matrix_power", n)) < 0:
        return matrix_power(inv(A), -n)
    if n < 2:
        return A.clone() if n else A.masked_fill(A.new_ones((), dtype=bool), 0) + identity_like(A)
    half = A if n < 4 else matrix_power(A, n // 2)
    return half @ half @ A if n % 2 else half @ half


# Products.


@function(autocast="narrow")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`treadle.matmul`"""
    return input.matmul(other)


@function(autocast="narrow on cuda")
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of matrices, in the cheapest order. The first and the last may be vectors."""
    check_tensors("linalg.multi_dot", *tensors)
    ranks = [x.ndim for x in tensors]
    if len(ranks) < 2 or {*ranks[1:-1]} - {2} or {ranks[0], ranks[-1]} - {1, 2}:
        shapes = [list(x._shape) for x in tensors]
        raise ShapeError(f"linalg.multi_dot: expected two matrices or more, but got {shapes}.")
    sizes = [math.prod(tensors[0]._shape[:-1]), *(len(x) for x in tensors[1:])]
    sizes.append(math.prod(tensors[-1]._shape[1:]))

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The multiplications for that part of the chain, and where it is cut."""
        ends = sizes[start] * sizes[stop]
        costs = (
            (cheapest(start, cut)[0] + cheapest(cut, stop)[0] + ends * sizes[cut], cut)
            for cut in range(start + 1, stop)
        )
        return min(costs, default=(0, start))

    def product(start: int, stop: int) -> Tensor:
        _, cut = cheapest(start, stop)
        return tensors[start] if cut == start else product(start, cut) @ product(cut, stop)

    return product(0, len(tensors))


@function(autocast="narrow")
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """`sum(conj(x) * y)` along `dim`."""
    check_tensors("linalg.vecdot", y)
    if x.dtype is not y.dtype:
        raise DTypeError(f"linalg.vecdot: got both {x.dtype.name} and {y.dtype.name}.")
    return (widened(x).conj() * widened(y)).sum(dim).to(x.dtype)


@function
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product of the vectors of three elements along `dim`."""
    return input.cross(other, dim)


@function(out=False)
def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """`treadle.diagonal`, by default of the last two dimensions."""
    return A.diagonal(offset, dim1, dim2)


@function
def vander(x: Tensor, N: int | None = None) -> Tensor:
    """The powers 0 to `N - 1` of each element, along a new last dimension."""
    column = (x if x._shape else x.reshape(1)).unsqueeze(-1)
    count = column.size(-2) if N is None else as_int("linalg.vander", N)
    if count < 2:
        raise RuntimeError(f"linalg.vander: expected N to be at least 2, but got {count}.")
    powers = column.expand(*column._shape[:-1], count - 1).cumprod(-1)
    return cat([powers.new_ones(column._shape), powers], -1)
