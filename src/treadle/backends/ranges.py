"""Run a graph that has symbolic lengths, through one plan for each range of them."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, final

from treadle.backends.base import Backend, Executable, totals
from treadle.ir.graph import Graph, Value
from treadle.ir.lengths import at_most, least, most, varies
from treadle.ir.subgraphs import values_of
from treadle.ir.substitution import Substitution, formula
from treadle.ir.symbolic import NeedsLength, Symbolic, Symbols
from treadle.ir.types import Array

_RECENT_SIZES = 256
#: Memory is planned for the top of the ranges. Each entry says into how many ranges an octave
#: falls, as long as no value at their top has more elements than this. With 0 they are wider still.
_FINENESS = ((0, 1 << 22), (1, 1 << 26), (4, math.inf))
#: Counted lengths first get the room at which no value has more elements than this.
_MOST_UNUSED, _LEAST_ROOM = 1 << 26, 64


class OutOfRoom(NeedsLength):
    """A program has counted more than it has memory for. Its `args` are that and the bound."""


class Range(NamedTuple):
    low: int
    high: int
    #: What tasks and tiles are chosen for.
    usual: int


def range_of(size: int, per_octave: int) -> Range:
    """The widest end at 16, 64 and 256, and from there on at each power of two."""
    bits = (size - 1).bit_length()
    if not per_octave and bits <= 8:
        high = 1 << max(4, bits + bits % 2)
        return Range(2 if high == 16 else high // 4 + 1, high, high // 2)
    width = max(1, (1 << bits - 1) // max(1, per_octave))
    high = (size + width - 1) // width * width
    return Range(high - width + 1, high, high - width // 2)


@final
class Ranged(Executable):
    """Each plan is made when it is first needed. A back end without lengths gets exact graphs."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        assert graph.symbols
        self.graph, self.symbols, self.backend = graph, graph.symbols, backend
        # As they are now: a later backward pass may add conditions, which are not about this graph.
        self._bounds = [symbol.bounds for symbol in self.symbols.given]
        self._solved, self._assumed = _solved(self.symbols), list(self.symbols.assumed)
        self.plans: list[tuple[Symbols, Executable]] = []
        self._recent: dict[tuple[int, ...], Executable] = {}
        #: No plan has memory for a counted length beyond this. It grows when one is found.
        self.room = 0
        if self.symbols.counts and not backend.takes_lengths:
            raise NeedsLength(f"On {backend.device}, no length can depend on values.")

    def at(self, sizes: Sequence[int]) -> Executable:
        """The program for `sizes`, which the graph's symbols must admit."""
        if not self.symbols.matches_exact:  # an operation remembers its programs itself
            return self.program(sizes)
        program = self._recent.get(key := tuple(sizes))
        if program is None:
            if len(self._recent) >= _RECENT_SIZES:
                self._recent = {}
            program = _Growing(self, key) if self.symbols.counts else self.program(sizes)
            self._recent[key] = program
        return program

    def run(self, inputs: tuple[Array, ...]) -> tuple[list[Array], Exception | None]:
        return self.at(()).run(inputs)

    def describe(self) -> str:
        return self.at([symbol.at_hand for symbol in self.symbols.given]).describe()

    def program(self, sizes: Sequence[int]) -> Executable:
        for symbols, program in self.plans:
            if symbols.admit(sizes):
                return program.at(sizes)
        # No lock, which a forked child could find held: at worst, two threads plan the same.
        if not self.backend.takes_lengths:
            values = dict(zip(self.symbols.given, sizes, strict=True))
            return self.backend.compile(Substitution(values)(self.graph))
        graph = self._for_the_range_of(sizes)
        assert graph.symbols
        program = self.backend.compile(graph)
        graph.symbols.close()
        totals.pins += graph.symbols.needed_a_length
        self.plans = [(graph.symbols, program), *self.plans]
        return program.at(sizes)

    def _for_the_range_of(self, sizes: Sequence[int]) -> Graph:
        symbols = Symbols(seen_by_users=False, matches_exact=self.symbols.matches_exact)
        symbols.is_for_a_plan = True
        solved, given, ranges = self._solved, self.symbols.given, self._ranges(sizes)
        values: dict[Symbolic, Any] = {}
        for old, size, own, near in zip(given, sizes, self._bounds, ranges, strict=True):
            low, high = max(own[0], near.low), min(own[1], near.high)
            values[old] = (
                symbols.new(size) if old in solved else symbols.new(size, low, high, near.usual)
            )
        values |= Substitution(values)(solved)
        substitution = Substitution(values, symbols)
        if counts := substitution(self.symbols.counts):  # which so keep their order
            room = max(self.room, self._first_room([near.high for near in ranges], counts))
            for count in counts:
                at_most(count, room)
        symbols.assumed = dict.fromkeys(substitution(self._assumed))
        graph: Graph = substitution(self.graph)
        for x in _varying_in(graph) if counts else ():
            for size in x.shape:
                most(size)  # so that the program checks it: comparisons rely on it too
        return graph

    def _ranges(self, sizes: Sequence[int]) -> list[Range]:
        for per_octave, most_elements in _FINENESS:
            ranges = [range_of(size, per_octave) for size in sizes]
            nothing_counted = [0] * len(self.symbols.counts)
            if self._largest(*(near.high for near in ranges), *nothing_counted) <= most_elements:
                break
        return ranges

    def _first_room(self, sizes: Sequence[int], counts: Sequence[Symbolic]) -> int:
        """A few rows may be chosen out of very many, and memory for all of them not be there."""
        room = max(map(most, counts))
        while room > _LEAST_ROOM:
            if self._largest(*sizes, *(min(most(n), room) for n in counts)) <= _MOST_UNUSED:
                break
            room //= 2
        return room

    def _largest(self, *sizes: int) -> int:
        """The most elements that a value has at these lengths."""
        with contextlib.suppress(ZeroDivisionError):
            return max(self._elements(*sizes))
        return 0

    @functools.cached_property
    def _elements(self) -> Callable[..., list[int]]:
        sizes = dict.fromkeys(x.size for x in _varying_in(self.graph) if varies(x.size))
        return formula([0, *sizes], self.symbols, len(self.symbols.counts))


@final
class _Growing(Executable):
    """A program that counts lengths, and is planned again if it has no room for one."""

    def __init__(self, ranged: Ranged, sizes: Sequence[int]) -> None:
        self._ranged, self._sizes = ranged, sizes
        self._program = ranged.program(sizes)

    def run(self, inputs: tuple[Array, ...]) -> tuple[list[Array], Exception | None]:
        ranged = self._ranged
        for _ in range(len(ranged.symbols.counts) + 2):
            outputs, failure = self._program.run(inputs)
            if not isinstance(failure, OutOfRoom) or operator.gt(*failure.args):
                break
            if (count := failure.args[0]) > ranged.room:
                ranged.room, ranged.plans = 2 * count, []
            self._program = ranged.program(self._sizes)
        return outputs, failure

    def describe(self) -> str:
        return self._program.describe()


def _varying_in(graph: Graph) -> Iterator[Value]:
    yield from (x for x in values_of(graph) if varies(*x.shape))
    for body in dict.fromkeys(body for node in graph.nodes for body in node.regions):
        yield from _varying_in(body)


def _solved(symbols: Symbols) -> dict[Symbolic, Any]:
    """The symbols that the conditions make a function of others, as `n1 == n0 + 1` does."""
    solved: dict[Symbolic, Any] = {}
    for size, (low, high) in symbols.bounded.items():
        if low != high or not varies(zero := Substitution(solved)(size - low)):
            continue
        choices = {}
        for symbol in reversed(symbols.given):
            value = symbol - zero * zero.terms.get(next(iter(symbol.terms)), 0)
            if symbol not in solved and Substitution({symbol: symbol + 1})(value) is value:
                choices[symbol] = value
        # A sum has tighter bounds than a difference.
        if best := min(choices.items(), key=lambda item: least(item[1]) < 0, default=None):
            solved = Substitution(dict([best]))(solved) | dict([best])
    return solved
