"""Look up an attribute as Python is about to, and guard each step of the way."""

from __future__ import annotations

import _thread
import types
from typing import Any, NamedTuple

from treadle.capturing.guards import contents, interpreter, natives, objects
from treadle.capturing.guards.dependencies import Dependencies, parts_of
from treadle.capturing.guards.handover import Reader, hand_over
from treadle.capturing.guards.natives import Kind
from treadle.capturing.guards.places import Attribute, ClassAttribute, Field, Item, Place
from treadle.capturing.guards.values import ABSENT, is_plain, same
from treadle.core.tensor import Tensor

#: A value that only running the code will show. Where it comes from has been guarded.
COMPUTED: Any = object()

_BINDING = (
    *(types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, classmethod, staticmethod, types.MethodType),
)


class Call(NamedTuple):
    """The lookup goes on in this call."""

    function: Any
    arguments: tuple[Any, ...]


def on_class(deps: Dependencies, cls: type, name: str) -> Any:
    """What `cls` defines or inherits under `name`."""
    if objects.is_sealed(cls):
        return objects.on_class(cls, name)
    if cls not in deps:  # it may inherit from one that is from outside
        if name in (members := objects.members_of(cls)):
            return members[name]
        found = (on_class(deps, base, name) for base in objects.bases_of(cls)[1:])
        return next((x for x in found if x is not ABSENT), ABSENT)
    if (known := deps.ledger.get((ClassAttribute, id(cls), name))) and not deps.journal.places:
        deps.ledger.noted.append(known)
        return objects.on_class(cls, name)
    return deps.read(ClassAttribute(cls, name), f"{deps.label(cls)}.{name}")


def load(deps: Dependencies, owner: Any, name: str, lookup: type) -> Any:
    """What `lookup.__getattribute__` finds: a value, ABSENT, COMPUTED or a `Call`."""
    if lookup is type:
        return _of_class(deps, owner, name)
    if lookup is super:
        return _of_super(deps, owner, name)
    if lookup is types.MethodType:
        found = _of_instance(deps, owner, name)
        return Call(getattr, (owner.__func__, name)) if found is ABSENT else found
    if lookup is types.ModuleType:
        found = _of_instance(deps, owner, name)
        if found is ABSENT and (hook := _own(deps, owner, "__getattr__")) is not ABSENT:
            return Call(hook, (name,))
        return found
    if deps.kind(lookup) is Kind.WEAK and not interpreter.has_generic_lookup(lookup):
        return Call(getattr, (contents.target_of(deps, owner), name))
    if lookup is object or lookup is _thread._local or interpreter.has_generic_lookup(lookup):
        if lookup is types.FrameType:
            deps.give_up("looks into a frame")
        return _of_instance(deps, owner, name)
    if lookup is types.GenericAlias and not name.startswith("__"):
        return Call(getattr, (owner.__origin__, name))
    return _asked_again(deps, owner, name, lookup)


def _of_instance(deps: Dependencies, owner: Any, name: str) -> Any:
    cls = type(owner)
    shared = on_class(deps, cls, name)
    if shared is not ABSENT and _takes_precedence(shared):
        return bind(deps, shared, owner, cls)
    if (own := _own(deps, owner, name)) is not ABSENT:
        return own
    if name == "__dict__" and issubclass(cls, _thread._local):
        return contents.own_dict(deps, owner)
    return shared if shared is ABSENT else bind(deps, shared, owner, cls)


def _takes_precedence(shared: Any) -> bool:
    cls = type(shared)
    if cls is types.FunctionType or objects.on_class(cls, "__get__") is ABSENT:
        return False
    return any(objects.on_class(cls, name) is not ABSENT for name in ("__set__", "__delete__"))


def _own_place(deps: Dependencies, owner: Any, name: str) -> Place | None:
    """Where the instance would keep the attribute, if that is outside the function."""
    attributes = objects.own_attributes(owner)
    if attributes is None:
        return None
    if issubclass(type(owner), types.ModuleType):
        return Item(attributes, name)
    if owner in deps:
        return Attribute(owner, name)
    return Item(attributes, name) if attributes in deps else None


def _own(deps: Dependencies, owner: Any, name: str) -> Any:
    if issubclass(type(owner), type):
        shared = on_class(deps, owner, name)
        return shared if name in objects.members_of(owner) else ABSENT
    if place := _own_place(deps, owner, name):
        return deps.read(place, f"{deps.label(owner)}.{name}")
    if type(owner) is Tensor and deps.on_tensor_attribute:
        deps.on_tensor_attribute(owner)
    return dict.get(objects.own_attributes(owner) or {}, name, ABSENT)


def _of_class(deps: Dependencies, cls: type, name: str) -> Any:
    deps.methods(cls)
    meta = on_class(deps, type(cls), name)
    if meta is not ABSENT and _takes_precedence(meta):
        return bind(deps, meta, cls, type(cls))
    if (shared := on_class(deps, cls, name)) is not ABSENT:
        return bind(deps, shared, None, cls)
    return meta if meta is ABSENT else bind(deps, meta, cls, type(cls))


def _of_super(deps: Dependencies, proxy: Any, name: str) -> Any:
    return after(deps, proxy.__thisclass__, proxy.__self__, name)


def after(deps: Dependencies, start: type, owner: Any, name: str) -> Any:
    """`super(start, owner).name`"""
    is_class = issubclass(type(owner), type) and any(x is start for x in objects.bases_of(owner))
    cls = owner if is_class else deps.class_of(owner)
    deps.methods(cls)
    bases = objects.bases_of(cls)
    position = next(i for i, base in enumerate(bases) if base is start)
    for base in bases[position + 1 :]:
        shared = on_class(deps, base, name)
        if name in objects.members_of(base):
            return bind(deps, shared, None if is_class else owner, cls)
    return ABSENT


def bind(deps: Dependencies, shared: Any, owner: Any, cls: type) -> Any:
    """What comes of an attribute of `cls`, for `owner` or (with None) for the class itself."""
    kind = type(shared)
    if kind in _BINDING and kind is not classmethod:
        return COMPUTED
    getter = objects.on_class(deps.class_of(shared), "__get__")
    if getter is ABSENT:
        return shared
    if type(getter) is not types.WrapperDescriptorType:
        return Call(getter, (shared, owner, cls))
    native = getter.__objclass__
    if owner is None or native in _BINDING or deps.kind(native) is Kind.CACHE:
        return COMPUTED
    if native is property:
        return Call(vars(property)["fget"].__get__(shared), (owner,))
    if objects.on_class(kind, "__set__") is ABSENT and callable(shared):
        return COMPUTED  # a method of some other make, which is judged when it is called
    return _field(deps, shared, owner)


def _is_slot(descriptor: Any, owner: Any) -> bool:
    if type(descriptor) is not types.MemberDescriptorType:
        return False
    is_visible = objects.on_class(type(owner), descriptor.__name__) is descriptor
    return is_visible and "__slots__" in objects.members_of(descriptor.__objclass__)


def _field(deps: Dependencies, descriptor: Any, owner: Any) -> Any:
    """An attribute that C code reads from the object. A guard can ask for it again."""
    name = getattr(descriptor, "__name__", None) or getattr(descriptor, "name", "a field")
    cls, label = type(owner), f"{deps.label(owner)}.{name}"
    if name == "__class__":
        return cls
    if name == "__dict__" and issubclass(cls, type):
        (members,) = parts_of(proxy := objects.members_of(owner))
        if owner in deps:
            deps.private.add(id(members))
            deps.add(members, label)
        return proxy
    if name == "__dict__":
        if cls is Tensor and deps.on_tensor_attribute:
            deps.on_tensor_attribute(owner)
        return contents.own_dict(deps, owner)
    if issubclass(cls, Tensor) and name in Tensor.__slots__:
        return COMPUTED
    if _is_slot(descriptor, owner):
        place = Attribute(owner, name)
        return deps.read(place, label) if owner in deps else place.read()
    kind, field = deps.kind(cls), Field(owner, descriptor)
    if issubclass(cls, tuple):
        return field.read()
    if owner not in deps or kind is Kind.VALUE:
        return COMPUTED
    value = field.read()
    is_stable = same(value, field.read())
    if is_stable and (kind is not Kind.UNKNOWN or cls is types.CellType or is_plain(value)):
        return deps.read(field, label)
    hand_over(deps, [owner], Reader.C)
    if kind not in (Kind.BUFFER, Kind.HOLDER):
        deps.give_up(f"reads {label}")
    return COMPUTED


def _asked_again(deps: Dependencies, owner: Any, name: str, lookup: type) -> Any:
    """For a class in C that has a lookup of its own."""
    if deps.kind(lookup) is Kind.HOLDER or owner not in deps:
        return COMPUTED
    label = f"{deps.label(owner)}.{name}"
    if is_plain(getattr(owner, name, ABSENT)):
        return deps.ask(getattr, owner, name, label=label)
    contents.meet_unknown(deps, natives.package_of_class(lookup), f"reads {label}")
    return COMPUTED


def store(deps: Dependencies, owner: Any, name: str, values: tuple[Any, ...]) -> Call | None:
    """What `object.__setattr__` or `type.__setattr__` does; with no values, `__delattr__`."""
    shared = on_class(deps, deps.class_of(owner), name)
    if objects.on_class(type(shared), "__set__" if values else "__delete__") is not ABSENT:
        return store_through(deps, shared, owner, values)
    is_class = issubclass(type(owner), type) and owner in deps
    if place := ClassAttribute(owner, name) if is_class else _own_place(deps, owner, name):
        write(deps, place, f"{deps.label(owner)}.{name}")
    return None


def store_through(
    deps: Dependencies, descriptor: Any, owner: Any, values: tuple[Any, ...]
) -> Call | None:
    setter = objects.on_class(deps.class_of(descriptor), "__set__" if values else "__delete__")
    if type(setter) is not types.WrapperDescriptorType:
        return Call(setter, (descriptor, owner, *values))
    if setter.__objclass__ is property:
        function = vars(property)["fset" if values else "fdel"].__get__(descriptor)
        return function and Call(function, (owner, *values))
    if owner not in deps:
        return None
    name = getattr(descriptor, "__name__", "a field")
    if deps.kind(type(owner)) is Kind.UNKNOWN and type(owner) is not types.CellType:
        hand_over(deps, [owner], Reader.C)
    else:
        place = Attribute(owner, name) if _is_slot(descriptor, owner) else Field(owner, descriptor)
        write(deps, place, f"{deps.label(owner)}.{name}")
    return None


def write(deps: Dependencies, place: Place, label: str) -> None:
    """The function may put the old value back, so it depends on that."""
    deps.read(place, label)
    deps.may_write(place, label)
