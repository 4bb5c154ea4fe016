"""Functions that PyTorch's table has no samples for, or whose values it cannot compare."""

import functools

import pytest
import scipy.stats
import torch

import treadle as td
from tests.ops.harness import assert_same


@pytest.mark.parametrize(
    ("name", "arguments", "law"),
    [
        ("cauchy_", (1, 2), scipy.stats.cauchy(1, 2)),
        ("log_normal_", (0, 0.5), scipy.stats.lognorm(0.5)),
        ("geometric_", (0.3,), scipy.stats.geom(0.3)),
        ("random_", (-2, 7), scipy.stats.randint(-2, 7)),
        ("random_", (5,), scipy.stats.randint(0, 5)),
    ],
)
def test_draws_follow_their_distribution(name, arguments, law):
    td.manual_seed(0)
    draws = getattr(td.empty(20_000), name)(*arguments)
    for limit in law.ppf([0.05, 0.3, 0.6, 0.95]):
        assert (draws <= limit).float().mean().item() == pytest.approx(law.cdf(limit), abs=0.015)


@pytest.mark.parametrize(
    "call",
    [
        lambda lib: [lib.zeros(7, 3).fill_diagonal_(2, wrap=wrap) for wrap in (False, True)],
        lambda lib: [lib.zeros(2, 2, 2).fill_diagonal_(1)],
        lambda lib: [lib.vander(lib.arange(3)), lib.vander(lib.arange(3.0), 2, increasing=True)],
        lambda lib: lib.unravel_index(lib.tensor([[0, 7], [23, 11]]), (2, 3, 4)),
        lambda lib: [lib.isin(2, lib.arange(3)), lib.isin(lib.arange(3), 1, invert=True)],
        lambda lib: [lib.isin(lib.tensor([1, lib.inf, lib.nan]), lib.arange(-1.0, 40).log())],
        lambda lib: [lib.ldexp(lib.tensor([2.0**-140]), lib.tensor([200]))],
        lambda lib: lib.tensor([1, lib.nan, 3, 2]).quantile(lib.tensor([0.0, 0.5])),
        lambda lib: [lib.tensor([1, lib.nan, 3, 2]).nanquantile(0.75)],
        lambda lib: lib.tensor([1, lib.nan, 3, lib.nan]).cummin(0),
        lambda lib: [
            lib.tensor([[5, 2], [-7, 1]]).scatter_reduce(0, *[lib.eye(2).long()] * 2, "mean")
        ],
        lambda lib: [lib.asarray([1, 2], dtype=lib.float64), lib.asarray(lib.ones(2), copy=True)],
    ],
)
def test_results_are_those_of_pytorch(call):
    assert_same(list(call(td)), list(call(torch)))


def test_logcumsumexp_gives_no_gradient_to_a_masked_start():
    x = td.tensor([-td.inf, -td.inf, -1000, 1000], requires_grad=True)
    x.logcumsumexp(0)[2:].sum().backward()
    assert x.grad.tolist() == [0, 0, 1, 1]


def segment_max(lib, x):
    index = (lib.arange(x.shape[0]) % 3).unsqueeze(1).expand_as(x)
    return x.new_zeros(3, x.shape[1]).scatter_reduce(0, index, x, "amax", include_self=False)


@pytest.mark.parametrize(
    "call",
    [
        lambda lib, x: x.unfold(0, 3, 2) * 2,
        lambda lib, x: x.as_strided((x.shape[0] - 1, 2), (2, 3)) * 2,
        lambda lib, x: x.logcumsumexp(0),
        lambda lib, x: x.quantile(0.4, 0),
        lambda lib, x: x.cummax(0).values,
        lambda lib, x: x.slice_scatter(x[:-1].sin(), 0, 1),
        lambda lib, x: x.masked_scatter(x > 0, x.cos()),
        segment_max,
    ],
)
def test_sizes_may_change_from_call_to_call(call):
    def with_gradient(lib, x):
        y = call(lib, x)
        return y.detach(), *lib.autograd.grad(y.sin().sum(), x)

    captured = td.capture(functools.partial(with_gradient, td))
    torch.manual_seed(0)
    for size in 9, 12, 13, 10:
        x = torch.randn(size, 4, dtype=torch.float64, requires_grad=True)
        expected, ours = with_gradient(torch, x), td.tensor(x.detach().numpy(), requires_grad=True)
        assert_same(with_gradient(td, ours), expected)
        assert_same(captured(ours), expected)
