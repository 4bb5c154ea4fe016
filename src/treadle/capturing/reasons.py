"""Why a function was recorded again, for `explain` and for a warning if that happens often."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Mapping, Sequence
from typing import final

from treadle.capturing.guards.facts import Fact
from treadle.capturing.replay.recording import Recording
from treadle.core.errors import user_source

_KEPT = 64
#: So many new recordings for one cause bring a warning.
_TOO_MANY = 12

#: A sentence about each thing that has changed, by the name of that thing.
type Causes = dict[str, str]


@final
class Reasons:
    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0
        self._latest: collections.deque[str] = collections.deque(maxlen=_KEPT)
        self._causes: collections.Counter[str] = collections.Counter()

    def add(self, causes: Causes) -> None:
        cause, reason = next(iter(causes.items()))
        self.count += 1
        self._latest.append(f"{self.count}: {reason}")
        self._causes[cause] += 1
        if self._causes[cause] == _TOO_MANY:
            message = (
                f"{self.name} has been recorded {_TOO_MANY} times for one reason, which is "
                f"slow. This time, {reason}. Pad inputs to a few shapes, and pass what changes "
                "as a tensor or a float."
            )
            warnings.warn_explicit(message, RuntimeWarning, *(user_source() or ("<unknown>", 0)))

    def __str__(self) -> str:
        if not self.count:
            return f"{self.name} has not been recorded yet."
        times = "once" if self.count == 1 else f"{self.count} times"
        return "\n  ".join([f"{self.name} was recorded {times}:", *self._latest])


def causes_of(new: Recording, broken: Mapping[Recording, Sequence[Fact]]) -> Causes:
    """Why `new` was needed, by the older recording that came closest."""
    if not broken:
        return {"": "there was no recording"}
    closest = min((_differences(old, new, facts) for old, facts in broken.items()), key=len)
    return closest or {"inputs": "the inputs are passed, laid out or shared in another way"}


def _differences(old: Recording, new: Recording, broken: Sequence[Fact]) -> Causes:
    """What kept `old` from serving the call of `new`."""
    causes = new.signature.differences(old.signature)
    for name, value in new.settings.items():
        if old.settings.get(name) != value:
            causes[name] = f"the {name} mode changed to {value}"
    return causes | {fact.label: fact.change() for fact in broken}
