"""The losses of nn.functional."""

import math

from tests.ops.harness import Bad, Sample, X
from tests.ops.records.layers import case, fixed, indices

PAIR = X(3, 5), X(3, 5)
WEIGHTS = fixed(3, 5, low=0.5, high=2)
CLASS_WEIGHTS = fixed(5, low=0.5, high=2)
PROBABILITIES = X(3, 5, low=0.05, high=0.95)
CLASSES = X(3, low=0, high=5, dtype="int64")
GRID = X(values=[[0, 2], [4, 2], [1, 3]], dtype="int64")
WORDS = X(values=[[1, 1, 2], [3, 2, 9], [9, 9, 9]], dtype="int64")
JOINED_WORDS = indices(1, 1, 2, 0, 2)


def ctc_of_logits(library, logits, *args, **options):
    """PyTorch's gradient is right only through a `log_softmax`."""
    return library.nn.functional.ctc_loss(logits.log_softmax(-1), *args, **options)


CASES = [
    case(
        "mse_loss",
        [Sample(*PAIR), Sample(*PAIR, reduction="none"), Sample(*PAIR, size_average=False)],
        bad=[
            Bad(Sample(X(3, 5), X(3, 4)), RuntimeError, r"mse_loss: shapes \[3, 5\] and \[3, 4\]"),
            Bad(Sample(*PAIR, reduction="avg"), ValueError, "mse_loss.*'avg'"),
        ],
    ),
    case("l1_loss", [Sample(*PAIR), Sample(*PAIR, weight=WEIGHTS)], sized=False),
    case(
        "huber_loss",
        [Sample(*PAIR), Sample(*PAIR, "sum", 2.5), Sample(*PAIR, weight=WEIGHTS)],
        sized=False,
    ),
    case("smooth_l1_loss", [Sample(*PAIR, beta=2.5), Sample(*PAIR, beta=0)], sized=False),
    case(
        "binary_cross_entropy",
        [Sample(PROBABILITIES, PROBABILITIES), Sample(PROBABILITIES, PROBABILITIES, CLASS_WEIGHTS)],
        sized=False,
        bad=[
            Bad(Sample(X(values=[0.5, 1.5]), X(values=[0, 1])), RuntimeError, "inputs .* got 1.5"),
            Bad(
                Sample(PROBABILITIES, X(5)), ValueError, r"target of shape \[3, 5\], but got \[5\]"
            ),
        ],
    ),
    case(
        "binary_cross_entropy:certain",
        [Sample(X(values=[0.0, 0.0, 1.0, 1.0]), X(values=[0.0, 1.0, 0.0, 1.0], grad=False))],
        dtypes=("float32",),
        order=1,
        sized=False,
    ),
    case(
        "binary_cross_entropy_with_logits",
        [
            Sample(X(3, 5), PROBABILITIES),
            Sample(X(3, 5), PROBABILITIES, WEIGHTS, reduction="none", pos_weight=CLASS_WEIGHTS),
            Sample(X(values=[-200.0, 0.0, 200.0]), X(values=[1.0, 1.0, 0.0])),
        ],
        sized=False,
    ),
    case(
        "kl_div",
        [
            Sample(X(3, 5), PROBABILITIES, reduction="batchmean"),
            Sample(X(3, 5), X(3, 5, high=0), reduction="sum", log_target=True),
            Sample(X(2), X(values=[0.0, 1.0], grad=False), reduction="none"),
        ],
        sized=False,
    ),
    case(
        "cross_entropy",
        [
            Sample(X(3, 5), CLASSES),
            Sample(X(3, 5, 2), GRID, CLASS_WEIGHTS, ignore_index=2, label_smoothing=0.2),
            Sample(X(3, 5), indices(1, -100, 4), reduction="none", label_smoothing=0.1),
            Sample(X(5), X(values=3, dtype="int64"), CLASS_WEIGHTS, reduction="sum"),
            Sample(X(3, 5), PROBABILITIES, CLASS_WEIGHTS, label_smoothing=0.1),
        ],
        empty=False,
        sized=lambda n: Sample(X(n, n), X(n, low=0, high=n, dtype="int64")),
        bad=[
            Bad(Sample(X(2, 5), indices(0, 5)), IndexError, "cross_entropy: index 5 .* size 5"),
            Bad(Sample(X(2, 5), indices(-1, 0)), IndexError, "cross_entropy: index -1"),
            Bad(Sample(X(2, 5), CLASSES), ValueError, r"cross_entropy.*\[2\].*\[2, 5\].*\[3\]"),
            Bad(Sample(X(2, 5), X(2)), RuntimeError, "cross_entropy.*integer.*float32"),
            Bad(Sample(X(2, 5), X(2, 5, dtype="int64")), RuntimeError, "floating target"),
            Bad(Sample(X(3, 5), CLASSES, X(4)), RuntimeError, r"weight of shape \[5\]"),
        ],
    ),
    case(
        "cross_entropy:extreme",
        [Sample(X(values=[[0, -math.inf, 1], [9000, 9001, -9000]]), indices(0, 1))],
        dtypes=("float32",),
        order=1,
        empty=False,
        sized=False,
    ),
    case(
        "nll_loss",
        [Sample(X(3, 5), CLASSES), Sample(X(3, 5, 2), GRID, CLASS_WEIGHTS, ignore_index=2)],
        empty=False,
        sized=False,
        bad=[Bad(Sample(X(2, 5), indices(0, 7)), IndexError, "nll_loss: index 7")],
    ),
    case(
        "ctc_loss",
        [
            Sample(X(6, 3, 4), WORDS, indices(6, 4, 5), indices(3, 2, 0)),
            Sample(X(6, 2, 4), JOINED_WORDS, [3, 6], [3, 2], 3, "none", zero_infinity=True),
            Sample(X(2, 4), indices(1, 2, 3), [2], [3], reduction="sum", zero_infinity=True),
        ],
        call=ctc_of_logits,
        order=1,  # PyTorch's has no second derivative
        empty=False,
        sized=False,
        bad=[
            Bad(Sample(X(6, 3, 4), WORDS, [6, 6, 6], [3, 3, 0]), IndexError, "ctc_loss: index 9"),
            Bad(Sample(X(6, 3, 4), WORDS, [6, 7, 6], [3, 2, 0]), RuntimeError, "from 0 to 6"),
            Bad(Sample(X(6, 3, 4), WORDS, [6, 6], [3, 2, 0]), RuntimeError, r"lengths.*\[3\]"),
            Bad(Sample(X(6, 2, 4), JOINED_WORDS, [6, 6], [3, 1]), RuntimeError, "sum to 5"),
        ],
    ),
]
