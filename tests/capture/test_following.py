"""A value is followed wherever it is kept, and however a function comes to read it."""

# ruff: noqa: UP030, UP031, UP032 (the older ways to format are under test)

import argparse
import array as arrays
import collections
import contextvars
import ctypes
import dataclasses
import functools
import math
import mmap
import operator
import os
import string
import sys
import threading
import types
import warnings
import weakref
from multiprocessing.sharedctypes import synchronized

import numpy as np
import pytest

import treadle as td
from tests.capture.support import assert_same
from treadle import nn

SCALE = 2
deprecated = getattr(warnings, "deprecated", lambda *_, **__: lambda function: function)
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
    shown = "{.value}".format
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
        "format field": lambda box: lambda x: x * float("{0.value}".format(box)),
        "built format": lambda box: lambda x: x * float(("{b." + name + "ue}").format(b=box)),
        "format_map": lambda box: lambda x: x * float("{b.value}".format_map({"b": box})),
        "mapped format": lambda box: lambda x: x * float(*map("{.value}".format, [box])),
        "bound format": lambda box: lambda x: x * float(shown(box)),
        "Formatter": lambda box: lambda x: x * float(string.Formatter().format("{0.value}", box)),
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
        "deprecated": lambda box: deprecated("old", category=UserWarning)(lambda x: x * box.value),
        "captured": lambda box: functools.partial(lambda f, x: f(x), td.capture(box.method)),
        "branch": lambda box: lambda x: x + 1 if box.value > 2 else x - 1,
        "through math": lambda box: lambda x: x * math.sqrt(box.value),
    }


@pytest.mark.filterwarnings("ignore:.*passes str.format", "ignore:old")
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
    record = type("Record", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_int)]})()
    mapped = mmap.mmap(-1, 8)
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
        "structure": (lambda: record.n, lambda n: setattr(record, "n", n)),
        "mmap": (lambda: mapped[0], lambda n: mapped.__setitem__(0, n)),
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


TEXTS = {
    "f-string": lambda c: f"{c}",
    "conversion": lambda c: f"{c!r}",
    "str": lambda c: str(c),
    "in a list": lambda c: repr([c]),
    "format": lambda c: "{}".format(c),
    "percent": lambda c: "%s" % (c,),
}


@pytest.mark.parametrize("kind", [types.SimpleNamespace, argparse.Namespace])
@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_an_object_that_is_formatted_counts_whole(text, kind):
    config = kind(a=1)
    captured = td.capture(lambda x: x * len(text(config)))
    for name, value in (("a", 1), ("a", 100), ("b", 2)):
        setattr(config, name, value)
        assert captured(td.ones(())).item() == len(text(config))


def test_the_text_of_an_exception_makes_nothing_count():
    config = types.SimpleNamespace(value=2, step=0)

    def checked(x, config):
        if x.ndim % 2:
            raise ValueError(f"got {x.shape} for {config.value}")
        return x * config.value

    captured = td.capture(lambda x: checked(x, config))
    with td.profiler.counters() as counts:
        for config.step in range(3):
            captured(td.ones(()))
    assert counts.traces == 1
