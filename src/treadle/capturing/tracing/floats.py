"""Python floats whose value may differ in each replay.

Arithmetic on them is written down as Python, and done again by the replay, so it is exactly that
of the eager run. A comparison becomes a guard on its outcome. Where the value itself is needed,
the trace starts again with an ordinary float, and the recording holds for that value alone.

A float that comes from a counted size, such as `1 / len(x[mask])`, is not known before the program
runs. Arithmetic on it goes into the graph, and Python cannot have its value.
"""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from typing import Any, final

import numpy as np

from treadle.capturing.writer import Code
from treadle.core.errors import CaptureError
from treadle.ir.dtypes import float64
from treadle.ir.graph import Graph, Value
from treadle.ir.lengths import same
from treadle.ir.primitives import pointwise
from treadle.ir.primitives.control import check
from treadle.ir.symbolic import NeedsLength

#: Below this, rounding a quotient to a float never takes it to a whole number.
_EXACT = 1 << 53
#: What a program can compute of the floats that come from counted sizes.
_PRIMITIVES: dict[Callable[..., Any], Callable[..., Value]] = {
    float: pointwise.copy,
    operator.add: pointwise.add,
    operator.sub: pointwise.sub,
    operator.mul: pointwise.mul,
    operator.truediv: pointwise.div,
    operator.pow: pointwise.power,
    operator.neg: pointwise.neg,
    abs: pointwise.absolute,
    math.sqrt: pointwise.sqrt,
    math.log: pointwise.log,
}


class ValueNeeded(BaseException):
    """Ends a trace in which these floats have to be constants. No `except Exception` stops it."""

    def __init__(self, roots: frozenset[Hashable]) -> None:
        self.roots = roots


def counted_size_needed() -> CaptureError:
    return CaptureError.at(
        "Python needs a size as a number, but that size depends on the values of a tensor.",
        "Use the size only in operations on tensors, or keep the shape, as with td.where.",
    )


def numbers_in(params: Mapping[str, Any]) -> Iterator[Number]:
    """The stand-ins among the parameters of a primitive."""
    for param in params.values():
        for x in param if type(param) is tuple else (param,):
            if type(x) is Number:
                yield x


def type_of_number(number: Number) -> type:
    """What `type` gives for the float that it stands for."""
    return type(number.value)


def _literal(x: Any) -> str:
    if type(x) is Number:
        return x.variable
    return f"({x!r})" if math.isfinite(x) else f"float('{x}')"


def _whole(x: Any) -> Any:
    """The size or the `int` that `x` is equal to in every replay, or None."""
    if type(x) is not Number:
        return int(x) if float(x).is_integer() else None
    return x.fraction[0] if x.fraction and same(x.fraction[1], 1) else None


def _binary(symbol: str, function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: Number, other: Any) -> Any:
        if type(other) not in (Number, bool, int, float):
            if not isinstance(other, int | float):
                return NotImplemented
            return function(other, self.needed()) if reflected else function(self.needed(), other)
        x, y = (other, self) if reflected else (self, other)
        if computed := self.computed or (type(other) is Number and other.computed):
            result = self.floats.compute(computed.graph, function, x, y)
        else:
            value = function(*(z.value if type(z) is Number else z for z in (x, y)))
            roots = self.roots | other.roots if type(other) is Number else self.roots
            result = self.floats.derive(f"({_literal(x)} {symbol} {_literal(y)})", value, roots)
        if function is operator.truediv and type(result) is Number:
            top, bottom = _whole(x), _whole(y)
            result.fraction = None if top is None or bottom is None else (top, bottom)
        return result

    return method


def _both(symbol: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _binary(symbol, function), _binary(symbol, function, reflected=True)


def _needing(function: Callable[..., Any]) -> Any:
    return lambda self, *args, **kwargs: function(self.needed(), *args, **kwargs)


@final
class Floats:
    """The floats of one trace, and the lines of its replay that check and compute them."""

    def __init__(self, code: Code, fixed: Container[Hashable]) -> None:
        self.code = code
        #: The arguments and places whose floats have to be constants.
        self.fixed = fixed
        self.lines: list[str] = []
        self.roots: set[Hashable] = set()
        #: The thread that is tracing. To any other, and afterwards, a number is its plain value.
        self.thread: int | None = None
        #: Whether the replay has been written, so that no line can be added.
        self.sealed = False
        self._variables: dict[str, str] = {}

    def root(self, variable: str, value: float, key: Hashable) -> Number:
        self.roots.add(key)
        return Number(self, variable, value, frozenset([key]))

    def derive(self, expression: str, value: Any, roots: frozenset[Hashable]) -> Any:
        """What stands for `value`, which a replay computes by `expression`."""
        if self.thread != threading.get_ident():
            return value
        is_test = isinstance(value, bool | np.bool_)
        if expression not in self._variables:
            if self.sealed or not (is_test or isinstance(value, float)):
                raise ValueNeeded(roots)
            self._variables[expression] = variable = self.code.variable()
            guard = f"if {'not ' if value else ''}{expression}: return MISS"
            self.lines.append(guard if is_test else f"{variable} = {expression}")
        return value if is_test else Number(self, self._variables[expression], value, roots)

    def compute(self, graph: Graph, function: Callable[..., Any], *operands: Any) -> Number:
        """What stands for `function(*operands)`, which the program computes."""
        if function not in _PRIMITIVES:
            raise counted_size_needed()
        result = _PRIMITIVES[function](*(graph.scalar(x, float64) for x in operands))
        # There Python raises, as for a division by zero, so the call has to run eagerly.
        is_finite = pointwise.lt(pointwise.absolute(result), graph.scalar(math.inf, float64))
        check(pointwise.bit_not(is_finite), error=NeedsLength, message="A float is not finite.")
        number = Number(self, "", math.nan, frozenset())
        number.computed = result
        return number


@final
class Number:
    """Stands for a float. It is no subclass of float, or C code would read it unnoticed."""

    __slots__ = ("computed", "floats", "fraction", "roots", "value", "variable")

    def __init__(self, floats: Floats, variable: str, value: float, roots: frozenset[Hashable]):
        self.floats = floats
        self.variable = variable
        self.value = value
        #: The arguments and places that it was computed from.
        self.roots = roots
        #: Its value in the graph, if it comes from a counted size. It then has no variable.
        self.computed: Value | None = None
        #: The sizes that it is the quotient of, so that `math.ceil(n / 4)` is a size again.
        self.fraction: tuple[Any, Any] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def needed(self) -> float:
        if self.computed:
            raise counted_size_needed()
        if self.floats.thread == threading.get_ident():
            raise ValueNeeded(self.roots)
        return self.value

    __add__, __radd__ = _both("+", operator.add)
    __sub__, __rsub__ = _both("-", operator.sub)
    __mul__, __rmul__ = _both("*", operator.mul)
    __truediv__, __rtruediv__ = _both("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _both("//", operator.floordiv)
    __mod__, __rmod__ = _both("%", operator.mod)
    __pow__, __rpow__ = _both("**", operator.pow)
    __eq__, __ne__ = _binary("==", operator.eq), _binary("!=", operator.ne)
    __lt__, __le__ = _binary("<", operator.lt), _binary("<=", operator.le)
    __gt__, __ge__ = _binary(">", operator.gt), _binary(">=", operator.ge)

    def _unary(self, spelling: str, function: Callable[[float], float]) -> Any:
        if self.computed:
            return self.floats.compute(self.computed.graph, function, self)
        return self.floats.derive(f"{spelling}({self.variable})", function(self.value), self.roots)

    def __neg__(self) -> Any:
        return self._unary("-", operator.neg)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self._unary("abs", abs)

    def __bool__(self) -> bool:
        return self != 0

    def _rounded(self, function: Callable[[float], int]) -> Any:
        if self.fraction and self.floats.thread == threading.get_ident():
            top, bottom = self.fraction
            if -_EXACT < top < _EXACT:
                is_up = function is math.ceil or (function is math.trunc and top * bottom < 0)
                return -(-top // bottom) if is_up else top // bottom
        return function(self.needed())

    def __ceil__(self) -> Any:
        return self._rounded(math.ceil)

    def __floor__(self) -> Any:
        return self._rounded(math.floor)

    def __trunc__(self) -> Any:
        return self._rounded(math.trunc)

    __float__, __int__, __hash__ = _needing(float), _needing(int), _needing(hash)
    __round__, __repr__, __format__ = _needing(round), _needing(repr), _needing(format)
    __array__ = _needing(np.array)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # `hasattr(x, "shape")` can be answered without the value
        return getattr(self.needed(), name)
