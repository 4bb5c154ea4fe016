from math import inf, nan

from tests.ops.harness import FLOATS, Bad, OpCase, Sample, X

PRECISE = FLOATS[:2]
GAPS = X(values=[[1.0, nan, 3, 2], [nan, 5, nan, 4]])

CASES = [
    OpCase("var_mean", [Sample(X(3, 4), 1), Sample(X(3, 4), correction=0)], dtypes=PRECISE),
    *(
        OpCase(name, [Sample(X(3, 4), 1), Sample(GAPS)], dtypes=PRECISE, order=1)
        for name in ("nansum", "nanmean")
    ),
    OpCase(
        "quantile",
        [Sample(X(3, 4), 0.3, 1), Sample(X(3, 40), X(2, low=0, high=1), keepdim=True)],
        dtypes=PRECISE,
        order=1,
        empty=False,
        bad=[Bad(Sample(X(3), 1.5), RuntimeError, r"quantile: expected q in \[0, 1\]")],
    ),
    OpCase("kthvalue", [Sample(X(3, 4), 2)], dtypes=PRECISE),
    OpCase("cummax", [Sample(X(3, 4), 1), Sample(GAPS, 1)], dtypes=PRECISE),
    OpCase(
        "logcumsumexp",
        [
            Sample(X(3, 5), 1),
            Sample(X(values=[-1000.0, -999, 0, 1000, -5], grad=False), 0),
            Sample(X(values=[-inf, -inf, 0, inf, inf], grad=False), 0),
        ],
        dtypes=PRECISE,
        order=1,
    ),
    OpCase(
        "isin",
        [Sample(X(3, 4), X(3)), Sample(X(3, 4, low=-50, high=50), X(40, low=-50, high=50))],
        dtypes=("int64", "float32"),
        order=0,
    ),
    OpCase("tensordot", [Sample(X(3, 4), X(4, 2), 1)], dtypes=PRECISE),
    OpCase(
        "kron",
        [Sample(X(3, 4), X(2, 2))],
        dtypes=PRECISE,
        sized=lambda n: Sample(X(n // 2, n // 2), X(2, 2)),
    ),
    OpCase(
        "cross",
        [Sample(X(4, 3), X(4, 3), 1), Sample(X(3, 1), X(3, 2), 0)],
        dtypes=PRECISE,
        sized=lambda n: Sample(X(n * n // 3, 3), X(n * n // 3, 3), 1),
        bad=[Bad(Sample(X(4), X(4), 0), RuntimeError, "cross: expected one rank, and size 3")],
    ),
]
