"""Write a Python function line by line."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, final

from treadle.capturing.weak import is_held_weakly

# Inside the package, so that generated frames never pass for the user's.
_FILE = os.path.join(os.path.dirname(__file__), "<replay>")


@final
class Code:
    """The names that generated lines use, and the objects that they stand for."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        #: The objects that the lines refer to only weakly.
        self.weak: list[object] = []
        self._names: dict[int, str] = {}
        self._numbers = itertools.count()

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def __call__(self, value: object) -> str:
        """An expression for this very object."""
        if value is None or value is True or value is False:
            return repr(value)
        if id(value) not in self._names:
            self._names[id(value)] = name = f"c{len(self._names)}"
            self.namespace[name] = value
            if is_held_weakly(value):
                self.weak.append(value)
                self.namespace[name], self._names[id(value)] = weakref.ref(value), f"{name}()"
        return self._names[id(value)]

    def tuple(self, expressions: Iterable[str]) -> str:
        return f"({''.join(f'{x}, ' for x in expressions)})"

    def function(self, name: str, parameters: str, body: Iterable[str]) -> Callable[..., Any]:
        source = "\n".join([f"def {name}({parameters}):", *indented(body)])
        exec(compile(source, _FILE, "exec"), self.namespace)
        # Left in its own globals it would be a cycle, and its arrays would wait for the collector.
        return self.namespace.pop(name)


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head}:", *(indented(lines) or ["    pass"])]
