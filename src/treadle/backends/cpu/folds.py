"""What a reduction carries through its loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import final

from treadle.backends.cpu.builder import Carried, Function
from treadle.backends.cpu.operations import operate
from treadle.backends.cpu.values import Vec
from treadle.compiler.kernel import Store, identity
from treadle.ir.dtypes import DType


@final
class Total:
    """The fold of a store so far. A compensated sum has a second word, for what rounding drops."""

    def __init__(self, code: Function, store: Store, dtype: DType, lanes: int) -> None:
        assert store.combine
        self.combine = store.combine
        start = code.const(identity(store.combine, dtype), dtype).splat(lanes)
        self.carried = [Carried(start) for _ in range(2 if store.compensated else 1)]

    @property
    def words(self) -> list[Vec]:
        return [carried.value for carried in self.carried]

    def add(self, term: Vec, mask: Vec | None) -> None:
        """Lanes outside of `mask` stay as they are."""
        for carried, new in zip(self.carried, self.joined(self.words, [term]), strict=True):
            carried.value = new if mask is None else mask.select(new, carried.value)

    def joined(self, x: Sequence[Vec], y: Sequence[Vec]) -> list[Vec]:
        if len(x) == 1:
            return [operate(self.combine, x[0], y[0])]
        total = x[0] + y[0]  # Knuth's two-sum
        taken = total - x[0]
        rest = x[1] + ((x[0] - (total - taken)) + (y[0] - taken))
        return [total, rest + y[1] if len(y) > 1 else rest]

    def across_lanes(self) -> list[Vec]:
        words = self.words
        while (lanes := words[0].lanes) > 1:
            halves = range(lanes // 2), range(lanes // 2, lanes)
            words = self.joined(*([x.shuffle(x, half) for x in words] for half in halves))
        return words


def rounded(words: Sequence[Vec]) -> Sequence[Vec]:
    """The same sum, of which the first word has all that it can hold."""
    if len(words) == 1:
        return words
    high, low = words
    low = low.eq(low).select(low, 0)  # beside an infinite sum it is NaN
    total = high + low
    rest = low - (total - high)
    return total, rest.eq(rest).select(rest, 0)
