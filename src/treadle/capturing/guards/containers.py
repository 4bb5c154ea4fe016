"""What the methods of dicts, lists, sets and arrays read and write: often just one item."""

from __future__ import annotations

import collections
import itertools
import types
from typing import Any

import numpy as np

from treadle.capturing.guards import contents, effects, natives, objects
from treadle.capturing.guards.attributes import COMPUTED, Call
from treadle.capturing.guards.contents import item_of
from treadle.capturing.guards.dependencies import ATOMS, Dependencies, parts_of
from treadle.capturing.guards.facts import item_label
from treadle.capturing.guards.handover import Reader, hand_over
from treadle.capturing.guards.natives import Kind
from treadle.capturing.guards.places import Element, Field
from treadle.capturing.guards.values import ABSENT, shown
from treadle.capturing.tracing.shapes import require_exact_sizes
from treadle.ir.symbolic import Symbolic

_DICTS: tuple[dict[Any, Any], ...] = ({}, collections.OrderedDict())
_VIEWS = tuple(type(view) for x in _DICTS for view in (x.values(), x.items()))
_KEYS = tuple(type(x.keys()) for x in _DICTS)
#: The iterators that pass on what others give them, without looking at it.
FORWARDING = (enumerate, zip, reversed, itertools.chain, itertools.islice, itertools.pairwise)
_ITEM_WRITES = ("__setitem__", "__delitem__", "pop", "setdefault")
#: These move the elements of a container, or put their arguments in, and look at neither.
_MOVING = {
    *("append", "appendleft", "insert", "pop", "popleft", "popitem", "clear", "reverse", "rotate"),
    *("copy", "__copy__", "values", "items", "__iter__", "__reversed__", "__getitem__"),
}
_FILLING = ("__init__", "extend", "extendleft", "__iadd__")


def method(deps: Dependencies, cls: type, name: str, args: tuple[Any, ...]) -> Any:
    """A call of a method in C of a dict, list, deque or set. `args` includes keywords' values."""
    container, *rest = args
    if name == "__len__":
        if container in deps and id(container) not in deps.listed:
            measure = len if type(container) is cls else cls.__len__  # type: ignore[attr-defined]
            deps.ask(measure, container, label=f"the length of {deps.label(container)}")
    elif issubclass(cls, dict) and rest and name in (*_ITEM_WRITES, "__getitem__", "get"):
        return _item(deps, container, name, rest[0])
    elif name == "__contains__" and issubclass(cls, dict | set) and len(rest) == 1:
        key = hand_over_key(deps, rest[0])
        if container in deps and id(container) not in deps.listed:
            label = f"whether {deps.label(container)} has {shown(key)}"
            deps.ask(cls.__contains__, container, key, label=label)
    elif cls is list and name == "__getitem__" and len(rest) == 1 and type(rest[0]) is int:
        element = Element(container, rest[0])
        if container not in deps or id(container) in deps.listed:
            return element.read()
        return deps.read(element, f"{deps.label(container)}[{rest[0]}]")
    elif issubclass(cls, dict) and name in ("keys", "__iter__", "__reversed__"):
        _keys(deps, container)
    else:
        _whole(deps, cls, name, container, rest)
    return COMPUTED


def _whole(deps: Dependencies, cls: type, name: str, container: Any, rest: list[Any]) -> None:
    if name not in natives.READING:
        contents.may_change(deps, container)
    is_list = not issubclass(cls, dict | set)
    merges = issubclass(cls, dict) and name in ("update", "__init__", "__or__", "__ior__")
    if name in _MOVING or (is_list and name in ("__setitem__", "__delitem__")):
        if container in deps:
            contents.list_contents(deps, container)
        if name == "__setitem__" and type(rest[0]) is slice:
            iterate(deps, rest[1])
    elif (is_list and name in _FILLING) or (merges and all(type(x) is dict for x in rest)):
        for x in (container, *rest):
            if x is not container or x in deps:
                iterate(deps, x)
                if merges:
                    contents.list_contents(deps, x)
    elif issubclass(cls, set) and name in ("add", "discard", "remove"):
        hand_over(deps, rest, Reader.OPERATOR)
    else:
        hand_over(deps, [container, *rest], Reader.C if name == "sort" else Reader.OPERATOR)


def _keys(deps: Dependencies, mapping: Any) -> None:
    if mapping in deps and id(mapping) not in deps.listed:
        contents.list_members(deps, mapping, deep=False)


def hand_over_key(deps: Dependencies, key: Any) -> Any:
    """It is about to be hashed and compared. Gives the key that a guard has to look up."""
    if type(key) is Symbolic:
        return int(key)
    # A symbol has another hash for Treadle than for the user, and a tuple remembers the first.
    require_exact_sizes(key)
    if id(type(key)) not in ATOMS:
        hand_over(deps, [key], Reader.OPERATOR)
    return key


def _item(deps: Dependencies, mapping: Any, name: str, key: Any) -> Any:
    key = hand_over_key(deps, key)
    value = dict.get(mapping, key, ABSENT)
    fills = value is ABSENT and name == "__getitem__" and _has_factory(mapping)
    if mapping in deps:
        item, label = item_of(deps, mapping, key), item_label(deps.label(mapping), key)
        writes = fills or name in _ITEM_WRITES
        if writes and (value is ABSENT or name in ("pop", "__delitem__")):
            _keys(deps, mapping)
        if id(mapping) not in deps.listed:
            deps.read(item, label)
        if writes:
            deps.may_write(item, label)
            deps.searched.clear()
    if fills:
        factory = Field(mapping, vars(collections.defaultdict)["default_factory"])
        label = f"{deps.label(mapping)}.default_factory"
        function = deps.read(factory, label) if mapping in deps else factory.read()
        return COMPUTED if function is None else Call(function, ())
    return COMPUTED if value is ABSENT else value


def _has_factory(mapping: Any) -> bool:
    return objects.on_class(type(mapping), "__missing__") is collections.defaultdict.__missing__


def array_method(deps: Dependencies, name: str, args: tuple[Any, ...]) -> bool:
    """Guard a call that reads only the length or one number of a NumPy array, if it is that."""
    array = args[0]
    if type(array) is not np.ndarray or array not in deps:
        return False
    label = deps.label(array)
    if name == "__len__":
        deps.ask(objects.array_type, array, label=label)
        return True
    if name != "__getitem__" or array.dtype.kind not in "biufc" or deps.journal.places:
        return False
    index = args[1] if type(args[1]) is tuple else args[1:]
    if len(index) != array.ndim or not all(
        type(i) is int and -size <= i < size for i, size in zip(index, array.shape, strict=True)
    ):
        return False
    deps.ask(np.ndarray.__getitem__, array, index, label=f"{label}{list(index)}")
    return True


def iterate(deps: Dependencies, value: Any) -> None:
    """`value` is about to be looped over, by code that does not look at its elements."""
    cls = deps.class_of(value)
    if id(cls) in ATOMS:
        return
    start = objects.on_class(cls, "__iter__")
    if contents.is_observed(start):
        # What it returns is an iterator, which the loop will advance.
        deps.handed[id(value)] = value
        deps.iterates = True
        return
    kind = deps.kind(cls)
    if type(start) is not types.WrapperDescriptorType or kind is Kind.WEAK:
        hand_over(deps, [value], Reader.OPERATOR)
    elif kind is Kind.DICT:
        _keys(deps, value)
    elif kind is Kind.COLLECTION:
        if value in deps:
            contents.list_contents(deps, value)
    elif cls in _KEYS or cls is types.MappingProxyType:
        iterate(deps, parts_of(value)[0])
    elif cls in _VIEWS:
        if deps.kind(type(mapping := parts_of(value)[0])) is Kind.DICT and mapping in deps:
            contents.list_contents(deps, mapping)
    elif kind is Kind.ITERATOR:
        advance(deps, value)
    elif not issubclass(cls, tuple | frozenset):
        hand_over(deps, [value], Reader.OPERATOR)


def advance(deps: Dependencies, iterator: Any) -> None:
    """`iterator` is about to give its next item. What it runs over has been guarded."""
    cls = type(iterator)
    if cls is list or cls is tuple or id(cls) in ATOMS:  # Python 3.15 makes no iterator for these
        return
    if contents.is_observed(objects.on_class(deps.class_of(iterator), "__next__")):
        return
    if deps.kind(cls) is not Kind.ITERATOR:
        hand_over(deps, [iterator], Reader.C)
    elif iterator in deps:
        deps.refuse(effects.ITERATOR)
    elif cls in FORWARDING:
        for part in parts_of(iterator):
            for inner in part if type(part) is tuple and cls is zip else [part]:
                if deps.kind(type(inner)) is Kind.ITERATOR and inner not in deps:
                    advance(deps, inner)
    elif cls is not types.GeneratorType:
        deps.runs_unobserved = True
