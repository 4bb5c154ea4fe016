"""`CapturedStep.epoch`: a pass over data in memory, many steps to a foreign call.

A run of steps begins as an ordinary replay, with all of its guards, whose launch repeats the
program. All that needs Python is left to an ordinary call: a new recording, an audit, a bad batch.
"""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, final

import numpy as np

from treadle.backends.base import Executable
from treadle.backends.cpu import CPU
from treadle.backends.cpu.repeat import Feed, Repeated, can_repeat
from treadle.backends.interrupts import Uninterrupted
from treadle.capturing import trees
from treadle.capturing.replay.recording import NotReplayed, Recording
from treadle.capturing.step.result import StepResult
from treadle.capturing.step.schedules import Schedule
from treadle.core.errors import CaptureError
from treadle.core.mode import mode
from treadle.core.programs import launch
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor, wrap
from treadle.ir.types import Array, ShapeError
from treadle.ops.arguments import as_int
from treadle.ops.creation import tensor
from treadle.ops.generator import Generator
from treadle.ops.joining import cat
from treadle.ops.random import randperm

if TYPE_CHECKING:
    from treadle.capturing.step.training import CapturedStep

#: How long a run of steps is meant to take. Ctrl-C waits for its end.
_SECONDS = 0.02


def run_epoch(
    step: CapturedStep,
    data: Sequence[Any],
    batch_size: int,
    shuffle: bool,
    drop_last: bool,
    scheduler: Any,
    generator: Generator | None,
) -> StepResult:
    if mode.trace is not None:
        raise CaptureError.at(
            f"epoch() cannot be part of another recording, here that of {mode.trace.name}.",
            "Call it outside the captured function.",
        )
    samples, batch_size = _count_samples(data), as_int("epoch", batch_size)
    if batch_size < 1:
        raise ValueError(f"epoch: expected a batch_size of at least 1, but got {batch_size}.")
    whole = samples - samples % batch_size
    if not (whole if drop_last else samples):
        raise ValueError(
            f"epoch: expected at least one batch, but got {samples} samples with {batch_size=} "
            f"and {drop_last=}."
        )
    epoch = _Epoch(step, data, Schedule(scheduler))
    order = np.arange(samples)
    if shuffle:
        device = "cpu" if generator is None else generator.device
        order = randperm(samples, generator=generator, device=device).cpu()._array
    epoch.run(order[:whole].reshape(-1, batch_size))
    if whole < samples and not drop_last:
        epoch.run(order[None, whole:])
    return _stacked(epoch.results, epoch.counts)


def _count_samples(data: Sequence[Any]) -> int:
    for x in data:
        if not isinstance(x, Tensor | np.ndarray):
            raise TypeError(
                f"epoch: expected tensors or NumPy arrays, but got {type(x).__name__}. Pass each "
                "as an argument of its own, as in epoch(*dataset.tensors, batch_size=32)."
            )
    if len({x.shape[:1] for x in data}) != 1 or not data[0].shape:
        raise ShapeError(
            "epoch: expected one or more tensors with the same size in dimension 0, but got "
            f"shapes {[list(x.shape) for x in data]}."
        )
    return data[0].shape[0]


@final
class _Epoch:
    def __init__(self, step: CapturedStep, data: Sequence[Any], schedule: Schedule) -> None:
        self.step, self.schedule = step, schedule
        self.data = [x if isinstance(x, Tensor) else np.asarray(x) for x in data]
        self.results: list[StepResult] = []
        #: For each result, how many steps are stacked in it; None for that of an ordinary call.
        self.counts: list[int | None] = []

    def run(self, batches: Array) -> None:
        """Take a step for each row of `batches`, which holds the numbers of its samples."""
        wanted, most = 1, len(batches)
        while len(batches):
            began = time.perf_counter()
            steps = self._advance(batches[:wanted])
            batches = batches[steps:]
            fitting = int(steps * _SECONDS / max(time.perf_counter() - began, 1e-6))
            # What was prepared for the steps behind a bad batch is lost, so start small again.
            most = max(most, 2 * steps) if steps == wanted else 1
            wanted = max(1, min(fitting, most))

    def _advance(self, batches: Array) -> int:
        """Take one step or more, and tell how many."""
        batch = tuple([_rows(x, batches[0]) for x in self.data])
        with Uninterrupted():
            for recording in self.step._recordings:
                run = _Run(self, recording, batch, batches)
                result = recording.replay(batch, {}, run.launch)
                if type(result) is not NotReplayed:
                    self._note(result, run.steps)
                    return run.steps or 1
        self._call(batch)
        return 1

    def _call(self, batch: tuple[Any, ...]) -> None:
        """Compiling takes long, so Ctrl-C may come here. The schedule still keeps step."""
        groups = self.step.optimizer.param_groups
        weights = [p._storage for group in groups for p in group["params"]]
        versions = [storage.version for storage in weights]
        try:
            result = self.step(*batch)
        except KeyboardInterrupt:
            if versions != [storage.version for storage in weights]:
                self.schedule.step()
            raise
        with Uninterrupted():
            self._note(result, None)

    def _note(self, result: StepResult, steps: int | None) -> None:
        self.results.append(result)
        self.counts.append(steps)
        if steps is None:
            self.schedule.step()


def _rows(x: Any, numbers: Array) -> Any:
    if isinstance(x, Tensor):
        return x[wrap(numbers, CPU).to(x.device)].contiguous()
    return np.ascontiguousarray(x[numbers])


def _array_of(x: Any) -> Array:
    return x._array if isinstance(x, Tensor) else x


@final
class _Run:
    """Stands for `launch` in a replay of the first of `batches`, and takes all that it can."""

    def __init__(
        self, epoch: _Epoch, recording: Recording, batch: tuple[Any, ...], batches: Array
    ) -> None:
        self.data, self.schedule = epoch.data, epoch.schedule
        self.recording, self.batch, self.batches = recording, batch, batches
        #: How many steps it took. None if just one, which was not stacked.
        self.steps: int | None = None

    def launch(
        self,
        program: Executable,
        arrays: tuple[Array, ...],
        written: Sequence[Storage],
        on_failure: Callable[[Exception], None],
    ) -> list[Array]:
        is_native = self.recording.is_only_a_program and self.schedule.can_run_ahead
        if len(self.batches) > 1 and is_native and can_repeat(program):
            sources = {
                id(_array_of(part)): Feed(_array_of(x), self.batches)
                for part, x in zip(self.batch, self.data, strict=True)
            }
            feeds = {i: sources[id(x)] for i, x in enumerate(arrays) if id(x) in sources}
            is_scheduled = self.schedule.scheduler is not None
            turns = (
                self._add_schedule(feeds, arrays, written) if is_scheduled else len(self.batches)
            )
            repeated = Repeated(program, feeds, turns)
            outputs = launch(repeated, arrays, written, lambda _: None) if turns else []
            if is_scheduled:
                self.schedule.settle(repeated.finished)
            if repeated.finished:
                self.steps = repeated.finished
                return outputs
        return launch(program, arrays, written, on_failure)

    def _add_schedule(
        self, feeds: dict[int, Feed], arrays: tuple[Array, ...], written: Sequence[Storage]
    ) -> int:
        """Add feeds for what the scheduler changes. Tells for how many steps the guards hold."""
        self.schedule.mark()
        storages = self.schedule.storages()
        if self.recording.reads_floats or any(storage in written for storage in storages):
            return 0
        numbers: dict[int, list[bytes]] = {
            i: [] for i, x in enumerate(arrays) if any(x is storage.array for storage in storages)
        }
        turns = 0
        while turns < len(self.batches):
            for position, values in numbers.items():
                values.append(arrays[position].tobytes())
            if not self.schedule.run_ahead():
                break
            turns += 1
            if not self._guards_hold():
                break
        for position, values in numbers.items():
            source = np.frombuffer(b"".join(values), np.uint8).reshape(len(values), -1)
            feeds[position] = Feed(source, np.arange(len(values))[:, None])
        return turns

    def _guards_hold(self) -> bool:
        try:
            self.recording.replay(self.batch, {}, _stop)
        except _WouldLaunch:
            return True
        return False


class _WouldLaunch(Exception):
    """Ends a replay whose guards have held."""


def _stop(*_: Any) -> list[Array]:
    raise _WouldLaunch


def _stacked(results: Sequence[StepResult], counts: Sequence[int | None]) -> StepResult:
    def join(*parts: Any) -> Any:
        split = [trees.split(part) for part in parts]
        if (first := split[0]) and all(x and x[0] == first[0] for x in split):
            return first[0].build(*map(join, *(x[1] for x in split if x)))
        pairs = list(zip(parts, counts, strict=True))
        if all(isinstance(part, Tensor) for part in parts):
            runs = [x if count else x[None] for x, count in pairs]
            if len({x.shape[1:] for x in runs}) == 1:
                return cat(runs)
        steps = [_of_step(x, i) if count else x for x, count in pairs for i in range(count or 1)]
        if all(isinstance(x, int | float | np.number) for x in steps):
            return tensor(np.array(steps))
        return steps

    loss, norm, others = (
        join(*map(operator.attrgetter(name), results)) for name in ("loss", "grad_norm", "_others")
    )
    if isinstance(others, list):  # not all steps have the same keys
        keys = dict.fromkeys(key for result in others for key in result)
        others = {key: [result.get(key) for result in others] for key in keys}
    return StepResult(loss, norm, others, None)


def _of_step(tree: Any, step: int) -> Any:
    """What one of the steps that are stacked in `tree` returned."""
    return trees.mapped(lambda x: x[step] if isinstance(x, Tensor) else x, tree)
