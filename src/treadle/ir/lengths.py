"""Functions of sizes, each of which is an `int` or a `Symbolic`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from treadle.ir import polynomials
from treadle.ir.symbolic import Symbolic, terms_of


def varies(*sizes: Any) -> bool:
    return Symbolic in map(type, sizes)


def is_counted(*sizes: Any) -> bool:
    """Whether any of them depends on the values of a tensor, and so may turn out to be zero."""
    return any(type(size) is Symbolic and size.is_counted for size in sizes)


def with_elements(size: Any) -> Any:
    """`size`. If that is counted, the program will stop where it is zero."""
    if type(size) is Symbolic and size.is_counted and size.symbols.seen_by_users:
        size.symbols.assumed[size - 1] = None
    return size


def most(size: Any) -> int:
    """The top of its range, which is what memory is planned for.

    Bounds take each count to be at least 2, so `n - count` passes its own at 0 and 1. A program
    therefore checks each such top that its plan has asked for.
    """
    if type(size) is not Symbolic:
        return size
    symbols = size.symbols
    if size.is_counted and symbols.is_for_a_plan and symbols.is_open and not _rises(size):
        symbols.assumed[size.high - size] = None
    return size.high


def _rises(size: Symbolic) -> bool:
    """Whether it plainly is no larger for a smaller count."""
    atoms = size.symbols.atoms
    return all(
        coefficient > 0 and not any(atoms[n].function for n in monomial)
        for monomial, coefficient in size.terms.items()
        if any(atoms[n].is_counted for n in monomial)
    )


def least(size: Any) -> int:
    return size.low if type(size) is Symbolic else size


def usual(size: Any) -> int:
    """What it is in the middle of its range, for a choice that bears only on speed."""
    if type(size) is not Symbolic:
        return size
    if usual not in size.memo:
        size.memo[usual] = _in_the_middle(size)
    value: int = min(max(size.memo[usual], size.low), size.high)
    # An extent or a stride may not vanish, since that would be another kind of loop.
    return value or (size.at_hand > 0) - (size.at_hand < 0)


def _in_the_middle(size: Symbolic) -> int:
    if atom := size.atom:
        if atom.function:
            return atom.function(*map(usual, atom.operands))
        return usual(atom.operands[0]) // 4 if atom.is_counted else atom.usual
    part = size.symbols.polynomial
    terms = [c * math.prod([usual(part({(n,): 1})) for n in m]) for m, c in size.terms.items()]
    # A difference of two lengths from one range is not usually zero.
    sign = 1 if size.at_hand >= 0 else -1
    return sign * max(sign * sum(terms), sum(map(abs, terms)) // 8)


def at_hand(size: Any) -> int:
    """What it is this time. No program may depend on that."""
    return size.at_hand if type(size) is Symbolic else size


def text(size: Any) -> str:
    return f"({size.text})" if type(size) is Symbolic else str(size)


def same(x: Any, y: Any) -> bool:
    """Whether two sizes, or tuples of them, are equal at all lengths."""
    if x is y or type(x) is Symbolic or type(y) is Symbolic:
        return x is y
    if isinstance(x, tuple) and isinstance(y, tuple):
        return len(x) == len(y) and all(map(same, x, y))
    return bool(x == y)


def agree(x: Any, y: Any) -> bool:
    """`x == y`, for sizes or shapes that an operation refuses unless they are equal.

    A counted length is therefore taken to be as it must, which the program checks.
    """
    if isinstance(x, tuple):
        return len(x) == len(y) and all(map(agree, x, y))
    gap = x - y
    if type(gap) is Symbolic and gap.is_counted and gap.low <= 0 <= gap.high:
        gap.assume_zero()
    return bool(x == y)


def divides(divisor: Any, size: Any) -> bool:
    """Whether it does so at all lengths."""
    if not varies(divisor, size):
        return not size % divisor
    return polynomials.exact_quotient(terms_of(size), terms_of(divisor)) is not None


def gcd(x: Any, y: Any) -> Any:
    """A size that divides both at all lengths, and is as large as can be told."""
    if not varies(x, y):
        return math.gcd(x, y)
    if same(x, 0) or same(y, 0):
        return x + y
    symbols = (x if type(x) is Symbolic else y).symbols
    factors = [polynomials.common_factor(terms_of(size)) for size in (x, y)]
    x, y = x // symbols.polynomial(factors[0]), y // symbols.polynomial(factors[1])
    rest = x if divides(x, y) else y if divides(y, x) else 1
    return symbols.polynomial(polynomials.common_factor(*factors)) * rest


def smaller(*sizes: Any) -> Any:
    return functools.reduce(functools.partial(_extreme, min), sizes)


def larger(*sizes: Any) -> Any:
    return functools.reduce(functools.partial(_extreme, max), sizes)


def _extreme(choose: Callable[..., int], x: Any, y: Any) -> Any:
    gap = x - y
    if type(gap) is not Symbolic or (not gap.is_counted and (gap.low >= 0 or gap.high <= 0)):
        return x if (least(gap) >= 0) == (choose is max) else y
    bounds = choose(least(x), least(y)), choose(most(x), most(y))
    return gap.symbols.applied(choose, (x, y), *bounds)


def computed(function: Callable[..., int], *sizes: Any, low: int, high: int) -> Any:
    """`function(*sizes)`, which is called again for each new length and keeps to these bounds."""
    for size in sizes:
        if type(size) is Symbolic:
            return size.symbols.applied(function, sizes, low, high)
    return function(*sizes)


def settled(size: Any) -> int:
    """The number behind a size that is the same at most lengths, under the condition that it is."""
    if type(size) is not Symbolic:
        return size
    return size.at_hand if size == size.at_hand else int(size)


def bit_length(size: Any) -> int:
    """That of `size`, under the condition that it keeps to its octave."""
    return next(bits for bits in itertools.count() if size < 1 << bits)


def at_most(size: Any, bound: int) -> Any:
    """`size`, of which the caller knows more than its formula shows."""
    if type(size) is Symbolic:
        (bound - size).narrow(is_condition=False)
    return size
