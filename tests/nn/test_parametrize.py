"""Weights that are computed from other tensors."""

import copy

import pytest

import treadle as td
from tests.nn.twins import assert_calls_agree, randn, twins
from treadle import nn
from treadle.nn.utils import parametrizations, parametrize


def symmetric(nn):
    class Symmetric(nn.Module):
        def forward(self, x):
            return x.triu() + x.triu(1).T

        def right_inverse(self, x):
            return x.triu()

    return nn.utils.parametrize.register_parametrization(nn.Linear(3, 3), "weight", Symmetric())


def ready_made(name, outputs, **options):
    return lambda nn: getattr(nn.utils.parametrizations, name)(nn.Linear(3, outputs), **options)


def stacked(nn):
    return nn.utils.parametrizations.spectral_norm(symmetric(nn))


BUILDERS = {
    "own": symmetric,
    "stacked": stacked,
    "weight_norm": ready_made("weight_norm", 4),
    "spectral_norm": ready_made("spectral_norm", 4, n_power_iterations=2),
    "cayley": ready_made("orthogonal", 2, orthogonal_map="cayley"),
    "matrix_exp": ready_made("orthogonal", 3),
    "householder": ready_made("orthogonal", 4),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_parametrized_layer_follows_pytorch(name):
    assert_calls_agree(*twins(BUILDERS[name]), randn(5, 3))


def test_assigning_goes_through_the_inverse_and_removing_keeps_the_parameter():
    layer, value = symmetric(nn), td.ones(3, 3)
    original = layer.parametrizations.weight.original
    layer.weight = value
    td.testing.assert_close(copy.deepcopy(layer).weight, value)
    td.testing.assert_close(original, value.triu())
    parametrize.remove_parametrizations(layer, "weight")
    assert layer.weight is original and not parametrize.is_parametrized(layer)
    td.testing.assert_close(layer.state_dict()["weight"], value)


def test_a_parametrization_that_changes_the_shape_is_refused_and_changes_nothing():
    layer = nn.Linear(3, 3)
    with pytest.raises(ValueError, match=r"give float32\[3, 3\], but got float32\[9\]"):
        parametrize.register_parametrization(layer, "weight", nn.Flatten(0))
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_a_cached_weight_is_computed_once():
    layer = symmetric(nn)
    with parametrize.cached():
        assert layer.weight is layer.weight
    assert layer.weight is not layer.weight


def test_the_keys_of_the_older_weight_norm_load():
    old, new = nn.utils.weight_norm(nn.Linear(3, 2)), parametrizations.weight_norm(nn.Linear(3, 2))
    new.load_state_dict(old.state_dict())
    td.testing.assert_close(new.weight, old.weight)


@pytest.mark.parametrize("use_trivialization", [False, True])
def test_an_orthogonal_weight_takes_the_matrix_that_it_is_given(use_trivialization):
    layer = parametrizations.orthogonal(nn.Linear(3, 5), use_trivialization=use_trivialization)
    td.testing.assert_close(layer.weight.T @ layer.weight, td.eye(3))
    layer.weight = value = nn.init.orthogonal_(td.empty(5, 3))
    td.testing.assert_close(layer.weight, value)
