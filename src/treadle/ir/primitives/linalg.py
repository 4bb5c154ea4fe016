"""Dense linear algebra on stacks of matrices, which a compiled program leaves to LAPACK.

None of these raises. After its own results, each that can fail returns `failed`, and `culprit`, the
position in the flattened stack of the first matrix that LAPACK refused; it is for the caller to
`check` them. If `failed`, the other results are NaN.
"""

from __future__ import annotations

import bisect
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.ir import lapack
from treadle.ir.dtypes import bool_, int64
from treadle.ir.op import ALWAYS, Joint, Needs, Operand, Primitive, Vjp
from treadle.ir.primitives.creation import iota, zeros
from treadle.ir.primitives.pointwise import eq, where
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.views import concat, permute, reshape, subscript
from treadle.ir.types import Array, Shape, TensorType, Typed, type_of


class LinAlgError(RuntimeError):
    """A matrix is singular, not positive definite, or could not be decomposed."""


def _refuses(routine: Callable[..., Any], *arguments: Any, **params: Any) -> bool:
    try:
        routine(*arguments, **params)
    except np.linalg.LinAlgError:
        return True
    return False


def _lapack(
    name: str,
    routine: Callable[..., Sequence[Array]],
    shapes: Callable[..., Sequence[Shape]],
    results: tuple[str, ...],
    vjp: Vjp,
) -> Primitive:
    """A primitive for `routine(xp, a, *others)`, whose operands share their stack dimensions.

    `shapes(m, n, ...)` gives the results' own dimensions from those of the operands' matrices.
    """

    def result_shapes(operands: Sequence[Array], params: dict[str, Any]) -> list[Shape]:
        sizes = [size for x in operands for size in x.shape[-2:]]
        return [(*operands[0].shape[:-2], *shape) for shape in shapes(*sizes, **params)]

    def infer(a: Typed, *others: Typed, **params: Any) -> list[TensorType]:
        own = [TensorType(shape, a.dtype) for shape in result_shapes((a, *others), params)]
        return [*own, TensorType((), bool_), TensorType((), int64)]

    def reference(xp: Any, a: Array, *others: Array, **params: Any) -> list[Array]:
        try:
            return [*routine(xp, a, *others, **params), False, 0]
        except np.linalg.LinAlgError:
            stack = ([x[i] for x in (a, *others)] for i in np.ndindex(a.shape[:-2]))
            culprit = next(
                i for i, one in enumerate(stack) if _refuses(routine, xp, *one, **params)
            )
            own = [xp.full(shape, math.nan) for shape in result_shapes((a, *others), params)]
            return [*own, True, culprit]

    names = (*results, "failed", "culprit")
    return Primitive(name, reference=reference, infer=infer, vjp=vjp, results=names, direct=ALWAYS)


# What the derivative rules are written in.


def transposed(a: Operand) -> Operand:
    rank = len(a.shape)
    return permute(a, axes=(*range(rank - 2), rank - 1, rank - 2))


def _product(first: Operand, *others: Operand) -> Operand:
    stack = string.ascii_uppercase[: len(first.shape) - 2]
    for other in others:
        first = matmul(first, other, spec=f"{stack}ik,{stack}kj->{stack}ij")
    return first


def _row(vector: Operand) -> Operand:
    return reshape(vector, shape=(*vector.shape[:-1], 1, vector.shape[-1]))


def _columns(a: Operand, start: int, stop: int) -> Operand:
    return subscript(a, key=(*map(range, a.shape[:-1]), range(start, stop)))


def _depth(a: Operand) -> Operand:
    """For each place in the square matrix `a`, how far below the diagonal it lies."""
    column = iota.beside(a, size=a.shape[-1])
    return reshape(column, shape=(a.shape[-1], 1)) - column


def _mirror_lower(a: Operand) -> Operand:
    return where(_depth(a) >= 0, a, transposed(a))


def _right_divide(b: Operand, lower: Operand) -> Operand:
    """`b @ inv(lower)`, for a lower triangle."""
    return transposed(solve_triangular(transposed(lower), transposed(b), upper=True))


def _over_gaps(a: Operand, values: Operand, diagonal: Operand | None) -> Operand:
    """`a[i, j] / (values[j] - values[i])`, but for the diagonal, which is given."""
    on_diagonal = eq(_depth(a), 0)
    gaps = where(on_diagonal, 1, _row(values) - transposed(_row(values)))
    return where(on_diagonal, 0 if diagonal is None else _row(diagonal), a / gaps)


def _sandwich(left: Operand, diagonal: Operand, right: Operand) -> Operand:
    """`left @ diag(diagonal) @ right`."""
    return _product(left * _row(diagonal), right)


def _solve_vjp(grad: Operand, a: Operand, x: Operand, needs: Needs) -> list[Operand | None]:
    grad_b = solve(transposed(a), grad)[0]
    return [-_product(grad_b, transposed(x)) if needs[0] else None, grad_b]


#: `x` such that `a @ x = b`.
solve: Primitive = _lapack(
    "solve",
    lambda xp, a, b: [xp.linalg.solve(a, b)],
    lambda m, n, rows, columns: [(rows, columns)],
    ("x",),
    Joint(_solve_vjp),
)

inv = _lapack(
    "inv",
    lambda xp, a: [xp.linalg.inv(a)],
    lambda m, n: [(m, n)],
    ("out",),
    lambda grad, out: -_product(transposed(out), grad, transposed(out)),
)


def _triangular_vjp(
    grad: Operand, triangle: Operand, out: Operand, upper: bool, needs: Needs
) -> list[Operand | None]:
    grad_b = solve_triangular(transposed(triangle), grad, upper=not upper)
    return [-_product(grad_b, transposed(out)) if needs[0] else None, grad_b]


#: As `solve`, for a `triangle` that has zeros in its other half. It is NaN if that is singular.
solve_triangular: Primitive = Primitive(
    "solve_triangular",
    reference=lambda xp, triangle, b, *, upper: lapack.solve_triangular(triangle, b, upper=upper),
    infer=lambda triangle, b, *, upper: type_of(b),
    vjp=Joint(_triangular_vjp),
    direct=ALWAYS,
)


def _cholesky_vjp(grad: Operand, lower: Operand) -> Operand:
    middle = _mirror_lower(_product(transposed(lower), grad)) * 0.5
    return _right_divide(solve_triangular(transposed(lower), middle, upper=True), lower)


#: The `lower` triangle with `lower @ lower.T = a`. Only the lower triangle of `a` is read.
cholesky = _lapack(
    "cholesky", lambda xp, a: [lapack.cholesky(a)], lambda m, n: [(m, n)], ("lower",), _cholesky_vjp
)


def _first_bad_minor(xp: Any, a: Array, failed: Array, culprit: Array) -> int:
    if not failed:
        return 0
    matrix = a[np.unravel_index(int(culprit), a.shape[:-2])]
    orders = range(len(matrix) + 1)
    return bisect.bisect(orders, False, key=lambda n: _refuses(lapack.cholesky, matrix[:n, :n]))


#: After `cholesky`, the order of the first leading minor that is not positive definite.
first_bad_minor = Primitive(
    "first_bad_minor",
    reference=_first_bad_minor,
    infer=lambda a, failed, culprit: TensorType((), int64),
    direct=ALWAYS,
)


def _qr_vjp(grads: Sequence[Operand | None], q: Operand, r: Operand) -> Operand:
    (m, k), n = q.shape[-2:], r.shape[-1]
    if k > n:
        raise RuntimeError(
            f"linalg.qr: the extra columns of Q for a {m} x {n} matrix are arbitrary, so they have "
            "no gradient. Use mode='reduced'."
        )
    grad_q, grad_r = (zeros(x, x) if g is None else g for g, x in zip(grads, (q, r), strict=True))
    if n == k:
        return _tall_qr_vjp(grad_q, grad_r, q, r)
    # The leading square of a wide matrix decides Q, and the rest of R is Q.T times the rest of it.
    grad_rest = _columns(grad_r, k, n)
    grad_q = grad_q + _product(q, _columns(r, k, n), transposed(grad_rest))
    square = _tall_qr_vjp(grad_q, _columns(grad_r, 0, k), q, _columns(r, 0, k))
    return concat(square, _product(q, grad_rest), axis=len(q.shape) - 1)


def _tall_qr_vjp(grad_q: Operand, grad_r: Operand, q: Operand, r: Operand) -> Operand:
    middle = _mirror_lower(_product(r, transposed(grad_r)) - _product(transposed(grad_q), q))
    return _right_divide(grad_q + _product(q, middle), transposed(r))


def _qr_types(a: Typed, *, complete: bool) -> list[TensorType]:
    *stack, m, n = a.shape
    k = m if complete else min(m, n)
    return [TensorType((*stack, m, k), a.dtype), TensorType((*stack, k, n), a.dtype)]


#: Orthonormal columns `q` and an upper triangle `r` with `q @ r = a`; `q` is square if `complete`.
qr = Primitive(
    "qr",
    reference=lambda xp, a, *, complete: lapack.qr(a, complete=complete),
    infer=_qr_types,
    vjp=_qr_vjp,
    results=("q", "r"),
    direct=ALWAYS,
)


def _eigh_vjp(grads: Sequence[Operand | None], values: Operand, vectors: Operand) -> Operand:
    if grads[1] is None:
        return _sandwich(vectors, grads[0], transposed(vectors))
    turn = _product(transposed(vectors), grads[1])
    middle = _over_gaps((turn - transposed(turn)) * 0.5, values, grads[0])
    return _product(vectors, middle, transposed(vectors))


#: Ascending `values` and columns of `vectors`. Only the lower triangle of `a` is read.
eigh = _lapack(
    "eigh",
    lambda xp, a: xp.linalg.eigh(a),
    lambda m, n: [(n,), (n, n)],
    ("values", "vectors"),
    _eigh_vjp,
)


def _svd(xp: Any, a: Array, *, full: bool) -> Sequence[Array]:
    if not xp.isfinite(a).all():  # LAPACK may never return from an infinity
        raise np.linalg.LinAlgError
    return xp.linalg.svd(a, full)


def _svd_vjp(grads: Sequence[Operand | None], u: Operand, s: Operand, vh: Operand) -> Operand:
    """Singular vectors beyond the first `k` are arbitrary, and their gradients are left out."""
    k = s.shape[-1]
    u, v = _columns(u, 0, k), _columns(transposed(vh), 0, k)
    if grads[0] is None and grads[2] is None:
        return _sandwich(u, grads[1], transposed(v))
    grad_u = zeros(u, u) if grads[0] is None else _columns(grads[0], 0, k)
    grad_v = zeros(v, v) if grads[2] is None else _columns(transposed(grads[2]), 0, k)
    turn_u, turn_v = _product(transposed(u), grad_u), _product(transposed(v), grad_v)
    skew = (turn_u - transposed(turn_u)) * _row(s)
    skew = skew + transposed(_row(s)) * (turn_v - transposed(turn_v))
    result = _product(u, _over_gaps(skew, s * s, grads[1]), transposed(v))
    # On the longer side, the vectors can also leave the space that they span.
    if u.shape[-2] > k and grads[0] is not None:
        result = result + _product((grad_u - _product(u, turn_u)) / _row(s), transposed(v))
    if v.shape[-2] > k and grads[2] is not None:
        result = result + _product(u, transposed((grad_v - _product(v, turn_v)) / _row(s)))
    return result


#: `u @ diag(s) @ vh = a`, with `s` descending; `u` and `vh` are square if `full`.
svd = _lapack(
    "svd",
    _svd,
    lambda m, n, *, full: [
        (m, m if full else min(m, n)),
        (min(m, n),),
        (n if full else min(m, n), n),
    ],
    ("u", "s", "vh"),
    _svd_vjp,
)
