"""`Tensor.name`, which the static program that holds a tensor keeps unique."""

from __future__ import annotations

import weakref
from typing import Any

from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ops.declaration import attach

#: By age, so that a tensor in several programs gets the name that it has in the newest.
programs = weakref.WeakValueDictionary[int, Any]()


def active_program() -> Any:
    return next((p for p in programs.values() if p.trace is mode.trace), None)


def program_of(tensor: Tensor) -> Any:
    candidates = [active_program(), *reversed(list(programs.values()))]
    return next((p for p in candidates if p is not None and tensor in p), None)


def _name(self: Tensor) -> str | None:
    program = program_of(self)
    return vars(self).get("name") if program is None else program.name_of(self)


def _set_name(self: Tensor, name: str) -> None:
    if (program := program_of(self)) is not None:
        program.give_name(self, name)
    vars(self)["name"] = name


attach(property(_name, _set_name, doc="Its name in a static program."), "name")
