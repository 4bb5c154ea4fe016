"""The two ways to run a plan: launch by launch if it is short, and else as a CUDA graph."""

from __future__ import annotations

import functools
import itertools
import struct
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.backends.base import timelines, totals
from treadle.backends.cuda.emit import Setting
from treadle.backends.cuda.gpu import Gpu
from treadle.backends.cuda.launches import Launch, Part
from treadle.backends.cuda.linker import WORD, Linked, Linker, Place, Site
from treadle.backends.cuda.references import evaluate
from treadle.backends.timing import report, shared_by_work, timed_on_host
from treadle.compiler.kernel import Access, Buffer, Index, Instr, Kernel, Space, Stage, Store
from treadle.compiler.plan import Gate, Home, HostCall, Plan
from treadle.ir.dtypes import int32, int64, uint8
from treadle.ir.types import Array, Layout

#: How often the host looks for a report, about a millisecond in all, before it blocks instead.
_LOOKS = range(40_000)
#: Scalar outputs beyond these are downloaded when they are read.
_MOST_REPORTED = 64
#: A scratch memory this large is given back when the graph that needed it goes.
_LARGE_SCRATCH = 16 << 20


class Runner(ABC):
    """Runs a plan on inputs that are like `inputs`. The caller holds the device's lock."""

    def __init__(self, gpu: Gpu, linker: Linker, inputs: Sequence[Array], staging: Array) -> None:
        self.gpu, self.linker = gpu, linker
        self._staged = linker.staged(staging, inputs)
        inputs_written = _written(linker.plan, "input")
        self.written_on_host = [b for b in inputs_written if b.place in linker.hosted]

    @abstractmethod
    def run(
        self, inputs: Sequence[Array], outputs: Sequence[Array], addresses: list[int]
    ) -> Exception | None:
        """`addresses` are those of the inputs and the outputs."""

    def _view(self, home: Home, addresses: Sequence[int]) -> Array:
        if 0 in home.layout.shape:
            return self.gpu.empty(home.layout.shape, home.buffer.dtype.numpy)
        entry, offset = self.linker.locate(home.buffer)
        return self.gpu.view(addresses[entry] + offset, home.layout, home.buffer.dtype)

    def _write_back(self, inputs: Sequence[Array], addresses: Sequence[int]) -> None:
        for buffer in self.written_on_host:
            x = inputs[buffer.place]
            x[...] = self.gpu.download(self._view(Home(buffer, Layout.of(x)), addresses))

    def _launch_timed(self, steps: Sequence[Linked]) -> None:
        totals.launches += len(steps)
        began = time.perf_counter()
        durations = self.gpu.durations([step.call for step in steps])
        for step, duration in zip(steps, durations, strict=True):
            report(functools.partial(shared_by_work, step.launch.stages, began, duration))
            began += duration


class Direct(Runner):
    """For a plan of launches alone. Each gets the addresses of this call as its arguments."""

    def __init__(self, gpu: Gpu, plan: Plan, inputs: Sequence[Array], precision: str) -> None:
        linker = Linker(gpu, plan, inputs, tabled=False)
        self._staging = np.empty(linker.upload_bytes, np.uint8)
        super().__init__(gpu, linker, inputs, self._staging)
        sites: Any = list(linker.unroll(Setting(precision)))
        self._steps = linker.link(sites)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], addresses: list[int]) -> None:
        gpu, linker, start = self.gpu, self.linker, 0
        if linker.scratch_bytes:
            scratch = gpu.empty((linker.scratch_bytes,), uint8.numpy)
            (start,) = gpu.addresses([scratch])
        addresses = [start, *addresses, *linker.fixed]
        if self._staged:
            for i, staged in self._staged:
                staged[...] = inputs[i]
            gpu.upload(start + linker.plan.arena_bytes, self._staging)
        for step in self._steps:
            step.aim(addresses)
        if timelines:
            self._launch_timed(self._steps)
        else:
            totals.launches += len(self._steps)
            for step in self._steps:
                step.call.launch()
        self._write_back(inputs, addresses)


class Replay(Runner):
    """One graph, or one for each stretch between host calls.

    Its first kernel fetches the table of addresses and the host's inputs from pinned memory, so the
    graph need not change when they do. At the gate another stores the status and the scalar outputs
    there. The host waits only for that report, and goes on while the writes are made.
    """

    def __init__(self, gpu: Gpu, plan: Plan, inputs: Sequence[Array], precision: str) -> None:
        linker = Linker(gpu, plan, inputs, tabled=True)
        self._gate = next((step for step in plan.steps if isinstance(step, Gate)), None)
        scalars = _scalar_outputs(plan) if self._gate else []
        self._pinned = gpu.pinned(linker.upload_bytes + WORD * (2 + len(scalars)))
        super().__init__(gpu, linker, inputs, self._pinned)
        self._table = struct.Struct(f"{linker.changing}Q")
        #: Whether the report has come, whether a check failed, and the scalars.
        report = self._pinned[linker.upload_bytes :].reshape(-1, WORD)
        report[0] = 1
        self._status = report[:2].ravel().view(np.int32).data
        self._failed = report[1].data
        self._scalars = [
            (buffer.place, word.view(buffer.dtype.numpy)[:1])
            for buffer, word in zip(scalars, report[2:], strict=True)
        ]
        self._segments = self._link(scalars, Setting(precision, overlaps=gpu.overlaps))
        self._graphs: list[Any] = []
        self._start = 0
        weakref.finalize(self, _retire, gpu, self._pinned, linker.scratch_bytes).atexit = False

    def _link(self, scalars: list[Buffer], setting: Setting) -> list[HostCall | list[Linked]]:
        linker, plain = self.linker, setting._replace(overlaps=False)
        pinned = linker.fix(self._pinned.ctypes.data)
        words = linker.upload_bytes // WORD
        source = linker.declare(Buffer(int64, words), pinned)
        table = linker.declare(Buffer(int64, words), Place(0, linker.plan.arena_bytes))
        upload = Site(_copies([(source, table)], words), linker.locate, plain)

        first = pinned.plus(linker.upload_bytes)
        reported = [self._gate.failed.buffer, *scalars] if self._gate else [table]
        pairs = [
            (buffer, linker.declare(Buffer(buffer.dtype, 1), first.plus(WORD * i)))
            for i, buffer in enumerate(reported, 1)
        ]
        self._counter = self.gpu.empty((1,), int32.numpy)
        counter = linker.declare(Buffer(int32, 1), linker.fix(*self.gpu.addresses([self._counter])))
        signal = counter, linker.declare(Buffer(int32, 1), first)
        report = Site(_copies(pairs, 1), linker.locate, setting._replace(signal=signal))

        # Without a gate, the report only says that the pinned memory may be written again.
        steps: list[Any] = [upload, *([] if self._gate else [report]), *linker.unroll(setting)]
        steps = [report if step is self._gate else step for step in steps]
        linked = iter(linker.link([step for step in steps if isinstance(step, Site)]))
        segments: list[HostCall | list[Linked]] = []
        for on_host, group in itertools.groupby(steps, lambda step: isinstance(step, HostCall)):
            run = list(group)
            segments += run if on_host else [[next(linked) for _ in run]]
        return segments

    def run(
        self, inputs: Sequence[Array], outputs: Sequence[Array], addresses: list[int]
    ) -> Exception | None:
        spare = self.gpu.spare_scratch
        scratch = spare.pop() if spare else None
        if scratch is None or scratch.size < self.linker.scratch_bytes:
            del scratch
            scratch = self.gpu.empty((self.linker.scratch_bytes,), uint8.numpy)
        try:
            (start,) = self.gpu.addresses([scratch])
            if start != self._start:
                self._build(start)
            self._wait()
            self._table.pack_into(self._pinned, 0, *addresses)
            for i, staged in self._staged:
                staged[...] = inputs[i]
            self._status[0] = 0
            totals.uploads += 1
            if len(self._graphs) == 1 and not timelines:
                totals.launches += 1
                self._graphs[0].launch()
            else:
                self._run_in_segments([start, *addresses, *self.linker.fixed])
            if self._gate:
                self._wait()
                totals.downloads += 1
                self.gpu.reported = [(outputs[i], x.item()) for i, x in self._scalars]
                if self._failed[0]:
                    return self._first_failure([start, *addresses, *self.linker.fixed])
            if self.written_on_host:
                self._write_back(inputs, [start])
            return None
        finally:
            spare[:] = [scratch]

    def _wait(self) -> None:
        status = self._status
        for _ in _LOOKS:
            if status[0]:
                return
        self.gpu.synchronize()

    def _build(self, start: int) -> None:
        addresses = [start, *[0] * self.linker.changing, *self.linker.fixed]
        graphs: list[Any] = []
        self._start = 0  # an interrupt may leave only some of the calls aimed
        for segment in self._segments:
            if isinstance(segment, HostCall):
                graphs.append(None)
                continue
            for step in segment:
                step.aim(addresses)
            # A kernel reads the table before it waits, so the one behind the upload starts late.
            overlapping = [step.overlaps and i > 1 for i, step in enumerate(segment)]
            graphs.append(self.gpu.Graph([step.call for step in segment], overlapping))
        self._graphs, self._start = graphs, start

    def _run_in_segments(self, addresses: Sequence[int]) -> None:
        for segment, graph in zip(self._segments, self._graphs, strict=True):
            if isinstance(segment, HostCall):
                with timed_on_host(segment.node):
                    self._call_host(segment, addresses)
            elif timelines:
                self._launch_timed(segment)
            else:
                totals.launches += 1
                graph.launch()

    def _call_host(self, call: HostCall, addresses: Sequence[int]) -> None:
        node, operands = call.node, [self._view(home, addresses) for home in call.operands]
        results = evaluate(self.gpu, node.op, operands, node.params, node.outputs)
        for home, result in zip(call.results, results, strict=True):
            self._view(home, addresses)[...] = result

    def _first_failure(self, addresses: Sequence[int]) -> Exception:
        assert self._gate is not None
        for call in self._gate.checks:
            try:
                self._call_host(call, addresses)
            except Exception as error:
                return error.with_traceback(None)
        raise AssertionError("the gate closed, but no check failed")


def _written(plan: Plan, space: Space) -> list[Buffer]:
    buffers = dict.fromkeys(buffer for step in plan.steps for buffer in step.writes)
    return [buffer for buffer in buffers if buffer.space == space]


def _scalar_outputs(plan: Plan) -> list[Buffer]:
    return [buffer for buffer in _written(plan, "output") if buffer.size == 1][:_MOST_REPORTED]


def _copies(pairs: Sequence[tuple[Buffer, Buffer]], size: int) -> Launch:
    """Copy the first `size` elements from the first buffer of each pair to the second."""
    extents = (size,) if size > 1 else ()
    at = Index((1,) * len(extents))
    body = tuple(Instr("load", source.dtype, (), Access(source, at)) for source, _ in pairs)
    stores = tuple(Store(Access(target, at), i) for i, (_, target) in enumerate(pairs))
    return Launch([Part(Kernel((), [Stage(extents, body, stores)]))])


def _retire(gpu: Gpu, pinned: Array, scratch_bytes: int) -> None:
    """Keep `pinned` until no kernel can still use it."""
    gpu.synchronize()
    if scratch_bytes > _LARGE_SCRATCH:
        gpu.spare_scratch.clear()
