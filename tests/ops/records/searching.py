from math import inf, nan

import numpy as np

from tests.ops.harness import INTEGERS, Bad, DType, OpCase, Sample, X

STEPS = X(values=[0, 1, 1, 3])
ROWS = X(values=[[0, 1, 1, 3, 3], [1, 2, 2, 2, 4]])
TIES = X(values=[[1.0, 3, -inf, nan], [2, 4, inf, 0]])
NUMBERS = ("float32", "float64", *INTEGERS)


def ascending(n):
    return X(values=np.linspace(-4, 4, n))


def triangle(name):
    samples = [Sample(3, 4), Sample(4, 3, -1), Sample(2, 2, 5), Sample(0, 3)]
    return OpCase(
        name,
        [*samples, Sample(3, 3, 1, dtype=DType("int32"))],
        dtypes=("int64",),
        order=0,
        sized=lambda n: Sample(n, n),
        empty=False,
        bad=[Bad(Sample(-1, 2), RuntimeError, "cannot be negative")],
    )


CASES = [
    triangle("tril_indices"),
    triangle("triu_indices"),
    OpCase(
        "searchsorted",
        [
            Sample(STEPS, X(3, 4)),
            Sample(ROWS, TIES),
            Sample(ROWS, TIES, right=True, out_int32=True),
            Sample(STEPS, 1, side="right"),
            Sample(X(values=[0, 1, 2], dtype="int64"), 1.5),
            Sample(X(0), X(2)),
        ],
        dtypes=NUMBERS,
        order=0,
        sized=lambda n: Sample(ascending(n), X(n, n)),
        bad=[
            Bad(Sample(ROWS, X(3, 2)), RuntimeError, r"\[2, 5\] and \[3, 2\]"),
            Bad(Sample(STEPS, 1, side="left", right=True), RuntimeError, "in agreement"),
        ],
    ),
    OpCase(
        "bucketize",
        [Sample(X(3, 4), STEPS), Sample(TIES, STEPS, right=True), Sample(1, STEPS)],
        dtypes=NUMBERS,
        order=0,
        sized=lambda n: Sample(X(n, n), ascending(n)),
        bad=[Bad(Sample(TIES, ROWS), RuntimeError, "a vector of boundaries")],
    ),
    OpCase(
        "bincount",
        [
            Sample(X(9, low=0)),
            Sample(X(9, low=0), X(9, dtype="float32"), 7),
            Sample(X(9, low=0), X(9)),
            Sample(X(0), minlength=2),
        ],
        dtypes=INTEGERS,
        order=0,
        compiles=False,
        sized=lambda n: Sample(X(n * n, low=0, high=n)),
        bad=[
            Bad(Sample(X(3)), RuntimeError, "expected integers"),
            Bad(Sample(X(values=[1, -2])), RuntimeError, "but got -2", dtype="int64"),
            Bad(Sample(X(3, low=0), X(2)), RuntimeError, r"shape \[3\]", dtype="int64"),
        ],
    ),
]
