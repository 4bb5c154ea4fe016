from math import inf, nan

import numpy as np

from tests.ops.harness import Bad, OpCase, Sample, X

AWKWARD = X(values=[1.0, nan, -0.0, inf, 0.0, 1.0, -inf, nan])


def distinct(*shape):
    """No ties, so that there is one right answer."""
    return X(values=np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape))


CASES = [
    OpCase(
        "sort",
        [
            Sample(X(3, 5), stable=True),
            Sample(X(3, 5), 0, True),
            Sample(AWKWARD, stable=True),
            Sample(AWKWARD, descending=True, stable=True),
            Sample(X()),
        ],
        bad=[Bad(Sample(X(3), 1), IndexError, "sort: expected a dimension")],
    ),
    OpCase(
        "argsort",
        [Sample(X(3, 5), descending=True, stable=True), Sample(X(2, 3, 4), 1), Sample(X())],
        order=0,
    ),
    OpCase(
        "topk",
        [
            Sample(distinct(3, 5), 2),
            Sample(X(5, 3), 4, 0, largest=False),
            Sample(X(values=[1.0, nan, 3.0]), 2),
            Sample(X(3), 0),
            Sample(X(), 1),
        ],
        dtypes=("float32", "float64", "bfloat16", "int64", "uint8"),
        sized=lambda n: Sample(distinct(n, n), 5),
        bad=[Bad(Sample(X(3), 4), RuntimeError, "4 elements .* size 3")],
    ),
    OpCase(
        "median",
        [
            Sample(distinct(3, 4), 1),
            Sample(X(5, 2), 0, keepdim=True),
            Sample(X(values=[[1.0, nan, 2.0], [3.0, 1.0, 2.0]]), 1),
            Sample(X(), 0),
        ],
        dtypes=("float32", "float64", "bfloat16", "int64", "uint8"),
        sized=lambda n: Sample(distinct(n, n), 1),
        bad=[Bad(Sample(X(3, 0), 1), IndexError, "no elements")],
    ),
    OpCase(
        "median:all",
        [
            Sample(X(3, 4)),
            Sample(X(values=[5, 1, 5, 5])),
            Sample(X(values=[1.0, nan])),
            Sample(X()),
        ],
        dtypes=("float32", "float64", "bfloat16", "int64", "uint8"),
        empty=False,
    ),
    OpCase(
        "unique",
        [
            Sample(X(3, 4)),
            Sample(X(4, 5, dtype="int64"), return_inverse=True, return_counts=True),
            Sample(X(9, 2, low=0, high=2, dtype="int32"), return_inverse=True, dim=0),
            Sample(X(2, 9, low=0, high=2, dtype="int32"), return_counts=True, dim=-1),
            Sample(X(), return_inverse=True),
        ],
        order=0,
        compiles=False,
    ),
]
