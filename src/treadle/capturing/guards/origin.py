"""Whose code a file holds."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
from types import CodeType, FrameType, ModuleType
from typing import Any

import ml_dtypes
import numpy as np

from treadle.core.errors import PACKAGE
from treadle.ir.graph import Source

_STANDARD = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.__file__) + os.sep,
    "<frozen",
)
_NUMPY = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (np, ml_dtypes))
_ASIDE = ("warnings.py", "_py_warnings.py", "pdb.py", "bdb.py")
_REFLECTIVE = ("dataclasses.py", "copy.py", "pickle.py", "string/__init__.py", "pprint.py")
#: The packages that Treadle itself calls, at times in the middle of a trace.
_DEPENDENCIES = ("llvmlite", "scipy", "cupy", "cupyx", "cupy_backends", "triton", "platformdirs")


class Origin(enum.Enum):
    TREADLE = enum.auto()
    #: The standard library and NumPy, whose own globals are trusted to stay.
    STANDARD = enum.auto()
    #: Those of them that read every attribute of what they are given.
    REFLECTIVE = enum.auto()
    #: Importing, warning and debugging, which nobody expects of a replay.
    ASIDE = enum.auto()
    #: Any other installed package. It is read like the user's code, but may fill its caches.
    INSTALLED = enum.auto()
    USER = enum.auto()

    @property
    def is_read(self) -> bool:
        """Whether the paths of its bytecode become guards."""
        return self is Origin.USER or self is Origin.INSTALLED


@functools.lru_cache(4096)
def origin_of(file: str) -> Origin:
    if file.startswith(PACKAGE):
        return Origin.TREADLE
    if file.startswith(_NUMPY):
        return Origin.STANDARD
    if "site-packages" in file or "dist-packages" in file:
        return Origin.INSTALLED
    if not file.startswith(_STANDARD):
        return Origin.USER
    name = os.path.basename(file)
    if name in _ASIDE or file.startswith("<frozen importlib"):
        return Origin.ASIDE
    return Origin.REFLECTIVE if file.endswith(_REFLECTIVE) else Origin.STANDARD


def origin_of_code(code: CodeType, namespace: dict[str, Any]) -> Origin:
    """As `origin_of`, but also for the generated methods of named tuples and dataclasses."""
    if code.co_filename == "<string>":
        module = str(namespace.get("__name__"))
        if module.startswith(("namedtuple_", "treadle.")):
            return Origin.STANDARD
    return origin_of(code.co_filename)


def responsible(frame: FrameType | None) -> Source | None:
    """The user's line on whose behalf `frame` runs, or None if it runs on Treadle's."""
    while frame is not None:
        origin = origin_of(frame.f_code.co_filename)
        if origin is Origin.TREADLE:
            return None
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if origin.is_read and package not in _DEPENDENCIES:
            return Source(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def package_of(x: type | ModuleType) -> str:
    return str(x.__module__ if isinstance(x, type) else x.__name__).partition(".")[0]


def is_library_class(cls: type) -> bool:
    return is_library(package_of(cls))


def is_library(package: str) -> bool:
    """Whether `package` names Treadle, NumPy or a part of the standard library."""
    if package in ("treadle", "numpy", "ml_dtypes"):
        return True
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return not (isinstance(file, str) and file.endswith(".py") and origin_of(file) is Origin.USER)
