"""The guard for all that Treadle's own objects hold, at far less than a check for each fact."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import Any, final

from treadle.capturing.guards.facts import Fact, Holds, Instance, Lacks
from treadle.capturing.guards.interpreter import version_of
from treadle.capturing.guards.objects import on_class
from treadle.capturing.guards.places import Attribute
from treadle.capturing.weak import hold
from treadle.capturing.writer import Code, block
from treadle.core import epoch
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched


@final
class WatchedFacts:
    """Facts that are checked again only after a sign of change.

    The usual sign is a new epoch. But `object.__setattr__` writes to a module without a word, so
    the values of all attributes are also compared with those last seen. `gc.get_referents` lists
    them in one call, at a few nanoseconds each. The sign for a class is a new version.
    """

    __slots__ = ("_check", "_facts", "_owners", "_versions", "dicts", "epoch", "numbers", "values")

    def __init__(self, facts: Sequence[Fact], held_in: int) -> None:
        self._facts = facts
        self._check: Callable[[], bool] | None = None
        owners = {id(x): x for x in map(_owner, facts) if isinstance(x, Watched)}
        self._owners = list(map(hold, owners.values()))
        classes = {id(fact.cls): fact.cls for fact in facts if fact.cls is not None}
        self._versions = {cls: version_of(cls) for cls in classes.values()}
        self.numbers = self._numbers()
        self.dicts, self.values = self._attributes()
        self.epoch = held_in if all(fact.holds() for fact in facts if fact.cls) else -1

    def _attributes(self) -> tuple[tuple[dict[str, Any], ...], list[Any]]:
        dicts = tuple(vars(owner()) for owner in self._owners)
        return dicts, gc.get_referents(*dicts)

    def _numbers(self) -> list[int | None]:
        """A class that has changed has no version until it is asked for one."""
        return [
            (view and version_of(cls) and view[0]) or None for cls, view in self._versions.items()
        ]

    def lines(self, code: Code) -> list[str]:
        """The lines of a replay that check the facts."""
        seen = code(self)
        quiet = f"{code(epoch)}.current == {seen}.epoch"
        if self._versions:
            now = (f"{code(view)}[0]" if view else "0" for view in self._versions.values())
            quiet += f" and [{', '.join(now)}] == {seen}.numbers"
        if self._owners:
            quiet += f" and {code(gc.get_referents)}(*{seen}.dicts) == {seen}.values"
        return [
            *block("try", [f"quiet = {quiet}"]),
            *block("except Exception", ["quiet = False"]),  # as from comparing two tensors
            f"if not (quiet or {seen}.hold()): return MISS",
        ]

    def hold(self) -> bool:
        now, attributes, numbers = epoch.current, self._attributes(), self._numbers()
        if self._check is None:
            code = Code()
            lines = [f"if not ({fact.test(code)}): return False" for fact in self._facts]
            self._check = code.function("hold", "", [*lines, "return True"])
        if not self._check():
            return False
        self.dicts, self.values = attributes
        self.epoch, self.numbers = now, numbers
        return True

    def drop_outdated(self) -> None:
        """Let go of values that will not be compared again, and may since have been replaced."""
        if self.epoch != epoch.current:
            self.values = []

    def missed_a_change(self) -> bool:
        """Whether something changed that should have started a new epoch, and did not."""
        return epoch.current == self.epoch and not all(x.holds() or x.cls for x in self._facts)


def _owner(fact: Fact) -> object:
    if isinstance(fact, Instance | Lacks):
        return fact.owner()
    return fact.place.owner if isinstance(fact, Holds) and type(fact.place) is Attribute else None


def needs_own_check(fact: Fact) -> bool:
    """Whether each call must check `fact` by itself, and `WatchedFacts` will not do.

    That compares attributes by `==`, to which 2.0 passes for 2, and one list for another.
    """
    if fact.polled or not (isinstance(fact, Holds) and isinstance(_owner(fact), Watched)):
        return fact.polled
    if isinstance(fact.value, Tensor):
        return True
    kind = type(fact.value)
    is_unique = kind is str or on_class(kind, "__eq__") is on_class(object, "__eq__")
    return fact.source is not None and not (fact.value is None or is_unique)
