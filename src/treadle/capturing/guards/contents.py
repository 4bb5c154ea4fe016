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
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np

from treadle.capturing.guards import effects, natives, objects
from treadle.capturing.guards.dependencies import ATOMS, Dependencies, memory_of, parts_of
from treadle.capturing.guards.facts import Lacks, Members, listed
from treadle.capturing.guards.natives import Kind
from treadle.capturing.guards.origin import Origin, is_standard, origin_of, responsible
from treadle.capturing.guards.places import Attribute, ClassAttribute, Element, Item, PrivateItem
from treadle.capturing.guards.values import ABSENT, is_plain
from treadle.capturing.guards.writes import Contents, Memory
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched, WatchedDict, WatchedList

#: Larger containers get one fact, and not one for each item.
_ITEMIZED = 64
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


def search_again(deps: Dependencies, container: Any) -> None:
    """Treadle has added to a container that it was handed."""
    deps.searched.clear()
    hand_over(deps, [container], Reader.TREADLE)


def list_contents(
    deps: Dependencies, container: Any, polled: bool = True, with_numbers: bool = True
) -> tuple[Any, ...]:
    """Guard which objects a dict, list, deque or set holds, and give those."""
    members, values = listed(container)
    is_dict = issubclass(type(container), dict)
    found = members + values if is_dict else members
    if container not in deps or id(container) in deps.listed:
        return found
    is_watched = issubclass(type(container), WatchedDict | WatchedList)
    # Treadle's own code reads the numbers of a parameter group at run time.
    live: Any = container.live if is_watched and is_dict and not with_numbers else ()
    if polled and not live and not is_watched:
        deps.listed.add(id(container))
    label = deps.label(container)
    is_itemized = len(members) <= _ITEMIZED and (is_dict or issubclass(type(container), list))
    if not live:
        list_members(deps, container, not is_itemized, polled)
    if not (is_itemized or live):
        for value in found:
            if id(type(value)) not in ATOMS:
                deps.add(value, f"{label}[...]")
    elif not is_dict:
        for index in range(len(members)):
            deps.read(Element(container, index), f"{label}[{index}]", polled)
    else:
        for key in members:
            if key not in live:
                deps.read(item_of(deps, container, key), item_label(label, key), polled)
            elif live[key].switches:
                deps.ask(_is_set, container, key, label=item_label(label, key))
    return found


def list_members(deps: Dependencies, container: Any, deep: bool, polled: bool = True) -> None:
    """Guard the keys of a dict, or the length of a list."""
    label = deps.label(container)
    polled = polled and not issubclass(type(container), WatchedDict | WatchedList)
    make = functools.partial(Members, container, label, deps.source(), polled, deep)
    fact = deps.ledger.note((Members, id(container), deep), make, polled)
    fact.is_internal = deps.frame is None
    for key in fact.members if fact.is_dict else ():
        if type(key) is not str:
            deps.add(key, f"a key of {label}")


def _is_set(group: dict[str, Any], key: str) -> bool:
    return bool(group[key])


def item_of(deps: Dependencies, mapping: Any, key: Any) -> Item:
    return (PrivateItem if id(mapping) in deps.private else Item)(mapping, key)


def item_label(label: str, key: Any) -> str:
    owner, _, last = label.rpartition(".")
    if owner and last in (*objects.REGISTRIES, "__dict__"):
        return f"{owner}.{key}"
    return f"{label}[{key!r}]" if is_plain(key) else f"{label}[...]"


def may_change(deps: Dependencies, container: Any) -> None:
    """The instruction that is about to run may change the contents of a container."""
    if container in deps:
        list_contents(deps, container)
        deps.may_write(Contents(container), deps.label(container))
        deps.searched.clear()


def cache_of(deps: Dependencies, function: Any) -> tuple[dict[Any, Any], Any, object]:
    """The entries of a `functools.lru_cache`, its function, and what marks keywords in a key."""
    parts = gc.get_referents(function)
    mark = max(i for i, x in enumerate(parts) if type(x) is object)
    entries, wrapped = parts[mark - 2 : mark]
    if type(entries) is not dict:
        raise TypeError("the cache is laid out in an unknown way")
    if function in deps:
        deps.private.add(id(entries))
        deps.add(entries, f"the cache of {deps.label(function)}")
        deps.add(wrapped, deps.label(function))
    return entries, wrapped, parts[mark]


def target_of(deps: Dependencies, weak: Any) -> Any:
    """What a weak reference or proxy refers to, or None."""
    target = _target(weak)
    if weak in deps:
        deps.ask(_is_alive, weak, label=deps.label(weak))
        deps.add(target, deps.label(weak))
    return target


def _target(weak: Any) -> Any:
    if issubclass(type(weak), weakref.ref):
        return weakref.ref.__call__(weak)
    try:
        return weak.__repr__.__self__  # a bound method is the one way from a proxy to its object
    except ReferenceError:
        return None


def _is_alive(weak: Any) -> bool:
    return _target(weak) is not None


def decimal_settings() -> tuple[Any, ...]:
    c = decimal.getcontext()
    return c.prec, c.rounding, c.Emin, c.Emax, c.capitals, c.clamp, tuple(c.traps.values())


def meet_unknown(deps: Dependencies, package: str, does: str) -> None:
    """The function uses C code of which nothing is known."""
    frame = responsible(deps.frame)
    by_user = frame is None or origin_of(frame.f_code, frame.f_globals) is Origin.USER
    if by_user and (package == "ctypes" or not is_standard(package)):
        # It may have effects, and a trace can run the function more than once.
        deps.refuse(effects.in_extension(package))
    deps.give_up(does)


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
                if id(value) not in seen and id(value) not in deps.watched:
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
        self.pending += [(x, *state) for x in values if id(type(x)) not in ATOMS]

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
        self.reader = Reader.TREADLE
        deps.frame = None
        if facts.declared is not ABSENT:
            self.polled = False
            self._attributes(owner, facts.declared)
            return
        is_watched, polled = issubclass(type(owner), Watched), self.polled
        attributes = objects.own_attributes(owner) or {}
        if is_outside and attributes:
            # An attribute of a module would hide its parameter of the same name.
            registered = [name for x in objects.REGISTRIES for name in attributes.get(x, ())]
            names = facts.named.union(registered) if registered else facts.named
            make = functools.partial(
                Lacks, owner, names, deps.label(owner), polled and not is_watched
            )
            deps.ledger.note((Lacks, id(owner)), make)
        if is_outside and is_watched:
            deps.watched.add(id(owner))
        for name in [*attributes, *facts.slots]:
            value = attributes.get(name)
            if name in facts.named or issubclass(type(value), Watched | WatchedDict | WatchedList):
                # Only Treadle changes what is private, and says so.
                is_private = name.startswith("_") or name == "defaults"
                self.polled = not is_private if is_watched else polled
                self._attributes(owner, [name])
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


def _is_borrowed(member: Any) -> bool:
    if type(member) is staticmethod or type(member) is classmethod:
        member = member.__func__
    elif type(member) is property:
        member = member.fget
    if not callable(member) or type(member) is types.FunctionType or isinstance(member, type):
        return False
    found = natives.identify(member)
    return found is None or bool(found[1]) or not (found[0].cls or found[0].is_compiled_method)


def own_dict(deps: Dependencies, owner: Any) -> dict[str, Any] | None:
    """The `__dict__` of an instance, which is from outside if the instance is."""
    attributes = objects.own_attributes(owner)
    if attributes is not None and owner in deps:
        label = f"{deps.label(owner)}.__dict__"
        deps.ask(objects.own_attributes, owner, label=label)
        deps.add(attributes, label)
    return attributes


def _is_machinery(module: str) -> bool:
    return f"{module}.".startswith(_MACHINERY)


def is_observed(function: Any) -> bool:
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is not types.FunctionType:
        return False
    return origin_of(function.__code__, function.__globals__) is not Origin.TREADLE
