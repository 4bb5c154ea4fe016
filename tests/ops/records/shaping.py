from tests.ops.harness import Bad, DType, OpCase, Sample, X

M = X(3, 4)
CUBE = X(2, 3, 4)


def bad(match, *args, error=RuntimeError, **kwargs):
    return Bad(Sample(*args, **kwargs), error, match)


def attribute(name, *samples):
    return OpCase(name, samples, call=lambda library, x: getattr(x, name))


CASES = [
    OpCase(
        "reshape",
        [Sample(M, (-1,)), Sample(CUBE, (4, -1, 2)), Sample(X(), (1, 1)), Sample(X(1), ())],
        bad=[bad(r"\[5, -1\] is invalid for 12", M, (5, -1)), bad("invalid", M, (-1, -1))],
    ),
    OpCase("view", [Sample(M, 1, *M.shape), Sample(M, 2, -1)], sized=lambda n: Sample(X(n, n), -1)),
    OpCase("flatten", [Sample(M), Sample(CUBE, 1), Sample(CUBE, 0, -2), Sample(X())]),
    OpCase("ravel", [Sample(M)]),
    OpCase("unflatten", [Sample(M, 1, (-1, 1)), Sample(M, -1, (2, 2))]),
    OpCase(
        "squeeze",
        [Sample(X(1, 3, 4), 0), Sample(X(1, 3, 1)), Sample(X(1, 3, 1), (1, 2)), Sample(X(), 0)],
    ),
    OpCase("unsqueeze", [Sample(M, 1), Sample(M, -1)], bad=[bad("got 3", M, 3, error=IndexError)]),
    OpCase("transpose", [Sample(M, 0, 1), Sample(CUBE, -1, 0), Sample(X(), 0, -1)]),
    OpCase("swapaxes", [Sample(M, 0, 1)]),
    OpCase(
        "permute",
        [Sample(M, (1, 0)), Sample(CUBE, (2, 0, -2))],
        bad=[bad("no order of 2", M, (0, 0))],
    ),
    OpCase("movedim", [Sample(M, 0, 1), Sample(CUBE, (0, 2), (-1, 1))]),
    OpCase("t", [Sample(M), Sample(X(3))], bad=[bad("at most 2", CUBE)]),
    attribute("T", Sample(M)),
    attribute("mT", Sample(M), Sample(CUBE)),
    OpCase(
        "expand",
        [Sample(M, 2, -1, -1), Sample(X(3, 1), (3, 5)), Sample(X(), 2), Sample(X(1), 0)],
        bad=[bad(r"\[3, 4\] does not stretch to \[4, 3\]", M, 4, 3), bad("negative", M, -1, 3, 4)],
    ),
    OpCase("expand_as", [Sample(X(4), M)], empty=False),
    OpCase("view_as", [Sample(M, X(1, 3, 4))], empty=False),
    OpCase("broadcast_to", [Sample(X(4), (3, 4))], sized=lambda n: Sample(X(n), (n, n))),
    OpCase("broadcast_tensors", [Sample(M, X(4), X())]),
    OpCase("narrow", [Sample(M, 1, 1, 2), Sample(M, 0, -2, 2)], bad=[bad("size 4", M, 1, 3, 2)]),
    OpCase("select", [Sample(M, 1, -1)], bad=[bad("index 4", M, 1, 4, error=IndexError)]),
    OpCase(
        "split",
        [Sample(M, 3, 1), Sample(M, [1, 0, 2]), Sample(M, 9), Sample(X(0), 2)],
        sized=lambda n: Sample(X(n, n), n // 3 + 1, 1),
        bad=[bad("do not add up", M, [1, 1]), bad("pieces of 0", M, 0)],
    ),
    OpCase("chunk", [Sample(M, 2, 1), Sample(X(5), 4), Sample(X(0), 2)]),
    OpCase("unbind", [Sample(CUBE), Sample(M, -1)]),
    OpCase("diagonal", [Sample(M), Sample(M, 2), Sample(M, 9), Sample(CUBE, -1, 2, 0)]),
    OpCase("clone", [Sample(M)]),
    OpCase("contiguous", [Sample(M)], call=lambda library, x: x.t().contiguous()),
    OpCase(
        "to", [Sample(M, DType("float64")), Sample(M, DType("int32")), Sample(M, DType("bool"))]
    ),
    OpCase(
        "cat",
        [
            Sample([M, M], 1),
            Sample([M, X(0), X(1, 4), X(0, 4)]),
            Sample((X(2), X(3, dtype="int64"))),
        ],
        bad=[bad(r"tensor 1 has shape \[3, 5\]", [M, X(3, 5)]), bad("at least one", [])],
    ),
    OpCase(
        "stack",
        [Sample([M, M]), Sample([M, M, M], -1), Sample([X(), X()])],
        bad=[bad("equal shapes", [M, X(4, 3)]), bad("list of tensors", M, error=TypeError)],
    ),
    OpCase("hstack", [Sample([M, M]), Sample([X(2), X()])]),
    OpCase("vstack", [Sample([M, X(4)])]),
    OpCase("repeat", [Sample(M, 2, 1), Sample(X(3), (2, 0, 2))], bad=[bad("1 counts", M, 2)]),
    OpCase("tile", [Sample(M, (2,))]),
    OpCase("flip", [Sample(M, [1]), Sample(CUBE, (0, -1)), Sample(M, [])]),
    OpCase("roll", [Sample(M, 1, 1), Sample(M, -5), Sample(CUBE, (1, 7), (0, 2))]),
    *(OpCase(name, [Sample(M), Sample(CUBE, 1), Sample(M, -1)]) for name in ("tril", "triu")),
    OpCase("diag", [Sample(X(3)), Sample(X(3), -1), Sample(M, 1)], bad=[bad("a matrix", CUBE)]),
    OpCase("diag_embed", [Sample(X(3)), Sample(M, 1)]),
    OpCase(
        "meshgrid",
        [Sample(X(3), X(4), indexing="ij"), Sample([X(3), X(4), X()], indexing="xy")],
    ),
]
