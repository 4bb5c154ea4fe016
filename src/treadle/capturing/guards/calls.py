"""Work out what a call is about to read.

A function in Python needs nothing here, since it is observed when it runs. One in C is known to
look up one thing, or to be pure and so to read at most all of its arguments, or else it is opaque.
"""

from __future__ import annotations

import _string  # type: ignore[import-not-found]
import collections
import contextlib
import contextvars
import functools
import io
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.capturing.guards import (
    attributes,
    containers,
    contents,
    effects,
    lookups,
    natives,
    objects,
)
from treadle.capturing.guards.attributes import COMPUTED, Call
from treadle.capturing.guards.dependencies import Dependencies, parts_of
from treadle.capturing.guards.handover import Reader, hand_over
from treadle.capturing.guards.lookups import Arguments, Keywords
from treadle.capturing.guards.natives import Kind, Native
from treadle.capturing.guards.origin import Origin, origin_of
from treadle.capturing.guards.places import PrivateItem
from treadle.capturing.guards.values import ABSENT
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched, WatchedDict

_NONE: Keywords = types.MappingProxyType({})
_HANDING_OVER = ("Thread.start", "ThreadPoolExecutor.submit", "ProcessPoolExecutor.submit")
_COPYING = ("__reduce_ex__", "__reduce__", "__getstate__", "__copy__", "__deepcopy__")
_ACCESSING = ("__getitem__", "__len__", "__iter__", "get", "items", "values", "keys")
#: These methods of an optimizer or its wrapper take no learning rate as a number.
_STEPPING = ("step", "zero_grad", "__getattr__", "param_groups", "state")
#: Making one of these only puts the arguments in it.
_STORING = (
    *(object, slice, super, property, classmethod, staticmethod, functools.partial, weakref.ref),
    *(types.MethodType, types.MappingProxyType, types.SimpleNamespace, types.GenericAlias),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller, BaseException),
)


def call(deps: Dependencies, function: Any, args: Arguments, kwargs: Keywords = _NONE) -> Any:
    """Guard what the call will read. Gives its result if that is known, or else COMPUTED."""
    cls = type(function)
    if cls is types.FunctionType:
        return _python(deps, function, args, kwargs)
    if cls is types.MethodType:
        return call(deps, function.__func__, (function.__self__, *args), kwargs)
    if found := natives.identify(function):
        return _native(deps, found[0], (*found[1], *args), kwargs)
    return special(deps, function, "__call__", args, kwargs)


def special(
    deps: Dependencies, owner: Any, name: str, args: Arguments = (), kwargs: Keywords = _NONE
) -> Any:
    """A call of a special method, which Python looks up on the class. ABSENT if there is none."""
    cls = deps.class_of(owner)
    method = objects.on_class(cls, name)
    kind = type(method)
    if method is ABSENT or method is None:
        return ABSENT
    if kind in (types.FunctionType, types.WrapperDescriptorType, types.MethodDescriptorType):
        return call(deps, method, (owner, *args), kwargs)
    method = attributes.on_class(deps, cls, name)
    if kind is staticmethod or kind is classmethod:
        return call(deps, method.__func__, args if kind is staticmethod else (cls, *args), kwargs)
    if objects.on_class(kind, "__get__") is ABSENT or kind is types.MethodType:
        return call(deps, method, args, kwargs)
    if deps.kind(kind) is Kind.CACHE or natives.identify(method):
        return call(deps, method, (owner, *args), kwargs)
    # A descriptor makes the method, and unobserved code gets what that returns.
    finish(deps, attributes.bind(deps, method, owner, cls))
    hand_over(deps, [owner, *args, *kwargs.values()], Reader.C)
    return COMPUTED


def finish(deps: Dependencies, found: Any) -> Any:
    return call(deps, *found) if type(found) is Call else found


def get_attribute(deps: Dependencies, owner: Any, name: str) -> Any:
    cls = deps.class_of(owner)
    lookup = objects.on_class(cls, "__getattribute__")
    if type(lookup) is types.WrapperDescriptorType:
        found = attributes.load(deps, owner, name, _lookup_of(lookup.__objclass__, cls))
        if found is not ABSENT and type(found) is not Call and found is not COMPUTED:
            return found
        is_certain, found = found is COMPUTED, finish(deps, found)
    else:
        is_certain, found = False, special(deps, owner, "__getattribute__", (name,))
    # `__getattr__` also runs if a property raises. One in Python will be observed then.
    fallback = objects.on_class(cls, "__getattr__")
    if is_certain or fallback is ABSENT:
        return found
    result = special(deps, owner, "__getattr__", (name,))
    return result if found is ABSENT else COMPUTED


def _lookup_of(definer: type, cls: type) -> type:
    """Frames have the ordinary lookup, but what it finds in them is not guarded."""
    return cls if cls is types.FrameType else definer


def set_attribute(deps: Dependencies, owner: Any, name: str, *value: Any) -> None:
    """With no value, it is deleted."""
    method = "__setattr__" if value else "__delattr__"
    if issubclass(type(owner), Watched) and not contents.is_observed(
        objects.on_class(type(owner), method)
    ):
        finish(deps, attributes.store(deps, owner, name, value))
        hand_over(deps, [owner], Reader.TREADLE)
    else:
        special(deps, owner, method, (name, *value))


def get_item(deps: Dependencies, owner: Any, key: Any) -> Any:
    found = special(deps, owner, "__getitem__", (key,))
    if found is ABSENT and issubclass(type(owner), type):
        get_attribute(deps, owner, "__class_getitem__")
        return COMPUTED
    return found


def test_truth(deps: Dependencies, value: Any) -> None:
    cls = type(value)
    if cls in (dict, list, set, collections.deque):
        if value in deps and id(value) not in deps.listed:
            deps.ask(bool, value, label=f"whether {deps.label(value)} is empty")
    elif special(deps, value, "__bool__") is ABSENT:
        special(deps, value, "__len__")


# Functions in Python.


def _python(deps: Dependencies, function: Any, args: Arguments, kwargs: Keywords) -> Any:
    code = function.__code__
    origin = origin_of(code, function.__globals__)
    deps.calls_python = True
    if deps.frame is None:
        deps.handed[id(function)] = function
    if origin is Origin.TREADLE:
        _treadle(deps, function, args, kwargs)
    elif origin is Origin.TUPLE:
        deps.add(function.__defaults__, "a default")
    elif code.co_name == "<genexpr>" and args:
        containers.iterate(deps, args[0])  # it may take its iterator before it starts
    elif origin is Origin.STANDARD and code.co_qualname in _HANDING_OVER:
        deps.refuse(effects.THREAD)
    return COMPUTED


def _treadle(deps: Dependencies, function: Any, args: Arguments, kwargs: Keywords) -> None:
    name, first = function.__qualname__, args[0] if args else None
    values = [*args, *kwargs.values()]
    if name == "Module.__call__" and contents.is_observed(objects.on_class(type(first), "forward")):
        values = values if "forward" in vars(first) else [first]  # it only passes the others on
    elif function.__name__ == "_version":
        deps.give_up("reads the version of a tensor")
    elif function.__name__ in _COPYING:
        _all_attributes(deps, first)
    elif name == "get_num_threads":
        deps.ask(function, label="the number of threads")
    elif issubclass(type(first), WatchedDict) and first in deps:
        contents.list_contents(deps, first)
    if first in deps and function.__name__ not in _STEPPING and not issubclass(type(first), Tensor):
        contents.list_rates(deps, first)
    hand_over(deps, [function, *values] if function.__closure__ else values, Reader.TREADLE)


# Functions in C.


def _native(deps: Dependencies, native: Native, args: Arguments, kwargs: Keywords) -> Any:
    name, cls = native.full_name, native.cls
    if cls is not None:
        if args and (found := _method(deps, cls, native.name, args, kwargs)) is not ABSENT:
            return found
    elif name in natives.IGNORED:
        return COMPUTED
    elif name in natives.ASKED_AGAIN and not args:
        return deps.ask(getattr(sys.modules[native.package], native.name), label=str(native))
    elif name in ("sys.exception", "sys.exc_info"):
        return lookups.handled_error(deps)
    elif name in ("builtins.locals", "builtins.vars") and not args:
        return lookups.local_variables(deps)
    elif args and not kwargs and (model := _FUNCTIONS.get(name)):
        found = model(deps, *args)
        return COMPUTED if found is None else found
    values = [*args, *kwargs.values()]
    if not (args and type(args[0]) in (io.StringIO, io.BytesIO) and args[0] not in deps):
        if effect := native.effect:
            deps.refuse(effect)
        if not native.is_pure or not (values or native.name == "default_rng"):
            return lookups.unknown(deps, native, args, kwargs)
    if native.package == "numpy" and any(type(x) is str and x in ("now", "today") for x in values):
        deps.refuse(effects.CLOCK)
    if native.package not in ("builtins", "math", "itertools"):
        for x in values:
            if deps.kind(type(x)) in (Kind.DICT, Kind.COLLECTION):
                contents.may_change(deps, x)
    hand_over(deps, _without_getter(deps, native, values), Reader.C)
    return COMPUTED


def _without_getter(deps: Dependencies, native: Native, values: list[Any]) -> list[Any]:
    """For `sorted(layers, key=attrgetter("depth"))`, put what the getter finds in its place."""
    getters = [x for x in values if type(x) is operator.attrgetter]
    lists = [x for x in values if type(x) is list or type(x) is tuple]
    if not (native.name in ("sorted", "min", "max") or native.cls is map):
        return values
    if len(getters) != 1 or len(lists) != 1:
        return values
    found = []
    containers.iterate(deps, lists[0])
    for x in lists[0]:
        deps.calls_python = False
        found.append(call(deps, getters[0], (x,)))
        if found[-1] is COMPUTED and not deps.calls_python:
            return values
    return [x for x in (*values, *found) if x is not getters[0] and x is not COMPUTED]


def _method(deps: Dependencies, cls: type, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """The methods for which there is a finer rule than "pure". ABSENT for the others."""
    owner, kind, rest = args[0], deps.kind(cls), args[1:]
    if name == "__getattribute__" and rest and type(rest[0]) is str:
        deps.class_of(owner)
        found = finish(deps, attributes.load(deps, owner, rest[0], cls))
        return COMPUTED if found is ABSENT else found
    if name == "__call__":
        return _call_object(deps, cls, owner, rest, kwargs)
    if name in ("__setattr__", "__delattr__") and kind is not Kind.UNKNOWN:
        if cls in weakref.ProxyTypes:
            set_attribute(deps, contents.target_of(deps, owner), *rest)
        else:
            finish(deps, attributes.store(deps, owner, rest[0], rest[1:]))
    elif name in ("__new__", "__init__", "__init_subclass__") and _only_stores(cls):
        return COMPUTED
    elif name == "__new__":
        return _new(deps, cls, (*rest, *kwargs.values()) if cls is enumerate else rest)
    elif cls is type:
        return _method_of_type(deps, name, args)
    elif cls is object and name in (*_COPYING, "__dir__", "__eq__", "__ne__", "__hash__"):
        if name == "__dir__":
            deps.give_up("calls dir()")
        elif name in _COPYING:
            _all_attributes(deps, owner)
    elif name in ("__get__", "__set__", "__delete__") and rest:
        return _descriptor(deps, name, owner, rest)
    elif kind in (Kind.DICT, Kind.COLLECTION) and issubclass(type(owner), cls):
        if kwargs and name not in ("update", "__init__"):
            args = (*args, *kwargs.values())
        return finish(deps, containers.method(deps, cls, name, args))
    elif cls is types.MappingProxyType:
        found = special(deps, parts_of(owner)[0], name, rest)
        return COMPUTED if found is ABSENT else found
    elif name in _ACCESSING and (cls is tuple or cls.__name__ == "frozendict"):
        for key in rest[:1]:
            containers.hand_over_key(deps, key)
        if name == "__getitem__" and len(rest) == 1 and type(rest[0]) in (int, str):
            with contextlib.suppress(LookupError, TypeError):
                return vars(cls)[name](owner, rest[0])
    elif cls is np.ndarray:
        return COMPUTED if containers.array_method(deps, name, args) else ABSENT
    elif cls is str and name in ("format", "format_map"):
        _format(deps, owner, rest, kwargs, name == "format_map")
    elif cls is types.GeneratorType or (name == "__next__" and kind is Kind.ITERATOR):
        containers.advance(deps, owner)
    elif cls is contextvars.ContextVar and name in ("get", "set", "reset"):
        lookups.context_variable(deps, owner, name)
    elif kind is Kind.LOCK or (cls.__name__ == "SemLock" and owner.maxvalue == 1):
        return lookups.use_lock(deps, owner, name, (*rest, *kwargs.values()))
    else:
        return ABSENT
    return COMPUTED


def _new(deps: Dependencies, cls: type, args: Arguments) -> Any:
    if deps.kind(cls) in (Kind.DICT, Kind.COLLECTION, Kind.LOCK):
        return COMPUTED  # it is `__init__` that fills them
    if not (args and (cls is tuple or cls in containers.FORWARDING)):
        return ABSENT
    for x in args if cls in (zip, itertools.chain) else args[:1]:
        containers.iterate(deps, x)
    if cls is reversed and special(deps, args[0], "__reversed__") is ABSENT:
        deps.runs_unobserved = True
    return COMPUTED


def _only_stores(cls: type) -> bool:
    return cls in _STORING or issubclass(cls, BaseException)


def _call_object(deps: Dependencies, cls: type, owner: Any, args: Arguments, kw: Keywords) -> Any:
    if cls is type:
        return _construct(deps, owner, args, kw)
    if cls is types.FunctionType or cls is types.MethodType or natives.identify(owner):
        return call(deps, owner, args, kw)
    if cls is staticmethod:
        return call(deps, owner.__func__, args, kw)
    if cls is types.GenericAlias:
        return call(deps, owner.__origin__, args, kw)
    if cls is functools.partial:
        function, fixed, keywords = (
            vars(cls)[name].__get__(owner) for name in ("func", "args", "keywords")
        )
        contents.list_contents(deps, keywords)
        rest = iter(args)
        gap = getattr(functools, "Placeholder", ABSENT)
        args = (*(next(rest, None) if x is gap else x for x in fixed), *rest)
        return call(deps, function, args, {**keywords, **kw})
    if cls is weakref.ref:
        return contents.target_of(deps, owner)
    if cls is weakref.CallableProxyType:
        return call(deps, contents.target_of(deps, owner), args, kw)
    if deps.kind(cls) is Kind.CACHE:
        return _cached(deps, owner, args, kw)
    if cls is operator.attrgetter and len(args) == 1:
        paths = [[(True, name) for name in path.split(".")] for path in owner.__reduce__()[1]]
        found = [_follow(deps, args[0], steps) for steps in paths]
        return found[0] if len(found) == 1 and found[0] is not ABSENT else COMPUTED
    if cls is operator.itemgetter and len(args) == 1:
        for key in owner.__reduce__()[1]:
            get_item(deps, args[0], key)
    elif cls is operator.methodcaller and len(args) == 1 and type(owner.__reduce__()[0]) is type:
        name, *fixed = owner.__reduce__()[1]
        call_method(deps, args[0], name, tuple(fixed))
    else:
        return ABSENT
    return COMPUTED


def call_method(deps: Dependencies, owner: Any, name: str, args: Arguments) -> None:
    """C code is about to look up a method by its name, and to call it."""
    found = get_attribute(deps, owner, name)
    if found is not COMPUTED and found is not ABSENT:
        call(deps, found, args)
    elif special(deps, owner, name, args) is ABSENT:
        hand_over(deps, [owner, *args], Reader.C)


def _construct(deps: Dependencies, cls: type, args: Arguments, kwargs: Keywords) -> Any:
    deps.methods(cls)
    if cls is type and len(args) == 1:
        return deps.class_of(args[0])
    if cls is bool and args:
        test_truth(deps, args[0])
        return COMPUTED
    new, start = objects.on_class(cls, "__new__"), objects.on_class(cls, "__init__")
    if new is not vars(object)["__new__"]:
        call(deps, new.__func__ if type(new) is staticmethod else new, (cls, *args), kwargs)
    if type(start) is not types.WrapperDescriptorType:
        call(deps, start, (None, *args), kwargs)
    elif deps.kind(base := start.__objclass__) in (Kind.DICT, Kind.COLLECTION):
        if base is collections.defaultdict:
            base, args = dict, args[1:]
        containers.method(deps, base, "__init__", (base(), *args))
    elif not _only_stores(base):
        _native(deps, natives.method(base, "__new__"), (cls, *args), kwargs)
    return COMPUTED


def _method_of_type(deps: Dependencies, name: str, args: Arguments) -> Any:
    if name in ("__instancecheck__", "__subclasscheck__") and len(args) == 2:
        lookups.test_class(deps, args[1], args[0])
    elif name not in ("__or__", "__ror__", "__repr__", "mro", "__prepare__", "__init__"):
        return ABSENT
    deps.methods(args[0])
    return COMPUTED


def _descriptor(deps: Dependencies, name: str, descriptor: Any, args: Arguments) -> Any:
    if name == "__get__":
        found = finish(deps, attributes.bind(deps, descriptor, args[0], type(args[0])))
        return COMPUTED if found is ABSENT else found
    finish(deps, attributes.store_through(deps, descriptor, args[0], args[1:]))
    return COMPUTED


def _all_attributes(deps: Dependencies, owner: Any) -> None:
    """As copying and pickling read them."""
    if (own := contents.own_dict(deps, owner)) is not None:
        contents.list_contents(deps, own)
    for slot in () if issubclass(type(owner), Tensor) else objects.slot_names(type(owner)):
        get_attribute(deps, owner, slot)
    if deps.kind(type(owner)) is not Kind.INSTANCE:
        hand_over(deps, [owner], Reader.OPERATOR)


def _cached(deps: Dependencies, function: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A hit of `functools.lru_cache` is a look-up in its dict, under the key that it makes."""
    entries, wrapped, mark = contents.cache_of(deps, function)
    settings = function.cache_parameters()
    if settings["maxsize"] == 0:
        return call(deps, wrapped, args, kwargs)
    key = lookups.cache_key(args, kwargs, mark, settings["typed"])
    containers.hand_over_key(deps, key)
    if function not in deps:
        return call(deps, wrapped, args, kwargs)
    if key not in entries:
        deps.filled_a_cache = True
        return call(deps, wrapped, args, kwargs)
    label = f"{deps.label(function)}()"
    deps.read(PrivateItem(entries, key), f"the cached {label}")
    deps.add(result := type(function).__call__(function, *args, **kwargs), label)
    return result


def _follow(deps: Dependencies, value: Any, steps: list[tuple[bool, Any]]) -> Any:
    """C code is about to take these attributes (True) and items of `value`, one from the other."""
    for is_attribute, key in steps:
        if value is COMPUTED:
            deps.give_up(f"reads {key!r} of a computed value by its name")
        elif value is not ABSENT:
            deps.calls_python = False
            value = (get_attribute if is_attribute else get_item)(deps, value, key)
    return value


def _format(deps: Dependencies, text: str, args: Arguments, kw: Keywords, mapped: bool) -> None:
    pending, position = [text], 0
    while pending:
        for _, field, specification, _ in _string.formatter_parser(pending.pop()):
            if field is None:
                continue
            first, steps = _string.formatter_field_name_split(field)
            if first == "":
                first, position = position, position + 1
            root = args[0] if mapped else args if type(first) is int else dict(kw)
            value = _follow(deps, root, [(False, first), *steps])
            if value is COMPUTED and not deps.calls_python:  # else its return is observed
                deps.give_up(f"formats the computed field {field}")
            hand_over(deps, [] if value is COMPUTED else [value], Reader.OPERATOR)
            if specification and "{" in specification:
                pending.append(specification)
                hand_over(deps, [*args, *kw.values()], Reader.OPERATOR)


def _by_name(deps: Dependencies, owner: Any, name: Any, *_: Any) -> Any:
    found = get_attribute(deps, owner, str.__str__(name))
    return COMPUTED if found is ABSENT else found


def _iter(deps: Dependencies, value: Any, *sentinel: Any) -> None:
    if sentinel:
        hand_over(deps, [value, *sentinel], Reader.C)
    else:
        containers.iterate(deps, value)


def _dropping(function: Callable[..., Any]) -> Callable[..., None]:
    def model(*args: Any) -> None:
        function(*args)

    return model


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "builtins.getattr": _by_name,
    "builtins.callable": _dropping(lambda deps, value: deps.class_of(value)),
    "builtins.hasattr": _dropping(_by_name),
    "builtins.setattr": set_attribute,
    "builtins.delattr": set_attribute,
    "builtins.vars": lambda deps, owner: get_attribute(deps, owner, "__dict__"),
    "builtins.len": _dropping(lambda deps, value: special(deps, value, "__len__")),
    "builtins.iter": _iter,
    "builtins.next": lambda deps, iterator, *_: containers.advance(deps, iterator),
    "builtins.isinstance": lookups.test_class,
    "builtins.issubclass": lookups.test_class,
    "builtins.__build_class__": lookups.define_class,
    "_abc._abc_instancecheck": lookups.abstract_class,
    "_abc._abc_subclasscheck": lookups.abstract_class,
    "_operator.getitem": get_item,
    "_operator.call": lambda deps, function, *args: call(deps, function, args),
    "_weakref.proxy": lambda deps, *_: None,
}
