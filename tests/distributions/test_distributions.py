"""Distributions against PyTorch, in values and gradients, and their checks in captured code."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import treadle as td
from treadle import distributions as D


class Kit:
    """Seeded float64 parameters in one library, and the gradients with respect to them."""

    def __init__(self, lib):
        self.lib, self.d = lib, lib.distributions
        self.rng, self.leaves = np.random.default_rng(0), []

    def real(self, *shape):
        self.leaves.append(self.lib.tensor(np.array(self.rng.normal(size=shape))).requires_grad_())
        return self.leaves[-1]

    def positive(self, *shape):
        return self.real(*shape).sigmoid() + 0.3

    def lower(self, *shape):
        matrix = self.real(*shape)
        return matrix.tril(-1) + self.lib.diag_embed(matrix.diagonal(0, -2, -1).exp())

    def definite(self, *shape):
        factor = self.lower(*shape)
        return factor @ factor.mT

    def normal(self, *shape):
        return self.d.Normal(self.real(*shape) / 3, self.positive(*shape) / 2)

    def outcome(self, function):
        """The value of `function()` and its gradients, or None if it is not implemented."""
        try:
            value = function()
        except NotImplementedError:
            return None
        grads = []
        if value.requires_grad and bool(value.isfinite().all()):
            weights = self.lib.tensor(np.random.default_rng(1).normal(size=tuple(value.shape)))
            total = (value * weights).sum()
            grads = self.lib.autograd.grad(total, self.leaves, retain_graph=True, allow_unused=True)
        zeros = [np.zeros(tuple(leaf.shape)) for leaf in self.leaves]
        grads = [zero if g is None else g.numpy() for g, zero in zip(grads, zeros, strict=False)]
        return [value.detach().numpy(), *(grads or zeros)]


def assert_same(ours, theirs, what):
    assert (ours is None) == (theirs is None), what
    for got, expected in zip(ours or (), theirs or (), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-7, atol=1e-9, err_msg=what, strict=True)


CASES = {
    "normal": lambda k: k.d.Normal(k.real(2, 3), k.positive(3)),
    "normal with a number": lambda k: k.d.Normal(k.real(), 2),
    "uniform": lambda k: k.d.Uniform(-k.positive(2, 3), k.positive(3)),
    "bernoulli probs": lambda k: k.d.Bernoulli(k.real(2, 3).sigmoid()),
    "bernoulli logits": lambda k: k.d.Bernoulli(logits=k.real(2, 3)),
    "categorical probs": lambda k: k.d.Categorical(k.positive(2, 3)),
    "categorical logits": lambda k: k.d.Categorical(logits=k.real(2, 3)),
    "categorical without batch": lambda k: k.d.Categorical(logits=k.real(3)),
    "covariance": lambda k: k.d.MultivariateNormal(k.real(2, 3), k.definite(3, 3)),
    "precision": lambda k: k.d.MultivariateNormal(k.real(3), None, k.definite(2, 3, 3)),
    "scale_tril": lambda k: k.d.MultivariateNormal(k.real(2, 3), scale_tril=k.lower(2, 3, 3)),
    "independent": lambda k: k.d.Independent(k.normal(2, 3), 1),
    "independent bernoulli": lambda k: k.d.Independent(k.d.Bernoulli(logits=k.real(2, 3)), 2),
    "tanh": lambda k: k.d.TransformedDistribution(k.normal(2, 3), k.d.TanhTransform()),
    "tanh of events": lambda k: k.d.TransformedDistribution(
        k.d.Independent(k.normal(2, 3), 1), [k.d.TanhTransform(), k.d.AffineTransform(1, -2)]
    ),
    "broadcasting affine": lambda k: k.d.TransformedDistribution(
        k.normal(3), [k.d.AffineTransform(k.real(2, 3), k.real(3)), k.d.ExpTransform()]
    ),
    "affine on events": lambda k: k.d.TransformedDistribution(
        k.normal(2, 3), [k.d.AffineTransform(0, k.real(3), event_dim=1), k.d.SigmoidTransform()]
    ),
    "composed and inverted": lambda k: k.d.TransformedDistribution(
        k.normal(2, 3),
        k.d.ComposeTransform(
            [k.d.ExpTransform(), k.d.AffineTransform(0, 3), k.d.ExpTransform().inv]
        ),
    ),
}
ATTRIBUTES = ["mean", "mode", "variance", "stddev", "probs", "logits", "scale_tril"]
ATTRIBUTES += ["covariance_matrix", "precision_matrix"]


@pytest.mark.parametrize("expand", [False, True], ids=["plain", "expanded"])
@pytest.mark.parametrize("build", CASES.values(), ids=CASES)
def test_values_and_gradients_match_pytorch(build, expand):
    kits = Kit(td), Kit(torch)
    ours, theirs = pair = [d.expand((4, *d.batch_shape)) if expand else d for d in map(build, kits)]
    for name in ("batch_shape", "event_shape", "has_rsample", "has_enumerate_support"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.support.event_dim == theirs.support.event_dim

    td.manual_seed(0)
    sample = ours.sample((2,))
    assert not sample.requires_grad
    np.testing.assert_array_equal(
        np.zeros_like(sample.numpy()), np.zeros_like(theirs.sample((2,)).numpy()), strict=True
    )
    levels = np.random.default_rng(0).uniform(size=tuple(sample.shape))
    questions = {
        "log_prob": lambda lib, d: d.log_prob(lib.tensor(sample.numpy())),
        "cdf": lambda lib, d: d.cdf(lib.tensor(sample.numpy())),
        "icdf": lambda lib, d: d.icdf(lib.tensor(levels)),
        "entropy": lambda lib, d: d.entropy(),
        "perplexity": lambda lib, d: d.perplexity(),
        "enumerate_support": lambda lib, d: d.enumerate_support(),
    }
    for name in ATTRIBUTES:
        if hasattr(type(theirs), name):
            questions[name] = lambda lib, d, name=name: getattr(d, name)
    for name, ask in questions.items():
        assert_same(
            *(k.outcome(partial(ask, k.lib, d)) for k, d in zip(kits, pair, strict=True)), name
        )


PAIRS = {name: (build, build) for name, build in CASES.items() if "affine" not in name} | {
    "uniform in uniform": (CASES["uniform"], lambda k: k.d.Uniform(k.real() - 9, 9)),
    "uniform, normal": (CASES["uniform"], CASES["normal"]),
    "normal, uniform": (CASES["normal"], CASES["uniform"]),
    "covariance, precision": (CASES["covariance"], CASES["precision"]),
    "probs, logits": (CASES["bernoulli probs"], CASES["bernoulli logits"]),
    "no formula": (CASES["normal"], CASES["tanh"]),
}


@pytest.mark.parametrize(("p", "q"), PAIRS.values(), ids=PAIRS)
def test_divergences_match_pytorch(p, q):
    outcomes = (k.outcome(partial(k.d.kl_divergence, p(k), q(k))) for k in (Kit(td), Kit(torch)))
    assert_same(*outcomes, "kl_divergence")


@pytest.mark.parametrize(
    "name", ["normal", "uniform", "bernoulli logits", "covariance", "precision"]
)
def test_samples_have_the_stated_moments(name):
    td.manual_seed(0)
    with td.no_grad():
        d = CASES[name](Kit(td))
        draws = d.sample((20_000,))
        standard = ((draws - d.mean) / d.stddev).numpy()
        surprise = -d.log_prob(draws).mean(0)
        np.testing.assert_allclose(standard.mean(0), 0, atol=0.03)
        np.testing.assert_allclose(standard.var(0), 1, atol=0.05)
        np.testing.assert_allclose(surprise.numpy(), d.entropy().numpy(), atol=0.04)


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


def test_normal_quantiles_reach_into_the_tails():
    levels = np.array([0, 1e-7, 1e-3, 0.5, 0.5 + 1e-9, 1 - 1e-7, 1, 2])
    ours, theirs = (lib.distributions.Normal(0, 1).icdf(lib.tensor(levels)) for lib in (td, torch))
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-9)


def test_masked_classes_leave_entropy_divergence_and_gradients_finite():
    logits = td.tensor([0.0, 1.0, 2.0], requires_grad=True)
    masked = D.Categorical(logits=logits + td.tensor([0, 0, -math.inf]))
    full = D.Categorical(logits=td.zeros(3))
    total = masked.entropy() + 2 * D.kl_divergence(masked, full) + D.kl_divergence(masked, masked)
    total.backward()
    share = 1 / (1 + math.e)
    entropy = -share * math.log(share) - (1 - share) * math.log(1 - share)
    assert total.item() == pytest.approx(2 * math.log(3) - entropy)
    assert logits.grad.isfinite().all()
    assert D.kl_divergence(full, masked).item() == math.inf
    assert D.kl_divergence(D.Bernoulli(0.5), D.Bernoulli(1.0)).item() == math.inf
    assert D.kl_divergence(D.Bernoulli(0.5), D.Bernoulli(logits=40)).isfinite()


def test_a_cached_tanh_gives_finite_log_probs_where_it_saturates():
    d = D.TransformedDistribution(D.Normal(td.full((3,), 30.0), 1), D.TanhTransform(cache_size=1))
    draw = d.rsample()
    assert (draw == 1).all() and d.log_prob(draw).isfinite().all()


def test_a_subclass_declares_constraints_and_divergences():
    class Exponential(D.Distribution):
        arg_constraints = {"rate": D.constraints.positive}  # noqa: RUF012

        def __init__(self, rate):
            self.rate = td.tensor(rate)
            super().__init__()

    class Narrow(D.Normal):
        pass

    D.register_kl(Exponential, D.Normal)(lambda p, q: p.rate)
    assert D.kl_divergence(Exponential(2.0), Narrow(0, 1)).item() == 2
    with pytest.raises(ValueError, match="Exponential: expected rate to be above 0"):
        Exponential(-1.0)


#: A computation on `x`, a good `x`, a bad `x`, and the complaint about it.
CHECKS = {
    "scale": (lambda x: D.Normal(0, x).entropy(), [1.0, 2], [1.0, -2], "scale.*holds -2"),
    "nan": (lambda x: D.Normal(x, 1).entropy(), [1.0, 2], [1, math.nan], "loc.*holds nan"),
    "bounds": (lambda x: D.Uniform(x, 1).mean, [0.0], [1.0], "low to be below"),
    "outside": (lambda x: D.Uniform(0, 1).log_prob(x), [0.5], [3.0], "value.*holds 3"),
    "probs": (lambda x: D.Bernoulli(x).entropy(), [0.5], [1.5], "probs.*from 0 to 1"),
    "half": (lambda x: D.Bernoulli(0.3).log_prob(x), [1.0], [0.5], "value to be whole"),
    "simplex": (lambda x: D.Categorical(x).entropy(), [1.0, 2], [-1.0, 2], "non-negative"),
    "logits": (lambda x: D.Categorical(logits=x).mode, [1.0, 2], [1, math.nan], "logits"),
    "class": (lambda x: D.Categorical(td.ones(3)).log_prob(x), [2], [3], "from 0 to 2.*holds 3"),
    "covariance": (
        lambda x: D.MultivariateNormal(td.zeros(2), x).entropy(),
        [[1e-8, 0.5], [0.5, 1e8]],
        [[1.0, 2], [2, 1]],
        "positive definite",
    ),
    "triangle": (
        lambda x: D.MultivariateNormal(td.zeros(2), scale_tril=x).entropy(),
        [[1.0, 0], [2, 1]],
        [[1.0, 2], [0, 1]],
        "lower triangular",
    ),
}


@pytest.mark.parametrize("captured", [False, True], ids=["eager", "captured"])
@pytest.mark.parametrize(("function", "good", "bad", "complaint"), CHECKS.values(), ids=CHECKS)
def test_values_outside_their_constraints_raise(function, good, bad, complaint, captured):
    run = td.capture(function) if captured else function
    td.testing.assert_close(run(td.tensor(good)), function(td.tensor(good)))
    with pytest.raises(ValueError, match=complaint):
        run(td.tensor(bad))


def test_validation_can_be_turned_off():
    assert D.Normal(0, -1, validate_args=False).entropy().isnan()
    D.Distribution.set_default_validate_args(False)
    try:
        assert D.Uniform(0, 1).log_prob(td.tensor(3.0)).item() == -math.inf
    finally:
        D.Distribution.set_default_validate_args(True)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: D.Categorical(), "exactly one of probs, logits"),
        (lambda: D.Categorical(td.tensor(1.0)), "last dimension"),
        (lambda: D.Normal([0], 1), "tensors or numbers"),
        (lambda: D.Normal(td.zeros(2), 1).log_prob(td.zeros(3)), "do not broadcast"),
        (lambda: D.Independent(D.Normal(0, 1), 1), "from 0 to 0"),
        (lambda: D.MultivariateNormal(td.zeros(3), td.eye(2)), r"got \[3\] and \[2, 2\]"),
        (lambda: D.MultivariateNormal(td.zeros(2), td.eye(2)).log_prob(td.ones(1)), r"in \[2\]"),
    ],
)
def test_wrong_shapes_and_types_are_named(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()


def test_a_captured_policy_draws_and_scores_as_the_eager_one():
    prior = D.Categorical(td.tensor([1.0, 2.0, 3.0]))

    def act(x):
        choice = D.Categorical(logits=x)
        squashed = D.TransformedDistribution(D.Normal(x, 0.5), D.TanhTransform(cache_size=1))
        kind, amount = choice.sample(), squashed.rsample()
        return kind, amount, squashed.log_prob(amount), D.kl_divergence(choice, prior)

    def run(policy):
        td.manual_seed(0)
        return [policy(td.randn(4, 3)) for _ in range(3)]

    td.testing.assert_close(run(td.capture(act)), run(act))
