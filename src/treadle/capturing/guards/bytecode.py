"""Where the operands of each instruction of a code object are."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType
from typing import Any, NamedTuple

from treadle.capturing.guards import interpreter

_LEAVING = {
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Instruction(NamedTuple):
    name: str
    #: Its argument as a number, and what that stands for.
    number: int
    value: Any
    #: How many slots of the frame are in use when it starts: the variables, and then the stack.
    top: int
    #: The offset of the instruction before it.
    follows: int
    #: Whether the instruction before it made a function.
    has_new_function: bool
    #: The names of the keywords of a call, where an earlier instruction gives them.
    keywords: tuple[str, ...]


@functools.lru_cache(4096)
def instructions_of(code: CodeType) -> dict[int, Instruction]:
    """The instructions that can be reached, by their offsets."""
    listing = list(dis.get_instructions(code))
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    depths = _depths(listing, handlers)
    variables = len(interpreter.variable_names(code))
    found: dict[int, Instruction] = {}
    previous, follows, keywords = "", -1, ()
    for x in listing:
        if x.offset in depths:
            top, is_new = variables + depths[x.offset], previous == "MAKE_FUNCTION"
            found[x.offset] = Instruction(
                x.opname, x.arg or 0, x.argval, top, follows, is_new, keywords
            )
            assert 0 <= depths[x.offset] <= code.co_stacksize
        if x.opname == "KW_NAMES":
            keywords = code.co_consts[x.arg or 0]
        elif x.opname != "EXTENDED_ARG":
            keywords = ()
        previous, follows = x.opname, x.offset
    return found


def _depths(listing: list[dis.Instruction], handlers: list[Any]) -> dict[int, int]:
    """The depth of the stack before each instruction, which is the same on every path to it."""
    positions = {x.offset: i for i, x in enumerate(listing)}
    depths: dict[int, int] = {}
    pending = [(0, 0), *((x.target, x.depth + 1 + x.lasti) for x in handlers)]
    while pending:
        offset, depth = pending.pop()
        for position in range(positions[offset], len(listing)):
            x = listing[position]
            if x.offset in depths:
                assert depths[x.offset] == depth
                break
            depths[x.offset] = depth
            if x.opcode in _JUMPS and x.opname != "END_ASYNC_FOR":
                pending.append((x.argval, depth + dis.stack_effect(x.opcode, x.arg, jump=True)))
            if x.opname in _LEAVING:
                break
            depth += dis.stack_effect(x.opcode, x.arg, jump=False)
            if x.opname == "RETURN_GENERATOR" and sys.version_info < (3, 13):
                depth += 1  # the value that starts the generator, which is not counted there
    return depths
