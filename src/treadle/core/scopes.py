"""Which of the user's modules is running, and in which phase of a step: what a profile shows.

Scopes are entered only while a trace or a profile is active.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

from treadle.backends.base import timelines
from treadle.core.mode import mode
from treadle.ir.graph import Phase, Source


class Scope(NamedTuple):
    #: The dotted path of the module, as in "model.blocks.0.norm".
    path: str = ""
    phase: Phase = "forward"
    module: Any = None
    #: In an eager backward pass: where the forward call was made.
    source: Source | None = None


class _Active(threading.local):
    scope = Scope()
    trace: object = None


_active = _Active()
_OUTERMOST = Scope()
_NOTHING = contextlib.nullcontext()


def current() -> Scope:
    """A trace starts outside all scopes, so that its program can serve other callers too."""
    return _active.scope if _active.trace is mode.trace else _OUTERMOST


@contextlib.contextmanager
def entering(scope: Scope) -> Iterator[None]:
    before = _active.scope, _active.trace
    try:
        _active.scope, _active.trace = scope, mode.trace
        yield
    finally:
        _active.scope, _active.trace = before


def updating(name: str) -> AbstractContextManager[None]:
    """A block that belongs to the update of the weights."""
    return entering(Scope(name, "update")) if timelines or mode.trace else _NOTHING


def scope_of(module: Any, caller: FrameType | None) -> Scope:
    """A module is named as the one around it names it, or else as the user's `caller` does."""
    outer = current()
    name = outer.module is not None and _name_within(outer.module, module)
    name = name or (caller and _variable_for(module, caller)) or type(module).__name__
    return Scope(joined(outer.path, name), outer.phase, module)


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


def _name_within(outer: Any, module: Any) -> str | None:
    waiting, seen = collections.deque([("", outer)]), {id(outer)}
    while waiting:
        path, parent = waiting.popleft()
        for name, child in dict.items(vars(parent).get("_modules", {})):
            if child is module:
                return joined(path, name)
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                waiting.append((joined(path, name), child))
    return None


def _variable_for(module: Any, frame: FrameType) -> str | None:
    variables = (*frame.f_locals.items(), *dict.items(frame.f_globals))
    return next((name for name, x in variables if x is module and name != "self"), None)
