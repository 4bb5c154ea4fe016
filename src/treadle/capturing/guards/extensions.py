"""Tell which functions and objects belong to a C extension, and may hide state there.

The functions here give the name of that extension's package, or None.
"""

from __future__ import annotations

import builtins
import ctypes
from types import (
    BuiltinFunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any

from treadle.capturing.guards.origin import is_library, package_of
from treadle.capturing.guards.values import ABSENT

_HEAP_TYPE = 1 << 9


def is_trusted(package: str) -> bool:
    """Whether its compiled code keeps no state, other than in objects that guards understand."""
    return package == "scipy" or is_library(package)


def _package(cls: type) -> str:
    """A class in an extension that names no module passes for a built-in."""
    package = package_of(cls)
    poses = package == "builtins" and cls.__flags__ & _HEAP_TYPE
    return cls.__name__ if poses and not hasattr(builtins, cls.__name__) else package


def _definer(cls: type, name: str) -> type:
    return next((base for base in cls.__mro__ if name in vars(base)), object)


def package_of_builtin(function: Any) -> str:
    """The package of any function or bound method that is written in C."""
    if isinstance(module := getattr(function, "__module__", None), str):
        return module.partition(".")[0]
    owner = getattr(function, "__self__", None)
    cls = owner if isinstance(owner, type) else type(owner)
    return _package(_definer(cls, getattr(function, "__name__", "")))


def _is_compiled(cls: type) -> bool:
    return any(
        (type(x) in (WrapperDescriptorType, MethodDescriptorType) and x.__objclass__ is cls)
        or (type(x) is BuiltinFunctionType and x.__self__ is cls)
        for x in vars(cls).values()
    )


def _extension_of(cls: type) -> str | None:
    return _package(cls) if not is_trusted(_package(cls)) and _is_compiled(cls) else None


def hiding(value: object) -> str | None:
    """The extension whose code runs unseen when `value` is called, indexed or converted."""
    kind = type(value)
    if issubclass(kind, ctypes.CDLL | ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return "ctypes"
    package = next(filter(None, map(_extension_of, kind.__mro__)), None)
    if package is None or issubclass(kind, type):
        return None
    if callable(value):  # the functions that a tool such as Cython makes share one class
        package = str(getattr(value, "__module__", package)).partition(".")[0]
    return None if is_trusted(package) else package


def hiding_attribute(owner: object, name: str) -> str | None:
    """The extension whose code runs unseen when this attribute is read, or called."""
    if issubclass(type(owner), ctypes.CDLL):
        return "ctypes"
    definer = _definer(type(owner), name)
    shared = vars(definer).get(name)
    # A slot is read like any other, and a call of an ordinary method is seen when it happens.
    is_seen = type(shared) in (MemberDescriptorType, MethodDescriptorType)
    return None if is_seen or not hasattr(type(shared), "__get__") else _extension_of(definer)


def attribute(owner: object, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except Exception:  # the code may never get there
        return ABSENT
