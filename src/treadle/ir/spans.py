"""Evenly spaced positions along a dimension: a `range`, or a `Span` where lengths are symbols."""

from __future__ import annotations

from typing import Any, final

from treadle.ir.lengths import is_counted, larger, same, smaller, varies
from treadle.ir.rounding import ceil_div
from treadle.ir.symbolic import Symbolic


@final
class Span:
    """Like a `range`, but its start and the number of its positions may be symbolic."""

    __slots__ = ("count", "start", "step")

    def __init__(self, start: int, count: int, step: int) -> None:
        self.start, self.count, self.step = start, count, step

    @property
    def stop(self) -> int:
        return self.start + self.count * self.step

    def __bool__(self) -> bool:
        return bool(self.count)

    def __eq__(self, other: object) -> bool:
        """At all lengths, so that it sets no condition."""
        return type(other) is Span and same(
            (self.start, self.count, self.step), (other.start, other.count, other.step)
        )

    def __hash__(self) -> int:
        return hash((self.start, self.count, self.step))

    def __repr__(self) -> str:
        return f"range({self.start}, {self.stop}, {self.step})"


type Run = range | Span
RUNS = (range, Span)


def span(start: int, count: int, step: int = 1) -> Run:
    """`count` positions from `start` on."""
    if varies(start, count, step):
        return Span(start, count, step)
    return range(start, start + count * step, step)


def whole(size: int) -> Run:
    """All positions of a dimension."""
    return Span(0, size, 1) if type(size) is Symbolic else range(size)  # type: ignore[comparison-overlap]


def backward(size: int) -> Run:
    return span(size - 1, size, -1)


def count_of(run: Run) -> int:
    return len(run) if isinstance(run, range) else run.count


def within(run: Run, part: Run) -> Run:
    """The positions of `run` that have the numbers in `part`."""
    return span(run.start + part.start * run.step, count_of(part), run.step * part.step)


def sliced(size: int, part: slice) -> Run:
    """`range(size)[part]`."""
    if not varies(size, part.start, part.stop):
        return range(size)[part]
    step = 1 if part.step is None else part.step.__index__()
    if step <= 0:
        return range(size)[part]

    def bound(index: Any, default: int) -> int:
        if index is None:
            return default
        index = index if varies(index) else index.__index__()
        if is_counted(size, index):
            return larger(index + size, 0) if index < 0 else smaller(index, size)
        return max(index + size, 0) if index < 0 else index if index <= size else size

    start, stop = bound(part.start, 0), bound(part.stop, size)
    if is_counted(start, stop):
        return span(
            start, ceil_div(stop if same(start, 0) else larger(stop - start, 0), step), step
        )
    return span(start, ceil_div(stop - start, step), step) if stop >= start else range(0)
