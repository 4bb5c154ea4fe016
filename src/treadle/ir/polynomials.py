"""Polynomials with integer coefficients, in variables that are known by their numbers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable

#: The variables of a product, sorted, each as often as it is a factor.
type Monomial = tuple[int, ...]
#: No coefficient is zero.
type Terms = dict[Monomial, int]


def total(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    sums: Terms = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}


def product(x: Terms, y: Terms) -> Terms:
    return total((tuple(sorted(a + b)), c * d) for a, c in x.items() for b, d in y.items())


def exact_quotient(x: Terms, y: Terms) -> Terms | None:
    """`x / y` by long division, or None if something remains."""
    quotient: Terms = {}
    divisor = max(y, key=_degree_first)
    while x:
        leading = max(x, key=_degree_first)
        rest = list(leading)
        for variable in divisor:
            if variable not in rest:
                return None
            rest.remove(variable)
        times, remainder = divmod(x[leading], y[divisor])
        if remainder:
            return None
        quotient[tuple(rest)] = times
        x = total([*x.items(), *product({tuple(rest): -times}, y).items()])
    return quotient


def _degree_first(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def common_factor(*polynomials: Terms) -> Terms:
    """The greatest single term that divides all of their terms."""
    terms = [term for polynomial in polynomials for term in polynomial.items()]
    shared = Counter(terms[0][0])
    for monomial, _ in terms[1:]:
        shared &= Counter(monomial)
    return {tuple(sorted(shared.elements())): math.gcd(*(c for _, c in terms))}


def bounds(terms: Terms, bounds_of: Callable[[int], tuple[int, int]]) -> tuple[int, int]:
    """No value of `terms` lies outside of these, while its variables keep to their own.

    Each variable is counted from its lower bound. Then none is negative, and terms that offset each
    other, as in `a * b - b`, mostly cancel.
    """
    shifted: list[tuple[Monomial, int]] = []
    for monomial, coefficient in terms.items():
        parts: list[tuple[Monomial, int]] = [((), coefficient)]
        for variable in monomial:
            low = bounds_of(variable)[0]
            parts = [*(((*m, variable), c) for m, c in parts), *((m, c * low) for m, c in parts)]
        shifted += parts
    expanded = total(shifted)
    low = high = expanded.pop((), 0)
    for monomial, coefficient in expanded.items():
        reach = coefficient * math.prod([b - a for a, b in map(bounds_of, monomial)])
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high
