"""All that the guards need to know of CPython's memory.

`sys.monitoring` says which instruction is about to run, but not on which objects. Those are on the
frame's stack, and this module reads them there. No position is written down: each is found at
import by looking for known objects, and `is_readable` is false where that fails.
"""

from __future__ import annotations

import _ctypes
import ctypes
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_size_t)
#: Memory, by the word. ctypes refuses a null pointer, so it starts at the second.
_words = ctypes.cast(_WORD, ctypes.POINTER(ctypes.c_size_t))
_object_at: Callable[[int], Any] = _ctypes.PyObj_FromPtr
#: The low bits of a reference on the stack: 1 if it is borrowed, 3 if it is a small integer.
_TAGS = 3

#: What is in a slot of the stack that holds no object.
EMPTY: Any = object()


def _position(address: int, wanted: int, count: int) -> int | None:
    """Which of the `count` words from `address` on refers to `wanted`."""
    start = address // _WORD - 1
    return next((i for i in range(count) if _words[start + i] & ~_TAGS == wanted), None)


def _measure(first: object, second: object, *padding: object) -> tuple[int, int, int] | None:
    """In words: where a frame object points to its data, and there its function and variables."""
    frame = sys._getframe()
    assert frame.f_back is not None
    # The pointer follows the object's header and its link to the caller.
    data = object.__basicsize__ // _WORD + 1
    address = _words[id(frame) // _WORD - 1 + data]
    del frame
    function, variables = _position(address, id(_measure), 8), _position(address, id(first), 16)
    if function is None or variables is None or _position(address, id(second), 17) != variables + 1:
        return None
    return data, function, variables


_layout = _measure(object(), object()) if sys.implementation.name == "cpython" else None
is_readable = _layout is not None
_DATA, _FUNCTION, _VARIABLES = _layout or (0, 0, 0)


def variables_of(frame: FrameType) -> int:
    """The place of its first variable. Its cells and then its stack follow the variables."""
    return _words[id(frame) // _WORD - 1 + _DATA] // _WORD - 1 + _VARIABLES


def function_at(variables: int) -> FunctionType:
    """The function of the frame whose variables start there."""
    return peek(variables - _VARIABLES + _FUNCTION)


def variable_names(code: CodeType) -> list[str]:
    """Those of a frame's variables and cells, in their order in memory."""
    return [*dict.fromkeys([*code.co_varnames, *code.co_cellvars]), *code.co_freevars]


def peek(place: int) -> Any:
    """The object in a live slot of a running frame."""
    word = _words[place]
    return EMPTY if word <= _TAGS or word & _TAGS == _TAGS else _object_at(word & ~_TAGS)


def replace(place: int, value: object) -> None:
    """Put `value`, which must outlive the frame, in place of the object in a slot of the stack."""
    word = _words[place]
    _words[place] = id(value) | word & _TAGS
    if not word & _TAGS:
        _ctypes.Py_INCREF(value)
        _ctypes.Py_DECREF(_object_at(word))


# Classes.

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
_assign_version = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(
    ("PyUnstable_Type_AssignVersionTag", ctypes.pythonapi)
)
# The numbers of two slots, which the stable ABI fixes.
_GETATTRO, _TRAVERSE = 58, 71


class _InPython:
    pass


def is_written_in_python(cls: type) -> bool:
    return _get_slot(cls, _TRAVERSE) == _get_slot(_InPython, _TRAVERSE)


def has_generic_lookup(cls: type) -> bool:
    """Whether it finds the attributes of its instances as `object` does."""
    return _get_slot(cls, _GETATTRO) == _get_slot(object, _GETATTRO)


def assign_version(cls: type) -> bool:
    """Python gives up on a class that has changed a thousand times."""
    return bool(_assign_version(cls))
