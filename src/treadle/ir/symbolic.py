"""Sizes that are known only when a program runs, so that one program serves many lengths.

A `Symbolic` stands where an `int` does, and never gives a wrong answer. Its arithmetic is exact. A
comparison is proved from the bounds of its symbols, or else is decided by the sizes at hand and
becomes a condition of their `Symbols`. Whatever needs the number itself, as `int` and `range` do,
gets it under the condition that it stays the same.

A length that is counted from the values of a tensor has no size at hand. It is taken to be at least
2, which the program checks when it runs, and what that does not decide raises `NeedsLength`.
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from treadle.ir import polynomials
from treadle.ir.callers import PACKAGE, takes_any_length
from treadle.ir.formulas import Writer, written
from treadle.ir.polynomials import Terms

#: No tensor is longer.
LONGEST = 1 << 40
_serials = itertools.count(1 << 50)


class NeedsLength(RuntimeError):
    """Something depends on a length that is not known at this point."""


@dataclass(eq=False, slots=True)
class Atom:
    """What the polynomials are made of: a symbol, or a function of other sizes."""

    at_hand: int
    low: int
    high: int
    is_counted: bool
    #: None for a symbol. The one operand of a counted symbol is the most that it can be.
    function: Callable[..., int] | None = None
    operands: tuple[Any, ...] = ()
    #: For a given symbol: see `treadle.ir.lengths.usual`.
    usual: int = 0


class Symbols:
    """The lengths of one trace or one plan, and the conditions on them that it relies on.

    Args:
        seen_by_users: whether code other than Treadle's meets these lengths.
        matches_exact: whether the same call may also run by a plan for its exact sizes, which
            then has to give the same bits.
    """

    def __init__(self, *, seen_by_users: bool = True, matches_exact: bool = True) -> None:
        self.seen_by_users, self.matches_exact = seen_by_users, matches_exact
        self.is_open = True
        #: Whether these are a plan's, which had rather do more work than set a condition.
        self.is_for_a_plan = False
        #: Whether some code has asked for the number behind a size.
        self.needed_a_length = False
        self.atoms: list[Atom] = []
        #: The symbols that a caller gives the sizes of, and those that the program counts.
        self.given: list[Symbolic] = []
        self.counts: list[Symbolic] = []
        #: Sizes that must keep to the bounds given, and others that must not be zero.
        self.bounded: dict[Symbolic, tuple[int, int]] = {}
        self.nonzero: dict[Symbolic, None] = {}
        #: What is assumed of counted lengths: none of these is negative.
        self.assumed: dict[Symbolic, None] = {}
        #: The conditions as a function, until there is a new one.
        self.guard: Callable[..., bool] | None = None
        self.memo: dict[Any, Any] = {}
        self._known: dict[frozenset[Any], Symbolic] = {}

    def new(self, size: int, low: int = 2, high: int = LONGEST, usual: int = 0) -> Any:
        """A length that is `size` this time."""
        assert low <= size <= high
        self.given.append(symbol := self.atom(Atom(size, low, high, False, usual=usual)))
        return symbol

    def counted(self, bound: Any) -> Any:
        """A length between 0 and `bound` that the program finds from the values of a tensor."""
        high = min(max(3, bound.high if type(bound) is Symbolic else bound), LONGEST)
        self.counts.append(symbol := self.atom(Atom(2, 2, high, True, None, (bound,))))
        return symbol

    def close(self) -> None:
        """From now on, what the conditions do not decide raises `NeedsLength`."""
        self.is_open = False

    @property
    def pinned(self) -> list[bool]:
        """For each given symbol, whether the conditions leave it just one size."""
        return [symbol.low == symbol.high for symbol in self.given]

    def admit(self, sizes: Sequence[int]) -> bool:
        """Whether the conditions hold if the given symbols have `sizes`."""
        if self.guard is None:
            source = Writer(self)
            for symbol in self.given:
                source.require(f"{symbol.low} <= {source.name(symbol)} <= {symbol.high}")
            for size, (low, high) in self.bounded.items():
                source.require(f"{low} <= {source.name(size)} <= {high}")
            for size in self.nonzero:
                source.require(source.name(size))
            self.guard = source.function(self.given, "True")
        try:
            return bool(self.guard(*sizes))
        except ZeroDivisionError:
            return False

    def relies_on(self, size: Symbolic, is_bound: bool) -> bool:
        """Whether `size >= 0`, or else `size != 0`, which holds this time, becomes a condition."""
        return True

    def refusal(self, message: str) -> Exception:
        """The error to raise where a length is needed that is not known."""
        return NeedsLength(message)

    def as_float(self, size: Symbolic) -> Any:
        """What stands for `size` in arithmetic with floats."""
        return float(size)

    def atom(self, atom: Atom) -> Symbolic:
        self.atoms.append(atom)
        size: Symbolic = self.polynomial({(len(self.atoms) - 1,): 1})
        return size

    def polynomial(self, terms: Terms) -> Any:
        """Equal polynomials are one object, and one without symbols is an `int`."""
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._known:
            self._known[key] = Symbolic(self, terms)
        return self._known[key]

    def applied(self, function: Callable[..., int], operands: Any, low: int, high: int) -> Any:
        """`function(*operands)`, which lies between `low` and `high`."""
        key = (function, *map(_token, operands))
        if key not in self.memo:
            is_counted = any(type(x) is Symbolic and x.is_counted for x in operands)
            at_hand = function(*[x.at_hand if type(x) is Symbolic else x for x in operands])
            atom = Atom(at_hand, low, high, is_counted, function, tuple(operands))
            self.memo[key] = low if low == high and not is_counted else self.atom(atom)
        return self.memo[key]


def _token(size: Any) -> float:
    """A key for `size` that is quick to hash, and that sets no condition when compared."""
    return size.token if type(size) is Symbolic else size


def terms_of(size: Any) -> Terms:
    return size.terms if type(size) is Symbolic else {(): size} if size else {}


def _arithmetic(operation: Callable[[Any, Any], Any], exact: Any = None) -> tuple[Any, Any]:
    """An operator and its reflection. `exact(symbols, x, y)` does it on whole numbers."""

    def method(order: int) -> Any:
        role = object()

        def operate(self: Symbolic, other: Any) -> Any:
            if type(other) is not int and not (
                type(other) is Symbolic and other.symbols is self.symbols
            ):
                if isinstance(other, int | np.integer):
                    return operate(self, int(other))
                if isinstance(other, float | np.floating):
                    return operation(*(self.symbols.as_float(self), other)[::order])
                plain = isinstance(other, complex | np.ndarray | np.generic)
                return operation(*(int(self), other)[::order]) if plain else NotImplemented
            if exact is None:
                return operation(*(int(self), int(other))[::order])
            key = role, other.token if type(other) is Symbolic else other
            if (result := self.memo.get(key)) is None:
                result = self.memo[key] = exact(self.symbols, *(self, other)[::order])
            return result

        return operate

    return method(1), method(-1)


def _sum(symbols: Symbols, x: Any, y: Any) -> Any:
    return symbols.polynomial(polynomials.total([*terms_of(x).items(), *terms_of(y).items()]))


def _product(symbols: Symbols, x: Any, y: Any) -> Any:
    return symbols.polynomial(polynomials.product(terms_of(x), terms_of(y)))


def _power(symbols: Symbols, x: Any, y: Any) -> Any:
    return math.prod([x] * int(y)) if type(y) is int and y >= 0 else symbols.as_float(x) ** y


def _ratio(symbols: Symbols, x: Any, y: Any) -> Any:
    x, y = (symbols.as_float(size) if type(size) is Symbolic else size for size in (x, y))
    return x / y


def _quotient(symbols: Symbols, x: Any, y: Any) -> Any:
    exact = polynomials.exact_quotient(terms_of(x), terms_of(y)) if terms_of(y) else None
    # A plan divides a size by one of its factors, which is right even where both are zero.
    if (exact is None or not symbols.is_for_a_plan) and y <= 0:
        return -x // -y if y else 1 // 0
    if exact is not None:
        return symbols.polynomial(exact)
    if (common := polynomials.common_factor(terms_of(x), terms_of(y))) != {(): 1}:
        factor = symbols.polynomial(common)
        return (x // factor) // (y // factor)
    if type(y) is int:
        whole = {m: c // y for m, c in x.terms.items() if not (m and c % y) and c // y}
        if whole:
            return (part := symbols.polynomial(whole)) + (x - part * y) // y
        constant = x.terms.get((), 0)
        inner = (x - constant).atom
        if inner and inner.function is operator.floordiv and type(by := inner.operands[1]) is int:
            return (inner.operands[0] + constant * by) // (by * y)
    tops, bottoms = ((n.low, n.high) if type(n) is Symbolic else (n,) for n in (x, y))
    ends = [top // max(1, bottom) for top in tops for bottom in bottoms]
    quotient = symbols.applied(operator.floordiv, (x, y), min(ends), max(ends))
    if type(y) is int and type(quotient) is Symbolic and not quotient.is_counted:
        for size in (rest := x - quotient * y, y - 1 - rest):
            size.narrow(is_condition=False)
    return quotient


def _comparison(
    operation: Callable[[Any, Any], bool], whole: Callable[[float], int], decide: Any
) -> Any:
    """`whole` turns a float into the integer that compares alike; `decide` gets `x - y`."""

    def compare(self: Symbolic, other: Any) -> Any:
        if isinstance(other, float | np.floating):
            if not math.isfinite(other):
                return operation(0, other)
            other = whole(float(other))
        elif not isinstance(other, int | np.integer):
            return operation(int(self), other) if type(other) is np.ndarray else NotImplemented
        self.meet(other)
        return decide(self - other)

    return compare


def _nonzero(size: Any) -> bool:
    return size.is_nonzero() if type(size) is Symbolic else size != 0


def _not_negative(size: Any) -> bool:
    return size.is_not_negative() if type(size) is Symbolic else size >= 0


@final
class Symbolic:
    """A polynomial in the atoms of `symbols`, which lies between `low` and `high`."""

    __slots__ = (
        *("_bounds", "_core", "_hash", "at_hand", "is_counted", "memo", "symbols", "terms"),
        "token",
    )
    #: NumPy leaves arithmetic to the reflected operators.
    __array_priority__ = 100

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self._hash = next(_serials)
        self.token = self._hash + 0.5
        self.memo: dict[Any, Any] = {}
        self.at_hand, self.is_counted = 0, False
        for monomial, value in terms.items():
            for number in monomial:
                value *= symbols.atoms[number].at_hand
                self.is_counted |= symbols.atoms[number].is_counted
            self.at_hand += value
        self._core: tuple[Symbolic, int, int] | None = None
        self._bounds: tuple[int, int] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    @property
    def atom(self) -> Atom | None:
        """The atom that it is, if it is no more than that."""
        (monomial, coefficient), *others = self.terms.items()
        alone = coefficient == len(monomial) == 1 and not others
        return self.symbols.atoms[monomial[0]] if alone else None

    @property
    def text(self) -> str:
        """Its formula."""

        def name(number: int) -> str:
            atom = self.symbols.atoms[number]
            if not atom.function:
                return f"n{number}"
            operands = (x.text if type(x) is Symbolic else str(x) for x in atom.operands)
            return f"{atom.function.__name__.lstrip('_')}({', '.join(operands)})"

        return written(self.terms, name)

    # Bounds. They are kept for the core of a size, so that `n > 8` also decides `2 * n > 10`.

    def _as_core(self) -> tuple[Symbolic, int, int]:
        """The `core`, `scale` and `shift` with which it is `core * scale + shift`."""
        if self._core is None:
            moving = {monomial: c for monomial, c in self.terms.items() if monomial}
            scale = math.gcd(*moving.values()) * (1 if moving[max(moving)] > 0 else -1)
            core = self.symbols.polynomial({m: c // scale for m, c in moving.items()})
            self._core = core, scale, self.terms.get((), 0)
        return self._core

    @property
    def bounds(self) -> tuple[int, int]:
        core, scale, shift = self._as_core()
        if core._bounds is None:
            atoms = self.symbols.atoms
            core._bounds = polynomials.bounds(core.terms, lambda n: (atoms[n].low, atoms[n].high))
        low, high = core._bounds if scale > 0 else core._bounds[::-1]
        return low * scale + shift, high * scale + shift

    @property
    def low(self) -> int:
        return self.bounds[0]

    @property
    def high(self) -> int:
        return self.bounds[1]

    def narrow(self, *, is_condition: bool) -> None:
        """Note that it is not negative: as a condition, or because the caller knows so."""
        core, scale, shift = self._as_core()
        low, high = core.bounds
        if scale > 0:
            core._bounds = max(low, -(shift // scale)), high
        else:
            core._bounds = low, min(high, shift // -scale)
        if atom := core.atom:
            atom.low, atom.high = core._bounds
        if is_condition:
            self.symbols.bounded[core], self.symbols.guard = core._bounds, None

    # Decisions

    def is_not_negative(self) -> bool:
        low, high = self.bounds
        if low < 0 <= high:
            self._require_size_at_hand()
            bound = self if self.at_hand >= 0 else -1 - self
            if self.symbols.relies_on(bound, is_bound=True):
                bound.narrow(is_condition=True)
            return self.at_hand >= 0
        if self.is_counted:
            self._assume(self if low >= 0 else -1 - self, tests_equality=False)
        return low >= 0

    def meet(self, other: Any) -> None:
        """Before a comparison with 0 or 1: a size made from a counted one is also at least 2."""
        if not self.is_counted or type(other) is not int or other not in (0, 1):
            return
        if self.low < 2 <= self.high and all(c > 0 for m, c in self.terms.items() if m):
            self.symbols.assumed[self] = None
            (self - 2).narrow(is_condition=False)

    def __bool__(self) -> bool:
        self.meet(0)
        return self.is_nonzero()

    def is_nonzero(self) -> bool:
        core, scale, shift = self._as_core()
        if shift % scale:
            return True
        low, high = self.bounds
        if low > 0 or high < 0:
            if self.is_counted:
                self._assume((self if low > 0 else -self) - 1, tests_equality=True)
            return True
        if low == high:
            if self.is_counted:
                self.assume_zero()
            return False
        reduced, assumed = core + shift // scale, self.symbols.assumed
        if self.is_counted and reduced in assumed and -reduced in assumed:
            return False
        if reduced not in self.symbols.nonzero:
            self._require_size_at_hand()
            if self.at_hand and not self.symbols.relies_on(self, is_bound=False):
                return True
            if not self.at_hand or 0 in (low, high):
                return not (self.is_not_negative() and (-self).is_not_negative())
            self.symbols.nonzero[reduced] = self.symbols.guard = None
        return True

    def __index__(self) -> int:
        if self.is_counted:
            self._require_size_at_hand()
        if self.low < self.high:
            _nonzero(self - self.at_hand)
            self.symbols.needed_a_length = True
        return self.at_hand

    def _require_size_at_hand(self) -> None:
        if self.is_counted:
            raise self.symbols.refusal("This needs a length that depends on a tensor's values.")
        if not self.symbols.is_open:
            raise self.symbols.refusal("This needs a length that was kept from a recording.")

    def assume_zero(self) -> None:
        """Have the program check that it is zero. It depends on a counted length."""
        core, scale, shift = self._as_core()
        if not shift % scale:
            reduced = core + shift // scale
            self.symbols.assumed |= dict.fromkeys([reduced, -reduced])

    def _assume(self, size: Symbolic, *, tests_equality: bool) -> None:
        """Have the program check `size >= 0`, unless the code that asks is right either way."""
        if self.symbols.seen_by_users and not takes_any_length(tests_equality=tests_equality):
            self.symbols.assumed[size] = None

    def __eq__(self, other: Any) -> Any:
        if self is other:
            return True
        if type(other) is Symbolic and other.symbols is not self.symbols:
            return False
        if isinstance(other, float | np.floating):
            return float(other).is_integer() and not self - int(other)
        if isinstance(other, int | np.integer):
            self.meet(other)
            return not _nonzero(self - other)
        return int(self) == other if type(other) is np.ndarray else NotImplemented

    def __hash__(self) -> int:
        # In a user's dict or set, it has to find the number that it is equal to.
        is_exposed = self.symbols.seen_by_users and self.symbols.is_open
        if is_exposed and not sys._getframe(1).f_code.co_filename.startswith(PACKAGE):
            return hash(int(self))
        return self._hash

    __ge__ = _comparison(operator.ge, math.ceil, _not_negative)
    __lt__ = _comparison(operator.lt, math.ceil, lambda d: not _not_negative(d))
    __gt__ = _comparison(operator.gt, math.floor, lambda d: _not_negative(d - 1))
    __le__ = _comparison(operator.le, math.floor, lambda d: not _not_negative(d - 1))

    # Arithmetic

    __add__, __radd__ = _arithmetic(operator.add, _sum)
    __sub__, __rsub__ = _arithmetic(operator.sub, lambda symbols, x, y: _sum(symbols, x, -y))
    __mul__, __rmul__ = _arithmetic(operator.mul, _product)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _quotient)
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda _, x, y: x - x // y * y)
    __divmod__, __rdivmod__ = _arithmetic(divmod, lambda _, x, y: (x // y, x % y))
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, _ratio)
    __pow__, __rpow__ = _arithmetic(operator.pow, _power)[0], _arithmetic(operator.pow)[1]
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __xor__, __rxor__ = _arithmetic(operator.xor)

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(int(self), digits)

    def __pos__(self) -> Symbolic:
        return self

    __floor__ = __ceil__ = __trunc__ = __copy__ = __pos__

    def __deepcopy__(self, memo: object) -> Symbolic:
        return self

    # All else needs the number.

    def __repr__(self) -> str:
        return repr(int(self)) if self.symbols.is_open and not self.is_counted else self.text

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __reduce_ex__(self, protocol: object) -> Any:
        return int, (int(self),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)
