"""Draws follow their densities, and have the right gradients."""

import contextlib

import numpy as np
import pytest
import scipy.special
import scipy.stats

import treadle as td
from tests.distributions.test_distributions import CASES, Kit
from treadle import distributions as D


def defined(ask):
    with contextlib.suppress(NotImplementedError):
        return ask() if ask().isfinite().all() else None


@pytest.mark.parametrize("name", [name for name in CASES if "categorical " not in name])
def test_samples_follow_the_density(name):
    td.manual_seed(0)
    d = CASES[name](kit := Kit(td))
    draws = d.sample((20_000,))

    def assert_near_zero(values):
        values = values.detach().numpy()
        assert (abs(values.mean(0)) <= 5 * values.std(0) / len(values) ** 0.5 + 1e-9).all()

    logs = d.log_prob(draws)
    if (variance := defined(lambda: d.variance)) is not None and name != "VonMises":
        assert_near_zero(draws - d.mean)
        assert_near_zero((draws - d.mean).square() - variance)
    if (entropy := defined(d.entropy)) is not None:
        assert_near_zero(logs + entropy)
    if not hasattr(d.support, "lower_bound") or not isinstance(d.support.lower_bound, td.Tensor):
        # The gradient of the log density has a mean of zero.
        parts = [
            td.autograd.grad(x.mean(), kit.leaves, retain_graph=True, allow_unused=True)
            for x in logs.chunk(20)
        ]
        for grads in zip(*parts, strict=True):
            if grads[0] is not None:
                assert_near_zero(td.stack(grads))


@pytest.mark.parametrize("concentration", [1e-2, 0.3, 1, 2.5, 9, 150, 1e5])
def test_the_gradient_of_a_gamma_draw_is_that_of_its_quantile(concentration):
    td.manual_seed(0)
    a = td.full((400,), concentration, dtype=td.float64, requires_grad=True)
    (x := D.Gamma(a, 1).rsample()).sum().backward()
    x, step = x.detach().numpy(), 1e-5 * concentration
    level = scipy.special.gammainc(concentration, x)
    low, high = (scipy.special.gammaincinv(concentration + h, level) for h in (-step, step))
    expected = x * np.log(high / low) / (2 * step)
    np.testing.assert_allclose(a.grad.numpy()[x > 1e-300], expected[x > 1e-300], rtol=1e-5)


def test_beta_and_dirichlet_draws_have_the_gradient_of_their_mean():
    td.manual_seed(0)
    a = td.tensor([0.4, 1.0, 3.0], requires_grad=True)
    for d in D.Dirichlet(a), D.Beta(a, a.flip(0)):
        found, expected = (
            td.autograd.grad(x[0], a, retain_graph=True)
            for x in (d.rsample((40_000,)).mean(0), d.mean)
        )
        td.testing.assert_close(found, expected, rtol=0.03, atol=1e-3)


def test_tiny_concentrations_give_draws_at_the_ends_with_finite_densities():
    td.manual_seed(0)
    d = D.Beta(1e-3, 3e-3)
    draws = d.sample((4000,))
    assert ((draws - 0.5).abs() > 0.49).float().mean() > 0.98
    assert draws.mean().item() == pytest.approx(0.25, abs=0.03)
    assert d.log_prob(draws).isfinite().all()


def test_poisson_and_binomial_draw_from_the_generator_that_they_are_given():
    def draws():
        generator, rates = td.Generator().manual_seed(0), td.full((4000,), 30.0)
        return td.poisson(rates, generator), td.binomial(rates, rates / 40, generator)

    td.testing.assert_close(found := draws(), draws())
    assert [x.mean().item() for x in found] == pytest.approx([30, 22.5], rel=0.01)
    with pytest.raises(RuntimeError, match="rates >= 0"):
        td.poisson(td.tensor(-1.0))


def test_each_row_of_a_categorical_draws_from_its_own_classes():
    td.manual_seed(0)
    d = D.Categorical(td.tensor([[1.0, 0, 3], [0, 1, 0]]))
    draws = d.sample((100, 100)).reshape(-1, 2).numpy()
    np.testing.assert_allclose(np.bincount(draws[:, 0]) / 10_000, [0.25, 0, 0.75], rtol=0.06)
    assert (draws[:, 1] == 1).all()
    assert (d.sample().shape, d.sample((0,)).shape) == ((2,), (0, 2))


def test_rsample_is_differentiable_in_the_parameters():
    loc, scale = td.tensor(1.0, requires_grad=True), td.tensor(2.0, requires_grad=True)
    draw = D.Normal(loc, scale).rsample()
    draw.backward()
    assert (loc.grad.item(), scale.grad.item()) == pytest.approx((1, (draw.item() - 1) / 2), 1e-4)
