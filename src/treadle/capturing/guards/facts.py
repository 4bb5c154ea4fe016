"""What was true of Python's state when a function was recorded.

A fact serves twice. If it no longer holds when the trace ends, the function had a side effect,
which is undone. Otherwise it becomes one of the guards of the recording.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast, final

from treadle.capturing.guards.effects import Effect
from treadle.capturing.guards.places import Place
from treadle.capturing.guards.values import same, shown
from treadle.capturing.writer import Code
from treadle.core.tensor import Tensor
from treadle.ir.graph import Source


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
class Untouched(Probe):
    """A random generator or an iterator is where it was. Only the trace depends on that."""

    def __init__(
        self,
        effect: Effect,
        ask: Callable[[], Any],
        source: Source | None,
        restore: Callable[[Any], None] | None,
    ) -> None:
        super().__init__(ask, effect.does, source, True, restore)
        self.effect = effect
        self.guards = False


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


@final
class Ledger:
    """The facts of one trace, each under a key that says what it is about."""

    def __init__(self) -> None:
        self._facts: dict[Hashable, Fact] = {}
        #: The facts in the order that they were needed in, each as often as it was.
        self.noted: list[Fact] = []
        #: The line that assigns to the place of a fact.
        self.stores: dict[Fact, Source] = {}

    def __iter__(self) -> Iterator[Fact]:
        return iter(self._facts.values())

    def __contains__(self, key: Hashable) -> bool:
        return key in self._facts

    def note[F: Fact](self, key: Hashable, make: Callable[[], F], polled: bool = False) -> F:
        if key not in self._facts:
            self._facts[key] = make()
        fact = self._facts[key]
        fact.polled |= polled
        self.noted.append(fact)
        return cast(F, fact)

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
