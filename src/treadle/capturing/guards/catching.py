"""Whether the traced function would catch an error that only its program can raise."""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType, MethodType
from typing import Any

from treadle.capturing.guards import interpreter
from treadle.capturing.guards.origin import Origin, origin_of
from treadle.core.errors import PACKAGE

_MATCHING = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH")


def may_catch(frame: FrameType | None, outermost: CodeType) -> bool:
    """Whether some frame from `frame` out to that of `outermost` is in a `try` or the like."""
    while frame is not None and frame.f_code is not outermost:
        is_ours = origin_of(frame.f_code, frame.f_globals) is Origin.TREADLE
        if not is_ours and frame.f_code.co_exceptiontable and _catches(frame):
            return True
        frame = frame.f_back
    return False


def _catches(frame: FrameType) -> bool:
    handlers, listing = _handlers(frame.f_code)
    offset, seen = frame.f_lasti, set()
    while handler := next(
        (x for x in handlers if x.start <= offset < x.end and x not in seen), None
    ):
        seen.add(handler)
        offset = handler.target
        names = [name for at, name in listing if at >= offset]
        if names[0] != "PUSH_EXC_INFO":
            continue
        if names[1] == "WITH_EXCEPT_START":
            if _may_suppress(frame, handler.depth):
                return True
            continue
        # A `finally` block has a statement before any test of the exception.
        end = next(x for x in names[1:] if x in (*_MATCHING, "POP_TOP", "RERAISE"))
        if names[1] == "POP_TOP" or end in _MATCHING:
            return True
    return False


def _may_suppress(frame: FrameType, depth: int) -> bool:
    """The manager of a `with` block, or its `__exit__`, is on top of the block's stack."""
    top = interpreter.variables_of(frame) + len(interpreter.variable_names(frame.f_code)) + depth
    manager = interpreter.peek(top - 1)
    if type(manager) is MethodType:
        manager = manager.__self__
    if type(manager).__name__ == "_GeneratorContextManager":
        return not manager.gen.gi_code.co_filename.startswith(PACKAGE)
    return not type(manager).__module__.startswith(("treadle.", "_thread"))


@functools.lru_cache(256)
def _handlers(code: CodeType) -> tuple[list[Any], list[tuple[int, str]]]:
    listing = [(x.offset, x.opname) for x in dis.get_instructions(code)]
    return dis.Bytecode(code).exception_entries, listing  # type: ignore[attr-defined]
