"""Read from a function's bytecode which paths it follows into Python's state.

A path is a name followed by attributes and constant subscripts, as in `self.config["scale"]`.
Whatever this module does not recognise ends a path and lets its object escape, which means that
anything may be read from it. An instruction of a future Python so costs precision, not safety.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, final

from treadle.ir.graph import Source


@final
@dataclass(eq=False)
class Use:
    """What some code does with an object, and with the objects that it gets from it."""

    source: Source | None = None
    attributes: dict[str, Use] = field(default_factory=dict)
    items: dict[Any, Use] = field(default_factory=dict)
    #: Whether the object goes where the path cannot follow: a call, a variable, a loop.
    escapes: bool = False
    #: Whether its length is taken.
    measured: bool = False
    #: Whether it is loaded other than to be called as a method or replaced.
    read: bool = False
    called: bool = False
    #: Whether the code copes with its absence, as through `hasattr`.
    optional: bool = False
    #: The line that assigns to it or deletes it.
    stored: Source | None = None


@final
class Reads:
    """The paths of one code object, by where they start."""

    def __init__(self) -> None:
        self.globals: dict[str, Use] = {}
        #: Parameters, locals and the variables of closures.
        self.variables: dict[str, Use] = {}
        #: The paths that start at the result of some other expression.
        self.loose = Use()
        self.imports: set[str] = set()
        #: Whether it gets or sets attributes by names that it computes.
        self.reflects = False
        #: Whether it may turn objects into text, other than for an exception.
        self.formats = False
        #: The code of the functions that are defined in it, at any depth.
        self.nested: list[CodeType] = []


class _Token(NamedTuple):
    kind: str
    value: Any
    source: Source
    #: Whether a jump lands here, so that the token before may not be what ran before.
    joins: bool


_KINDS = {
    "LOAD_GLOBAL": "global",
    "LOAD_NAME": "global",
    "LOAD_FROM_DICT_OR_GLOBALS": "global",
    "STORE_GLOBAL": "set global",
    "DELETE_GLOBAL": "set global",
    "LOAD_DEREF": "variable",
    "LOAD_CLASSDEREF": "variable",
    "LOAD_FROM_DICT_OR_DEREF": "variable",
    "STORE_DEREF": "set variable",
    "DELETE_DEREF": "set variable",
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "method",
    "LOAD_SUPER_ATTR": "foreign attribute",
    "IMPORT_FROM": "foreign attribute",
    "STORE_ATTR": "set attribute",
    "DELETE_ATTR": "set attribute",
    "LOAD_CONST": "constant",
    "LOAD_SMALL_INT": "constant",
    "LOAD_COMMON_CONSTANT": "constant",
    "BINARY_SUBSCR": "subscript",
    "IS_OP": "is",
    "CALL": "call",
    "IMPORT_NAME": "import",
    "MATCH_CLASS": "reflect",
    "FORMAT_VALUE": "format",
    "FORMAT_SIMPLE": "format",
    "CONVERT_VALUE": "format",
    "RAISE_VARARGS": "raise",
    "RETURN_VALUE": "leave",
    "RETURN_CONST": "leave",
    "POP_TOP": "leave",
}
_SILENT = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"}
_STEPS = ("attribute", "method", "set attribute")
_AS_TEXT = ("str", "repr", "ascii", "format")
_BY_NAME = ("getattr", "hasattr")
_REFLECTIVE = {
    *(*_BY_NAME, "setattr", "delattr", "vars", "dir", "attrgetter", "methodcaller"),
    *("__dict__", "__getattribute__", "__setattr__", "AttributeError"),
}


def _meanings(instruction: dis.Instruction, cells: set[str]) -> Iterator[tuple[str, Any]]:
    name, value = instruction.opname, instruction.argval
    if "_FAST" in name:
        # One instruction may be two, as in STORE_FAST_LOAD_FAST.
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
        for verb, x in zip(verbs, value if isinstance(value, tuple) else (value,), strict=False):
            if x in cells:
                yield "other", None  # the cell itself, on its way into a closure
            else:
                yield "variable" if verb == "LOAD" else "set variable", x
    elif name == "LOAD_ATTR" and sys.version_info >= (3, 12) and (instruction.arg or 0) & 1:
        yield "method", value
    elif name == "BINARY_OP" and instruction.argrepr == "[]":
        yield "subscript", None
    elif name == "BINARY_OP" and instruction.argrepr.startswith("%"):
        yield "percent", None
    elif name.endswith(("IF_NONE", "IF_NOT_NONE")):
        yield "is none", None
    elif "JUMP" in name:
        yield "leave", None
    else:
        yield _KINDS.get(name, "other"), value


def _tokens(code: CodeType) -> list[_Token]:
    cells = {*code.co_cellvars, *code.co_freevars}
    tokens, joins, line = [], False, code.co_firstlineno
    for instruction in dis.get_instructions(code):
        joins |= instruction.is_jump_target
        line = (instruction.positions and instruction.positions.lineno) or line
        if instruction.opname not in _SILENT:
            for kind, value in _meanings(instruction, cells):
                tokens.append(_Token(kind, value, Source(code.co_filename, line), joins))
                joins = False
    return tokens


def _entry(uses: dict[Any, Use], key: Any, source: Source) -> Use:
    if key not in uses:
        uses[key] = Use(source)
    return uses[key]


@final
class _Parser:
    """Adds the paths of `code` to `reads`. Only the variables among `shared` count, if given."""

    def __init__(self, code: CodeType, reads: Reads, shared: set[str] | None = None) -> None:
        self.code = code
        self.tokens = _tokens(code)
        self.position = 0
        self.reads = reads
        self.shared = shared

    def parse(self) -> None:
        while self.position < len(self.tokens):
            self._statement()
        for inner in self.code.co_consts:
            if isinstance(inner, CodeType):
                # What an inner function does with our variables, we do. The rest waits.
                shared = set(inner.co_freevars)
                scope = Reads()
                scope.variables, scope.nested = self.reads.variables, self.reads.nested
                scope.nested.append(inner)
                _Parser(
                    inner, scope, shared if self.shared is None else shared & self.shared
                ).parse()

    def _take(self, *kinds: str | tuple[str, ...], peek: bool = False) -> _Token | None:
        """The next token, if it and those after it are of these kinds and run in a row."""
        ahead = self.tokens[self.position : self.position + len(kinds)]
        if len(ahead) < len(kinds) or any(
            token.joins or token.kind not in ((kind,) if isinstance(kind, str) else kind)
            for token, kind in zip(ahead, kinds, strict=True)
        ):
            return None
        self.position += 0 if peek else len(kinds)
        return ahead[0]

    def _root(self, token: _Token) -> Use:
        if token.kind.endswith("global"):
            return _entry(self.reads.globals, token.value, token.source)
        if self.shared is not None and token.value not in self.shared:
            return Use()
        return _entry(self.reads.variables, token.value, token.source)

    def _statement(self) -> None:
        token, reads = self.tokens[self.position], self.reads
        self.position += 1
        reads.formats |= self._makes_text(token) and not self._is_raising()
        if token.kind == "global" and token.value in ("len", *_BY_NAME):
            self._root(token).read = True
            if not self._builtin(token.value):
                reads.reflects |= token.value in _BY_NAME
        elif token.kind in ("global", "variable"):
            reads.reflects |= token.kind == "global" and token.value in _REFLECTIVE
            if token.value == "globals":
                self._all_strings_are_globals(token.source)
            self._end(self._path(self._root(token)))
        elif token.kind in ("set global", "set variable"):
            self._root(token).stored = token.source
        elif token.kind in (*_STEPS, "foreign attribute"):
            use = self._step(reads.loose, token)
            self._end(use and self._path(use))
        elif token.kind == "import":
            reads.imports.add(token.value)
        elif token.kind == "reflect":
            reads.reflects = True

    def _makes_text(self, token: _Token) -> bool:
        if token.kind == "percent":
            return self.tokens[self.position - 2].kind != "constant"
        return token.kind == "format" or (token.kind == "global" and token.value in _AS_TEXT)

    def _is_raising(self) -> bool:
        """Whether the statement that is being parsed ends in a `raise`."""
        for token in self.tokens[self.position :]:
            if token.joins or token.kind.startswith(("set ", "leave", "raise")):
                return token.kind == "raise"
        return False

    def _all_strings_are_globals(self, source: Source) -> None:
        for name in self.code.co_consts:
            if isinstance(name, str):
                use = _entry(self.reads.globals, name, source)
                use.read = use.escapes = True

    def _builtin(self, name: str) -> bool:
        """Parse the rest of `len(path)` or `getattr(path, "name")`, if it is that."""
        root = self._take(("global", "variable"))
        if root is None:
            return False
        self.reads.reflects |= root.value in _REFLECTIVE
        use = self._path(self._root(root))
        if use is None:
            return False
        if name == "len" and (call := self._take("call", peek=True)) and call.value == 1:
            use.measured = True
            return True
        simple = ("constant", "global", "variable")
        for shape in (("constant", "call"), ("constant", simple, "call")):
            key = self._take(*shape, peek=True)
            if key and name in _BY_NAME and isinstance(key.value, str):
                found = _entry(use.attributes, key.value, key.source)
                found.read = found.optional = found.escapes = True
                return True
        self._end(use)
        return False

    def _step(self, use: Use, token: _Token) -> Use | None:
        """The use of the attribute that `token` names, or None if that is stored to."""
        # The observer sees a call of `text.format`, unless C code makes it, as `map` would.
        hands_on_format = token.kind == "attribute" and token.value in ("format", "format_map")
        self.reads.reflects |= token.value in _REFLECTIVE or hands_on_format
        found = _entry(use.attributes, token.value, token.source)
        if token.kind == "set attribute":
            found.stored = token.source
            return None
        if token.kind == "method":
            found.called = found.escapes = True
            return None
        return found

    def _path(self, use: Use | None) -> Use | None:
        """Follow attributes and constant subscripts from `use`, to the last object loaded."""
        while use is not None:
            use.read = True
            if token := self._take(_STEPS):
                use = self._step(use, token)
            elif (key := self._take("constant", "subscript", peek=True)) and (
                type(key.value) in (int, str)
            ):
                self.position += 2
                use = _entry(use.items, key.value, key.source)
            else:
                break
        return use

    def _end(self, use: Use | None) -> None:
        if use is not None and not (self._take("is none") or self._take("constant", "is")):
            use.escapes = True


def reads_of(code: CodeType) -> Reads:
    # Code objects compare equal across files.
    return _reads_of(code, code.co_filename)


@functools.lru_cache(4096)
def _reads_of(code: CodeType, file: str) -> Reads:
    reads = Reads()
    _Parser(code, reads).parse()
    return reads
