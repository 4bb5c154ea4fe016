import numpy as np

from tests.ops.harness import Bad, OpCase, Sample, X

ALL_OF_IT = slice(None)


def at(*values):
    return X(values=list(values), dtype="int64")


def below(size, *shape):
    return X(*shape, low=0, high=size, dtype="int64")


def shuffled(*shape):
    """Positions that occur once in each row."""
    order = np.random.default_rng(0).random(shape).argsort()
    return X(values=order, dtype="int64")


def mask(*shape):
    return X(*shape, dtype="bool")


def get(library, x, key):
    return x[key]


def assign(library, x, key, value):
    x = x.clone()
    x[key] = value
    return x


CASES = [
    OpCase(
        "getitem:basic",
        [
            Sample(X(3, 4), (ALL_OF_IT, slice(1, None, 2))),
            Sample(X(3, 4), -1),
            Sample(X(3, 4), slice(-9, 2)),
            Sample(X(2, 3, 4), (None, ..., np.int64(1), None)),
            Sample(X(3, 4), slice(2, 1)),
            Sample(X(), ...),
        ],
        call=get,
        bad=[
            Bad(Sample(X(3, 4), (0, 4)), IndexError, "index 4 .* dimension 1 with size 4"),
            Bad(Sample(X(3), -4), IndexError, "index -4 .* size 3"),
            Bad(Sample(X(3), (0, 0)), IndexError, r"2 indices .* shape \[3\]"),
            Bad(Sample(X(), 0), IndexError, r"1 indices .* shape \[\]"),
            Bad(Sample(X(3), slice(None, None, -1)), ValueError, "flip"),
            Bad(Sample(X(3), 1.0), IndexError, "got float"),
        ],
    ),
    OpCase(
        "getitem:rows",
        [
            Sample(X(3, 4), at(2, 2, 0, -1)),
            Sample(X(3, 4), below(3, 2, 5)),
            Sample(X(3, 4), [1, 0]),
            Sample(X(3, 4), []),
            Sample(X(3, 4), X(values=[1, 0], dtype="int32")),
            Sample(X(3, 4), X(values=1, dtype="int64")),
        ],
        call=get,
        sized=lambda n: Sample(X(n, n), below(n, n)),
        bad=[
            Bad(Sample(X(3, 4), at(0, 3)), IndexError, "index 3 .* dimension 0 with size 3"),
            Bad(Sample(X(3, 4), at(0, -4)), IndexError, "index -4 .* size 3"),
            Bad(Sample(X(3), X(2)), IndexError, "a tensor of float32"),
        ],
    ),
    OpCase(
        "getitem:points",
        [
            Sample(X(3, 4), (at(0, 2, 2), at(1, -1, 3))),
            Sample(X(3, 4, 5), (below(3, 2, 1), ALL_OF_IT, below(5, 6))),
            Sample(X(3, 4, 5), (0, ALL_OF_IT, at(1, 2))),
            Sample(X(2, 3, 4, 5), (..., at(1, 0), at(2, 2), None)),
        ],
        call=get,
        sized=lambda n: Sample(X(n, n), (below(n, n * n), below(n, n * n))),
        bad=[Bad(Sample(X(3, 4), (at(0, 1), at(0, 1, 2))), IndexError, "do not broadcast")],
    ),
    OpCase(
        "getitem:mask",
        [
            Sample(X(3, 4), mask(3, 4)),
            Sample(X(5, 4), mask(5)),
            Sample(X(2, 3, 4), (ALL_OF_IT, mask(3, 4))),
            Sample(X(3, 4), ([True, False, True], at(1, 3))),
            Sample(X(3), X(values=False, dtype="bool")),
        ],
        call=get,
        compiles=False,
        bad=[Bad(Sample(X(3, 4), mask(4)), IndexError, r"mask of shape \[4\] .* \[3, 4\]")],
    ),
    OpCase(
        "setitem:basic",
        [
            Sample(X(3, 4), (ALL_OF_IT, slice(1, None, 2)), X(3, 1)),
            Sample(X(3, 4), 1, X(1, 1, 4)),
            Sample(X(3, 4), (..., 0), 2.5),
            Sample(X(3, 4), 0, X(4, dtype="int32")),
        ],
        call=assign,
        sized=lambda n: Sample(X(n, n), slice(1, None), X(n - 1, n)),
        bad=[Bad(Sample(X(3, 4), 0, X(2, 4)), RuntimeError, r"\[2, 4\] does not stretch")],
    ),
    OpCase(
        "setitem:rows",
        [
            Sample(X(3, 4), at(2, 0), X(2, 4)),
            Sample(X(3, 4), (ALL_OF_IT, at(-1, 0)), X(2)),
            Sample(X(3, 4, 5), (at(0, 2), slice(1, 3), at(4, 1)), X(2, 1)),
            Sample(X(3, 4), [0, 0], 7),
        ],
        call=assign,
        sized=lambda n: Sample(X(n, n), shuffled(n), X(n, n)),
        bad=[
            Bad(Sample(X(3, 4), at(0, 5), 1), IndexError, "index 5 .* size 3"),
            Bad(Sample(X(3, 4), at(0, 1), X(3, 4)), RuntimeError, r"\[3, 4\] .* \[2, 4\]"),
            Bad(Sample(X(3), at(0, 1), X(2, dtype="float64")), RuntimeError, "got float64"),
        ],
    ),
    OpCase(
        "setitem:mask",
        [
            Sample(X(3, 4), mask(3, 4), 1),
            Sample(X(5, 4), mask(5), X(4)),
            Sample(X(3, 5), (ALL_OF_IT, mask(5)), X(3, 1)),
            Sample(X(3, 4), (1, mask(4)), X()),
        ],
        call=assign,
    ),
    OpCase(
        "index_select",
        [Sample(X(3, 4), 1, at(3, 0, 3)), Sample(X(3, 4), 0, at(1)), Sample(X(), 0, at(0))],
        sized=lambda n: Sample(X(n, n), 0, below(n, n)),
        bad=[
            Bad(Sample(X(3), 0, at(-1)), IndexError, "index_select: index -1 .* size 3"),
            Bad(Sample(X(3), 0, below(3, 2, 2)), IndexError, "expected a vector"),
            Bad(Sample(X(3), 0, X(2)), RuntimeError, "got float32"),
        ],
    ),
    OpCase(
        "masked_select", [Sample(X(3, 4), mask(3, 4)), Sample(X(4), mask(3, 1))], compiles=False
    ),
    OpCase(
        "nonzero",
        [
            Sample(X(3, 4, low=-1, high=2, dtype="int64")),
            Sample(X(values=[0.0, np.nan, -0.0, 2.0])),
            Sample(mask(2, 3, 4), as_tuple=True),
            Sample(X()),
            Sample(X(), as_tuple=True),
        ],
        order=0,
        compiles=False,
    ),
    OpCase(
        "repeat_interleave",
        [
            Sample(X(3, 4), 2, 0),
            Sample(X(3, 4), 3),
            Sample(X(3, 4), 0, -1),
            Sample(X(3, 4), at(2, 0, 1), dim=0, output_size=3),
        ],
        bad=[
            Bad(Sample(X(3), -1), RuntimeError, "negative, but got -1"),
            Bad(Sample(X(2), at(1, -1)), RuntimeError, "negative, but got -1"),
            Bad(Sample(X(3), at(1, 2)), RuntimeError, "2 repeats for 3 elements"),
            Bad(Sample(X(2), at(1, 2), output_size=4), RuntimeError, "add up to 3, but .* 4"),
        ],
    ),
    OpCase(
        "repeat_interleave:counts",
        [Sample(X(3, 4), at(1, 0, 3, 2), 1), Sample(X(3), at(2)), Sample(at(2, 0, 1))],
        sized=lambda n: Sample(X(n, n), below(3, n), 0),
        compiles=False,
    ),
    OpCase(
        "gather",
        [
            Sample(X(3, 4), 1, below(4, 3, 6)),
            Sample(X(3, 4), 0, below(3, 5, 2)),
            Sample(X(2, 3, 4), -2, below(3, 1, 2, 4)),
            Sample(X(), 0, X(values=0, dtype="int64")),
        ],
        sized=lambda n: Sample(X(n, n), 1, below(n, n, n)),
        bad=[
            Bad(Sample(X(3), 0, at(1, 3)), IndexError, "gather: index 3 .* size 3"),
            Bad(Sample(X(3), 0, at(-1)), IndexError, "index -1"),
            Bad(Sample(X(3, 4), 1, below(4, 5, 1)), RuntimeError, r"\[5, 1\] .* \[3, 4\]"),
        ],
    ),
    OpCase(
        "take_along_dim",
        [Sample(X(3, 4), below(4, 3, 2), 1), Sample(X(3, 4), below(3, 2, 1), 0)],
        sized=lambda n: Sample(X(n, n), below(n, n, n), 1),
    ),
    OpCase(
        "scatter",
        [
            Sample(X(3, 4), 1, shuffled(3, 2), X(3, 2)),
            Sample(X(3, 4), 0, at([2, 0]), X(1, 2)),
            Sample(X(3, 4), 1, below(4, 3, 1), 1.5),
            Sample(X(3, 4), 1, below(4, 2, 1), value=2),
        ],
        sized=lambda n: Sample(X(n, n), 1, shuffled(n, n), X(n, n)),
        bad=[
            Bad(Sample(X(3), 0, at(7), 1), IndexError, "scatter: index 7 .* size 3"),
            Bad(Sample(X(3), 0, at(0, 1), X(1)), RuntimeError, "not exceed it"),
            Bad(Sample(X(3), 0, at(0), X(1, dtype="int64")), RuntimeError, "got int64"),
        ],
    ),
    OpCase(
        "scatter_add",
        [Sample(X(3, 4), 1, below(4, 3, 6), X(3, 6)), Sample(X(3, 4), 0, below(3, 5, 2), X(5, 2))],
        sized=lambda n: Sample(X(n, n), 1, below(n, n, n), X(n, n)),
        bad=[Bad(Sample(X(3), 0, at(3), X(1)), IndexError, "scatter_add: index 3 .* size 3")],
    ),
    OpCase(
        "index_add",
        [Sample(X(3, 4), 1, at(3, 0, 3), X(3, 3)), Sample(X(3, 4), 0, at(1, 1), X(2, 4), alpha=2)],
        sized=lambda n: Sample(X(n, n), 0, below(n, n), X(n, n)),
        bad=[
            Bad(Sample(X(3), 0, at(3), X(1)), IndexError, "index_add: index 3 .* size 3"),
            Bad(Sample(X(3, 4), 0, at(1), X(2, 4)), RuntimeError, r"source of shape \[1, 4\]"),
        ],
    ),
    OpCase(
        "index_copy",
        [Sample(X(3, 4), 1, at(3, 0), X(3, 2))],
        sized=lambda n: Sample(X(n, n), 0, shuffled(n), X(n, n)),
    ),
]
