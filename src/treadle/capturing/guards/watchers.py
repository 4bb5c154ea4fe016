"""One number that grows when a watched dict or class changes, by whatever means.

CPython calls a C function for each such change. Ours is a few instructions of machine code: one in
Python would be slow, and would be called while objects are being destroyed.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
from collections.abc import Callable, Iterable
from typing import Any, final

from treadle.backends.cpu import isa, jit
from treadle.backends.cpu.builder import ENTRY
from treadle.capturing.guards import interpreter

_ADD = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_WATCH = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.py_object)
_CLEAR = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int)


def _counter() -> str:
    """It ignores its arguments, and so fits both kinds of watcher. -1 would mean an error."""
    return f"""
@count = internal global i64 0
@{ENTRY} = constant [2 x ptr] [ptr @changed, ptr @count]
define internal i32 @changed() nounwind {{
  %before = load i64, ptr @count
  %after = add i64 %before, 1
  store i64 %after, ptr @count
  ret i32 0
}}
"""


@final
class Watchers:
    def __init__(self) -> None:
        self._code = jit.load(isa.host(), _counter)
        function, count = (ctypes.c_size_t * 2).from_address(self._code.address)
        #: The number is at index 0.
        self.changes = memoryview(ctypes.c_uint64.from_address(count)).cast("B").cast("Q")
        self._watch_dict = self._add("Dict", function)
        self._watch_class = self._add("Type", function)

    def _add(self, kind: str, function: int) -> Callable[[Any], object] | None:
        try:
            number = _ADD((f"Py{kind}_AddWatcher", ctypes.pythonapi))(function)
        except RuntimeError:  # other libraries have taken all there are
            return None
        # Before the machine code is freed.
        atexit.register(_CLEAR((f"Py{kind}_ClearWatcher", ctypes.pythonapi)), number)
        return functools.partial(_WATCH((f"Py{kind}_Watch", ctypes.pythonapi)), number)

    def watch(self, dicts: Iterable[dict[str, Any]], classes: Iterable[type]) -> bool:
        """Whether the next change to any of these will be counted."""
        if self._watch_dict is None or self._watch_class is None:
            return False
        for attributes in dicts:
            self._watch_dict(attributes)
        for cls in classes:
            self._watch_class(cls)
        # A class reports a change only while it has a version, which each change takes away.
        return all(map(interpreter.assign_version, classes))


watchers = functools.cache(Watchers)
