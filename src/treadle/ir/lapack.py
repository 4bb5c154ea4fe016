"""Factorisations of stacks of NumPy matrices, where `numpy.linalg` takes much longer than LAPACK.

Its functions widen float32 to float64, and spend microseconds on each call. The ufuncs under them
do neither. They give NaN where LAPACK refuses a matrix, so run this with NumPy's warnings off.
"""

from __future__ import annotations

import numpy as np
from numpy.linalg import _umath_linalg as ufuncs

from treadle.ir.types import Array

#: Beyond this many rows, most of the work is best left to products of matrices.
_BLOCK = 96
_REFLECTIONS = 64


def cholesky(a: Array) -> Array:
    """The lower triangle `L` with `L @ L.mT = a`. It raises NumPy's `LinAlgError`."""
    lower = ufuncs.cholesky_lo(a)
    if _has_nan_diagonal(lower):
        lower = np.linalg.cholesky(a)  # float64 may yet succeed
        if _has_nan_diagonal(lower):  # some builds of LAPACK let NaN through
            raise np.linalg.LinAlgError
    return lower


def _has_nan_diagonal(a: Array) -> bool:
    return bool(np.count_nonzero(np.isnan(a.diagonal(0, -2, -1))))


def solve_triangular(triangle: Array, b: Array, *, upper: bool) -> Array:
    """`x` such that `triangle @ x = b`. The other half of `triangle` must hold zeros."""
    size = triangle.shape[-1]
    if size <= _BLOCK:
        return ufuncs.solve(triangle, b)
    x = np.empty(b.shape, b.dtype)
    starts = range(0, size, _BLOCK)
    for start in reversed(starts) if upper else starts:
        rows = slice(start, start + _BLOCK)
        known = slice(rows.stop, None) if upper else slice(start)
        rest = b[..., rows, :] - triangle[..., rows, known] @ x[..., known, :]
        np.matmul(ufuncs.inv(triangle[..., rows, rows]), rest, out=x[..., rows, :])
    return x


def qr(a: Array, *, complete: bool) -> tuple[Array, Array]:
    """Orthonormal columns `q`, square if `complete`, and an upper triangle `r` with `q @ r = a`."""
    height, width = a.shape[-2:]
    kept = height if complete else min(height, width)
    # It leaves `r` on and above the diagonal, and Householder vectors below.
    packed = a.astype(np.float64)
    scales = ufuncs.qr_r_raw(packed)
    narrow = packed.astype(a.dtype, copy=False)
    r = np.where(np.arange(kept)[:, None] <= np.arange(width), narrow[..., :kept, :], 0)
    if kept > width:
        return ufuncs.qr_complete(packed, scales), r
    if kept > _BLOCK and a.dtype == np.float32:
        return _reflected(narrow[..., :kept], scales.astype(a.dtype)), r
    return ufuncs.qr_reduced(packed, scales), r


def _reflected(packed: Array, scales: Array) -> Array:
    """The first columns of the product of the reflections `I - scale * v @ v.T`.

    With some of the vectors `v` as the columns of `V`, their product is `I - V @ inv(S) @ V.T`,
    where `S` has `1 / scales` on its diagonal and is `V.T @ V` above it.
    """
    q = np.zeros(packed.shape, packed.dtype)
    np.einsum("...ii->...i", q[..., : q.shape[-1], :])[...] = 1
    for start in reversed(range(0, packed.shape[-1], _REFLECTIONS)):
        some = scales[..., start : start + _REFLECTIONS]
        steps = np.arange(some.shape[-1])
        v = np.tril(packed[..., start:, start : start + len(steps)], -1)
        v[..., steps, steps] = some != 0  # a scale of zero stands for no reflection
        s = np.triu(v.mT @ v)
        s[..., steps, steps] = 1 / np.where(some == 0, 1, some)
        corner = q[..., start:, start:]
        corner -= (v @ ufuncs.inv(s)) @ (v.mT @ corner)
    return q
