"""The places where Python keeps values: items, elements, variables and attributes."""

from __future__ import annotations

import keyword
from abc import ABC, abstractmethod
from collections.abc import Hashable
from types import CellType, MemberDescriptorType
from typing import Any, final

from treadle.capturing.guards.objects import has_ordinary_lookup, on_class, own_attributes
from treadle.capturing.guards.values import ABSENT, equals, is_plain
from treadle.capturing.writer import Code


class Place(ABC):
    """Somewhere that Python keeps a value. Reading and writing it runs none of the user's code."""

    def __init__(self, owner: Any, key: Any = None) -> None:
        self.owner = owner
        self.key = key
        self.identity: Hashable = (type(self), id(owner), key if is_plain(key) else id(key))

    @abstractmethod
    def read(self) -> Any: ...

    @abstractmethod
    def write(self, value: Any) -> None: ...

    @abstractmethod
    def expression(self, code: Code) -> str:
        """It may raise if the place is empty."""

    def test(self, code: Code, value: Any) -> str:
        if value is ABSENT:
            return f"{code(self.read)}() is {code(ABSENT)}"
        return equals(code, self.expression(code), value)


@final
class Item(Place):
    """An item of a dict. Globals are such."""

    def read(self) -> Any:
        return dict.get(self.owner, self.key, ABSENT)

    def write(self, value: Any) -> None:
        if value is ABSENT:
            self.owner.pop(self.key, None)
        elif self.key in self.owner:
            dict.__setitem__(self.owner, self.key, value)
        else:
            self.owner[self.key] = value

    def expression(self, code: Code) -> str:
        if type(self.owner) is dict:
            return f"{code(self.owner)}[{code(self.key)}]"
        return f"{code(dict.get)}({code(self.owner)}, {code(self.key)}, {code(ABSENT)})"

    def test(self, code: Code, value: Any) -> str:
        if value is ABSENT:
            return f"{code(self.key)} not in {code(self.owner)}"
        return super().test(code, value)


@final
class Element(Place):
    """An element of a list."""

    def read(self) -> Any:
        inside = -len(self.owner) <= self.key < len(self.owner)
        return list.__getitem__(self.owner, self.key) if inside else ABSENT

    def write(self, value: Any) -> None:
        if value is not ABSENT and self.read() is not ABSENT:
            list.__setitem__(self.owner, self.key, value)

    def expression(self, code: Code) -> str:
        if type(self.owner).__getitem__ is list.__getitem__:
            return f"{code(self.owner)}[{self.key}]"
        return f"{code(self.read)}()"


@final
class Variable(Place):
    """A variable of a closure."""

    owner: CellType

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
class Attribute(Place):
    """An attribute that an instance holds itself, in its `__dict__` or in a slot."""

    def __init__(self, owner: Any, key: str) -> None:
        super().__init__(owner, key)
        self._on_class = on_class(type(owner), key)
        self.is_slot = isinstance(self._on_class, MemberDescriptorType)

    def read(self) -> Any:
        if not self.is_slot:
            return (own_attributes(self.owner) or {}).get(self.key, ABSENT)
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

    def expression(self, code: Code) -> str:
        ordinary = has_ordinary_lookup(type(self.owner))
        if ordinary and _is_name(self.key) and (self.is_slot or self._on_class is ABSENT):
            return f"{code(self.owner)}.{self.key}"
        if self.is_slot:
            return f"{code(self.read)}()"
        return f"{code(self.owner)}.__dict__[{self.key!r}]"

    def test(self, code: Code, value: Any) -> str:
        if value is ABSENT and not self.is_slot:
            return f"{self.key!r} not in {code(self.owner)}.__dict__"
        return super().test(code, value)


@final
class ClassAttribute(Place):
    """An attribute of a class, its own or inherited."""

    def __init__(self, owner: type, key: str) -> None:
        super().__init__(owner, key)
        self._inherited = key not in vars(owner)

    def read(self) -> Any:
        return on_class(self.owner, self.key)

    def write(self, value: Any) -> None:
        if self._inherited and self.key in vars(self.owner):
            type.__delattr__(self.owner, self.key)
        if self.read() is not value and value is not ABSENT:
            type.__setattr__(self.owner, self.key, value)

    def test(self, code: Code, value: Any) -> str:
        if value is not ABSENT:
            return super().test(code, value)
        bases = [base for base in self.owner.__mro__ if base is not object]
        return " and ".join(f"{self.key!r} not in {code(vars(base))}" for base in bases)

    def expression(self, code: Code) -> str:
        value = self.read()
        binds = isinstance(value, classmethod | staticmethod) or (
            hasattr(type(value), "__get__") and getattr(self.owner, self.key, None) is not value
        )
        if binds or not _is_name(self.key):
            return f"{code(self.read)}()"
        return f"{code(self.owner)}.{self.key}"


def _is_name(key: str) -> bool:
    return key.isidentifier() and not keyword.iskeyword(key)
