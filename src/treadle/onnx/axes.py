"""The dynamic axes of an export, and what the model has required of their sizes."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, final

from treadle.capturing.tracing.floats import counted_size_needed
from treadle.capturing.tracing.recorder import Recorder
from treadle.capturing.tracing.shapes import _ON_SIZES, substitute_for
from treadle.core.errors import PACKAGE, user_source
from treadle.core.mode import mode
from treadle.ir import symbolic
from treadle.ir.graph import Source
from treadle.ir.primitives.ordering import is_few_of_many, is_short
from treadle.ir.symbolic import Symbolic, Symbols
from treadle.ir.types import Layout
from treadle.nn.functional.recurrence import layer

#: These choose between two ways to the same result.
_FOR_SPEED = [f.__code__ for f in (is_short, is_few_of_many, Layout.reshaped, layer.function)]


class Condition(NamedTuple):
    """`size >= 0`, or else `size != 0`."""

    size: Symbolic
    is_bound: bool
    source: Source | None


@final
class Axes(Symbols):
    """A file cannot record again, so it keeps only the conditions that bear on results."""

    def __init__(self) -> None:
        super().__init__()
        #: The name of each given symbol.
        self.names: list[str] = []
        self.conditions: list[Condition] = []

    def named(self, name: str, size: int) -> Any:
        if name not in self.names:
            self.names.append(name)
            self.new(size, low=1)
        return self.given[self.names.index(name)]

    def relies_on(self, size: Symbolic, is_bound: bool) -> bool:
        frame: FrameType = sys._getframe(1)
        is_equality = False
        while frame.f_code.co_filename == symbolic.__file__ and frame.f_back:
            is_equality |= frame.f_code is Symbolic.is_nonzero.__code__
            frame = frame.f_back
        if frame.f_code.co_filename.startswith(PACKAGE):
            # Where Treadle finds sizes unequal, or above one, its way is right for all sizes.
            is_above_one = not is_equality and any(size is symbol - 2 for symbol in self.given)
            if not is_bound or is_above_one or frame.f_code in _FOR_SPEED:
                return False
        self.conditions.append(Condition(size, is_bound, user_source()))
        return True

    @property
    def equalities(self) -> list[Condition]:
        """The conditions that have left some size just one value."""
        return [x for x in self.conditions if x.size.low == x.size.high]

    def refusal(self, message: str) -> Exception:
        return counted_size_needed()

    def as_float(self, size: Symbolic, function: Callable[[Any], float] = float) -> Any:
        """`function(size)`, which the file computes. The graph of a region takes no such float."""
        if not isinstance(trace := mode.trace, Recorder):
            return function(int(size))
        number = trace.floats.compute(trace.graph, function, size)
        number.fraction = (size, 1) if function is float else None
        return number

    def spelled(self, size: Any) -> str:
        """Its formula, in the names of the axes."""
        names = {symbol.text: name for symbol, name in zip(self.given, self.names, strict=True)}
        text = re.sub(r"\bn\d+\b", lambda found: names.get(found[0], found[0]), size.text)
        return text.replace("+-", "-").replace("-1*", "-")


def substitute(function: object, argument: Any) -> Callable[[Any], Any] | None:
    """What to call in place of a built-in that would insist on a number for a symbol."""
    if type(argument) is Symbolic:
        return next((other for builtin, other in _ON_SIZES if function is builtin), None)
    return substitute_for(function, argument)
