"""The form of a kernel, which all back ends share.

    Kernel   a grid of independent tasks, each of which runs the same stages on its own block
    Stage    loops over a box of axes, around a scalar expression and the stores of its results
    Access   a buffer and a position in it that is affine in the axes and in the task

It says what is computed and which task computes it. Tiles, packing and the vector axis are left
to the back end.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from treadle.ir.dtypes import DType, float32, float64, int64
from treadle.ir.graph import Source
from treadle.ir.interpreter import QUIET
from treadle.ir.lengths import computed, most, same, text, usual, varies
from treadle.ir.types import Scalar, Shape

Space = Literal["input", "output", "constant", "arena", "task"]


@dataclass(eq=False, slots=True)
class Buffer:
    dtype: DType
    #: In elements.
    size: int
    space: Space = "arena"
    #: Which input, output or constant it is; or else its offset in bytes, once memory is planned.
    place: int = 0
    #: For an input: whether the plan stores new values into it.
    is_updated: bool = False

    @property
    def nbytes(self) -> int:
        """At the longest lengths, if its size varies."""
        return most(self.size) * self.dtype.itemsize

    @property
    def usual_bytes(self) -> int:
        return usual(self.size) * self.dtype.itemsize


class Index(NamedTuple):
    """`offset + sum(axes * strides) + sum(task * steps)`, where axes count from a task's corner."""

    strides: Shape
    offset: int = 0
    steps: Shape = ()

    def reach(self, extents: Sequence[int]) -> tuple[int, int]:
        """The least and the greatest value within one task."""
        ends = [self.offset, self.offset]
        for stride, extent in zip(self.strides, extents, strict=True):
            ends[stride > 0] += stride * (extent - 1)
        return ends[0], ends[1]


class Access(NamedTuple):
    buffer: Buffer
    at: Index
    #: Whether a computed number of elements, already clamped into range, is added to the position.
    gathered: bool = False


class Instr(NamedTuple):
    """One scalar operation. `args` are the positions of earlier instructions in the same body.

    op        attr                 args
    const     the bits, unsigned; or, if they depend on lengths, as those of an int64
    index     an `Index`
    load      an `Access`          the gathered offset, if any
    product                                           (the sum of the stage's factors)
    others                         the operands of the elementwise primitive of that name

    16-bit floats are only loaded, stored and cast, to and from float32.
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    attr: Any = None

    @staticmethod
    def const(value: Scalar | Bits, dtype: DType) -> Instr:
        if isinstance(value, Bits):
            return Instr("const", dtype, (), value.word)
        if varies(value):
            return Instr("const", dtype, (), value if dtype is int64 else word_of(dtype, value))
        number = QUIET.copy().run(np.asarray(value).astype, dtype.numpy)
        return Instr("const", dtype, (), int(number.view(f"u{dtype.itemsize}")))

    @property
    def number(self) -> Scalar:
        """The value of a constant."""
        size = self.dtype.itemsize
        return np.array(self.attr % (1 << 8 * size), f"u{size}").view(self.dtype.numpy).item()


class Bits(NamedTuple):
    """A constant that depends on lengths, as the int64 whose lowest bits are its own."""

    word: int


def word_of(dtype: DType, *sizes: Any, function: Callable[..., Scalar] | None = None) -> int:
    """The `Bits.word` of `function(*sizes)`, or of the one size itself, as a number of `dtype`."""
    return computed(_encoder(dtype, function), *sizes, low=-(1 << 63), high=(1 << 63) - 1)


@functools.lru_cache(64)
def _encoder(dtype: DType, function: Callable[..., Scalar] | None) -> Callable[..., int]:
    def bits(*sizes: int) -> int:
        value = function(*sizes) if function else sizes[0]
        if function or dtype not in (float32, float64):
            unsigned: int = Instr.const(value, dtype).attr
            return unsigned - (unsigned >> 63 << 64)
        packed = struct.pack("<f" if dtype is float32 else "<d", value)  # far quicker than NumPy
        return int.from_bytes(packed, "little", signed=True)

    return bits


class Store(NamedTuple):
    """What becomes of the instruction at `value`, which is cast to the dtype of the buffer.

    set       it is stored
    reduce    `combine` folds it over the reduced axes, and the result is stored
    total     the same, or the sum of a contraction, but over the earlier blocks of the task too
    running   the same along the one reduced axis, and each intermediate result is stored
    scatter   it is stored `offset` elements further on, in the order of the axes, after `combine`
              (if any) has folded it into what is there
    """

    access: Access
    value: int
    mode: Literal["set", "total", "reduce", "running", "scatter", "rest"] = "set"
    combine: str | None = None
    offset: int | None = None
    #: Whether a sum of float64 keeps what its rounding drops. A store of the mode "rest" that
    #: follows it gets that remainder.
    compensated: bool = False


#: The modes of the stores that happen once for all of the reduced axes.
FOLDING = ("reduce", "total", "rest")


def identity(combine: str, dtype: DType) -> Scalar:
    """The value that folding `combine` starts from."""
    if combine in ("add", "or", "mul", "and"):
        return int(combine in ("mul", "and"))
    if dtype.is_floating_point:
        return -math.inf if combine == "maximum" else math.inf
    limits = np.iinfo(dtype.numpy)
    return int(limits.min if combine == "maximum" else limits.max)


class Cut(NamedTuple):
    """Task `t` takes `block` indices of `axis` from `t * block` on, or all that remain."""

    axis: int
    block: int


class Order(NamedTuple):
    """How the terms of a sum are added, where that is fixed: see `treadle.compiler.sums`."""

    #: The lanes of so many vectors take turns along the one reduced axis. With none, the terms
    #: are added one after another.
    vectors: int
    dtype: DType


@dataclass(frozen=True, eq=False)
class Stage:
    """A map, a reduction or a contraction. Only a counted extent can be zero."""

    extents: Shape
    body: tuple[Instr, ...]
    stores: tuple[Store, ...]
    reduced: tuple[int, ...] = ()
    #: For a contraction: their product is summed over the reduced axes, and the body, its
    #: epilogue, then runs once for each sum.
    factors: tuple[Access, ...] = ()
    #: One for each axis of the kernel's grid.
    cuts: tuple[Cut, ...] = ()
    order: Order | None = None
    #: The one cut that a sum with an `order` can have, and then must. In a kernel whose tasks take
    #: several blocks, every stage has it: `cuts` then has the blocks within such a part.
    parts: Cut | None = None
    #: How many `opaque` nodes came before it. Fusion moves no stage up past one.
    fences: int = 0
    #: The lines whose operations it computes, the main one first.
    sources: tuple[Source, ...] = ()

    @property
    def kind(self) -> Literal["map", "reduce", "contract"]:
        return "contract" if self.factors else "reduce" if self.reduced else "map"

    @functools.cached_property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.extents)) if axis not in self.reduced]

    @functools.cached_property
    def block(self) -> Shape:
        """The extents within a whole task."""
        blocks = dict(self.cuts)
        return tuple(blocks.get(axis, extent) for axis, extent in enumerate(self.extents))

    @property
    def is_nested(self) -> bool:
        """Whether a task takes its part in several blocks."""
        return bool(self.parts and self.cuts) and not any(same(self.parts, c) for c in self.cuts)

    def lengths_along(self, axis: int) -> list[int]:
        """What divides all of these also divides the extent of each block."""
        blocks = (cut.block for cut in (*self.cuts, self.parts) if cut and cut.axis == axis)
        return [self.extents[axis], *blocks]

    @functools.cached_property
    def loads(self) -> list[Access]:
        return [*self.factors, *(instr.attr for instr in self.body if instr.op == "load")]

    @functools.cached_property
    def accesses(self) -> list[Access]:
        return [*(store.access for store in self.stores), *self.loads]

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        return [access.buffer for access in self.loads]

    @functools.cached_property
    def writes(self) -> list[Buffer]:
        return [store.access.buffer for store in self.stores]

    def reindexed(self, change: Callable[[Index, Buffer | None], Index], **fields: Any) -> Stage:
        """A copy with `change` applied to every index, and with other `fields`."""

        def moved(access: Access) -> Access:
            return Access(access.buffer, change(access.at, access.buffer), access.gathered)

        def instruction(instr: Instr) -> Instr:
            if instr.op == "load":
                return instr._replace(attr=moved(instr.attr))
            return instr._replace(attr=change(instr.attr, None)) if instr.op == "index" else instr

        return replace(
            self,
            body=tuple(map(instruction, self.body)),
            stores=tuple(store._replace(access=moved(store.access)) for store in self.stores),
            factors=tuple(map(moved, self.factors)),
            **fields,
        )

    def sized(self, size: Callable[[int], int]) -> Stage:
        """The stage at certain lengths, which `size` puts in."""
        indices = [access.at for access in self.accesses]
        numbers = (n for index in indices for n in (*index.strides, index.offset, *index.steps))
        if not varies(*self.extents, *numbers):
            return self
        return self.reindexed(
            lambda at, _: Index(
                tuple(map(size, at.strides)), size(at.offset), (*map(size, at.steps),)
            ),
            extents=tuple(map(size, self.extents)),
            cuts=tuple(Cut(axis, size(block)) for axis, block in self.cuts),
            parts=self.parts and Cut(self.parts.axis, size(self.parts.block)),
        )

    @property
    def title(self) -> str:
        axes = (
            f"{'sum ' if a in self.reduced else ''}{text(n)}" for a, n in enumerate(self.extents)
        )
        shown = {store.value for store in self.stores}  # which leaves out the work on positions
        for position, instr in reversed(list(enumerate(self.body))):
            if position in shown and instr.op != "load":
                shown.update(instr.args)
        computing = (self.body[p] for p in sorted(shown) if p < len(self.body))
        ops = ["gather" if instr.op == "load" else instr.op for instr in computing if instr.args]
        ops += [store.mode for store in self.stores if store.mode == "scatter"]
        return " ".join([f"{self.kind}[{', '.join(axes)}]", *dict.fromkeys(ops)])

    def lines(self, name: Callable[[Buffer], str]) -> Iterator[str]:
        def affine(index: Index) -> str:
            terms = [f"{text(n)}*t{g}" for g, n in enumerate(index.steps) if not same(n, 0)]
            terms += [f"{text(n)}*i{a}" for a, n in enumerate(index.strides) if not same(n, 0)]
            return " + ".join(
                terms + [text(index.offset)] * (not terms or not same(index.offset, 0))
            )

        def place(access: Access, *offsets: int | None) -> str:
            gathered = "".join(f" + v{offset}" for offset in offsets if offset is not None)
            return f"{name(access.buffer)}[{affine(access.at)}{gathered}]"

        yield self.title
        for position, instr in enumerate(self.body):
            if instr.op == "const":
                value = text(instr.attr) if varies(instr.attr) else repr(instr.number)
            elif instr.op == "index":
                value = affine(instr.attr)
            elif instr.op == "load":
                value = place(instr.attr, *instr.args)
            elif instr.op == "product":
                value = f"sum {' * '.join(map(place, self.factors))}"
            else:
                value = f"{instr.op}({', '.join(f'v{arg}' for arg in instr.args)})"
            yield f"  v{position}: {instr.dtype.name} = {value}"
        for store in self.stores:
            words = (store.mode if store.mode != "set" else None, store.combine)
            how = "".join(f"{word} " for word in words if word)
            yield f"  {place(store.access, store.offset)} = {how}v{store.value}"


class Body:
    """Builds the instructions of a stage, each distinct one once."""

    def __init__(self) -> None:
        self.instructions: list[Instr] = []
        self._positions: dict[Instr, int] = {}

    def add(self, instr: Instr) -> int:
        position = self._positions.setdefault(instr, len(self.instructions))
        if position == len(self.instructions):
            self.instructions.append(instr)
        return position

    def cast(self, position: int, dtype: DType) -> int:
        current = self.instructions[position].dtype
        if current is dtype:
            return position
        if dtype.compute is not dtype and current is not dtype.compute:
            position = self.cast(position, dtype.compute)
        elif current.compute is not current and dtype is not current.compute:
            position = self.cast(position, current.compute)
        return self.add(Instr("cast", dtype, (position,)))

    def include(self, stage: Stage, known: dict[Access, int] | None = None) -> list[Store]:
        """Add what the stores of `stage` need, and return them. `known` loads are not repeated."""
        live = {p for store in stage.stores for p in (store.value, store.offset) if p is not None}
        for position in range(len(stage.body) - 1, -1, -1):
            if position in live:
                live.update(stage.body[position].args)
        moved: dict[int, int] = {}
        for position in sorted(live):
            op, dtype, args, attr = stage.body[position]
            if known and op == "load" and attr in known:
                moved[position] = known[attr]
            else:
                moved[position] = self.add(Instr(op, dtype, tuple([moved[a] for a in args]), attr))
        return [
            store._replace(
                value=moved[store.value],
                offset=None if store.offset is None else moved[store.offset],
            )
            for store in stage.stores
        ]


@dataclass(eq=False)
class Kernel:
    """Tasks that can run in any order or all at once. A grid without axes has one task.

    If a task takes several blocks, one after another, the grid has one axis. An index then steps
    first by the number of the block within its task, and second by the number of the task.
    """

    grid: Shape
    stages: list[Stage]
    #: The buffers of the space "task": each task has its own.
    temporaries: list[Buffer] = field(default_factory=list)
    temporary_bytes: int = 0
    blocks_per_task: int = 1

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.reads]

    @functools.cached_property
    def writes(self) -> list[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.writes]

    @property
    def title(self) -> str:
        return "; ".join(stage.title for stage in self.stages)
