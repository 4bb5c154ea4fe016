"""Initialisation: the random streams differ from PyTorch's, so distributions are compared."""

import numpy as np
import pytest
import torch

import treadle as td
from treadle import nn

SHAPE = (60, 40, 5)


def assert_same_distribution(ours, theirs):
    """By the two-sample test of Kolmogorov and Smirnov, at a level of about one in 100,000."""
    ours, theirs = (np.sort(x.detach().numpy(), axis=None) for x in (ours, theirs))
    gaps = np.searchsorted(ours, ours) - np.searchsorted(theirs, ours)
    assert np.abs(gaps).max() < 2.5 * np.sqrt(2 * len(ours))


@pytest.fixture(autouse=True)
def _seeded():
    td.manual_seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("constant_", {"val": 3}),
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 1, "std": 2}),
        ("trunc_normal_", {"mean": 1, "std": 2, "a": -1, "b": 6}),
        ("trunc_normal_", {"std": 0.02}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 2}),
    ],
)
def test_initialisers_draw_what_pytorch_draws(name, options):
    parameter = nn.Parameter(td.empty(SHAPE))
    assert getattr(nn.init, name)(parameter, **options) is parameter
    assert parameter.is_leaf
    assert_same_distribution(parameter, getattr(torch.nn.init, name)(torch.empty(SHAPE), **options))


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.Linear(30, 400),
        lambda nn: nn.Embedding(100, 40),
        lambda nn: nn.MultiheadAttention(64, 2, add_bias_kv=True),
        lambda nn: nn.Transformer(64, 2, 1, 1, 96, batch_first=True),
    ],
)
def test_layers_start_as_in_pytorch(build):
    for pair in zip(build(nn).parameters(), build(torch.nn).parameters(), strict=True):
        assert_same_distribution(*pair)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_orthogonal_weights_have_equal_singular_values(shape):
    weight = nn.init.orthogonal_(td.empty(shape), gain=2)
    assert np.linalg.svd(weight.numpy(), compute_uv=False) == pytest.approx([2] * 3, abs=1e-5)


@pytest.mark.parametrize("name", ["linear", "conv2d", "tanh", "relu", "leaky_relu", "selu"])
def test_gains_are_those_of_pytorch(name):
    assert nn.init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))


def test_a_vector_has_no_fans():
    with pytest.raises(ValueError, match=r"2 or more dimensions, but got \[3\]"):
        nn.init.xavier_uniform_(td.empty(3))


def test_a_truncation_far_in_the_tail_is_refused_and_not_drawn_as_a_constant():
    assert nn.init.trunc_normal_(td.empty(50), a=5, b=6).unique().numel() == 50
    with pytest.raises(ValueError, match="too little"):
        nn.init.trunc_normal_(td.empty(4), a=9, b=12)
