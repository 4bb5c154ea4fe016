"""A compiled graph on the CPU: usually one foreign call."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.base import Executable, timelines, totals
from treadle.backends.cpu import driver, pool
from treadle.backends.cpu.arrays import ALIGNED_RESULT, aligned_empty, lasting_empty
from treadle.backends.cpu.host import Caller
from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.linker import Linker
from treadle.backends.cpu.stopwatch import Stopwatch, stages_of
from treadle.backends.cpu.target import CpuTarget
from treadle.backends.cpu.words import Words
from treadle.backends.ranges import OutOfRoom
from treadle.backends.timing import report, timed_on_host
from treadle.compiler import make_plan
from treadle.compiler.plan import Command, Gate, HostCall
from treadle.ir.graph import Graph
from treadle.ir.lengths import is_counted, most, usual
from treadle.ir.primitives.creation import table
from treadle.ir.substitution import evaluate
from treadle.ir.symbolic import NeedsLength
from treadle.ir.types import Array, Shape, TensorType

#: Arenas that no call is using. Programs share them, so memory follows the largest and not the sum.
_spare_arenas: list[Array] = []
_NO_ARENA = np.empty(0, np.uint8)
#: An arena this large is given back when the program that needed it goes.
_LARGE_ARENA = 16 << 20
#: A shorter program keeps the interpreter's lock: to get it back can take a thread milliseconds.
_BRIEF_NANOSECONDS = 20_000
_UNTIMED = contextlib.nullcontext()
_SIGNATURE = (ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)
_KEEPING_THE_LOCK = ctypes.PYFUNCTYPE(*_SIGNATURE)
_RELEASING_THE_LOCK = ctypes.CFUNCTYPE(*_SIGNATURE)

# The C library hands freed memory back to the system, to be faulted in again by the next eager
# step, until it has seen a larger block freed. This one, which is never touched, tells it so.
np.empty(31 << 20, np.uint8)


class _Segment(NamedTuple):
    """Native steps that run in one foreign call."""

    steps: Sequence[Command]
    #: The word at which their records start.
    start: int


class CpuExecutable(Executable):
    def __init__(self, graph: Graph, isa: Isa) -> None:
        target = CpuTarget(isa)
        self.plan = plan = make_plan(graph, target)
        self._linker = linker = Linker(plan, len(graph.inputs), isa)
        runs = [list(run) for _, run in itertools.groupby(plan.steps, _is_on_host)]
        linked = iter(linker.link([run for run in runs if not _is_on_host(run[0])]))
        self._segments: list[Caller | _Segment] = []
        counts = 0
        for run in runs:
            if not _is_on_host(run[0]):
                self._segments.append(_Segment(run, next(linked)))
            for call in run:
                if isinstance(call, HostCall):
                    self._segments.append(
                        caller := Caller(call, linker.entries, graph.symbols, counts)
                    )
                    counts += caller.symbol is not None

        self._stopwatches: dict[int, Stopwatch] = {}
        self._tail = tuple(linker.tail)
        self._has_tables = any(type(entry) is dict for entry in self._tail)
        self._parallel = any(stage.cuts for stage, _ in stages_of(plan.steps))
        duration = sum(
            target.time(stage.sized(usual)) * usual(runs) for stage, runs in stages_of(plan.steps)
        )
        prototype = _KEEPING_THE_LOCK if duration < _BRIEF_NANOSECONDS else _RELEASING_THE_LOCK
        self._launch = pool.native(driver.run_kernels, prototype)
        self._arena_bytes, self._scratch_bytes = plan.arena_bytes, linker.scratch_bytes
        if plan.arena_bytes > _LARGE_ARENA:
            weakref.finalize(linker, _spare_arenas.clear)

        self._symbols = graph.symbols
        self._formulas = Words(linker.words, [like.shape for like in plan.outputs], graph.symbols)
        linker.words.clear()
        if not graph.symbols:
            self._load(())

    def at(self, sizes: Sequence[int]) -> CpuExecutable:
        if not self._symbols:
            return self
        program = object.__new__(_Counting if self._symbols.counts else CpuExecutable)
        vars(program).update(vars(self))
        program._load(sizes)
        return program

    def _load(self, sizes: Sequence[int]) -> None:
        self._sizes = list(sizes)
        self._words, self._origin, shapes = self._formulas.at(sizes)
        self._allocators = list(map(_allocator, shapes, self.plan.outputs))
        if self._has_tables:
            self._has_tables = False
            self._tail = tuple(
                table.reference(np, **self._sized(x)) if type(x) is dict else x for x in self._tail
            )
        only = self._segments[0] if len(self._segments) == 1 else None
        self._records = self._address(only.start) if isinstance(only, _Segment) else None

    def _address(self, word: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._origin + 8 * word)

    def describe(self) -> str:
        return self.plan.summary()

    def run(self, inputs: tuple[Array, ...]) -> tuple[list[Array], Exception | None]:
        team = pool.team() if self._parallel else pool.ALONE
        outputs = []
        for allocate in self._allocators:
            outputs.append(allocate())
        try:
            arena = _spare_arenas.pop()
        except IndexError:
            arena = _NO_ARENA
        if len(arena) < (needed := self._arena_bytes + team.size * self._scratch_bytes):
            del arena
            arena = lasting_empty((needed,), _NO_ARENA.dtype)
        arrays = (arena, *inputs, *outputs, *self._tail)
        if self._records and not timelines:
            totals.launches += 1
            stopped = self._launch(team.address, self._records, arrays)
        else:
            stopped = self._run_in_segments(team, arrays)
        failure = self._first_failure(arrays) if stopped else None
        _spare_arenas.append(arena)
        return outputs, failure

    def _run_in_segments(self, team: pool.Pool, arrays: tuple[Array, ...]) -> bool:
        for segment in self._segments:
            if isinstance(segment, Caller):
                with timed_on_host(segment.node) if timelines else _UNTIMED:
                    self._call_host(segment, arrays)
            else:
                totals.launches += 1
                if timelines:
                    stopped = self._launch_timed(segment, team, arrays)
                else:
                    stopped = self._launch(team.address, self._address(segment.start), arrays)
                if stopped:
                    return True
        return False

    def _launch_timed(self, segment: _Segment, team: pool.Pool, arrays: tuple[Array, ...]) -> bool:
        start = segment.start
        if start not in self._stopwatches:
            self._stopwatches[start] = Stopwatch(segment.steps, self._linker.places)
        stopwatch, words = self._stopwatches[start], self._formulas.copy(self._words)
        times, address = stopwatch.attach(words), words.ctypes.data + 8 * start
        began = time.perf_counter()
        stopped: bool = self._launch(team.address, address, arrays)
        report(lambda: stopwatch.events(times, began, self._sized))
        return stopped

    def _call_host(self, call: Caller, arrays: tuple[Array, ...]) -> None:
        call.store(call.compute(arrays, self._sizes), arrays, self._sizes)

    def _sized(self, x: Any) -> Any:
        """`x` with the lengths that are known."""
        return evaluate(x, self._symbols, self._sizes) if self._symbols else x

    def _first_failure(self, arrays: tuple[Array, ...]) -> Exception:
        gate = next(step for step in self.plan.steps if isinstance(step, Gate))
        counts = len(self._symbols.counts) if self._symbols else 0
        for call in gate.checks:
            caller = Caller(call, self._linker.entries, self._symbols, counts)
            try:
                caller.compute(arrays, self._sizes)
            except Exception as error:
                return error.with_traceback(None)
        raise AssertionError("the gate closed, but no check failed")


class _Counting(CpuExecutable):
    """A program in which host calls find lengths, which the later segments read."""

    def run(self, inputs: tuple[Array, ...]) -> tuple[list[Array], Exception | None]:
        assert self._symbols
        own = object.__new__(_Counting)  # other threads may be running it too
        vars(own).update(vars(self))
        own._load(self._sizes)
        try:
            outputs, failure = CpuExecutable.run(own, inputs)
        except NeedsLength as error:
            return [allocate() for allocate in own._allocators], error.with_traceback(None)
        for i, like in enumerate(self.plan.outputs):
            if is_counted(*like.shape):
                shape = own._sized(like.shape)
                outputs[i] = outputs[i][: math.prod(shape)].reshape(shape).copy()
        return outputs, failure

    def _call_host(self, call: Caller, arrays: tuple[Array, ...]) -> None:
        results = call.compute(arrays, self._sizes)
        if call.symbol is not None:
            self._sizes.append(count := call.count_in(results))
            if count > most(call.symbol):
                raise OutOfRoom(count, most(call.symbol.atom.operands[0]))
            if not self._formulas.update(self._words, self._sizes):
                raise NeedsLength(
                    f"A length of {count} was counted, for which this was not recorded."
                )
        call.store(results, arrays, self._sizes)


def _is_on_host(step: Command) -> bool:
    return isinstance(step, HostCall)


def _allocator(shape: Shape, like: TensorType) -> Callable[[], Array]:
    large = math.prod(shape) * like.dtype.itemsize >= ALIGNED_RESULT
    return functools.partial(aligned_empty if large else np.empty, shape, like.dtype.numpy)
