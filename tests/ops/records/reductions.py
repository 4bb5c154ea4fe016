from math import inf, nan

from tests.ops.harness import FLOATS, Bad, DType, OpCase, Sample, X

BAD_DIM = Bad(Sample(X(3, 4), 2), IndexError, r"dimension in \[-2, 1\], but got 2")
TWICE = Bad(Sample(X(3, 4), (1, -1)), RuntimeError, "appears twice")
INTEGER = Bad(Sample(X(3, 4), 1), RuntimeError, "floating dtype, but got int64", "int64")
NO_ELEMENTS = Bad(Sample(X(3, 0), 1), (RuntimeError, IndexError), "no elements")

ONE_DIM = [Sample(X(3, 4), 1), Sample(X(2, 3, 4), -2), Sample(X(), 0)]
KEPT = Sample(X(3, 4), dim=0, keepdim=True)
WHOLE = Sample(X(3, 4))
MANY_DIMS = [*ONE_DIM, KEPT, Sample(X(2, 3, 4), (2, 0))]
TIES = Sample(X(values=[[5.0, 5, 1], [1, 1, 5]]), 1)
WITH_NAN = Sample(X(values=[[1, nan, 3, nan], [-inf, -inf, -inf, -inf]], grad=False), 1)
ZEROS = Sample(X(values=[[2.0, 0, 3, 4], [0, 2, 0, 3], [0, 0, 0, 2]]), 1)
HUGE = Sample(X(values=[[1000.0, 1001, -inf], [-1000, -1001, -1002]]), 1)


def near_one(n):
    return Sample(X(n, n, low=0.99, high=1.01), 1)


def down_columns(name, **options):
    return OpCase(f"{name}:columns", [Sample(X(3, 4), 0)], **options)


def whole(name, **options):
    return OpCase(f"{name}:whole", [WHOLE], **options)


CASES = [
    OpCase(
        "sum",
        [*MANY_DIMS, Sample(X(3, 4), axis=1), Sample(X(3, 4), dtype=DType("float64"))],
        bad=[BAD_DIM, TWICE],
    ),
    OpCase("mean", MANY_DIMS, bad=[BAD_DIM, INTEGER]),
    OpCase("prod", [*ONE_DIM, KEPT, WHOLE, ZEROS], sized=near_one, bad=[BAD_DIM]),
    *(OpCase(name, [*MANY_DIMS, TIES, WITH_NAN], bad=[NO_ELEMENTS]) for name in ("amax", "amin")),
    *(
        OpCase(name, [*ONE_DIM, KEPT, TIES, WITH_NAN, Sample(X(3), X(3))], bad=[NO_ELEMENTS])
        for name in ("max", "min")
    ),
    *(
        OpCase(name, [*ONE_DIM, WHOLE, TIES, WITH_NAN], order=0, bad=[BAD_DIM, NO_ELEMENTS])
        for name in ("argmax", "argmin")
    ),
    *(
        OpCase(name, [*MANY_DIMS, ZEROS, Sample(X(0, 2)), Sample(X(3), ())], order=0)
        for name in ("all", "any")
    ),
    OpCase("count_nonzero", [Sample(X(3, 4), 1), ZEROS], order=0),
    *(
        OpCase(
            name,
            [
                Sample(X(3, 4), 1),
                Sample(X(3, 4), False),
                Sample(X(2, 3, 4), (0, 2), keepdim=True, correction=2),
                Sample(X(3, 4), 0, unbiased=False),
            ],
            bad=[BAD_DIM, INTEGER],
        )
        for name in ("var", "std")
    ),
    OpCase(
        "norm",
        [
            Sample(X(3, 4), dim=1),
            *(Sample(X(3, 4), p, 0) for p in (1, 3, 0.5, inf, -inf)),
            Sample(X(3, 4), 0),
            Sample(X(2, 3, 4), "fro", (1, 2), True),
        ],
        bad=[Bad(Sample(X(3), "nuc"), RuntimeError, "'nuc' needs two")],
    ),
    OpCase("logsumexp", [*MANY_DIMS, WITH_NAN, Sample(X(2, 0), 1)], bad=[BAD_DIM]),
    *(
        OpCase(name, [*ONE_DIM, HUGE, Sample(X(4), 0, DType("float64"))], bad=[BAD_DIM, INTEGER])
        for name in ("softmax", "log_softmax")
    ),
    OpCase("cumsum", ONE_DIM, bad=[BAD_DIM]),
    OpCase("cumprod", [*ONE_DIM, ZEROS], sized=near_one, bad=[BAD_DIM]),
    OpCase("diff", [WHOLE, Sample(X(3, 4), 2, 0), Sample(X(2), 3)]),
    OpCase("trace", [WHOLE]),
    *(down_columns(name) for name in ("sum", "max", "cumsum")),
    *(down_columns(name, dtypes=FLOATS) for name in ("var", "softmax")),
    *(whole(name) for name in ("sum", "mean", "max", "norm")),
    *(
        OpCase(
            name,
            [Sample(X(3, 4), X(3, 4)), Sample(X(values=[1.0, 2]), X(values=[1.0, 2]))],
            order=0,
            compiles=False,
        )
        for name in ("equal", "allclose")
    ),
]
