"""`capture_step` keeps its arguments and promises with a PyTorch optimizer."""

import copy
import functools
import gc
import pickle
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import treadle as td
from tests.bridge.support import Twins, batch, captured, small_model, squared_error
from treadle.bridge import FallbackWarning, optimizers

SETTINGS = {
    "SGD": {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1, "maximize": True},
    "AdamW": {"fused": True, "lr": torch.tensor(0.05)},
    "NAdam": {"momentum_decay": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
}


@pytest.mark.parametrize("name", optimizers.KNOWN)
def test_an_optimizer_and_its_scheduler_work_as_in_pytorch_and_can_alternate_with_it(name):
    def make(parameters):
        return getattr(optim, name)(
            parameters, **copy.deepcopy({"lr": 0.05} | SETTINGS.get(name, {}))
        )

    model = nn.Linear(4, 2)
    model.unused = nn.Parameter(torch.ones(3))
    twins = Twins(captured, model, squared_error, make)
    schedulers = [optim.lr_scheduler.ExponentialLR(x, 0.7) for x in twins.optimizers]
    warnings.simplefilter("error", UserWarning)  # as that the scheduler stepped first
    for turn in range(5):
        with td.profiler.counters() as counts:
            if turn == 2:
                data = batch()
                for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
                    optimizer.zero_grad()
                    squared_error(model, *data).backward()
                    optimizer.step()
            else:
                twins.step(*batch())
        assert counts.traces == (turn == 0)
        for scheduler in schedulers:
            scheduler.step()


def whole(model, x, y):
    return squared_error(model, x, y)


def broken(model, x, y):
    out = model(x)
    for _ in range(4):  # enough work for a program
        out = out * 2 / 2
    torch._dynamo.graph_break()
    return (out - y).square().mean()


class Unknown(optim.SGD):
    pass


@pytest.fixture(params=[(whole, optim.SGD), (broken, optim.SGD), (whole, Unknown)])
def make_step(request):
    """A step of each kind: all in Treadle, with only the update there, or with that in PyTorch."""
    loss, kind = request.param
    if request.param != (whole, optim.SGD):
        warnings.simplefilter("ignore", FallbackWarning)

    def make(model, **options):
        optimizer = kind(model.parameters(), 0.1, momentum=0.9)
        return td.capture_step(functools.partial(loss, model), optimizer, **options)

    return make


def test_accumulated_gradients_are_averaged_and_clipped_and_grad_is_left_alone(make_step):
    model, batches = nn.Linear(4, 2), [batch(), batch()]
    twin, model.weight.grad = copy.deepcopy(model), torch.ones(2, 4)
    step = make_step(model, max_grad_norm=5.0)
    step.max_grad_norm = 0.1
    assert step.accumulate(*batches[0]).grad_norm is None
    out = step(*batches[1])

    losses = [squared_error(twin, *data) for data in batches]
    (sum(losses) / 2).backward()
    norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
    optim.SGD(twin.parameters(), 0.1).step()
    torch.testing.assert_close((out.loss, out.grad_norm), (losses[1], norm))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert model.weight.grad.eq(1).all() and model.bias.grad is None


def test_accumulated_gradients_belong_to_the_optimizer_and_its_state_dict(make_step):
    model, first, second = nn.Linear(4, 2), batch(), batch()
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    step = make_step(model)
    empty = copy.deepcopy(step.optimizer.state_dict())
    step.accumulate(*first)
    saved = copy.deepcopy(step.optimizer.state_dict())
    both = td.capture_step(step.__wrapped__, step.optimizer)(*second).grad_norm

    optimizer = type(step.optimizer)(twin.parameters())
    optimizer.load_state_dict(saved)
    resumed = td.capture_step(functools.partial(step.__wrapped__.func, twin), optimizer)
    assert resumed(*second).grad_norm == both and twin.weight.equal(model.weight)

    model.load_state_dict(start)
    step.accumulate(*first)
    step.optimizer.load_state_dict(empty)
    alone = torch.autograd.grad(squared_error(model, *second), list(model.parameters()))
    torch.testing.assert_close(step(*second).grad_norm, nn.utils.get_total_norm(alone))
    assert not torch.isclose(nn.utils.get_total_norm(alone), both)


def test_a_skipped_step_does_not_assign_its_tensors():
    model = nn.Linear(4, 2)
    model.register_buffer("mean", torch.zeros(4))

    def loss_fn(x):
        model.mean = 0.9 * model.mean + 0.1 * x.mean(0)
        return {"loss": model(x - model.mean).square().sum(), "ends": [x[0], x[-1]]}

    step = td.capture_step(loss_fn, optim.SGD(model.parameters()), on_nonfinite="skip")
    out = step(torch.tensor([[1.0], [torch.inf]]).expand(2, 4).clone())
    assert step.skipped == 1 and not model.mean.any() and out.ends[0].tolist() == [1] * 4
    assert step(torch.ones(2, 4)).loss.isfinite() and model.mean.all()


def test_a_refused_step_in_pieces_leaves_the_modules_as_they_were():
    warnings.simplefilter("ignore", FallbackWarning)
    model, (x, y) = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2, momentum=None)), batch()
    model.register_buffer("mean", torch.zeros(4))

    def loss_fn(x):
        model.mean = 0.9 * model.mean + 0.1 * x.mean(0)
        return broken(model, x - model.mean, y)

    step = td.capture_step(loss_fn, optim.SGD(model.parameters()), on_nonfinite="skip")
    for _ in range(3):
        before = copy.deepcopy(model.state_dict())
        step(x * torch.nan)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert step(x).loss.isfinite()


def test_an_optimizer_in_a_wrapper_steps_and_saves_what_was_accumulated():
    class Wrapper(optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer, self.param_groups = optimizer, optimizer.param_groups
            self.step, self.state_dict = optimizer.step, optimizer.state_dict

    model, data = nn.Linear(4, 2), batch()
    step = td.capture_step(functools.partial(whole, model), Wrapper(optim.SGD(model.parameters())))
    with pytest.warns(FallbackWarning, match="Wrapper"):
        first = step.accumulate(*data).loss
    assert step.optimizer.state_dict()["param_groups"][0]["accumulated"]["count"] == 1
    step(*data)
    assert whole(model, *data) < first


def test_a_lazy_layer_and_the_users_own_optimizer_state_are_no_obstacle():
    model, (x, y) = nn.LazyLinear(2), batch()
    step = td.capture_step(functools.partial(whole, model), optim.Adam(model.parameters(), 0.01))
    step.optimizer.state["count"] = 3
    first = step(x, y).loss
    with td.profiler.counters() as counts:
        assert step(x.numpy()[::-1], td.from_dlpack(y.flip(0))).loss < first
    assert counts.launches == 1 and y.resize_(99).shape == (99,)


@pytest.mark.parametrize("policy", ["raise", "skip"])
def test_a_refused_step_changes_nothing(make_step, policy):
    model = small_model().append(nn.Dropout(0.5))
    step, (x, y) = make_step(model, on_nonfinite=policy), batch()
    bad, before, random = y * torch.inf, copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if policy == "raise":
        with pytest.raises(td.NonFiniteError, match="update was not applied"):
            step(x, bad)
    else:
        assert not step(x, bad).grad_norm.isfinite() and step.skipped == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not step.optimizer.state and torch.equal(torch.get_rng_state(), random)
    assert step(x, y).grad_norm.isfinite() and len(step.optimizer.state) == 5


def test_a_class_out_of_range_raises_before_anything_is_stored():
    model, seen = small_model(), []

    def loss_fn(x, y):
        seen.append(loss := F.cross_entropy(model(x), y))
        return loss

    step, before = td.capture_step(loss_fn, optim.Adam(model.parameters())), model[1].running_mean
    with pytest.raises(IndexError):
        step(torch.randn(3, 4), torch.tensor([0, 1, 2]))
    assert not seen and not before.any()
    assert step(torch.randn(3, 4), torch.tensor([0, 1, 1])).loss == seen[0]


def test_an_assert_about_a_tensor_is_checked_inside_the_program():
    model = nn.Linear(4, 2)

    def loss_fn(x):
        torch._assert(x.min() > 0, "{x} has to be positive")  # pytest rewrites a plain one
        return model(x).sum()

    step = td.capture_step(loss_fn, optim.Adam(model.parameters()))
    with pytest.raises(RuntimeError, match="has to be positive"):
        step(torch.zeros(3, 4))
    assert not step.optimizer.state and step(torch.ones(3, 4)).grad_norm > 0


def test_results_are_pytorchs_tensors_from_before_the_update():
    model, (x, y) = nn.Linear(4, 2), batch()

    def loss_fn(data, scale=1):
        out = model(data["x"])
        return {"loss": scale * F.mse_loss(out, data["y"]), "more": [out.t(), model.bias], "n": 3}

    step = td.capture_step(loss_fn, optim.SGD(model.parameters(), 0.1))
    expected = {"loss": 2 * F.mse_loss(model(x), y), "more": [model(x).t(), model.bias.clone()]}
    out = pickle.loads(pickle.dumps(step({"x": x.numpy(), "y": y}, scale=2)))
    torch.testing.assert_close({"loss": out.loss, "more": out.more}, expected)
    assert out["n"] == 3 and not (out.loss.requires_grad or out.more[0].requires_grad)
    assert "kernel" in step.explain()


def test_a_gradient_from_weights_that_a_step_has_changed_is_refused():
    model, (x, y) = nn.Linear(4, 2), batch()
    pending = model(x.clone().requires_grad_()).sum()
    captured(model, squared_error, optim.SGD(model.parameters(), 0.1))(x, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda out: out, ValueError, "a loss of one element"),
        (lambda out: {"cost": out.sum()}, TypeError, "the keys"),
        (lambda out: {"loss": out.sum(), "grad_norm": 1}, ValueError, "grad_norm"),
        (lambda out: out.sum().detach(), RuntimeError, "reaches no parameter"),
    ],
)
def test_a_wrong_result_is_explained_and_nothing_is_updated(result, error, message):
    model = nn.Linear(4, 2)
    step = td.capture_step(lambda x: result(model(x)), optim.Adam(model.parameters()))
    with pytest.raises(error, match=message):
        step(torch.ones(3, 4))
    assert not step.optimizer.state


def test_fixed_shapes_refuse_another():
    model = nn.Linear(4, 2)
    optimizer = optim.SGD(model.parameters())
    step = td.capture_step(functools.partial(whole, model), optimizer, fixed_shapes=True)
    step(*batch(5))
    with pytest.raises(td.CaptureError, match=r"of shape \[5, 4\], but got \[3, 4\]"):
        step(*batch(3))


def test_an_optimizer_that_needs_a_closure_is_pointed_to_the_back_end():
    with pytest.raises(TypeError, match=r"torch\.compile"):
        td.capture_step(whole, optim.LBFGS(nn.Linear(1, 1).parameters()))


def test_a_step_that_is_dropped_lets_go_of_the_weights():
    model = nn.Linear(4, 2)
    captured(model, squared_error, optim.Adam(model.parameters()))(*batch())
    memory = weakref.ref(model.weight.untyped_storage())
    del model
    gc.collect()
    assert memory() is None


def test_pytorch_is_imported_only_when_it_is_used():
    script = "import sys, treadle.bridge, treadle.optim; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
