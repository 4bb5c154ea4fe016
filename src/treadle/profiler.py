"""Count launches, traces and compiles, and show where the time goes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import json
import os
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, final

from treadle.backends.base import Event, timelines, totals
from treadle.backends.cpu.threads import get_num_threads
from treadle.capturing.report import Report
from treadle.core import scopes
from treadle.core.errors import user_source
from treadle.ir.graph import Source

__all__ = ["Counts", "Profile", "Row", "counters", "profile"]

_NAME_WIDTH = 48
_GROUPINGS = ("phase", "module", "line", "kernel")
_HEADINGS = ("share", "ms", "of peak", "GB/s", "calls", "phase", "module", "line", "longest kernel")
#: How many of those stand over numbers.
_NUMBERS = 5
_OUTSIDE = "(Python, NumPy and compiling)"


class _Count:
    """One of the totals, counted from the start of a block."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, counts: Counts, owner: type | None = None) -> int:
        return (counts._end or dataclasses.asdict(totals))[self.name] - counts._start[self.name]


@final
class Counts:
    """What has happened inside a `counters()` block, on all threads: so far, and then in all."""

    #: Calls of compiled programs. Small eager operations run in NumPy, and are none.
    launches = _Count()
    #: Copies from the host to a device, and back.
    uploads = _Count()
    downloads = _Count()
    #: New recordings of captured functions.
    traces = _Count()
    #: Graphs that were turned into programs, also where their kernels came from a cache.
    compiles = _Count()
    #: Traces that were made only to check a recording.
    audits = _Count()
    #: Recordings and plans that were meant for many lengths, but needed the actual one.
    pins = _Count()

    def __init__(self) -> None:
        self._start = dataclasses.asdict(totals)
        self._end: dict[str, int] | None = None

    def __repr__(self) -> str:
        return f"Counts({', '.join(f'{name}={getattr(self, name)}' for name in self._start)})"


@contextlib.contextmanager
def counters() -> Iterator[Counts]:
    """Count the launches, traces, compiles and transfers of a block."""
    counts = Counts()
    try:
        yield counts
    finally:
        counts._end = dataclasses.asdict(totals)


class Row(NamedTuple):
    """The events of one group added up. What the grouping does not tell apart is empty."""

    phase: str
    module: str
    #: As "file.py:12".
    line: str
    #: The stage or the host call that took longest.
    kernel: str
    #: How often that one ran.
    calls: int
    seconds: float
    operations: int = 0
    nbytes: int = 0


type Grouping = Literal["phase", "module", "line", "kernel"]


@final
class Profile:
    """What ran inside a `profile()` block."""

    def __init__(self) -> None:
        self._launches: list[tuple[Callable[[], Iterable[Event]], Source]] = []
        self._start = time.perf_counter()
        self._end: float | None = None

    def _note(self, events: Callable[[], Iterable[Event]]) -> None:
        self._launches.append((events, scopes.current().source or user_source() or Source("", 0)))

    @property
    def seconds(self) -> float:
        """The time of the whole block."""
        return (self._end or time.perf_counter()) - self._start

    @property
    def events(self) -> list[Event]:
        """Each run of a stage or of a host call, in order."""
        return [
            event._replace(sources=tuple(_within(caller, x) for x in event.sources) or (caller,))
            for events, caller in self._launches
            for event in events()
        ]

    def totals(self, by: Grouping = "line") -> list[Row]:
        """The slowest first. With the row for all that is not a kernel, they add up to `seconds`.

        Each of the groupings "phase", "module", "line" and "kernel" divides the one before it.
        """
        if by not in _GROUPINGS:
            raise ValueError(f"profile: expected one of {_GROUPINGS} for `by`, but got {by!r}.")
        depth = _GROUPINGS.index(by) + 1
        groups = collections.defaultdict(list)
        for event in self.events:
            main = event.sources[0]
            groups[(main.phase, main.module, _line(main), event.name)[:depth]].append(event)
        rows = [_row(key, events) for key, events in groups.items()]
        # Threads that launch at once can take more than the whole between them.
        rest = max(0.0, self.seconds - sum(row.seconds for row in rows))
        rows.append(Row("", "", "", _OUTSIDE, 0, rest))
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self, row_limit: int | None = 30, by: Grouping = "line") -> str:
        """The `totals`, each with its share of this processor's peak, which is measured once."""
        rows = self.totals(by)
        whole = sum(row.seconds for row in rows)
        if row_limit is not None and len(rows) > row_limit:
            rows, others = rows[:row_limit], rows[row_limit:]
            seconds = sum(row.seconds for row in others)
            rows.append(Row("", "", "", f"({len(others)} more rows)", 0, seconds))
        rows.append(Row("", "", "", "(total)", 0, whole))
        on_cpu = not any(event.on_device for event in self.events)
        peak = _peak(get_num_threads()) if on_cpu and self._launches else None
        cells = [_HEADINGS, *(_cells(row, whole, peak) for row in rows)]
        columns = [
            [x.rjust(width) if i < _NUMBERS else x.ljust(width) for x in column]
            for i, column in enumerate(zip(*cells, strict=True))
            if any(column[1:]) and (width := max(map(len, column)))
        ]
        return Report("\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True)))

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the events as JSON that chrome://tracing and Perfetto open."""
        events = [
            {
                "name": event.name,
                "cat": event.sources[0].phase,
                "ph": "X",
                "pid": os.getpid(),
                "tid": 0,
                "ts": (event.start - self._start) * 1e6,
                "dur": event.duration * 1e6,
                "args": {
                    "module": event.sources[0].module,
                    "lines": list(dict.fromkeys(f"{x.file}:{x.line}" for x in event.sources)),
                },
            }
            for event in self.events
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events}, file)

    def __repr__(self) -> str:
        return self.table()


def _within(caller: Source, source: Source) -> Source:
    """A recording knows only the modules inside it, and not the pass that it is run for."""
    phase = caller.phase if source.phase == "forward" else source.phase
    return source._replace(module=scopes.joined(caller.module, source.module), phase=phase)


def _line(source: Source) -> str:
    return f"{os.path.basename(source.file)}:{source.line}" if source.file else ""


def _row(key: tuple[str, ...], events: list[Event]) -> Row:
    times: dict[str, float] = collections.defaultdict(float)
    for event in events:
        times[event.name] += event.duration
    phase, module, line, *_ = *key, "", ""
    longest = max(times, key=times.__getitem__)
    calls = sum(event.name == longest for event in events)
    work = sum(event.operations for event in events), sum(event.nbytes for event in events)
    return Row(phase, module, line, longest, calls, sum(times.values()), *work)


def _cells(row: Row, whole: float, peak: float | None) -> tuple[str, ...]:
    has_rates = row.nbytes and row.seconds
    return (
        f"{row.seconds / (whole or 1):.1%}",
        f"{row.seconds * 1e3:.3f}",
        f"{row.operations / row.seconds / peak:.0%}" if has_rates and peak else "",
        f"{row.nbytes / row.seconds / 1e9:.1f}" if has_rates else "",
        str(row.calls or ""),
        row.phase,
        row.module,
        row.line,
        textwrap.shorten(row.kernel, _NAME_WIDTH, placeholder=" ..."),
    )


@functools.cache
def _peak(threads: int) -> float:
    from treadle.backends.cpu.peak import fma_peak  # which loads LLVM

    return fma_peak(seconds=0.08)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time what runs in the block, captured or eager, by module, line and phase."""
    result = Profile()
    timelines.append(result._note)
    try:
        yield result
    finally:
        result._end = time.perf_counter()
        timelines.remove(result._note)
