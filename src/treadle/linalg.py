"""Dense linear algebra on matrices `[..., m, n]` of float32 or float64, by LAPACK.

A compiled program calls LAPACK between its kernels. Everything is differentiable to any order.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.core.dispatch import apply
from treadle.core.missing import lacking as _lacking
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float32, float64
from treadle.ir.op import Primitive
from treadle.ir.primitives import linalg
from treadle.ir.primitives.control import check
from treadle.ir.primitives.linalg import LinAlgError
from treadle.ir.primitives.reductions import kept
from treadle.ir.types import DTypeError, ShapeError, broadcast_shapes
from treadle.ops.arguments import (
    Dims,
    DTypeLike,
    as_axis,
    as_dtype,
    as_ints,
    check_floating,
    check_tensors,
)
from treadle.ops.declaration import function
from treadle.ops.promotion import to_dtype

__all__ = ["LinAlgError", "cholesky", "eigh", "inv", "norm", "qr", "solve", "svd"]


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _check_matrices(name: str, a: Tensor, *, square: bool) -> None:
    check_tensors(f"linalg.{name}", a)
    if a.dtype is not float32 and a.dtype is not float64:
        raise DTypeError(f"linalg.{name}: expected float32 or float64, but got {a.dtype.name}.")
    if len(a._shape) < 2 or (square and a._shape[-1] != a._shape[-2]):
        raise ShapeError(
            f"linalg.{name}: expected {'square ' * square}matrices, but got shape {list(a._shape)}."
        )


def _report(name: str, a: Tensor, problem: str, failed: Tensor, *details: Tensor) -> None:
    """Raise `problem` if `failed`. The first of `details` is the matrix's place in its batch."""
    which = "(Batch element {0}): " if len(a._shape) > 2 else ""
    apply(
        check,
        (failed, *details),
        {"error": LinAlgError, "message": f"linalg.{name}: {which}{problem}"},
    )


def _run(op: Primitive, problem: str, *operands: Tensor, **params: Any) -> list[Tensor]:
    *results, failed, culprit = apply(op, operands, params)
    _report(op.name, operands[0], problem, failed, culprit)
    return results


@function(autocast="widen on cpu")
def inv(A: Tensor) -> Tensor:
    """The inverse. `solve(A, B)` is faster and more exact than `inv(A) @ B`."""
    _check_matrices("inv", A, square=True)
    return _run(linalg.inv, "the input matrix is singular, so it has no inverse.", A)[0]


@function(autocast="widen on cpu")
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """`X` such that `A @ X = B`, or `X @ A = B` unless `left`. Batches broadcast.

    `B` is taken for vectors if it has one dimension, or the shape of `A` without its last.
    """
    _check_matrices("solve", A, square=True)
    check_tensors("linalg.solve", B)
    if B.dtype is not A.dtype:
        raise DTypeError(
            f"linalg.solve: expected one dtype, but got {A.dtype.name} and {B.dtype.name}."
        )
    vectors = len(B._shape) == 1 or B._shape == A._shape[:-1]
    if not B._shape or B._shape[-1 if vectors or not left else -2] != A._shape[-1]:
        raise ShapeError(
            f"linalg.solve: shapes {list(A._shape)} and {list(B._shape)} do not fit the equation "
            f"{'A @ X' if left else 'X @ A'} = B."
        )
    if vectors:
        return _solve(A if left else A.mT, B.unsqueeze(-1)).squeeze(-1)
    return _solve(A, B) if left else _solve(A.mT, B.mT).mT


def _solve(a: Tensor, b: Tensor) -> Tensor:
    if len(a._shape) == 2 < len(b._shape):
        # Side by side, all of the batch shares one factorisation.
        columns = b.movedim(-2, 0)
        return _solve(a, columns.flatten(1)).reshape(columns._shape).movedim(0, -2)
    if a._shape[:-2] != b._shape[:-2]:
        batch = broadcast_shapes("linalg.solve", a._shape[:-2], b._shape[:-2])
        a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    return _run(linalg.solve, "the input matrix is singular, so there is no one solution.", a, b)[0]


@function(autocast="widen on cpu")
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` with `L @ L.mT = A`, or its transpose, from that triangle of `A`."""
    _check_matrices("cholesky", A, square=True)
    a = A.mT if upper else A
    lower, failed, culprit = apply(linalg.cholesky, (a,), {})
    order = apply(linalg.first_bad_minor, (a, failed, culprit), {})
    problem = "the input is not positive-definite: its leading minor of order {1} is not."
    _report("cholesky", a, problem, failed, culprit, order)
    return lower.mT if upper else lower


@function(autocast="widen on cpu")
def qr(A: Tensor, mode: str = "reduced") -> QR:
    """Orthonormal columns `Q` and an upper triangle `R` with `Q @ R = A`.

    `Q` has `min(m, n)` columns if `mode` is "reduced", `m` if "complete", and is empty if "r".
    """
    _check_matrices("qr", A, square=False)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(
            f"linalg.qr: expected mode 'reduced', 'complete' or 'r', but got {mode!r}."
        )
    q, r = apply(linalg.qr, (A,), {"complete": mode == "complete"})
    return QR(A.new_empty(0) if mode == "r" else q, r)


@function(autocast="widen on cpu")
def eigh(A: Tensor, UPLO: str = "L") -> Eigh:
    """Ascending eigenvalues, and eigenvectors as columns, of a symmetric matrix.

    Only the lower triangle is read, or the upper if `UPLO` is "U". The sign of each vector is
    arbitrary, and the vectors have finite gradients only where the eigenvalues are distinct.
    """
    _check_matrices("eigh", A, square=True)
    if UPLO not in ("L", "U", "l", "u"):
        raise RuntimeError(f"linalg.eigh: expected UPLO 'L' or 'U', but got {UPLO!r}.")
    problem = "the algorithm failed to converge: the input is ill-conditioned or not finite."
    return Eigh(*_run(linalg.eigh, problem, A if UPLO in "Ll" else A.mT))


@function(autocast="widen on cpu")
def svd(A: Tensor, full_matrices: bool = True) -> SVD:
    """`U @ diag(S) @ Vh = A`, with `S` descending. `U` and `Vh` are square if `full_matrices`.

    The sign of each pair of vectors is arbitrary, and the vectors have finite gradients only where
    the singular values are distinct.
    """
    _check_matrices("svd", A, square=False)
    problem = "the algorithm failed to converge: the input is ill-conditioned or not finite."
    return SVD(*_run(linalg.svd, problem, A, full=bool(full_matrices)))


@function(autocast="widen on cuda")
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike = None,
) -> Tensor:
    """The norm of vectors along one `dim`, or of matrices along two; by default the Euclidean.

    Of vectors, `ord` is the `p` of `sum(|x| ** p) ** (1 / p)`. Of matrices it is "fro", "nuc" (the
    sum of the singular values), 2 (the largest of those), 1 (the largest sum of a column) or inf
    (of a row); a negative one takes the smallest.
    """
    check_tensors("linalg.norm", input)
    x, rank = to_dtype(input, as_dtype("linalg.norm", dtype, input.dtype)), len(input._shape)
    check_floating("linalg.norm", x)
    if ord is None and dim is None:
        return x.norm(2, None, keepdim)
    dims = range(rank) if dim is None else as_ints("linalg.norm", (dim,))
    axes = [as_axis("linalg.norm", dim, rank) for dim in dims]
    if len(axes) == 1 and not isinstance(ord, str):
        return x.norm(ord, axes, keepdim)
    if len(axes) != 2 or axes[0] == axes[1]:
        raise ShapeError(
            f"linalg.norm: ord={ord!r} cannot be taken over dimensions {list(dims)} of shape "
            f"{list(x._shape)}."
        )
    if ord is None or ord == "fro":
        return x.norm(2, axes, keepdim)
    result = _matrix_norm(x.movedim(axes, (-2, -1)), ord)
    return result.reshape(kept(x._shape, tuple(axes))) if keepdim else result


def _matrix_norm(a: Tensor, order: float | str) -> Tensor:
    if order in ("nuc", 2, -2):
        parts = svd(a, full_matrices=False).S
    elif order in (1, -1, math.inf, -math.inf):
        parts = a.norm(1, -2 if order in (1, -1) else -1)
    else:
        raise RuntimeError(
            f"linalg.norm: of matrices, expected ord 'fro', 'nuc', ±1, ±2 or ±inf, but got "
            f"{order!r}."
        )
    if isinstance(order, str) or (order > 0 and parts._shape[-1] == 0):
        return parts.sum(-1)
    return parts.amax(-1) if order > 0 else parts.amin(-1)


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
