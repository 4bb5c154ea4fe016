"""Write a launch as a Triton function. Its arguments are addresses, and all else is built in."""

from __future__ import annotations

import re
from typing import NamedTuple

from treadle.backends.cuda.launches import Launch, Part, conflict
from treadle.backends.cuda.operations import HELPERS, stored_as, type_name
from treadle.backends.cuda.source import Lines, Tile
from treadle.backends.cuda.stages import write_tile
from treadle.compiler.kernel import Buffer, Stage
from treadle.ir.dtypes import DType, int64

ENTRY = "kernel"


class Module(NamedTuple):
    """The source of a function `ENTRY` and its helpers. It expects `tl`, `jit` and so on."""

    text: str
    warps: int


class Setting(NamedTuple):
    """How the buffers of a launch are reached, and what it must heed."""

    precision: str
    #: Those that have two arguments: where in a table an address lies, and an offset from that.
    tabled: frozenset[Buffer] = frozenset()
    #: Those that may not start at a multiple of 16 bytes.
    unaligned: frozenset[Buffer] = frozenset()
    #: It does nothing if this boolean is set.
    gate: Buffer | None = None
    #: Whether it may start while the launch before it still runs, and has to wait for that itself.
    overlaps: bool = False
    #: A counter on the device and a word on the host, which it sets to 1 when all else is there.
    signal: tuple[Buffer, Buffer] | None = None


def emit(launch: Launch, setting: Setting) -> tuple[Module, list[Buffer]]:
    """The module, and the buffers that its arguments stand for."""
    writer = _Writer(setting)
    code, first = writer.code, 0
    block = code.let("block", "tl.program_id(0)")
    for part in launch.parts:
        ours = f"if ({block} >= {first}) & ({block} < {first + part.blocks})"
        with code.block(ours if len(launch.parts) > 1 else None):
            writer.part(part, code.let("block", f"{block} - {first}") if first else block)
        first += part.blocks
    if setting.signal:
        writer.signal(*setting.signal)
    body = "\n".join(code.lines)
    helpers = [text for name, text in HELPERS.items() if re.search(rf"(?<![\w.]){name}\b", body)]
    arguments = ", ".join(name for names in writer.arguments.values() for name in names)
    functions = [*helpers, f"def {ENTRY}({arguments}):\n{body}"]
    text = "\n".join(f"@jit\n{function}\n" for function in functions)
    return Module(text, launch.parts[0].warps), list(writer.arguments)


def _as_pointer(address: str, dtype: DType) -> str:
    return f"({address}).to(tl.pointer_type({type_name(stored_as(dtype))}))"


class _Writer:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.code = Lines()
        self.arguments: dict[Buffer, tuple[str, ...]] = {}

    def address(self, buffer: Buffer) -> str:
        name = f"a{len(self.arguments)}"
        tabled = buffer in self.setting.tabled
        names = self.arguments.setdefault(buffer, (name, f"{name}_offset") if tabled else (name,))
        return f"tl.load({_as_pointer(names[0], int64)}) + {names[1]}" if tabled else names[0]

    def pointer(self, buffer: Buffer, address: str | None = None) -> str:
        pointer = _as_pointer(address or self.address(buffer), buffer.dtype)
        aligned = buffer not in self.setting.unaligned
        return self.code.let("p", f"tl.multiple_of({pointer}, 16)" if aligned else pointer)

    def part(self, part: Part, block: str) -> None:
        code, kernel, gate = self.code, part.kernel, self.setting.gate
        tiles = part.tilings[0].count if part.spread else 1
        *task, tile = code.digits(block, [*kernel.grid, tiles])
        pointers = self._pointers(part, f"({block} // {tiles})")
        if self.setting.overlaps:
            code("cuda.gdc_wait()")
            code("cuda.gdc_launch_dependents()")
        with code.block(f"if tl.load({self.pointer(gate)}) == 0" if gate else None):
            unfinished: list[Stage] = []
            for stage, tiling in zip(kernel.stages, part.tilings, strict=True):
                if any(conflict(stage, earlier) for earlier in unfinished):
                    code.barrier()
                    unfinished.clear()
                unfinished.append(stage)
                with code.loop(1 if part.spread else tiling.count) as turn:
                    whole = Tile(code, stage, task, pointers)
                    write_tile(whole, tiling, tile if part.spread else turn, self.setting.precision)

    def _pointers(self, part: Part, task: str) -> dict[Buffer, str]:
        pointers = {}
        for buffer in dict.fromkeys(part.kernel.reads + part.kernel.writes):
            address = None
            if buffer.space == "task":
                own = f"{task}.to(tl.int64) * {part.kernel.temporary_bytes}"
                address = f"{self.address(part.scratch)} + {own} + {buffer.place}"
            pointers[buffer] = self.pointer(buffer, address)
        return pointers

    def signal(self, counter: Buffer, word: Buffer) -> None:
        # Triton has no fence but the one that comes with an atomic operation.
        self.code.barrier()
        self.code(f"tl.atomic_add({self.pointer(counter)}, 1, sem='acq_rel', scope='sys')")
        self.code(f"tl.store({self.pointer(word)}, 1)")
