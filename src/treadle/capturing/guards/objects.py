"""Look into Python objects without running the user's code."""

from __future__ import annotations

import array
import contextlib
import contextvars
import ctypes
import functools
import gc
import io
import mmap
import operator
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, WrapperDescriptorType
from typing import Any

import numpy as np

from treadle.capturing.guards.origin import origin_of_code, package_of
from treadle.capturing.guards.values import ABSENT
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched

_IMMUTABLE_TYPE = 1 << 8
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
REGISTRIES = ("_parameters", "_buffers", "_modules")
_PROXIES = (*weakref.ProxyTypes, types.MethodType, super)
#: Objects whose whole state is their bytes.
BUFFERS = (
    *(np.ndarray, bytearray, memoryview, array.array, mmap.mmap),
    *(ctypes.Array, ctypes.Structure, ctypes.Union, ctypes._SimpleCData),
)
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


def own_attributes(owner: object) -> dict[str, Any] | None:
    """The `__dict__` of an instance, if it has one."""
    with contextlib.suppress(AttributeError, TypeError):
        attributes = type(owner).__getattribute__(owner, "__dict__")
        return attributes if isinstance(attributes, dict) else None
    return None


def on_class(cls: type, name: str) -> Any:
    """What `cls` defines or inherits under `name`, without binding it."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)


def has_ordinary_lookup(cls: type) -> bool:
    """Whether the attributes of its instances are found without a `__getattribute__` in Python."""
    return isinstance(on_class(cls, "__getattribute__"), WrapperDescriptorType)


def is_sealed(cls: type) -> bool:
    """Whether the attributes of the class itself cannot be set."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def is_namespace(cls: type) -> bool:
    """Whether its instances are bags of attributes, all of which a library's code may show."""
    return any(package_of(base) in ("types", "argparse") for base in cls.__mro__)


def reads_by_name(function: Any) -> bool:
    """Whether it is written in C, and gets attributes by names that it was given as text."""
    if type(function) is types.BuiltinMethodType:
        return isinstance(function.__self__, str) and function.__name__.startswith("format")
    return type(function) in (operator.attrgetter, operator.methodcaller)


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
    return (numpy.RandomState, numpy.Generator, numpy.BitGenerator) if numpy else ()


def generator_state(generator: Any) -> bytes:
    return pickle.dumps(generator)


def restore_generator(generator: Any, before: bytes) -> None:
    old = pickle.loads(before)
    if isinstance(generator, np.random.RandomState):
        generator.set_state(old.get_state(legacy=False))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = old.bit_generator.state
    else:
        generator.state = old.state


def context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def array_type(array: Any) -> Hashable:
    return array.shape, array.dtype


def _as_array(buffer: Any) -> Any:
    """A structure may have fields that NumPy has no dtype for."""
    if isinstance(buffer, ctypes.Structure | ctypes.Union):
        return np.asarray(memoryview(buffer).cast("B"))
    return np.asarray(buffer)


def array_values(array: Any) -> Hashable:
    array = _as_array(array)
    return array_type(array), array.tobytes()


def restore_array(array: Any, before: Any) -> None:
    (shape, dtype), data = before
    array = _as_array(array)
    if array.shape == shape and not dtype.hasobject:
        array[...] = np.frombuffer(data, dtype).reshape(shape)


def own_names(owner: object) -> list[str]:
    slots = [
        name
        for base in type(owner).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return [*(name for name in own_attributes(owner) or () if isinstance(name, str)), *slots]


def registered_names(owner: object) -> list[str]:
    """Those of the parameters, buffers and children of a module."""
    attributes = vars(owner) if isinstance(owner, Watched) else {}
    return [name for registry in REGISTRIES for name in attributes.get(registry, ())]


def attribute_names(owner: object) -> set[str]:
    """The attributes of `owner` that can change."""
    if isinstance(owner, Tensor):
        return set(vars(owner))
    cls = owner if isinstance(owner, type) else type(owner)
    bases = [base for base in cls.__mro__ if not is_sealed(base)]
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
