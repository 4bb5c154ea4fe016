"""A change in what a function reads takes effect on its next call."""

import copy
import cProfile
import gc
import types
import weakref

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from tests.capture.support import assert_same, follows_eager, mlp, refused
from treadle import nn
from treadle.capturing.replay import audits

TABLE = None


def test_a_change_after_thousands_of_calls_is_seen():
    tree = {"outer": [types.SimpleNamespace(inner={"n": 1})]}
    captured, x = td.capture(lambda x: x * tree["outer"][0].inner["n"]), td.ones(())
    with td.profiler.counters() as counts:
        for _ in range(3000):
            captured(x)
    assert counts.traces == 1
    tree["outer"][0].inner["n"] = 2
    assert captured(x).item() == 2


def test_what_the_function_does_not_read_may_change_freely():
    class Trainer:
        def __init__(self):
            self.model, self.config = mlp(), {"scale": 2, "epoch": 0}
            self.optimizer = td.optim.SGD(self.model.parameters(), lr=0.1)
            self.step, self.history, self.loss = 0, [], None
            self.model.seen = 0

        def compute(self, x):
            return self.model(x).sum() * self.config["scale"]

        @td.capture
        def train(self, x):
            self.optimizer.zero_grad()
            loss = self.compute(x)
            loss.backward()
            self.optimizer.step()
            return loss

    trainer, x = Trainer(), td.randn(2, 3)
    with td.profiler.counters() as counts:
        for _ in range(5):
            trainer.loss = trainer.train(x)
            trainer.step += 1
            trainer.model.seen += 1
            trainer.config["epoch"] += 1
            trainer.history.append(0)
            trainer.model.eval().train()
            trainer.optimizer.param_groups[0]["lr"] *= 0.5
    assert counts.traces == 1


def test_a_float_that_changes_becomes_an_input():
    def program(capture):
        layer, config, x = nn.Identity(), {"beta": 0.5}, td.randn(3)
        function = capture(lambda x: (x / layer.heat).sum() * (1 - config["beta"]))
        for i in range(6):
            layer.heat, config["beta"] = 1.0 + i, 0.1 * i
            yield function(x)
            assert type(layer.heat) is type(config["beta"]) is float

    follows_eager(program, traces=2)


def test_a_rebound_global_tensor_takes_effect_and_becomes_an_input():
    def program(capture):
        global TABLE
        function = capture(lambda x: x + TABLE)
        for size in (2, 2, 2, 2, 1):
            TABLE = td.randn(size)
            yield function(td.ones(2))
            TABLE.mul_(2)
            yield function(td.ones(2))

    follows_eager(program, traces=3)


def test_swapped_methods_and_functions_take_effect(monkeypatch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.activation = td.tanh

        def scale(self, x):
            return x * 2

        def forward(self, x):
            return F.relu(self.activation(self.scale(x)))

    net, x = Net(), td.tensor([-1.0, 0.5])
    captured = td.capture(net)
    changes = [
        lambda: None,
        lambda: setattr(net, "activation", td.sin),
        lambda: setattr(Net, "scale", lambda self, x: x * 3),
        lambda: setattr(Net.scale, "__code__", (lambda self, x: x * 5).__code__),
        lambda: setattr(net, "scale", lambda x: x + 4),
        lambda: monkeypatch.setattr(F, "relu", td.exp),
        lambda: setattr(Net, "forward", lambda self, x: -x),
        lambda: setattr(net, "forward", lambda x: x * x),
    ]
    for change in changes:
        change()
        assert_same(captured(x), net(x))


def test_a_swapped_method_of_a_base_class_takes_effect():
    class Base:
        def __call__(self, x):
            return x + 1

    class Derived(Base):
        def __call__(self, x):
            return super().__call__(x) * 2

    captured = td.capture(Derived())
    assert captured(td.ones(())).item() == 4
    Base.__call__ = lambda self, x: x + 2
    assert captured(td.ones(())).item() == 6


def test_changes_to_a_model_take_effect():
    def program(capture):
        model, x = mlp(nn.BatchNorm1d(4), nn.Dropout(0.5)), td.randn(6, 3)
        predict, factor, handles = capture(model), types.SimpleNamespace(value=2), []

        def hook(module, args, out):
            return out * factor.value

        changes = [
            model.train,
            model.eval,
            lambda: setattr(model[1], "eps", 0.5),
            lambda: model.__setitem__(0, nn.Linear(3, 4)),
            lambda: setattr(model[0].weight, "data", td.randn(4, 3)),
            lambda: setattr(model[0], "bias", None),
            lambda: model.append(nn.Sigmoid()),
            lambda: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
            lambda: handles.append(model[0].register_forward_hook(hook)),
            lambda: setattr(factor, "value", 3),
            lambda: handles.pop().remove(),
            lambda: model[0].weight.detach().numpy().fill(0.25),
            model.train,
            lambda: setattr(model[2], "p", 0.25),
            lambda: setattr(model[2], "p", 0.75),
            lambda: setattr(model[2], "p", 0.0),
        ]
        for change in changes:
            change()
            with td.no_grad():
                yield predict(x), model.state_dict()

    follows_eager(program)


def test_global_settings_select_a_recording():
    w = td.ones(2, requires_grad=True)
    captured = td.capture(lambda: (w * 2, td.zeros(1)))
    assert captured()[0].requires_grad
    with td.no_grad():
        assert not captured()[0].requires_grad
    w.requires_grad_(False)
    assert not captured()[0].requires_grad
    td.set_default_dtype(td.float64)
    try:
        assert captured()[1].dtype is td.float64
    finally:
        td.set_default_dtype(td.float32)


def test_a_decorated_method_uses_the_weights_of_each_instance():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 2)

        @td.capture
        def forward(self, x):
            return self.layer(x)

    first, second, x = Net(), Net(), td.randn(2, 3)
    assert_same([first(x), second(x), first(x)], [n.layer(x) for n in (first, second, first)])
    for duplicate in (copy.deepcopy(first), copy.copy(first)):
        duplicate._modules = {"layer": nn.Linear(3, 2)}
        assert_same(duplicate(x), duplicate.layer(x))
    gone = weakref.ref(second)
    del second
    gc.collect()
    assert gone() is None


def test_an_attribute_that_is_set_through_the_dict_takes_effect():
    layer = nn.Identity()
    layer.factor = 1
    captured, x = td.capture(lambda x: x * layer.factor), td.ones(())
    assert captured(x).item() == 1
    vars(layer).update(factor=2)
    assert captured(x).item() == 2
    layer.__dict__["factor"] = 3
    assert captured(x).item() == 3


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("", "factor", 3),
        ("", "factor", 2.0),
        ("", "forward", lambda x: -x),
        ("linear", "bias", td.full((2,), 5.0)),
        ("dropout", "p", 1.0),
    ],
)
def test_an_attribute_that_is_set_behind_the_back_of_a_module_takes_effect(path, name, value):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.dropout, self.factor = nn.Linear(2, 2), nn.Dropout(0.0), 2

        def forward(self, x):
            return self.dropout(self.linear(x)), x.long() * self.factor

    net, x = Net(), td.ones(2)
    captured = td.capture(net)
    captured(x), captured(x)
    object.__setattr__(net.get_submodule(path), name, value)
    assert_same(captured(x), net(x))


def test_what_is_set_behind_the_back_of_a_module_and_not_read_makes_no_recording():
    layer, x = nn.Linear(2, 2), td.ones(2)
    captured = td.capture(layer)
    with td.profiler.counters() as counts:
        for i in range(4):
            object.__setattr__(layer, "last", td.full((3,), i))
            captured(x)
    assert counts.traces == 1


def test_a_recording_that_is_not_in_use_keeps_no_attribute_that_it_never_read():
    layer, batches = nn.Linear(2, 2), []
    captured = td.capture(layer)
    for size in range(1, 4):
        layer.batch = np.ones(size)
        batches.append(weakref.ref(layer.batch))
        captured(td.ones(size, 2))
    assert [batch() is not None for batch in batches] == [False, False, True]


@pytest.fixture
def clock(monkeypatch):
    """Each look at it takes a microsecond."""
    clock = types.SimpleNamespace(now=0.0)

    def perf_counter():
        clock.now += 1e-6
        return clock.now

    monkeypatch.setattr(audits, "time", types.SimpleNamespace(perf_counter=perf_counter))
    monkeypatch.setattr(audits, "_next", 0.0)
    return clock


def test_audits_come_at_a_steady_rate_and_take_under_a_hundredth_of_the_time(clock):
    captured, x, counted = td.capture(lambda x: x + 1), td.ones(()), []
    for _ in range(3):
        start = clock.now
        with td.profiler.counters() as counts:
            for _ in range(1000):
                clock.now += 1e-6
                captured(x)
        counted.append(counts.audits)
        assert counts.audits * 1e-6 < (clock.now - start) / 100
    assert min(counted) >= max(counted) - 1 > 0


def test_an_audit_finds_a_patch_inside_treadle(clock, monkeypatch):
    captured, x = td.capture(nn.ReLU()), -td.ones(())
    captured(x)
    patched = types.SimpleNamespace(relu=lambda x, *_, **__: x)
    monkeypatch.setitem(nn.ReLU.forward.__globals__, "F", patched)
    clock.now += 1
    with refused("stale value"):
        for _ in range(20):
            captured(x)
    assert captured(x).item() == -1


def test_a_profiler_that_was_running_goes_on():
    profiler = cProfile.Profile()
    with profiler:
        td.capture(lambda x: x + 1)(td.ones(1))
        mlp()
    assert any(entry.code is mlp.__code__ for entry in profiler.getstats())
