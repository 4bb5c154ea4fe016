"""The linear algebra that PyTorch offers outside `linalg`, as functions and as methods."""

from __future__ import annotations

import math
from typing import NamedTuple

from treadle.core.tensor import Tensor
from treadle.ir.types import ShapeError
from treadle.linalg import factorizations, functions, primitives, solving
from treadle.linalg.factorizations import LU, QR
from treadle.linalg.functions import LogDeterminant
from treadle.linalg.operands import check_matrices, check_system, solved, stacked_alike
from treadle.linalg.solving import solve_triangular
from treadle.ops.declaration import function, operation
from treadle.ops.random import randn

_by_lapack = operation(autocast="widen on cpu")


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class Reflections(NamedTuple):
    a: Tensor
    tau: Tensor


class TriangularSolution(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


@operation
def det(input: Tensor) -> Tensor:
    """`linalg.det`"""
    return functions.det(input)


@operation
def slogdet(input: Tensor) -> LogDeterminant:
    """`linalg.slogdet`"""
    return functions.slogdet(input)


@operation
def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant: NaN if that is real and negative."""
    sign, size = functions.slogdet(input)
    return size + sign.log() if sign.dtype.is_complex else size.masked_fill(sign < 0, math.nan)


@operation
def inverse(input: Tensor) -> Tensor:
    """`linalg.inv`"""
    return solving.inv(input)


@operation
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`"""
    return solving.pinv(input, rcond)


@operation
def matrix_exp(input: Tensor) -> Tensor:
    """`linalg.matrix_exp`"""
    return functions.matrix_exp(input)


@operation
def matrix_power(input: Tensor, n: int) -> Tensor:
    """`linalg.matrix_power`"""
    return functions.matrix_power(input, n)


@operation
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """`linalg.cholesky`"""
    return factorizations.cholesky(input, upper=upper)


@_by_lapack
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """`linalg.solve(A, input)`, where `input2` is `cholesky(A, upper)`."""
    check_system("cholesky_solve", input2, input)

    def solver(lower: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        half, _ = primitives.solve_triangular(lower, b, upper=False, unit=False)
        return primitives.solve_triangular(lower.mH, half, upper=True, unit=False)

    return solved("cholesky_solve", solver, input2.mH if upper else input2, input)[0]


@_by_lapack
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of `A`, where `input` is `cholesky(A, upper)`."""
    check_matrices("cholesky_inverse", input, square=True)
    inverse, info = primitives.cholesky_inverse(input.mH if upper else input)
    primitives.require_success("cholesky_inverse", info, "element {1} of the diagonal is zero.")
    return inverse


@_by_lapack
def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> TriangularSolution:
    """`linalg.solve_triangular(A, input)`, or by `A.mT` if `transpose`, and a copy of `A`."""
    check_system("triangular_solve", A, input)
    a, upper = (A.mT, not upper) if transpose else (A, upper)
    x = solve_triangular(a, input, upper=upper, unitriangular=unitriangular)
    return TriangularSolution(x, stacked_alike("triangular_solve", A, input)[0].clone())


@operation
def lu(input: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """`linalg.lu_factor_ex`, without its last result unless `get_infos`."""
    return factorizations.lu_factor_ex(input, pivot=pivot)[: 3 if get_infos else 2]


@operation
def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """`linalg.lu_solve(LU_data, LU_pivots, input)`"""
    return solving.lu_solve(LU_data, LU_pivots, input)


@function
def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> LU:
    """The results of `linalg.lu` from those of `lu_factor`. What is not asked for is empty."""
    check_matrices("lu_unpack", LU_data)
    nothing = LU_data.new_empty(0)
    return LU(
        factorizations.permutation("lu_unpack", LU_data, LU_pivots) if unpack_pivots else nothing,
        *(factorizations.triangles(LU_data) if unpack_data else (nothing, nothing)),
    )


@operation
def qr(input: Tensor, some: bool = True) -> QR:
    """`linalg.qr`, reduced if `some`."""
    return factorizations.qr(input, "reduced" if some else "complete")


@_by_lapack
def geqrf(input: Tensor) -> Reflections:
    """LAPACK's form of `qr`: `R` with Householder vectors below it, and their scales."""
    check_matrices("geqrf", input)
    return Reflections(*primitives.geqrf(input)[:2])


@operation
def orgqr(input: Tensor, input2: Tensor) -> Tensor:
    """`linalg.householder_product`"""
    return factorizations.householder_product(input, input2)


@_by_lapack
def ormqr(
    input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """`Q @ input3`, or `input3 @ Q`, where `geqrf` gave the others. `transpose` takes `Q.mH`."""
    v, t = factorizations.reflections("ormqr", input, input2)
    t = t.mH if transpose else t
    return input3 - (v @ (t @ (v.mH @ input3)) if left else input3 @ v @ t @ v.mH)


@operation
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> SVD:
    """`linalg.svd`, but with `V` for `Vh`, and reduced if `some`."""
    if compute_uv:
        u, s, vh = factorizations.svd(input, full_matrices=not some)
        return SVD(u, s, vh.mH)
    s, (*stack, m, n) = factorizations.svdvals(input), input._shape
    return SVD(input.new_zeros(*stack, m, m), s, input.new_zeros(*stack, n, n))


@function
def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> SVD:
    """About the `q` largest parts of `svd(A - M)`, from `niter` rounds on random directions."""
    check_matrices("svd_lowrank", A)
    a = A if M is None else A - M
    if a.size(-2) < a.size(-1):
        v, s, u = svd_lowrank(a.mH, q, niter)
        return SVD(u, s, v)
    directions = randn(a.size(-1), 6 if q is None else q, dtype=a.dtype, device=a.device)
    basis = qr(a @ directions).Q
    for _ in range(2 if niter is None else niter):
        basis = qr(a @ qr(a.mH @ basis).Q).Q
    u, s, v = svd(basis.mH @ a)
    return SVD(basis @ u, s, v)


@function
def pca_lowrank(A: Tensor, q: int | None = None, center: bool = True, niter: int = 2) -> SVD:
    """`svd_lowrank` of the rows of `A` less their mean. `V` holds the principal directions."""
    check_matrices("pca_lowrank", A)
    most = min(A._shape[-2:])
    if q is not None and not 0 <= q <= most:
        raise ShapeError(f"pca_lowrank: expected q from 0 to {most}, but got {q}.")
    mean = A.mean(-2, keepdim=True) if center else None
    return svd_lowrank(A, min(6, most) if q is None else q, niter, mean)
