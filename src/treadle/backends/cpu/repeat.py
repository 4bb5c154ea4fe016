"""Run one program many times in one foreign call, each time on other rows of its inputs.

The program's own records stand between two more: one that copies the rows in, and one that moves
the outputs on and jumps back. So each turn is a transaction, and has the bits of a single run.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeGuard, final

import numpy as np

from treadle.backends.base import Executable, timelines
from treadle.backends.cpu import driver, isa, jit, pool
from treadle.backends.cpu.arrays import aligned_empty
from treadle.backends.cpu.builder import Function
from treadle.backends.cpu.driver import Record
from treadle.backends.cpu.program import _RELEASING_THE_LOCK, CpuExecutable
from treadle.ir.dtypes import int64, uint8
from treadle.ir.types import Array

_MEMMOVE = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0


class Feed(NamedTuple):
    """In each turn a contiguous input is `source[rows[turn]]`. `rows` is contiguous int64."""

    source: Array
    rows: Array


def can_repeat(program: Executable) -> TypeGuard[CpuExecutable]:
    """Whether it is one foreign call. A profile times the kernels of each run apart."""
    return type(program) is CpuExecutable and program._records is not None and not timelines


@final
class Repeated(CpuExecutable):
    """`turns` runs of `program`, for one use. Its outputs are theirs, stacked.

    It ends before the first turn in which a check fails, and reports only the first turn's failure.
    """

    def __init__(self, program: CpuExecutable, feeds: Mapping[int, Feed], turns: int) -> None:
        """`feeds` are by the position of their input."""
        vars(self).update(vars(program))
        self._feeds, self._turns = feeds, turns
        self._launch = pool.native(driver.run_kernels, _RELEASING_THE_LOCK)
        self._outputs = [allocate() for allocate in program._allocators]
        self._allocators = [
            functools.partial(np.empty, (turns, *x.shape), x.dtype) for x in self._outputs
        ]
        self._program = program
        #: How many turns have stored their writes.
        self.finished = 0

    def run(self, inputs: tuple[Array, ...]) -> tuple[list[Array], Exception | None]:
        entries, arrays = self._linker.entries, list(inputs)
        words = _Words()
        copies = []
        for position, (source, rows) in self._feeds.items():
            arrays[position] = aligned_empty(inputs[position].shape, inputs[position].dtype)
            if source.size:
                offsets, piece = _pieces(source)
                where = entries.input + position, source.ctypes.data, source.strides[0]
                parts = words.add(rows), rows.shape[1], words.add(offsets), len(offsets), piece
                arguments = np.array([0, _MEMMOVE, *where, *parts, rows.size])
                copies.append((_routine(_copy_rows), arguments))
        begun = np.zeros(1, np.int64)

        counter = entries.constant + len(self._tail)
        self._tail += (begun,)  # any array will do to make room for the counter
        moves = [len(self._outputs) + 1, counter, counter, -1]
        for entry, output in enumerate(self._outputs, entries.output):
            moves += [entry, entry, output.nbytes]
        point = _routine(driver.point)
        turn = [
            words.record([(_routine(_count), begun), *copies]),
            self._own_records(),
            words.record([(point, np.array(moves))]),
        ]
        turn[-1][[Record.BACK, Record.COUNTER]] = sum(map(len, turn)), counter
        first = words.record([(point, np.array([1, counter, 0, self._turns]))])
        self._records = ctypes.c_void_p(words.add(np.concatenate([first, *turn, [0]])))

        outputs, stopped = super().run(tuple(arrays))
        self.finished = int(begun[0]) - (stopped is not None)
        if not self.finished:
            return self._program.run(inputs)
        return [x[: self.finished] for x in outputs], None

    def _own_records(self) -> Array:
        """Those of the program, without the one that ends them."""
        assert self._records and self._records.value
        start = stop = (self._records.value - self._origin) // 8
        while self._words[stop + Record.TASKS]:
            stop += Record.WORDS
        return self._words[start:stop]

    def _first_failure(self, arrays: tuple[Array, ...]) -> Exception:
        return RuntimeError("a single run tells which check has failed")


@final
class _Words(list[Array]):
    """Keeps alive the arrays whose addresses the records hold."""

    def add(self, words: Array) -> int:
        self.append(words)
        return words.ctypes.data

    def record(self, stages: list[tuple[int, Array]]) -> Array:
        """That of a kernel with one task, which calls each routine with its arguments."""
        pairs = [word for routine, arguments in stages for word in (routine, self.add(arguments))]
        record = np.zeros(Record.WORDS, np.int64)
        record[: Record.STAGES] = 1
        record[Record.STAGES] = self.add(np.array([len(stages), *pairs]))
        record[Record.GATE] = -1
        return record


def _pieces(source: Array) -> tuple[Array, int]:
    """Where the contiguous pieces of a row start within it, and their size, all in bytes."""
    outer, piece = list(zip(source.shape, source.strides, strict=True))[1:], source.itemsize
    while outer and (outer[-1][0] == 1 or outer[-1][1] == piece):
        piece *= outer.pop()[0]
    offsets = np.zeros(1, np.int64)
    for size, stride in outer:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return offsets, piece


@functools.cache
def _loaded(emit: Callable[[], str]) -> jit.MachineCode:
    return jit.load(isa.host(), emit)


def _routine(emit: Callable[[], str]) -> int:
    return _loaded(emit).address


def _count() -> str:
    """A routine that adds one to its argument."""
    code = Function()
    arguments, _, _ = (code.pointer_parameter(int64) for _ in range(3))
    arguments[0] += 1
    return code.finish()


def _copy_rows() -> str:
    """A routine that fills an input with its next rows.

    Its arguments are the rows copied so far; the address of `memmove`; the input's entry in the
    table; the source's address and stride; the address of the rows' numbers and how many a turn
    has; the address, the number and the size of the `_pieces`; and the rows of all turns.
    """
    code = Function()
    arguments, table, _ = (code.pointer_parameter(int64) for _ in range(3))
    move, target = arguments.follow(1, uint8), table.follow(arguments[2], uint8)
    source, stride = arguments.follow(3, uint8), arguments[4]
    rows, count = arguments.follow(5, int64) + arguments[0], arguments[6]
    offsets, pieces, size = arguments.follow(7, int64), arguments[8], arguments[9]
    with code.loop(count) as i, code.loop(pieces) as j:
        start = source + (rows[i] * stride + offsets[j])
        code.call(move, target + (i * pieces + j) * size, start, size)
    arguments[0] += count
    # Shuffled rows miss the cache, so those of the next turn arrive while this one runs.
    with code.when(arguments[0] < arguments[10]), code.loop(count) as i:
        (source + rows[count + i] * stride).prefetch()
    return code.finish()
