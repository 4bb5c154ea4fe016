"""A change in what a function reads takes effect on its next call."""

import argparse
import array as arrays
import collections
import contextvars
import copy
import cProfile
import ctypes
import dataclasses
import functools
import gc
import math
import operator
import os
import sys
import threading
import types
import weakref
from multiprocessing.sharedctypes import synchronized

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from tests.capture.support import assert_same, follows_eager, mlp, refused
from treadle import nn

SCALE = 2
TABLE = None
Pair = collections.namedtuple("Pair", "first second")


class Box:
    shared = 1

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def method(self, x):
        return x * self.value

    @property
    def doubled(self):
        return 2 * self.value

    @classmethod
    def of_class(cls):
        return cls.shared


class Slotted:
    __slots__ = ("value",)


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Proxy:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return getattr(self.target, name)


def helper(x, box):
    return x * box.value


def ways():
    """Functions of `x` that read `box.value`, each in another way."""

    def nested(box):
        def function(x):
            def inner():
                return box.value

            return x * inner()

        return function

    def aliased(box):
        def function(x):
            local = box
            return x * local.value

        return function

    def generator(box):
        def values():
            yield box.value

        return lambda x: x * sum(values())

    def hidden(box):
        cache = functools.lru_cache(lambda: lambda x: x * box.value)
        cache()
        return lambda x: cache()(x)

    def matched(box):
        def function(x):
            match box:
                case Box(value=value):
                    return x * value

        return function

    def inside(container):
        return lambda x: x * sum(box.value for box in container)

    name, getter = "val", operator.attrgetter("value")
    return {
        "closure": lambda box: lambda x: x * box.value,
        "nested": nested,
        "aliased": aliased,
        "generator": generator,
        "hidden in a cache": hidden,
        "matched": matched,
        "helper": lambda box: lambda x: helper(x, box),
        "method": lambda box: box.method,
        "method call": lambda box: lambda x: box.method(x),
        "property": lambda box: lambda x: x * box.doubled,
        "default": lambda box: lambda x, box=box: x * box.value,
        "keyword default": lambda box: lambda x, *, box=box: x * box.value,
        "partial": lambda box: functools.partial(helper, box=box),
        "getattr": lambda box: lambda x: x * getattr(box, "value", 0),
        "computed name": lambda box: lambda x: x * getattr(box, name + "ue"),
        "formatted name": lambda box: lambda x: x * getattr(box, f"v{name[1:]}ue"),
        "vars": lambda box: lambda x: x * vars(box)["value"],
        "conditional": lambda box: lambda x: x * (box if x.ndim else None).value,
        "comprehension": lambda box: lambda x: x * sum([b.value for b in [box]]),
        "deep": lambda box: functools.partial(
            lambda tree, x: x * tree["a"][1].second.inner[0].value,
            {"a": [0, Pair(0, Box(inner=collections.deque([box])))]},
        ),
        "proxy": lambda box: functools.partial(lambda p, x: x * p.value, Proxy(box)),
        "weak": lambda box: functools.partial(lambda ref, x: x * ref().value, weakref.ref(box)),
        "weak proxy": lambda box: functools.partial(lambda p, x: x * p.value, weakref.proxy(box)),
        "attrgetter": lambda box: lambda x: x * getter(box),
        "frozenset": lambda box: inside(frozenset([box])),
        "array of objects": lambda box: inside(np.array([box])),
        "weak dict": lambda box: functools.partial(
            lambda boxes, x: x * boxes["a"].value, weakref.WeakValueDictionary(a=box)
        ),
        "singledispatch": lambda box: functools.singledispatch(lambda x: x * box.value),
        "decorated": lambda box: td.no_grad()(lambda x: x * box.value),
        "captured": lambda box: functools.partial(lambda f, x: f(x), td.capture(box.method)),
        "branch": lambda box: lambda x: x + 1 if box.value > 2 else x - 1,
        "through math": lambda box: lambda x: x * math.sqrt(box.value),
    }


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("way", ways())
def test_a_number_is_followed_however_it_is_reached(way, kind):
    box, x = Box(value=kind(1)), td.arange(3.0)
    function = ways()[way](box)
    captured = td.capture(function)
    for value in (1, 1, 2, 3, 1, 4):
        box.value = kind(value)
        assert_same(captured(x), function(x))


def stores():
    """Pairs of a function that reads a number and one that sets it."""
    slotted, array, module = Slotted(), np.zeros(3), types.ModuleType("settings")
    items, big, dotted, options = [0, 0], list(range(200)), Dotted(), argparse.Namespace()
    members, grown, ordered = set(), [], collections.OrderedDict()
    users, counts = collections.UserDict(), collections.defaultdict(int)
    config = dataclasses.make_dataclass("Config", ["value"])(0)
    layer = nn.Identity()
    layer.sizes = [0]

    class Child(Box):
        pass

    class Meta(type):
        pass

    number, shared = ctypes.c_double(), synchronized(ctypes.c_int(), threading.RLock())
    variable = contextvars.ContextVar("variable")
    child, buffer, made = Child(), arrays.array("i", [0]), Meta("Made", (), {})
    optimizer = td.optim.SGD([nn.Parameter(td.ones(1))], lr=1)
    train = td.capture_step(lambda: None, optimizer, max_grad_norm=1)
    return {
        "global": (lambda: SCALE, lambda n: globals().update(SCALE=n)),
        "globals()": (lambda: globals()["SCALE"], lambda n: globals().update(SCALE=n)),
        "slot": (lambda: slotted.value, lambda n: setattr(slotted, "value", n)),
        "class": (lambda: child.shared, lambda n: setattr(Child, "shared", n)),
        "classmethod": (lambda: Child.of_class(), lambda n: setattr(Child, "shared", n)),
        "new instance": (lambda: Child().shared, lambda n: setattr(Child, "shared", n)),
        "module": (lambda: module.value, lambda n: setattr(module, "value", n)),
        "namespace": (lambda: options.value, lambda n: setattr(options, "value", n)),
        "element": (lambda: items[-1], lambda n: items.__setitem__(1, n)),
        "long list": (lambda: sum(big), lambda n: big.__setitem__(150, n)),
        "length": (lambda: len(grown), grown.append),
        "length and sum": (lambda: len(items) + sum(items), lambda n: items.__setitem__(0, n)),
        "set": (lambda: max(members), members.add),
        "get": (lambda: ordered.get(3, 0), lambda n: ordered.update({n: n})),
        "defaultdict": (lambda: counts["a"], lambda n: counts.update(a=n)),
        "UserDict": (lambda: users["a"], lambda n: users.update(a=n)),
        "dotted dict": (lambda: dotted.value, lambda n: dotted.update(value=n)),
        "asdict": (lambda: sum(dataclasses.astuple(config)), lambda n: setattr(config, "value", n)),
        "array": (lambda: float(array.sum()), array.fill),
        "layer": (lambda: layer.size, lambda n: setattr(layer, "size", n)),
        "list on a layer": (lambda: layer.sizes[0], lambda n: layer.sizes.__setitem__(0, n)),
        "buffer": (lambda: buffer[0], lambda n: buffer.__setitem__(0, n)),
        "ctypes": (lambda: number.value, lambda n: setattr(number, "value", n)),
        "shared": (lambda: shared.value, lambda n: setattr(shared, "value", n)),
        "ContextVar": (lambda: variable.get(), variable.set),
        "metaclass": (lambda: made.value, lambda n: setattr(Meta, "value", n)),
        "__class__": (
            lambda: child.shared,
            lambda n: setattr(child, "__class__", type("Other", (Box,), {"shared": n})),
        ),
        "lr": (
            lambda: optimizer.state_dict()["param_groups"][0]["lr"],
            lambda n: optimizer.param_groups[0].update(lr=n),
        ),
        "limit": (lambda: train.max_grad_norm, lambda n: setattr(train, "max_grad_norm", n)),
        "environ": (lambda: int(os.environ["N"]), lambda n: os.environ.update(N=str(n))),
        "getenv": (lambda: int(os.getenv("N")), lambda n: os.environ.update(N=str(n))),
    }


@pytest.mark.parametrize("store", stores())
def test_a_number_is_followed_wherever_it_is_kept(store, monkeypatch):
    monkeypatch.setenv("N", "0")
    read, write = stores()[store]
    captured, x = td.capture(lambda x: x * read()), td.ones(2)
    for n in (1, 2, 3):
        write(n)
        with td.profiler.counters() as counts:
            assert_same([captured(x), captured(x)], [x * read()] * 2)
        assert counts.traces <= 1


def test_a_module_that_is_imported_inside_the_function_is_followed(monkeypatch):
    module = types.ModuleType("treadle_test_settings")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    @td.capture
    def scaled(x):
        from treadle_test_settings import factor

        return x * factor

    for module.factor in (1, 2):
        assert scaled(td.ones(())).item() == module.factor


def test_an_attribute_that_appears_later_is_seen():
    box, x = Box(), td.ones(())
    captured = td.capture(lambda x: x * getattr(box, "extra", 5) + box.shared)
    assert captured(x).item() == 6
    box.extra = 7
    assert captured(x).item() == 8
    box.shared = 3
    assert captured(x).item() == 10
    del box.extra
    assert captured(x).item() == 8


def test_an_attribute_that_was_missing_in_a_try_block_is_seen():
    box = Box()

    @td.capture
    def function(x):
        alias = box
        try:
            return x * alias.extra
        except AttributeError:
            return x

    assert function(td.ones(())).item() == 1
    box.extra = 2
    assert function(td.ones(())).item() == 2


@pytest.mark.parametrize("text", [lambda c: f"{c}", lambda c: f"{c!r}", lambda c: str(c)])
def test_an_object_that_is_formatted_counts_whole(text):
    config = types.SimpleNamespace(a=1)
    captured = td.capture(lambda x: x * len(text(config)))
    for name, value in (("a", 1), ("a", 100), ("b", 2)):
        setattr(config, name, value)
        assert captured(td.ones(())).item() == len(text(config))


def test_a_change_after_thousands_of_calls_is_seen():
    tree = {"outer": [Box(inner={"n": 1})]}
    captured, x = td.capture(lambda x: x * tree["outer"][0].inner["n"]), td.ones(())
    with td.profiler.counters() as counts:
        for _ in range(3000):
            captured(x)
    assert (counts.traces, counts.audits) == (1, 3)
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
        predict, factor, handles = capture(model), Box(value=2), []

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


def test_an_audit_finds_state_that_no_guard_sees():
    layer = nn.Identity()
    layer.factor = 1
    captured, x = td.capture(lambda x: x * layer.factor), td.ones(())
    captured(x)
    object.__setattr__(layer, "factor", 2)  # behind the module's back
    with refused("stale value"):
        for _ in range(20):
            captured(x)
    assert captured(x).item() == 2


def test_a_profiler_that_was_running_goes_on():
    profiler = cProfile.Profile()
    with profiler:
        td.capture(lambda x: x + 1)(td.ones(1))
        helper(1, Box(value=1))
    assert any(entry.code is helper.__code__ for entry in profiler.getstats())
