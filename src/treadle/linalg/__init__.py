"""Dense linear algebra on matrices `[..., m, n]`, real or complex, by LAPACK.

A compiled program calls LAPACK between its kernels. Derivatives are of any order.
"""

from typing import TYPE_CHECKING

from treadle.core.missing import lacking as _lacking
from treadle.linalg.factorizations import cholesky, cholesky_ex, lu_factor, lu_factor_ex, lu, ldl_factor, ldl_factor_ex, qr, householder_product, polar, eigh, eigvalsh, eig, eigvals, svd, svdvals
from treadle.linalg.functions import det, slogdet, vector_norm, matrix_norm, norm, cond, matrix_exp, matrix_sqrth, matrix_power, matmul, multi_dot, vecdot, cross, diagonal, vander
from treadle.linalg.solving import inv, inv_ex, solve, solve_ex, solve_triangular, lu_solve, ldl_solve, matrix_rank, pinv, lstsq, tensorinv, tensorsolve
from treadle.linalg.primitives import LinAlgError

__all__ = ['LinAlgError', 'cholesky', 'cholesky_ex', 'cond', 'cross', 'det', 'diagonal', 'eig', 'eigh', 'eigvals', 'eigvalsh', 'householder_product', 'inv', 'inv_ex', 'ldl_factor', 'ldl_factor_ex', 'ldl_solve', 'lstsq', 'lu', 'lu_factor', 'lu_factor_ex', 'lu_solve', 'matmul', 'matrix_exp', 'matrix_norm', 'matrix_power', 'matrix_rank', 'matrix_sqrth', 'multi_dot', 'norm', 'pinv', 'polar', 'qr', 'slogdet', 'solve', 'solve_ex', 'solve_triangular', 'svd', 'svdvals', 'tensorinv', 'tensorsolve', 'vander', 'vecdot', 'vector_norm']

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
