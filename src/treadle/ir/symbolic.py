"""Sizes that are known only when a program runs, so that one plan serves many lengths.

A `Symbolic` stands where an `int` does in a shape or a stride. Its arithmetic is exact, and it is
equal to another only if it is so at every length. It is ordered by its value at the longest
lengths. It cannot become an `int` or a `float`, so code that needs the actual number raises
`TypeError` where it might have computed a wrong one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class _Atom(NamedTuple):
    """A length, or a quotient that is not exact."""

    text: str
    usual: int
    most: int


#: From each product of atoms, which are sorted, to its coefficient.
type _Terms = dict[tuple[_Atom, ...], int]


class Symbolic:
    """A polynomial in lengths. Its `repr` is a Python expression that computes it."""

    __slots__ = ("_key", "most", "terms", "usual")
    __array_ufunc__ = None

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        self._key = frozenset(terms.items())
        self.usual = sum(c * math.prod([a.usual for a in atoms]) for atoms, c in terms.items())
        self.most = sum(c * math.prod([a.most for a in atoms]) for atoms, c in terms.items())

    def __repr__(self) -> str:
        terms = (
            "*".join([str(c)] * (c != 1 or not atoms) + [atom.text for atom in atoms])
            for atoms, c in self.terms.items()
        )
        return "+".join(terms)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Symbolic and self._key == other._key

    def __lt__(self, other: int) -> bool:
        return self.most < most(other)

    def __le__(self, other: int) -> bool:
        return self.most <= most(other)

    def __gt__(self, other: int) -> bool:
        return self.most > most(other)

    def __ge__(self, other: int) -> bool:
        return self.most >= most(other)

    def __add__(self, other: Any) -> Any:
        if type(other) is int and not other:
            return self
        return _sum([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int) and other in (0, 1):
            return self if other else 0
        pairs = ((ours, theirs) for ours in self.terms.items() for theirs in _terms(other).items())
        return _sum((tuple(sorted(a + b)), c * d) for (a, c), (b, d) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self.most >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        """Zero only if it is so at every length."""
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self


def length(number: int, *, usual: int, most: int) -> Any:
    """The length with this number among those of a program. It is at least 2."""
    return Symbolic({(_Atom(f"n{number}", usual, most),): 1})


def most(size: Any) -> int:
    return size.most if type(size) is Symbolic else size


def usual(size: Any) -> int:
    return size.usual if type(size) is Symbolic else size


def varies(*sizes: Any) -> bool:
    return Symbolic in map(type, sizes)


def gcd(x: Any, y: Any) -> Any:
    """The greatest size that divides both at every length."""
    if not varies(x, y):
        return math.gcd(x, y)
    terms = [*_terms(x).items(), *_terms(y).items()]
    shared = Counter(terms[0][0])
    for atoms, _ in terms:
        shared &= Counter(atoms)
    return _sum([(tuple(sorted(shared.elements())), math.gcd(*(c for _, c in terms)))])


def formula(sizes: object, count: int) -> Callable[..., Any]:
    """The function from `count` lengths to `sizes`, which are lists and tuples of sizes."""
    return eval(f"lambda {', '.join(f'n{number}' for number in range(count))}: {sizes!r}")


def _terms(size: Any) -> _Terms:
    if type(size) is Symbolic:
        return size.terms
    if not isinstance(size, int):
        raise TypeError(f"A length that is not yet known cannot be combined with {size!r}.")
    return {(): size} if size else {}


def _sum(terms: Iterable[tuple[tuple[_Atom, ...], int]]) -> Any:
    total: _Terms = {}
    for atoms, coefficient in terms:
        total[atoms] = total.get(atoms, 0) + coefficient
    total = {atoms: coefficient for atoms, coefficient in total.items() if coefficient}
    return Symbolic(total) if any(total) else total.get((), 0)


def _quotient(x: Any, y: Any) -> Any:
    (divisor, by), *others = _terms(y).items()
    parts = [(Counter(atoms), c) for atoms, c in _terms(x).items()]
    if not others and all(c % by == 0 and Counter(divisor) <= atoms for atoms, c in parts):
        return _sum((tuple((atoms - Counter(divisor)).elements()), c // by) for atoms, c in parts)
    atom = _Atom(f"(({x})//({y}))", usual(x) // usual(y), most(x) // most(y))
    return Symbolic({(atom,): 1})
