"""What each instruction of CPython reads and writes. One that is in neither table is opaque."""

from __future__ import annotations

import abc
import dis
import importlib.util
import sys
from collections.abc import Callable
from types import CellType, FrameType, FunctionType, MappingProxyType, MethodDescriptorType
from typing import Any

from treadle.capturing.guards import (
    attributes,
    calls,
    containers,
    contents,
    interpreter,
    lookups,
    objects,
)
from treadle.capturing.guards.bytecode import Instruction
from treadle.capturing.guards.dependencies import ATOMS, Dependencies, parts_of
from treadle.capturing.guards.handover import Reader, hand_over
from treadle.capturing.guards.interpreter import EMPTY, peek
from treadle.capturing.guards.natives import Kind
from treadle.capturing.guards.places import Item, Variable
from treadle.capturing.guards.values import ABSENT, same
from treadle.capturing.tracing.floats import Number
from treadle.capturing.tracing.shapes import require_exact_sizes
from treadle.core.tensor import Size, Tensor
from treadle.ir.symbolic import Symbolic

_CONTAINERS = frozenset(map(id, (dict, list, set, tuple)))
#: How many slots the iterator of a loop takes.
_ITERATOR_SLOTS = 2 if sys.version_info >= (3, 15) else 1


type Handler = Callable[[Dependencies, FrameType, Instruction, int], object]
"""Its last argument is the place just above the top of the stack. It may give what gets loaded."""

#: They move references about, or work on what the frame itself has just made.
INERT = {
    *("NOP", "NOT_TAKEN", "CACHE", "RESERVED", "RESUME", "EXTENDED_ARG", "ENTER_EXECUTOR"),
    *("TRACE_RECORD", "INTERPRETER_EXIT", "EXIT_INIT_CHECK", "KW_NAMES", "RETURN_GENERATOR"),
    *("COPY", "SWAP", "POP_TOP", "POP_ITER", "PUSH_NULL", "END_FOR", "END_SEND"),
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "LOAD_ASSERTION_ERROR"),
    *("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_AND_CLEAR", "LOAD_FAST_BORROW", "LOAD_CLOSURE"),
    *("LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW", "LOAD_LOCALS", "DELETE_FAST"),
    *("STORE_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST", "RETURN_CONST"),
    *("MAKE_CELL", "COPY_FREE_VARS", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"),
    *("LOAD_BUILD_CLASS", "SETUP_ANNOTATIONS", "LIST_APPEND", "BUILD_CONST_KEY_MAP"),
    *("BUILD_LIST", "BUILD_TUPLE", "BUILD_SLICE", "BUILD_STRING"),
    *("BUILD_INTERPOLATION", "BUILD_TEMPLATE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
    *("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE"),
    *("PUSH_EXC_INFO", "POP_EXCEPT", "RERAISE", "RAISE_VARARGS", "CLEANUP_THROW"),
    *("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "WITH_EXCEPT_START"),
}
#: What they give to the caller counts if that is not observed.
RETURNS = {"RETURN_VALUE", "YIELD_VALUE"}
HANDLERS: dict[str, Handler] = {}


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def unknown(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    deps.give_up(f"runs the instruction {op.name}")


_handles("GET_AITER", "GET_ANEXT", "GET_AWAITABLE", "END_ASYNC_FOR", "BEFORE_ASYNC_WITH")(unknown)


def _operands(top: int, count: int) -> list[Any]:
    return [peek(place) for place in range(top - count, top)]


# Variables.


def _global(deps: Dependencies, namespace: Any, name: str) -> Any:
    if type(namespace) is not dict:
        return calls.get_item(deps, namespace, name)
    if namespace not in deps:
        return namespace.get(name, ABSENT)
    key = (Item, id(namespace), name)
    if (known := deps.ledger.get(key)) and known.value is (value := namespace.get(name, ABSENT)):  # type: ignore[attr-defined]
        deps.ledger.noted.append(known)
        return value
    return deps.read(Item(namespace, name), name)


@_handles("LOAD_GLOBAL")
def _load_global(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> Any:
    if (value := _global(deps, frame.f_globals, op.value)) is not ABSENT:
        return value
    deps.add(frame.f_builtins, "builtins")
    return _global(deps, frame.f_builtins, op.value)


@_handles("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "LOAD_FROM_DICT_OR_DEREF")
def _load_name(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    _global(deps, frame.f_locals if op.name == "LOAD_NAME" else peek(top - 1), op.value)
    (_load_cell if op.name.endswith("DEREF") else _load_global)(deps, frame, op, top)


@_handles("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_NAME", "DELETE_NAME")
def _store_global(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    namespace = frame.f_globals if op.name.endswith("GLOBAL") else frame.f_locals
    if namespace in deps:
        attributes.write(deps, Item(namespace, op.value), op.value)


def _cell(op: Instruction, top: int) -> CellType:
    return peek(top - op.top + op.number)


@_handles("LOAD_DEREF")
def _load_cell(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> Any:
    return deps.read(Variable(cell), op.value) if (cell := _cell(op, top)) in deps else None


@_handles("STORE_DEREF", "DELETE_DEREF")
def _store_cell(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    if (cell := _cell(op, top)) in deps:
        attributes.write(deps, Variable(cell), op.value)


@_handles("IMPORT_NAME")
def _import(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    level, names = _operands(top, 2)
    name = importlib.util.resolve_name("." * level + op.value, frame.f_globals.get("__package__"))
    import_module(deps, name)
    if not names:
        import_module(deps, name.partition(".")[0])
    if deps.read(Item(frame.f_builtins, "__import__"), "__import__") is not _IMPORT:
        deps.runs_unobserved = True


_IMPORT = __import__


def import_module(deps: Dependencies, name: str) -> None:
    deps.read(Item(sys.modules, name), name)


# Attributes.


@_handles("LOAD_ATTR", "IMPORT_FROM")
def _load_attribute(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> Any:
    owner = peek(top - 1)
    cls = type(owner)
    if id(cls) in ATOMS:
        return None
    if id(cls) in _CONTAINERS and type(objects.on_class(cls, op.value)) is MethodDescriptorType:
        return None
    if cls is Tensor and owner._array is None and _is_method_of_tensors(op.value):
        return None
    return calls.get_attribute(deps, owner, op.value)


def _is_method_of_tensors(name: str) -> bool:
    return type(objects.on_class(Tensor, name)) in (FunctionType, property)


@_handles("LOAD_SUPER_ATTR")
def _load_super(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    function, start, owner = _operands(top, 3)
    if function is super:
        calls.finish(deps, attributes.after(deps, start, owner, op.value))
    else:
        deps.give_up("replaces super")


@_handles("STORE_ATTR")
def _store_attribute(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    calls.set_attribute(deps, peek(top - 1), op.value, peek(top - 2))


@_handles("DELETE_ATTR")
def _delete_attribute(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    calls.set_attribute(deps, peek(top - 1), op.value)


@_handles("LOAD_SPECIAL")
def _load_special(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    owner = peek(top - 1)
    cls, name = deps.class_of(owner), dis._special_method_names[op.number]  # type: ignore[attr-defined]
    calls.finish(deps, attributes.bind(deps, attributes.on_class(deps, cls, name), owner, cls))


@_handles("BEFORE_WITH")
def _enter(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    calls.special(deps, peek(top - 1), "__enter__")


# Items and operators.


@_handles("BINARY_SUBSCR")
def _load_item(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> Any:
    return calls.get_item(deps, peek(top - 2), peek(top - 1))


@_handles("BINARY_SLICE")
def _load_slice(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    owner, start, stop = _operands(top, 3)
    calls.get_item(deps, owner, slice(start, stop))


@_handles("STORE_SUBSCR")
def _store_item(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    value, owner, key = _operands(top, 3)
    calls.special(deps, owner, "__setitem__", (key, value))


@_handles("STORE_SLICE")
def _store_slice(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    value, owner, start, stop = _operands(top, 4)
    calls.special(deps, owner, "__setitem__", (slice(start, stop), value))


@_handles("DELETE_SUBSCR")
def _delete_item(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    calls.special(deps, peek(top - 2), "__delitem__", (peek(top - 1),))


@_handles("IS_OP")
def _identity(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    x, y = peek(top - 2), peek(top - 1)
    if type(x) in (tuple, frozenset, str, bytes, float) and same(x, y):
        deps.compare_identity(x, y)
    elif x is not y and all(type(z) is int or type(z) is Symbolic for z in (x, y)):
        # Small ints that are equal are one object.
        require_exact_sizes((x, y))
    elif x is not y and all(type(z) is float or type(z) is Number for z in (x, y)):
        for z in x, y:
            float(z)  # as in `limit is math.inf`, which no stand-in is


@_handles("CONTAINS_OP")
def _contains(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    value, owner = peek(top - 2), peek(top - 1)
    if calls.special(deps, owner, "__contains__", (value,)) is ABSENT:
        hand_over(deps, [value, owner], Reader.OPERATOR)


_OPERATORS = [symbol for _, symbol in dis._nb_ops]  # type: ignore[attr-defined]


@_handles("BINARY_OP", "COMPARE_OP")
def _binary(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> Any:
    x, y = peek(top - 2), peek(top - 1)
    if id(type(x)) in ATOMS and id(type(y)) in ATOMS:
        return None
    symbol = _OPERATORS[op.number] if op.name == "BINARY_OP" else ""
    if symbol == "[]":
        return calls.get_item(deps, x, y)
    if symbol.endswith("=") and deps.kind(type(x)) in (Kind.DICT, Kind.COLLECTION):
        if type(x) is list and symbol == "+=":
            return containers.method(deps, list, "__iadd__", (x, y))
        contents.may_change(deps, x)
    hand_over(deps, (x, y), Reader.OPERATOR)
    return None


@_handles("UNARY_NEGATIVE", "UNARY_INVERT", "FORMAT_SIMPLE", "CONVERT_VALUE", "CALL_INTRINSIC_1")
@_handles("SET_ADD", "SET_UPDATE")
def _unary(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    if op.name == "CALL_INTRINSIC_1":
        name = dis._intrinsic_1_descs[op.number].removeprefix("INTRINSIC_")  # type: ignore[attr-defined]
        if name in ("LIST_TO_TUPLE", "STOPITERATION_ERROR"):
            return
        if name != "UNARY_POSITIVE":
            unknown(deps, frame, op, top)
    hand_over(deps, [peek(top - 1)], Reader.OPERATOR)


_handles("CALL_INTRINSIC_2")(unknown)


@_handles("FORMAT_WITH_SPEC", "FORMAT_VALUE")
def _format(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    has_specification = op.name == "FORMAT_WITH_SPEC" or op.number & 4
    hand_over(deps, [peek(top - (2 if has_specification else 1))], Reader.OPERATOR)


@_handles("TO_BOOL", "UNARY_NOT", "POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE")
def _truth(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    if id(type(value := peek(top - 1))) not in ATOMS:
        calls.test_truth(deps, value)


if sys.version_info >= (3, 13):  # they only ever get a bool
    for _name in ("UNARY_NOT", "POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"):
        INERT.add(_name)
        del HANDLERS[_name]


@_handles("BUILD_SET", "BUILD_MAP", "MAP_ADD")
def _hash(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    if op.name == "BUILD_SET":
        keys = _operands(top, op.number)
    else:
        keys = _operands(top, 2 * op.number if op.name == "BUILD_MAP" else 2)[::2]
    hand_over(deps, keys, Reader.OPERATOR)


@_handles("DICT_UPDATE", "DICT_MERGE")
def _merge(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    mapping = peek(top - 1)
    if type(mapping) is MappingProxyType:
        (mapping,) = parts_of(mapping)
    if deps.kind(deps.class_of(mapping)) is Kind.DICT:
        contents.list_contents(deps, mapping)
    else:
        hand_over(deps, [mapping], Reader.OPERATOR)


# Loops.


@_handles("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND")
def _iterate(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    containers.iterate(deps, peek(top - 1))


@_handles("FOR_ITER", "SEND")
def _advance(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    containers.advance(deps, peek(top - _ITERATOR_SLOTS - (op.name == "SEND")))


# Patterns.


@_handles("GET_LEN")
def _length(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    calls.special(deps, peek(top - 1), "__len__")


@_handles("MATCH_MAPPING", "MATCH_SEQUENCE")
def _match_kind(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    if not objects.is_sealed(deps.class_of(peek(top - 1))):
        deps.ask(abc.get_cache_token, label="which classes are registered with abstract ones")


@_handles("MATCH_KEYS")
def _match_keys(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    for key in peek(top - 1):
        calls.call_method(deps, peek(top - 2), "get", (key,))


@_handles("MATCH_CLASS")
def _match_class(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    subject, cls, names = _operands(top, 3)
    lookups.test_class(deps, subject, cls)
    if op.number and type(order := calls.get_attribute(deps, cls, "__match_args__")) is tuple:
        names = (*order[: op.number], *names)
    if names and isinstance(subject, cls):
        for name in names:
            calls.get_attribute(deps, subject, name)


# Calls.


@_handles("CALL", "CALL_KW")
def _call(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> Any:
    names = op.keywords
    if op.name == "CALL_KW":
        top -= 1
        names = peek(top)
    # One of the first two is empty unless a method is called: which, depends on the version.
    function, *args = [x for x in map(peek, range(top - op.number - 2, top)) if x is not EMPTY]
    if len(args) == 1 and deps.substitute and (other := deps.substitute(function, args[0])):
        interpreter.replace(top - 2 if peek(top - 2) is function else top - 3, other)
        function = other
    count = len(args) - len(names)
    keywords = dict(zip(names, args[count:], strict=True)) if names else {}
    return calls.call(deps, function, tuple(args[:count]), keywords)


@_handles("CALL_FUNCTION_EX")
def _call_unpacked(deps: Dependencies, frame: FrameType, op: Instruction, top: int) -> None:
    count = 4 if sys.version_info >= (3, 14) else 3 + (op.number & 1)
    function, args, *rest = (x for x in _operands(top, count) if x is not EMPTY)
    containers.iterate(deps, args)
    kwargs = rest[0] if rest else {}
    if type(args) in (tuple, list, Size, range, str) and type(kwargs) is dict:
        calls.call(deps, function, tuple(args), kwargs)
        return
    # The arguments are yet to be made, so no rule can look at them.
    if not contents.is_observed(function):
        hand_over(deps, [function, args, kwargs], Reader.TREADLE)
