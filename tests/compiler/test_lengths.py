"""Eager operations share one plan across a range of lengths."""

import numpy as np
import pytest
import torch

import treadle as td
from treadle.backends.base import totals


def attention(lib, q, k, v, mask=None, **options):
    return lib.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)


def self_attention(lib, x):
    parts = (part.view(*x.shape[:2], 2, -1).transpose(1, 2) for part in x.chunk(3, -1))
    return attention(lib, *parts, is_causal=True)


def ints(*shape):
    return np.random.default_rng(0).integers(11, size=shape)


#: A function of a library and tensors, and the shapes of those at the lengths `b` and `n`.
CASES = {
    "linear": (
        lambda lib, *args: lib.nn.functional.linear(*args),
        lambda b, n: [(b, n, 50), (70, 50), (70,)],
    ),
    "linear of a transpose": (
        lambda lib, x, weight: lib.nn.functional.linear(x.transpose(0, 1), weight),
        lambda b, n: [(b, n, 64), (32, 64)],
    ),
    "layer_norm": (
        lambda lib, x, *affine: lib.nn.functional.layer_norm(x, [40], *affine),
        lambda b, n: [(b, n, 40), (40,), (40,)],
    ),
    "rms_norm of two dimensions": (
        lambda lib, x, weight: lib.nn.functional.rms_norm(x, [3, 8], weight),
        lambda b, n: [(b, n, 3, 8), (3, 8)],
    ),
    "prelu": (lambda lib, *args: lib.nn.functional.prelu(*args), lambda b, n: [(b, n, 5), (n,)]),
    "gelu": (lambda lib, x: lib.nn.functional.gelu(x), lambda b, n: [(b, n, 24)]),
    "softmax": (lambda lib, x: x.softmax(1), lambda b, n: [(b, n, 1000)]),
    "product": (lambda lib, x, y: x * y, lambda b, n: [(b, n, 4100), (n, 1)]),
    "self-attention": (self_attention, lambda b, n: [(2, n, 72)]),
    "cross-attention": (
        attention,
        lambda b, n: [(3, b, 16), (3, n, 16), (3, n, 20), (b, n)],
    ),
    "embedding": (
        lambda lib, index, table: lib.nn.functional.embedding(index, table),
        lambda b, n: [ints(b, n), (11, 20)],
    ),
    "cross_entropy of sequences": (
        lambda lib, x, y: lib.nn.functional.cross_entropy(x.transpose(1, 2), y, reduction="none"),
        lambda b, n: [(b, n, 11), ints(b, n)],
    ),
    "cross_entropy": (
        lambda lib, x, y: lib.nn.functional.cross_entropy(x, y),
        lambda b, n: [(b * n, 11), ints(b * n)],
    ),
}


def results(lib, name, b, n):
    function, shapes = CASES[name]
    rng = np.random.default_rng(n)
    operands = [
        lib.tensor(rng.normal(size=x).astype(np.float32), requires_grad=True)
        if isinstance(x, tuple)
        else lib.tensor(x)
        for x in shapes(b, n)
    ]
    out = function(lib, *operands)
    out.backward(lib.tensor(rng.normal(size=out.shape).astype(np.float32)))
    return [x.detach().numpy() for x in (out, *(x.grad for x in operands if x.requires_grad))]


@pytest.mark.parametrize("name", CASES)
def test_results_are_right_throughout_each_range(name):
    for b, n in (2, 2), (3, 16), (2, 17), (7, 33), (16, 64), (2, 65), (3, 128), (2, 256):
        pairs = zip(results(td, name, b, n), results(torch, name, b, n), strict=True)
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.parametrize("name", sorted(set(CASES) - {"product"}))
def test_a_new_length_needs_no_new_plan(name):
    results(td, name, 3, 23)
    before = totals.compiles
    results(td, name, 4, 29)
    assert totals.compiles == before


def test_dropout_draws_the_same_mask_eagerly_and_captured():
    for n in 19, 30, 100:
        x = td.ones(3, n, 5)
        td.manual_seed(0)
        eager = td.nn.functional.dropout(x)
        td.manual_seed(0)
        assert td.equal(eager, td.capture(lambda x: td.nn.functional.dropout(x))(x))


def test_errors_give_the_actual_sizes():
    with pytest.raises(RuntimeError, match=r"\[21, 5\] and \[3, 4\]"):
        td.nn.functional.linear(td.ones(21, 5), td.ones(3, 4))
    with pytest.raises(IndexError, match="7"):
        td.nn.functional.embedding(td.full((21,), 7), td.ones(3, 4))


@pytest.mark.parametrize("shape", [(3, 2), (3, 1)])
def test_a_bias_with_rows_keeps_them_in_its_gradient(shape):
    bias, seed = td.zeros(shape, requires_grad=True), td.arange(6.0).view(3, 2)
    out = td.nn.functional.linear(td.ones(3, 4), td.ones(2, 4), bias)
    assert td.equal(td.autograd.grad(out, bias, seed)[0], seed.view(*shape, -1).sum(-1))


def test_many_short_dimensions_are_not_planned_as_long_ones():
    x = td.randn((2,) * 16, requires_grad=True)
    x.softmax(0).sum().backward()
    assert x.grad.abs().max() < 1e-6
