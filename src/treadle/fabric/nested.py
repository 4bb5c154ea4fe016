"""The tensors that are nested in a batch or in a result.

Beyond the containers that a recording knows, these may be in a `Counter`, a `deque`, a subclass of
`dict` or `list`, or a `UserDict`, which is what tokenizers return.
"""

from __future__ import annotations

import copy
from collections import UserDict, deque
from collections.abc import Callable, Mapping
from typing import Any

from treadle.backends.base import Device
from treadle.capturing import trees
from treadle.core.tensor import Tensor


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict | UserDict):
        return dict(value.items())
    return dict(enumerate(value)) if isinstance(value, list | deque) else {}


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each leaf; the very object if that changes none."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) or not (items := _items(leaf)):
            return function(leaf)
        if (changed := trees.mapped(visit, items)) is not items:
            leaf = copy.copy(leaf)
            for key, item in changed.items():
                leaf[key] = item
        return leaf

    return trees.mapped(visit, value)


def moved(value: Any, device: Device) -> Any:
    """`value` with the tensors that are nested in it on `device`."""
    return mapped(lambda x: x.to(device) if isinstance(x, Tensor) else x, value)


def keys_of(value: Any) -> list[str | int]:
    """The names and numbers that are keys of the dicts nested in `value`, in their order."""
    own = value if isinstance(value, Mapping) else ()
    keys = [key for key in own if isinstance(key, str | int)]
    parts = trees.split(value)
    children = parts[1] if parts else _items(value).values()
    return keys + [key for child in children for key in keys_of(child)]
