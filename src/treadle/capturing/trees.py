"""Values nested in tuples, lists, dicts and dataclasses."""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from treadle.capturing.guards.objects import own_attributes
from treadle.capturing.guards.places import Attribute
from treadle.capturing.guards.values import ABSENT, PLAIN, is_plain, same
from treadle.capturing.writer import Code
from treadle.core.watched import Watched

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)


class Branch(NamedTuple):
    """A container without its contents."""

    kind: type
    #: The keys of a dict, the fields of a dataclass, or the positions of a sequence.
    keys: tuple[Any, ...]
    #: The `default_factory` of a defaultdict.
    factory: Any = None

    @property
    def is_sequence(self) -> bool:
        return issubclass(self.kind, tuple | list)

    def step(self, key: Any) -> str:
        """How Python spells the way to a child."""
        if self.is_sequence or issubclass(self.kind, dict):
            return f"[{key!r}]" if is_plain(key) else "[...]"
        return f".{key}"

    def build(self, *children: Any) -> Any:
        kind, named = self.kind, zip(self.keys, children, strict=True)
        if self.is_sequence:
            return kind(*children) if hasattr(kind, "_fields") else kind(children)
        if issubclass(kind, dict):
            return kind(self.factory, named) if kind is collections.defaultdict else kind(named)
        # Not through __init__, since __post_init__ has had its effect already.
        instance = object.__new__(kind)
        for name, child in named:
            object.__setattr__(instance, name, child)
        return instance

    def expression(self, code: Code, children: Sequence[str]) -> str:
        """`build`, as code."""
        if self.kind is tuple:
            return code.tuple(children)
        if self.kind is list:
            return f"[{', '.join(children)}]"
        if self.kind is dict:
            items = (f"{code(key)}: {x}" for key, x in zip(self.keys, children, strict=True))
            return f"{{{', '.join(items)}}}"
        return f"{code(self.build)}({', '.join(children)})"

    def unpacking(self, code: Code, name: str, children: Sequence[str]) -> tuple[str, str]:
        """A test that the variable `name` is such a branch, and a line that takes it apart."""
        test, contents = f"type({name}) is {code(self.kind)}", name
        if self.kind is dict and all(type(key) is str for key in self.keys):
            test += f" and tuple({name}) == {code(self.keys)}" if self.keys else f" and not {name}"
            contents += ".values()"
        elif not self.is_sequence:
            test, contents = f"{code(self.fits)}({name})", f"{code(split)}({name})[1]"
        return test, f"{code.tuple(children)} = {contents}"

    def fits(self, value: object) -> bool:
        parts = split(value)
        return parts is not None and same(parts[0], self)


def split(value: Any) -> tuple[Branch, list[Any]] | None:
    """The branch and the children of `value`, or None for a leaf."""
    kind = type(value)
    if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return Branch(kind, tuple(range(len(value)))), list(value)
    if kind in _MAPPINGS:
        factory = getattr(value, "default_factory", None)
        return Branch(kind, tuple(value), factory), list(value.values())
    if dataclasses.is_dataclass(kind) and not issubclass(kind, (Watched, dict, *PLAIN)):
        fields = [field.name for field in dataclasses.fields(kind)]
        names = dict.fromkeys([*fields, *(own_attributes(value) or ())])
        found = {name: x for name in names if (x := Attribute(value, name).read()) is not ABSENT}
        return Branch(kind, tuple(found)), [*found.values()]
    return None


def leaves(value: Any) -> Iterator[Any]:
    if (parts := split(value)) is None:
        yield value
    else:
        for child in parts[1]:
            yield from leaves(child)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each leaf; the very object if that changes none."""
    parts = split(value)
    if parts is None:
        return function(value)
    branch, children = parts
    new = [mapped(function, child) for child in children]
    return value if all(map(operator.is_, new, children)) else branch.build(*new)
