"""Read a pickle as data. Nothing that it names is imported or called.

Python's own unpickler is unsafe even with a list of allowed names: a small file can make it take
gigabytes, hash for hours, overflow the C stack, or set attributes on the allowed classes.
"""

from __future__ import annotations

import pickletools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import IO, Any, final

from treadle.serialization import container
from treadle.serialization.errors import LoadError, truncated
from treadle.serialization.structure import MAX_DEPTH

#: About as many numbers as fit into the longest header of a safetensors file.
MAX_INSTRUCTIONS = 1 << 24
#: What a pickle may have copied and hashed for each of its bytes: it can name a value many times.
_WORK_PER_BYTE, _FREE_WORK = 16, 1 << 20

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
#: The instructions that push their argument.
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and not opcode.stack_before and opcode.stack_after
    if opcode.stack_after != [pickletools.anyobject]
}


@dataclass(eq=False)
class Pending:
    """A value that is made from `state`, once the whole file has been read."""

    make: Callable[[Any], Any]
    state: Any = None


@dataclass(frozen=True, eq=False)
class Name:
    """What stands for an allowed name: `build(*arguments)` for a call of it, else `value`."""

    spelling: str
    build: Callable[..., Any] | None = None
    value: Any = None


@final
class Source:
    """A file that counts the bytes that were read, and the work that they have caused."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.allowance = _FREE_WORK

    def read(self, size: int) -> bytes:
        data = self.file.read(size) if size < 4096 else b""
        if len(data) < size:
            data += container.read_bytes(self.file, size - len(data))
        if len(data) < size:
            raise truncated("inside its pickle")
        self.earn(size)
        return data

    def readline(self) -> bytes:
        line = self.file.readline(4096)
        self.earn(len(line))
        return line

    def earn(self, size: int) -> None:
        self.allowance += _WORK_PER_BYTE * size

    def spend(self, work: int) -> None:
        self.allowance -= work
        if self.allowance < 0:
            raise ValueError(f"it unfolds to more than {_WORK_PER_BYTE} times its size")

    def key(self, value: Any, depth: int = 0) -> Any:
        """`value`, once it is known to be quick to hash."""
        self.spend(1 + (value.bit_length() // 64 if type(value) is int else 0))
        _require_depth(depth)
        for item in value if isinstance(value, tuple | frozenset) else ():
            self.key(item, depth + 1)
        return value

    def pairs(self, items: Iterable[Any]) -> dict[Any, Any]:
        return {self.key(key): value for key, value in items}


def _require_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"containers nest more than {MAX_DEPTH} deep, or one holds itself")


def unpickle(
    source: Source, names: Mapping[str, Name], persistent: Callable[[Any], Any] | None = None
) -> Any:
    """The next pickle in `source`, for `finished`. Damage raises any of Python's usual errors."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}

    def since_mark() -> list[Any]:
        nonlocal stack
        items, stack = stack, outer.pop()
        return items

    def last(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    instructions = pickletools.genops(source)  # type: ignore[arg-type]
    for count, (opcode, argument, _) in enumerate(instructions):
        if count == MAX_INSTRUCTIONS:
            raise ValueError(f"its pickle has more than {MAX_INSTRUCTIONS:,} instructions")
        match name := opcode.name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])  # type: ignore[index]
            case "MARK":
                outer.append(stack)
                stack = []
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name in _EMPTY:
                stack.append(_EMPTY[name]())
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = since_mark() if name == "TUPLE" else last(_TUPLES[name])
                stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                items = last(1) if name == "APPEND" else since_mark()
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = last(2) if name == "SETITEM" else since_mark()
                target = _typed(stack[-1], dict)
                for key, value in zip(items[::2], items[1::2], strict=True):
                    target[source.key(key)] = value
            case "ADDITEMS":
                items = since_mark()
                set.update(stack[-1], map(source.key, items))
            case "FROZENSET":
                items = since_mark()
                stack.append(frozenset(map(source.key, items)))
            case "GLOBAL" | "STACK_GLOBAL":
                parts = last(2) if argument is None else argument.split(" ", 1)
                stack.append(_allowed(".".join(parts), names))
            case "REDUCE" | "NEWOBJ":
                function, arguments = last(2)
                if _typed(function, Name).build is None:
                    raise ValueError(f"it calls {function.spelling}")
                source.spend(len(_typed(arguments, tuple)))
                stack.append(function.build(*arguments))
            case "BUILD":
                _set_state(stack[-2], stack.pop())
            case "BINPERSID" if persistent:
                stack.append(persistent(stack.pop()))
            case "POP":
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle has the instruction {name}")
    return stack.pop()


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected a {kind.__name__}, but got a {type(value).__name__}")
    return value


def _allowed(spelling: str, names: Mapping[str, Name]) -> Name:
    spelling = spelling.replace("__builtin__.", "builtins.").replace("numpy.core.", "numpy._core.")
    if spelling not in names:
        raise LoadError(
            f"is a pickle that names {spelling!r}, which is not among the types that Treadle "
            "loads: files run no code. Where PyTorch is installed, save tensors and plain values "
            "in its place, such as a state_dict()."
        )
    return names[spelling]


def _set_state(target: Any, state: Any) -> None:
    if type(target) is OrderedDict and type(state) is dict and state.keys() <= {"_metadata"}:
        vars(target).update(state)
    else:
        _typed(target, Pending).state = state


def finished(root: Any) -> Any:
    """`root` with a value in place of each `Pending`, if it is within the limits of `save`."""
    #: For each object so far: itself, its value, how deep that is, and its number of parts.
    done: dict[int, tuple[Any, Any, int, int]] = {}

    def visit(node: Any, depth: int) -> tuple[Any, int, int]:
        if node is None or isinstance(node, int | float | complex | str | bytes | bytearray):
            return node, 0, 1
        _require_depth(depth)
        if id(node) not in done:
            height, size = 0, 1

            def part(child: Any) -> Any:
                nonlocal height, size
                value, below, parts = visit(child, depth + 1)
                height, size = max(height, below), size + parts
                return value

            done[id(node)] = node, _assembled(node, part), height + 1, size
        _, value, height, size = done[id(node)]
        _require_depth(depth + height - 1)
        if size > container.MAX_HEADER_BYTES:
            raise ValueError(f"it unfolds to more than {container.MAX_HEADER_BYTES:,} values")
        return value, height, size

    return visit(root, 0)[0]


def _assembled(node: Any, part: Callable[[Any], Any]) -> Any:
    if isinstance(node, Pending):
        return node.make(part(node.state))
    if isinstance(node, Name):
        if node.value is None:
            raise ValueError(f"it holds {node.spelling} itself")
        return node.value
    if isinstance(node, dict):
        items = {part(key): part(value) for key, value in node.items()}
        if type(node) is OrderedDict:
            items = OrderedDict(items)
            vars(items).update({name: part(value) for name, value in vars(node).items()})
        return Counter(items) if type(node) is Counter else items
    if isinstance(node, list | tuple | set | frozenset):
        return type(node)([part(item) for item in node])
    return node  # a device, which holds nothing
