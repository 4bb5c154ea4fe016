"""Time each stage of a running program, inside the kernels that interleave them.

A profiled launch runs on a copy of the program's words, in which `driver.timed` stands between the
driver and each stage. So it is still one launch, and an ordinary one pays nothing.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, final

import numpy as np

from treadle.backends.base import Event
from treadle.backends.cpu import driver, isa, jit
from treadle.backends.cpu.driver import Timed
from treadle.backends.timing import event_of
from treadle.compiler.kernel import Kernel, Stage
from treadle.compiler.plan import Command, Loop
from treadle.ir.types import Array

#: The clock of `time.perf_counter`, as a C function that needs no lock.
_STORES_ITS_RESULT = sys.version_info >= (3, 13)
_CLOCK = "PyTime_PerfCounterRaw" if _STORES_ITS_RESULT else "_PyTime_GetPerfCounter"


def stages_of(steps: Sequence[Command]) -> Iterator[tuple[Stage, int]]:
    """Each stage, with the number of times that it runs."""
    for step in steps:
        if isinstance(step, Kernel):
            yield from ((stage, 1) for stage in step.stages)
        elif isinstance(step, Loop):
            yield from ((stage, n * step.turns) for stage, n in stages_of(step.body.steps))


@final
class Stopwatch:
    """For the native `steps` of a program. `places` has the word that names each one's routine."""

    def __init__(self, steps: Sequence[Command], places: Mapping[Stage, int]) -> None:
        self._steps = [list(stages_of([step])) for step in steps]
        self._places = np.array([places[stage] for stage, _ in stages_of(steps)], int)
        self._code = jit.load(isa.host(), driver.timed, _STORES_ITS_RESULT)
        self._clock: Any = ctypes.cast(getattr(ctypes.pythonapi, _CLOCK), ctypes.c_void_p).value

    def attach(self, words: Array) -> Array:
        """Change `words` so that a launch fills in the result, a row of `Timed` for each stage."""
        places = self._places
        rows = np.zeros((len(places), Timed.WORDS), np.int64)
        rows[:, Timed.ROUTINE], rows[:, Timed.ARGUMENTS] = words[places], words[places + 1]
        rows[:, Timed.CLOCK] = self._clock
        words[places] = self._code.address
        words[places + 1] = rows.ctypes.data + 8 * Timed.WORDS * np.arange(len(places))
        return rows

    def events(self, rows: Array, start: float, sized: Callable[[Any], Any]) -> Iterator[Event]:
        """The stages of a kernel share its time on the clock as they shared that of the threads."""
        times = iter(rows[:, [Timed.BUSY, Timed.END]].tolist())
        for stages in filter(None, self._steps):
            busy, ends = zip(*(next(times) for _ in stages), strict=True)
            if not any(ends):  # the gate was closed
                continue
            scale = max(0.0, max(ends) / 1e9 - start) / max(1, sum(busy))
            for (stage, runs), own in zip(stages, busy, strict=True):
                yield event_of(stage, sized(stage.extents), start, own * scale, sized(runs))
                start += own * scale
