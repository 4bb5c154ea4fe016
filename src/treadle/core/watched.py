"""Objects and containers that bump the epoch when they change, so that nobody has to poll them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

from treadle.core import epoch
from treadle.core.mode import mode

_ABSENT = object()


def changing(owner: object, key: object) -> None:
    """Call this before the attribute or item `key` of `owner` changes."""
    if mode.trace is not None:
        mode.trace.setting(owner, key)


def _reporting(method: Callable[..., Any]) -> Any:
    def change(self: object, /, *args: Any, **kwargs: Any) -> Any:
        changing(self, None)
        try:
            return method(self, *args, **kwargs)
        finally:
            epoch.bump()

    return change


class _Attributes(dict[str, Any]):
    """The `__dict__` of a watched object, for the changes that are made to it directly."""

    __slots__ = ()  # a captured call lists the values of many of these, and that makes it quicker

    __setitem__ = _reporting(dict.__setitem__)
    __delitem__ = _reporting(dict.__delitem__)
    __ior__ = _reporting(dict.__ior__)
    clear = _reporting(dict.clear)
    pop = _reporting(dict.pop)
    popitem = _reporting(dict.popitem)
    setdefault = _reporting(dict.setdefault)
    update = _reporting(dict.update)


class Watched:
    """An object whose attributes are watched. Setting one to the object that it is does nothing."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        watched = super().__new__(cls)
        object.__setattr__(watched, "__dict__", _Attributes())
        return watched

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get(name, _ABSENT) is not value:
            changing(self, name)
            super().__setattr__(name, value)
            epoch.bump()

    def __delattr__(self, name: str) -> None:
        changing(self, name)
        super().__delattr__(name)
        epoch.bump()


class WatchedDict[K, V](dict[K, V]):
    """A dict whose items are watched. Every change goes through `__setitem__` or `__delitem__`."""

    #: The keys whose values reach a replay through a tensor, and so change without a new epoch.
    #: Where an entry `switches`, a change from or to zero does bump it.
    live: Mapping[Any, Any] = MappingProxyType({})

    def __setitem__(self, key: K, value: V) -> None:
        if self.get(key, _ABSENT) is not value:
            changing(self, key)
            super().__setitem__(key, value)
            epoch.bump()

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: K, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __delitem__(self, key: K) -> None:
        changing(self, key)
        super().__delitem__(key)
        epoch.bump()

    def pop(self, key: K, /, *default: Any) -> Any:
        if key not in self:
            return super().pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[K, V]:
        if not self:
            raise KeyError("popitem(): the dict is empty.")
        key = next(reversed(self))
        return key, self.pop(key)

    def clear(self) -> None:
        for key in list(self):
            del self[key]


class WatchedList[V](list[V]):
    """A list whose items are watched."""

    __setitem__ = _reporting(list.__setitem__)
    __delitem__ = _reporting(list.__delitem__)
    __iadd__ = _reporting(list.__iadd__)
    __imul__ = _reporting(list.__imul__)
    append = _reporting(list.append)
    clear = _reporting(list.clear)
    extend = _reporting(list.extend)
    insert = _reporting(list.insert)
    pop = _reporting(list.pop)
    remove = _reporting(list.remove)
    reverse = _reporting(list.reverse)
    sort = _reporting(list.sort)
