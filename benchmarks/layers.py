"""Samples for `benchmarks.ops` of the layers' functions that PyTorch's own tables test."""

import math

from tests.ops.harness import OpCase, Sample, X


def case(name, sized, order=1):
    return OpCase(f"nn.functional.{name}", [], order=order, sized=sized)


def images(n):
    """The shape of a batch of about `n * n` elements, with an even side."""
    if n < 64:
        return 2, 4, 4, 4
    side = 2 * round(math.sqrt(n * n / 1024) / 2)
    return 32, 32, side, side


def signs(*shape):
    return X(*shape, low=-1, high=1, grad=False)


def warp(n):
    batch, _, *size = images(n)
    return Sample(X(*images(n)), X(batch, *size, 2, low=-1, high=1), align_corners=False)


def columns(n):
    batch, channels, *size = images(n)
    return Sample(X(batch, channels // 4 * 9, math.prod(size)), size, 3, padding=1)


def windows(n):
    batch, channels, *size = images(n)
    return Sample(X(batch, channels // 4, *size), 3, padding=1)


def bilinear(n):
    width = min(n, 64)
    return Sample(X(n, width), X(n, width), X(width // 2, width, width), X(width // 2))


ACTIVATIONS = "celu gumbel_softmax hardshrink hardsigmoid hardswish softshrink softsign tanhshrink"

CASES = [
    *(case(name, lambda n: Sample(X(n, n))) for name in ACTIVATIONS.split()),
    case("threshold", lambda n: Sample(X(n, n), 0.5, 1.0)),
    case("rrelu", lambda n: Sample(X(n, n), training=True)),
    case("alpha_dropout", lambda n: Sample(X(n, n), 0.2, training=True)),
    case("gaussian_nll_loss", lambda n: Sample(X(n, n), signs(n, n), X(n, n, low=0.1))),
    case("poisson_nll_loss", lambda n: Sample(X(n, n), X(n, n, low=0, grad=False))),
    case("soft_margin_loss", lambda n: Sample(X(n, n), signs(n, n))),
    case("multilabel_soft_margin_loss", lambda n: Sample(X(n, n), signs(n, n))),
    case("hinge_embedding_loss", lambda n: Sample(X(n, n), signs(n, n))),
    case("margin_ranking_loss", lambda n: Sample(X(n, n), X(n, n), signs(n, n))),
    case("cosine_embedding_loss", lambda n: Sample(X(n, n), X(n, n), signs(n))),
    case("triplet_margin_loss", lambda n: Sample(X(n, n), X(n, n), X(n, n))),
    case("multi_margin_loss", lambda n: Sample(X(n, n), X(n, low=0, high=n, dtype="int64"))),
    case("pairwise_distance", lambda n: Sample(X(n, n), X(n, n))),
    case("bilinear", bilinear),
    case("grid_sample", warp),
    case("affine_grid", lambda n: Sample(X(images(n)[0], 2, 3), images(n), align_corners=False)),
    case("unfold", windows),
    case("fold", columns),
    case("pixel_unshuffle", lambda n: Sample(X(*images(n)), 2)),
    case("channel_shuffle", lambda n: Sample(X(*images(n)), 2)),
    case("local_response_norm", lambda n: Sample(X(*images(n)), 5)),
    case("lp_pool2d", lambda n: Sample(X(*images(n)), 2, 2)),
    case(
        "interpolate:antialias",
        lambda n: Sample(X(*images(n)), scale_factor=0.5, mode="bilinear", antialias=True),
    ),
]
