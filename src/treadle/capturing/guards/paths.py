"""Take one step of a path: to an attribute or an item of an object that is known."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, final

import numpy as np

from treadle.capturing.guards import extensions, objects
from treadle.capturing.guards.bytecode import Use
from treadle.capturing.guards.origin import is_library, is_library_class, package_of
from treadle.capturing.guards.places import Attribute, ClassAttribute, Element, Item
from treadle.capturing.guards.values import ABSENT, PLAIN, is_plain
from treadle.capturing.guards.walk import ANYTHING, At, Walk
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched


@final
class Paths:
    """`lose_track(owner, use, at)` is for a step that only running code could take."""

    def __init__(self, walk: Walk, lose_track: Callable[[object, Use, At], None]) -> None:
        self.walk = walk
        self.lose_track = lose_track

    def item(self, owner: Any, key: int | str, use: Use, at: At) -> None:
        getter, inner = objects.on_class(type(owner), "__getitem__"), at.then(f"[{key!r}]", use)
        if getter is dict.__getitem__ and (key in owner or type(owner) is dict):
            self.walk.place(Item(owner, key), use, inner)
        elif getter is list.__getitem__ and isinstance(key, int):
            self.walk.place(Element(owner, key), use, inner)
        elif getter is tuple.__getitem__ and isinstance(key, int):
            if -len(owner) <= key < len(owner):
                self.walk.push(owner[key], use, inner)
        elif not isinstance(owner, Tensor):
            self.lose_track(owner, use, at)

    def attribute(self, owner: Any, name: str, use: Use, at: At) -> None:
        inner = at.then(f".{name}", use)
        if isinstance(owner, ModuleType):
            if name not in vars(owner) and is_library(package_of(owner)):
                getattr(owner, name, None)  # loads a lazy submodule now, as no side effect
            self.walk.place(Item(vars(owner), name), use, inner)
        elif isinstance(owner, type):
            self._class_attribute(owner, name, use, inner)
            if objects.on_class(owner, name) is ABSENT:
                self._class_attribute(type(owner), name, use, inner)
        elif isinstance(owner, np.ndarray) and name in ("shape", "ndim", "size", "dtype"):
            self.walk.probe(owner, objects.array_type, at)
        elif package := extensions.hiding_attribute(owner, name):
            self._extension_attribute(package, owner, name, use, inner)
        else:
            self._instance_attribute(owner, name, use, at)

    def _extension_attribute(self, package: str, owner: Any, name: str, use: Use, at: At) -> None:
        """A plain value can be asked for again at each call. Anything else may hide more."""
        if not use.stored and is_plain(extensions.attribute(owner, name)):
            self.walk.probe(owner, extensions.attribute, at, name)
        else:
            self.walk.meet_extension(package, use.source)

    def _instance_attribute(self, owner: Any, name: str, use: Use, at: At) -> None:
        place, inner = Attribute(owner, name), at.then(f".{name}", use)
        value, shared = place.read(), objects.on_class(type(owner), name)
        if isinstance(owner, Tensor) and shared is not ABSENT:
            return
        if name == "state_dict" and isinstance(owner, Watched) and "param_groups" in vars(owner):
            self.attribute(owner, "param_groups", ANYTHING, at.then("", use))  # it gives out lr
        if value is not ABSENT and not (use.read or use.stored or callable(value)):
            return  # a method of some other object has this name
        if place.is_slot or objects.own_attributes(owner) is not None:
            self.walk.place(place, use, inner)
        if value is not ABSENT and not hasattr(type(shared), "__set__"):
            return
        if not place.is_slot and (use.read or use.called):
            if shared is not ABSENT or use.optional or not isinstance(owner, Watched):
                self._class_attribute(type(owner), name, use, inner)
            if objects.is_computed(type(owner), shared):
                self.lose_track(owner, use, at)

    def _class_attribute(self, cls: type, name: str, use: Use, at: At) -> None:
        """Also where it is overridden, since `super()` may lead there."""
        if objects.is_sealed(cls) or issubclass(cls, PLAIN):
            return
        # Of a library's classes only the methods that the user's code names are worth polling.
        is_named_method = use.source is not None and callable(getattr(cls, name, None))
        polled = name == "forward" or is_named_method or not is_library_class(cls)
        overridden = [base for base in cls.__mro__ if name in vars(base)][1:]
        for base in (cls, *(base for base in overridden if not is_library_class(base))):
            inner = At(f"{base.__name__}.{name}", at.source, polled)
            self.walk.place(ClassAttribute(base, name), use, inner)
