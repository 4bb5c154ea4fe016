"""Guard all that unobserved code can read from the objects that it is handed.

C code and Treadle can look into containers and buffers, and call what they find there. An object
of a class in Python is closed to them but for its methods, and those are observed when they run.
"""

from __future__ import annotations

import collections
import datetime
import decimal
import enum
import functools
import gc
import operator
import types
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np

from treadle.capturing.guards import effects, natives, objects
from treadle.capturing.guards.contents import (
    cache_of,
    decimal_settings,
    is_observed,
    list_contents,
    list_rates,
    meet_unknown,
    own_dict,
    target_of,
)
from treadle.capturing.guards.dependencies import ATOMS, Dependencies, memory_of, parts_of
from treadle.capturing.guards.facts import Attributes
from treadle.capturing.guards.natives import Kind
from treadle.capturing.guards.origin import Origin, origin_of
from treadle.capturing.guards.places import (
    Attribute,
    ClassAttribute,
    Field,
)
from treadle.capturing.guards.values import ABSENT
from treadle.capturing.guards.writes import Memory
from treadle.capturing.tracing.floats import Number
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched, WatchedDict, WatchedList

_LEAVES = ATOMS | {id(Tensor)}
_WATCHED = (Watched, WatchedDict, WatchedList)
#: The objects of these layers are machinery, whose caches are none of the function's business.
_MACHINERY = tuple(f"treadle.{x}." for x in ("ir", "compiler", "backends", "core", "ops"))
#: What Treadle reads from an optimizer that is not its own.
_DUCK_TYPED = ("param_groups", "step_rules")
#: NumPy reads these from an object of any class.
_ARRAY_PROTOCOL = {"__array_interface__", "__array_struct__"}


class Reader(enum.Enum):
    """Which unobserved code is handed an object."""

    #: It compares, hashes or formats what it finds, and calls none of it.
    OPERATOR = enum.auto()
    C = enum.auto()
    TREADLE = enum.auto()


def hand_over(deps: Dependencies, values: Iterable[Any], reader: Reader) -> None:
    """`reader` is about to get `values`."""
    deps.runs_unobserved = True
    pending = [
        x
        for x in values
        if id(type(x)) not in ATOMS and not (type(x) is Tensor and x._array is None)
    ]
    if pending or deps.hooked:
        _Search(deps, reader).run(pending)
        deps.stand_ins.place_met()


def search_again(deps: Dependencies, container: Any) -> None:
    """Treadle has added to a container that it was handed."""
    deps.searched.clear()
    deps.watched.pop(id(container), None)
    hand_over(deps, [container], Reader.TREADLE)


class _Search:
    def __init__(self, deps: Dependencies, reader: Reader) -> None:
        self.deps = deps
        self.reader = reader
        #: Each object, its reader, the frame that handed it over (None inside Treadle's objects),
        #: whether a guard on it has to be polled, and whether it was found inside an object from
        #: outside, where the reader may well leave it alone.
        self.pending: list[tuple[Any, Reader, FrameType | None, bool, bool]] = []
        self.polled = True
        self.is_nested = False

    def run(self, values: list[Any]) -> None:
        deps, seen, frame = self.deps, {}, self.deps.frame
        self._push(values)
        try:
            while self.pending or deps.hooked:
                if deps.hooked:
                    hooks = self._hooks()
                    self.pending += [(hook, Reader.TREADLE, frame, True, True) for hook in hooks]
                    continue
                value, self.reader, deps.frame, self.polled, self.is_nested = self.pending.pop()
                if id(value) not in seen and id(value) not in deps.searched_for_good:
                    seen[id(value)] = value
                    self._visit(value)
        finally:
            deps.frame = frame

    def _hooks(self) -> tuple[Any, ...]:
        hooks = self.deps.hooked.pop().hooks
        self.deps.add(hooks, "a hook")
        return hooks

    def _push(self, values: Iterable[Any], is_nested: bool = False) -> None:
        state = (self.reader, self.deps.frame, self.polled, is_nested or self.is_nested)
        self.pending += [(x, *state) for x in values if id(type(x)) not in _LEAVES]

    def _visit(self, value: Any) -> None:
        deps = self.deps
        cls = deps.class_of(value)
        if issubclass(cls, Tensor) or value is ABSENT:
            return
        kind = deps.kind(cls)
        if not objects.is_sealed(cls):
            deps.handed[id(value)] = value
            self._instance(value, cls)
        if kind is Kind.DICT or kind is Kind.COLLECTION:
            self._container(value)
        elif kind is Kind.HOLDER:
            self._holder(value)
        elif kind is Kind.BUFFER:
            self._buffer(value)
        elif kind is Kind.FUNCTION:
            self._function(value)
        elif kind is Kind.CLASS:
            self._class(value)
        elif kind is Kind.VALUE:
            self._value(value)
        elif kind is Kind.WEAK:
            self._push([target_of(deps, value)])
        elif kind is Kind.CACHE:
            if self.reader is not Reader.OPERATOR:
                entries, wrapped, _ = cache_of(deps, value)
                for part in gc.get_referents(value) if value in deps else ():
                    deps.add(part, deps.label(value))
                self._push([*gc.get_referents(value)[1:-4], entries, wrapped], is_nested=True)
        elif issubclass(cls, types.SimpleNamespace):
            self._push([own_dict(deps, value)])
        elif kind is not Kind.INSTANCE and kind is not Kind.LOCK:
            self._stateful(value, kind)

    def _container(self, container: Any) -> None:
        deps = self.deps
        is_outside = container in deps
        if is_outside and self.polled:
            key = id(container) * 4 + self.reader.value
            if key in deps.searched:
                return
            deps.searched.add(key)
        with_numbers = self.reader is not Reader.TREADLE
        self._push(list_contents(deps, container, self.polled, with_numbers), is_outside)
        if issubclass(type(container), collections.defaultdict):
            self._push([container.default_factory], is_outside)

    def _holder(self, holder: Any) -> None:
        cls = type(holder)
        if cls is types.MethodType and is_observed(holder.__func__):
            self.deps.handed[id(holder.__func__)] = holder.__func__
            return
        if issubclass(cls, BaseException) and holder in self.deps:
            self.deps.read(Field(holder, BaseException.args), f"{self.deps.label(holder)}.args")
        if callable(holder) and self.reader is Reader.OPERATOR and cls is not functools.partial:
            return
        if (
            cls is functools.partial
            and is_observed(holder.func)
            and self.reader is not Reader.OPERATOR
        ):
            self.deps.handed[id(holder.func)] = holder.func
            list_contents(self.deps, holder.keywords)
            return
        if cls is operator.attrgetter or cls is operator.methodcaller:
            self.deps.give_up(f"passes an {cls.__name__} to C code")
        elif found := natives.identify(holder):
            if not (
                found[1] and type(found[1][0]) in (dict, list) and found[1][0] not in self.deps
            ):
                self._callable(found[0])
            self._push(found[1])
        elif cls is not np.ufunc or holder.__name__.endswith("(vectorized)"):
            self._push(parts_of(holder) if cls.__name__ != "_ArrayFunctionDispatcher" else ())

    def _callable(self, native: natives.Native) -> None:
        if self.reader is not Reader.OPERATOR and not native.can_be_passed:
            self.deps.give_up(f"passes {native} to code that may call it unobserved")

    def _value(self, value: Any) -> None:
        if issubclass(type(value), decimal.Decimal):
            self.deps.ask(decimal_settings, label="the decimal context")
        elif issubclass(type(value), datetime.datetime | datetime.time):
            self.deps.add(value.tzinfo, "a time zone")
        elif found := natives.identify(value):
            self._callable(found[0])

    def _buffer(self, buffer: Any) -> None:
        deps = self.deps
        if buffer in deps:
            deps.ask(objects.array_values, buffer, label=deps.label(buffer))
        if (memory := memory_of(buffer)) in deps and self.reader is not Reader.TREADLE:
            deps.may_write(Memory(buffer), deps.label(buffer if buffer in deps else memory))
        if issubclass(type(buffer), np.ndarray) and buffer.dtype.hasobject:
            elements = np.asarray(buffer).ravel().tolist()
            for element in elements if buffer in deps else ():
                deps.add(element, f"{deps.label(buffer)}[...]")
            self._push(elements, buffer in deps)

    def _function(self, function: types.FunctionType) -> None:
        deps = self.deps
        if origin_of(function.__code__, function.__globals__) is not Origin.TREADLE:
            deps.handed[id(function)] = function
        elif function.__closure__ and not _is_machinery(function.__globals__["__name__"]):
            # As from `no_grad()(f)` or `vmap(model)`.
            parts = [x for cell in function.__closure__ for x in gc.get_referents(cell)]
            for part in parts if function in deps else ():
                deps.add(part, deps.label(function))
            self._push(parts, is_nested=True)

    def _class(self, cls: type) -> None:
        self.deps.methods(cls)
        if self.reader is not Reader.TREADLE and cls in self.deps and not objects.is_sealed(cls):
            self.deps.ask(type.__repr__, cls, label="the name of a class")
        base = natives.native_base(cls)
        if base is type and self.reader is not Reader.OPERATOR:
            self.deps.may_test_types = True
        elif base is not object:
            self._callable(natives.method(base, "__new__"))

    def _stateful(self, value: Any, kind: Kind) -> None:
        deps, cls = self.deps, type(value)
        if found := natives.identify(value):
            self._callable(found[0])
        elif kind is not Kind.UNKNOWN and value not in deps:
            if cls is types.GeneratorType:
                deps.handed[id(value.gi_code)] = value.gi_code
            elif kind is not Kind.RANDOM:
                self._push(parts_of(value))
        elif self.is_nested:
            deps.give_up(f"hands {deps.label(value)} to code that is not observed")
        elif kind is Kind.ITERATOR:
            deps.refuse(effects.ITERATOR)
        elif kind is Kind.RANDOM:
            deps.refuse(effects.RANDOM)
        else:
            base = natives.native_base(cls)
            meet_unknown(deps, natives.package_of_class(base), f"uses a {base.__name__}")

    # Objects of classes in Python.

    def _instance(self, owner: Any, cls: type) -> None:
        deps = self.deps
        facts = deps.classes.get(id(cls)) or deps.classes.setdefault(id(cls), _Class(cls))
        self.pending += [(x, Reader.C, deps.frame, True, True) for x in facts.borrowed]
        if facts.is_machinery:
            return
        if facts.named or facts.declared is not ABSENT:
            self._of_treadle(owner, facts)
        elif self.reader is Reader.TREADLE:
            names = objects.own_names(owner) if facts.is_dataclass else _DUCK_TYPED
            self._attributes(owner, names)
        elif self.reader is Reader.C and _ARRAY_PROTOCOL & set(objects.own_attributes(owner) or ()):
            deps.give_up(f"hands the memory of {deps.label(owner)} to NumPy")

    def _attributes(self, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            place = Attribute(owner, name)
            if (value := place.read()) is not ABSENT:
                if owner in self.deps:
                    self.deps.read(place, f"{self.deps.label(owner)}.{name}", self.polled)
                self._push([value], owner in self.deps)

    def _of_treadle(self, owner: Any, facts: _Class) -> None:
        """Treadle's methods may read every attribute that they name, and every part."""
        deps, is_outside = self.deps, owner in self.deps
        if facts.is_iterator and is_outside and not self.is_nested:
            deps.refuse(effects.ITERATOR)
        if self.reader is not Reader.TREADLE:  # it may be shown as text
            list_rates(deps, owner)
        self.reader = Reader.TREADLE
        deps.frame = None
        if facts.declared is not ABSENT:
            self.polled = False
            self._attributes(owner, facts.declared)
            return
        is_watched, polled = issubclass(type(owner), Watched), self.polled
        attributes, label = objects.own_attributes(owner) or {}, deps.label(owner)
        values, empty = {}, []
        for name, value in attributes.items():
            kind = type(value)
            if name not in facts.named and not issubclass(kind, _WATCHED):
                if is_outside and issubclass(kind, Tensor):
                    deps.unnamed.append((Attribute(owner, name), f"{label}.{name}"))
                continue
            # Only Treadle changes what is private, and says so.
            is_private = name[:1] == "_" or name == "defaults"
            self.polled = not is_private if is_watched else polled
            if issubclass(kind, float | Tensor) or kind is Number:
                self._attributes(owner, [name])  # which may become an input
                continue
            values[name] = value
            if id(kind) in ATOMS:
                continue
            if is_outside:
                deps.add(value, f"{label}.{name}")
            is_container = kind is set or issubclass(kind, WatchedDict)
            if is_container and not value and is_private and "_modules" in attributes:
                empty.append(value)
            else:
                self._push([value], is_outside)
        self.polled = polled
        self._attributes(owner, facts.named.intersection(facts.slots))
        if is_outside and attributes:
            # An attribute of a module would hide its parameter of the same name.
            registered = [name for x in objects.REGISTRIES for name in attributes.get(x, ())]
            names = facts.names_with(registered)
            polled = polled and not is_watched
            make = functools.partial(Attributes, owner, names, values, empty, label, polled)
            fact = deps.ledger.note((Attributes, id(owner)), make, polled)
            if is_watched:
                deps.watched[id(owner)] = fact
                deps.searched_for_good.add(id(owner))
        for name in facts.shared:
            if name not in attributes:
                self.polled = not name.startswith("_")
                label = f"{type(owner).__name__}.{name}"
                self._push([deps.read(ClassAttribute(type(owner), name), label)], True)


class _Class:
    """What unobserved code can get from the instances of a class in Python."""

    def __init__(self, cls: type) -> None:
        bases = objects.bases_of(cls)
        self.named = objects.named_by_treadle(cls)
        self.declared = objects.on_class(cls, "_read_when_called")
        self.slots = objects.slot_names(cls)
        self.is_dataclass = objects.on_class(cls, "__dataclass_fields__") is not ABSENT
        self.is_machinery = _is_machinery(str(cls.__module__))
        self.is_machinery |= issubclass(cls, WatchedDict | WatchedList)
        step = objects.on_class(cls, "__next__")
        self.is_iterator = step is not ABSENT and not is_observed(step)
        theirs = [
            (name, member)
            for base in bases
            if not objects.is_sealed(base) and natives.package_of_class(base) != "treadle"
            for name, member in objects.members_of(base).items()
            if type(name) is str and type(member) is not types.FunctionType
        ]
        #: The special methods that are other objects' and may run unobserved.
        self.borrowed = [x for name, x in theirs if name.startswith("__") and _is_borrowed(x)]
        #: What a subclass of one of Treadle's classes sets for all of its instances.
        self.shared = [name for name, _ in theirs if name in self.named and name[:2] != "__"]
        self._names: dict[tuple[str, ...], frozenset[str]] = {}

    def names_with(self, others: list[str]) -> frozenset[str]:
        if (key := tuple(others)) not in self._names:
            self._names[key] = self.named.union(others)
        return self._names[key]


def _is_borrowed(member: Any) -> bool:
    if type(member) is staticmethod or type(member) is classmethod:
        member = member.__func__
    elif type(member) is property:
        member = member.fget
    if not callable(member) or type(member) is types.FunctionType or isinstance(member, type):
        return False
    found = natives.identify(member)
    return found is None or bool(found[1]) or not (found[0].cls or found[0].is_compiled_method)


def _is_machinery(module: str) -> bool:
    return f"{module}.".startswith(_MACHINERY)
