"""Build one LLVM function: loops, branches, calls.

The function goes straight to code generation, since LLVM's optimiser would double the compile time.
So what is written here is what runs, and values that change in a loop are carried by phi nodes.
The text is written directly, which is several times faster than through `llvmlite.ir`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from treadle.backends.cpu.values import Int, Number, Pointer, Vec, literal, type_name
from treadle.ir.dtypes import DType, int32, int64

ENTRY = "entry"


@dataclass
class Carried:
    """A `Vec` or `Pointer` that loops and branches may replace, if they are told of it."""

    value: Any


class Function:
    def __init__(self, *, has_ldexp: bool = False) -> None:
        #: Whether the processor multiplies by a power of two in one instruction.
        self.has_ldexp = has_ldexp
        self._numbers = itertools.count()
        self._parameters: list[Vec | Pointer] = []
        self._declarations: dict[str, None] = {}
        self._lines = ["start:"]
        self._block = "start"

    def integer_parameter(self) -> Vec:
        self._parameters.append(value := Vec(self, int64, 1, self._fresh("%")))
        return value

    def pointer_parameter(self, dtype: DType) -> Pointer:
        self._parameters.append(pointer := Pointer(self, dtype, self._fresh("%")))
        return pointer

    def finish(self, result: Int = 0) -> str:
        """The module. Its one function is named `ENTRY` and returns an int64."""
        self.leave(result)
        signature = f"define i64 @{ENTRY}({', '.join(map(str, self._parameters))}) nounwind"
        full_width = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
        return "\n".join([*self._declarations, f"{signature} {full_width} {{", *self._lines, "}"])

    # Instructions

    def _fresh(self, prefix: str) -> str:
        return f"{prefix}v{next(self._numbers)}"

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def assign(self, instruction: str) -> str:
        name = self._fresh("%")
        self._lines.append(f"{name} = {instruction}")
        return name

    def value(self, dtype: DType, lanes: int, instruction: str) -> Vec:
        return Vec(self, dtype, lanes, self.assign(instruction))

    def const(self, value: Number, dtype: DType) -> Vec:
        return value if isinstance(value, Vec) else Vec(self, dtype, 1, literal(value, dtype))

    def vector(self, values: Sequence[int], dtype: DType) -> Vec:
        items = ", ".join(f"{type_name(dtype)} {value}" for value in values)
        return Vec(self, dtype, len(values), f"<{items}>")

    def declared(self, name: str, returns: str, operands: Sequence[Vec | Pointer]) -> str:
        """The instruction that calls an intrinsic or a function of the C library."""
        types = ", ".join(operand.type for operand in operands)
        self._declarations[f"declare {returns} @{name}({types})"] = None
        return f"call {returns} @{name}({', '.join(map(str, operands))})"

    def call(self, function: Pointer, *operands: Int | Pointer) -> Vec:
        """Call another function that was built here."""
        typed = (x if isinstance(x, Pointer) else self.const(x, int64) for x in operands)
        return self.value(int64, 1, f"call i64 {function.name}({', '.join(map(str, typed))})")

    def words_on_stack(self, count: Int) -> Pointer:
        return Pointer(self, int64, self.assign(f"alloca i64, {self.const(count, int64)}"))

    # Control flow

    def _enter(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    def _branch(self, condition: Vec, if_true: str, if_false: str) -> None:
        self.emit(f"br {condition}, label %{if_true}, label %{if_false}")

    def leave(self, result: Int = 0) -> None:
        self.emit(f"ret {self.const(result, int64)}")
        self._enter(self._fresh(""))
        self.emit("unreachable")

    @contextmanager
    def when(self, condition: Vec, carrying: Sequence[Carried] = ()) -> Iterator[None]:
        inside, after = self._fresh(""), self._fresh("")
        before, skipped = self._block, [carried.value for carried in carrying]
        self._branch(condition, inside, after)
        self._enter(inside)
        yield
        if self._lines[-1] != "unreachable":
            self.emit(f"br label %{after}")
        last = self._block
        self._enter(after)
        for carried, old in zip(carrying, skipped, strict=True):
            new = carried.value
            phi = f"phi {new.type} [{old.name}, %{before}], [{new.name}, %{last}]"
            carried.value = new.renamed(self.assign(phi))

    @contextmanager
    def repeat(self, go_on: Callable[[], Vec], carrying: Sequence[Carried] = ()) -> Iterator[None]:
        """Run the block once, and then again for as long as `go_on` emits true."""
        head, after, before = self._fresh(""), self._fresh(""), self._block
        self.emit(f"br label %{head}")
        self._enter(head)
        phis, initial = len(self._lines), [carried.value for carried in carrying]
        names = [self.assign("") for _ in carrying]
        for carried, name in zip(carrying, names, strict=True):
            carried.value = carried.value.renamed(name)
        yield
        self._branch(go_on(), head, after)
        for line, (old, carried) in enumerate(zip(initial, carrying, strict=True), phis):
            sources = f"[{old.name}, %{before}], [{carried.value.name}, %{self._block}]"
            self._lines[line] += f"phi {old.type} {sources}"
        self._enter(after)

    @contextmanager
    def loop(self, stop: Int, step: Int = 1, carrying: Sequence[Carried] = ()) -> Iterator[Vec]:
        """Count from zero up to `stop`, which is positive."""
        counter = Carried(self.const(0, int64))
        with self.repeat(lambda: counter.value < stop, [counter, *carrying]):
            yield counter.value
            counter.value += step


class VectorLoop:
    """Covers `count` elements with whole vectors, and the rest with one masked vector.

    `whole` and `ragged` say whether there can be any of each; no code is emitted otherwise.
    """

    def __init__(
        self, code: Function, count: Int, lanes: int, *, whole: bool = True, ragged: bool = True
    ) -> None:
        self.code, self.lanes, self.whole = code, lanes, whole
        self.count = self.covered = code.const(count, int64)
        self.mask: Vec | None = None
        if ragged and lanes > 1:
            self.covered = self.count & -lanes
            rest = (self.count & (lanes - 1)).convert("trunc", int32)
            self.mask = code.vector(range(lanes), int32) < rest

    def run(
        self, body: Callable[[Int, Vec | None], None], carrying: Sequence[Carried] = ()
    ) -> None:
        """Emit `body(start, mask)` for the whole vectors, and again for the rest."""
        code = self.code
        if self.mask is None:
            with code.loop(self.count, self.lanes, carrying) as start:
                body(start, None)
        elif not self.whole:
            body(0, self.mask)
        else:
            with code.when(self.covered > 0, carrying):  # noqa: SIM117
                with code.loop(self.covered, self.lanes, carrying) as start:
                    body(start, None)
            with code.when(self.covered < self.count, carrying):
                body(self.covered, self.mask)
