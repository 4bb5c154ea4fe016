"""Tell which code is asking about a symbolic length."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

IR = os.path.dirname(__file__) + os.sep
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ANY_LENGTH: set[CodeType] = set()


def any_length[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare that what `function` does for a counted length of 2 is right for 0 and 1 as well.

    `ir/types.py` is held to that, and so are tests of equality in all of `ir`. Elsewhere the
    program checks what a comparison assumed.
    """
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    _ANY_LENGTH.update(codes)
    return function


def takes_any_length(*, tests_equality: bool) -> bool:
    """Whether the code that is comparing a counted length is held to `any_length`."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename == f"{IR}symbolic.py":
        frame = frame.f_back
    trusted = IR if tests_equality else f"{IR}types.py"
    return frame.f_code in _ANY_LENGTH or frame.f_code.co_filename.startswith(trusted)
