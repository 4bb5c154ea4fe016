"""The objects that are still to be looked at, and the facts that have been taken so far."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, final

from treadle.capturing.guards import effects
from treadle.capturing.guards.bytecode import Use
from treadle.capturing.guards.facts import Holds, Ledger, Probe
from treadle.capturing.guards.origin import Origin, origin_of
from treadle.capturing.guards.places import Attribute, Place
from treadle.capturing.guards.values import ABSENT, is_immutable
from treadle.capturing.tracing.floats import Number
from treadle.core.watched import Watched, WatchedDict, WatchedList
from treadle.ir.graph import Source

ANYTHING = Use(escapes=True, read=True)
NOTHING = Use()


class At(NamedTuple):
    """How the walk came to an object."""

    label: str
    source: Source | None = None
    #: False inside the private attributes of watched objects, which only Treadle changes.
    polled: bool = True

    def then(self, step: str, use: Use = NOTHING) -> At:
        if use.source is None:
            return At(self.label + step, self.source, self.polled)
        return At(self.label + step, use.source)


@final
class Walk:
    def __init__(self) -> None:
        self.ledger = Ledger()
        #: By their ids, the objects that were reached, and how each was at first.
        self.reached: dict[int, tuple[object, At]] = {}
        #: The first thing that the code was found to do and no replay could, with its line.
        self.objection: tuple[effects.Effect, Source] | None = None
        self._done: set[Hashable] = set()
        self._pending: collections.deque[tuple[Any, Use, At]] = collections.deque()

    def first(self, *key: Hashable) -> bool:
        """Whether this is the first time that somebody asks with `key`."""
        known = key in self._done
        self._done.add(key)
        return not known

    def push(self, value: object, use: Use, at: At) -> None:
        self._pending.append((value, use, at))

    def pending(self) -> Iterator[tuple[Any, Use, At]]:
        """What was pushed, also meanwhile: each object that can change, once for each use."""
        while self._pending:
            value, use, at = self._pending.popleft()
            if value is ABSENT or type(value) is Number or is_immutable(value):
                continue
            self.reached.setdefault(id(value), (value, at))
            if self.first(id(value), use, at.polled, at.source is None):
                yield value, use, at

    def place(self, place: Place, use: Use, at: At) -> None:
        """Note what `place` holds, and go on to that."""
        owner = place.owner
        watched = Watched if type(place) is Attribute else (WatchedDict, WatchedList)
        live = isinstance(owner, WatchedDict) and place.key in owner.live
        polled = at.polled and (live or not isinstance(owner, watched))
        is_new = place.identity not in self.ledger
        make = functools.partial(Holds, place, at.label, at.source, polled)
        fact = self.ledger.note(place.identity, make, polled)
        fact.guards = use.read or use.called or (fact.guards and not is_new)
        if use.stored:
            self.ledger.stores[fact] = use.stored
            fact.guards |= fact.value is not ABSENT
        self.push(fact.value, use, at)

    def probe(self, value: object, ask: Callable[..., Any], at: At, *details: Hashable) -> Probe:
        """Note the answer to `ask(value, *details)`."""
        make = functools.partial(Probe, functools.partial(ask, value, *details), *at)
        return self.ledger.note((ask, id(value), *details), make, at.polled)

    def object_to(self, effect: effects.Effect, source: Source | None) -> None:
        if self.objection is None and source is not None:
            self.objection = effect, source

    def meet_extension(self, package: str, source: Source | None) -> None:
        """Libraries are spared: theirs are many, in branches that mostly do not run."""
        if source is not None and origin_of(source.file) is Origin.USER:
            self.object_to(effects.in_extension(package), source)
