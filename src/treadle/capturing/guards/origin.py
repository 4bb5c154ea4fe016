"""Whose code a file holds."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
from types import CodeType, FrameType
from typing import Any

from treadle.core.errors import PACKAGE
from treadle.ir.graph import Source

_STANDARD = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.__file__) + os.sep,
    "<frozen",
)
_UNOBSERVED = ("warnings.py", "_py_warnings.py", "pdb.py", "bdb.py")
#: The packages that Treadle itself calls, at times in the middle of a trace.
_DEPENDENCIES = {
    *("numpy", "ml_dtypes", "llvmlite", "scipy", "platformdirs", "threadpoolctl"),
    *("cupy", "cupyx", "cupy_backends", "triton"),
}
#: The modules that keep data for their callers. A change in it is the caller's, not a cache.
_KEEPERS = {
    *("collections", "_collections_abc", "configparser", "contextlib", "dataclasses", "heapq"),
    *("multiprocessing", "os", "queue", "random", "threading", "weakref", "_weakrefset"),
}


class Origin(enum.Enum):
    #: Not observed. What it is handed counts in full, and its objects report their own changes.
    TREADLE = enum.auto()
    #: The standard library and what Treadle builds on. Observed unless it works for Treadle.
    STANDARD = enum.auto()
    #: Not observed: nobody expects a replay to import, to warn or to stop in a debugger.
    IMPORT = enum.auto()
    WARNING = enum.auto()
    #: Not observed: the constructor of a named tuple, which reads nothing.
    TUPLE = enum.auto()
    #: Any other installed package. It is observed like the user's code, but may fill its caches.
    INSTALLED = enum.auto()
    USER = enum.auto()


@functools.lru_cache(4096)
def origin_of_file(file: str) -> Origin:
    if file.startswith(PACKAGE):
        return Origin.TREADLE
    if "site-packages" in file or "dist-packages" in file:
        return Origin.INSTALLED
    if not file.startswith(_STANDARD):
        return Origin.USER
    if file.startswith("<frozen importlib"):
        return Origin.IMPORT
    return Origin.WARNING if os.path.basename(file) in _UNOBSERVED else Origin.STANDARD


def _package(namespace: dict[str, Any]) -> str:
    return str(dict.get(namespace, "__name__")).partition(".")[0]


def origin_of(code: CodeType, namespace: dict[str, Any]) -> Origin:
    """That of `code`, which runs with `namespace` as its globals."""
    origin = origin_of_file(code.co_filename)
    if origin is Origin.INSTALLED and _package(namespace) in _DEPENDENCIES:
        return Origin.STANDARD
    if code.co_filename == "<string>":  # a method that was generated, as for a dataclass
        if _package(namespace).startswith("namedtuple_"):
            return Origin.TUPLE
        if isinstance(file := dict.get(namespace, "__file__"), str):
            return origin_of_file(file)
    return origin


def line_of(frame: FrameType) -> Source:
    return Source(frame.f_code.co_filename, frame.f_lineno)


def responsible(frame: FrameType | None) -> FrameType | None:
    """The frame of a user or a package on whose behalf `frame` runs; None if on Treadle's."""
    while frame is not None:
        origin = origin_of(frame.f_code, frame.f_globals)
        if origin is Origin.TREADLE:
            return None
        if origin is Origin.USER or origin is Origin.INSTALLED:
            return frame
        frame = frame.f_back
    return None


def users_line(frame: FrameType | None) -> Source | None:
    """The innermost line on the stack that the user wrote."""
    while frame is not None and origin_of(frame.f_code, frame.f_globals) is not Origin.USER:
        frame = frame.f_back
    return frame and line_of(frame)


def author_of_write(frame: FrameType | None, is_to_array: bool) -> Origin:
    """Whose state a write in `frame` changes."""
    keepers = {*_KEEPERS, "numpy", "scipy"} if is_to_array else _KEEPERS
    while frame is not None:
        origin = origin_of(frame.f_code, frame.f_globals)
        if origin is not Origin.STANDARD or _package(frame.f_globals) not in keepers:
            return origin
        frame = frame.f_back
    return Origin.USER


def package_of(cls: type) -> str:
    return str(type.__getattribute__(cls, "__module__")).partition(".")[0]


def is_standard(package: str) -> bool:
    return package in sys.stdlib_module_names
