"""What a profile is told about the stages and the host calls that ran."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from treadle.backends.base import Event, timelines
from treadle.compiler.kernel import Stage
from treadle.ir.graph import Node
from treadle.ir.lengths import same

_NO_ARITHMETIC = ("const", "load", "product")


def report(events: Callable[[], Iterable[Event]]) -> None:
    """`events` is called only when a profile is read, so that making them slows no step."""
    for timeline in timelines:
        timeline(events)


def event_of(
    stage: Stage, extents: Sequence[int], start: float, duration: float, runs: int = 1
) -> Event:
    """For `runs` runs of `stage`, whose actual sizes are `extents`."""
    elements = math.prod(extents)
    # Arithmetic counts by the width that it takes in a vector, so a float64 operation is two.
    arithmetic = [i for i in stage.body if i.op not in _NO_ARITHMETIC]
    each = sum(i.dtype.compute.itemsize // 4 for i in arithmetic if i.dtype.is_floating_point)
    if stage.factors:
        results = math.prod(extents[axis] for axis in stage.kept)
        width = stage.factors[0].buffer.dtype.compute.itemsize // 4
        operations = 2 * width * elements + each * results
    else:
        operations = (each + sum(store.combine is not None for store in stage.stores)) * elements
    nbytes = 0
    for access in stage.accesses:
        moving = zip(extents, access.at.strides, strict=True)
        touched = math.prod(n for n, stride in moving if access.gathered or not same(stride, 0))
        nbytes += touched * access.buffer.dtype.itemsize
    return Event(stage.title, stage.sources, start, duration, runs * operations, runs * nbytes)


def shared_by_work(stages: Sequence[Stage], start: float, duration: float) -> Iterator[Event]:
    """Events for `stages` that a GPU ran in one launch."""
    events = [event_of(stage, stage.extents, start, duration) for stage in stages]
    # A GPU does about ten operations in the time that it moves a byte.
    costs = [1 + event.operations + 10 * event.nbytes for event in events]
    for event, cost in zip(events, costs, strict=True):
        share = duration * cost / sum(costs)
        yield event._replace(start=start, duration=share, on_device=True)
        start += share


@contextlib.contextmanager
def timed_on_host(node: Node) -> Iterator[None]:
    began = time.perf_counter()
    yield
    sources = (node.source,) if node.source else ()
    event = Event(f"host call {node.op}", sources, began, time.perf_counter() - began)
    report(lambda: [event])
