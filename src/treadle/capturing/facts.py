"""What was true of Python's state when a function was recorded.

A fact serves twice. If it no longer holds when the trace ends, the function had a side effect,
which is undone. Otherwise it becomes one of the guards of the recording.
"""

from __future__ import annotations

import contextlib
import decimal
import enum
import fractions
import keyword
import operator
import pathlib
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from types import (
    CellType,
    EllipsisType,
    MemberDescriptorType,
    MethodType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any, final

import numpy as np

from treadle.backends.base import Device
from treadle.capturing.writer import Code
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType
from treadle.ir.graph import Source
from treadle.ir.types import type_of

#: What is in a place that holds nothing.
ABSENT: Any = object()

#: Immutable, and the same wherever they are equal.
PLAIN = (
    *(NoneType, EllipsisType, int, float, complex, str, bytes, range, slice, frozenset),
    *(enum.Enum, decimal.Decimal, fractions.Fraction, pathlib.PurePath),
    *(np.generic, np.dtype, DType, Device),
)


def same(x: Any, y: Any) -> bool:
    """Whether no function could tell `x` from `y`, other than by `is`."""
    if x is y:
        return True
    kind = type(x)
    if kind is not type(y):
        return False
    if issubclass(kind, tuple):
        return len(x) == len(y) and all(map(same, x, y))
    if kind is slice:
        return same((x.start, x.stop, x.step), (y.start, y.stop, y.step))
    if kind is MethodType:
        return x.__func__ is y.__func__ and x.__self__ is y.__self__
    if issubclass(kind, float | complex | np.inexact):
        return repr(x) == repr(y)  # NaN is NaN, and -0.0 is not 0.0
    return issubclass(kind, PLAIN) and bool(x == y)


def is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return issubclass(type(value), PLAIN)


def shown(value: object) -> str:
    if value is ABSENT:
        return "nothing"
    if isinstance(value, Tensor):
        return f"a tensor of {type_of(value)}"
    return reprlib.repr(value) if is_plain(value) else f"a {type(value).__name__}"


def equals(code: Code, expression: str, value: object) -> str:
    """The test that `expression` gives the same as `value`. Identity is the quick way there."""
    test = f"{expression} is {code(value)}"
    if value is None or isinstance(value, bool) or not isinstance(value, _COMPARED):
        return test
    return f"({test} or {code(same)}({expression}, {code(value)}))"


_COMPARED = (*PLAIN, tuple, MethodType)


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


class Fact(ABC):
    """Something that is true now.

    Args:
        label: how the user's code would spell the thing that it is about.
        source: the line that reads that thing.
        polled: whether it may change without a new epoch, so that each call has to check it.
    """

    def __init__(self, label: str, source: Source | None, polled: bool) -> None:
        self.label = label
        self.source = source
        self.polled = polled
        #: Whether a replay depends on it, and not just the search for side effects.
        self.guards = True

    @abstractmethod
    def holds(self) -> bool: ...

    def test(self, code: Code) -> str:
        """`holds`, as an expression. If that raises, the fact does not hold."""
        return f"{code(self.holds)}()"

    def undo(self) -> None:  # noqa: B027
        """Make it true again, as far as that can be done."""

    def change(self) -> str:
        return f"{self.label} changed"


@final
class Holds(Fact):
    """A place has a certain value."""

    def __init__(self, place: Place, label: str, source: Source | None, polled: bool) -> None:
        super().__init__(label, source, polled)
        self.place = place
        self.value = place.read()

    def holds(self) -> bool:
        return same(self.place.read(), self.value)

    def test(self, code: Code) -> str:
        return self.place.test(code, self.value)

    def undo(self) -> None:
        self.place.write(self.value)

    def change(self) -> str:
        before, now = shown(self.value), shown(self.place.read())
        if before == now:
            return f"{self.label} was replaced"
        return f"{self.label} changed from {before} to {now}"


@final
class Members(Fact):
    """A list has a certain length, or a dict certain keys. If `deep`, the same values too."""

    def __init__(
        self, container: Any, label: str, source: Source | None, polled: bool, deep: bool
    ) -> None:
        super().__init__(label, source, polled)
        self.container = container
        self.deep = deep
        self.is_dict = isinstance(container, dict)
        self.members = tuple(container)
        self.values = tuple(container.values()) if self.is_dict else self.members

    def holds(self) -> bool:
        container = self.container
        if len(container) != len(self.members):
            return False
        if self.is_dict and not _all_same(container, self.members):
            return False
        values = container.values() if self.is_dict else container
        return not self.deep or _all_same(values, self.values)

    def only_grew(self) -> bool:
        count = len(self.members)
        return len(self.container) > count and same(tuple(self.container)[:count], self.members)

    def test(self, code: Code) -> str:
        if not self.members or not (self.deep or self.is_dict):
            return f"len({code(self.container)}) == {len(self.members)}"
        if not self.deep and all(type(key) is str for key in self.members):
            return f"tuple({code(self.container)}) == {code(self.members)}"
        return super().test(code)

    def undo(self) -> None:
        self.container.clear()
        if self.is_dict:
            for key, value in zip(self.members, self.values, strict=True):
                self.container[key] = value
        elif isinstance(self.container, set):
            self.container.update(self.members)
        else:
            self.container.extend(self.members)


def _all_same(now: Any, before: tuple[Any, ...]) -> bool:
    return all(map(operator.is_, now, before)) or all(map(same, now, before))


@final
class Probe(Fact):
    """A function gives a certain answer. `restore(answer)` makes it do so again."""

    def __init__(
        self,
        ask: Callable[[], Any],
        label: str,
        source: Source | None,
        polled: bool,
        restore: Callable[[Any], None] | None = None,
    ) -> None:
        super().__init__(label, source, polled)
        self.ask = ask
        self.answer = ask()
        self.restore = restore

    def holds(self) -> bool:
        return same(self.ask(), self.answer)

    def undo(self) -> None:
        if self.restore is not None:
            self.restore(self.answer)


@final
class Runs(Fact):
    """A function has certain code and defaults, which reloading a module changes in place."""

    def __init__(self, function: Any) -> None:
        super().__init__(f"the function {function.__name__}", None, polled=True)
        self.function = function
        names = ["__code__", *(["__defaults__"] if function.__defaults__ else [])]
        self.parts = {name: getattr(function, name) for name in names}

    def holds(self) -> bool:
        return all(getattr(self.function, name) is x for name, x in self.parts.items())

    def test(self, code: Code) -> str:
        function = code(self.function)
        return " and ".join(f"{function}.{name} is {code(x)}" for name, x in self.parts.items())


@final
class Instance(Fact):
    """An object is of a certain class."""

    def __init__(self, owner: object, label: str, polled: bool) -> None:
        super().__init__(f"the class of {label}", None, polled)
        self.owner = owner
        self.cls = type(owner)

    def holds(self) -> bool:
        return type(self.owner) is self.cls

    def test(self, code: Code) -> str:
        return f"type({code(self.owner)}) is {code(self.cls)}"

    def undo(self) -> None:
        object.__setattr__(self.owner, "__class__", self.cls)


@final
class Stays(Fact):
    """A tensor keeps its memory, and its place on the tape. Its values are read afresh anyway."""

    def __init__(self, tensor: Tensor, label: str, source: Source | None) -> None:
        super().__init__(label, source, polled=False)
        tensor._storage.watched = True
        self.tensor = tensor
        self.array = tensor._array
        self.requires_grad = tensor.requires_grad
        self.edge = tensor._edge
        self.hooks = _hooks(tensor)

    def holds(self) -> bool:
        x = self.tensor
        on_tape = x.requires_grad is self.requires_grad and x._edge is self.edge
        return on_tape and not self.moved() and same(_hooks(x), self.hooks)

    def moved(self) -> bool:
        return self.tensor._array is not self.array

    def test(self, code: Code) -> str:
        if self.tensor._base is not None or self.tensor._hooks is not None:
            return super().test(code)
        x = code(self.tensor)
        return (
            f"{x}._array is {code(self.array)} and {x}._edge is {code(self.edge)} "
            f"and {x}._requires_grad is {self.requires_grad} and {x}._hooks is None"
        )

    def undo(self) -> None:
        self.tensor._requires_grad, self.tensor._edge = self.requires_grad, self.edge

    def change(self) -> str:
        if not same(_hooks(self.tensor), self.hooks):
            return f"the hooks of {self.label} changed"
        return f"{self.label}.{'data' if self.moved() else 'requires_grad'} changed"


def _hooks(x: Tensor) -> tuple[Callable[..., Any], ...]:
    return () if x._hooks is None else tuple(x._hooks.functions.values())
