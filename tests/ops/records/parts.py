"""Windows, strides, segments, and copies in which a part is replaced."""

from tests.ops.harness import FLOATS, Bad, OpCase, Sample, X


def below(size, *shape):
    return X(*shape, low=0, high=size, dtype="int64")


def reducing(reduce):
    def call(library, x, index, source, **options):
        return x.scatter_reduce(0, index.unsqueeze(1).expand_as(source), source, reduce, **options)

    zeros = X(values=[[0.0, 2], [0, 3], [4, 0], [5, 2]])
    return OpCase(
        f"scatter_reduce:{reduce}",
        [
            Sample(X(3, 4), below(3, 5), X(5, 4), include_self=False),
            Sample(X(3, 4), below(3, 5), X(5, 2)),
            Sample(X(3, 2), X(values=[0, 0, 2, 2], dtype="int64"), zeros),
        ],
        call=call,
        order=1 if reduce == "prod" else 2,
        dtypes=("float32", "float64", "int64"),
        sized=lambda n: Sample(X(n, n), below(n, n), X(n, n), include_self=False),
        empty=False,
        bad=[Bad(Sample(X(3, 4), X(values=[3], dtype="int64"), X(1, 4)), IndexError, "index 3")],
    )


def through_windows(library, x, size, step):
    x = x.clone()
    x.unfold(1, size, step).mul_(2)
    return x


CASES = [
    *map(reducing, ("sum", "mean", "prod", "amax", "amin")),
    OpCase(
        "index_reduce",
        [Sample(X(3, 4), 1, below(4, 6), X(3, 6), "amax")],
        dtypes=FLOATS[:2],
        sized=lambda n: Sample(X(n, n), 0, below(n, n), X(n, n), "amax"),
        bad=[Bad(Sample(X(3), 0, below(3, 2), X(2), "max"), RuntimeError, "expected reduce in")],
    ),
    OpCase(
        "unfold",
        [Sample(X(3, 7), 1, 3, 2), Sample(X(7, 3), 0, 2, 3), Sample(X(), 0, 1, 1)],
        bad=[Bad(Sample(X(3), 0, 4, 1), RuntimeError, r"unfold: expected a size in \[0, 3\]")],
    ),
    OpCase(
        "unfold:written",
        [Sample(X(3, 7), 2, 3)],
        call=through_windows,
        dtypes=FLOATS[:2],
        sized=False,
        bad=[Bad(Sample(X(3, 7), 3, 2), RuntimeError, "several elements share one place")],
    ),
    OpCase(
        "as_strided",
        [Sample(X(3, 4), (2, 3), (2, 1), 5), Sample(X(3, 4), (2, 2), (0, 5))],
        call=lambda library, x, *layout: x.contiguous()[1:].as_strided(*layout),
        dtypes=FLOATS[:2],
        sized=lambda n: Sample(X(n, n), (n - 1, n - 1), (1, n)),
        empty=False,
        bad=[
            Bad(Sample(X(3, 4), (3, 3), (3, 1)), RuntimeError, "leave the 12 elements"),
            Bad(Sample(X(3, 4), (2,), (-1,)), RuntimeError, "cannot be negative"),
        ],
    ),
    OpCase("tensor_split", [Sample(X(3, 7), 3, 1), Sample(X(5), [1, 4, 2])], dtypes=FLOATS[:2]),
    OpCase(
        "slice_scatter",
        [Sample(X(3, 5), X(3, 2), 1, 1, None, 2)],
        dtypes=FLOATS[:2],
        sized=lambda n: Sample(X(n, n), X(n // 2, n), 0, 0, n // 2),
        bad=[Bad(Sample(X(4), X(3), 0, 2), RuntimeError, r"a source of shape \[2\]")],
    ),
    OpCase(
        "index_put",
        [Sample(X(3, 4), (below(3, 5),), X(5, 4), True), Sample(X(3), (below(3, 1),), X(1))],
        dtypes=FLOATS[:2],
        sized=lambda n: Sample(X(n, n), (below(n, n),), X(n, n), True),
        empty=False,
    ),
    OpCase(
        "index_fill",
        [Sample(X(3, 4), 1, below(4, 2), 2.0), Sample(X(3, 4), 0, below(3, 5), X())],
        dtypes=FLOATS[:2],
    ),
    OpCase(
        "masked_scatter",
        [Sample(X(3, 4), X(3, 4, dtype="bool"), X(3, 4))],
        dtypes=FLOATS[:2],
        bad=[Bad(Sample(X(3), X(3, low=1, dtype="bool"), X(2)), RuntimeError, "asks for 3")],
    ),
]
