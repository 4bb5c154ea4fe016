"""Objects that hold a number, and ways to read one. Any way may be tried on any holder.

A holder keeps its number under the name or key "k", or at index 0, as far as it can.
"""

# ruff: noqa: UP030, UP031, UP032, C416 (the roundabout ways are under test)

import abc
import argparse
import array
import builtins
import collections
import configparser
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import decimal
import enum
import functools
import heapq
import inspect
import itertools
import json
import logging
import math
import mmap
import operator
import os
import pickle
import pprint
import queue
import string
import struct
import threading
import types
import weakref
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

from treadle import nn


class Plain:
    def __init__(self, k=0):
        self.k = k

    def __call__(self):
        return self.k


def attribute(holder, owner=None):
    return holder, functools.partial(setattr, holder if owner is None else owner, "k")


def item(holder, owner=None, key="k"):
    return holder, functools.partial(operator.setitem, holder if owner is None else owner, key)


def around(wrap, make=lambda: item({})):
    """A holder that gets its number from another."""

    def holder():
        inner, write = make()
        return wrap(inner), lambda n, keep=inner: write(n)

    return holder


def plain():
    return attribute(Plain())


def listed():
    return item([0, 5], key=0)


def refilled(holder, clear, fill):
    return holder, lambda n: (clear(holder), fill(holder, n))


def with_members(**members):
    """An instance of a new class whose members are made from a dict that holds the number."""
    return around(lambda d: type("Made", (), {k: make(d) for k, make in members.items()})())


def class_attribute(base=object):
    parent = type("Parent", (base,), {"k": 0})
    return attribute(type("Child", (parent,), {})(), parent)


def swapped_method(name):
    cls = type("Swapped", (), {})
    return cls(), lambda n: setattr(cls, name, lambda self, *_: n)


def borg():
    state = {}

    class Borg:
        def __init__(self):
            self.__dict__ = state

    return item(lambda: Borg().k, state)


def cached(decorate):
    def holder():
        source = Plain()
        getter = decorate(lambda *_: Plain(source.k))
        return getter, lambda n: (setattr(source, "k", n), getter.cache_clear(), getter())

    return holder


def cached_property():
    class Lazy(Plain):
        k = functools.cached_property(lambda self: self.source)

    lazy = Lazy()
    return lazy, lambda n: (vars(lazy).pop("k"), setattr(lazy, "source", n), lazy.k)


def config_parser(section):
    parser = configparser.ConfigParser()
    parser["k"] = {}
    return parser["k"] if section else parser, lambda n: parser.set("k", "k", str(n))


def closure():
    k = 0

    def write(n):
        nonlocal k
        k = n

    return lambda: k, write


def default(keyword):
    if keyword:
        return (f := lambda *, k=0: k), lambda n: f.__kwdefaults__.update(k=n)
    return (f := lambda k=0: k), lambda n: setattr(f, "__defaults__", (n,))


def dispatched():
    function = functools.singledispatch(lambda x: 0)
    return functools.partial(function, 1), lambda n: function.register(int, lambda x: n)


def registered():
    kinds = [abc.ABCMeta("Kind", (), {}) for _ in range(4)]
    return (lambda: [isinstance("", x) for x in kinds]), lambda n: kinds[n].register(str)


def context_variable():
    variable = contextvars.ContextVar("k")
    return variable, variable.set


def precision():
    return (
        lambda: decimal.Decimal(1) / 3,
        lambda n: decimal.setcontext(decimal.Context(prec=27 + n)),
    )


def logger():
    log = logging.Logger("holder")
    return (lambda: log.getEffectiveLevel()), lambda n: log.setLevel(10 * n)


def held_lock():
    lock = threading.Lock()
    return lock.locked, lambda n: lock.acquire() if n % 2 else lock.release()


def element():
    root = ElementTree.Element("root")
    return root, lambda n: root.set("k", str(n))


def reclassed():
    holder = type("First", (), {})()
    return holder, lambda n: setattr(holder, "__class__", type("Next", (), {"k": n}))


def dataclass(**options):
    holder = dataclasses.make_dataclass("Config", ["k"], **options)(0)
    return holder, functools.partial(object.__setattr__, holder, "k")


def from_library(module, make, write=attribute):
    return lambda: write(make(pytest.importorskip(module)))


def text_with_attribute():
    return attribute(type("Text", (str,), {})("text"))


def structure():
    return type("Record", (ctypes.Structure,), {"_fields_": [("k", ctypes.c_int)]})()


HOLDERS = {
    "object": plain,
    "slots": lambda: attribute(type("Slotted", (), {"__slots__": ("k",)})()),
    "class": lambda: attribute(type("Settings", (), {})),
    "class attribute": class_attribute,
    "class attribute of a module": lambda: class_attribute(nn.Identity),
    "metaclass": lambda: attribute((m := type("Meta", (type,), {}))("Made", (), {}), m),
    "__class__": reclassed,
    "layer": lambda: attribute(nn.Identity()),
    "parameter": lambda: attribute(nn.Linear(1, 1).weight),
    "function": lambda: attribute(lambda: None),
    "bound method": around(lambda x: x.__call__, plain),
    "module": lambda: attribute(types.ModuleType("settings")),
    "SimpleNamespace": lambda: attribute(types.SimpleNamespace()),
    "argparse": lambda: attribute(argparse.Namespace()),
    "thread-local": lambda: attribute(threading.local()),
    "enum member": lambda: attribute(enum.Enum("Mode", "fast").fast),
    "int enum member": lambda: attribute(enum.IntEnum("Mode", "fast").fast),
    "text": text_with_attribute,
    "exception": lambda: attribute(ValueError()),
    "dataclass": dataclass,
    "frozen dataclass": lambda: dataclass(frozen=True, slots=True),
    "borg": borg,
    "property": with_members(k=lambda d: property(lambda self: d["k"])),
    "property in C": with_members(d=lambda d: d, k=lambda d: property(operator.attrgetter("d"))),
    "__getattr__": with_members(__getattr__=lambda d: lambda self, name: d.get(name)),
    "__getattribute__": with_members(__getattribute__=lambda d: lambda self, name: d.get(name)),
    "borrowed methods": with_members(
        __getitem__=lambda d: d.__getitem__,
        __call__=lambda d: functools.partial(d.get, "k"),
        __repr__=lambda d: d.__repr__,
        __iter__=lambda d: d.values().__iter__,
    ),
    "__iter__": with_members(__iter__=lambda d: lambda self: iter(d.values())),
    "generator method": with_members(__iter__=lambda d: lambda self: (yield d)),
    "partialmethod": with_members(__call__=lambda d: functools.partialmethod(lambda s, d: d, d)),
    "new __len__": lambda: swapped_method("__len__"),
    "new __index__": lambda: swapped_method("__index__"),
    "new __getattr__": lambda: swapped_method("__getattr__"),
    "new __call__": lambda: swapped_method("__call__"),
    "cached_property": cached_property,
    "cache": cached(functools.cache),
    "lru_cache": cached(functools.lru_cache(4, typed=True)),
    "cached getter": around(lambda x: functools.cache(lambda: x), plain),
    "closure": closure,
    "default": lambda: default(False),
    "keyword default": lambda: default(True),
    "partial": lambda: item(p := functools.partial(dict), p.keywords),
    "singledispatch": dispatched,
    "abstract class": registered,
    "weak reference": around(weakref.ref, plain),
    "weak proxy": around(weakref.proxy, plain),
    "WeakValueDictionary": around(lambda x: weakref.WeakValueDictionary(k=x), plain),
    "dict": lambda: item({}),
    "large dict": lambda: item(dict.fromkeys(map(str, range(70)), 1)),
    "growing dict": lambda: (d := {}, lambda n: d.update({"k" * n: 1})),
    "dotted dict": lambda: item(type("Dotted", (dict,), {"__getattr__": dict.get})()),
    "OrderedDict": lambda: item(collections.OrderedDict()),
    "reordered dict": lambda: (
        d := collections.OrderedDict(a=1, b=2, c=3),
        lambda n: d.move_to_end(next(iter(d))),
    ),
    "Counter": lambda: item(collections.Counter()),
    "UserDict": lambda: item(collections.UserDict()),
    "ChainMap": around(lambda d: collections.ChainMap({}, d)),
    "mappingproxy": around(types.MappingProxyType),
    "values": around(lambda d: d.values()),
    "items": around(lambda d: d.items()),
    "method of a dict": around(lambda d: d.copy),
    "frozendict": around(lambda d: getattr(builtins, "frozendict", dict)(k=d)),
    "object in a frozendict": around(lambda x: getattr(builtins, "frozendict", dict)(k=x), plain),
    "tuple": around(lambda d: (d,)),
    "named tuple": around(collections.namedtuple("One", "k")),
    "frozenset": around(lambda x: frozenset([x]), plain),
    "slice": around(slice),
    "list": listed,
    "long list": lambda: item([1] * 70, key=0),
    "growing list": lambda: (x := [], x.append),
    "nested lists": around(lambda x: [x], listed),
    "UserList": around(lambda x: (u := collections.UserList(), setattr(u, "data", x))[0], listed),
    "deque": lambda: item(collections.deque([0]), key=0),
    "set": lambda: refilled(set(), set.clear, set.add),
    "Queue": lambda: ((q := queue.Queue()).qsize, q.put),
    "Event": lambda: ((e := threading.Event()).is_set, lambda n: e.set() if n % 2 else e.clear()),
    "lock": held_lock,
    "ConfigParser": lambda: config_parser(False),
    "section": lambda: config_parser(True),
    "environ": lambda: (os.environ, lambda n: os.environ.update(k=str(n))),
    "ContextVar": context_variable,
    "decimal context": precision,
    "logger": logger,
    "XML": element,
    "bytearray": lambda: item(bytearray(8), key=0),
    "memoryview": around(memoryview, lambda: item(bytearray(8), key=0)),
    "array": lambda: item(array.array("i", [0, 0]), key=0),
    "mmap": lambda: item(mmap.mmap(-1, 8), key=0),
    "ctypes array": lambda: item((ctypes.c_int * 2)(), key=0),
    "ctypes structure": lambda: attribute(structure()),
    "ctypes pointer": around(
        lambda x: lambda p=ctypes.pointer(x): p.contents.k,  # noqa: B008
        lambda: attribute(structure()),
    ),
    "ndarray": lambda: item(np.zeros(2), key=0),
    "view of an ndarray": around(lambda x: x.reshape(1, 2).T, lambda: item(np.zeros(2), key=0)),
    "structured ndarray": lambda: item(np.zeros(1, [("k", int)])),
    "record": around(lambda x: x[0], lambda: item(np.zeros(1, [("k", int)]))),
    "recarray": around(lambda x: x.view(np.recarray), lambda: item(np.zeros(1, [("k", int)]))),
    "masked array": lambda: item(np.ma.array([0, 1], mask=[0, 1]), key=0),
    "array of objects": around(lambda d: np.array([d])),
    "attrs": from_library("attrs", lambda m: m.make_class("Config", ["k"], slots=True)(0)),
    "pydantic": from_library("pydantic", lambda m: m.create_model("Config", k=(int, 0))()),
    "omegaconf": from_library("omegaconf", lambda m: m.OmegaConf.create({"k": 0})),
    "interpolation": from_library(
        "omegaconf", lambda m: m.OmegaConf.create({"j": 0, "k": "${j}"}), lambda x: item(x, key="j")
    ),
    "ml_collections": from_library("ml_collections", lambda m: m.ConfigDict({"k": 0})),
    "box": from_library("box", lambda m: m.Box(k=0)),
    "easydict": from_library("easydict", lambda m: m.EasyDict(k=0)),
    "yacs": from_library("yacs.config", lambda m: m.CfgNode({"k": 0})),
}


def matched_class(h):
    match h:
        case object(k=k):
            return k


def matched_mapping(h):
    match h:
        case {"k": k}:
            return k


def matched_sequence(h):
    match h:
        case [first, *_]:
            return first


def looped(h):
    found = []
    for index, x in enumerate(h):
        found += [index, getattr(x, "k", x)]
        if index > 80:
            break
    return found


def delegated(h):
    yield from h


def unpacked(h):
    first, *_ = h
    return first


def guessed(h):
    with contextlib.suppress(AttributeError):
        return h.k


def inner(x):
    """The number in what some way has found, which may be a holder again."""
    return x["k"] if type(x) is dict and "k" in x else x.k if type(x) is Plain else x


WAYS = {
    "attribute": lambda h: h.k,
    "getattr": lambda h: getattr(h, "k", None),
    "suppress": guessed,
    "attrgetter": lambda h: operator.attrgetter("k")(h),
    "object.__getattribute__": lambda h: object.__getattribute__(h, "k"),
    "getattr_static": lambda h: inspect.getattr_static(h, "k"),
    "mapped getattr": lambda h: list(map(getattr, [h], ["k"])),
    "key of a sort": lambda h: max([h, Plain(1.5)], key=operator.attrgetter("k")) is h,
    "vars": lambda h: vars(h)["k"],
    "__dict__": lambda h: dict(h.__dict__).get("k"),
    "item": lambda h: h["k"],
    "item of an item": lambda h: h["k"]["k"],
    "index": lambda h: h[0],
    "slice": lambda h: list(h[:1]),
    "get": lambda h: h.get("k"),
    "get()": lambda h: h.get(),
    "itemgetter": lambda h: operator.itemgetter("k")(h),
    "methodcaller": lambda h: operator.methodcaller("get", "k")(h),
    "call": lambda h: h(),
    "mapped call": lambda h: inner(next(map(operator.call, [h]))),
    "call until": lambda h: inner(next(iter(h, None))),
    "loop": looped,
    "comprehension": lambda h: [x for x in h],
    "generator": lambda h: list(x for x in h),  # noqa: C400
    "yield from": lambda h: list(delegated(h)),
    "unpacking": unpacked,
    "*args": lambda h: (lambda *args: args)(*h),
    "**kwargs": lambda h: (lambda **kwargs: kwargs)(**h),
    "items": lambda h: dict(h.items()),
    "dict": lambda h: dict(h),
    "zip": lambda h: list(zip(h, itertools.count())),
    "chain": lambda h: list(itertools.chain.from_iterable([h])),
    "reversed": lambda h: list(reversed(h)),
    "sum": lambda h: sum(h),
    "sum of sums": lambda h: sum(map(sum, (x for x in [h]))),
    "fsum": lambda h: math.fsum(h),
    "heapq": lambda h: heapq.nsmallest(2, h),
    "len": lambda h: len(h),
    "truth": lambda h: 1 if h else 0,
    "index of a list": lambda h: "abcdef"[h],
    "number in": lambda h: 2 in h,
    "key in": lambda h: "kk" in h,
    "equality": lambda h: [h == x for x in ({"k": 2}, [2, 5], {2}, types.SimpleNamespace(k=2))],
    "addition": lambda h: h + h,
    "repr": lambda h: repr(h),
    "f-string": lambda h: f"{h}",
    "percent": lambda h: "%(k)s" % h,
    "format field": lambda h: "{0.k}".format(h),
    "format item": lambda h: "{h[k]} {h[k]!r:>3}".format(h=h),
    "format_map": lambda h: "{k}".format_map(h),
    "Formatter": lambda h: string.Formatter().format("{0.k}", h),
    "Template": lambda h: string.Template("$k").substitute(h),
    "pformat": lambda h: pprint.pformat(h),
    "json": lambda h: json.dumps(h),
    "pickle": lambda h: pickle.dumps(h),
    "copy": lambda h: copy.copy(h).k,
    "deepcopy": lambda h: copy.deepcopy(h),
    "asdict": lambda h: dataclasses.asdict(h),
    "eval": lambda h: eval("h.k"),
    "match class": matched_class,
    "match mapping": matched_mapping,
    "match sequence": matched_sequence,
    "bytes": lambda h: bytes(h),
    "struct": lambda h: struct.unpack_from("b", h),
    "NumPy": lambda h: np.asarray(h).tolist(),
    "method of NumPy": lambda h: h.sum(),
}
