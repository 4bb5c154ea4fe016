"""The error for a name of PyTorch's that has no twin here."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


def lacking(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for `module`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(f"Treadle lacks '{name}': there is no {module}.{name}.", name=name)

    return refuse
