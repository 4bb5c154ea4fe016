"""The numbers that the driver and the routines read, at the lengths of a call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, final

import numpy as np

from treadle.backends.cpu.linker import Link
from treadle.ir.lengths import is_counted, most, varies
from treadle.ir.substitution import formula
from treadle.ir.symbolic import Symbolic, Symbols
from treadle.ir.types import Array, Shape


@final
class _Group:
    """The words that can be computed once `counts` lengths have been counted, and `others`."""

    def __init__(
        self, words: dict[int, Any], others: Sequence[Any], symbols: Symbols, counts: int
    ) -> None:
        numbers: dict[Any, int] = {}
        self.which = np.array([numbers.setdefault(n, len(numbers)) for n in words.values()], int)
        self.places = np.array(list(words), int)
        self.distinct = len(numbers)
        self.formula = formula([*numbers, *others], symbols, counts)

    def write(self, words: Array, sizes: Sequence[int]) -> list[int]:
        """Put them into `words`, and give the others."""
        values = self.formula(*sizes)
        words[self.places] = np.array(values[: self.distinct], np.int64)[self.which]
        return values[self.distinct :]


@final
class Words:
    """Those of a linker, and the `shapes` of the outputs. A counted one gets room for the most."""

    def __init__(self, words: list[Any], shapes: Sequence[Shape], symbols: Symbols | None) -> None:
        self._links = np.flatnonzero([type(word) is Link for word in words])
        self._fixed = np.array([0 if type(word) is Symbolic else word for word in words], np.int64)
        self._shapes = [(most(math.prod(s)),) if is_counted(*s) else s for s in shapes]
        self._groups: list[_Group] = []
        if symbols:
            self._given = len(symbols.given)
            known = _Known(symbols)
            varying: list[dict[int, Any]] = [{} for _ in range(len(symbols.counts) + 1)]
            for place, word in enumerate(words):
                if varies(word):
                    varying[known.after(word)][place] = word
            for counts, group in enumerate(varying):
                assumed = [size for size in symbols.assumed if known.after(size) == counts]
                others = assumed if counts else list(itertools.chain(*self._shapes))
                self._groups.append(_Group(group, others, symbols, counts))

    def at(self, sizes: Sequence[int]) -> tuple[Array, int, Sequence[Shape]]:
        """The words for these given lengths, their address, and the shapes."""
        words, shapes = self._fixed, self._shapes
        if self._groups:
            words = words.copy()
            dimensions = iter(self._groups[0].write(words, sizes))
            shapes = [tuple(itertools.islice(dimensions, len(shape))) for shape in shapes]
        origin = words.ctypes.data
        words[self._links] += origin
        return words, origin, shapes

    def copy(self, words: Array) -> Array:
        """Of what `at` gave, with links that lead into the copy."""
        copy = words.copy()
        copy[self._links] += copy.ctypes.data - words.ctypes.data
        return copy

    def update(self, words: Array, sizes: Sequence[int]) -> bool:
        """Fill in what follows from the last of `sizes`. False if more was assumed of that."""
        try:
            assumed = self._groups[len(sizes) - self._given].write(words, sizes)
        except ZeroDivisionError:  # a divisor was assumed not to be zero
            return False
        return min(assumed, default=0) >= 0


@final
class _Known:
    def __init__(self, symbols: Symbols) -> None:
        self._after = {symbol: i + 1 for i, symbol in enumerate(symbols.counts)}

    def after(self, size: Any) -> int:
        """How many lengths have to be counted before `size` is known."""
        if not is_counted(size):
            return 0
        if size not in self._after:
            atom = size.atom
            numbers = set().union(*size.terms)
            parts = atom.operands if atom else [size.symbols.polynomial({(n,): 1}) for n in numbers]
            self._after[size] = max(map(self.after, parts))
        return self._after[size]
