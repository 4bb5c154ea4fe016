"""Look into Python objects without running the user's code."""

from __future__ import annotations

import _thread
import ctypes
import functools
import types
from collections.abc import Hashable
from types import CodeType, FunctionType, WrapperDescriptorType
from typing import Any

import numpy as np

from treadle.capturing.guards.origin import package_of
from treadle.capturing.guards.values import ABSENT

_IMMUTABLE_TYPE = 1 << 8
REGISTRIES = ("_parameters", "_buffers", "_modules")

bases_of = vars(type)["__mro__"].__get__
members_of = vars(type)["__dict__"].__get__
#: The members of the commonest classes, which cannot change, with those that they inherit.
_BUILTINS = {
    id(cls): {**vars(object), **vars(cls)}
    for cls in (type, dict, list, set, tuple, str, FunctionType, types.MethodDescriptorType)
}


def on_class(cls: type, name: str) -> Any:
    """What `cls` defines or inherits under `name`, without binding it."""
    if (builtin := _BUILTINS.get(id(cls))) is not None:
        return builtin.get(name, ABSENT)
    for base in bases_of(cls):
        if name in (members := members_of(base)):
            return members[name]
    return ABSENT


def own_attributes(owner: Any) -> dict[str, Any] | None:
    """The `__dict__` of an instance, if it has one."""
    cls = type(owner)
    getter = on_class(cls, "__dict__")
    if issubclass(cls, _thread._local):  # it has one for each thread
        return _thread._local.__getattribute__(owner, "__dict__")
    if not cls.__dictoffset__:
        return None
    if type(getter) is types.GetSetDescriptorType or type(getter) is types.MemberDescriptorType:
        found = getter.__get__(owner)
        return found if issubclass(type(found), dict) else None
    return _generic_dict(ctypes.py_object(owner), None)


_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def has_ordinary_lookup(cls: type) -> bool:
    """Whether the attributes of its instances are found without a `__getattribute__` in Python."""
    return type(on_class(cls, "__getattribute__")) is WrapperDescriptorType


def is_sealed(cls: type) -> bool:
    """Whether the attributes of the class itself cannot be set."""
    return bool(type.__getattribute__(cls, "__flags__") & _IMMUTABLE_TYPE)


def slot_names(cls: type) -> list[str]:
    return [
        name
        for base in bases_of(cls)
        if "__slots__" in members_of(base)
        for name, member in members_of(base).items()
        if type(member) is types.MemberDescriptorType
    ]


def own_names(owner: object) -> list[str]:
    own = [name for name in own_attributes(owner) or () if type(name) is str]
    return own + slot_names(type(owner))


def array_type(array: Any) -> Hashable:
    return array.shape, array.dtype


def as_array(buffer: Any) -> Any:
    """A structure may have fields that NumPy has no dtype for."""
    if issubclass(type(buffer), ctypes.Structure | ctypes.Union):
        return np.asarray(memoryview(buffer).cast("B"))
    return np.asarray(buffer)


def array_values(buffer: Any) -> tuple[Hashable, bytes]:
    array = as_array(buffer)
    return array_type(array), array.tobytes()


def named_by_treadle(cls: type) -> frozenset[str]:
    """The attribute names in the methods that `cls` has from Treadle."""
    return _named_in(tuple(base for base in bases_of(cls) if package_of(base) == "treadle"))


@functools.lru_cache(1024)
def _named_in(classes: tuple[type, ...]) -> frozenset[str]:
    names: set[str] = set()
    codes: list[Any] = [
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
    return frozenset(names | {"__wrapped__", "forward"} if classes else ())
