"""Why a function was recorded again, for `explain` and for a warning if that happens often."""

from __future__ import annotations

import collections
import os
from collections.abc import Mapping, Sequence
from typing import final

from treadle.capturing.guards.dependencies import Opaque
from treadle.capturing.guards.facts import Fact
from treadle.capturing.replay.recording import Recording
from treadle.core.errors import user_source, warn_user

_KEPT = 64
#: So many new recordings for one cause bring a warning.
_TOO_MANY = 12
#: A library that changes the same state in so many calls is not just filling a cache.
_NO_CACHE = 3

#: A sentence about each thing that has changed, by the name of that thing.
type Causes = dict[str, str]


@final
class Reasons:
    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0
        self._latest: collections.deque[str] = collections.deque(maxlen=_KEPT)
        self._causes: collections.Counter[str] = collections.Counter()
        #: Why the latest call could not be guarded, if it could not.
        self.unguarded: str | None = None
        self._has_warned = False
        #: Whether a recording has gone with an object that it used, since the last was made.
        self.has_lost_one = False

    def _note(self, cause: str, reason: str) -> None:
        self.count += 1
        self._latest.append(f"{self.count}: {reason}")
        self._causes[cause] += 1

    def add_unguarded(self, opaque: Opaque | None, changed: Causes) -> None:
        """For a trace that serves one call only."""
        if opaque is None:
            cause, change = next(iter(changed.items()))
            reason, source = f"{change} during the call", user_source()
        else:
            cause, source = opaque.does, opaque.source or user_source()
            reason = f"it {opaque.does}, which no guard can check"
            if source:
                reason += f" ({os.path.basename(source.file)}:{source.line})"
        self._note(cause, reason)
        if self._causes[cause] < (_NO_CACHE if changed else 1):
            return
        self.unguarded = reason
        if not self._has_warned:
            self._has_warned = True
            message = (
                f"{self.name} is traced again at every call, which is slow: {reason}. Do that "
                "outside the function, and pass the result in as an argument."
            )
            warn_user(message, source)

    def add(self, causes: Causes) -> None:
        if self.has_lost_one and "" in causes:
            causes = {"objects": "an object that the last recording used has been replaced"}
        self.has_lost_one = False
        cause, reason = next(iter(causes.items()))
        self._note(cause, reason)
        self.unguarded = None
        if self._causes[cause] == _TOO_MANY:
            message = (
                f"{self.name} has been recorded {_TOO_MANY} times for one reason, which is "
                f"slow. This time, {reason}. Pad inputs to a few shapes, and pass what changes "
                "as a tensor or a float."
            )
            warn_user(message)

    def __str__(self) -> str:
        if not self.count:
            return f"{self.name} has not been recorded yet."
        times = "once" if self.count == 1 else f"{self.count} times"
        text = "\n  ".join([f"{self.name} was recorded {times}:", *self._latest])
        if self.unguarded is None:
            return text
        return f"{text}\nIt is traced again at every call, reusing its program: {self.unguarded}."


def causes_of(new: Recording, broken: Mapping[Recording, Sequence[Fact]]) -> Causes:
    """Why `new` was needed, by the older recording that came closest."""
    if not broken:
        return {"": "there was no recording"}
    closest = min((_differences(old, new, facts) for old, facts in broken.items()), key=len)
    return closest or {"inputs": "the inputs are passed, laid out or shared in another way"}


def _differences(old: Recording, new: Recording, broken: Sequence[Fact]) -> Causes:
    """What kept `old` from serving the call of `new`."""
    causes = new.signature.differences(old.signature)
    if line := new.needed_at:
        need = f", and {os.path.basename(line.file)}:{line.line} needs a size as a number"
        causes |= {name: causes[name] + need for name in causes.keys() & new.signature.general}
    elif why := new.subject.why_exact:
        causes |= {x: f"{causes[x]}, and {why}" for x in causes.keys() & new.signature.shapes}
    for name, value in new.settings.items():
        if old.settings.get(name) != value:
            causes[name] = f"the {name} mode changed to {value}"
    return causes | {fact.label: fact.change() for fact in broken}
