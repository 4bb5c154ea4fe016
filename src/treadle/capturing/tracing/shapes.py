"""Sizes that change from call to call, and so are symbols in a recording.

A dimension is exact until it has had a second size. Dimensions that have always been equal share a
symbol. Sizes of 0 and 1 stay exact, since they broadcast and reduce in ways of their own.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

from treadle.capturing.tracing.floats import Floats, Number, counted_size_needed
from treadle.core.errors import user_source
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.core.trace import Trace
from treadle.ir.graph import Source as Line
from treadle.ir.lengths import varies
from treadle.ir.substitution import formula
from treadle.ir.symbolic import Symbolic, Symbols
from treadle.ir.types import Layout, Shape, contiguous_strides

#: A smaller `int` that changes may be an axis or a choice, and not a size.
_SMALLEST_COUNT = 9
#: A larger one is a seed or a running total.
_LARGEST_COUNT = (1 << 31) - 1
#: More of them are data, as in a list of lengths.
_MOST_COUNTS = 4


class Slot(NamedTuple):
    """One number of a call: a size or a stride of an argument, or an argument itself."""

    label: str
    rank: int = 0
    axis: int = 0
    kind: str = "size"


class Seen(NamedTuple):
    """What the recordings so far have shown of a slot."""

    latest: int
    has_changed: bool
    #: The same for slots that have been equal in every one of them.
    group: int


type History = Mapping[Slot, Seen]


class ExactSizesNeeded(BaseException):
    """Ends a trace that cannot go on with symbols. No `except Exception` stops it."""


@final
class Shapes(Symbols):
    """The symbols of one recording. It writes the lines by which a replay finds their sizes.

    With no `history`, all sizes are exact.
    """

    def __init__(self, history: History | None, floats: Floats) -> None:
        super().__init__()
        self._history = history
        # Caches of regions outlive a trace and hold its symbols, but must not hold its state.
        self._floats: Floats = weakref.proxy(floats)
        self._met: dict[Slot, tuple[int, bool, Hashable]] = {}
        self._by_group: dict[Hashable, Symbolic] = {}
        #: For each symbol, the slot that gives its size.
        self.slots: list[Slot] = []

    def history(self) -> History | None:
        """The history with this call in it."""
        if self._history is None:
            return None
        groups: dict[Hashable, int] = {}
        first = 1 + max((seen.group for seen in self._history.values()), default=0)
        return {
            **self._history,
            **{
                slot: Seen(size, has_changed, groups.setdefault(group, first + len(groups)))
                for slot, (size, has_changed, group) in self._met.items()
            },
        }

    def _meet(self, slot: Slot, size: int) -> bool:
        """Whether `slot` has ever changed."""
        seen = (self._history or {}).get(slot)
        has_changed = seen is not None and (seen.has_changed or seen.latest != size)
        self._met[slot] = size, has_changed, (seen and seen.group, size)
        return has_changed

    def _symbol(self, slot: Slot, expression: str) -> Any:
        size, _, group = self._met[slot]
        if group not in self._by_group:
            self._by_group[group] = symbol = self.new(size)
            self.slots.append(slot)
            self._floats.lines.append(f"{symbol.text} = {expression}")
        return self._by_group[group]

    def count(self, label: str, value: int, variable: str) -> Any:
        """What stands for an `int` argument."""
        slot = Slot(label, kind="value")
        has_room = sum(other.kind == "value" for other in self.slots) < _MOST_COUNTS
        if self._meet(slot, value) and _SMALLEST_COUNT <= value <= _LARGEST_COUNT and has_room:
            symbol = self._symbol(slot, variable)
            for margin in symbol - _SMALLEST_COUNT, _LARGEST_COUNT - symbol:
                margin.narrow(is_condition=True)
            return symbol
        return value

    def layout(self, label: str, exact: Layout, array: str) -> Layout:
        """`exact`, the layout of the replay's `array`, with symbols for what changes."""
        rank, shape = len(exact.shape), list(exact.shape)
        for axis, size in enumerate(exact.shape):
            if self._meet(slot := Slot(label, rank, axis), size) and size > 1:
                shape[axis] = self._symbol(slot, f"{array}.shape[{axis}]")
        strides = self._strides(label, exact, tuple(shape), array)
        return Layout(tuple(shape), strides) if varies(*shape, *strides) else exact

    def _strides(self, label: str, exact: Layout, shape: Shape, array: str) -> Shape:
        """Each steps over the dimensions inside it, and in a slice over a gap as well."""
        strides, rank = list(contiguous_strides(shape)), len(shape)
        span, exact_span = 1, 1
        for stride, axis in sorted(zip(exact.strides, range(rank), strict=True)):
            if exact.shape[axis] <= 1 or 0 in exact.shape:
                continue
            gap, gap_slot = stride - exact_span, Slot(label, rank, axis, "gap")
            moves = self._meet(Slot(label, rank, axis, "stride"), stride)
            stretches = self._meet(gap_slot, gap + 1)  # no symbol is less than 2
            if gap < 0 or (gap and not moves):
                strides[axis] = stride
                # The comparison keeps this recording from the size at which the gap closes.
                if gap < 0 or stride <= span:
                    continue
            elif gap and stretches:
                found = f"{array}.strides[{axis}] // {array}.itemsize - ({self.spelled(span)})"
                strides[axis] = span + self._symbol(gap_slot, f"{found} + 1") - 1
            else:
                strides[axis] = span + gap
            span, exact_span = strides[axis] * shape[axis], stride * exact.shape[axis]
        return tuple(strides)

    def layout_test(self, layout: Layout, array: str, itemsize: int) -> str:
        """The test that `array` has `layout`. The stride of a single element says nothing."""
        code = self._floats.code
        tests = [f"{array}.shape == {code.tuple(map(self.spelled, layout.shape))}"]
        steps = {
            axis: self.spelled(stride * itemsize)
            for axis, (size, stride) in enumerate(zip(*layout[:2], strict=True))
            if size != 1 and 0 not in layout.shape
        }
        if len(steps) == len(layout.shape):
            return f"{tests[0]} and {array}.strides == {code.tuple(steps.values())}"
        return " and ".join([*tests, *(f"{array}.strides[{i}] == {x}" for i, x in steps.items())])

    @property
    def sizes(self) -> str:
        """The sizes of the symbols, as a replay spells them."""
        return self._floats.code.tuple(symbol.text for symbol in self.given)

    def spelled(self, size: Any) -> str:
        """How a replay computes `size`, which must not depend on the values of a tensor."""
        if type(size) is not Symbolic:
            return repr(size)
        if all(self.atoms[n].function is None for monomial in size.terms for n in monomial):
            return size.text
        return f"{self._floats.code(formula([size], self))}{self.sizes}[0]"

    def as_float(self, size: Symbolic, function: Callable[[Any], float] = float) -> Any:
        """`function(size)`, which the replay computes as it does floats from float arguments."""
        number = self._float(size, function)
        if function is float and type(number) is Number:
            number.fraction = size, 1
        return number

    def _float(self, size: Symbolic, function: Callable[[Any], float]) -> Any:
        floats, key = self._floats, ("the size", size.text)
        trace = mode.trace
        in_a_region = type(trace) is Trace  # whose graph cannot take such a float
        if trace is None or in_a_region or not self.is_open:
            return function(int(size))
        if size.is_counted:
            return floats.compute(trace.graph, function, size)
        if floats.sealed or key in floats.fixed:
            return function(int(size))
        floats.roots.add(key)
        expression = f"{floats.code(function)}({self.spelled(size)})"
        return floats.derive(expression, function(size.at_hand), frozenset([key]))

    @contextlib.contextmanager
    def reopened(self, sizes: Sequence[int]) -> Iterator[None]:
        """A block for tracing a backward pass of the call that had `sizes`."""
        self._take(sizes)
        self.is_open = True
        try:
            yield
        finally:
            self.close()

    def _take(self, sizes: Sequence[int]) -> None:
        """Make `sizes` the ones at hand."""
        known = [*self._known.values()]
        found = formula(known, self, len(self.counts))(*sizes, *[2] * len(self.counts))
        for size, at_hand in zip(known, found, strict=True):
            size.at_hand = at_hand
            if size.atom:
                size.atom.at_hand = at_hand

    @property
    def needed_a_length(self) -> bool:
        return self.needed_at is not None

    @needed_a_length.setter
    def needed_a_length(self, needed: bool) -> None:
        #: The first line that needed the size of a symbol as a number.
        self.needed_at: Line | None = (self.needed_at or user_source()) if needed else None

    def refusal(self, message: str) -> Exception:
        return counted_size_needed() if self.is_open else super().refusal(message)

    def give_up(self) -> None:
        """Trace again with exact sizes, because the function can tell a symbol from an `int`."""
        if self.given:
            raise ExactSizesNeeded


def require_exact_sizes(value: Any) -> None:
    """If there is a symbol in `value` or its tuples, trace again without any."""
    if issubclass(type(value), tuple):
        for part in tuple.__iter__(value):
            require_exact_sizes(part)
    elif type(value) is Symbolic and type(value.symbols) is Shapes:
        value.symbols.give_up()
        int(value)  # a counted size is refused


def _length(x: Tensor) -> int:
    return x._shape[0]


def _itself(size: Symbolic) -> Symbolic:
    return size


def _at_each_call(function: Callable[[Any], float]) -> Callable[[Any], Any]:
    return lambda size: size.symbols.as_float(size, function)


def _type(size: Symbolic) -> type:
    return int


_ON_SIZES = (
    *((int, _itself), (type, _type)),
    *((f, _at_each_call(f)) for f in (float, math.sqrt, math.log, math.log2, math.log10)),
)


def substitute_for(function: object, argument: Any) -> Callable[[Any], Any] | None:
    """What to call in place of a built-in that would insist on a number for a symbol."""
    if type(argument) is Symbolic and type(argument.symbols) is Shapes:
        return next((other for builtin, other in _ON_SIZES if function is builtin), None)
    if function is int and type(argument) is Number:
        return math.trunc
    if function is len and type(argument) is Tensor and varies(*argument._shape[:1]):
        return _length
    return None
