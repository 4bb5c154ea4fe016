"""Objects that have gone where no path can follow them: into a call, a variable or a loop.

Such an object escapes. All of its contents count, and each of its attributes that is mentioned: by
a path whose start is not known, by a format string, or by the methods that it has from a library.
"""

from __future__ import annotations

import collections
import functools
from types import MethodType, ModuleType
from typing import Any, final

from treadle.capturing.guards import objects
from treadle.capturing.guards.bytecode import Use
from treadle.capturing.guards.contents import CONTAINERS, follow_contents
from treadle.capturing.guards.facts import Members
from treadle.capturing.guards.origin import is_library, is_library_class, package_of
from treadle.capturing.guards.paths import Paths
from treadle.capturing.guards.places import Attribute
from treadle.capturing.guards.values import ABSENT
from treadle.capturing.guards.walk import ANYTHING, At, Walk
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched, WatchedDict, WatchedList


@final
class Escapes:
    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self._instances: dict[int, tuple[object, At]] = {}
        #: The instances that have an attribute, and the uses of it, both by its name.
        self._owners: dict[str, list[tuple[object, At]]] = collections.defaultdict(list)
        self._mentions: dict[str, list[Use]] = collections.defaultdict(list)
        #: Whether all attributes count: of every instance, and of every namespace.
        self._reflects = self._formats = False

    @property
    def paths(self) -> Paths:
        # Not kept, since a cycle would hold all that was reached until the collector runs.
        return Paths(self.walk, self._lose_track)

    def add(self, value: Any, at: At) -> None:
        if not self.walk.first("escape", id(value), at.polled, at.source is None):
            return
        follow_contents(self.walk, value, at)
        if objects.reads_by_name(value):
            self.reflect()
        kind = type(value)
        is_bare = kind is MethodType or (issubclass(kind, CONTAINERS) and is_library_class(kind))
        if not is_bare and id(value) not in self._instances:
            self._instance(value, at)

    def loosen(self, use: Use) -> None:
        """Apply the paths of `use`, and their tails, to all objects that escape."""
        if self.walk.first("loose", use):
            for name, inner in use.attributes.items():
                self.mention(name, inner)
            for inner in (*use.attributes.values(), *use.items.values()):
                self.loosen(inner)

    def mention(self, name: str, use: Use) -> None:
        if self.walk.first("mention", name, use):
            self._mentions[name].append(use)
            everywhere = use.optional or use.stored
            for owner, at in list(self._instances.values() if everywhere else self._owners[name]):
                self.paths.attribute(owner, name, use, at)

    def reflect(self) -> None:
        """Some code computes the names of attributes, so from now on all of them count."""
        if not self._reflects:
            self._reflects = True
            for owner, at in list(self._instances.values()):
                self._all_attributes(owner, at)

    def format(self) -> None:
        """Some code makes text, and that of a namespace shows attributes that nothing names."""
        if not self._formats:
            self._formats = True
            for owner, at in list(self._instances.values()):
                if objects.is_namespace(type(owner)):
                    self._all_attributes(owner, at)

    def _lose_track(self, owner: object, use: Use, at: At) -> None:
        self.add(owner, at.then("", use))
        self.loosen(use)

    def _instance(self, owner: Any, at: At) -> None:
        declared = objects.on_class(type(owner), "_read_when_called")
        if declared is not ABSENT:
            for name in declared:
                self.walk.place(Attribute(owner, name), ANYTHING, At(name, None, False))
            return
        if isinstance(owner, ModuleType) and package_of(owner) == "treadle":
            return
        self._instances[id(owner)] = (owner, at)
        names = objects.attribute_names(owner)
        for name in names:
            self._owners[name].append((owner, at))
        for name, uses in list(self._mentions.items()):
            for use in list(uses):
                if name in names or use.optional or use.stored:
                    self.paths.attribute(owner, name, use, at)
        if not isinstance(owner, type | ModuleType | Tensor):
            self._library_attributes(owner, at)
        if self._reflects or (self._formats and objects.is_namespace(type(owner))):
            self._all_attributes(owner, at)

    def _library_attributes(self, owner: object, at: At) -> None:
        """The attributes that code which is not read may use: that of the classes of `owner`."""
        watched = isinstance(owner, Watched)
        named = objects.named_by_library(owner)
        at = At(at.label, None, at.polled and not watched)
        # An attribute of a module would hide its parameter of the same name.
        for name in [*objects.own_names(owner), *objects.registered_names(owner)]:
            place = Attribute(owner, name)
            is_part = watched and isinstance(place.read(), Watched | WatchedDict | WatchedList)
            if name in named or is_part:
                self.walk.place(place, ANYTHING, at.then(f".{name}"))

    def _all_attributes(self, owner: Any, at: At) -> None:
        maker = owner if isinstance(owner, type | ModuleType) else type(owner)
        if is_library(package_of(maker)) and not objects.is_namespace(type(owner)):
            return
        named = objects.named_by_library(owner)
        for name in objects.attribute_names(owner):
            if not name.startswith("__") and name not in named:
                self.paths.attribute(owner, name, ANYTHING, at._replace(polled=True))
        if (attributes := objects.own_attributes(owner)) is not None:
            polled = not isinstance(owner, Watched)
            make = functools.partial(Members, attributes, at.label, at.source, polled, False)
            self.walk.ledger.note((Members, id(attributes)), make, polled)
