"""Run a graph that has symbolic lengths, through one plan for each range of them."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, final

from treadle.backends.base import Backend, Executable, totals
from treadle.ir.graph import Graph
from treadle.ir.lengths import least, varies
from treadle.ir.subgraphs import values_of
from treadle.ir.substitution import Substitution, formula
from treadle.ir.symbolic import NeedsLength, Symbolic, Symbols
from treadle.ir.types import Array

_RECENT_SIZES = 256
#: Memory is planned for the top of the ranges. Each entry says into how many ranges an octave
#: falls, as long as no value at their top has more elements than this. With 0 they are wider still.
_FINENESS = ((0, 1 << 22), (1, 1 << 26), (4, math.inf))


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
        self._lock = threading.RLock()
        if self.symbols.counts and not backend.takes_lengths:
            raise NeedsLength(f"On {backend.device}, no length can depend on values.")

    def at(self, sizes: Sequence[int]) -> Executable:
        """The program for `sizes`, which the graph's symbols must admit."""
        if not self.symbols.matches_exact:  # an operation remembers its programs itself
            return self._program(sizes)
        program = self._recent.get(key := tuple(sizes))
        if program is None:
            with self._lock:
                if len(self._recent) >= _RECENT_SIZES:
                    del self._recent[next(iter(self._recent))]
                program = self._recent[key] = self._program(sizes)
        return program

    def run(self, inputs: tuple[Array, ...]) -> tuple[list[Array], Exception | None]:
        return self.at(()).run(inputs)

    def describe(self) -> str:
        return self.at([symbol.at_hand for symbol in self.symbols.given]).describe()

    def _program(self, sizes: Sequence[int]) -> Executable:
        for symbols, program in self.plans:
            if symbols.admit(sizes):
                return program.at(sizes)
        with self._lock:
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
        substitution(self.symbols.counts)  # so that they keep their order
        symbols.assumed = dict.fromkeys(substitution(self._assumed))
        graph: Graph = substitution(self.graph)
        return graph

    def _ranges(self, sizes: Sequence[int]) -> list[Range]:
        for per_octave, most_elements in _FINENESS:
            ranges = [range_of(size, per_octave) for size in sizes]
            if max(self._elements(*(near.high for near in ranges))) <= most_elements:
                break
        return ranges

    @functools.cached_property
    def _elements(self) -> Any:
        sizes = dict.fromkeys(size for size in _sizes_in(self.graph) if not size.is_counted)
        return formula([0, *sizes], self.symbols)


def _sizes_in(graph: Graph) -> Iterator[Any]:
    yield from (x.size for x in values_of(graph) if varies(*x.shape) and varies(x.size))
    for body in dict.fromkeys(body for node in graph.nodes for body in node.regions):
        yield from _sizes_in(body)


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
