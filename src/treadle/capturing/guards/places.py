"""The places where Python keeps values: items, elements, variables and attributes."""

from __future__ import annotations

import collections
import keyword
from abc import ABC, abstractmethod
from collections.abc import Hashable
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, final

from treadle.capturing.guards.objects import (
    has_ordinary_lookup,
    members_of,
    on_class,
    own_attributes,
)
from treadle.capturing.guards.values import ABSENT, equals, is_plain
from treadle.capturing.weak import hold
from treadle.capturing.writer import Code
from treadle.core.watched import Watched


class Place(ABC):
    """Somewhere that Python keeps a value. Reading and writing it runs none of the user's code."""

    __slots__ = ("_owner", "identity", "key")

    #: Whether a stand-in can be put there for the length of a trace.
    takes_stand_ins = True

    def __init__(self, owner: Any, key: Any = None) -> None:
        self._owner = hold(owner)
        self.key = key
        is_name = type(key) is str or is_plain(key)
        self.identity: Hashable = (type(self), id(owner), key if is_name else (None, id(key)))

    @property
    def owner(self) -> Any:
        return self._owner()

    @abstractmethod
    def read(self) -> Any: ...

    @abstractmethod
    def write(self, value: Any) -> None: ...

    def expression(self, code: Code) -> str:
        """It may raise if the place is empty."""
        return f"{code(self.read)}()"

    def test(self, code: Code, value: Any) -> str:
        if value is ABSENT:
            return f"{code(self.read)}() is {code(ABSENT)}"
        return equals(code, self.expression(code), value)


class Item(Place):
    """An item of a dict. Globals are such."""

    __slots__ = ()

    def read(self) -> Any:
        return dict.get(self.owner, self.key, ABSENT)

    def write(self, value: Any) -> None:
        owner = self.owner
        if value is not ABSENT and dict.__contains__(owner, self.key):
            dict.__setitem__(owner, self.key, value)
        elif value is not ABSENT:
            _as_base(owner).__setitem__(owner, self.key, value)
        elif dict.__contains__(owner, self.key):
            _as_base(owner).__delitem__(owner, self.key)

    def expression(self, code: Code) -> str:
        if type(self.owner) is dict:
            return f"{code(self.owner)}[{code(self.key)}]"
        return f"{code(dict.get)}({code(self.owner)}, {code(self.key)}, {code(ABSENT)})"

    def test(self, code: Code, value: Any) -> str:
        if value is ABSENT and type(self.owner) is dict:
            return f"{code(self.key)} not in {code(self.owner)}"
        return super().test(code, value)


def _as_base(mapping: Any) -> Any:
    """The class whose methods add and remove keys. An OrderedDict keeps a list beside them."""
    return collections.OrderedDict if issubclass(type(mapping), collections.OrderedDict) else dict


@final
class PrivateItem(Item):
    """An item of a dict that only the interpreter may change: that of a class, or of a cache."""

    __slots__ = ()
    takes_stand_ins = False


@final
class Element(Place):
    """An element of a list."""

    __slots__ = ()

    def read(self) -> Any:
        try:
            return list.__getitem__(self.owner, self.key)
        except IndexError:
            return ABSENT

    def write(self, value: Any) -> None:
        if value is not ABSENT and self.read() is not ABSENT:
            list.__setitem__(self.owner, self.key, value)

    def expression(self, code: Code) -> str:
        if type(self.owner) is list:
            return f"{code(self.owner)}[{self.key}]"
        return f"{code(list.__getitem__)}({code(self.owner)}, {self.key})"


@final
class Variable(Place):
    """A variable of a closure."""

    __slots__ = ()

    def read(self) -> Any:
        try:
            return self.owner.cell_contents
        except ValueError:
            return ABSENT

    def write(self, value: Any) -> None:
        if value is ABSENT:
            del self.owner.cell_contents
        else:
            self.owner.cell_contents = value

    def expression(self, code: Code) -> str:
        return f"{code(self.owner)}.cell_contents"


@final
class ContextValue(Place):
    """The value of a `ContextVar` in the calling thread."""

    __slots__ = ()
    takes_stand_ins = False

    def read(self) -> Any:
        return self.owner.get(ABSENT)

    def write(self, value: Any) -> None:
        if value is not ABSENT:
            self.owner.set(value)


@final
class Attribute(Place):
    """An attribute that an instance holds itself, in its `__dict__` or in a slot."""

    __slots__ = ("_on_class", "is_slot")

    def __init__(self, owner: Any, key: str) -> None:
        super().__init__(owner, key)
        self._on_class = on_class(type(owner), key)
        self.is_slot = type(self._on_class) is MemberDescriptorType

    def read(self) -> Any:
        if not self.is_slot:
            return dict.get(own_attributes(self.owner) or {}, self.key, ABSENT)
        try:
            return self._on_class.__get__(self.owner)
        except AttributeError:
            return ABSENT

    def write(self, value: Any) -> None:
        if not self.is_slot:
            Item(own_attributes(self.owner), self.key).write(value)
        elif value is ABSENT:
            self._on_class.__delete__(self.owner)
        else:
            self._on_class.__set__(self.owner, value)

    def _is_spelled(self) -> bool:
        """Whether `owner.key` reads this place. If it is empty, that must not run `__getattr__`."""
        cls = type(self.owner)
        if not (has_ordinary_lookup(cls) and _is_name(self.key)):
            return False
        has_fallback = on_class(cls, "__getattr__") is not ABSENT
        return not has_fallback and (self.is_slot or self._on_class is ABSENT)

    def _has_plain_dict(self) -> bool:
        cls = type(self.owner)
        getter = type(on_class(cls, "__dict__"))
        is_native = getter is GetSetDescriptorType or getter is MemberDescriptorType
        is_plain_dict = type(own_attributes(self.owner)) is dict or issubclass(cls, Watched)
        return not self.is_slot and is_native and is_plain_dict and has_ordinary_lookup(cls)

    def expression(self, code: Code) -> str:
        if self._is_spelled():
            return f"{code(self.owner)}.{self.key}"
        if self._has_plain_dict():
            return f"{code(self.owner)}.__dict__[{self.key!r}]"
        return super().expression(code)

    def test(self, code: Code, value: Any) -> str:
        if value is ABSENT and self._has_plain_dict():
            return f"{self.key!r} not in {code(self.owner)}.__dict__"
        return super().test(code, value)


@final
class Field(Place):
    """An attribute that C code computes. Its key is the descriptor."""

    __slots__ = ()
    takes_stand_ins = False

    def read(self) -> Any:
        try:
            return self.key.__get__(self.owner, type(self.owner))
        except (AttributeError, ValueError):  # an empty cell raises the second
            return ABSENT

    def write(self, value: Any) -> None:
        if value is ABSENT:
            self.key.__delete__(self.owner)
        else:
            self.key.__set__(self.owner, value)

    def test(self, code: Code, value: Any) -> str:
        if value is ABSENT:
            return super().test(code, value)
        return equals(code, f"{code(self.key.__get__)}({code(self.owner)})", value)


@final
class ClassAttribute(Place):
    """An attribute of a class, its own or inherited."""

    __slots__ = ("_inherited",)

    def __init__(self, owner: type, key: str) -> None:
        super().__init__(owner, key)
        self._inherited = key not in members_of(owner)

    def read(self) -> Any:
        return on_class(self.owner, self.key)

    def write(self, value: Any) -> None:
        if self._inherited and self.key in members_of(self.owner):
            type.__delattr__(self.owner, self.key)
        if self.read() is not value and value is not ABSENT:
            type.__setattr__(self.owner, self.key, value)


def _is_name(key: str) -> bool:
    # Python would normalize other letters.
    return key.isascii() and key.isidentifier() and not keyword.iskeyword(key)
