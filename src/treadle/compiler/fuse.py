"""Merge stages that run over the same elements, so that values pass in registers.

One rule gives elementwise chains with several results, the epilogues of contractions and sibling
reductions: two stages merge if their axes can be aligned through a buffer that both touch, and if
one of them can move next to the other in the order of the plan.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from treadle.compiler.axes import align, canonical
from treadle.compiler.kernel import Access, Body, Buffer, Stage
from treadle.compiler.plan import Command, Plan
from treadle.ir.lengths import same, usual

#: Longer bodies spill registers, and make compile time quadratic.
_MOST_INSTRUCTIONS = 160
#: A power is hundreds of machine instructions. Adam takes two for each parameter, and stages that
#: stay apart share their code.
_MOST_POWERS = 2
#: How many steps apart two stages may be that merge only because they read the same buffer.
_SIBLING_DISTANCE = 24
#: An epilogue may not cut an axis of its contraction into pieces shorter than this.
_SHORTEST_PIECE = 12


def fuse(plan: Plan) -> None:
    plan.rewrite_runs(_fuse_run)
    plan.steps = _without_dead_stores(plan.steps)


@dataclass(eq=False)
class _Group:
    stage: Stage
    position: int
    #: The groups that must run before it, and those that must run after.
    before: dict[_Group, None] = field(default_factory=dict)
    after: dict[_Group, None] = field(default_factory=dict)
    merged_into: _Group | None = None

    @property
    def current(self) -> _Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


def _fuse_run(stages: list[Stage]) -> list[Stage]:
    groups: list[_Group] = []
    writer: dict[Buffer, _Group] = {}
    readers: dict[Buffer, list[_Group]] = defaultdict(list)
    last_scalar: list[_Group] = []
    for position, stage in enumerate(stages):
        group, reads, writes = _Group(stage, position), stage.reads, stage.writes
        groups.append(group)
        producers = [writer[buffer] for buffer in (*reads, *writes) if buffer in writer]
        for earlier in (*producers, *(g for buffer in writes for g in readers.pop(buffer, ()))):
            group.before[earlier.current] = earlier.current.after[group] = None
        siblings = [
            other
            for buffer in reads
            for other in readers[buffer][-2:]
            if position - other.position < _SIBLING_DISTANCE and other.stage.kind == stage.kind
        ]
        writer.update(dict.fromkeys(writes, group))
        for buffer in reads:
            readers[buffer].append(group)

        if not stage.extents:
            siblings, last_scalar = last_scalar, [group]
        for candidates in (producers, siblings):
            for other in sorted(dict.fromkeys(g.current for g in candidates), key=_latest_first):
                _try_to_merge(other.current, group.current)
    alive = [group for group in groups if group.merged_into is None]
    return [group.stage for group in sorted(alive, key=lambda group: group.position)]


def _latest_first(group: _Group) -> int:
    return -group.position


def _try_to_merge(*pair: _Group) -> None:
    second, first = sorted(pair, key=_latest_first)
    if first is second:
        return
    unfenced = first.stage.fences == second.stage.fences
    if unfenced and all(g is first or g.position < first.position for g in second.before):
        position = first.position
    elif all(group is second or group.position > second.position for group in first.after):
        position = second.position
    else:
        return
    merged = merge(first.stage, second.stage)
    if merged is None:
        return
    first.stage, first.position, second.merged_into = merged, position, first
    for group in second.before:
        del group.after[second]
        if group is not first:
            group.after[first] = first.before[group] = None
    for group in second.after:
        del group.before[second]
        group.before[first] = first.after[group] = None


def merge(first: Stage, second: Stage) -> Stage | None:
    """One stage that does the work of both, or None."""
    if len(first.body) + len(second.body) > _MOST_INSTRUCTIONS:
        return None
    if not first.extents and _powers(first) + _powers(second) > _MOST_POWERS:
        return None
    if any(store.mode in ("running", "scatter") for store in (*first.stores, *second.stores)):
        return None
    if second.factors or (first.factors and second.reduced):
        return None
    if first.order and second.order and first.order != second.order:
        return None
    order = first.order or second.order
    for ours, theirs in _alignments(first, second):
        if order and order.vectors and len(ours.reduced or theirs.reduced) > 1:
            continue
        if ours.reduced and theirs.reduced and ours.reduced != theirs.reduced:
            continue
        split = len(ours.extents) > len(first.extents)
        if first.factors and split and _has_short_piece(first, ours):
            continue
        if first.factors and _turns_to_a_short_axis(ours, theirs):
            continue
        if _meet_only_in_place(ours, theirs):
            return canonical(_concatenated(ours, theirs))
    return None


def _powers(stage: Stage) -> int:
    return sum(instr.op == "pow" for instr in stage.body)


def _has_short_piece(whole: Stage, split: Stage) -> bool:
    """Whether the fastest axis of either factor's side has become too short to tile."""
    for factor in split.factors:
        side = [axis for axis in split.kept if usual(factor.at.strides[axis])]
        extent = split.extents[min(side, key=lambda axis: abs(usual(factor.at.strides[axis])))]
        if usual(extent) < _SHORTEST_PIECE and not any(same(extent, n) for n in whole.extents):
            return True
    return False


def _turns_to_a_short_axis(contraction: Stage, epilogue: Stage) -> bool:
    """Whether the epilogue stores along another axis, which is too short to make vectors of."""

    def fastest(stage: Stage) -> int:
        strides = stage.stores[0].access.at.strides
        return min(contraction.kept, key=lambda axis: abs(usual(strides[axis])))

    axis = fastest(epilogue)
    return axis != fastest(contraction) and usual(epilogue.extents[axis]) < _SHORTEST_PIECE


def _alignments(first: Stage, second: Stage) -> Iterator[tuple[Stage, Stage]]:
    if not first.extents and not second.extents:
        yield first, second
        return
    offered: dict[Buffer, Access] = {} if first.factors else {a.buffer: a for a in first.loads}
    offered.update((store.access.buffer, store.access) for store in first.stores)
    for access in second.loads:
        other = offered.get(access.buffer)
        affine = other and not other.gathered and not access.gathered
        if other and affine and (aligned := align(first, other.at, second, access.at)):
            yield aligned


def _meet_only_in_place(first: Stage, second: Stage) -> bool:
    """Whether what either stage writes is touched by the other only at the very same element."""
    for writer, other in ((first, second), (second, first)):
        stores = {store.access.buffer: store for store in writer.stores}
        for access in other.accesses:
            store = stores.get(access.buffer)
            if not store:
                continue
            is_factor = any(same(access, factor) for factor in other.factors)
            if not same(store.access, access) or store.mode != "set" or is_factor:
                return False
    return True


def _concatenated(first: Stage, second: Stage) -> Stage:
    body = Body()
    stores = {store.access: store for store in body.include(first)}
    known = {access: store.value for access, store in stores.items()}
    stores.update((store.access, store) for store in body.include(second, known))
    return replace(
        first,
        body=tuple(body.instructions),
        stores=tuple(stores.values()),
        reduced=first.reduced or second.reduced,
        order=first.order or second.order,
        fences=second.fences,
        sources=tuple(dict.fromkeys(first.sources + second.sources)),
    )


def _without_dead_stores(steps: list[Command]) -> list[Command]:
    """Drop the stores whose only readers now get the value in a register."""
    read: set[Buffer] = set()
    kept: list[Command] = []
    for step in reversed(steps):
        if isinstance(step, Stage):
            live = tuple(
                store
                for store in step.stores
                if store.access.buffer.space != "arena" or store.access.buffer in read
            )
            if not live:
                continue
            if len(live) < len(step.stores):
                step = _pruned(replace(step, stores=live))
        read.update(step.reads)
        kept.append(step)
    return kept[::-1]


def _pruned(stage: Stage) -> Stage:
    body = Body()
    stores = tuple(body.include(stage))
    folds = stage.factors or any(store.mode != "set" for store in stores)
    stage = stage if folds else replace(stage, reduced=(), order=None)
    return canonical(replace(stage, body=tuple(body.instructions), stores=stores))
