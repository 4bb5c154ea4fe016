"""Gather stages into kernels, and cut each kernel into tasks.

Stages that share an outer axis form one kernel: a task takes a block of rows through all of them
while it is in the cache, with no barrier between. Tasks follow from shapes alone, never from the
number of threads, and so does the order of every sum.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from types import MappingProxyType

from treadle.compiler.kernel import Access, Buffer, Cut, Index, Kernel, Stage
from treadle.compiler.partials import in_two_phases
from treadle.compiler.plan import Plan
from treadle.compiler.simplify import Lowerings
from treadle.compiler.sums import count_blocks, depth_order
from treadle.ir.lengths import at_most, divides, gcd, larger, least, most, same, usual, varies
from treadle.ir.rounding import ceil_div, round_up

#: How many stages may be put off in order to reach one that joins the kernel.
_LOOKAHEAD = 16
#: And how much of the kernel's results may wait for them: beyond it, memory grows and goes cold.
_WAITING_BYTES = 2 << 20


class Target(ABC):
    """What a back end says about its own kernels, and about the tasks that suit it."""

    #: Its own ways to compute primitives. Any other primitive that has an expansion is expanded.
    lowerings: Lowerings = MappingProxyType({})
    #: Whether multiplications are worth saving at the price of passes over memory.
    takes_winograd = False
    #: Whether each sum is to have an order of its own, which no later pass changes.
    fixes_sums = False

    @abstractmethod
    def cut_alone(self, stage: Stage) -> Sequence[Cut]:
        """The cuts of a stage that is a kernel by itself."""

    @abstractmethod
    def rows_per_block(self, members: Sequence[tuple[Stage, int]], rows: int) -> int | None:
        """How many of `rows` make a block, or None if these stages are better apart.

        Each stage comes with its axis along the rows, whose extent is a multiple of `rows`.
        """

    def innermost_result(self, stage: Stage) -> int:
        """The kept axis along which partial results are best laid out."""
        return max(stage.kept, default=-1)

    def inside_a_loop(self) -> Target:
        """The target for the body of a loop."""
        return self


def block_multiple(block: int) -> int:
    """A long block is made of whole vectors, in case it runs along the vector axis."""
    return 64 if block > 1024 else 1


def can_cut(stage: Stage, axis: int) -> bool:
    """Whether blocks of `axis` can be computed independently, if need be as partial results."""
    if stage.parts:  # a task can go on with its sum from one block to the next, but only in order
        return axis == stage.parts.axis == depth_order(stage)[0]
    if stage.order and axis in stage.reduced:
        return False
    return not any(
        (store.mode == "running" and axis in stage.reduced)
        or (store.mode == "scatter" and not store.access.at.strides[axis])
        for store in stage.stores
    )


def form_kernels(plan: Plan, target: Target) -> None:
    uses = Counter(buffer for step in plan.steps for buffer in {*step.reads, *step.writes})
    plan.rewrite_runs(lambda stages: _join_serial(_kernels(deque(stages), target, uses)))


def _kernels(waiting: deque[Stage], target: Target, uses: Counter[Buffer]) -> Iterator[Kernel]:
    while waiting:
        first = waiting.popleft()
        earlier, rows, later = _gather(_Rows(first, target), waiting)
        yield from _kernels(deque(earlier), target, uses)
        if len(rows.members) > 1:
            kernel = rows.kernel(uses)
        else:
            cuts = tuple(target.cut_alone(first))
            grid = tuple(count_blocks(first.extents[axis], block) for axis, block in cuts)
            kernel = Kernel(grid, [replace(first, cuts=cuts)])
        finishing = _place_tasks(kernel, target)
        for stage in finishing:
            uses.update({*stage.reads, *stage.writes})
        waiting.extendleft(reversed([*finishing, *later]))
        yield kernel


def _gather(rows: _Rows, waiting: deque[Stage]) -> tuple[list[Stage], _Rows, list[Stage]]:
    """Take stages into `rows`, and say which of the others met have to run before and after."""
    earlier: list[Stage] = []
    later: list[Stage] = []
    while waiting and rows.is_open and len(later) < _LOOKAHEAD:
        stage = waiting.popleft()
        needed = _needed_by(stage, later)
        if not needed and rows.admit(stage):
            continue
        if needed and rows.axis_of(stage) is not None and not any(map(rows.precedes, needed)):
            # The stages that it needs do not depend on the kernel: they join too, or run first.
            trial = rows.copy()
            if all(map(trial.adopt, needed)) and trial.admit(stage) and same(trial.rows, rows.rows):
                rows, later = trial, [other for other in later if other not in needed]
                continue
            if rows.admit(stage):
                earlier, later = earlier + needed, [other for other in later if other not in needed]
                continue
        later.append(stage)
        read = {buffer for other in later for buffer in other.reads}
        if sum(buffer.usual_bytes for buffer in read & rows.written) > _WAITING_BYTES:
            break
    return earlier, rows, later


def _needed_by(stage: Stage, before: Sequence[Stage]) -> list[Stage]:
    """Those of the stages `before` it that have to run first."""
    needed: list[Stage] = []
    read, written = set(stage.reads), set(stage.writes)
    for other in reversed(before):
        if _conflicts(other, read, written):
            needed.insert(0, other)
            read.update(other.reads)
            written.update(other.writes)
    return needed


def _conflicts(stage: Stage, read: Collection[Buffer], written: set[Buffer]) -> bool:
    return any(b in read or b in written for b in stage.writes) or not written.isdisjoint(
        stage.reads
    )


def _join_serial(kernels: Iterator[Kernel]) -> list[Kernel]:
    joined: list[Kernel] = []
    for kernel in kernels:
        if joined and not joined[-1].grid and not kernel.grid and len(joined[-1].stages) < 16:
            joined[-1].stages += kernel.stages
        else:
            joined.append(kernel)
    return joined


def _span(stage: Stage, axis: int, access: Access) -> int | None:
    """The elements that `axis` spans, if each of its indices keeps to its own stretch of them."""
    stride = access.at.strides[axis]
    low, high = access.at.reach([1 if a == axis else n for a, n in enumerate(stage.extents)])
    inside = not access.gathered and least(low) >= 0 and least(stride - high) > 0
    return stride * stage.extents[axis] if inside else None


class _Rows:
    """Stages in which a block of rows depends on no other block."""

    def __init__(self, first: Stage, target: Target) -> None:
        self.target = target
        self.members: list[tuple[Stage, int]] = []
        self.rows = self.block = 0
        #: The rows of one task, if the parts of a sum say what those are.
        self.part: int | None = None
        self.spans: dict[Buffer, set[int | None]] = defaultdict(set)
        self.written: set[Buffer] = set()
        self.is_open = bool(first.extents) and self._add(
            first, first.kept[0] if first.factors else 0
        )

    def copy(self) -> _Rows:
        twin = copy.copy(self)
        twin.members, twin.written = list(self.members), set(self.written)
        twin.spans = defaultdict(set, {buffer: set(spans) for buffer, spans in self.spans.items()})
        return twin

    def precedes(self, stage: Stage) -> bool:
        return _conflicts(stage, self.spans, self.written)

    def axis_of(self, stage: Stage) -> int | None:
        """The axis of `stage` that runs along the rows of a buffer that it shares with these."""
        shared = [a for a in stage.accesses if self.spans.get(a.buffer, {None}) != {None}]
        if not shared or not stage.extents:
            return None
        access = max(shared, key=lambda access: access.buffer in self.written)
        strides = list(map(usual, access.at.strides))
        return strides.index(max(strides))

    def admit(self, stage: Stage) -> bool:
        axis = self.axis_of(stage)
        return axis is not None and self._fits(stage, axis) and self._add(stage, axis)

    def adopt(self, stage: Stage) -> bool:
        """Admit a stage that need not share any buffer with these."""
        if not stage.kept:
            return False
        axis = stage.kept[0] if stage.factors else 0
        return self._fits(stage, axis) and self._add(stage, axis)

    def _fits(self, stage: Stage, axis: int) -> bool:
        written = self.written.union(stage.writes)
        # The epilogue of a contraction that tasks divide runs after the kernel.
        waits = stage.factors and axis in stage.reduced
        for access in stage.factors if waits else stage.accesses:
            if access.buffer in written and access.buffer in self.spans:
                span = _span(stage, axis, access)
                if span is None or self.spans[access.buffer] != {span}:
                    return False
        return True

    def _add(self, stage: Stage, axis: int) -> bool:
        rows, members = gcd(self.rows, stage.extents[axis]), [*self.members, (stage, axis)]
        if same(rows, 1) or not can_cut(stage, axis):
            return False
        parts = {_rows_per_part(s, rows) for s, _ in members if s.parts}
        if len(parts) > 1 or None in parts:
            return False
        block = self.target.rows_per_block(members, rows)
        if block is None:
            return False
        self.members.append((stage, axis))
        self.rows, self.block, self.part = rows, block, next(iter(parts), None)
        self.written.update(stage.writes)
        for access in stage.accesses:
            self.spans[access.buffer].add(_span(stage, axis, access))
        if stage.factors and axis in stage.reduced:  # its whole epilogue has to wait
            for buffer in (*stage.writes, *replace(stage, factors=()).reads):
                self.spans[buffer].add(None)
        return True

    def kernel(self, uses: Counter[Buffer]) -> Kernel:
        rows, block, part = self.rows, self.block, self.part
        if part is not None:
            block = self._block_within(part)
        elif same(block, rows) or (not varies(block, rows) and block >= rows):
            return Kernel((), [stage for stage, _ in self.members])
        stages = []
        for stage, axis in self.members:
            each = stage.extents[axis] // rows
            parts = None if part is None else Cut(axis, each * part)
            stages.append(replace(stage, cuts=(Cut(axis, each * block),), parts=parts))
        kernel = Kernel((count_blocks(rows, block if part is None else part),), stages)
        if part is not None:
            kernel.blocks_per_task = ceil_div(part, block) if not same(part, block) else 1
        for buffer, span in self._private(uses):
            buffer.space, buffer.size = "task", span // rows * block
            kernel.temporaries.append(buffer)
        return kernel

    def _block_within(self, part: int) -> int:
        """Equal blocks of about the size that the target wants."""
        wanted = usual(self.block)
        if same(count := larger(1, part // wanted), 1):
            return part
        # Two 16-bit floats may be multiplied at once, and no block may come between them.
        halves = (s.factors[0].buffer.dtype.itemsize == 2 for s, _ in self.members if s.parts)
        block = at_most(larger(1, ceil_div(part, count)), 2 * wanted)
        return round_up(block, 2 if any(halves) else 1)

    def _private(self, uses: Counter[Buffer]) -> Iterator[tuple[Buffer, int]]:
        """The buffers that no other kernel touches, each with the elements that all rows span."""
        inside = Counter(
            b for stage, _ in self.members for b in dict.fromkeys(stage.writes + stage.reads)
        )
        for buffer, count in inside.items():
            span, *others = self.spans[buffer]
            ours = buffer.space == "arena" and count == uses[buffer] and buffer in self.written
            if ours and span is not None and not others:
                yield buffer, span


def _rows_per_part(stage: Stage, rows: int) -> int | None:
    """None if the parts of its sum do not end where rows do."""
    assert stage.parts
    extent, part = stage.extents[stage.parts.axis], stage.parts.block
    if not divides(each := extent // rows, part):
        return None
    at_most(count_blocks(rows, part // each), most(count_blocks(extent, part)))
    return part // each


def _place_tasks(kernel: Kernel, target: Target) -> list[Stage]:
    """Let each task find its block, and give the stages that finish the partial results."""
    finishing: list[Stage] = []
    for position, stage in enumerate(kernel.stages if kernel.grid else ()):
        if any(axis in stage.reduced for axis, _ in stage.cuts):
            stage, rest = in_two_phases(stage, kernel, target.innermost_result(stage))
            finishing += rest
        kernel.stages[position] = _with_steps(stage)
    return finishing


def _with_steps(stage: Stage) -> Stage:
    cuts = (*stage.cuts, stage.parts) if stage.parts and stage.is_nested else stage.cuts

    def change(index: Index, buffer: Buffer | None) -> Index:
        moves = buffer is None or buffer.space != "task"
        steps = tuple(index.strides[axis] * block * moves for axis, block in cuts)
        return index if index.steps else index._replace(steps=steps)

    return stage.reindexed(change)
