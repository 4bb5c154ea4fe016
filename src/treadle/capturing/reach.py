"""Follow the paths of the code that runs through the objects that exist, and collect facts.

Each function is examined just before its first instruction, so every fact is taken before the
function could have changed it. A path from a global, a closure or a parameter is followed exactly.
Where an object escapes, all of it counts if it is a container; if it is an instance, each attribute
counts that is named by a path whose start is not known.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import gc
import importlib
import operator
import pickle
import sys
import types
from collections.abc import Callable, Hashable
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar, cast, final

import numpy as np

from treadle.capturing import facts, objects
from treadle.capturing.bytecode import Reads, Use, reads_of
from treadle.capturing.facts import ABSENT, Fact, Holds, Members, Place, Probe, own_attributes
from treadle.capturing.floats import Number
from treadle.capturing.origin import is_library, package_of
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched, WatchedDict, WatchedList
from treadle.ir.graph import Source

F = TypeVar("F", bound=Fact)

#: Larger containers get one fact, and not one for each item.
_ITEMIZED = 64
_CONTAINERS = (dict, list, tuple, set, collections.deque)
_WATCHED = (Watched, WatchedDict, WatchedList)

HOST_RANDOM = "a random generator of NumPy"

_ANYTHING = Use(escapes=True, read=True)
_CALLED = Use(escapes=True, called=True)
_NOTHING = Use()


class At(NamedTuple):
    """How the walk came to an object."""

    label: str
    source: Source | None = None
    #: False inside the private attributes of watched objects, which only Treadle changes.
    polled: bool = True

    def then(self, step: str, use: Use = _NOTHING) -> At:
        if use.source is None:
            return At(self.label + step, self.source, self.polled)
        return At(self.label + step, use.source)


@final
class Reach:
    """The objects from outside a function that it may have looked at, and the facts about them."""

    def __init__(self) -> None:
        self.facts: dict[Hashable, Fact] = {}
        #: The facts in the order that they were needed in, each as often as it was.
        self.noted: list[Fact] = []
        #: The memory of the tensors that were reached.
        self.storages: set[Storage] = set()
        #: The line that assigns to the place of a fact.
        self.stores: dict[Fact, Source] = {}
        #: Whether an iterator with hidden state is in reach, and the line that names one itself.
        self.has_iterator = False
        self.iterator_named: Source | None = None
        #: Whether some code may ask `type(x) is float`, which no stand-in can answer.
        self.tests_types = False
        self._reached: dict[int, tuple[object, At]] = {}
        self._visited: set[Hashable] = set()
        self._pending: collections.deque[tuple[Any, Use, At]] = collections.deque()
        self._escaped: dict[int, tuple[object, At]] = {}
        #: The escaped objects that have an attribute, and the uses of it, both by its name.
        self._owners: dict[str, list[tuple[object, At]]] = collections.defaultdict(list)
        self._mentions: dict[str, list[Use]] = collections.defaultdict(list)
        self._reflecting = False
        self._functions: dict[int, list[FunctionType]] = collections.defaultdict(list)
        self._cells: dict[str, list[Place]] = collections.defaultdict(list)
        self._ran: dict[int, CodeType] = {}
        self._defined: set[CodeType] = set()
        self._imports: set[str] = set()
        for name in ("__call__", "forward"):
            self._mention(name, _CALLED)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._reached

    def add(self, value: object, label: str, source: Source | None = None) -> None:
        """Start from `value`, of which anything may be read."""
        self._pending.append((value, _ANYTHING, At(label, source)))
        self._drain()

    def enter(self, frame: FrameType) -> None:
        """Follow the paths of a function that is about to run."""
        code = frame.f_code
        reads = reads_of(code)
        if self._first("globals", id(reads), id(frame.f_globals)):
            for name, use in reads.globals.items():
                self._place(facts.Item(frame.f_globals, name), use, At(name, use.source))
        if id(code) not in self._ran:
            self._first_run(code, reads)
        count = code.co_argcount + code.co_kwonlyargcount
        arguments = frame.f_locals
        for name, use in reads.variables.items():
            if name not in code.co_varnames[:count]:
                continue
            value = arguments.get(name)
            if value in self:
                self._pending.append((value, use, self._reached[id(value)][1].then("", use)))
            elif not isinstance(value, Tensor):
                self._loosen(use)
        self._drain()

    def _first_run(self, code: CodeType, reads: Reads) -> None:
        self._ran[id(code)] = code
        for function in self._functions[id(code)]:
            self._open(function)
        self._mention(code.co_name, _CALLED)
        self._loosen(reads.loose)
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name, use in reads.variables.items():
            if use.stored or name not in (*parameters, *code.co_freevars):
                self._loosen(use)
        self.tests_types |= reads.globals.keys() >= {"type", "float"}
        self._imports |= reads.imports
        self.follow_imports()
        if reads.reflects:
            self.reflect()
        made_here = code in self._defined
        self._defined.update(reads.nested)
        if made_here:  # its maker's uses cover these, but `noted` should show who needs them
            for name in set(code.co_freevars) & reads.variables.keys():
                for cell in self._cells[name]:
                    self._place(cell, reads.variables[name], At(name, reads.variables[name].source))
        if set(code.co_freevars) - {"__class__"} and not (made_here or self._functions[id(code)]):
            # A frame does not know its function, and only that has the cells.
            for holder in gc.get_referrers(code):
                if isinstance(holder, FunctionType):
                    self.add(holder, code.co_name)

    def follow_imports(self) -> None:
        """Let the modules escape that are imported inside functions, as far as they are loaded."""
        for name in self._imports:
            if name.partition(".")[0] == "numpy":
                importlib.import_module("numpy.random")  # which would load too late to be seen
            for loaded, module in list(sys.modules.items()):
                if loaded == name.partition(".")[0] or f".{loaded}".endswith(f".{name}"):
                    self._pending.append((module, _ANYTHING, At(loaded)))
        self._drain()

    def reflect(self) -> None:
        """From now on, every attribute of an escaped object counts."""
        if not self._reflecting:
            self._reflecting = True
            for owner, at in list(self._escaped.values()):
                self._all_attributes(owner, at)
            self._drain()

    def renew(self, members: Members) -> None:
        """Accept what was added to a container."""
        del self.facts[Members, id(members.container)]
        self._contents(members.container, At(members.label, members.source, members.polled))
        self._drain()

    def forget(self, stand_in: object, value: object) -> None:
        """`value` is back where `stand_in` was, and is checked as an input."""
        for key, fact in list(self.facts.items()):
            if isinstance(fact, Holds) and fact.value is stand_in:
                del self.facts[key]
            elif isinstance(fact, Members) and fact.deep:
                fact.values = tuple(value if x is stand_in else x for x in fact.values)

    def note(self, key: Hashable, make: Callable[[], F], polled: bool = False) -> F:
        if key not in self.facts:
            self.facts[key] = make()
        self.facts[key].polled |= polled
        self.noted.append(self.facts[key])
        return cast(F, self.facts[key])

    def _tensor(self, x: Tensor, at: At) -> None:
        if x._array is not None:
            fact = self.note((Tensor, id(x)), lambda: facts.Stays(x, at.label, at.source))
            self.storages.add(x._storage)
            self._pending.extend((hook, _ANYTHING, At("a hook")) for hook in fact.hooks)

    # The walk.

    def _first(self, *key: Hashable) -> bool:
        known = key in self._visited
        self._visited.add(key)
        return not known

    def _drain(self) -> None:
        while self._pending:
            value, use, at = self._pending.popleft()
            if value is ABSENT or type(value) is Number or objects.is_immutable(value):
                continue
            self._reached.setdefault(id(value), (value, at))
            if self._first(id(value), use, at.polled, at.source is None):
                self._visit(value, use, at)

    def _visit(self, value: Any, use: Use, at: At) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._tensor(value, at)
        elif objects.is_opaque_iterator(kind):
            self.has_iterator = True
            self.iterator_named = self.iterator_named or use.source
        elif kind is FunctionType:
            self._function(value, at)
            if not (use.attributes or vars(value)):
                return
        if use.attributes or use.escapes:
            self._class(value, at)
        for name, inner in use.attributes.items():
            self._attribute(value, name, inner, at)
        for key, inner in use.items.items():
            self._item(value, key, inner, at)
        if use.measured and issubclass(kind, (*_CONTAINERS, np.ndarray)):
            self._probe(value, len, at)
        elif use.measured:
            self._escape(value, at)
        if use.formatted:
            self._all_attributes(value, at)
        if use.escapes or issubclass(kind, Watched):
            self._escape(value, at)

    def _class(self, value: object, at: At) -> None:
        watched = isinstance(value, Watched)
        if watched or not is_library(package_of(type(value))):
            self.note((type, id(value)), lambda: facts.Instance(value, at.label, not watched))

    def _place(self, place: Place, use: Use, at: At) -> None:
        owner = place.owner
        announced = isinstance(owner, Watched if type(place) is facts.Attribute else _WATCHED[1:])
        live = isinstance(owner, WatchedDict) and place.key in owner.live
        polled = at.polled and (live or not announced)
        fresh = place.identity not in self.facts
        fact = self.note(place.identity, lambda: Holds(place, at.label, at.source, polled), polled)
        fact.guards = use.read or use.called or (fact.guards and not fresh)
        if use.stored:
            self.stores[fact] = use.stored
            fact.guards |= fact.value is not ABSENT
        self._pending.append((fact.value, use, at))

    def _probe(self, value: object, ask: Callable[[Any], Any], at: At) -> Probe:
        probe = functools.partial(Probe, functools.partial(ask, value), *at)
        return self.note((ask, id(value)), probe, at.polled)

    def _item(self, owner: Any, key: int | str, use: Use, at: At) -> None:
        getter, inner = facts.on_class(type(owner), "__getitem__"), at.then(f"[{key!r}]", use)
        if getter is dict.__getitem__ and (key in owner or type(owner) is dict):
            self._place(facts.Item(owner, key), use, inner)
        elif getter is list.__getitem__ and isinstance(key, int):
            self._place(facts.Element(owner, key), use, inner)
        elif getter is tuple.__getitem__ and isinstance(key, int):
            if -len(owner) <= key < len(owner):
                self._pending.append((owner[key], use, inner))
        elif not isinstance(owner, Tensor):
            self._lose_track(owner, use, at)

    def _lose_track(self, owner: object, use: Use, at: At) -> None:
        """Something inside `owner` is used so, but only running code could tell what."""
        self._escape(owner, at.then("", use))
        self._loosen(use)

    def _attribute(self, owner: Any, name: str, use: Use, at: At) -> None:
        inner = at.then(f".{name}", use)
        if isinstance(owner, ModuleType):
            if name not in vars(owner) and is_library(owner.__name__.partition(".")[0]):
                getattr(owner, name, None)  # loads a lazy submodule now, as no side effect
            self._place(facts.Item(vars(owner), name), use, inner)
        elif isinstance(owner, type):
            self._class_attribute(owner, name, use, inner)
            if facts.on_class(owner, name) is ABSENT:
                self._class_attribute(type(owner), name, use, inner)
        elif isinstance(owner, np.ndarray) and name in ("shape", "ndim", "size", "dtype"):
            self._probe(owner, objects.array_type, at)
        else:
            self._instance_attribute(owner, name, use, at)

    def _instance_attribute(self, owner: Any, name: str, use: Use, at: At) -> None:
        place, inner = facts.Attribute(owner, name), at.then(f".{name}", use)
        value, shared = place.read(), facts.on_class(type(owner), name)
        if isinstance(owner, Tensor) and shared is not ABSENT:
            return
        if name == "state_dict" and isinstance(owner, Watched) and "param_groups" in vars(owner):
            self._attribute(owner, "param_groups", _ANYTHING, at.then("", use))  # it gives out lr
        if value is not ABSENT and not (use.read or use.stored or callable(value)):
            return  # a method of some other object has this name
        if place.is_slot or own_attributes(owner) is not None:
            self._place(place, use, inner)
        if value is not ABSENT and not hasattr(type(shared), "__set__"):
            return
        if not place.is_slot and (use.read or use.called):
            if shared is not ABSENT or use.optional or not isinstance(owner, Watched):
                self._class_attribute(type(owner), name, use, inner)
            if objects.is_computed(type(owner), shared):
                self._lose_track(owner, use, at)

    def _class_attribute(self, cls: type, name: str, use: Use, at: At) -> None:
        """Also where it is overridden, since `super()` may lead there."""
        if cls.__flags__ & objects.IMMUTABLE_TYPE or issubclass(cls, facts.PLAIN):
            return
        ours = is_library(package_of(cls))
        # Of a library's classes only the methods that the user's code names are worth polling.
        patchable = name == "forward" or (
            use.source is not None and callable(getattr(cls, name, None))
        )
        overridden = [base for base in cls.__mro__ if name in vars(base)][1:]
        for base in (cls, *(b for b in overridden if not is_library(package_of(b)))):
            label = f"{base.__name__}.{name}"
            self._place(
                facts.ClassAttribute(base, name), use, At(label, at.source, patchable or not ours)
            )

    # Functions.

    def _function(self, function: FunctionType, at: At) -> None:
        code = function.__code__
        if not self._first("function", id(function)):
            return
        if not objects.is_read(function):  # a decorator's wrapper, perhaps
            for cell in function.__closure__ or ():
                self._pending.append((facts.Variable(cell).read(), _ANYTHING, at))
            return
        self._functions[id(code)].append(function)
        if id(code) in self._ran:
            self._open(function)

    def _open(self, function: FunctionType) -> None:
        """Follow the closure and the defaults of a function whose code runs."""
        code = function.__code__
        self.note((facts.Runs, id(function)), lambda: facts.Runs(function))
        variables = reads_of(code).variables
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name in variables and name != "__class__":
                self._cells[name].append(place := facts.Variable(cell))
                self._place(place, variables[name], At(name, variables[name].source))
        at = At(f"a default of {function.__name__}")
        self._pending.extend((value, _NOTHING, at) for value in function.__defaults__ or ())
        for name in function.__kwdefaults__ or ():
            self._place(facts.Item(function.__kwdefaults__, name), _ANYTHING, At(name))

    # Escaping.

    def _loosen(self, use: Use) -> None:
        """Apply the paths of `use`, and their tails, to all objects that escape."""
        if self._first("loose", use):
            for name, inner in use.attributes.items():
                self._mention(name, inner)
            for inner in (*use.attributes.values(), *use.items.values()):
                self._loosen(inner)

    def _mention(self, name: str, use: Use) -> None:
        if self._first("mention", name, use):
            self._mentions[name].append(use)
            everywhere = use.optional or use.stored
            for owner, at in list(self._escaped.values() if everywhere else self._owners[name]):
                self._attribute(owner, name, use, at)

    def _escape(self, value: Any, at: At) -> None:
        if not self._first("escape", id(value), at.polled, at.source is None):
            return
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            self._contents(value, at)
        elif kind is MethodType:
            self._pending.append((value.__func__, _NOTHING, at))
            # Its `self` is followed exactly when it runs.
            exact = objects.is_read(value.__func__) and value.__func__.__code__.co_argcount > 0
            owner = at._replace(label="self" if exact else at.label)
            self._pending.append((value.__self__, _NOTHING if exact else _ANYTHING, owner))
        elif kind is types.BuiltinMethodType and not isinstance(value.__self__, ModuleType):
            self._pending.append((value.__self__, _ANYTHING, at))
        elif kind in objects.PARTS:
            self._pending.append((objects.PARTS[kind](value), _ANYTHING, at))
        elif issubclass(kind, objects.BUFFERS):
            probe = self._probe(value, objects.array_values, at)
            probe.restore = functools.partial(objects.restore_array, value)
            if isinstance(value, np.ndarray) and value.dtype == object:
                self._pending.append((tuple(value.flat), _ANYTHING, at))
        elif kind is contextvars.ContextVar:
            self._pending.append(
                (self._probe(value, objects.context_value, at).answer, _ANYTHING, at)
            )
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.reflect()
        elif issubclass(kind, objects.host_generators()):
            self._probe(value, pickle.dumps, at._replace(label=HOST_RANDOM)).guards = False
        elif objects.is_opaque_iterator(kind):
            self._probe(value, objects.progress, at).guards = False
        is_bare = kind is MethodType or (
            issubclass(kind, _CONTAINERS) and is_library(package_of(kind))
        )
        if not is_bare and id(value) not in self._escaped:
            self._instance(value, at)

    def _contents(self, container: Any, at: At) -> None:
        is_dict = isinstance(container, dict)
        live = container.live if isinstance(container, WatchedDict) else {}
        itemized = bool(live) or (
            isinstance(container, dict | list) and len(container) <= _ITEMIZED
        )
        polled = at.polled and not isinstance(container, _WATCHED)
        if not isinstance(container, tuple) and not (live and at.source is None):
            make = functools.partial(Members, container, at.label, at.source, polled, not itemized)
            self.note((Members, id(container)), make, polled)
        for key, value in list(container.items() if is_dict else enumerate(container)):
            if not itemized and type(value) in (int, float, str):
                continue
            inner = at.then(f"[{key!r}]" if facts.is_plain(key) else "[...]")
            if at.label.endswith(("._modules", "._parameters", "._buffers")):
                inner = inner._replace(label=f"{at.label.rpartition('.')[0]}.{key}")
            self._pending.append((key, _ANYTHING, inner))
            if key in live and at.source is None:
                if live[key].switches:
                    self._switch(facts.Item(container, key), inner)
            elif itemized:
                place = facts.Item if is_dict else facts.Element
                self._place(place(container, key), _ANYTHING, inner)
            else:
                self._pending.append((value, _ANYTHING, inner))

    def _switch(self, place: Place, at: At) -> None:
        self.note(
            (bool, place.identity), lambda: Probe(lambda: bool(place.read()), at.label, None, False)
        )

    def _instance(self, owner: Any, at: At) -> None:
        declared = facts.on_class(type(owner), "_read_when_called")
        if declared is not ABSENT:
            for name in declared:
                self._place(facts.Attribute(owner, name), _ANYTHING, At(name, None, False))
            return
        if isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] == "treadle":
            return
        self._escaped[id(owner)] = (owner, at)
        names = objects.attribute_names(owner)
        for name in names:
            self._owners[name].append((owner, at))
        for name, uses in list(self._mentions.items()):
            for use in list(uses):
                if name in names or use.optional or use.stored:
                    self._attribute(owner, name, use, at)
        if not isinstance(owner, type | ModuleType | Tensor):
            self._library_attributes(owner, at)
        if self._reflecting:
            self._all_attributes(owner, at)

    def _library_attributes(self, owner: object, at: At) -> None:
        """The attributes that code which is not read may use: that of the classes of `owner`."""
        watched = isinstance(owner, Watched)
        named = objects.named_by_library(owner)
        at = At(at.label, None, at.polled and not watched)
        for name in objects.own_names(owner):
            place = facts.Attribute(owner, name)
            if name in named or (watched and isinstance(place.read(), _WATCHED)):
                self._place(place, _ANYTHING, at.then(f".{name}"))

    def _all_attributes(self, owner: Any, at: At) -> None:
        if isinstance(owner, ModuleType):
            library = is_library(owner.__name__.partition(".")[0])
        else:
            cls = owner if isinstance(owner, type) else type(owner)
            library = is_library(package_of(cls)) and package_of(cls) not in ("types", "argparse")
        if library:
            return
        named = objects.named_by_library(owner)
        for name in objects.attribute_names(owner):
            if not name.startswith("__") and name not in named:
                self._attribute(owner, name, _ANYTHING, at._replace(polled=True))
        if (attributes := own_attributes(owner)) is not None:
            polled = not isinstance(owner, Watched)
            make = functools.partial(Members, attributes, at.label, at.source, polled, False)
            self.note((Members, id(attributes)), make, polled)
