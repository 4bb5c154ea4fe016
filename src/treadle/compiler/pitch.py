"""Start each row of a temporary on a cache line: a vector that straddles two costs twice."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable

from treadle.compiler.kernel import Access, Buffer, Index, Stage
from treadle.compiler.memory import aligned
from treadle.compiler.plan import Plan
from treadle.ir.lengths import computed, divides, is_counted, least, same, usual
from treadle.ir.rounding import ceil_div, round_up

#: How much longer a row may become.
_MOST_GROWTH = 1.3
#: A larger buffer comes from far away, where its size matters more.
_MOST_BYTES = 2 << 20


def pad_rows(plan: Plan) -> None:
    uses: dict[Buffer, list[tuple[Stage, Access]]] = defaultdict(list)
    fixed: set[Buffer] = set()
    for step in plan.steps:
        if isinstance(step, Stage):
            for access in step.accesses:
                uses[access.buffer].append((step, access))
        else:
            fixed.update(step.reads, step.writes)

    pitches: dict[Buffer | None, tuple[int, int]] = {}
    for buffer, ((_, first), *_) in uses.items():
        width = min((n for n in first.at.strides if abs(usual(n)) > 1), key=_distance, default=0)
        width = width if usual(width) >= 0 else -width
        small = buffer.usual_bytes <= _MOST_BYTES and not is_counted(width)
        if buffer.space != "arena" or buffer in fixed or not small:
            continue
        lanes = aligned(1) // buffer.dtype.itemsize
        if divides(lanes, width):
            continue
        pitch = width + computed(_padding(lanes), width, low=0, high=lanes - 1)
        if not same(pitch, width) and all(_keeps_to_rows(*use, width) for use in uses[buffer]):
            pitches[buffer] = width, pitch
            rows = buffer.size // width if divides(width, buffer.size) else None
            buffer.size = (rows or ceil_div(buffer.size, width)) * pitch

    def change(index: Index, buffer: Buffer | None) -> Index:
        if buffer not in pitches:
            return index
        width, pitch = pitches[buffer]
        strides = tuple(n // width * pitch if divides(width, n) else n for n in index.strides)
        return Index(strides, index.offset // width * pitch + index.offset % width)

    plan.steps = [
        step.reindexed(change)
        if isinstance(step, Stage) and any(access.buffer in pitches for access in step.accesses)
        else step
        for step in plan.steps
    ]


def _distance(stride: int) -> int:
    return abs(usual(stride))


@functools.cache
def _padding(lanes: int) -> Callable[[int], int]:
    def padding(width: int) -> int:
        pitch = round_up(width, lanes)
        return pitch - width if pitch <= width * _MOST_GROWTH else 0

    return padding


def _keeps_to_rows(stage: Stage, access: Access, width: int) -> bool:
    """Whether each axis steps either over whole rows, or within one without leaving it."""
    strides = tuple(0 if divides(width, n) else n for n in access.at.strides)
    low, high = Index(strides, access.at.offset % width).reach(stage.extents)
    return not access.gathered and least(low) >= 0 and least(width - high) > 0
