"""Find what a function changed in Python's state, which a replay would not change again."""

from __future__ import annotations

from treadle.capturing import trees
from treadle.capturing.guards.facts import Fact, Holds, Members, Stays, Untouched
from treadle.capturing.guards.origin import Origin, origin_of
from treadle.capturing.guards.values import is_traced
from treadle.capturing.tracing.floats import Number
from treadle.capturing.tracing.recorder import Recorder
from treadle.core import epoch
from treadle.core.errors import CaptureError
from treadle.core.watched import WatchedDict
from treadle.ir.graph import Source

_ADVICE = (
    "Do it outside the function, or restore it before returning. Keep what has to change in a "
    "tensor that is made outside, and update that in place, as with .add_() or .copy_()."
)
_LAZY_ADVICE = (
    "Return it, or .copy_() it into a tensor that was made outside. If it is a cache, fill that "
    "by calling the function once without capture."
)


def changed(recorder: Recorder) -> list[Fact]:
    """The facts that no longer hold, apart from state that Treadle has made on first use."""
    broken = [fact for fact in recorder.reach.ledger if not fact.holds()]
    grown = [fact for fact in broken if isinstance(fact, Members) and _made_lazily(fact, recorder)]
    for fact in grown:
        recorder.new_state.add(fact)
        recorder.reach.renew(fact)
    return [fact for fact in broken if fact not in grown]


def _made_lazily(fact: Members, recorder: Recorder) -> bool:
    """Whether a watched dict gained items outside of the trace, as optimizer state does."""
    if not isinstance(fact.container, WatchedDict):
        return False
    return fact.only_grew() and not any(
        (id(fact.container), key) in recorder.changes for key in fact.container
    )


def undo(broken: list[Fact], recorder: Recorder) -> None:
    recorder.new_state.withdraw()
    # A container first gets its members back, and then each of those its older value.
    for fact in sorted(broken, key=lambda fact: isinstance(fact, Holds)):
        fact.undo()
    if broken:
        epoch.bump()


def _source(fact: Fact, recorder: Recorder) -> Source | None:
    if isinstance(fact, Holds):
        exact = recorder.changes.get((id(fact.place.owner), fact.place.key))
        return exact or recorder.reach.ledger.stores.get(fact) or fact.source
    if isinstance(fact, Members):
        lines = (
            line for (owner, _), line in recorder.changes.items() if owner == id(fact.container)
        )
        return next(lines, fact.source)
    return fact.source


def _keeps_a_stand_in(fact: Fact) -> bool:
    held = None
    if isinstance(fact, Holds):
        held = fact.place.read()
    elif isinstance(fact, Members):
        held = list(fact.container.values() if fact.is_dict else fact.container)
    return any(type(x) is Number or is_traced(x) for x in trees.leaves(held))


def objection(broken: list[Fact], recorder: Recorder) -> CaptureError | None:
    """The error for these changes, or None if only a library changed its own state."""
    name = recorder.name
    for fact in sorted(broken, key=lambda fact: _source(fact, recorder) is None):
        source = _source(fact, recorder)
        if isinstance(fact, Untouched):
            return fact.effect.refusal(name, source)
        if _keeps_a_stand_in(fact):
            problem = f"{name} keeps a value in {fact.label}, which a replay would not update."
            return CaptureError.at(problem, _LAZY_ADVICE, source)
        by_library = origin_of(source.file) is Origin.INSTALLED if source else fact.polled
        if isinstance(fact, Stays) or not by_library:
            problem = f"{name} has a side effect that a replay would drop: {fact.change()}."
            return CaptureError.at(problem, _ADVICE, source)
    return None
