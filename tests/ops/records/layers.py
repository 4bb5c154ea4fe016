"""The functions of nn.functional, but for the losses."""

import functools
import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.ops.harness import Bad, OpCase, Sample, X

DTYPES = ("float32", "float64", "bfloat16")
KINKS = X(values=[-100.0, -1.0, 0.0, 1.0, 6.0, 100.0])


def case(name, samples, **options):
    return OpCase(f"nn.functional.{name}", samples, **{"dtypes": DTYPES, **options})


def activation(name, *others):
    return case(name, [Sample(X(3, 5)), Sample(KINKS), *others], sized=False)


def fixed(*shape, low=-4, high=4):
    return X(*shape, low=low, high=high, grad=False)


def indices(*values):
    return X(values=values, dtype="int64")


def on_a_copy(name, library, x, **options):
    x = x.clone()
    assert getattr(library.nn.functional, name)(x, inplace=True, **options) is x
    return x


def with_statistics(name, library, x, mean, variance, *args, **options):
    mean, variance = mean.clone(), variance.clone()
    return getattr(library.nn.functional, name)(x, mean, variance, *args, **options), mean, variance


def attention_by_pytorch(*args, **options):
    """PyTorch's fused kernel has no second derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **options)


def unit(*shape):
    return X(*shape, low=-1, high=1)


STATISTICS = fixed(3), fixed(3, low=0.5)
QKV = unit(2, 2, 3, 4), unit(2, 2, 5, 4), unit(2, 2, 5, 3)
#: The second query may look nowhere.
ALLOWED = X(values=[[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 0, 0, 0, 1]], dtype="bool")
ADDED = X(values=[[0.0, -math.inf, 1, 2, 0], [-math.inf] * 5, [0.5, 1, -1, 0, 0]])

BAGGED = indices(3, 0, 3, 1, 1, 1)

CASES = [
    case(
        "linear",
        [
            Sample(unit(3, 4), unit(5, 4), unit(5)),
            Sample(X(2, 3, 4), X(5, 4)),
            Sample(X(4), X(5, 4), X(5)),
            Sample(X(3, 4), X(4)),
        ],
        sized=lambda n: Sample(X(n, n), X(n, n), X(n)),
        bad=[
            Bad(Sample(X(3, 4), X(5, 6)), RuntimeError, r"linear.*\[3, 4\] and \[5, 6\]"),
            Bad(Sample(X(3, 4), X(5, 4), X(4)), RuntimeError, r"linear.*\[3, 5\] and \[4\]"),
            Bad(
                Sample(X(4, dtype="float64"), X(5, 4)), RuntimeError, "linear.*float64 and float32"
            ),
            Bad(Sample([1.0], X(1, 1)), TypeError, "linear: expected a tensor as input"),
        ],
    ),
    activation("relu6"),
    activation("leaky_relu", Sample(X(3, 5), 0.2)),
    case(
        "prelu",
        [Sample(X(2, 3, 4), X(3)), Sample(X(5), X(1))],
        sized=False,
        bad=[Bad(Sample(X(2, 3), X(2)), RuntimeError, "prelu: expected 1 or 3 slopes")],
    ),
    case(
        "glu",
        [Sample(X(3, 4)), Sample(X(2, 3), 0)],
        sized=False,
        bad=[Bad(Sample(X(2, 3)), RuntimeError, "glu: expected an even size")],
    ),
    case("elu", [Sample(X(3, 5)), Sample(X(3, 5), 0.5)], sized=False),
    case("selu", [Sample(X(3, 5))], sized=False),
    # At zero it has no second derivative.
    case("elu:kinks", [Sample(KINKS, 0.5)], dtypes=("float32",), order=1, sized=False),
    activation("silu"),
    activation("mish"),
    activation("logsigmoid"),
    activation("softplus", Sample(X(3, 5), beta=2, threshold=3)),
    case(
        "gelu",
        [Sample(X(3, 5)), Sample(X(3, 5), approximate="tanh"), Sample(KINKS, approximate="tanh")],
        bad=[
            Bad(Sample(X(3), approximate="fast"), ValueError, "gelu.*'fast'"),
            Bad(Sample(X(3, dtype="int64")), RuntimeError, "gelu.*floating.*int64"),
        ],
    ),
    *(
        case(
            f"{name}:in place",
            [Sample(X(3, 5))],
            call=functools.partial(on_a_copy, name),
            dtypes=("float32",),
            order=1,
            sized=False,
        )
        for name in ("relu", "leaky_relu", "silu")
    ),
    case(
        "layer_norm",
        [Sample(X(3, 5), [5], X(5), X(5)), Sample(X(2, 3, 5), (3, 5), eps=0.1)],
        sized=lambda n: Sample(X(n, n), [n], X(n), X(n)),
        bad=[
            Bad(Sample(X(3, 5), [4]), RuntimeError, r"layer_norm.*\[4\].*\[3, 5\]"),
            Bad(Sample(X(3, 5), [5], X(4)), RuntimeError, r"weight of shape \[5\], but got \[4\]"),
        ],
    ),
    case(
        "rms_norm", [Sample(X(3, 5), [5], X(5)), Sample(X(2, 3, 5), (3, 5), eps=0.1)], sized=False
    ),
    case(
        "group_norm",
        [Sample(X(2, 6, 5), 2, X(6), X(6)), Sample(X(3, 6), 2)],
        sized=False,
        bad=[Bad(Sample(X(2, 6), 4), RuntimeError, "6 channels do not split into 4 groups")],
    ),
    case(
        "batch_norm",
        [
            Sample(X(4, 3, 2, 5), *STATISTICS, X(3), X(3), training=True, momentum=0.3),
            Sample(X(5, 3), *STATISTICS, training=True),
            Sample(X(4, 3, 5), *STATISTICS, X(3), X(3)),
        ],
        call=functools.partial(with_statistics, "batch_norm"),
        sized=lambda n: Sample(X(n, 3, 7, 7), *STATISTICS, X(3), X(3), training=True),
        bad=[
            Bad(Sample(X(4, 2), *STATISTICS), RuntimeError, r"batch_norm.*2 channels.*\[3\]"),
            Bad(Sample(X(1, 3), *STATISTICS, training=True), ValueError, "more than 1 value"),
        ],
    ),
    case(
        "instance_norm",
        [Sample(X(2, 3, 5), *STATISTICS, X(3), X(3))],
        call=functools.partial(with_statistics, "instance_norm"),
        sized=False,
        empty=False,
    ),
    case(
        "normalize",
        [Sample(X(3, 5)), Sample(X(2, 3, 5), p=1, dim=[0, 2]), Sample(unit(3, 5), eps=10.0)],
        sized=False,
    ),
    case("cosine_similarity", [Sample(X(3, 5), X(5)), Sample(X(3, 5), X(1, 5), 0)], sized=False),
    case(
        "embedding",
        [
            Sample(X(2, 6, low=0, dtype="int64"), X(4, 3)),
            Sample(indices(3, 0, 3, 1, 1, 1), X(4, 3), padding_idx=-1),
        ],
        empty=False,
        sized=lambda n: Sample(X(n, low=0, dtype="int64"), X(4, n)),
        bad=[
            Bad(Sample(indices(0, 4), X(4, 3)), IndexError, "embedding: index 4 .* size 4"),
            Bad(Sample(indices(-1), X(4, 3)), IndexError, "embedding: index -1"),
            Bad(Sample(X(2), X(4, 3)), RuntimeError, "embedding.*integer.*float32"),
        ],
    ),
    case(
        "embedding_bag",
        [
            Sample(BAGGED, X(4, 3), indices(0, 2, 2, 6)),
            Sample(BAGGED, X(4, 3), indices(0, 4), mode="sum", per_sample_weights=X(6)),
            Sample(BAGGED, X(4, 3), indices(0, 3, 6), include_last_offset=True, padding_idx=1),
            Sample(BAGGED, X(4, 3), indices(0, 0, 3, 6), mode="max", padding_idx=0),
            Sample(X(2, 3, low=0, dtype="int64"), X(4, 3), mode="max"),
        ],
        order=1,  # PyTorch's has no second derivative
        empty=False,
        sized=lambda n: Sample(X(n // 8 + 1, 8, low=0, dtype="int64"), X(4, n)),
        bad=[
            Bad(Sample(BAGGED, X(3, 3), indices(0)), IndexError, "index 3 .* size 3"),
            Bad(Sample(BAGGED, X(4, 3)), ValueError, "embedding_bag.*no offsets"),
            Bad(Sample(BAGGED, X(4, 3), indices(0, 3, 2)), RuntimeError, "ascend from 0"),
            Bad(Sample(BAGGED, X(4, 3), indices(0, 7)), RuntimeError, "at most 6"),
            Bad(Sample(BAGGED, X(4, 3), indices(0), mode="min"), ValueError, "mode.*'min'"),
        ],
    ),
    case(
        "one_hot",
        [Sample(X(2, 3, low=0), 5)],
        dtypes=("int64",),
        order=0,
        sized=False,
        bad=[Bad(Sample(indices(0, 5), 5), IndexError, "one_hot: index 5")],
    ),
    case(
        "pad",
        [
            Sample(X(2, 3, 4), (1, 2, 0, 1), value=1.5),
            Sample(X(2, 3, 4), (-1, 2, 1, -2)),
            Sample(X(2, 3, 4), (3, 1, 2, -1), "reflect"),
            Sample(X(2, 3, 4), (5, -1), "replicate"),
            Sample(X(2, 3, 4), (4, 1, -1, 2), "circular"),
        ],
        sized=False,
        bad=[
            Bad(Sample(X(2, 3), (1, 1, 1)), RuntimeError, "pairs"),
            Bad(Sample(X(2, 3), (-2, -2)), RuntimeError, "cuts off more"),
            Bad(Sample(X(2, 3), (3, 0), "reflect"), RuntimeError, "too small for reflect"),
        ],
    ),
    case(
        "interpolate",
        [
            Sample(X(2, 2, 3, 4), scale_factor=2),
            Sample(X(1, 2, 3, 4), (7, 3)),
            Sample(X(1, 2, 5), scale_factor=1.7, mode="nearest-exact"),
            Sample(unit(1, 2, 5), scale_factor=1.7, mode="linear", recompute_scale_factor=True),
            Sample(unit(1, 2, 3, 4), scale_factor=(1.5, 0.6), mode="bilinear"),
            Sample(unit(1, 1, 2, 3, 4), (3, 1, 5), mode="trilinear", align_corners=True),
            Sample(unit(1, 1, 3, 4), (5, 3), mode="bicubic"),
            Sample(unit(1, 2, 7), 3, mode="area"),
        ],
        order=1,
        sized=False,
        bad=[
            Bad(Sample(X(1, 2, 3), 4, mode="bilinear"), RuntimeError, "does not fit shape"),
            Bad(Sample(X(1, 2, 3), 4, 2.0), ValueError, "either size or scale_factor"),
            Bad(Sample(X(1, 2, 3), 4, align_corners=True), ValueError, "no align_corners"),
        ],
    ),
    case(
        "scaled_dot_product_attention",
        [
            Sample(*QKV, is_causal=True),
            Sample(*QKV, ALLOWED, scale=0.3),
            Sample(*QKV, ADDED),
            Sample(unit(3, 4), unit(0, 4), unit(0, 3)),
            Sample(unit(2, 4, 3, 4), unit(1, 2, 5, 4), unit(1, 2, 5, 3), enable_gqa=True),
        ],
        oracle=attention_by_pytorch,
        sized=lambda n: Sample(*[unit(2, n, 16)] * 3, is_causal=True),
        bad=[
            Bad(
                Sample(X(3, 4), X(5, 3), X(5, 3)), RuntimeError, r"\[3, 4\], \[5, 3\] and \[5, 3\]"
            ),
            Bad(Sample(*QKV, X(7, 2, 2, 3, 5)), RuntimeError, "mask of shape"),
        ],
    ),
]
