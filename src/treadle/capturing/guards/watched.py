"""The guard for classes and for Treadle's own objects, at far less than a check for each fact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import final

from treadle.capturing.guards.facts import Attributes, Fact, Functions, Holds, Instance
from treadle.capturing.guards.watchers import watchers
from treadle.capturing.writer import Code
from treadle.core import epoch
from treadle.core.watched import Watched


@final
class WatchedFacts:
    """Facts that are checked again only after a sign of change.

    The usual sign is a new epoch. The other comes from the interpreter, for classes, and for the
    attributes that `object.__setattr__` puts on a module without a word.
    """

    __slots__ = ("_check", "_classes", "_facts", "changes", "epoch")

    def __init__(self, facts: Sequence[Fact], held_in: int) -> None:
        self._facts = facts
        self._check: Callable[[], bool] | None = None
        self._classes = list({id(x.cls): x.cls for x in facts if x.cls is not None}.values())
        self.changes = self._watch(with_dicts=True)
        unwatched = (fact for fact in facts if _is_reported_by_python(fact))
        self.epoch = held_in if all(fact.holds() for fact in unwatched) else -1

    def _watch(self, with_dicts: bool) -> int:
        """The count of changes so far, or -1 if not all later ones will be counted."""
        owners = {id(x): x for x in map(_owner, self._facts if with_dicts else ())}.values()
        dicts = [vars(x) for x in owners if isinstance(x, Watched)]
        dicts += [x.namespace for x in self._facts if with_dicts and isinstance(x, Functions)]
        count = watchers().changes[0]
        return count if watchers().watch(dicts, self._classes) else -1

    def lines(self, code: Code) -> list[str]:
        """The lines of a replay that check the facts."""
        seen, changes = code(self), code(watchers().changes)
        quiet = f"{code(epoch)}.current == {seen}.epoch and {changes}[0] == {seen}.changes"
        return [f"if not ({quiet} or {seen}.hold()): return MISS"]

    def hold(self) -> bool:
        now, changes = epoch.current, self._watch(with_dicts=False)
        if self._check is None:
            code = Code()
            lines = [f"if not ({fact.test(code)}): return False" for fact in self._facts]
            self._check = code.function("hold", "", [*lines, "return True"])
        if not self._check():
            return False
        self.epoch, self.changes = now, changes
        return True

    def missed_a_change(self) -> bool:
        """Whether something changed that should have given a sign, and did not."""
        is_quiet = (epoch.current, watchers().changes[0]) == (self.epoch, self.changes)
        return is_quiet and not all(fact.holds() for fact in self._facts)


def _is_reported_by_python(fact: Fact) -> bool:
    return fact.cls is not None or isinstance(fact, Functions) or isinstance(_owner(fact), Watched)


def _owner(fact: Fact) -> object:
    if isinstance(fact, Instance | Attributes):
        return fact.owner()
    return fact.place.owner if isinstance(fact, Holds) else None
