"""Take the facts about all that a container holds, or an object that is written in C."""

from __future__ import annotations

import collections
import contextvars
import functools
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

import numpy as np

from treadle.capturing.guards import effects, objects
from treadle.capturing.guards.facts import Members, Probe, Untouched
from treadle.capturing.guards.places import Element, Item, Place
from treadle.capturing.guards.values import is_plain
from treadle.capturing.guards.walk import ANYTHING, NOTHING, At, Walk
from treadle.core.watched import WatchedDict, WatchedList

CONTAINERS = (dict, list, tuple, set, collections.deque)
#: Larger containers get one fact, and not one for each item.
_ITEMIZED = 64


def follow_contents(walk: Walk, value: Any, at: At) -> None:
    """All of `value` but its attributes."""
    kind = type(value)
    if issubclass(kind, CONTAINERS):
        _container(walk, value, at)
    elif kind is MethodType:
        _method(walk, value, at)
    elif kind is BuiltinMethodType and not isinstance(value.__self__, ModuleType):
        walk.push(value.__self__, ANYTHING, at)
    elif kind in objects.PARTS:
        walk.push(objects.PARTS[kind](value), ANYTHING, at)
    elif issubclass(kind, objects.BUFFERS):
        probe = walk.probe(value, objects.array_values, at)
        probe.restore = functools.partial(objects.restore_array, value)
        if isinstance(value, np.ndarray) and value.dtype == object:
            walk.push(tuple(value.flat), ANYTHING, at)
    elif kind is contextvars.ContextVar:
        walk.push(walk.probe(value, objects.context_value, at).answer, ANYTHING, at)
    elif issubclass(kind, objects.host_generators()):
        ask, restore = objects.generator_state, objects.restore_generator
        _untouched(walk, value, at, effects.RANDOM, ask, functools.partial(restore, value))
    elif objects.is_opaque_iterator(kind):
        _untouched(walk, value, at, effects.ITERATOR, objects.progress, None)


def _untouched(
    walk: Walk, value: object, at: At, effect: effects.Effect, ask: Any, restore: Any
) -> None:
    state = functools.partial(ask, value)
    walk.ledger.note((ask, id(value)), lambda: Untouched(effect, state, at.source, restore))


def _method(walk: Walk, method: Any, at: At) -> None:
    function = method.__func__
    walk.push(function, NOTHING, at)
    if objects.is_read(function) and function.__code__.co_argcount:
        walk.push(method.__self__, NOTHING, at._replace(label="self"))  # followed when it runs
    else:
        walk.push(method.__self__, ANYTHING, at)


def _container(walk: Walk, container: Any, at: At) -> None:
    is_dict = isinstance(container, dict)
    live = container.live if isinstance(container, WatchedDict) else {}
    is_small = isinstance(container, dict | list) and len(container) <= _ITEMIZED
    itemized = is_small or bool(live)
    polled = at.polled and not isinstance(container, WatchedDict | WatchedList)
    if not isinstance(container, tuple) and not (live and at.source is None):
        make = functools.partial(Members, container, at.label, at.source, polled, not itemized)
        walk.ledger.note((Members, id(container)), make, polled)
    for key, value in list(container.items() if is_dict else enumerate(container)):
        if not itemized and type(value) in (int, float, str):
            continue
        inner = _at_item(at, key)
        walk.push(key, ANYTHING, inner)
        if key in live and at.source is None:
            if live[key].switches:
                _switch(walk, Item(container, key), inner)
        elif itemized:
            walk.place((Item if is_dict else Element)(container, key), ANYTHING, inner)
        else:
            walk.push(value, ANYTHING, inner)


def _at_item(at: At, key: Any) -> At:
    owner, _, last = at.label.rpartition(".")
    if owner and last in objects.REGISTRIES:
        return at._replace(label=f"{owner}.{key}")
    return at.then(f"[{key!r}]" if is_plain(key) else "[...]")


def _switch(walk: Walk, place: Place, at: At) -> None:
    """Of a number that a replay reads at run time, only whether it is zero counts."""
    make = functools.partial(Probe, lambda: bool(place.read()), at.label, None, False)
    walk.ledger.note((bool, place.identity), make)
