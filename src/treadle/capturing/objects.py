"""Look into Python objects without running the user's code."""

from __future__ import annotations

import array
import contextvars
import ctypes
import functools
import gc
import io
import operator
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from treadle.capturing.facts import ABSENT, PLAIN, has_ordinary_lookup, own_attributes
from treadle.capturing.origin import origin_of_code, package_of
from treadle.core.tensor import Tensor

IMMUTABLE_TYPE = 1 << 8
#: The libraries whose instances keep state in attributes that their own methods name.
_TRANSPARENT = (
    "treadle",
    "collections",
    "contextlib",
    "functools",
    "os",
    "queue",
    "threading",
    "weakref",
)
_PROXIES = (*weakref.ProxyTypes, types.MethodType, super)
#: Objects whose whole state is their bytes.
BUFFERS = (np.ndarray, bytearray, memoryview, array.array, ctypes.Array, ctypes._SimpleCData)
#: The parts of objects written in C, which no bytecode names.
PARTS: dict[type, Callable[[Any], Any]] = {
    functools.partial: operator.attrgetter("func", "args", "keywords"),
    property: operator.attrgetter("fget", "fset"),
    classmethod: operator.attrgetter("__func__"),
    staticmethod: operator.attrgetter("__func__"),
    types.MappingProxyType: lambda proxy: tuple(gc.get_referents(proxy)),
    type({}.keys()): lambda view: tuple(gc.get_referents(view)),
    type({}.values()): lambda view: tuple(gc.get_referents(view)),
    type({}.items()): lambda view: tuple(gc.get_referents(view)),
    weakref.ref: operator.call,
    weakref.KeyedRef: operator.call,
    frozenset: tuple,
    # A bound method is the one way from a proxy to its object.
    **dict.fromkeys(weakref.ProxyTypes, lambda proxy: proxy.__repr__.__self__),
}


def is_read(function: object) -> bool:
    """Whether this is a function whose bytecode will be read if it runs."""
    if not isinstance(function, FunctionType):
        return False
    return origin_of_code(function.__code__, function.__globals__).is_read


def is_computed(cls: type, shared: object) -> bool:
    """Whether an attribute that `cls` defines as `shared` may read the instance unseen."""
    if shared is ABSENT:
        return (
            hasattr(cls, "__getattr__") or issubclass(cls, _PROXIES) or not has_ordinary_lookup(cls)
        )
    if isinstance(shared, FunctionType):
        return not (is_read(shared) and shared.__code__.co_argcount)
    return hasattr(type(shared), "__get__")


def is_opaque_iterator(cls: type) -> bool:
    step = getattr(cls, "__next__", None)
    return step is not None and not is_read(step) and not issubclass(cls, (io.IOBase, *_PROXIES))


def progress(iterator: Any) -> Hashable:
    frame = getattr(iterator, "gi_frame", None)
    return operator.length_hint(iterator), frame and frame.f_lasti


def host_generators() -> tuple[type, ...]:
    # NumPy loads `random` on first use, and nothing can be one of its generators before that.
    numpy = sys.modules.get("numpy.random")
    return (numpy.RandomState, numpy.Generator) if numpy else ()


def is_immutable(value: object) -> bool:
    """Whether nothing can change about it, nor about anything in it."""
    return issubclass(type(value), PLAIN) and type(value) is not frozenset


def context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def array_type(array: Any) -> Hashable:
    return array.shape, array.dtype


def array_values(array: Any) -> Hashable:
    array = np.asarray(array)
    return array_type(array), array.tobytes()


def restore_array(array: Any, before: Any) -> None:
    (shape, dtype), data = before
    if np.shape(array) == shape and not dtype.hasobject:
        np.asarray(array)[...] = np.frombuffer(data, dtype).reshape(shape)


def own_names(owner: object) -> list[str]:
    slots = [
        name
        for base in type(owner).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return [*(name for name in own_attributes(owner) or () if isinstance(name, str)), *slots]


def attribute_names(owner: object) -> set[str]:
    """The attributes of `owner` that can change."""
    if isinstance(owner, Tensor):
        return set(vars(owner))
    cls = owner if isinstance(owner, type) else type(owner)
    bases = [base for base in cls.__mro__ if not base.__flags__ & IMMUTABLE_TYPE]
    own = () if owner is cls else own_names(owner)
    return {*own, *(name for base in bases for name in vars(base))}


def named_by_library(owner: Any) -> frozenset[str]:
    """The attribute names in the methods that `owner` has from a transparent library."""
    return _named_in(tuple(c for c in type(owner).__mro__ if package_of(c) in _TRANSPARENT))


@functools.lru_cache(1024)
def _named_in(classes: tuple[type, ...]) -> frozenset[str]:
    names = {"__wrapped__"}
    codes = [
        function.__code__
        for base in classes
        for member in vars(base).values()
        for function in [member.fget if isinstance(member, property) else member]
        if isinstance(function, FunctionType)
    ]
    while codes:
        if isinstance(code := codes.pop(), CodeType):
            names.update(code.co_names)
            codes.extend(code.co_consts)
    return frozenset(names)
