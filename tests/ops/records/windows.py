"""Convolution and pooling."""

import math

import numpy as np

from tests.ops.harness import Bad, Sample, X
from tests.ops.records.layers import case


def unit(*shape):
    return X(*shape, low=-1, high=1)


def image(n):
    """Of about `n * n` elements."""
    return unit(2, 17, n // 6, n // 5)


TIES = X(values=np.random.default_rng(0).integers(0, 2, (1, 2, 10, 11)))
SPECIAL = X(values=np.random.default_rng(1).choice([-math.inf] * 9 + [math.nan, 1], (1, 3, 5, 10)))

CASES = [
    case(
        "conv1d",
        [
            Sample(unit(2, 4, 9), unit(6, 2, 3), unit(6), 2, 1, 2, 2),
            Sample(unit(3, 7), unit(2, 3, 4), padding="same", dilation=3),
        ],
        sized=False,
        empty=False,
    ),
    case(
        "conv2d",
        [
            Sample(unit(2, 3, 6, 5), unit(4, 3, 3, 3), unit(4), padding=1),
            Sample(unit(2, 4, 8, 7), unit(6, 2, 2, 3), None, (3, 2), (0, 4), (2, 1), 2),
            Sample(unit(3, 5, 5), unit(6, 1, 3, 2), padding="valid", groups=3),
            Sample(unit(1, 2, 5, 4), unit(3, 2, 1, 1), stride=[2]),
        ],
        sized=lambda n: Sample(image(n), unit(19, 17, 3, 3), unit(19), padding=1),
        empty=False,
        bad=[
            Bad(Sample(X(1, 3, 5, 5), X(4, 2, 3, 3)), RuntimeError, "conv2d.*2 channels.*got 3"),
            Bad(Sample(X(1, 2, 2, 5), X(4, 2, 3, 3)), RuntimeError, r"fits.*\[2, 5\].*\[3, 3\]"),
            Bad(Sample(X(5, 5), X(4, 2, 3, 3)), RuntimeError, "conv2d.*3 or 4 dimensions"),
            Bad(Sample(X(1, 2, 5, 5), X(4, 2, 3)), RuntimeError, "weight with 4 dimensions"),
            Bad(Sample(X(1, 2, 5, 5), X(4, 2, 3, 3), X(3)), RuntimeError, r"bias of shape \[4\]"),
            Bad(Sample(X(1, 2, 5, 5), X(3, 1, 3, 3), groups=2), RuntimeError, "groups"),
            Bad(Sample(X(1, 2, 5, 5), X(4, 2, 3, 3), stride=0), RuntimeError, "stride"),
            Bad(Sample(X(1, 2, 5, 5), X(4, 2, 3, 3), padding=-1), RuntimeError, "padding"),
            Bad(Sample(X(1, 2, 5, 5), X(4, 2, 3, 3), None, 2, "same"), RuntimeError, "stride of 1"),
            Bad(Sample(X(1, 2, 5, 5, dtype="float64"), X(4, 2, 3, 3)), RuntimeError, "one dtype"),
        ],
    ),
    case(
        "conv3d",
        [Sample(unit(2, 2, 4, 5, 3), unit(3, 2, 2, 3, 2), unit(3), (1, 2, 1), (1, 0, 1))],
        sized=False,
        empty=False,
    ),
    case(
        "conv_transpose1d",
        [
            Sample(unit(2, 4, 5), unit(4, 3, 3), unit(6), 3, 1, 2, 2),
            Sample(unit(2, 5), unit(2, 3, 2), padding=1, output_padding=2, dilation=3),
        ],
        sized=False,
        empty=False,
    ),
    case(
        "conv_transpose2d",
        [
            Sample(unit(2, 3, 3, 4), unit(3, 2, 4, 4), unit(2), 2, 1),
            Sample(unit(1, 4, 3, 4), unit(4, 1, 2, 3), None, (3, 2), (0, 3), (1, 0), 2, (1, 2)),
        ],
        sized=lambda n: Sample(image(n), unit(17, 5, 4, 4), unit(5), 2, 1),
        empty=False,
        bad=[
            Bad(Sample(X(1, 2, 3, 3), X(3, 2, 2, 2)), RuntimeError, "3 channels.*got 2"),
            Bad(Sample(X(1, 2, 3, 3), X(2, 2, 2, 2), None, 2, 0, 2), RuntimeError, "output_pad"),
            Bad(Sample(X(1, 2, 3, 3), X(2, 2, 2, 2), padding=2), RuntimeError, "leaves an output"),
        ],
    ),
    case(
        "conv_transpose3d",
        [Sample(unit(1, 2, 2, 3, 2), unit(2, 3, 2, 1, 3), stride=(2, 1, 1))],
        sized=False,
        empty=False,
    ),
    case(
        "max_pool1d",
        [
            Sample(X(2, 3, 9), 3, 2, 1, return_indices=True),
            Sample(X(2, 300), 300, return_indices=True),
            Sample(X(2, 8), 3, 2, 0, 2, ceil_mode=True),
        ],
        sized=False,
    ),
    case(
        "max_pool2d",
        [
            Sample(X(2, 3, 4, 6), 2),
            Sample(X(2, 5, 7), (2, 3), return_indices=True),
            Sample(X(1, 2, 5, 7), 2, padding=1, ceil_mode=True, return_indices=True),
            Sample(X(1, 2, 6, 7), (3, 2), (2, 3), (1, 0), (1, 2), True, True),
            *(
                Sample(x, *sliding, return_indices=True)
                for x in (TIES, SPECIAL)
                for sliding in [(2,), (3, 2, 1), (5,)]
            ),
        ],
        sized=lambda n: Sample(X(2, 17, n // 6, n // 5), 3, 2, 1),
        bad=[
            Bad(Sample(X(1, 2, 2, 5), 3), RuntimeError, r"max_pool2d.*\[2, 5\].*\[3, 3\]"),
            Bad(Sample(X(1, 2, 5, 5), 3, padding=2), RuntimeError, "half the kernel"),
            Bad(Sample(X(1, 2, 5, 5), (2, 2, 2)), RuntimeError, "one or 2 integers"),
            Bad(Sample(X(1, 2, 0, 5), 1), RuntimeError, "not empty"),
        ],
    ),
    case(
        "max_pool2d:integers",
        [Sample(X(1, 2, 5, 4, high=0), 2, padding=1)],
        dtypes=("int64", "int8"),
        order=0,
        sized=False,
    ),
    case("max_pool3d", [Sample(X(1, 2, 4, 3, 5), 2, return_indices=True)], sized=False),
    case(
        "avg_pool1d",
        [Sample(X(2, 3, 9), 3, 2, 1), Sample(X(2, 7), 2, ceil_mode=True)],
        sized=False,
    ),
    case(
        "avg_pool2d",
        [
            Sample(X(2, 3, 5, 6), 2),
            Sample(X(1, 2, 6, 7), (3, 2), 2, 1, True),
            Sample(X(1, 2, 6, 7), (3, 2), 2, 1, True, False),
            Sample(X(2, 6, 7), 3, (1, 4), divisor_override=5),
        ],
        sized=lambda n: Sample(image(n), 3, 1, 1),
        bad=[Bad(Sample(X(1, 4, 4), 2, divisor_override=0), RuntimeError, "not zero")],
    ),
    case("avg_pool3d", [Sample(X(1, 2, 4, 3, 5), 2, 1)], sized=False),
    case("adaptive_avg_pool1d", [Sample(X(2, 3, 7), 3), Sample(X(2, 3), 5)], sized=False),
    case(
        "adaptive_avg_pool2d",
        [Sample(X(2, 3, 4, 5), 1), Sample(X(2, 7, 4), (3, None)), Sample(X(1, 2, 6, 4), (3, 2))],
        sized=lambda n: Sample(image(n), 1),
        bad=[Bad(Sample(X(1, 4, 4), (2, 2, 2)), RuntimeError, "output_size")],
    ),
    case("adaptive_avg_pool3d", [Sample(X(1, 2, 4, 3, 5), (2, 1, 3))], sized=False),
    case("adaptive_max_pool1d", [Sample(X(2, 3, 7), 3), Sample(X(2, 3), 5, True)], sized=False),
    case(
        "adaptive_max_pool2d",
        [
            Sample(X(2, 3, 4, 5), 1),
            Sample(X(2, 7, 4), (3, None), return_indices=True),
            Sample(TIES, (4, 3), return_indices=True),
        ],
        sized=lambda n: Sample(image(n), 1),
        bad=[Bad(Sample(X(1, 4, 4), (2, 2, 2)), RuntimeError, "adaptive_max_pool2d.*output_size")],
    ),
    case("adaptive_max_pool3d", [Sample(X(1, 2, 4, 3, 5), (2, 1, 3), True)], sized=False),
]
