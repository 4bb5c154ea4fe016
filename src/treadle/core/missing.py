"""The error for a name of PyTorch's that has no twin here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import NoReturn

#: Where the nearest spelling would mislead.
_INSTEAD = {
    "treadle.compile": "treadle.capture or treadle.capture_step",
    "treadle.jit": "treadle.capture",
    "treadle.distributed": "treadle.Fabric",
}


def lacking(path: str, owner: Callable[[], object] | None = None) -> Callable[[str], NoReturn]:
    """A `__getattr__` for the module `path`, or for what `owner` gives, which is called so."""

    # Programs probe with `hasattr` in their loops, and a search takes a millisecond.
    @functools.lru_cache(256)
    def message(name: str) -> str:
        text = f"Treadle lacks '{name}': there is no {path}.{name}."
        if name.startswith("_"):
            return text
        if instead := _INSTEAD.get(f"{path}.{name}"):
            return f"{text} Use {instead}."
        import difflib

        names = [x for x in dir(owner() if owner else sys.modules.get(path)) if x[0] != "_"]
        nearest = difflib.get_close_matches(name, names, 1)
        return f"{text} The nearest name is {path}.{nearest[0]}." if nearest else text

    def refuse(name: str) -> NoReturn:
        raise AttributeError(message(name), name=name)

    return refuse
