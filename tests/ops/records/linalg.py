from math import inf, nan

import numpy as np

import treadle as td
from tests.ops.harness import Bad, OpCase, Sample, X

LAPACK = ("float32", "float64")
SINGULAR = X(values=[[1.0, 2.0], [2.0, 4.0]])
LinAlgError = td.linalg.LinAlgError


def matrices(*shape, symmetric=False):
    """Matrices whose singular values are spread evenly over [1, 3], so float32 can be compared."""
    *batch, m, n = shape
    rng, k = np.random.default_rng(0), min(m, n)
    u, v = (np.linalg.qr(rng.normal(size=(*batch, size, k)))[0] for size in (m, n))
    a = u * np.linspace(1, 3, k) @ (u if symmetric else v).mT
    return X(values=(a + a.mT) / 2 if symmetric else a)


def positive(*shape):
    return matrices(*shape, symmetric=True)


def triangles(*shape):
    return X(values=np.linalg.cholesky(positive(*shape).values))


def weighted(vectors):
    """Something that depends on every column, but not on their signs."""
    return vectors * vectors[..., :1, :]


def eigh(library, a, **options):
    values, vectors = library.linalg.eigh(a, **options)
    return values, weighted(vectors)


def svd(library, a, full_matrices):
    u, s, vh = library.linalg.svd(a, full_matrices)
    k = s.shape[-1]
    return s, u[..., :k] * vh[..., None, :k, 0], vh[..., :k, :] * u[..., 0, :k, None]


CASES = [
    OpCase(
        "einsum",
        [
            Sample("ij,jk->ik", X(3, 4), X(4, 5)),
            Sample("bhqd, bhkd -> bqhk", X(2, 3, 4, 5), X(2, 3, 6, 5)),
            Sample("...ij,...j", X(2, 1, 3, 4), X(5, 4)),
            Sample("i...,...->i", X(3, 2), X(2)),
            Sample("ij,ij->ij", X(3, 1), X(1, 4)),
            Sample("ij,jk", X(3, 1), X(4, 2)),
            Sample("i,j->ji", X(3), X(4)),
            Sample("bn,anm,bm->ba", X(2, 5), X(3, 5, 4), X(2, 4)),
            Sample("iji,k->j", [X(3, 2, 3), X(4)]),
            Sample("ii", X(3, 3)),
            Sample("iii->i", X(2, 2, 2)),
            Sample("bA", X(2, 3)),
            Sample(",i", X(), X(3)),
            Sample(X(3, 4), [0, 1], X(4, 5), [1, 2], [2, 0]),
        ],
        empty=False,
        bad=[
            Bad(Sample("ij,jk", X(3, 4), X(5, 6)), RuntimeError, "'j' has size 5 .* size 4"),
            Bad(Sample("ii", X(3, 1)), RuntimeError, "'i' has size 1 .* size 3"),
            Bad(Sample("ij", X(3)), RuntimeError, r"'ij' does not fit .* \[3\]"),
            Bad(Sample("i,j", X(3)), RuntimeError, "2 terms for 1 operands"),
            Bad(Sample("i->j", X(3)), RuntimeError, "label 'j'"),
            Bad(Sample("i->ii", X(3)), RuntimeError, "label 'i'"),
            Bad(Sample("i1", X(3, 3)), RuntimeError, "expected letters"),
        ],
    ),
    OpCase(
        "cdist",
        [
            Sample(X(4, 3), X(5, 3)),
            Sample(X(2, 1, 4, 3), X(3, 5, 3), p=1),
            Sample(X(4, 3), X(5, 3), p=3),
            Sample(X(4, 3), X(5, 3), p=inf),
            Sample(X(2, 30, 3), X(5, 3)),
        ],
        dtypes=LAPACK,
        order=1,  # PyTorch has no second derivative; test_linalg.py checks ours
        sized=lambda n: Sample(X(n, 16), X(n, 16)),
        bad=[
            Bad(Sample(X(4, 3), X(5, 2)), RuntimeError, r"\[4, 3\] and \[5, 2\]"),
            Bad(Sample(X(4, 3), X(5, 3), p=-1), RuntimeError, "p >= 0"),
        ],
    ),
    OpCase(
        "linalg.norm",
        [
            Sample(X(3, 4)),
            Sample(X(4), 3),
            Sample(X(3, 4), 1, dim=0, keepdim=True),
            Sample(X(3, 4), "fro"),
            *(Sample(matrices(3, 4), order) for order in ("nuc", 2, -2, 1, -1, inf, -inf)),
            Sample(X(2, 3, 4), inf, dim=(2, 0), keepdim=True),
        ],
        bad=[
            Bad(Sample(X(2, 3, 4), 2), RuntimeError, r"dimensions \[0, 1, 2\]"),
            Bad(Sample(X(3, 4), 3), RuntimeError, "but got 3"),
            Bad(Sample(X(3), "fro"), RuntimeError, "'fro' cannot be taken"),
        ],
    ),
    OpCase(
        "linalg.solve",
        [
            Sample(matrices(2, 3, 3), X(2, 3, 4)),
            Sample(matrices(3, 3), X(3)),
            Sample(matrices(2, 3, 3), X(2, 3)),
            Sample(matrices(2, 3, 3), X(3)),
            Sample(matrices(3, 3), X(2, 3, 4)),
            Sample(matrices(2, 1, 3, 3), X(4, 3, 2)),
            Sample(matrices(3, 3), X(2, 3), left=False),
        ],
        dtypes=LAPACK,
        sized=lambda n: Sample(matrices(n, n), X(n, n)),
        bad=[
            Bad(Sample(SINGULAR, X(2)), LinAlgError, "linalg.solve: the input matrix is singular"),
            Bad(Sample(X(3, 3), X(4)), RuntimeError, r"\[3, 3\] and \[4, 1\]"),
            Bad(Sample(X(3, 3), X(3, dtype="float64")), RuntimeError, "float32 and float64"),
        ],
    ),
    OpCase(
        "linalg.inv",
        [Sample(matrices(2, 3, 3)), Sample(matrices(1, 1))],
        dtypes=LAPACK,
        sized=lambda n: Sample(matrices(n, n)),
        bad=[
            Bad(Sample(SINGULAR), LinAlgError, "singular"),
            Bad(Sample(X(values=[[[1.0]], [[0.0]]])), LinAlgError, r"\(Batch element 1\)"),
            Bad(Sample(X(3, 4)), RuntimeError, "square matrices"),
            Bad(Sample(X(3, 3)), RuntimeError, "got float16", dtype="float16"),
        ],
    ),
    OpCase(
        "linalg.cholesky",
        [Sample(positive(2, 4, 4)), Sample(positive(3, 3), upper=True)],
        dtypes=LAPACK,
        sized=lambda n: Sample(positive(n, n)),
        bad=[
            Bad(Sample(X(values=np.diag([1, 1, -1, 1]))), LinAlgError, "minor of order 3"),
            Bad(Sample(X(values=[[nan]])), LinAlgError, "not positive-definite"),
        ],
    ),
    OpCase(
        "cholesky_solve",
        [Sample(X(2, 4, 3), triangles(2, 4, 4)), Sample(X(2, 3, 1), triangles(3, 3))],
        call=lambda library, b, a: library.cholesky_solve(b, a.tril()),
        dtypes=LAPACK,
        sized=lambda n: Sample(X(n, n), triangles(n, n)),
    ),
    OpCase(
        "linalg.solve_triangular",
        [
            Sample(triangles(2, 4, 4), X(2, 4, 3), upper=False),
            Sample(matrices(3, 3), X(2, 3), upper=True, left=False, unitriangular=True),
        ],
        dtypes=LAPACK,
        sized=lambda n: Sample(triangles(n, n), X(n, n), upper=False),
    ),
    OpCase(
        "linalg.lu_factor",
        [Sample(matrices(2, 4, 4)), Sample(matrices(5, 3)), Sample(matrices(3, 5))],
        dtypes=LAPACK,
        sized=lambda n: Sample(positive(n, n)),
        bad=[Bad(Sample(SINGULAR), LinAlgError, "pivot 2 is zero")],
    ),
    OpCase(
        "linalg.slogdet",
        [Sample(matrices(2, 3, 3))],
        dtypes=LAPACK,
        sized=lambda n: Sample(matrices(n, n)),
    ),
    OpCase(
        "linalg.qr",
        [
            Sample(matrices(2, 5, 3)),
            Sample(matrices(3, 3)),
            Sample(matrices(3, 5)),
            Sample(matrices(3, 5), "complete"),
        ],
        dtypes=LAPACK,
        sized=lambda n: Sample(matrices(n, n)),
        bad=[Bad(Sample(X(3, 3), "full"), RuntimeError, "'full'")],
    ),
    OpCase(
        "linalg.eigh",
        [Sample(positive(2, 4, 4)), Sample(matrices(3, 3), UPLO="U")],
        call=eigh,
        dtypes=LAPACK,
        sized=False,
    ),
    OpCase(
        "linalg.eigh:values",
        [Sample(positive(4, 4))],
        call=lambda library, a: library.linalg.eigh(a).eigenvalues,
        dtypes=LAPACK,
        sized=lambda n: Sample(X(values=positive(n, n).values, grad=False)),
        empty=False,
    ),
    OpCase(
        "linalg.svd",
        [
            Sample(matrices(2, 5, 3), False),
            Sample(matrices(3, 5), False),
            Sample(matrices(3, 3), True),
            Sample(matrices(5, 3), True),
        ],
        call=svd,
        dtypes=LAPACK,
        sized=False,
        bad=[Bad(Sample(X(values=[[1.0, inf]]), True), LinAlgError, "not finite")],
    ),
    OpCase(
        "linalg.svd:values",
        [Sample(matrices(5, 3))],
        call=lambda library, a: library.linalg.svd(a).S,
        dtypes=LAPACK,
        sized=lambda n: Sample(X(values=matrices(n, n).values, grad=False)),
        empty=False,
    ),
]
