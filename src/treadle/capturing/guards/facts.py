"""What was true of Python's state when a function was recorded.

Each becomes a guard of the recording. If one no longer holds when the trace ends, the function had
a side effect, or something else changed what it read.
"""

from __future__ import annotations

import collections
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any, cast, final

from treadle.capturing.guards.interpreter import version_of
from treadle.capturing.guards.objects import (
    bases_of,
    is_sealed,
    members_of,
    on_class,
    own_attributes,
)
from treadle.capturing.guards.origin import package_of
from treadle.capturing.guards.places import Place
from treadle.capturing.guards.values import ABSENT, equals, same, shown
from treadle.capturing.weak import hold
from treadle.capturing.writer import Code
from treadle.core.tensor import Tensor
from treadle.core.watched import WatchedDict, WatchedList
from treadle.ir.graph import Source


class Fact(ABC):
    """Something that is true now.

    Args:
        label: how the user's code would spell the thing that it is about.
        source: the line that reads that thing.
        polled: whether it may change without a new epoch, so that each call has to check it.
    """

    #: If it is about a class, that class. Its version then tells when to check the fact.
    cls: type | None = None
    #: Whether it is about a part of one of Treadle's objects that only Treadle was seen to read.
    is_internal = False

    def __init__(self, label: str, source: Source | None, polled: bool) -> None:
        self.label = label
        self.source = source
        self.polled = polled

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
        self._value = hold(place.read())

    @property
    def value(self) -> Any:
        return self._value()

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


def listed(container: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The keys and the values of a dict, or twice the elements of a list, deque or set."""
    base = _base(type(container))
    members = tuple(base.__iter__(container))
    if not issubclass(base, dict):
        return members, members
    return members, tuple(base.values(container))


def _base(cls: type) -> Any:
    if cls is dict or cls is list:
        return cls
    bases = (collections.OrderedDict, dict, list, set, collections.deque)
    return next(base for base in bases if issubclass(cls, base))


def refill(container: Any, members: tuple[Any, ...], values: tuple[Any, ...]) -> None:
    """Give `container` the contents that `listed` once found."""
    base = _base(type(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(members, values, strict=True):
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, members)


@final
class Members(Fact):
    """A list has a certain length, or a dict certain keys. If `deep`, the same values too."""

    def __init__(
        self, container: Any, label: str, source: Source | None, polled: bool, deep: bool
    ) -> None:
        super().__init__(label, source, polled)
        self.container = container
        self.deep = deep
        self.is_dict = issubclass(type(container), dict)
        self.members, self.values = listed(container)

    def holds(self) -> bool:
        container, base = self.container, _base(type(self.container))
        if base.__len__(container) != len(self.members):
            return False
        if self.is_dict and not _all_same(lambda: base.__iter__(container), self.members):
            return False
        values = base.values if self.is_dict else base.__iter__
        return not self.deep or _all_same(lambda: values(container), self.values)

    def only_grew(self) -> bool:
        count, (now, _) = len(self.members), listed(self.container)
        return len(now) > count and same(now[:count], self.members)

    def test(self, code: Code) -> str:
        cls, container = type(self.container), code(self.container)
        if cls is not _base(cls) and not issubclass(cls, WatchedDict | WatchedList):
            return super().test(code)
        if not self.members or not (self.deep or self.is_dict):
            return f"len({container}) == {len(self.members)}"
        if not self.deep and all(type(key) is str for key in self.members):
            return f"tuple({container}) == {code(self.members)}"
        return super().test(code)

    def undo(self) -> None:
        refill(self.container, self.members, self.values)


def _all_same(now: Callable[[], Any], before: tuple[Any, ...]) -> bool:
    return all(map(operator.is_, now(), before)) or all(map(same, now(), before))


@final
class Probe(Fact):
    """`ask(*arguments)` gives a certain answer. `restore(answer)` makes it do so again."""

    def __init__(
        self,
        ask: Callable[..., Any],
        label: str,
        source: Source | None,
        polled: bool,
        restore: Callable[[Any], None] | None = None,
        arguments: tuple[Any, ...] = (),
    ) -> None:
        super().__init__(label, source, polled)
        self.ask = ask
        #: The first argument is the object that it is about.
        self._subject, self._rest = [hold(x) for x in arguments[:1]], arguments[1:]
        self.answer = ask(*arguments)
        self.restore = restore

    def holds(self) -> bool:
        try:
            return same(self.ask(*(x() for x in self._subject), *self._rest), self.answer)
        except Exception:  # as from an array that has shrunk
            return False

    def test(self, code: Code) -> str:
        arguments = ", ".join(map(code, [*(x() for x in self._subject), *self._rest]))
        if type(self.answer) is int and self.ask is len:
            return f"len({arguments}) == {self.answer}"
        return equals(code, f"{code(self.ask)}({arguments})", self.answer)

    def undo(self) -> None:
        if self.restore is not None:
            self.restore(self.answer)


@final
class Runs(Fact):
    """A function has certain code and defaults, which reloading a module changes in place."""

    def __init__(self, function: Any) -> None:
        super().__init__(f"the function {function.__name__}", None, polled=True)
        self.function = function
        names = [
            "__code__",
            *(x for x in ("__defaults__", "__kwdefaults__") if getattr(function, x)),
        ]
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
        self.owner = hold(owner)
        self.kind = type(owner)

    def holds(self) -> bool:
        return type(self.owner()) is self.kind

    def test(self, code: Code) -> str:
        return f"type({code(self.owner())}) is {code(self.kind)}"


@final
class Methods(Fact):
    """A class has certain bases and methods. C code and Treadle look those up unobserved."""

    def __init__(self, cls: type) -> None:
        super().__init__(f"a method of {type.__getattribute__(cls, '__name__')}", None, False)
        self.cls = cls
        self.version = version_of(cls)
        self._number = self.version and self.version[0]
        self._bases = [(base, members_of(base).copy()) for base in _open_bases(cls)]

    def other_than_functions(self) -> tuple[Any, ...]:
        """Its methods that are objects of some other kind, as a `partialmethod` is."""
        return tuple(
            member
            for base, members in self._bases
            if package_of(base) != "treadle"
            for member in members.values()
            if type(member) is not FunctionType and _is_method(member)
        )

    def holds(self) -> bool:
        if self.version and self.version[0] == self._number:
            return True
        assert self.cls is not None
        bases = _open_bases(self.cls)
        return len(bases) == len(self._bases) and all(
            base is old and _same_methods(members_of(base), members)
            for base, (old, members) in zip(bases, self._bases, strict=True)
        )


def _open_bases(cls: type) -> list[type]:
    return [base for base in bases_of(cls) if not is_sealed(base)]


def _same_methods(now: Any, before: dict[str, Any]) -> bool:
    pairs = ((now.get(name, ABSENT), before.get(name, ABSENT)) for name in {*now, *before})
    return not any(_is_method(x) or _is_method(y) for x, y in pairs if x is not y)


def _is_method(value: object) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


@final
class Lacks(Fact):
    """An object of Treadle's has none of some attributes, which its methods would read."""

    def __init__(self, owner: object, names: frozenset[str], label: str, polled: bool) -> None:
        super().__init__(label, None, polled)
        self.owner = hold(owner)
        self._names = names
        self.is_internal = True
        self._present = names.intersection(vars(owner))

    def gained(self) -> list[str]:
        """Not counting those that only repeat what its class has."""
        cls, attributes = type(self.owner()), own_attributes(self.owner()) or {}
        names = self._names.intersection(attributes) - self._present
        return [name for name in names if attributes[name] is not on_class(cls, name)]

    def holds(self) -> bool:
        return not self.gained()

    def undo(self) -> None:
        for name in self.gained():
            del vars(self.owner())[name]

    def change(self) -> str:
        return f"{self.label}.{min(self.gained(), default='an attribute')} was set"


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


@final
class Ledger:
    """The facts of one trace, each under a key that says what it is about."""

    def __init__(self) -> None:
        self._facts: dict[Hashable, Fact] = {}
        #: The facts in the order that they were needed in, each as often as it was.
        self.noted: list[Fact] = []

    def __iter__(self) -> Iterator[Fact]:
        return iter(self._facts.values())

    def __contains__(self, key: Hashable) -> bool:
        return key in self._facts

    def note[F: Fact](self, key: Hashable, make: Callable[[], F], polled: bool = False) -> F:
        if (fact := self._facts.get(key)) is None:
            fact = self._facts[key] = make()
        fact.polled |= polled
        self.noted.append(fact)
        return cast(F, fact)

    def get(self, key: Hashable) -> Fact | None:
        return self._facts.get(key)

    def add(self, fact: Fact) -> None:
        """Note a fact that nobody else takes."""
        self._facts[fact] = fact

    def remove(self, key: Hashable) -> None:
        del self._facts[key]

    def forget(self, stand_in: object, value: object) -> None:
        """`value` is back where `stand_in` was, and is checked as an input."""
        for key, fact in list(self._facts.items()):
            if isinstance(fact, Holds) and fact.value is stand_in:
                del self._facts[key]
            elif isinstance(fact, Members) and fact.deep:
                fact.values = tuple(value if x is stand_in else x for x in fact.values)
