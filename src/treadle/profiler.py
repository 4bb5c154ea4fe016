"""Count launches, traces and compiles, and time kernels."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
import textwrap
from collections.abc import Iterator
from typing import NamedTuple, final

from treadle.backends.base import KernelTime, timelines, totals
from treadle.capturing.report import Report
from treadle.ir.graph import Source

__all__ = ["Counts", "KernelTotal", "Profile", "counters", "profile"]

_NAME_WIDTH = 48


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


class KernelTotal(NamedTuple):
    name: str
    #: The lines of the user's program whose operations it computes.
    sources: tuple[Source, ...]
    calls: int
    seconds: float


@final
class Profile:
    """The kernels that ran inside a `profile()` block."""

    def __init__(self) -> None:
        self.events: list[KernelTime] = []

    def totals(self) -> list[KernelTotal]:
        """The runs of each kernel added up, the slowest first."""
        runs = collections.defaultdict(list)
        for event in self.events:
            runs[event.name, event.sources].append(event.duration)
        rows = [KernelTotal(*kernel, len(times), sum(times)) for kernel, times in runs.items()]
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self, row_limit: int | None = 30) -> str:
        """The time of each kernel with its source lines, the slowest first."""
        rows = self.totals()
        whole = sum(row.seconds for row in rows) or 1.0
        lines = [f" share   total ms   calls    each us  {'kernel':{_NAME_WIDTH}}  lines"]
        for row in rows[:row_limit]:
            name = textwrap.shorten(row.name, _NAME_WIDTH, placeholder=" ...")
            each = row.seconds / row.calls
            lines.append(
                f"{row.seconds / whole:6.1%} {row.seconds * 1e3:10.3f} {row.calls:7} "
                f"{each * 1e6:10.2f}  {name:{_NAME_WIDTH}}  {_lines(row.sources)}"
            )
        if row_limit is not None and len(rows) > row_limit:
            lines.append(f"and {len(rows) - row_limit} more")
        return Report("\n".join(lines))

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the events as JSON that chrome://tracing and Perfetto open."""
        first = min((event.start for event in self.events), default=0.0)
        events = [
            {
                "name": event.name,
                "ph": "X",
                "pid": os.getpid(),
                "tid": 0,
                "ts": (event.start - first) * 1e6,
                "dur": event.duration * 1e6,
                "args": {"lines": [f"{file}:{line}" for file, line in event.sources]},
            }
            for event in self.events
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events}, file)

    def __repr__(self) -> str:
        return self.table()


def _lines(sources: tuple[Source, ...]) -> str:
    return ", ".join(f"{os.path.basename(file)}:{line}" for file, line in sources)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time every kernel that runs in the block, captured or eager."""
    result = Profile()
    timelines.append(result.events)
    try:
        yield result
    finally:
        timelines[:] = [events for events in timelines if events is not result.events]
