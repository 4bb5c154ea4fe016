"""Modules that hold other modules or parameters, in a row or by name."""

from __future__ import annotations

import itertools
import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from treadle.core.tensor import Tensor
from treadle.core.watched import WatchedDict
from treadle.ir.types import type_of
from treadle.nn.module import Module
from treadle.nn.parameter import Parameter


class _Row(Module):
    """A module that reads like a list. Adding or removing in the middle numbers it anew."""

    @property
    def _items(self) -> WatchedDict[str, Any]:
        return self._modules

    def _accept(self, item: Any) -> Any:
        if item is not None and not isinstance(item, Module):
            raise TypeError(
                f"{type(self).__name__}: expected a Module, but got {type(item).__name__}."
            )
        return item

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(
                f"{type(self).__name__}: index {index} is out of range for {len(self)} items."
            )
        return list(self._items)[index]

    def _renumber(self, items: list[Any]) -> None:
        self._items.clear()
        self.extend(items)

    def _slice(self, part: slice) -> Self:
        return type(self)().extend(list(self)[part])

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    def __getitem__(self, index: int | slice) -> Any:
        return self._slice(index) if isinstance(index, slice) else self._items[self._name_at(index)]

    def __setitem__(self, index: int, item: Any) -> None:
        self._items[self._name_at(index)] = self._accept(item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __add__(self, other: Iterable[Any]) -> Self:
        return type(self)().extend([*self, *other])

    def __iadd__(self, other: Iterable[Any]) -> Self:
        return self.extend(other)

    def append(self, item: Any) -> Self:
        """Add one item at the end."""
        number = len(self)
        while str(number) in self._items:  # a slice of a Sequential keeps its old numbers
            number += 1
        self._items[str(number)] = self._accept(item)
        return self

    def extend(self, items: Iterable[Any]) -> Self:
        """Add each of `items` at the end."""
        for item in [self._accept(item) for item in items]:
            self.append(item)
        return self

    def insert(self, index: int, item: Any) -> Self:
        """Add one item before `index`."""
        items = list(self)
        items.insert(index, self._accept(item))
        self._renumber(items)
        return self

    def pop(self, index: int | slice) -> Any:
        """Remove what is at `index`, and return it."""
        item = self[index]
        del self[index]
        return item


class Sequential(_Row):
    """Calls its modules in turn, each on the result of the last. A dict gives them names."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            for number, item in enumerate(modules):
                self.add_module(str(number), self._accept(item))

    def __mul__(self, times: int) -> Sequential:
        return Sequential(*list(self) * times)

    __rmul__ = __mul__

    def _slice(self, part: slice) -> Self:
        return type(self)(dict(list(self._modules.items())[part]))

    def forward(self, input: Any) -> Tensor | Any:
        for module in self._modules.values():
            input = module(input)
        return input


class ModuleList(_Row):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.extend(modules)

    def _child_reprs(self) -> Iterator[str]:
        """Neighbours that print alike are shown once."""
        for text, run in itertools.groupby(self._modules, lambda name: repr(self._modules[name])):
            first, *rest = run
            if rest:
                yield f"({first}-{rest[-1]}): {1 + len(rest)} x {text}"
            else:
                yield f"({first}): {text}"


class ParameterList(_Row):
    """A list of parameters. Tensors that are put into it become parameters."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        if values is not None:
            self.extend(values)

    @property
    def _items(self) -> WatchedDict[str, Any]:
        return self._parameters

    def _accept(self, item: Any) -> Parameter | None:
        return _as_parameter(item)

    def extra_repr(self) -> str:
        return _listing(self._items)


class _Table(Module):
    """A module that reads like a dict."""

    def __init__(self, items: Any = None) -> None:
        super().__init__()
        if items is not None:  # a subclass may have an `update` that means something else
            self.update(items)

    @property
    def _items(self) -> WatchedDict[str, Any]:
        return self._modules

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._register(self._items, key, item)

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def keys(self) -> KeysView[str]:
        """The names."""
        return self._items.keys()

    def values(self) -> ValuesView[Any]:
        """What the names stand for."""
        return self._items.values()

    def items(self) -> ItemsView[str, Any]:
        """The pairs of a name and what it stands for."""
        return self._items.items()

    def pop(self, key: str) -> Any:
        """Remove the item of that name, and return it."""
        return self._items.pop(key)

    def clear(self) -> None:
        """Remove all items."""
        self._items.clear()

    def update(self, items: Any) -> None:
        """Add or replace items, from a mapping or from pairs."""
        for key, item in dict(items).items():
            self[key] = item


class ModuleDict(_Table):
    """Modules by name, in the order that they were added."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__(modules)


class ParameterDict(_Table):
    """Parameters by name, in the order that they were added."""

    def __init__(self, parameters: Any = None) -> None:
        super().__init__(parameters)

    @property
    def _items(self) -> WatchedDict[str, Any]:
        return self._parameters

    def __setitem__(self, key: str, item: Any) -> None:
        super().__setitem__(key, _as_parameter(item))

    def get(self, key: str, default: Any = None) -> Any:
        """The item of that name, or else `default`."""
        return self._items.get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        """The item of that name, which is `default` if there was none."""
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        """Remove the last item, and return it with its name."""
        return self._items.popitem()

    def copy(self) -> ParameterDict:
        """Another dict of the same parameters."""
        return ParameterDict(self)

    def __or__(self, other: Any) -> ParameterDict:
        return ParameterDict({**self, **other})

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._items)

    def extra_repr(self) -> str:
        return _listing(self._items)


def _as_parameter(item: Any) -> Parameter | None:
    return item if item is None or isinstance(item, Parameter) else Parameter(item)


def _listing(parameters: Mapping[str, Parameter | None]) -> str:
    lines = (f"({name}): {None if p is None else type_of(p)}" for name, p in parameters.items())
    return "\n".join(lines)
