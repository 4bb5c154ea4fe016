"""Start each row of a temporary on a cache line: a vector that straddles two costs twice."""

from __future__ import annotations

from collections import defaultdict

from treadle.compiler.kernel import Access, Buffer, Index, Stage
from treadle.compiler.memory import aligned
from treadle.compiler.plan import Plan
from treadle.ir.rounding import ceil_div
from treadle.ir.symbolic import varies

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
        width = min((abs(stride) for stride in first.at.strides if abs(stride) > 1), default=0)
        if (
            buffer.space != "arena"
            or buffer in fixed
            or buffer.nbytes > _MOST_BYTES
            or varies(width)
        ):
            continue
        pitch = aligned(width * buffer.dtype.itemsize) // buffer.dtype.itemsize
        if width < pitch <= width * _MOST_GROWTH and all(
            _keeps_to_rows(stage, access, width) for stage, access in uses[buffer]
        ):
            pitches[buffer] = width, pitch
            buffer.size = ceil_div(buffer.size, width) * pitch

    def change(index: Index, buffer: Buffer | None) -> Index:
        if buffer not in pitches:
            return index
        width, pitch = pitches[buffer]
        strides = tuple(n if n % width else n // width * pitch for n in index.strides)
        return Index(strides, index.offset // width * pitch + index.offset % width)

    plan.steps = [
        step.reindexed(change)
        if isinstance(step, Stage) and any(access.buffer in pitches for access in step.accesses)
        else step
        for step in plan.steps
    ]


def _keeps_to_rows(stage: Stage, access: Access, width: int) -> bool:
    """Whether each axis steps either over whole rows, or within one without leaving it."""
    within = Index(
        tuple(n if n % width else 0 for n in access.at.strides), access.at.offset % width
    )
    low, high = within.reach(stage.extents)
    return not access.gathered and not varies(low, high) and low >= 0 and high < width
