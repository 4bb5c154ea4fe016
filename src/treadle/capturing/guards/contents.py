"""Guard what a container, a cache or a weak reference holds."""

from __future__ import annotations

import decimal
import functools
import gc
import types
import weakref
from typing import Any

from treadle.capturing.guards import effects, objects
from treadle.capturing.guards.dependencies import ATOMS, Dependencies
from treadle.capturing.guards.facts import ITEMIZED, Members, item_label, listed
from treadle.capturing.guards.origin import Origin, is_standard, origin_of, responsible
from treadle.capturing.guards.places import (
    Element,
    Item,
    PrivateItem,
)
from treadle.capturing.guards.writes import Contents
from treadle.core.watched import WatchedDict, WatchedList


def list_contents(
    deps: Dependencies, container: Any, polled: bool = True, with_numbers: bool = True
) -> tuple[Any, ...]:
    """Guard which objects a dict, list, deque or set holds, and give those."""
    members, values = listed(container)
    is_dict = issubclass(type(container), dict)
    found = members + values if is_dict else members
    if container not in deps or id(container) in deps.listed or id(container) in deps.watched:
        return found
    is_watched = issubclass(type(container), WatchedDict | WatchedList)
    # Treadle's own code reads the numbers of a parameter group at run time.
    live: Any = container.live if is_watched and is_dict and not with_numbers else ()
    if polled and not live and not is_watched:
        deps.listed.add(id(container))
    label = deps.label(container)
    # A float gets a fact of its own, so that it can become an input.
    has_floats = is_watched and any(isinstance(x, float) for x in values)
    if is_watched and not has_floats and not getattr(container, "live", None):
        deps.watched[id(container)] = list_members(deps, container, True)
        for key, value in zip(members if is_dict else range(len(values)), values, strict=True):
            deps.add(value, item_label(label, key))
        return found
    is_itemized = len(members) <= ITEMIZED and (is_dict or issubclass(type(container), list))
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


def list_members(deps: Dependencies, container: Any, deep: bool, polled: bool = True) -> Members:
    """Guard the keys of a dict, or the length of a list."""
    label = deps.label(container)
    polled = polled and not issubclass(type(container), WatchedDict | WatchedList)
    make = functools.partial(Members, container, label, deps.source(), polled, deep)
    fact = deps.ledger.note((Members, id(container), deep), make, polled)
    fact.is_internal = deps.frame is None
    for key in fact.members if fact.is_dict else ():
        if type(key) is not str:
            deps.add(key, f"a key of {label}")
    return fact


def _is_set(group: dict[str, Any], key: str) -> bool:
    return bool(group[key])


def item_of(deps: Dependencies, mapping: Any, key: Any) -> Item:
    return (PrivateItem if id(mapping) in deps.private else Item)(mapping, key)


def list_rates(deps: Dependencies, owner: object) -> None:
    """An optimizer or its scheduler may give out the numbers that a step reads at run time."""
    attributes = objects.own_attributes(owner) or {}
    attributes = objects.own_attributes(attributes.get("optimizer")) or attributes
    for group in attributes.get("param_groups", ()) if owner in deps else ():
        deps.add(group, "a parameter group")
        list_contents(deps, group)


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


def own_dict(deps: Dependencies, owner: Any) -> dict[str, Any] | None:
    """The `__dict__` of an instance, which is from outside if the instance is."""
    attributes = objects.own_attributes(owner)
    if attributes is not None and owner in deps:
        label = f"{deps.label(owner)}.__dict__"
        deps.ask(objects.own_attributes, owner, label=label)
        deps.add(attributes, label)
    return attributes


def is_observed(function: Any) -> bool:
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is not types.FunctionType:
        return False
    return origin_of(function.__code__, function.__globals__) is not Origin.TREADLE
