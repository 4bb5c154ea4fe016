"""What a function can do to the world, or learn from it, that a replay would not do again."""

from __future__ import annotations

import datetime
import io
import os
import random
from types import ModuleType
from typing import Any, NamedTuple

from treadle.capturing.guards import extensions
from treadle.core.errors import CaptureError
from treadle.ir.graph import Source

_PASS_IN = "Do that outside, and pass the result in as an argument."


class Effect(NamedTuple):
    does: str
    advice: str

    def refusal(self, name: str, source: Source | None) -> CaptureError:
        problem = f"{name} {self.does}, which a replay would not do again."
        return CaptureError.at(problem, self.advice, source)


RANDOM = Effect(
    "draws random numbers on the host",
    "Draw them with td.rand, td.randn or td.randint, or pass them in as an argument.",
)
ITERATOR = Effect("advances an iterator", "Fetch the item outside, and pass it in as an argument.")
THREAD = Effect(
    "hands work to another thread", "Do that outside: only the calling thread is recorded."
)
_CLOCK = Effect("reads the clock", "Read it outside, and pass the time in as a float.")
_OUTPUT = Effect(
    "prints or writes", "Use td.print, which prints on every replay, or write after the call."
)
_INPUT = Effect("opens a file or reads input", _PASS_IN)
_SYSTEM = Effect("calls the operating system", _PASS_IN)

_FUNCTIONS = {print: _OUTPUT, os.write: _OUTPUT, open: _INPUT, input: _INPUT, os.urandom: RANDOM}
#: The parts of the standard library whose answers come from outside of Python.
_PACKAGES = {
    "time": _CLOCK,
    **dict.fromkeys(("posix", "nt", "resource", "select", "_socket", "_multiprocessing"), _SYSTEM),
    **dict.fromkeys(("sqlite3", "_dbm", "_gdbm"), _INPUT),
}
#: Those of their functions whose results no replay would miss.
_HARMLESS = {"sleep", "fspath", "getpid", "cpu_count", "sched_getaffinity"}


def in_extension(package: str) -> Effect:
    return Effect(
        f"uses the C extension {package}",
        f"No guard can see its state. {_PASS_IN} If that never changes, get it from a function "
        "under functools.cache, and call that once before.",
    )


def effect_of(function: Any) -> Effect | None:
    """That of a function which is written in C."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, random.Random):
        return RANDOM
    if isinstance(owner, io.IOBase) and name.startswith(("read", "write", "getvalue", "tell")):
        return _OUTPUT if name.startswith("write") else _INPUT
    if owner is datetime.datetime or owner is datetime.date:
        return _CLOCK if name in ("now", "utcnow", "today") else None
    if isinstance(owner, ModuleType) and function in _FUNCTIONS:
        return _FUNCTIONS[function]
    package = extensions.package_of_builtin(function)
    if package == "_multiprocessing" and getattr(owner, "maxvalue", None) == 1:
        return None  # a lock, such as even a disabled progress bar takes
    if package in _PACKAGES:
        return None if name in _HARMLESS or name.startswith("_path") else _PACKAGES[package]
    return None if extensions.is_trusted(package) else in_extension(package)
