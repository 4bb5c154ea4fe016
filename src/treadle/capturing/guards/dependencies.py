"""What one trace has learned about the objects from outside its function.

An object is from outside if it was read from one that is, starting with the function itself and its
arguments. Modules and classes always are. All others were made during the call, from such objects,
and need no guards of their own.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Container
from types import EllipsisType, FrameType, ModuleType, NoneType
from typing import Any, NamedTuple, final

import numpy as np

from treadle.backends.base import Device
from treadle.capturing.guards import natives, objects
from treadle.capturing.guards.effects import Effect
from treadle.capturing.guards.facts import (
    Attributes,
    Holds,
    Instance,
    Ledger,
    Members,
    Methods,
    Probe,
    Stays,
)
from treadle.capturing.guards.natives import Kind
from treadle.capturing.guards.origin import author_of_write, line_of, responsible, users_line
from treadle.capturing.guards.places import Attribute, ClassAttribute, Place
from treadle.capturing.guards.stand_ins import StandIns
from treadle.capturing.guards.values import ABSENT, is_plain
from treadle.capturing.guards.writes import Journal, Memory, Write
from treadle.capturing.tracing.floats import Number
from treadle.core.errors import CaptureError
from treadle.core.storage import Storage
from treadle.core.tensor import Size, Tensor
from treadle.core.watched import Watched, WatchedDict, WatchedList
from treadle.ir.dtypes import DType
from treadle.ir.graph import Source
from treadle.ir.symbolic import Symbolic

#: The classes of the commonest values that have no state, by their ids.
ATOMS = frozenset(
    map(id, (NoneType, EllipsisType, bool, int, float, str, bytes, range, Size, DType, Device))
) | {id(Number), id(Symbolic)}


class Opaque(NamedTuple):
    """Something that the function did, and whose outcome no guard can check."""

    does: str
    source: Source | None


@final
class Dependencies:
    def __init__(self, name: str = "") -> None:
        self.name = name
        self.ledger = Ledger()
        self.journal = Journal()
        self.stand_ins = StandIns(self.ledger)
        self.opaque: Opaque | None = None
        #: The memory of the tensors from outside.
        self.storages: set[Storage] = set()
        #: The frame whose instruction is being looked at.
        self.frame: FrameType | None = None
        #: Whether that instruction runs unobserved code, which may read what Python returns to it.
        self.runs_unobserved = False
        #: Whether it calls a function in Python.
        self.calls_python = False
        #: Whether it loops over what a Python function returns to it.
        self.iterates = False
        #: If it is a list, effects are noted there and allowed.
        self.objections: list[CaptureError] | None = None
        #: Whether a cache was filled, so that the next call would do something else.
        self.filled_a_cache = False
        #: The objects that unobserved code was handed, by their ids.
        self.handed: dict[int, object] = {}
        #: The containers whose contents are guarded in full, and those that were also looked into.
        self.listed: set[int] = set()
        self.searched: set[int] = set()
        #: The watched objects that were looked into. A write does not call for another look.
        self.searched_for_good: set[int] = set()
        #: The facts about all of a watched object or container, by its id.
        self.watched: dict[int, Attributes | Members] = {}
        #: The dicts of classes and caches.
        self.private: set[int] = set()
        #: The qualified names of the classes that the function defined.
        self.own_classes: set[str] = set()
        #: What `contents` has worked out about classes, by their ids.
        self.classes: dict[int, Any] = {}
        #: Whether C code may call `type`, to which the stand-in of a float is no float.
        self.may_test_types = False
        self.callers_error = sys.exception()
        self.held_locks: dict[int, int] = {}
        #: The tensors on Treadle's objects under names that none of their methods spells out.
        self.unnamed: list[tuple[Place, str]] = []
        #: The tensors whose hooks have not been looked at yet.
        self.hooked: list[Stays] = []
        #: Is told of a traced tensor whose own attributes are read.
        self.on_tensor_attribute: Callable[[Tensor], None] | None = None
        #: Gives the function to call in place of a built-in, for an argument that is a stand-in.
        self.substitute: Callable[[Any, Any], Any] | None = None
        self._outside: dict[int, tuple[object, str]] = {}
        self._kinds: dict[int, tuple[type, Kind]] = {}
        self._typed: set[int] = set()
        self._classes: dict[int, type] = {}

    # Objects.

    def __contains__(self, value: object) -> bool:
        """Whether it is from outside."""
        if id(value) in self._outside:
            return True
        if issubclass(type(value), type):
            return type.__getattribute__(value, "__qualname__") not in self.own_classes
        return issubclass(type(value), ModuleType)

    def objects(self) -> list[object]:
        return [value for value, _ in self._outside.values()]

    def label(self, value: object) -> str:
        """How the function's code would spell it."""
        if found := self._outside.get(id(value)):
            return found[1]
        if issubclass(type(value), type):
            return type.__getattribute__(value, "__name__")
        if issubclass(type(value), ModuleType):
            return str((objects.own_attributes(value) or {}).get("__name__"))
        return f"a {type(value).__name__}"

    def add(self, value: Any, label: str) -> None:
        """`value` is from outside, and so is all that it holds for good."""
        pending = [value]
        while pending:
            value = pending.pop()
            cls = type(value)
            if id(cls) in ATOMS or id(value) in self._outside or value is ABSENT:
                continue
            if issubclass(cls, Tensor):
                if value._array is None:
                    continue
                self._add_tensor(value, label)
            self._outside[id(value)] = (value, label)
            kind = self.kind(cls)
            if kind is Kind.HOLDER:
                pending += parts_of(value)
            elif kind is Kind.BUFFER and (memory := memory_of(value)) is not value:
                pending.append(memory)

    def _add_tensor(self, x: Tensor, label: str) -> None:
        fact = self.ledger.note((Tensor, id(x)), lambda: Stays(x, label, self.source()))
        self.storages.add(x._storage)
        if fact.hooks:
            self.hooked.append(fact)

    def kind(self, cls: type) -> Kind:
        if (found := self._kinds.get(id(cls))) is None:
            found = self._kinds[id(cls)] = (cls, natives.kind_of(cls))
        return found[1]

    def class_of(self, value: object) -> type:
        """Its class, on whose methods the function now depends."""
        cls = type(value)
        if id(value) in self._outside and id(value) not in self._typed:
            self._typed.add(id(value))
            if not objects.is_sealed(cls) and not _is_ours(cls):
                self.add(cls, cls.__name__)
                polled = not issubclass(cls, Watched)
                self.ledger.add(Instance(value, self.label(value), polled))
        if id(cls) not in self._classes:
            self.methods(cls)
        return cls

    def methods(self, cls: type) -> None:
        if id(cls) not in self._classes:
            self._classes[id(cls)] = cls
            if not objects.is_sealed(cls) and cls in self:
                self.ledger.add(fact := Methods(cls))
                # C code may give one of these to its own methods, which nothing has read it for.
                self.add(fact.other_than_functions(), cls.__name__)

    # Facts.

    def source(self) -> Source | None:
        frame = responsible(self.frame)
        return frame and line_of(frame)

    def read(self, place: Place, label: str, polled: bool = True) -> Any:
        """What `place` holds, on which the function now depends."""
        value, owner = place.read(), place.owner
        if place.identity in self.journal.places and (
            place.identity in self.ledger or place.identity in self.stand_ins.used
        ):
            return value  # perhaps the function's own
        if (whole := self.watched.get(id(owner))) and _covers(whole, place):
            self.ledger.noted.append(whole)  # taken before Treadle could change it for the function
            return value
        if self.stand_ins.swaps and self.stand_ins.meet(place, value):
            return value
        if type(place) is Attribute:
            polled = polled and not issubclass(type(owner), Watched)
        elif issubclass(type(owner), WatchedDict | WatchedList):
            polled = polled and type(place.key) is str and place.key in getattr(owner, "live", ())
        is_on_class = type(place) is ClassAttribute
        polled = polled and not is_on_class
        fact = self.ledger.note(place.identity, lambda: Holds(place, label, None, polled), polled)
        if fact.source is None:
            fact.source, fact.is_internal = self.source(), self.frame is None
        if is_on_class:
            fact.cls = owner
        self.add(fact.value, label)
        if value is not fact.value:
            self.add(value, label)
        return value

    def ask(self, function: Callable[..., Any], *arguments: Any, label: str) -> Any:
        """The answer of `function`, on which the function now depends."""
        rest = ((type(x), x) if is_plain(x) else id(x) for x in arguments[1:])
        key: Any = (function, *map(id, arguments[:1]), *rest)
        polled = not (arguments and issubclass(type(arguments[0]), WatchedDict | WatchedList))
        fact = self.ledger.note(
            key, lambda: Probe(function, label, self.source(), polled, arguments=arguments)
        )
        return fact.answer

    def guard_tensors_in(self, used: Container[Storage]) -> None:
        """A method may compute a name, as of a recurrent layer's weight. Its use shows that."""
        for place, label in self.unnamed:
            x = place.read()
            if isinstance(x, Tensor) and x._storage in used and place.identity not in self.ledger:
                self.read(place, label)

    def compare_identity(self, x: object, y: object) -> None:
        """`x is y`, of values that other guards would take for the same."""
        for fact in self.ledger:
            if isinstance(fact, Holds) and (fact.value is x or fact.value is y):
                fact.by_identity = True

    def may_write(self, place: Place, label: str) -> None:
        """The instruction that is about to run may change `place`, which has been read."""
        self.stand_ins.place_met()  # the function may put back what it has read
        self.journal.expect(
            Write(place, label, self.source(), author_of_write(self.frame, type(place) is Memory))
        )

    # What cannot be guarded.

    def give_up(self, does: str) -> None:
        """The function does something unknown, so the trace holds for this call alone."""
        self.runs_unobserved = True
        if self.opaque is None:
            self.opaque = Opaque(does, users_line(self.frame))

    def refuse(self, effect: Effect) -> None:
        error = effect.refusal(self.name, self.source())
        if self.objections is None:
            raise error
        self.objections.append(error)


def _covers(whole: Attributes | Members, place: Place) -> bool:
    return isinstance(whole, Members) or (type(place) is Attribute and place.key in whole.values)


def _is_ours(cls: type) -> bool:
    """Whether it is one of Treadle's, whose instances keep their class. A layer may not."""
    return not issubclass(cls, Watched) and str(cls.__module__).startswith("treadle.")


def parts_of(holder: Any) -> list[Any]:
    cls = type(holder)
    if issubclass(cls, tuple):
        return list(tuple.__iter__(holder))
    if issubclass(cls, BaseException):
        return list(vars(BaseException)["args"].__get__(holder))
    return [part for part in gc.get_referents(holder) if part is not cls]


def memory_of(buffer: Any) -> Any:
    """The object that owns the memory of `buffer`."""
    while True:
        if issubclass(type(buffer), np.ndarray | np.void):
            base = np.void if issubclass(type(buffer), np.void) else np.ndarray
            owner = vars(base)["base"].__get__(buffer)
        else:
            owner = buffer.obj if type(buffer) is memoryview else None
        if owner is None:
            return buffer
        buffer = owner
