"""Distributions against PyTorch, in values and gradients, and their checks in captured code."""

import contextlib
import math
import re
from functools import partial

import numpy as np
import pytest
import scipy.special
import scipy.stats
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
            with contextlib.suppress(NotImplementedError):  # as of Gamma's cdf, in both
                grads = self.lib.autograd.grad(
                    total, self.leaves, retain_graph=True, allow_unused=True
                )
        zeros = [np.zeros(tuple(leaf.shape)) for leaf in self.leaves]
        grads = [zero if g is None else g.numpy() for g, zero in zip(grads, zeros, strict=False)]
        return [value.detach().numpy(), *(grads or zeros)]


@pytest.fixture(autouse=True)
def _constants_of_pytorch_in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def assert_same(ours, theirs, what):
    assert (ours is None) == (theirs is None), what
    for got, expected in zip(ours or (), theirs or (), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-7, atol=1e-9, err_msg=what, strict=True)


#: By the kinds of their parameters: real, positive, large, a probability, or a temperature.
FAMILIES = {
    "rp": "Laplace Cauchy Gumbel LogNormal LogisticNormal VonMises",
    "p": "Exponential HalfNormal HalfCauchy Chi2 Poisson",
    "pp": "Gamma",
    "ll": "Beta Kumaraswamy Weibull InverseGamma FisherSnedecor Pareto",
    "u": "Geometric ContinuousBernoulli OneHotCategorical OneHotCategoricalStraightThrough",
    "tu": "RelaxedBernoulli RelaxedOneHotCategorical",
}


def family(name, kinds, k):
    makers = {
        "r": lambda: k.real(3) / 2,
        "p": lambda: k.positive(2, 3),
        "l": lambda: k.positive(2, 3) * 4 + 12,
        "u": lambda: k.real(2, 3).sigmoid(),
        "t": lambda: k.positive() + 1,
    }
    return getattr(k.d, name)(*(makers[kind]() for kind in kinds))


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
    "low rank": lambda k: k.d.LowRankMultivariateNormal(k.real(2, 3), k.real(3, 2), k.positive(3)),
    "wishart": lambda k: k.d.Wishart(k.positive(2) + 5, k.definite(3, 3) / 9),
    "lkj": lambda k: k.d.LKJCholesky(4, k.positive(2)),
    "dirichlet": lambda k: k.d.Dirichlet(k.positive(2, 3) + 1),
    "student": lambda k: k.d.StudentT(k.positive(2, 3) + 9, k.real(3), k.positive(3)),
    "generalized pareto": lambda k: k.d.GeneralizedPareto(
        k.real(3), k.positive(2, 3), k.real(3) / 9
    ),
    "binomial": lambda k: k.d.Binomial(6, logits=k.real(2, 3)),
    "negative binomial": lambda k: k.d.NegativeBinomial(k.positive(3) * 4, k.real(2, 3).sigmoid()),
    "multinomial": lambda k: k.d.Multinomial(4, logits=k.real(2, 3)),
    "mixture": lambda k: k.d.MixtureSameFamily(k.d.Categorical(k.positive(2, 3)), k.normal(2, 3)),
    "mixture of vectors": lambda k: k.d.MixtureSameFamily(
        k.d.Categorical(k.positive(2, 3)), k.d.Independent(k.normal(2, 3, 2), 1)
    ),
    **{
        name: partial(family, name, kinds)
        for kinds, names in FAMILIES.items()
        for name in names.split()
    },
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
#: Where PyTorch is no oracle: it lacks it, gives NaN, or uses short polynomials.
UNLIKE = {
    ("RelaxedBernoulli", "icdf"),
    ("Kumaraswamy", "mode"),
    ("VonMises", "log_prob"),
    ("VonMises", "variance"),
    ("VonMises", "stddev"),
}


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
        if (type(ours).__name__, name) in UNLIKE:
            continue
        assert_same(
            *(k.outcome(partial(ask, k.lib, d)) for k, d in zip(kits, pair, strict=True)), name
        )


def built(kind):
    return CASES.get(kind.__name__) or CASES[re.sub(r"\B(?=[A-Z])", " ", kind.__name__).lower()]


OF_SEVERAL_KINDS = {
    "Independent",
    "TransformedDistribution",
    "ExponentialFamily",
    "Bernoulli",
    "Categorical",
}
PAIRS = {
    name: (build, build)
    for name, build in CASES.items()
    if "affine" not in name and name != "wishart"
} | {
    **{
        f"{p.__name__}, {q.__name__}": (built(p), built(q))
        for p, q in torch.distributions.kl._KL_REGISTRY
        if p is not q
        and not (
            p.__name__ in OF_SEVERAL_KINDS
            or "Multivariate" in p.__name__
            or q.__name__ == "Bernoulli"
        )
    },
    "uniform in beta": (lambda k: k.d.Uniform(k.positive(2, 3) / 9, 0.9), CASES["Beta"]),
    "uniform in gamma": (lambda k: k.d.Uniform(k.positive(2, 3), 2), CASES["Gamma"]),
    "uniform in pareto": (lambda k: k.d.Uniform(k.positive(3) + 20, 30), CASES["Pareto"]),
    "pareto in pareto": (CASES["Pareto"], lambda k: k.d.Pareto(k.positive(3), 2)),
    "bernoulli, poisson": (CASES["bernoulli probs"], CASES["Poisson"]),
    "low rank, precision": (CASES["low rank"], CASES["precision"]),
    "covariance, low rank": (CASES["covariance"], CASES["low rank"]),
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


def test_the_divergence_of_wisharts_has_the_value_of_pytorch_and_a_gradient():
    """PyTorch's has none with respect to `p`, and mixes the members of a batch."""

    def divergence(lib, df, factor):
        p = lib.distributions.Wishart(df, factor @ factor.mT)
        return lib.distributions.kl_divergence(
            p, lib.distributions.Wishart(7.0, lib.eye(2).double())
        )

    ours, theirs = ([k.positive() + 5, k.lower(2, 2)] for k in (Kit(td), Kit(torch)))
    assert divergence(td, *ours).item() == pytest.approx(divergence(torch, *theirs).item())
    assert td.autograd.gradcheck(
        partial(divergence, td), [x.detach().requires_grad_() for x in ours]
    )


def test_what_pytorch_only_approximates_is_exact():
    x = np.array([-3.0, 0.1, 2.0])
    for k in 0.01, 3.0, 900.0:
        found = D.VonMises(0.5, td.tensor(k, dtype=td.float64)).log_prob(td.tensor(x))
        np.testing.assert_allclose(found.numpy(), scipy.stats.vonmises(k, 0.5).logpdf(x))
    assert D.Kumaraswamy(2.0, 5.0).mode.item() == pytest.approx(1 / 3)
    count = td.tensor(5e6)
    assert D.Poisson(count).log_prob(count).item() == pytest.approx(
        scipy.stats.poisson(5e6).logpmf(5e6)
    )
    for logit in 0.0, 5e-7, -5e-3, 2e-2, 300.0:
        d = D.ContinuousBernoulli(logits=td.tensor(logit, dtype=td.float64))
        grid = (td.arange(10**5, dtype=td.float64) + 0.5) / 10**5
        weights = d.log_prob(grid).exp()
        found = [weights.mean(), (weights * grid).mean(), (weights * (grid - d.mean) ** 2).mean()]
        assert [x.item() for x in found] == pytest.approx(
            [1, d.mean.item(), d.variance.item()], 1e-5
        )
        td.testing.assert_close(d.cdf(d.icdf(grid[::999])), grid[::999])


@pytest.mark.parametrize(
    "name",
    [
        "Gamma",
        "Beta",
        "Gumbel",
        "wishart",
        "lkj",
        "multinomial",
        "negative binomial",
        "mixture",
        "VonMises",
        "low rank",
        "LogisticNormal",
    ],
)
def test_captured_draws_densities_and_gradients_equal_eager_ones(name):
    kit = Kit(td)
    CASES[name](kit)

    def run(*leaves):
        twin, rest = Kit(td), list(leaves)
        twin.real = lambda *shape: rest.pop(0)
        d = CASES[name](twin)
        draw = d.rsample((2,)) if d.has_rsample else d.sample((2,))
        return draw.detach(), td.autograd.grad(d.log_prob(draw).sum() + draw.sum(), leaves)

    def twice(function):
        td.manual_seed(0)
        return [function(*kit.leaves) for _ in range(2)]

    td.testing.assert_close(twice(td.capture(run)), twice(run))


def test_an_exponential_family_derives_its_entropy_and_divergence():
    class Waiting(D.ExponentialFamily):
        _mean_carrier_measure = 0

        def __init__(self, rate):
            self.rate = rate
            super().__init__(rate.shape)

        _natural_params = property(lambda self: (-self.rate,))

        def _log_normalizer(self, natural):
            return -(-natural).log()

    a, b = td.tensor([0.5, 2.0], requires_grad=True), td.tensor(3.0)
    found, expected = (
        kind(a).entropy() + 2 * D.kl_divergence(kind(a), kind(b))
        for kind in (Waiting, D.Exponential)
    )
    td.testing.assert_close(found, expected)
    td.testing.assert_close(*(td.autograd.grad(x.sum(), a) for x in (found, expected)))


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
    "rate": (lambda x: D.Poisson(x).sample() * 0, [1.0], [-1.0], "rate to be at least 0"),
    "count": (lambda x: D.Binomial(3, 0.5).log_prob(x), [3.0], [4.0], "value to be whole"),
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
