"""Find what a function changed in Python's state, which a replay would not change again."""

from __future__ import annotations

from typing import Any, final

from treadle.capturing import trees
from treadle.capturing.guards.facts import Attributes, Fact, Holds, Members, Probe, Stays
from treadle.capturing.guards.origin import Origin, origin_of_file
from treadle.capturing.guards.values import is_traced
from treadle.capturing.guards.writes import Write
from treadle.capturing.tracing.floats import Number, ValueNeeded
from treadle.capturing.tracing.recorder import Recorder
from treadle.core import epoch
from treadle.core.errors import CaptureError
from treadle.core.tensor import Size
from treadle.core.watched import Watched, WatchedDict, WatchedList
from treadle.ir.graph import Source
from treadle.ir.symbolic import Symbolic

_ADVICE = (
    "Do it outside the function, or restore it before returning. Keep what has to change in a "
    "tensor that is made outside, and update that in place, as with .add_() or .copy_()."
)
_LAZY_ADVICE = (
    "Return it, or .copy_() it into a tensor that was made outside. If it is a cache, fill that "
    "by calling the function once without capture."
)


@final
class Changes:
    """All that is different at the end of a trace, by who changed it.

    Args:
        disturbed: whether another thread changed some object of Treadle's meanwhile.
    """

    def __init__(self, recorder: Recorder, disturbed: bool) -> None:
        self._recorder = recorder
        #: What the function's Python code wrote.
        self.writes = recorder.dependencies.journal.lasting()
        #: What Treadle changed when the function asked it to, each with its line.
        self.requested: dict[Fact, Source | None] = {}
        #: Each fact that no longer holds. An import or another thread may be the cause.
        self.broken: list[Fact] = []
        for fact in [fact for fact in recorder.dependencies.ledger if not fact.holds()]:
            lines = self._lines_that_changed(fact)
            if not (lines or disturbed) and _has_grown(fact):
                assert isinstance(fact, Members)
                recorder.take_new_state(fact)
                continue
            self.broken.append(fact)
            if lines or (not disturbed and _is_changed_silently(fact)):
                self.requested[fact] = next(iter(lines), fact.source)

    def _lines_that_changed(self, fact: Fact) -> list[Source | None]:
        """Those of the function that changed the watched object that `fact` is about."""
        owner, changes = _owner(fact), self._recorder.changes
        if not isinstance(owner, Watched | WatchedDict | WatchedList):
            return []
        if isinstance(fact, Holds) and not isinstance(owner, WatchedList):
            keys = [(id(owner), fact.place.key), (id(vars(owner)), None)]
            return [changes[key] for key in keys if key in changes]
        owners = {id(owner), id(vars(owner))}
        if isinstance(fact, Attributes):
            keys = [(id(owner), name) for name in fact.changed()]
            owners = {id(vars(owner)), *(id(x) for x in fact.empty if x)}
            return [line for key, line in changes.items() if key in keys or key[0] in owners]
        return [line for (changed, _), line in changes.items() if changed in owners]

    def in_words(self) -> dict[str, str]:
        """A sentence about each thing that has changed, by the name of that thing."""
        changes: list[Write | Fact] = [*self.broken, *self.writes]
        return {x.label: x.change() for x in changes}

    def undo(self) -> None:
        self._recorder.new_state.withdraw()
        self._recorder.dependencies.journal.undo()
        # A container first gets its members back, and then each of those its older value.
        for fact in sorted(self.requested, key=lambda fact: isinstance(fact, Holds)):
            fact.undo()
        if self.broken:
            epoch.bump()

    def objection(self) -> CaptureError | None:
        """The error for these changes, or None if only a library changed its own state."""
        name = self._recorder.name
        own: list[tuple[Write | Fact, Source | None]] = [(x, x.source) for x in self.writes]
        own += sorted(self.requested.items(), key=lambda pair: pair[1] is None)
        for change, source in own:
            if isinstance(change, Write):
                by_library = change.author in (Origin.INSTALLED, Origin.STANDARD)
            else:
                by_library = source is not None and origin_of_file(source.file) is Origin.INSTALLED
            kept = _stand_ins_in(change)
            if by_library and kept and all(type(x) is Number for x in kept):
                self.undo()
                raise ValueNeeded(frozenset().union(*(x.roots for x in kept)))
            if kept:
                problem = (
                    f"{name} keeps a value in {change.label}, which a replay would not update."
                )
                return CaptureError.at(problem, _LAZY_ADVICE, source)
            if isinstance(change, Stays) or not by_library:
                problem = f"{name} has a side effect that a replay would drop: {change.change()}."
                return CaptureError.at(problem, _ADVICE, source)
        return None


def _owner(fact: Fact) -> object:
    if isinstance(fact, Holds):
        return fact.place.owner
    if isinstance(fact, Members):
        return fact.container
    return fact.owner() if isinstance(fact, Attributes) else None


def _has_grown(fact: Fact) -> bool:
    """Whether a watched dict has only gained items, as optimizer state does on first use."""
    return (
        isinstance(fact, Members) and isinstance(fact.container, WatchedDict) and fact.only_grew()
    )


def _is_changed_silently(fact: Fact) -> bool:
    """Whether it is about state of Treadle's whose changes do not tell their line."""
    if isinstance(fact, Stays) or (isinstance(fact, Probe) and fact.restore is not None):
        return True
    is_watched = isinstance(_owner(fact), Watched | WatchedDict | WatchedList)
    return fact.is_internal and not is_watched


def _stand_ins_in(change: Write | Fact) -> list[Any]:
    held: Any = None
    if isinstance(change, Write | Holds):
        held = change.place.read()
    elif isinstance(change, Members):
        held = list(change.container.values() if change.is_dict else change.container)
    elif isinstance(change, Attributes):
        held = [vars(change.owner()).get(name) for name in change.changed()]
        held += [list(x.values() if isinstance(x, dict) else x) for x in change.empty]
    leaves = (y for x in trees.leaves(held) for y in (x if type(x) is Size else (x,)))
    return [x for x in leaves if type(x) in (Number, Symbolic) or is_traced(x)]
