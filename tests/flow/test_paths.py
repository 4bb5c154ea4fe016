"""Conditional paths, the noise term and the sampler."""

import copy
import gc
import math
import warnings
import weakref

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from treadle import flow, nn
from treadle.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The sample")

#: Keys 0 and 1 are duplicates, 2 to 11 have geometry, and from 12 on the shape is another.
BATCHES = {"batched": [4, 2, 9], "mixed": [4, 12, 0], "fallback": [13, 12, 1]}


@pytest.fixture
def cache(estimate):
    td.manual_seed(0)
    data = td.randn(12, 2, 3)
    data[1] = data[0]
    return estimate(data, td.randn(6, 3, 2), d_cdc=3)[0]


def randn(*shape):
    return td.randn(*shape, dtype=td.float64)


def G(z, V, L):
    z, V, L = (x.detach().double().numpy() for x in (z, V, L))
    rows = [v.T @ (np.sqrt(values) * (v @ x.ravel())) for x, v, values in zip(z, V, L, strict=True)]
    return td.tensor(np.reshape(rows, z.shape))


def test_the_path_follows_its_formula_and_the_target_is_its_derivative(cache):
    x1, x0, t, pair = (
        randn(3, 2, 3),
        randn(3, 2, 3),
        randn(3).sigmoid(),
        cache.eigenpairs([4, 0, 9]),
    )
    for eigenpairs, shaped in ((pair, G(x0, *pair)), (None, 0)):
        x_t, target = flow.conditional_path(x1, x0, t, eigenpairs)
        times = t[:, None, None]
        assert_close(x_t, times * x1 + (1 - times) * x0 + times * shaped)
        assert_close(target, (flow.conditional_path(x1, x0, t + 1e-3, eigenpairs)[0] - x_t) / 1e-3)
        assert_close(flow.conditional_path(x1, x0, 0, eigenpairs)[0], x0)
        assert_close(flow.conditional_path(x1, x0, 1.0, eigenpairs)[0], x1 + shaped)


def test_the_path_has_right_gradients(cache):
    V, L = (x.double() for x in cache.eigenpairs([4, 2, 9]))
    inputs = [x.requires_grad_() for x in (randn(3, 2, 3), randn(3, 2, 3), randn(3), V, L)]
    assert td.autograd.gradcheck(
        lambda a, b, t, *pair: flow.conditional_path(a, b, t, pair), inputs
    )


def test_a_captured_step_trains_as_the_eager_loop_does(cache):
    data, models = td.randn(12, 2, 3), [nn.Linear(3, 3)]
    models.append(copy.deepcopy(models[0]))
    eager, captured = (td.optim.SGD(model.parameters(), lr=0.1) for model in models)

    def loss_fn(model, x1, eigenpairs):
        x_t, target = flow.conditional_path(x1, td.randn_like(x1), td.rand(3), eigenpairs)
        return F.mse_loss(model(x_t), target)

    train = td.capture_step(loss_fn, captured)
    with td.profiler.counters() as counts:
        for seed, keys in enumerate(td.arange(12).split(3)):
            td.manual_seed(seed)
            train(models[1], data[keys], cache.eigenpairs(keys))
            td.manual_seed(seed)
            eager.zero_grad()
            loss_fn(models[0], data[keys], cache.eigenpairs(keys)).backward()
            eager.step()
    assert counts.traces == 1
    assert_close(models[1].weight, models[0].weight)


def test_reading_the_cache_in_a_captured_function_is_refused(cache):
    with pytest.raises(td.CaptureError, match="outside"):
        td.capture(lambda: cache.eigenpairs([2]).L)()


def test_the_noise_term_follows_its_formula_or_keeps_the_noise(cache):
    noise, timesteps = randn(3, 2, 3), td.tensor([250, 500, 750])
    result = flow.apply_cdc_noise_transformation(noise, timesteps, 1000, cache, [4, 12, 0], "cpu")
    assert_close(result[:1], 0.75 * noise[:1] + 0.25 * G(noise[:1], *cache.eigenpairs([4])))
    assert td.equal(result[1:], noise[1:])


@pytest.mark.parametrize("keys", BATCHES.values(), ids=BATCHES)
def test_gradients_reach_the_noise_and_the_timesteps(cache, keys):
    def transform(noise, timesteps):
        return flow.apply_cdc_noise_transformation(noise, timesteps, 10, cache, keys, "cpu")

    inputs = randn(3, 2, 3).requires_grad_(), (10 * randn(3).sigmoid()).requires_grad_()
    transform(*inputs).sum().backward()
    assert all(x.grad is not None for x in inputs)
    assert td.autograd.gradcheck(transform, inputs)


@pytest.mark.parametrize("keys", BATCHES.values(), ids=BATCHES)
def test_a_sample_does_not_depend_on_its_batch(cache, keys):
    noise, timesteps = randn(3, 2, 3), randn(3).sigmoid()

    def run(rows):
        inputs = [x[rows].clone().requires_grad_() for x in (noise, timesteps)]
        result = flow.apply_cdc_noise_transformation(*inputs, 1, cache, keys[rows])
        return result, *td.autograd.grad(result.square().sum(), inputs)

    for i in range(3):
        for alone, together in zip(run(slice(i, i + 1)), run(slice(3)), strict=True):
            assert_close(alone[0], together[i], rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("dtype", [td.float32, td.bfloat16])
def test_a_batch_is_one_launch_that_keeps_its_dtype_under_autocast(cache, dtype):
    noise, timesteps = td.randn(3, 2, 3).to(dtype), td.tensor([1, 500, 999])
    exact = flow.apply_cdc_noise_transformation(noise.double(), timesteps, 1000, cache, [4, 2, 9])
    with td.autocast("cpu"), td.profiler.counters() as counts:
        result = flow.apply_cdc_noise_transformation(noise, timesteps, 1000, cache, [4, 2, 9])
    assert counts.launches == 1
    assert_close(result, exact.to(dtype))


def test_another_shape_warns_once_for_each_key(cache):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for keys in ([12, 2, 12], [12, 13, 0]):
            flow.apply_cdc_noise_transformation(randn(3, 2, 3), 0.5, 1, cache, keys)
    assert [str(x.message)[:15] for x in caught] == ["The sample '12'", "The sample '13'"]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, c: flow.conditional_path(x, x[:1], 0.5), "x1 and x0 of one shape"),
        (lambda x, c: flow.conditional_path(x, x, td.rand(3)), "each of 2 samples"),
        (lambda x, c: flow.conditional_path(x.long(), x, 0.5), "floating"),
        (lambda x, c: flow.conditional_path(x, x, 0.5, c.eigenpairs([2])), r"V \[2, r, 6\]"),
        (lambda x, c: flow.conditional_path(x, x, 0.5, c), r"eigenpairs \(V, L\)"),
        (lambda x, c: flow.apply_cdc_noise_transformation(x, 1, 0, c, [2, 3]), "num_timesteps"),
        (lambda x, c: flow.apply_cdc_noise_transformation(x, 1, 9, c, [2]), "2 image_keys"),
        (lambda x, c: flow.apply_cdc_noise_transformation(x, 1, 9, c, [2, "cat"]), "'cat'"),
        (lambda x, c: flow.sample(lambda x, t: x, x, 0), "steps >= 1"),
        (lambda x, c: flow.sample(lambda x, t: x, x, 4, "heun"), "'heun'"),
        (lambda x, c: flow.sample(lambda x, t: x[0], x, 4), r"velocity of the shape \[2, 2, 3\]"),
    ],
)
def test_misuse_is_explained(cache, misuse, message):
    with pytest.raises((ValueError, TypeError, RuntimeError, KeyError), match=message):
        misuse(td.randn(2, 2, 3), cache)


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("midpoint", 2), ("rk4", 4)])
def test_each_method_converges_at_its_order(method, order):
    def velocity(x, t):
        return x * t.cos()[:, None]

    start = td.ones(2, 3, dtype=td.float64)
    coarse, fine = (
        float((flow.sample(velocity, start, steps, method) - math.exp(math.sin(1))).abs().max())
        for steps in (32, 64)
    )
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.1)


class Drift(nn.Module):
    def __init__(self):
        super().__init__()
        self.speed = nn.Parameter(td.ones(()))

    def forward(self, x, t):
        return self.speed.expand_as(x)


def test_sampling_is_recorded_once_follows_the_weights_and_lets_the_model_go():
    model, noise = Drift(), td.zeros(4, 2)
    with td.profiler.counters() as counts:
        assert_close(flow.sample(model, noise, 4, "rk4"), noise + 1)
        nn.init.constant_(model.speed, 3)
        result = flow.sample(model, noise, 7, "rk4")
    assert_close(result, noise + 3)
    assert counts.traces == 1
    assert not result.requires_grad
    assert_close(flow.sample(copy.deepcopy(model), noise, 2), noise + 3)
    assert_close(flow.sample(model.forward, noise, 2), noise + 3)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_small_steps_add_up_in_16_bits():
    result = flow.sample(Drift().bfloat16(), td.full((2, 2), 8, dtype=td.bfloat16), 100)
    assert result.dtype is td.bfloat16
    assert (result == 9).all()
