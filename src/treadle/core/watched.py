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


def _announced(method: Callable[..., Any]) -> Any:
    def change(self: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        finally:
            epoch.bump()

    return change


class _Attributes(dict[str, Any]):
    """The `__dict__` of a watched object, for the changes that are made to it directly."""

    __slots__ = ()  # a captured call lists the values of many of these, and that makes it quicker

    __setitem__ = _announced(dict.__setitem__)
    __delitem__ = _announced(dict.__delitem__)
    __ior__ = _announced(dict.__ior__)
    clear = _announced(dict.clear)
    pop = _announced(dict.pop)
    popitem = _announced(dict.popitem)
    setdefault = _announced(dict.setdefault)
    update = _announced(dict.update)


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

    __setitem__ = _announced(list.__setitem__)
    __delitem__ = _announced(list.__delitem__)
    __iadd__ = _announced(list.__iadd__)
    __imul__ = _announced(list.__imul__)
    append = _announced(list.append)
    clear = _announced(list.clear)
    extend = _announced(list.extend)
    insert = _announced(list.insert)
    pop = _announced(list.pop)
    remove = _announced(list.remove)
    reverse = _announced(list.reverse)
    sort = _announced(list.sort)
