from tests.ops.harness import Bad, OpCase, Sample, X

CASES = [
    OpCase(
        "matmul",
        [
            Sample(X(3, 4), X(4, 5)),
            Sample(X(4), X(4)),
            Sample(X(4), X(2, 4, 5)),
            Sample(X(2, 3, 4), X(4)),
            Sample(X(2, 3, 4), X(4, 5)),
            Sample(X(3, 4), X(2, 4, 5)),
            Sample(X(2, 1, 3, 4), X(3, 4, 5)),
            Sample(X(3, 0), X(0, 5)),
        ],
        bad=[
            Bad(Sample(X(3, 4), X(5, 6)), RuntimeError, r"\[3, 4\] and \[5, 6\] cannot be"),
            Bad(Sample(X(2, 3, 4), X(3, 4, 5)), RuntimeError, "do not broadcast"),
            Bad(Sample(X(3), X(3, dtype="float64")), RuntimeError, "float32 and float64"),
        ],
    ),
    OpCase(
        "mm",
        [Sample(X(3, 4), X(4, 5))],
        bad=[Bad(Sample(X(4), X(4, 5)), RuntimeError, "expected 2 and 2 dimensions")],
    ),
    OpCase(
        "bmm",
        [Sample(X(2, 3, 4), X(2, 4, 5))],
        sized=lambda n: Sample(X(4, n // 2, n // 2), X(4, n // 2, n // 2)),
        bad=[Bad(Sample(X(1, 3, 4), X(2, 4, 5)), RuntimeError, "1 does not match 2")],
    ),
    OpCase(
        "baddbmm",
        [Sample(bias, X(2, 3, 4), X(2, 4, 5), alpha=2) for bias in (X(2, 3, 5), X(5))],
        sized=lambda n: Sample(*(X(4, n // 2, n // 2) for _ in range(3))),
    ),
    OpCase("mv", [Sample(X(3, 4), X(4))]),
    OpCase("dot", [Sample(X(4), X(4))], sized=lambda n: Sample(X(n * n, low=0), X(n * n, low=0))),
    OpCase("outer", [Sample(X(3), X(4))]),
    OpCase(
        "addmm",
        [
            *(Sample(bias, X(3, 4), X(4, 5)) for bias in (X(3, 5), X(5))),
            Sample(X(3, 5), X(3, 4), X(4, 5), beta=0.5, alpha=2),
        ],
    ),
]
