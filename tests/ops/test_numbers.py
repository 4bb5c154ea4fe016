"""Cases that other frameworks have got wrong."""

import math

import numpy as np
import pytest
import torch

import treadle as td
from tests.ops.harness import run_compiled


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Gives the value of a function of no arguments."""
    if request.param == "eager":
        return lambda function: function()
    return lambda function: run_compiled(lambda: [function()])[0]


def gradient(function, values):
    x = td.tensor(values, requires_grad=True)
    return lambda: td.autograd.grad(function(x), x)[0]


def test_amax_shares_the_gradient_among_ties_and_max_gives_it_to_the_first(run):
    assert run(gradient(td.amax, [5.0, 5, 1])).tolist() == [0.5, 0.5, 0]
    assert run(gradient(lambda x: x.max(0).values, [5.0, 5, 1])).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    "function",
    [td.norm, td.std, lambda x: x.norm(3), lambda x: x**0, lambda x: x ** td.zeros(2)],
    ids=["norm", "std", "3-norm", "power", "tensor power"],
)
def test_the_gradient_at_zero_is_zero(run, function):
    assert run(gradient(function, [0.0, 0.0])).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("shape", "dim"), [((20_000_000,), 0), ((10_000_000, 2), 0), ((2, 10_000_000), 1)]
)
def test_the_mean_of_twenty_million_values_is_accurate(shape, dim):
    # Short runs are summed in float32. One run over everything would be off by 9%.
    np.testing.assert_allclose(td.full(shape, 0.1).mean(dim).numpy(), 0.1, rtol=1e-6)


def test_the_mean_down_a_small_tensor_is_accurate_too():
    np.testing.assert_allclose(td.full((8000, 2), 0.1).mean(0).numpy(), 0.1, rtol=1e-6)


@pytest.mark.parametrize("width", [2, 8])
def test_a_bfloat16_bias_gradient_is_summed_in_float32(run, width):
    rows = td.zeros(4096, width, dtype=td.bfloat16)
    bias = td.zeros(width, dtype=td.bfloat16, requires_grad=True)
    assert run(lambda: td.autograd.grad((rows + bias).sum(), bias)[0]).tolist() == [4096] * width


def test_a_float16_mean_does_not_overflow_on_the_way(run):
    assert run(td.full((100,), 6e4, dtype=td.float16).mean).item() == 6e4


def test_a_large_offset_does_not_spoil_the_variance(run):
    assert run(td.tensor([9000.0, 9001, 9002]).var).item() == 1


@pytest.mark.parametrize(
    "function", [td.relu, td.max, td.min, lambda x: x.clamp(0, 1), lambda x: x.maximum(x.flip(0))]
)
def test_nan_is_not_lost(run, function):
    x = td.tensor([1.0] * 40 + [math.nan] + [2.0] * 40)
    assert run(lambda: function(x).isnan().any()).item()


def test_logarithms_of_exact_powers_are_whole(run):
    exponents = td.arange(10.0)
    assert td.equal(run(td.tensor([2.0**n for n in range(10)]).log2), exponents)
    assert td.equal(run(td.tensor([10.0**n for n in range(10)]).log10), exponents)


def test_lgamma_and_its_derivatives_are_accurate_in_float64():
    special = pytest.importorskip("scipy.special")
    points = np.concatenate([np.linspace(-7.3, 12.1, 41), [1e-8, 1e3, 1e12]])
    x = td.tensor(points, requires_grad=True)
    y = x.lgamma()
    np.testing.assert_allclose(y.detach(), special.gammaln(points), rtol=1e-12, atol=1e-13)
    for order in range(3):
        (y,) = td.autograd.grad(y, x, create_graph=True)
        np.testing.assert_allclose(y.detach(), special.polygamma(order, points), rtol=1e-10)


def test_argmax_tells_neighbours_apart_beyond_the_integers_of_float32():
    x = td.zeros(2**24 + 3, dtype=td.uint8)
    x.select(0, -2).fill_(1)
    assert x.argmax().item() == torch.from_dlpack(x).argmax().item() == 2**24 + 1


@pytest.mark.parametrize("size", [5, 20_000])
def test_equal_finds_a_difference_wherever_it_lies(size):
    x = td.arange(float(size))
    assert td.equal(x, x.clone())
    for position in (0, size - 1):
        other = x.clone()
        other[position] = math.nan
        assert not td.equal(x, other)
        assert not td.equal(other, other)


@pytest.mark.parametrize("copies", [1, 1000])
def test_truncating_division_is_exact_at_the_ends_of_the_range(run, copies):
    dividends, divisors = [[-128], [-127], [-1], [0], [127]] * copies, [-128, -3, 1, 2, 127]
    x, y = td.tensor(dividends, dtype=td.int8), td.tensor(divisors, dtype=td.int8)
    expected = [[int(a / b) for b in divisors] for (a,) in dividends]
    assert run(lambda: td.div(x, y, rounding_mode="trunc")).tolist() == expected
    rests = [[math.fmod(a, b) for b in divisors] for (a,) in dividends]
    assert run(lambda: td.fmod(x, y)).tolist() == rests


@pytest.mark.parametrize("size", [5, 20_000])
def test_one_zero_among_integer_divisors_raises(run, size):
    divisors = td.arange(1 - size, 1)
    with pytest.raises(ZeroDivisionError, match="division by zero"):
        run(lambda: 7 // divisors)


def test_the_lowest_integer_is_an_even_negative_exponent():
    x = td.tensor([-1, 0, 1, 2], dtype=td.int8)
    assert x.pow(td.tensor([-128], dtype=td.int8)).tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("shapes", [((1, 1), (1, 3)), ((3, 1), (1, 3)), ((3, 2), (2,))])
def test_a_small_product_of_zero_and_infinity_is_nan(shapes):
    assert (td.zeros(shapes[0]) @ td.full(shapes[1], td.inf)).isnan().all()


def test_a_composite_names_itself_when_it_is_given_no_tensor():
    with pytest.raises(TypeError, match="linear: expected a tensor, but got list"):
        td.nn.functional.linear(td.ones(2), td.ones(2, 2), [1.0, 1.0])
