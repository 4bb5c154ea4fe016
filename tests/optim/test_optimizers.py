"""The optimizers that update each parameter by a rule."""

import copy
import pickle
import typing

import numpy as np
import pytest
import torch

import treadle as td
from tests.nn.twins import randn, to_treadle, twins
from tests.ops.harness import assert_same
from treadle import nn
from treadle.core import epoch
from treadle.core.mode import using
from treadle.core.trace import Trace

SETTINGS = [
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.2), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"weight_decay": 0.3, "maximize": True}),
    ("RAdam", {"betas": (0.5, 0.95), "eps": 0.01, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.7, "eps": 0.01, "weight_decay": 0.1}),
]
each_setting = pytest.mark.parametrize(("name", "options"), SETTINGS, ids=[s[0] for s in SETTINGS])


class Run:
    """Two parameters in groups of their own, and a step on a bumpy function of them."""

    def __init__(self, library, name, options, values=None):
        values = values or [randn(3, 2), randn(3, 2) * 2]
        self.weights = [library.tensor(x.tolist(), dtype=library.float64) for x in values]
        a, b = (weight.requires_grad_() for weight in self.weights)
        groups = [{"params": [a]}, {"params": b, "lr": 0.02}]
        self.optimizer = getattr(library.optim, name)(groups, lr=0.05, **options)

    def step(self):
        a, b = self.weights
        self.optimizer.zero_grad()
        (3 * a * b).sin().sum().backward()
        self.optimizer.step()


def recorded(step):
    """A function that replays one recording of `step`."""
    trace = Trace("step")
    with using(trace=trace):
        step()
        graph = trace.finish([])
    executable = next(iter(trace.inputs)).backend.compile(graph)
    return lambda: executable.run(tuple(storage.array for storage in trace.inputs))


@each_setting
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_steps_follow_pytorch_across_changes_of_the_rate(name, options, traced):
    ours, theirs = Run(td, name, options), Run(torch, name, options)
    step = recorded(ours.step) if traced else ours.step
    for number in range(6):
        for run in ours, theirs:
            run.optimizer.param_groups[0]["lr"] = 0.05 / (1 + number)
        step()
        theirs.step()
        assert_same(ours.weights, theirs.weights, f"step {number}")


@each_setting
def test_state_dicts_have_the_form_of_pytorch_and_resume_its_run(name, options):
    ours, theirs = Run(td, name, options), Run(torch, name, options)
    for run in ours, theirs, ours, theirs:
        run.step()
    got, saved = ours.optimizer.state_dict(), theirs.optimizer.state_dict()
    assert got["param_groups"] == saved["param_groups"]
    assert got["state"].keys() == saved["state"].keys()
    for key, expected in saved["state"].get(1, {}).items():
        assert_same([got["state"][1][key]], [expected.double()], key)

    resumed = Run(td, name, {}, theirs.weights)
    resumed.optimizer.load_state_dict(to_treadle(saved))
    resumed.step()
    theirs.step()
    assert_same(resumed.weights, theirs.weights)


@pytest.mark.parametrize("limit", [0.05, 100], ids=["clipped", "not clipped"])
def test_a_float32_model_follows_pytorch_for_eight_steps(limit):
    def train(library, model, x, y):
        optimizer, history = library.optim.AdamW(model.float().parameters(), lr=0.01), []
        for step in range(8):
            optimizer.param_groups[0]["lr"] = 0.01 if step < 4 else 0.003
            optimizer.zero_grad()
            loss = library.nn.functional.mse_loss(model(x), y)
            loss.backward()
            history += [loss, library.nn.utils.clip_grad_norm_(model.parameters(), limit)]
            optimizer.step()
        return [x.detach().numpy() for x in (*history, *model.parameters())]

    ours, theirs = twins(lambda nn: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))
    batch = [randn(32, 8).detach().float(), randn(32, 4).detach().float()]
    pairs = zip(train(td, ours, *to_treadle(batch)), train(torch, theirs, *batch), strict=True)
    for got, expected in pairs:
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike_but_apart(duplicate):
    run = Run(td, "Adam", {})
    run.step()
    other = duplicate(run)
    for each in run, other:
        each.optimizer.param_groups[1]["lr"] = 0.5
        each.step()
    assert all(map(td.equal, run.weights, other.weights))
    assert run.optimizer.state[run.weights[0]]["step"] == 2


def test_only_changes_to_the_form_of_the_rule_start_an_epoch():
    run = Run(td, "SGD", {})
    run.step()
    group, before = run.optimizer.param_groups[0], epoch.current
    group.update(lr=0, weight_decay=np.float32(0.1))
    run.step()
    assert epoch.current == before
    for change in (
        lambda: group.update(momentum=0.9),
        lambda: group.update(maximize=True),
        lambda: group["params"].append(td.zeros(1)),
        lambda: run.optimizer.state[run.weights[0]].update(momentum_buffer=td.zeros(3, 2)),
        lambda: run.optimizer.state.clear(),
        lambda: run.optimizer.add_param_group({"params": td.zeros(1)}),
    ):
        before = epoch.current
        change()
        assert epoch.current != before


class SignDescent(td.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})

    @td.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in filter(lambda p: p.grad is not None, group["params"]):
                self.state[p]["count"] = self.state[p].get("count", 0) + 1
                p.sub_(p.grad.sign_(), alpha=group["lr"])


@pytest.mark.parametrize("build", [SignDescent, lambda params: td.optim.SGD(params, lr=1 / 3)])
def test_given_gradients_take_the_place_of_grad(build):
    used, unused = nn.Parameter(td.zeros(2)), nn.Parameter(td.zeros(2))
    unused.grad = td.ones(2)
    grads = td.gradients(3 * used.sum())
    build([used, unused]).step(grads=grads)
    assert (used.tolist(), unused.tolist()) == ([-1, -1], [0, 0])
    assert (used.grad, unused.grad.tolist(), grads[used].tolist()) == (None, [1, 1], [3, 3])


def test_a_subclass_may_be_generic():
    class Wrapper(td.optim.Optimizer, typing.Generic[typing.AnyStr]):
        pass

    assert typing.get_args(Wrapper[str]) == (str,)


def test_a_gradient_of_the_wrong_shape_stops_the_step_before_any_update():
    a, b = nn.Parameter(td.zeros(2)), nn.Parameter(td.zeros(2))
    with pytest.raises(ValueError, match=r"gradient.*\[2\], but got \[1\]"):
        td.optim.SGD([a, b]).step(grads={a: td.ones(2), b: td.ones(1)})
    assert not a.any()


def test_a_closure_runs_with_gradients_on_and_gives_the_result():
    p = nn.Parameter(td.ones(()))
    with td.no_grad():
        assert td.optim.SGD([p], lr=0.25).step(lambda: (p * p).backward() or "loss") == "loss"
    assert p.item() == 0.5


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["param_groups"].pop(), r"groups of \[1, 1\] parameters"),
        (lambda saved: saved["state"][1].update(exp_avg=td.zeros(4)), r"exp_avg.*\[3, 2\].*\[4\]"),
        (lambda saved: saved["param_groups"][1].update(betas=(0.9, 1)), "betas"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(damage, message):
    source, optimizer = Run(td, "Adam", {"eps": 0.5}), Run(td, "Adam", {}).optimizer
    source.step()
    saved, before = source.optimizer.state_dict(), optimizer.state_dict()
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict() == before


def test_half_weights_have_float32_moments_so_a_zero_gradient_moves_nothing():
    p = nn.Parameter(td.full((3,), 0.1, dtype=td.float16))
    optimizer, before = td.optim.Adam([p]), p.tolist()
    optimizer.step(grads={p: td.zeros_like(p)})
    optimizer.load_state_dict(optimizer.state_dict())
    assert p.tolist() == before
    assert optimizer.state[p]["exp_avg_sq"].dtype is td.float32


def test_a_decaying_moment_ends_at_zero_and_not_at_a_denormal():
    p = nn.Parameter(td.zeros(3))
    optimizer = td.optim.Adam([p])
    optimizer.step(grads={p: td.full((3,), 1e-36)})
    for _ in range(30):
        optimizer.step(grads={p: td.zeros(3)})
    assert optimizer.state[p]["exp_avg"].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda p: td.optim.Adam([]), ValueError, "empty parameter list"),
        (lambda p: td.optim.Adam(p), TypeError, "Put it in a list"),
        (lambda p: td.optim.Adam(nn.ReLU()), TypeError, r"model.parameters\(\), but got ReLU"),
        (lambda p: td.optim.Adam([{"lr": 1.0}]), KeyError, "expected 'params' in a group"),
        (lambda p: td.optim.Adam([p]).load_state_dict({"bias": p}), KeyError, "Adam.*got.*bias"),
        (lambda p: td.optim.Adam({p}), TypeError, "a set"),
        (lambda p: td.optim.Adam([p * 2]), ValueError, "non-leaf"),
        (lambda p: td.optim.Adam([{"params": p}, {"params": p}]), ValueError, "twice"),
        (lambda p: td.optim.Adam([p], lr=-1), ValueError, "Adam: expected lr .* but got -1"),
        (lambda p: td.optim.Adam([p], lr=td.ones(2)), TypeError, "lr: expected a number"),
        (lambda p: td.optim.Adam([p], differentiable=True), NotImplementedError, "differentiable"),
        (lambda p: td.optim.SGD([p], nesterov=True), ValueError, "nesterov needs a momentum"),
    ],
)
def test_bad_arguments_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build(nn.Parameter(td.zeros(2)))
