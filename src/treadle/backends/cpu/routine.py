"""Lift the sizes out of a stage, so that its machine code serves stages of other sizes too.

A routine is `(arguments, table, task)`, three arrays of words. `arguments` has the numbers that
were lifted, `table` the address of each array of the program, and `task` is a `Task`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from treadle.backends.cpu.builder import Carried, Function
from treadle.backends.cpu.values import Int, Pointer, Vec, smaller, times
from treadle.compiler.kernel import Access, Buffer, Index, Instr, Stage, Store
from treadle.compiler.memory import aligned
from treadle.ir.dtypes import DType, int64, uint8
from treadle.ir.lengths import same, varies

GRID_RANK = 3


class Task(IntEnum):
    """The words that tell a routine which task it is running."""

    SCRATCH = 0
    #: Zero if this thread has already run this launch of the kernel, for another task or turn.
    AFRESH = 1
    PLACE = 2
    WORDS = PLACE + GRID_RANK


class Scratch:
    """Hands out a thread's scratch memory to the stages of one kernel, in order."""

    def __init__(self, reserved: int) -> None:
        self._floor = self._next = self.end = reserved

    def next_stage(self) -> None:
        self._next = self._floor

    def take(self, nbytes: int, *, lasting: bool) -> int:
        """What is `lasting` goes above all that any stage has had, and later stages go above it."""
        start = self.end if lasting else self._next
        self._next = start + aligned(nbytes)
        self.end = max(self.end, self._next)
        if lasting:
            self._floor = self.end
        return start


class Argument(NamedTuple):
    slot: int


type Lifted = int | Argument


class Place(NamedTuple):
    """A lifted `Access`, or a lifted `Index` if it has no `dtype`."""

    dtype: DType | None
    #: The entry of the table; None for scratch memory.
    array: Argument | None
    #: In bytes, for an access.
    offset: Lifted
    strides: tuple[Lifted, ...]
    steps: tuple[Lifted, ...] = ()


class Extent(NamedTuple):
    whole: Lifted
    #: If tasks divide it: the axis of the grid, and the size of a block.
    cut: tuple[int, Lifted] | None
    #: If a task takes several blocks: the size of its part.
    part: Lifted | None = None


#: For a buffer: its entry in the table (None in scratch memory), and its offset in bytes.
type Locate = Callable[[Buffer], tuple[int | None, int]]


def is_unit(stride: int) -> bool:
    return same(stride, 1) or same(stride, -1)


class Lifter:
    """Collects the arguments of one stage. Strides of ±1 along `vector_axis` stay constants."""

    def __init__(self, stage: Stage, vector_axis: int, locate: Locate) -> None:
        self.stage, self.vector_axis, self.locate = stage, vector_axis, locate
        self.arguments: list[int] = []
        self._shared: dict[Hashable, Any] = {}

    def lift(self, number: int) -> Argument:
        self.arguments.append(number)
        return Argument(len(self.arguments) - 1)

    def _once(self, role: Hashable, number: int) -> Argument:
        """Equal numbers in one role share an argument, and so a register."""
        if (role, number) not in self._shared:
            self._shared[role, number] = self.lift(number)
        return self._shared[role, number]

    def extents(self) -> tuple[Extent, ...]:
        stage = self.stage
        cuts = {axis: (g, self.lift(block)) for g, (axis, block) in enumerate(stage.cuts)}
        parts = (
            {part.axis: self.lift(part.block)} if stage.is_nested and (part := stage.parts) else {}
        )
        sizes = enumerate(stage.extents)
        return tuple(Extent(self.lift(n), cuts.get(a), parts.get(a)) for a, n in sizes)

    def index(self, index: Index) -> Place:
        return Place(None, None, self.lift(index.offset), *self._motion(index))

    def access(self, access: Access) -> Place:
        if access not in self._shared:
            dtype, (array, offset) = access.buffer.dtype, self.locate(access.buffer)
            self._shared[access] = Place(
                dtype,
                None if array is None else self.lift(array),
                self.lift(offset + access.at.offset * dtype.itemsize),
                *self._motion(access.at),
            )
        return self._shared[access]

    def _motion(self, index: Index) -> tuple[tuple[Lifted, ...], tuple[Lifted, ...]]:
        strides = tuple(
            n if same(n, 0) or (is_unit(n) and axis == self.vector_axis) else self._once(axis, n)
            for axis, n in enumerate(index.strides)
        )
        steps = enumerate(index.steps)
        return strides, tuple(0 if same(n, 0) else self._once(("task", g), n) for g, n in steps)

    def body(self) -> tuple[Instr, ...]:
        lifts: dict[str, Any] = {"load": self.access, "index": self.index, "const": self._constant}
        return tuple(
            instr._replace(attr=lifts[instr.op](instr.attr)) if instr.op in lifts else instr
            for instr in self.stage.body
        )

    def _constant(self, bits: int) -> Lifted:
        return self.lift(bits) if varies(bits) else bits

    def stores(self) -> tuple[tuple[Place, Store], ...]:
        blank: Any = None
        return tuple((self.access(s.access), s._replace(access=blank)) for s in self.stage.stores)


#: Where each place points, at the indices of the loops that are open.
type Cursors = dict[Place, Any]


class Routine(Function):
    def __init__(self, *, has_ldexp: bool) -> None:
        super().__init__(has_ldexp=has_ldexp)
        self._arguments, self._table, self._task = (self.pointer_parameter(int64) for _ in range(3))
        self._scratch = self._task.follow(Task.SCRATCH, uint8)

    def number(self, lifted: Lifted) -> Int:
        """Load it where it will dominate its uses: LLVM does not move loads."""
        return lifted if isinstance(lifted, int) else self._arguments[lifted.slot]

    def starts_afresh(self) -> Vec:
        return self._task[Task.AFRESH].ne(0)

    def is_at_first_block(self) -> Vec:
        return self._task[Task.PLACE].eq(0)

    def function(self, argument: Argument) -> Pointer:
        return self._arguments.follow(argument.slot, uint8)

    def scratch(self, offset: Lifted, dtype: DType) -> Pointer:
        return (self._scratch + self.number(offset)).to(dtype)

    def extent(self, extent: Extent) -> Int:
        whole = self.number(extent.whole)
        if extent.cut is None:
            return whole
        if extent.part is not None:
            part = self.number(extent.part)
            whole = smaller(part, whole - self._task[Task.PLACE + 1] * part)
        block = self.number(extent.cut[1])
        return smaller(block, whole - self._task[Task.PLACE + extent.cut[0]] * block)

    def corner(self, place: Place) -> Pointer | Vec:
        """Where `place` points at the corner of this task."""
        start: Pointer | Vec
        if place.dtype is None:
            start = self.const(self.number(place.offset), int64)
        elif place.array is None:
            start = self.scratch(place.offset, place.dtype)
        else:
            array = self._table.follow(self.number(place.array), uint8)
            start = (array + self.number(place.offset)).to(place.dtype)
        for axis, step in enumerate(place.steps):
            if step != 0:
                start += self._task[Task.PLACE + axis] * self.number(step)
        return start


class Walker:
    """Moves the cursors of some places along the axes."""

    def __init__(self, code: Routine, places: list[Place]) -> None:
        self.corners: Cursors = {place: code.corner(place) for place in dict.fromkeys(places)}
        strides = dict.fromkeys(stride for place in places for stride in place.strides)
        self._strides = {stride: code.number(stride) for stride in strides}

    def stride(self, place: Place, axis: int) -> Int:
        return self._strides[place.strides[axis]]

    def advance(self, cursors: Cursors, axis: int, count: Int) -> Cursors:
        moving = dict.fromkeys(place.strides[axis] for place in cursors)
        distances = {stride: times(count, self._strides[stride]) for stride in moving}
        return {place: at + distances[place.strides[axis]] for place, at in cursors.items()}


class Blocks:
    """Loops over blocks. `cursors` and `extents` follow: where the block starts, and its size."""

    def __init__(self, code: Routine, places: list[Place], extents: Sequence[Extent]) -> None:
        self.code = code
        self.walker = Walker(code, places)
        self.cursors: Cursors = dict(self.walker.corners)
        self.extents = {axis: code.extent(extent) for axis, extent in enumerate(extents)}

    @contextmanager
    def along(self, axis: int, size: Int = 1, carrying: Sequence[Carried] = ()) -> Iterator[Vec]:
        cursors, extent = self.cursors, self.extents[axis]
        with self.code.loop(extent, size, carrying) as start:
            self.cursors = self.walker.advance(cursors, axis, start)
            single = isinstance(size, int) and size == 1
            self.extents[axis] = 1 if single else smaller(size, extent - start)
            yield start
        self.cursors, self.extents[axis] = cursors, extent
