"""Dense linear algebra on matrices `[..., m, n]`, real or complex, by LAPACK.

A compiled program calls LAPACK between its kernels. Derivatives are of any order.
"""

from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.linalg.factorizations import (
    cholesky,
    cholesky_ex,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    householder_product,
    ldl_factor,
    ldl_factor_ex,
    lu,
    lu_factor,
    lu_factor_ex,
    polar,
    qr,
    svd,
    svdvals,
)
from treadle.linalg.functions import (
    cond,
    cross,
    det,
    diagonal,
    matmul,
    matrix_exp,
    matrix_norm,
    matrix_power,
    matrix_sqrth,
    multi_dot,
    norm,
    slogdet,
    vander,
    vecdot,
    vector_norm,
)
from treadle.linalg.primitives import LinAlgError
from treadle.linalg.solving import (
    inv,
    inv_ex,
    ldl_solve,
    lstsq,
    lu_solve,
    matrix_rank,
    pinv,
    solve,
    solve_ex,
    solve_triangular,
    tensorinv,
    tensorsolve,
)

__all__ = [
    "LinAlgError",
    "cholesky",
    "cholesky_ex",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "householder_product",
    "inv",
    "inv_ex",
    "ldl_factor",
    "ldl_factor_ex",
    "ldl_solve",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "matmul",
    "matrix_exp",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_sqrth",
    "multi_dot",
    "norm",
    "pinv",
    "polar",
    "qr",
    "slogdet",
    "solve",
    "solve_ex",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensorinv",
    "tensorsolve",
    "vander",
    "vecdot",
    "vector_norm",
]

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
