"""What was true of Python's state when a function was recorded.

Each becomes a guard of the recording. If one no longer holds when the trace ends, the function had
a side effect, or something else changed what it read.
"""

from __future__ import annotations

import collections
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, ModuleType
from typing import Any, cast, final

from treadle.capturing.guards.objects import (
    REGISTRIES,
    bases_of,
    is_sealed,
    members_of,
    on_class,
)
from treadle.capturing.guards.origin import package_of
from treadle.capturing.guards.places import Attribute, Place
from treadle.capturing.guards.values import ABSENT, equals, is_plain, same, shown
from treadle.capturing.weak import hold
from treadle.capturing.writer import Code
from treadle.core.tensor import Tensor
from treadle.core.watched import WatchedDict, WatchedList
from treadle.ir.graph import Source

#: Larger containers get one fact, and not one for each item.
ITEMIZED = 64


class Fact(ABC):
    """Something that is true now.

    Args:
        label: how the user's code would spell the thing that it is about.
        source: the line that reads that thing.
        polled: whether it may change without a new epoch, so that each call has to check it.
    """

    #: If it is about a class, that class. It is checked when that has changed.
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

    def __init__(
        self, place: Place, label: str, source: Source | None, polled: bool, *value: Any
    ) -> None:
        """Without a `value`, it is the one that the place has now."""
        super().__init__(label, source, polled)
        self.place = place
        self._value = hold(value[0] if value else place.read())
        #: Whether an equal value will not do, because the function asked `is` of it.
        self.by_identity = False

    @property
    def value(self) -> Any:
        return self._value()

    def holds(self) -> bool:
        return (operator.is_ if self.by_identity else same)(self.place.read(), self.value)

    def test(self, code: Code) -> str:
        if self.by_identity:
            return f"{self.place.expression(code)} is {code(self.value)}"
        return self.place.test(code, self.value)

    def undo(self) -> None:
        self.place.write(self.value)

    def change(self) -> str:
        return difference(self.label, self.value, self.place.read())


def difference(label: str, before: Any, now: Any) -> str:
    if shown(before) == shown(now):
        return f"{label} was replaced"
    return f"{label} changed from {shown(before)} to {shown(now)}"


def item_label(label: str, key: Any) -> str:
    owner, _, last = label.rpartition(".")
    if owner and last in (*REGISTRIES, "__dict__"):
        return f"{owner}.{key}"
    return f"{label}[{key!r}]" if type(key) is str or is_plain(key) else f"{label}[...]"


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
        return len(now) > count and same(now[:count], self.members) and not self.replaced()

    def replaced(self) -> list[tuple[Any, Any, Any]]:
        """Each key or position that has another value now, with the old and the new one."""
        keys = self.members if self.is_dict else range(len(self.members))
        members, values = listed(self.container)
        now = dict(zip(map(id, members) if self.is_dict else keys, values, strict=False))
        found = (
            (key, x, now.get(id(key) if self.is_dict else key, ABSENT))
            for key, x in zip(keys, self.values if self.deep else (), strict=False)
        )
        return [(key, x, y) for key, x, y in found if not same(x, y)]

    def change(self) -> str:
        for key, before, now in self.replaced():
            return difference(item_label(self.label, key), before, now)
        return super().change()

    def test(self, code: Code) -> str:
        cls, container = type(self.container), code(self.container)
        if cls is not _base(cls) and not issubclass(cls, WatchedDict | WatchedList):
            return super().test(code)
        if not self.members or not (self.deep or self.is_dict):
            return f"len({container}) == {len(self.members)}"
        if self.is_dict and all(type(key) is str for key in self.members):
            keys = f"tuple({container}) == {code(self.members)}"
            if not self.deep:
                return keys
            if len(self.members) <= ITEMIZED:
                pairs = zip(self.members, self.values, strict=True)
                tests = (equals(code, f"{container}[{key!r}]", x) for key, x in pairs)
                return " and ".join([keys, *tests])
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

    def __init__(self, function: Any, is_weak: bool) -> None:
        super().__init__(f"the function {function.__name__}", None, polled=True)
        self.function = hold(function) if is_weak else lambda: function
        names = [
            "__code__",
            *(x for x in ("__defaults__", "__kwdefaults__") if getattr(function, x)),
        ]
        self.parts = {name: getattr(function, name) for name in names}

    def holds(self) -> bool:
        return all(getattr(self.function(), name) is x for name, x in self.parts.items())

    def test(self, code: Code) -> str:
        function = code(self.function())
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
    """A class has certain bases and methods. C code and Treadle look those up unobserved.

    Of Treadle's own classes, all other attributes count too.
    """

    def __init__(self, cls: type) -> None:
        super().__init__(f"a method of {type.__getattribute__(cls, '__name__')}", None, False)
        self.cls = cls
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
        assert self.cls is not None
        bases = _open_bases(self.cls)
        return len(bases) == len(self._bases) and all(
            base is old and _same_methods(members_of(base), members, package_of(base) == "treadle")
            for base, (old, members) in zip(bases, self._bases, strict=True)
        )


def _open_bases(cls: type) -> list[type]:
    return [base for base in bases_of(cls) if not is_sealed(base)]


def _same_methods(now: Any, before: dict[str, Any], all_count: bool = False) -> bool:
    if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
        return list(now) == list(before)
    for name in {*now, *before}:
        x, y = now.get(name, ABSENT), before.get(name, ABSENT)
        if x is not y and (_is_method(x) or _is_method(y) or (all_count and name[:2] != "__")):
            return False
    return True


def _is_method(value: object) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


@final
class Functions(Fact):
    """One of Treadle's modules has certain functions. Its layers call them unobserved."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__(f"a function of {module.__name__}", None, False)
        self.namespace = vars(module)
        self._before = self.namespace.copy()

    def holds(self) -> bool:
        now = self.namespace
        return not any(now.get(name) is not x and callable(x) for name, x in self._before.items())


@final
class Attributes(Fact):
    """An object of Treadle's has certain values, or none, under the names that its methods read.

    Args:
        values: those of `names` that it has. The others have facts of their own, or are absent.
        empty: containers among the values that stay empty, as most of a module's do.
    """

    is_internal = True

    def __init__(
        self,
        owner: object,
        names: frozenset[str],
        values: dict[str, Any],
        empty: list[Any],
        label: str,
        polled: bool,
    ) -> None:
        super().__init__(label, None, polled)
        self.owner = hold(owner)
        self.names = names
        self.values = values
        self.empty = empty
        self._present = names.intersection(vars(owner)).union(values)

    def changed(self) -> list[str]:
        """An attribute that only repeats what its class has is as good as none."""
        owner = self.owner()
        now = vars(owner)
        found = [name for name, x in self.values.items() if not same(now.get(name, ABSENT), x)]
        gained = self.names.intersection(now) - self._present
        return found + [name for name in gained if now[name] is not on_class(type(owner), name)]

    def holds(self) -> bool:
        return not (any(self.empty) or self.changed())

    def test(self, code: Code) -> str:
        """If no attribute has come, gone or changed, there is no need to go through the names."""
        attributes = vars(self.owner())
        now = code(attributes)
        tests = [f"{code(self.owner())}.__dict__ is {now}"]
        if self._present >= self.names.intersection(attributes):
            tests.append(f"tuple({now}) == {code(tuple(attributes))}")
        else:
            tests.append("False")
        tests += [f"{now}[{name!r}] is {code(x)}" for name, x in self.values.items()]
        quick = " and ".join(tests) if self.values.keys() <= attributes.keys() else "False"
        full = f"{code(self.holds)}()"
        return f"({quick} and not any({code(self.empty)})) or {full}"

    def undo(self) -> None:
        for container in self.empty:
            refill(container, (), ())
        for name in self.changed():
            Attribute(self.owner(), name).write(self.values.get(name, ABSENT))

    def change(self) -> str:
        for name in self.changed():
            now = vars(self.owner()).get(name, ABSENT)
            return difference(f"{self.label}.{name}", self.values.get(name, ABSENT), now)
        filled = (name for name, x in self.values.items() if any(x is y for y in self.empty) and x)
        return f"{self.label}.{next(filled, '__dict__')} changed"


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
