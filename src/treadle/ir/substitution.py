"""Put numbers, or other symbols, in the place of symbols."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

from treadle.ir.formulas import Writer
from treadle.ir.graph import Graph, Value
from treadle.ir.lengths import computed, larger, smaller, usual
from treadle.ir.op import Operand, Params, Primitive
from treadle.ir.spans import Span, span
from treadle.ir.symbolic import Symbolic, Symbols
from treadle.ir.types import Shape, TensorType, Typed

_ON_SYMBOLS: dict[Any, Any] = {operator.floordiv: operator.floordiv, min: smaller, max: larger}


@final
class Substitution:
    """Replaces each symbol in `values`, wherever it stands in sizes, tuples, dicts and graphs.

    Other symbols stay. But if there are symbols to go `into`, a counted one gets a twin there.
    """

    def __init__(self, values: Mapping[Symbolic, Any], into: Symbols | None = None) -> None:
        self.into = into
        self._sizes = {symbol.token: value for symbol, value in values.items()}
        self._graphs: dict[Graph, Graph] = {}

    def __call__(self, x: Any) -> Any:
        kind = type(x)
        if kind is Symbolic:
            return self._size(x)
        if kind is Span:
            return span(self(x.start), self(x.count), self(x.step))
        if isinstance(x, tuple | list):
            parts = [part if type(part) is int else self(part) for part in x]
            return kind(*parts) if hasattr(x, "_fields") else kind(parts)
        if kind is dict:
            return {key: self(value) for key, value in x.items()}
        if isinstance(x, Graph):
            if x not in self._graphs:
                self._graphs[x] = x.rewrite(into=_Substituting(self))
                self._graphs[x].symbols = self.into
            return self._graphs[x]
        return x

    def _size(self, size: Symbolic) -> Any:
        if size.token not in self._sizes:
            self._sizes[size.token] = self._new_size(size)
        return self._sizes[size.token]

    def _new_size(self, size: Symbolic) -> Any:
        atom, symbols = size.atom, size.symbols
        if atom is None:
            return sum(
                c * math.prod([self._size(symbols.polynomial({(n,): 1})) for n in monomial])
                for monomial, c in size.terms.items()
            )
        operands = self(atom.operands)
        if atom.function is None:
            return self.into.counted(*operands) if self.into and atom.is_counted else size
        if atom.function in _ON_SYMBOLS:
            return _ON_SYMBOLS[atom.function](*operands)
        return computed(atom.function, *operands, low=atom.low, high=atom.high)


@final
class _Substituting(Graph):
    def __init__(self, substitution: Substitution) -> None:
        super().__init__()
        self.substitution = substitution

    def add_input(self, like: Typed, strides: Shape | None = None) -> Value:
        shape, strides = self.substitution((like.shape, strides))
        return super().add_input(TensorType(shape, like.dtype), strides)

    def add(self, op: Primitive, operands: Sequence[Operand], params: Params) -> tuple[Value, ...]:
        return super().add(op, operands, self.substitution(params))


def evaluate(x: Any, symbols: Symbols, sizes: Sequence[int]) -> Any:
    """`x` when the given symbols have `sizes`, and the counted ones any further of them."""
    return Substitution(dict(zip([*symbols.given, *symbols.counts], sizes, strict=False)))(x)


def has_symbols(x: Any) -> bool:
    (substitution := Substitution({}))(x)
    return bool(substitution._sizes)


def formula(sizes: Sequence[Any], symbols: Symbols, counts: int = 0) -> Callable[..., list[int]]:
    """A quick `evaluate`: from the given symbols and the first `counts` others to `sizes`."""
    source = Writer(symbols)
    result = f"[{', '.join(map(source.name, sizes))}]"
    return source.function([*symbols.given, *symbols.counts[:counts]], result)


def decisive(size: Any) -> Any:
    """What to compare in place of `size`, for a choice that shows in the last bits of a result.

    A program that must give the bits of an exact one goes by the size itself, under a condition.
    Any other goes by what is usual in its range, and so does each for a counted length.
    """
    if type(size) is not Symbolic:
        return size
    symbols = size.symbols
    if not symbols.matches_exact:
        return usual(size)
    expected: dict[Symbolic, Any] = {}
    for symbol in symbols.counts if size.is_counted else ():
        assert symbol.atom
        expected[symbol] = larger(2, Substitution(expected)(symbol.atom.operands[0]) // 4)
    return Substitution(expected)(size) if expected else size
