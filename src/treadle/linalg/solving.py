"""Linear systems and inverses."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.types import ShapeError
from treadle.linalg import primitives
from treadle.linalg.factorizations import check_pivots, converged, eigvalsh, row_order, svdvals
from treadle.linalg.operands import (
    by_lapack,
    check_matrices,
    check_system,
    holds_vectors,
    solved,
    stacked_alike,
)
from treadle.linalg.primitives import require_success
from treadle.ops.arguments import as_ints, check_tensors
from treadle.ops.limits import finfo

type Tolerance = Tensor | float | None

_SINGULAR = "the input matrix is singular, so {}: pivot {{1}} is zero."
_NO_INVERSE, _NO_SOLUTION = map(_SINGULAR.format, ("it has no inverse", "there is no one solution"))


class Inverse(NamedTuple):
    inverse: Tensor
    info: Tensor


class Solution(NamedTuple):
    result: Tensor
    info: Tensor


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _inv(name: str, a: Tensor, check_errors: bool) -> Inverse:
    check_matrices(name, a, square=True)
    result = Inverse(*primitives.inv(a))
    if check_errors:
        require_success(name, result.info, _NO_INVERSE)
    return result


@by_lapack
def inv(A: Tensor) -> Tensor:
    """The inverse. `solve(A, B)` is faster and more exact than `inv(A) @ B`."""
    return _inv("linalg.inv", A, True).inverse


@by_lapack
def inv_ex(A: Tensor, *, check_errors: bool = False) -> Inverse:
    """`inv`, and as `info` the number of the first pivot that is zero, or zero."""
    return _inv("linalg.inv_ex", A, check_errors)


def _solve(name: str, a: Tensor, b: Tensor, left: bool, check_errors: bool) -> Solution:
    if vectors := holds_vectors(a, b):
        b = b.unsqueeze(-1 if left else -2)
    check_system(name, a, b, left=left)
    x, info = solved(name, primitives.solve, *((a, b) if left else (a.mT, b.mT)))
    if check_errors:
        require_success(name, info, _NO_SOLUTION)
    return Solution(x.squeeze(-1) if vectors else x if left else x.mT, info)


@by_lapack
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """`X` such that `A @ X = B`, or `X @ A = B` unless `left`. Batches broadcast.

    `B` is taken for vectors if it has one dimension, or the shape of `A` without its last.
    """
    return _solve("linalg.solve", A, B, left, True).result


@by_lapack
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Solution:
    """`solve`, and as `info` the number of the first pivot that is zero, or zero."""
    x, info = _solve("linalg.solve_ex", A, B, left, check_errors)
    # Where the matrices were stretched, so was their `info`.
    own = [slice(size) for size in A._shape[:-2]]
    return Solution(x, info[(*[0] * (info.ndim - len(own)), *own)] if info.numel() else info)


@by_lapack
def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """`solve` by one triangle of `A`, whose diagonal is taken to be ones if `unitriangular`."""
    name = "linalg.solve_triangular"
    check_system(name, A, B, left=left)
    params = {"upper": bool(upper) == bool(left), "unit": bool(unitriangular)}
    solver = functools.partial(primitives.solve_triangular, **params)
    return solved(name, solver, A, B)[0] if left else solved(name, solver, A.mT, B.mT)[0].mT


@by_lapack
def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    """`solve` by the results of `lu_factor(A)`; for `A.mH` if `adjoint`."""
    name = "linalg.lu_solve"
    check_system(name, LU, B, left=left)
    if not left:
        return lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH
    order = row_order(name, LU, pivots)
    if adjoint:
        B = solve_triangular(LU.mH, B, upper=False)
        B = solve_triangular(LU.mH, B, upper=True, unitriangular=True)
        return _rows(B, order.argsort(-1))
    B = solve_triangular(LU, _rows(B, order), upper=False, unitriangular=True)
    return solve_triangular(LU, B, upper=True)


def _rows(b: Tensor, order: Tensor) -> Tensor:
    b, order = stacked_alike("linalg.lu_solve", b, order.unsqueeze(-1))
    return b.take_along_dim(order, -2)


@by_lapack
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    """`solve` by the results of `ldl_factor(A)`."""
    name = "linalg.ldl_solve"
    check_system(name, LD, B)
    check_pivots(name, LD, pivots)
    LD, B = stacked_alike(name, LD, B)
    hermitian = bool(hermitian) and LD.dtype.is_complex
    return primitives.ldl_solve(LD, B, pivots.expand(LD._shape[:-1]), hermitian=hermitian)[0]


# Matrices of any shape and rank.


def _tolerances(a: Tensor, atol: Tolerance, rtol: Tolerance) -> list[Tensor]:
    """Both, of shape `[..., 1]`. `rtol` has a default only where there is no positive `atol`."""

    def for_each(tolerance: Tolerance) -> Tensor:
        ones = a.real.new_ones(a._shape[:-2])
        return (ones * (0 if tolerance is None else tolerance)).to(ones.dtype).detach()[..., None]

    absolute = for_each(atol)
    if rtol is not None:
        return [absolute, for_each(rtol)]
    return [absolute, for_each(finfo(a.dtype).eps * max(a._shape[-2:])) * (absolute <= 0)]


def _rank(values: Tensor, atol: Tensor, rtol: Tensor) -> Tensor:
    largest = values.amax(-1, keepdim=True) if values.size(-1) else 0
    return (values > atol.maximum(rtol * largest)).sum(-1)


@by_lapack
def matrix_rank(
    A: Tensor,
    tol: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """How many singular values exceed both `atol` and `rtol` times the largest. `tol` is `atol`."""
    check_matrices("linalg.matrix_rank", A)
    values = eigvalsh(A.detach()).abs() if hermitian else svdvals(A.detach())
    return _rank(values, *(_tolerances(A, atol, rtol) if tol is None else _tolerances(A, tol, 0)))


@by_lapack
def pinv(
    A: Tensor,
    rcond: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """The pseudoinverse, from the singular values that `matrix_rank` counts. `rcond` is `rtol`."""
    check_matrices("linalg.pinv", A, square=bool(hermitian))
    tolerances = _tolerances(A, atol, rtol if rcond is None else rcond)
    return converged("linalg.pinv", primitives.pinv, A, *tolerances, hermitian=bool(hermitian))[0]


@by_lapack
def lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> LeastSquares:
    """The shortest `X` that minimises `norm(A @ X - B)`, by the singular values of `A`.

    `driver` says which other results are not left empty: the rank for "gelsy", which is the
    default; the residuals for "gels"; and all for "gelsd" and "gelss".
    """
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(
            f"linalg.lstsq: expected driver 'gels', 'gelsy', 'gelsd' or 'gelss', but got "
            f"{driver!r}."
        )
    if vectors := holds_vectors(A, B):
        B = B.unsqueeze(-1)
    check_system("linalg.lstsq", A, B, square=False)
    rtol = 0 if driver == "gels" else finfo(A.dtype).eps / 2 if rcond and rcond < 0 else rcond
    x, (m, n) = pinv(A, rtol) @ B, A._shape[-2:]
    values = svdvals(A.detach()).expand(*x._shape[:-2], -1)
    rank, nothing = _rank(values, *_tolerances(A, None, rtol)), values.new_empty(0)
    has_residuals = m > n and driver not in (None, "gelsy")
    if has_residuals and driver != "gels" and mode.trace is None:
        has_residuals = bool((rank == n).all())
    return LeastSquares(
        x.squeeze(-1) if vectors else x,
        (A @ x - B).abs().square().sum(-2) if has_residuals else nothing,
        rank.new_empty(0) if driver == "gels" else rank,
        values.contiguous() if driver in ("gelsd", "gelss") else nothing,
    )


def _as_square(name: str, a: Tensor, leading: int) -> Tensor:
    rows, columns = math.prod(a._shape[:leading]), math.prod(a._shape[leading:])
    if rows != columns:
        raise ShapeError(
            f"{name}: expected the first {leading} dimensions to hold as many elements as the "
            f"others, but got shape {list(a._shape)}."
        )
    return a.reshape(rows, columns)


@by_lapack
def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    """The inverse of `A` seen as a matrix, whose rows are its first `ind` dimensions."""
    if ind < 1:
        raise RuntimeError(f"linalg.tensorinv: expected a positive ind, but got {ind}.")
    return inv(_as_square("linalg.tensorinv", A, ind)).reshape((*A._shape[ind:], *A._shape[:ind]))


@by_lapack
def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """`X` such that `tensordot(A, X, X.ndim) = B`, once `dims` of `A` are moved to its end."""
    check_tensors("linalg.tensorsolve", B)
    if dims is not None:
        moved = as_ints("linalg.tensorsolve", (dims,))
        A = A.movedim(moved, tuple(range(-len(moved), 0)))
    x = solve(_as_square("linalg.tensorsolve", A, B.ndim), B.flatten())
    return x.reshape(A._shape[B.ndim :])
