"""Write a matrix as a product of simpler ones."""

from __future__ import annotations

from typing import NamedTuple

from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import int32
from treadle.ir.op import Primitive
from treadle.ir.types import DTypeError, ShapeError
from treadle.linalg import primitives
from treadle.linalg.operands import by_lapack, check_matrices, check_shape, identity_like
from treadle.linalg.primitives import require_success
from treadle.ops.arguments import check_tensors
from treadle.ops.creation import arange, eye

NO_CONVERGENCE = "the algorithm failed to converge: the input is ill-conditioned or not finite."
_NOT_DEFINITE = "the input is not positive-definite: its leading minor of order {1} is not."
_ZERO_PIVOT = "the input matrix is singular: pivot {1} is zero."


class Cholesky(NamedTuple):
    L: Tensor
    info: Tensor


class LU(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


class PackedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor


class PackedLUInfo(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


class LDL(NamedTuple):
    LD: Tensor
    pivots: Tensor


class LDLInfo(NamedTuple):
    LD: Tensor
    pivots: Tensor
    info: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class Polar(NamedTuple):
    U: Tensor
    H: Tensor


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def converged(name: str, op: Primitive, *operands: Tensor, **params: bool) -> list[Tensor]:
    """The results of an iterative algorithm."""
    *results, info = op(*operands, **params)
    require_success(name, info, NO_CONVERGENCE)
    return results


# Triangles.


def _cholesky(name: str, a: Tensor, upper: bool, check_errors: bool) -> Cholesky:
    check_matrices(name, a, square=True)
    lower, info = primitives.cholesky(a.mH if upper else a)
    if check_errors:
        require_success(name, info, _NOT_DEFINITE)
    return Cholesky(lower.mH if upper else lower, info)


@by_lapack
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` with `L @ L.mH = A`, or its adjoint, from that triangle of `A`."""
    return _cholesky("linalg.cholesky", A, upper, True).L


@by_lapack
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Cholesky:
    """`cholesky`, and as `info` the order of the first minor that is not positive, or zero."""
    return _cholesky("linalg.cholesky_ex", A, upper, check_errors)


def _lu(name: str, a: Tensor, pivot: bool, check_errors: bool) -> PackedLUInfo:
    check_matrices(name, a)
    if not pivot:
        raise RuntimeError(f"{name}: LAPACK always pivots, but got pivot=False.")
    result = PackedLUInfo(*primitives.lu(a))
    if check_errors:
        require_success(name, result.info, _ZERO_PIVOT)
    return result


@by_lapack
def lu_factor(A: Tensor, *, pivot: bool = True) -> PackedLU:
    """The factors of `lu` in one matrix, and its swaps of rows, which `lu_solve` takes."""
    return PackedLU(*_lu("linalg.lu_factor", A, pivot, True)[:2])


@by_lapack
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> PackedLUInfo:
    """`lu_factor`, and as `info` the number of the first pivot that is zero, or zero."""
    return _lu("linalg.lu_factor_ex", A, pivot, check_errors)


@by_lapack
def lu(A: Tensor, *, pivot: bool = True) -> LU:
    """`P @ L @ U = A`: a permutation, a lower triangle with a diagonal of ones, an upper one."""
    packed, pivots, _ = _lu("linalg.lu", A, pivot, False)
    return LU(permutation("linalg.lu", packed, pivots), *triangles(packed))


def check_pivots(name: str, packed: Tensor, pivots: Tensor) -> None:
    check_tensors(name, pivots)
    if pivots.dtype is not int32:
        raise DTypeError(f"{name}: expected pivots of int32, but got {pivots.dtype.name}.")
    if pivots._shape != (expected := (*packed._shape[:-2], min(packed._shape[-2:]))):
        raise ShapeError(
            f"{name}: expected pivots of shape {list(expected)}, but got {list(pivots._shape)}."
        )


def row_order(name: str, packed: Tensor, pivots: Tensor) -> Tensor:
    check_pivots(name, packed, pivots)
    return primitives.row_order(pivots, size=packed._shape[-2])


def permutation(name: str, packed: Tensor, pivots: Tensor) -> Tensor:
    rows = arange(packed._shape[-2], device=packed.device).unsqueeze(1)
    return (rows == row_order(name, packed, pivots).unsqueeze(-2)).to(packed.dtype)


def triangles(packed: Tensor) -> tuple[Tensor, Tensor]:
    m, k = packed._shape[-2], min(packed._shape[-2:])
    ones = eye(m, k, dtype=packed.dtype, device=packed.device)
    return packed[..., :k].tril(-1) + ones, packed[..., :k, :].triu()


def _ldl(name: str, a: Tensor, hermitian: bool, check_errors: bool) -> LDLInfo:
    check_matrices(name, a, square=True)
    result = LDLInfo(*primitives.ldl(a, hermitian=bool(hermitian) and a.dtype.is_complex))
    if check_errors:
        require_success(name, result.info, _ZERO_PIVOT)
    return result


@by_lapack
def ldl_factor(A: Tensor, *, hermitian: bool = False) -> LDL:
    """The factors of a symmetric matrix that need not be definite, as `ldl_solve` takes them."""
    return LDL(*_ldl("linalg.ldl_factor", A, hermitian, True)[:2])


@by_lapack
def ldl_factor_ex(A: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> LDLInfo:
    """`ldl_factor`, and as `info` the number of the first pivot that is zero, or zero."""
    return _ldl("linalg.ldl_factor_ex", A, hermitian, check_errors)


# Orthogonal matrices.


@by_lapack
def qr(A: Tensor, mode: str = "reduced") -> QR:
    """Orthonormal columns `Q` and an upper triangle `R` with `Q @ R = A`.

    `Q` has `min(m, n)` columns if `mode` is "reduced", `m` if "complete", and is empty if "r".
    """
    check_matrices("linalg.qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(
            f"linalg.qr: expected mode 'reduced', 'complete' or 'r', but got {mode!r}."
        )
    q, r, _ = primitives.qr(A, complete=mode == "complete")
    return QR(A.new_empty(0) if mode == "r" else q, r)


def reflections(name: str, packed: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The Householder vectors `v`, and `t` such that all of them give `I - v @ t @ v.mH`."""
    check_matrices(name, packed)
    check_tensors(name, scales)
    stack, k = scales._shape[:-1], scales.size(-1)
    if stack != packed._shape[:-2] or k > min(packed._shape[-2:]):
        raise ShapeError(
            f"{name}: reflections of shape {list(packed._shape)} cannot have scales of shape "
            f"{list(scales._shape)}."
        )
    v, _ = triangles(packed[..., :k])
    overlaps = scales.unsqueeze(-1) * (v.mH @ v)
    return v, primitives.solve_triangular(overlaps, scales.diag_embed(), upper=True, unit=True)[0]


def _require_tall(name: str, a: Tensor) -> None:
    check_shape(name, a, square=False)
    if a._shape[-2] < a._shape[-1]:
        raise ShapeError(f"{name}: expected no more columns than rows, but got {list(a._shape)}.")


@by_lapack
def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the product of the reflections that `geqrf` gives."""
    _require_tall("linalg.householder_product", A)
    (v, t), n = reflections("linalg.householder_product", A, tau), A._shape[-1]
    return identity_like(A)[:, :n] - v @ (t @ v[..., :n, :].mH)


@by_lapack
def polar(A: Tensor) -> Polar:
    """`U @ H = A`, where `U` has orthonormal columns and `H` is positive semidefinite."""
    check_matrices("linalg.polar", A)
    _require_tall("linalg.polar", A)
    (u,) = converged("linalg.polar", primitives.polar, A)
    stretch = u.mH @ A
    return Polar(u, (stretch + stretch.mH) / 2)


# Spectra.


def _needs_vectors(a: Tensor) -> bool:
    return mode.grad and a.requires_grad


def _lower(name: str, a: Tensor, triangle: str) -> Tensor:
    check_matrices(name, a, square=True)
    if triangle not in ("L", "U", "l", "u"):
        raise RuntimeError(f"{name}: expected UPLO 'L' or 'U', but got {triangle!r}.")
    return a if triangle in "Ll" else a.mH


@by_lapack
def eigh(A: Tensor, UPLO: str = "L") -> Eigen:
    """Ascending eigenvalues, and eigenvectors as columns, of a symmetric or Hermitian matrix.

    Only the lower triangle is read, or the upper if `UPLO` is "U". The sign of each vector is
    arbitrary, and the vectors have finite gradients only where the eigenvalues are distinct.
    """
    return Eigen(*converged("linalg.eigh", primitives.eigh, _lower("linalg.eigh", A, UPLO)))


@by_lapack
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    op = primitives.eigh if _needs_vectors(A) else primitives.eigvalsh
    return converged("linalg.eigvalsh", op, _lower("linalg.eigvalsh", A, UPLO))[0]


@by_lapack
def eig(A: Tensor) -> Eigen:
    """Complex eigenvalues in no fixed order, and eigenvectors of length one as columns."""
    check_matrices("linalg.eig", A, square=True)
    return Eigen(*converged("linalg.eig", primitives.eig, A))


@by_lapack
def eigvals(A: Tensor) -> Tensor:
    """The eigenvalues of `eig`."""
    check_matrices("linalg.eigvals", A, square=True)
    op = primitives.eig if _needs_vectors(A) else primitives.eigvals
    return converged("linalg.eigvals", op, A)[0]


@by_lapack
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SVD:
    """`U @ diag(S) @ Vh = A`, with `S` descending. `U` and `Vh` are square if `full_matrices`.

    The sign of each pair of vectors is arbitrary, and the vectors have finite gradients only where
    the singular values are distinct. `driver` is a hint about speed, without effect.
    """
    check_matrices("linalg.svd", A)
    return SVD(*converged("linalg.svd", primitives.svd, A, full=bool(full_matrices)))


@by_lapack
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values, descending."""
    check_matrices("linalg.svdvals", A)
    if _needs_vectors(A):
        return svd(A, full_matrices=False).S
    return converged("linalg.svdvals", primitives.svdvals, A)[0]
