"""LAPACK on NumPy arrays. Each function takes one matrix, unless it says that it takes stacks.

SciPy gives the routines in the precision of the operand, and with their `info`, which is zero on
success. They read matrices by columns, so a transpose is passed where that saves a copy.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from treadle.ir.types import Array

#: Columns that `qr` reflects at once. LAPACK's usual 32 leave the products too thin.
_PANEL = 64
_LARGEST_WIDENED = 256


@functools.cache
def _routine(name: str, dtype: np.dtype[Any]) -> Any:
    from scipy import linalg

    find = linalg.get_blas_funcs if name == "trsm" else linalg.get_lapack_funcs
    return find(name, dtype=dtype)


def _wide(a: Array) -> Array:
    return a.astype(np.promote_types(a.dtype, np.float64), copy=False)


def _working(a: Array) -> Array:
    """In double precision, as NumPy computes stacks, unless that would cost much time."""
    return _wide(a) if min(a.shape) <= _LARGEST_WIDENED else a


def _upper_triangle(a: Array) -> Array:
    return np.where(_small_upper_mask(*a.shape), a, 0) if a.size <= _PANEL**2 else np.triu(a)


@functools.lru_cache(64)
def _small_upper_mask(m: int, n: int) -> Array:
    return ~np.tri(m, n, -1, dtype=bool)


def cholesky(a: Array) -> tuple[Array, int]:
    upper, info = _routine("potrf", a.dtype)(a.T)
    if info and (wide := _wide(a)) is not a:  # double precision may yet succeed
        return cholesky(wide)
    if not info and upper[-1, -1] != upper[-1, -1]:  # some builds of LAPACK let NaN through
        info = np.isnan(upper.diagonal()).argmax() + 1
    return upper.T, info


def cholesky_of_stacks(a: Array) -> list[Array]:
    lower = np.linalg.cholesky(a)
    if np.isnan(lower[..., -1:, -1:]).any():
        raise np.linalg.LinAlgError
    return [lower]


def cholesky_inverse(lower: Array) -> tuple[Array, int]:
    half, info = _routine("potri", lower.dtype)(lower.T)
    return np.where(np.tri(len(lower), dtype=bool), half.T, half.conj()), info


def solve(a: Array, b: Array) -> tuple[Array, int]:
    *_, x, info = _routine("gesv", (a := _working(a)).dtype)(a, b)
    return np.full_like(x, np.nan) if info else x, info


def inv(a: Array) -> tuple[Array, int]:
    return solve(a, np.eye(len(a), dtype=a.dtype, order="F"))


def solve_triangular(a: Array, b: Array, *, upper: bool, unit: bool) -> list[Array]:
    by_columns = a.flags.f_contiguous
    matrix, lower = (a, not upper) if by_columns else (a.T, upper)
    trsm = _routine("trsm", a.dtype)
    if b.flags.f_contiguous:
        return [trsm(1, matrix, b, lower=lower, trans_a=not by_columns, diag=unit)]
    return [trsm(1, matrix, b.T, side=1, lower=lower, trans_a=by_columns, diag=unit).T]


def substitute(a: Array, b: Array, *, upper: bool, unit: bool) -> list[Array]:
    """`solve_triangular` for stacks, a row of all matrices at a time."""
    x, rows = np.empty(b.shape, b.dtype), range(a.shape[-1])
    for i in reversed(rows) if upper else rows:
        known = slice(i + 1, None) if upper else slice(i)
        rest = b[..., i, :] - np.einsum("...k,...kj->...j", a[..., i, known], x[..., known, :])
        x[..., i, :] = rest if unit else rest / a[..., i, i, None]
    return [x]


def lu(a: Array) -> tuple[Array, Array, int]:
    packed, pivots, info = _routine("getrf", a.dtype)(a)
    return packed, pivots + 1, info


def slogdet(a: Array) -> Any:
    if len(a) <= _LARGEST_WIDENED:
        return np.linalg.slogdet(a)
    packed, pivots, _ = _routine("getrf", a.dtype)(a.T)
    diagonal, swaps = _wide(packed.diagonal()), np.count_nonzero(pivots != np.arange(len(a)))
    return np.sign(np.sign(diagonal).prod()) * (-1) ** swaps, np.log(abs(diagonal)).sum()


def row_order(pivots: Array, size: int) -> Array:
    """For stacks: which row stands at each place once the swaps of `lu` are made."""
    if pivots.size and not 1 <= pivots.min() <= pivots.max() <= size:
        raise RuntimeError(f"lu: expected pivots from 1 to {size}, as lu_factor gives them.")
    order = np.empty((*pivots.shape[:-1], size), np.int64)
    for index in np.ndindex(pivots.shape[:-1]):
        rows = list(range(size))
        for i, pivot in enumerate(pivots[index].tolist()):
            rows[i], rows[pivot - 1] = rows[pivot - 1], rows[i]
        order[index] = rows
    return order


def ldl(a: Array, *, hermitian: bool) -> tuple[Array, Array, int]:
    name = "hetrf" if hermitian else "sytrf"
    packed, pivots, info = _routine(name, a.dtype)(np.tril(a), lower=1, lwork=_PANEL * len(a))
    return packed, pivots, info


def ldl_solve(packed: Array, b: Array, pivots: Array, *, hermitian: bool) -> list[Array]:
    # LAPACK trusts them. A block of two rows has two equal, negative pivots.
    (blocks,), sizes = np.nonzero(pivots < 0), abs(pivots)
    in_pairs = np.array_equal(blocks[::2] + 1, blocks[1::2])
    if not (in_pairs and 1 <= sizes.min() <= sizes.max() <= len(packed)):
        raise RuntimeError("linalg.ldl_solve: expected pivots as ldl_factor gives them.")
    return [_routine("hetrs" if hermitian else "sytrs", b.dtype)(packed, pivots, b, lower=1)[0]]


def reflectors(a: Array) -> tuple[Array, Array]:
    """`R` on and above the diagonal with Householder vectors below it, and their scales."""
    return _routine("geqrf", a.dtype)(a, lwork=_PANEL * a.shape[1])[:2]


def qr(a: Array, *, complete: bool) -> tuple[Array, Array]:
    m, k = len(a), min(a.shape)
    kept = m if complete else k
    if kept == k <= _PANEL:
        packed, scales = reflectors(a)
        return _routine("orgqr", a.dtype)(packed[:, :k], scales)[0], _upper_triangle(packed[:k])
    packed, blocks, _ = _routine("geqrt", a.dtype)(min(_PANEL, k), a)
    identity = np.eye(m, kept, dtype=a.dtype, order="F")
    q, _ = _routine("gemqrt", a.dtype)(packed[:, :k], blocks, identity, overwrite_c=1)
    return q, _upper_triangle(packed[:kept])


def eigh(a: Array) -> Any:
    name = "heevd" if a.dtype.kind == "c" else "syevd"
    return _routine(name, (a := _working(a)).dtype)(a, lower=1)


def svd_of_one(a: Array, *, full: bool) -> Any:
    a = _working(_finite(a))
    size, _ = _routine("gesdd_lwork", a.dtype)(*a.shape, full_matrices=full)
    # The size comes as a float of the operand's precision, which may have been rounded down.
    return _routine("gesdd", a.dtype)(a, full_matrices=full, lwork=int(size.real * 1.001) + 1)


# These take stacks, and raise NumPy's `LinAlgError`.


def _finite(a: Array) -> Array:
    if not np.isfinite(a).all():  # LAPACK may never return from an infinity
        raise np.linalg.LinAlgError
    return a


def svd(a: Array, *, full: bool) -> Any:
    return np.linalg.svd(_finite(a), full)


def singular_values(a: Array) -> list[Array]:
    return [np.linalg.svdvals(_finite(a))]


def pinv(a: Array, atol: Array, rtol: Array, *, hermitian: bool) -> list[Array]:
    u, s, vh = np.linalg.svd(_finite(a), full_matrices=False, hermitian=hermitian)
    inverses = np.where(s > np.maximum(atol, rtol * s[..., :1]), 1 / s, 0)
    return [((u * inverses[..., None, :]) @ vh).conj().mT]


def polar(a: Array) -> list[Array]:
    u, _, vh = svd(_wide(a), full=False)
    return [u @ vh]


def square_root(a: Array) -> list[Array]:
    values, vectors = np.linalg.eigh(_wide(a))
    noise = a.shape[-1] * np.finfo(a.dtype).eps * abs(values[..., -1:])
    if not (values >= -noise).all():
        raise np.linalg.LinAlgError
    return [(vectors * np.sqrt(values.clip(0))[..., None, :]) @ vectors.conj().mT]


def cofactors(a: Array) -> list[Array]:
    """`det(a) * inv(a).T`, which singular matrices have too."""
    try:
        return [np.linalg.det(a := _wide(a))[..., None, None] * np.linalg.inv(a).mT]
    except np.linalg.LinAlgError:
        u, s, vh = svd(a, full=False)
        others = np.where(np.eye(s.shape[-1]), 1, s[..., None, :]).prod(-1)
        turn = np.linalg.det(u @ vh)[..., None, None]
        return [turn * ((u * others[..., None, :]) @ vh).conj()]


def exponential(a: Array) -> list[Array]:
    from scipy import linalg

    return [linalg.expm(_wide(_finite(a))) if a.size else a]
