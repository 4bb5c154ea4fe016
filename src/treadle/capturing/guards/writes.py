"""The writes that a traced function makes to objects from outside, so that they can be undone.

Only these are ever undone. Another thread may write to the same objects meanwhile.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable
from typing import Any, final

import numpy as np

from treadle.capturing.guards import objects
from treadle.capturing.guards.facts import difference, listed, refill
from treadle.capturing.guards.origin import Origin
from treadle.capturing.guards.places import Item, Place
from treadle.capturing.guards.values import ABSENT, same
from treadle.ir.graph import Source


@final
class Contents(Place):
    """All that a dict, list, deque or set holds."""

    __slots__ = ()

    def read(self) -> Any:
        return listed(self.owner)

    def write(self, value: Any) -> None:
        refill(self.owner, *value)


@final
class Memory(Place):
    """The bytes of an array or another buffer."""

    __slots__ = ()

    def read(self) -> Any:
        return objects.array_values(self.owner)

    def write(self, value: Any) -> None:
        (shape, dtype), data = value
        if type(self.owner) is bytearray:
            self.owner[:] = data
        elif (array := objects.as_array(self.owner)).shape == shape and not dtype.hasobject:
            array[...] = np.frombuffer(data, dtype).reshape(shape)


@final
class Write:
    """What one instruction did to one place."""

    def __init__(self, place: Place, label: str, source: Source | None, author: Origin) -> None:
        self.place = place
        self.label = label
        self.source = source
        self.author = author
        self.before = self.after = place.read()

    def undo(self) -> None:
        now = self.place.read()
        if same(now, self.after):
            self.place.write(self.before)
        elif type(self.place) is Contents:
            self._undo_among_others(now[0])

    def _undo_among_others(self, now: tuple[Any, ...]) -> None:
        """Somebody else has written to the container too, so take back only the difference."""
        container = self.place.owner
        if issubclass(type(container), dict):
            before, after = (dict(zip(*x, strict=True)) for x in (self.before, self.after))
            for key in before.keys() | after.keys():
                item = Item(container, key)
                if item.read() is after.get(key, ABSENT):
                    item.write(before.get(key, ABSENT))
            return
        before, after, members = self.before[0], self.after[0], list(now)
        if len(after) > len(before) and all(map(operator.is_, before, after)):
            added = range(len(before), len(after))
            members = [x for i, x in enumerate(now) if i not in added or x is not after[i]]
        refill(container, tuple(members), ())

    def change(self) -> str:
        if type(self.place) in (Contents, Memory):
            return f"{self.label} changed"
        return difference(self.label, self.before, self.after)


@final
class Journal:
    def __init__(self) -> None:
        self._writes: list[Write] = []
        #: The writes of the instruction that is running.
        self.open: list[Write] = []
        self.places: set[Hashable] = set()

    def expect(self, write: Write) -> None:
        self.open.append(write)
        self.places.add(write.place.identity)

    def close(self) -> None:
        """The instruction has run, or has called Python code."""
        for write in self.open:
            write.after = write.place.read()
            if not same(write.before, write.after):
                self._writes.append(write)
        self.open = []

    def lasting(self) -> list[Write]:
        """For each place that the function has not restored, its first write, with the end."""
        self.close()
        first: dict[Hashable, Write] = {}
        last: dict[Hashable, Any] = {}
        for write in self._writes:
            first.setdefault(write.place.identity, write)
            last[write.place.identity] = write.after
        return [
            write
            for key, write in first.items()
            if not (same(write.before, last[key]) or same(write.before, write.place.read()))
        ]

    def undo(self) -> None:
        self.close()
        while self._writes:
            with contextlib.suppress(Exception):  # the refusal says more than a failure here
                self._writes.pop().undo()
