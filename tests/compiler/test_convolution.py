"""Convolutions with enough channels and positions to take Winograd's form."""

import numpy as np
import pytest
import torch

import treadle as td
from tests.graphs import checked, graph_of, kernels
from treadle.backends.cpu import CPU
from treadle.ir.interpreter import interpret
from treadle.ir.primitives.convolution import conv, conv_input_grad, conv_weight_grad


def with_gradients(padding):
    ones = (1,) * len(padding)
    sliding = {"stride": ones, "dilation": ones, "padding": padding, "groups": 1, "winograd": True}

    def function(x, weight):
        y = conv(x, weight, **sliding)
        grad_x = conv_input_grad(y, weight, size=x.shape[2:], **sliding)
        return y, grad_x, conv_weight_grad(x, y, kernel=weight.shape[2:], **sliding)

    return function


def multiplications(plan):
    stages = (stage for kernel in kernels(plan) for stage in kernel.stages)
    return sum(np.prod(stage.extents) for stage in stages if stage.factors)


@pytest.mark.parametrize(
    ("shape", "filters", "padding"),
    [
        ((3, 21, 9, 12), 35, ((1, 1), (1, 1))),
        ((40, 32, 7, 8), 32, ((0, 0), (3, 2))),
        ((64, 20, 3, 2), 20, ((1, 1), (1, 1))),
        ((5, 40, 31), 43, ((2, 0),)),
    ],
)
def test_values_and_gradients_are_those_of_the_plain_sum(shape, filters, padding):
    checked(with_gradients(padding), shape, (filters, shape[1], *[3] * len(padding)))


def test_sixteen_products_stand_for_thirty_six():
    plan = checked(with_gradients(((1, 1),) * 2), (4, 32, 8, 8), (48, 32, 3, 3))
    assert multiplications(plan) == 3 * (4 * 8 * 8) * (48 * 32 * 9) * 16 // 36


def test_whole_numbers_stay_exact_and_a_nan_stays_in_its_windows():
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-3, 4, s).astype(np.float32) for s in [(4, 32, 8, 8), (32, 32, 3, 3)])
    x[1, 2, 3, 4] = np.nan
    graph = graph_of(lambda x, w: with_gradients(((1, 1),) * 2)(x, w)[0], x, weight)
    (result,), _ = CPU.compile(graph).run((x, weight))
    np.testing.assert_array_equal(result, interpret(np, graph, [x, weight])[0])


def value_and_gradients(library, x, weight, seed):
    x, weight = (z.clone().requires_grad_() for z in (x, weight))
    y = library.nn.functional.conv2d(x, weight, padding=1)
    return y.detach(), *library.autograd.grad(y, (x, weight), seed)


@pytest.mark.parametrize("wrap", [lambda function: function, td.capture], ids=["eager", "captured"])
def test_by_default_every_element_is_as_exact_as_a_plain_sum(wrap):
    rng, run = np.random.default_rng(0), wrap(lambda *xs: value_and_gradients(td, *xs))
    x, seed = rng.random((2, 4, 32, 8, 8), np.float32) * (rng.random((2, 4, 1, 8, 8)) < 0.3)
    weight = rng.random((32, 32, 3, 3), np.float32)
    weight[..., 1, 1:] = weight[..., 2, :] = 0  # the mask of PixelCNN
    x[:, :, 5], seed[:, :, 4:7] = 1e6, 0
    x[0, 0, 0, 0] = np.inf
    exact = value_and_gradients(torch, *(torch.tensor(z).double() for z in (x, weight, seed)))
    for got, wanted in zip(run(*map(td.tensor, (x, weight, seed))), exact, strict=True):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-5)


def test_a_captured_function_follows_the_precision_that_is_set():
    x, weight = td.randn(4, 32, 8, 8), td.randn(32, 32, 3, 3)
    captured = td.capture(td.nn.functional.conv2d)
    plain = captured(x, weight, padding=1)
    td.set_float32_matmul_precision("high")
    try:
        rounded = captured(x, weight, padding=1)
        assert rounded.equal(td.nn.functional.conv2d(x, weight, padding=1))
    finally:
        td.set_float32_matmul_precision("highest")
    assert not rounded.equal(plain)
    assert captured(x, weight, padding=1).equal(plain)
    td.testing.assert_close(rounded, plain, rtol=0, atol=1e-4)
