"""The primitives that LAPACK computes on the host, with their derivative rules.

Operands share their stack dimensions. None raises for a bad matrix: the last result of each is an
`info` for every matrix, which is zero on success, for the caller to hand to `require_success`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import BY_NUMPY, DType, int32, int64
from treadle.ir.op import ALWAYS, Batch, Joint, Needs, Operand, Primitive, Vjp
from treadle.ir.primitives.batches import joined, parted
from treadle.ir.primitives.complex import allow_complex
from treadle.ir.primitives.control import check
from treadle.ir.primitives.creation import iota, zeros
from treadle.ir.primitives.pointwise import eq, ne, where
from treadle.ir.primitives.reductions import smallest, total
from treadle.ir.primitives.views import concat, reshape
from treadle.ir.types import Array, Shape, TensorType, Typed
from treadle.linalg import lapack

type Routine = Callable[..., Sequence[Any]]
type Grads = Sequence[Tensor | None]

#: Up to this side, a call from Python for each matrix of a stack costs more than the work.
_SMALL_SIDE = 32


class LinAlgError(RuntimeError):
    """A matrix is singular, not positive definite, or could not be decomposed."""


def _primitive(
    name: str,
    results: str,
    types: Callable[..., Sequence[tuple[Shape, DType]]],
    vjp: Vjp,
    *,
    one: Routine | None = None,
    many: Routine | None = None,
    analytic: bool = False,
) -> Primitive:
    """A primitive from routines for `one` matrix, for `many`, or both.

    `types(dtype, m, n, *last sizes of other operands, **params)` gives those of the `results` for
    one matrix. `one` may add `info` to them itself. Either may raise NumPy's `LinAlgError`.
    """
    routine: Any = one or many

    def all_types(dtype: DType, shapes: Sequence[Shape], params: Any) -> list[TensorType]:
        *stack, m, n = shapes[0]
        own = types(dtype, m, n, *[shape[-1] for shape in shapes[1:]], **params)
        return [TensorType((*stack, *shape), kind) for shape, kind in (*own, ((), int32))]

    def reference(xp: Any, a: Array, *others: Array, **params: Any) -> Sequence[Any]:
        arrays = (a, *others)
        stack, is_empty = a.shape[:-2], not a.size or bool(others and not others[0].size)
        try:
            if many and (is_empty or not one or (stack and max(a.shape[-2:]) <= _SMALL_SIDE)):
                return [*many(*arrays, **params), np.zeros(stack, np.int32)]
            if not (stack or is_empty):
                return (*routine(*arrays, **params), 0)[: len(names)]
        except np.linalg.LinAlgError:
            pass  # one by one, to find which
        made = all_types(BY_NUMPY[a.dtype], [x.shape for x in arrays], params)
        found = [np.zeros(shape, dtype.numpy) for shape, dtype in made]
        for index in () if is_empty else np.ndindex(stack):
            try:
                parts = routine(*[x[index] for x in arrays], **params)
            except np.linalg.LinAlgError:
                parts = [math.nan] * (len(found) - 1) + [1]
            for whole, part in zip(found, parts, strict=False):
                whole[index] = part
        return found

    def infer(*operands: Typed, **params: Any) -> list[TensorType]:
        return all_types(operands[0].dtype, [x.shape for x in operands], params)

    def batched(batch: Batch, a: Operand, *others: Operand, **params: Any) -> Any:
        if batch.has != (False, True) or types is not _like_b:
            return "stacks"
        # One factorization serves the right-hand sides of all samples.
        last = len(a.shape) - 1
        x, info = op(a, joined(others[0], last), **params)
        return parted(x, last, batch.size), info

    names = (*results.split(), "info")
    op = Primitive(
        name, reference=reference, infer=infer, vjp=vjp, results=names, batch=batched, direct=ALWAYS
    )
    allow_complex(op, analytic=analytic)
    return op


def _matrix(dtype: DType, m: int, n: int, **params: Any) -> list[tuple[Shape, DType]]:
    return [((m, n), dtype)]


def _like_b(dtype: DType, m: int, n: int, k: int, *_: int, **params: Any) -> Any:
    return [((m, k), dtype)]


def _without_gradient(name: str) -> Joint:
    def refuse() -> NoReturn:
        raise RuntimeError(f"{name} has no derivative. Detach its operands.")

    return Joint(refuse)


# Failures.


def _raise_if_any(xp: Any, info: Array, *, message: str) -> Any:
    if np.count_nonzero(info):
        first = np.flatnonzero(info)[0]
        raise LinAlgError(message.format(first, info.flat[first]))
    return ()


def _check_by_reduction(info: Operand, *, message: str) -> Any:
    if not (count := math.prod(info.shape)):
        return ()
    codes, places = reshape(info, shape=(count,)), iota.beside(info, size=count)
    first = smallest(where(ne(codes, 0), places, count), axes=(0,), keepdim=False)
    code = total(where(eq(places, first), codes, 0), axes=(0,), keepdim=False)
    return check(first < count, first, code, error=LinAlgError, message=message)


_require_zeros = Primitive(
    "require_success",
    reference=_raise_if_any,
    infer=lambda info, *, message: (),
    results=(),
    expand=_check_by_reduction,
    direct=ALWAYS,
    effect=True,
)


def require_success(name: str, info: Tensor, problem: str) -> None:
    """Raise `problem`, in which `{1}` stands for the first `info` that is not zero."""
    which = "(Batch element {0}): " if info._shape else ""
    _require_zeros(info, message=f"{name}: {which}{problem}")


# What the rules are written in.


def _mirror_lower(a: Tensor) -> Tensor:
    """The Hermitian matrix that has the lower triangle of `a`."""
    strict = a.tril(-1)
    return strict + strict.mH + _diagonal(a).real.diag_embed()


def _diagonal(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1)


def _row(vector: Tensor) -> Tensor:
    return vector.unsqueeze(-2)


def _left_divide(triangle: Tensor, b: Tensor, *, upper: bool, unit: bool = False) -> Tensor:
    return solve_triangular(triangle, b, upper=upper, unit=unit)[0]


def _right_divide(b: Tensor, triangle: Tensor, *, upper: bool) -> Tensor:
    return _left_divide(triangle.mT, b.mT, upper=not upper).mT


def _over_gaps(a: Tensor, values: Tensor, diagonal: Tensor | None) -> Tensor:
    """`a[i, j] / (values[j] - values[i])`, but for the diagonal, which is given."""
    places = iota.beside(a, size=a._shape[-1])
    on_diagonal = places.unsqueeze(1) == places
    gaps = where(on_diagonal, 1, _row(values) - values.unsqueeze(-1))
    return where(on_diagonal, 0 if diagonal is None else _row(diagonal).to(a.dtype), a / gaps)


def _or_zeros(grad: Tensor | None, like: Tensor) -> Tensor:
    return zeros(like, like) if grad is None else grad


def _sylvester(hermitian: Tensor, b: Tensor) -> Tensor:
    """`x` such that `hermitian @ x + x @ hermitian = b`."""
    values, vectors, _ = eigh(hermitian)
    sums = _row(values) + values.unsqueeze(-1)
    return vectors @ ((vectors.mH @ b @ vectors) / sums) @ vectors.mH


# Solving. The rules of analytic primitives are written for real numbers.


def _solve_vjp(grad: Tensor, a: Tensor, x: Tensor, needs: Needs) -> Grads:
    grad_b = solve(a.mT, grad)[0]
    return [-grad_b @ x.mT if needs[0] else None, grad_b]


#: `x` such that `a @ x = b`.
solve: Primitive = _primitive(
    "solve",
    "x",
    _like_b,
    Joint(_solve_vjp),
    one=lapack.solve,
    many=lambda a, b: [np.linalg.solve(a, b)],
    analytic=True,
)
inv = _primitive(
    "inv",
    "out",
    _matrix,
    lambda grad, out: -(out.mT @ grad @ out.mT),
    one=lapack.inv,
    many=lambda a: [np.linalg.inv(a)],
    analytic=True,
)


def _triangular_vjp(
    grad: Tensor, a: Tensor, x: Tensor, upper: bool, unit: bool, needs: Needs
) -> Grads:
    grad_b = _left_divide(a.mT, grad, upper=not upper, unit=unit)
    if not needs[0]:
        return [None, grad_b]
    grad_a = -grad_b @ x.mT
    return [grad_a.triu(int(unit)) if upper else grad_a.tril(-int(unit)), grad_b]


#: As `solve`, from one triangle of `a`. With `unit`, its diagonal is taken to be ones.
solve_triangular: Primitive = _primitive(
    "solve_triangular",
    "x",
    _like_b,
    Joint(_triangular_vjp),
    one=lapack.solve_triangular,
    many=lapack.substitute,
    analytic=True,
)


def _pinv_vjp(grad: Tensor, a: Tensor, out: Tensor) -> Tensor:
    """After Golub and Pereyra. It holds while the rank stays the same."""
    left, right = grad.mH @ (out @ out.mH), (out.mH @ out) @ grad.mH
    return left - a @ (out @ left) + right - (right @ out) @ a - out.mH @ grad @ out.mH


#: `pinv(a, atol, rtol)`, with a tolerance of shape `[..., 1]` for each matrix.
pinv = _primitive(
    "pinv",
    "out",
    lambda dtype, m, n, *_, hermitian: [((n, m), dtype)],
    (_pinv_vjp, None, None),
    many=lapack.pinv,
)


# Determinants.


def _cofactors_vjp(grad: Tensor, a: Tensor, out: Tensor) -> Tensor:
    turned = inv(a)[0].mT
    return (grad * out).sum((-2, -1), keepdim=True) * turned - out @ grad.mT @ turned


_cofactors = _primitive(
    "cofactors", "out", _matrix, _cofactors_vjp, many=lapack.cofactors, analytic=True
)
det = _primitive(
    "det",
    "out",
    lambda dtype, m, n: [((), dtype)],
    lambda grad, a: grad[..., None, None] * _cofactors(a)[0],
    many=lambda a: [np.linalg.det(a)],
    analytic=True,
)


def _slogdet_vjp(grads: Grads, a: Tensor, sign: Tensor) -> Tensor:
    grad = _or_zeros(grads[1], sign.real)
    if a.dtype.is_complex and grads[0] is not None:
        grad = grad + 1j * (grads[0] * sign.conj()).imag
    return grad[..., None, None] * inv(a)[0].mH


slogdet = _primitive(
    "slogdet",
    "sign logarithm",
    lambda dtype, m, n: [((), dtype), ((), dtype.to_real())],
    _slogdet_vjp,
    one=lapack.slogdet,
    many=np.linalg.slogdet,
)


# Triangular factors.


def _cholesky_vjp(grad: Tensor, lower: Tensor) -> Tensor:
    middle = _mirror_lower(lower.mH @ grad) * 0.5
    return _right_divide(_left_divide(lower.mH, middle, upper=True), lower, upper=False)


#: The `lower` triangle with `lower @ lower.mH = a`, from the lower triangle of `a`.
cholesky = _primitive(
    "cholesky", "lower", _matrix, _cholesky_vjp, one=lapack.cholesky, many=lapack.cholesky_of_stacks
)

#: The inverse of `a @ a.mH`, for a lower triangle `a`.
cholesky_inverse = _primitive(
    "cholesky_inverse",
    "out",
    _matrix,
    lambda grad, a, out: -(out @ (grad + grad.mH) @ out @ a.tril()),
    one=lapack.cholesky_inverse,
)

#: `a[row_order(pivots, size=m)]` is the product of the factors of `lu(a)`.
row_order = Primitive(
    "row_order",
    reference=lambda xp, pivots, *, size: lapack.row_order(pivots, size),
    infer=lambda pivots, *, size: TensorType((*pivots.shape[:-1], size), int64),
    batch="stacks",
    direct=ALWAYS,
)


def _lu_vjp(grad: Tensor, packed: Tensor, pivots: Tensor) -> Tensor:
    """The leading square is factored on its own, and the rest follows from it by a solve."""
    (m, n), k = packed._shape[-2:], pivots._shape[-1]
    square, grad_square = packed[..., :k, :k], grad[..., :k, :k]
    if n > k:
        rest = _left_divide(square.mT, grad[..., k:], upper=True, unit=True)
        grad_square = grad_square - (rest @ packed[..., k:].mT).tril(-1)
    else:
        rest = _right_divide(grad[..., k:, :], square.mT, upper=False)
        grad_square = grad_square - (packed[..., k:, :].mT @ rest).triu()
    grad_lower = grad_square.tril(-1)
    middle = (grad_lower + square.tril(-1).mT @ grad_lower).tril(-1)
    middle = middle + (grad_square.triu() @ square.triu().mT).triu()
    middle = _left_divide(square.mT, middle, upper=True, unit=True)
    grad_square = _right_divide(middle, square.mT, upper=False)
    swapped = concat(grad_square, rest, axis=grad.ndim - (1 if n > k else 2))
    return swapped.take_along_dim(row_order(pivots, size=m).argsort(-1).unsqueeze(-1), -2)


def _with_pivots(dtype: DType, m: int, n: int, **params: Any) -> list[tuple[Shape, DType]]:
    return [((m, n), dtype), ((min(m, n),), int32)]


#: Both factors in one matrix, and LAPACK's pivots, which count from one.
lu = _primitive("lu", "packed pivots", _with_pivots, _lu_vjp, one=lapack.lu, analytic=True)
ldl = _primitive(
    "ldl", "packed pivots", _with_pivots, _without_gradient("linalg.ldl_factor"), one=lapack.ldl
)
ldl_solve = _primitive(
    "ldl_solve", "x", _like_b, _without_gradient("linalg.ldl_solve"), one=lapack.ldl_solve
)


# Orthogonal factors.


def _qr_vjp(grads: Grads, q: Tensor, r: Tensor) -> Tensor:
    (m, k), n = q._shape[-2:], r._shape[-1]
    if k > n:
        raise RuntimeError(
            f"linalg.qr: the extra columns of Q for a {m} x {n} matrix are arbitrary, so they have "
            "no gradient. Use mode='reduced'."
        )
    grad_q, grad_r = _or_zeros(grads[0], q), _or_zeros(grads[1], r)
    if n == k:
        return _tall_qr_vjp(grad_q, grad_r, q, r)
    # The leading square of a wide matrix decides Q, and the rest of R is Q.mH times the rest of it.
    grad_q = grad_q + q @ r[..., k:] @ grad_r[..., k:].mH
    square = _tall_qr_vjp(grad_q, grad_r[..., :k], q, r[..., :k])
    return concat(square, q @ grad_r[..., k:], axis=q.ndim - 1)


def _tall_qr_vjp(grad_q: Tensor, grad_r: Tensor, q: Tensor, r: Tensor) -> Tensor:
    middle = _mirror_lower(r @ grad_r.mH - grad_q.mH @ q)
    return _right_divide(grad_q + q @ middle, r.mH, upper=False)


def _qr_types(dtype: DType, m: int, n: int, *, complete: bool) -> list[tuple[Shape, DType]]:
    k = m if complete else min(m, n)
    return [((m, k), dtype), ((k, n), dtype)]


#: Orthonormal columns `q` and an upper triangle `r` with `q @ r = a`; `q` is square if `complete`.
qr = _primitive(
    "qr",
    "q r",
    _qr_types,
    _qr_vjp,
    one=lapack.qr,
    many=lambda a, *, complete: np.linalg.qr(a, "complete" if complete else "reduced"),
)
geqrf = _primitive(
    "geqrf",
    "packed scales",
    lambda dtype, m, n: [((m, n), dtype), ((min(m, n),), dtype)],
    _without_gradient("geqrf"),
    one=lapack.reflectors,
)


def _polar_vjp(grad: Tensor, a: Tensor, u: Tensor) -> Tensor:
    """Unlike a way through the singular vectors, this holds for equal singular values too."""
    stretch, turn = u.mH @ a, u.mH @ grad
    stretch = (stretch + stretch.mH) / 2
    outside = solve(stretch.mT, (grad - u @ turn).mT)[0].mT
    return u @ _sylvester(stretch, turn - turn.mH) + outside


#: The nearest matrix with orthonormal columns.
polar = _primitive("polar", "u", _matrix, _polar_vjp, many=lapack.polar)


# Spectra.


def _eigh_vjp(grads: Grads, values: Tensor, vectors: Tensor) -> Tensor:
    if grads[1] is None:
        return (vectors * _row(_or_zeros(grads[0], values))) @ vectors.mH
    turn = vectors.mH @ grads[1]
    return vectors @ _over_gaps((turn - turn.mH) * 0.5, values, grads[0]) @ vectors.mH


#: Ascending `values` and columns of `vectors`. Only the lower triangle of `a` is read.
eigh: Primitive = _primitive(
    "eigh",
    "values vectors",
    lambda dtype, m, n: [((n,), dtype.to_real()), ((n, n), dtype)],
    _eigh_vjp,
    one=lapack.eigh,
    many=np.linalg.eigh,
)


def _eig_vjp(grads: Grads, values: Tensor, vectors: Tensor) -> Tensor:
    turn = vectors.mH @ _or_zeros(grads[1], vectors)
    # Each vector keeps a length of one.
    turn = turn - vectors.mH @ (vectors * _row(_diagonal(turn).real))
    if grads[1] is None:
        middle = _or_zeros(grads[0], values).diag_embed()
    else:
        middle = _over_gaps(turn, values.conj(), grads[0])
    return solve(vectors.mH, middle @ vectors.mH)[0]


eig = _primitive(
    "eig",
    "values vectors",
    lambda dtype, m, n: [((n,), dtype.to_complex()), ((n, n), dtype.to_complex())],
    _eig_vjp,
    many=np.linalg.eig,
)


def _svd_vjp(grads: Grads, u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
    """Singular vectors beyond the first `k` are arbitrary, and their gradients are left out."""
    k = s._shape[-1]
    u, v = u[..., :k], vh.mH[..., :k]
    if grads[0] is None and grads[2] is None:
        return (u * _row(_or_zeros(grads[1], s))) @ v.mH
    grad_u = zeros(u, u) if grads[0] is None else grads[0][..., :k]
    grad_v = zeros(v, v) if grads[2] is None else grads[2].mH[..., :k]
    turn_u, turn_v = u.mH @ grad_u, v.mH @ grad_v
    skew_u, skew_v = turn_u - turn_u.mH, turn_v - turn_v.mH
    middle = _over_gaps(skew_u * _row(s) + s.unsqueeze(-1) * skew_v, s * s, grads[1])
    if u.dtype.is_complex:  # the phase between the two vectors of a pair
        middle = middle + (_diagonal(skew_u) / (2 * s)).diag_embed()
    result = u @ middle @ v.mH
    # On the longer side, the vectors can also leave the space that they span.
    if u._shape[-2] > k and grads[0] is not None:
        result = result + ((grad_u - u @ turn_u) / _row(s)) @ v.mH
    if v._shape[-2] > k and grads[2] is not None:
        result = result + u @ ((grad_v - v @ turn_v) / _row(s)).mH
    return result


def _svd_types(dtype: DType, m: int, n: int, *, full: bool) -> list[tuple[Shape, DType]]:
    k = min(m, n)
    return [((m, m if full else k), dtype), ((k,), dtype.to_real()), ((n if full else k, n), dtype)]


#: `u @ diag(s) @ vh = a`, with `s` descending; `u` and `vh` are square if `full`.
svd = _primitive("svd", "u s vh", _svd_types, _svd_vjp, one=lapack.svd_of_one, many=lapack.svd)


def _values_alone(name: str, many: Routine, retype: Callable[[DType], DType]) -> Primitive:
    """For operands that need no gradient. The vectors, which the rules need, cost the most."""
    return _primitive(
        name, "values", lambda dtype, m, n: [((min(m, n),), retype(dtype))], None, many=many
    )


eigvalsh = _values_alone("eigvalsh", lambda a: [np.linalg.eigvalsh(a)], DType.to_real)
eigvals = _values_alone("eigvals", lambda a: [np.linalg.eigvals(a)], DType.to_complex)
svdvals = _values_alone("svdvals", lapack.singular_values, DType.to_real)


# Functions of matrices.


def _exponential_vjp(grad: Tensor, a: Tensor) -> Tensor:
    """The derivative in a direction is a corner of the exponential of a matrix twice the size."""
    n, last = a._shape[-1], a.ndim - 1
    # A large direction would cost the diagonal blocks their precision.
    size = grad.detach().norm(2, (-2, -1), keepdim=True).clamp(min=1)
    rows = concat(a.mT, grad / size, axis=last), concat(zeros(a, a), a.mT, axis=last)
    return exponential(concat(*rows, axis=last - 1))[0][..., :n, n:] * size


exponential: Primitive = _primitive(
    "matrix_exp", "out", _matrix, _exponential_vjp, many=lapack.exponential, analytic=True
)
square_root = _primitive(
    "matrix_sqrth",
    "out",
    _matrix,
    lambda grad, out: _sylvester(out, (grad + grad.mH) / 2),
    many=lapack.square_root,
)
