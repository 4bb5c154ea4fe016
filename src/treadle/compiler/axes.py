"""Renumber, split and join the axes of stages, without changing what they compute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.compiler.kernel import Cut, Index, Stage
from treadle.ir.lengths import divides, is_counted, least, most, same, usual, varies

_EXTREMES = ("minimum", "maximum", "or", "and")


class Piece(NamedTuple):
    """A new axis, one step along which is `scale` steps along the old `axis` (None: no steps)."""

    extent: int
    axis: int | None
    scale: int = 1


def with_axes(stage: Stage, pieces: Sequence[Piece]) -> Stage:
    if same(tuple(pieces), tuple([Piece(n, axis) for axis, n in enumerate(stage.extents)])):
        return stage

    def change(index: Index, _: object) -> Index:
        old = index.strides
        strides = [0 if axis is None else old[axis] * scale for _, axis, scale in pieces]
        return Index(tuple(strides), index.offset)

    return stage.reindexed(
        change,
        extents=tuple(piece.extent for piece in pieces),
        reduced=tuple(i for i, piece in enumerate(pieces) if piece.axis in stage.reduced),
        parts=stage.parts
        and Cut([piece.axis for piece in pieces].index(stage.parts.axis), stage.parts.block),
    )


def canonical(stage: Stage) -> Stage:
    """`stage` with the fewest axes, in the order of its memory; contracted ones come last."""
    axes = [axis for axis, extent in enumerate(stage.extents) if not same(extent, 1)]
    if repeats := _repeats(stage):
        others = [axis for axis in axes if axis not in repeats]
        axes = others if set(others) & set(stage.reduced) else axes
    strides = [access.at.strides for access in stage.accesses]
    steps = [[abs(usual(n)) for n in own] for own in strides]
    if stage.factors:
        left, right = steps[len(stage.stores) :][:2]
        order = {a: (a in stage.reduced, -(steps[0][a] or left[a] or right[a])) for a in axes}
    else:
        dense = next((s for s in steps if all(s[axis] for axis in axes)), None)
        order = {a: (False, -max(s[a] for s in ([dense] if dense else steps))) for a in axes}
    strides += [instr.attr.strides for instr in stage.body if instr.op == "index"]

    pieces: list[Piece] = []
    for axis in sorted(axes, key=order.__getitem__):
        extent = stage.extents[axis]
        outer = pieces[-1].axis if pieces else None
        if outer is not None and (outer in stage.reduced) == (axis in stage.reduced):
            gaps = [s[outer] - s[axis] * extent for s in strides]
            if _all_zero(gaps, in_a_product=bool(stage.factors) and axis in stage.reduced):
                extent *= pieces.pop().extent
        pieces.append(Piece(extent, axis))
    return with_axes(stage, pieces)


def _repeats(stage: Stage) -> list[int]:
    """The axes along which a search for extremes would meet the same values again."""
    if not stage.reduced or any(
        s.mode != "reduce" or s.combine not in _EXTREMES for s in stage.stores
    ):
        return []
    indices = [access.at for access in stage.loads]
    indices += [instr.attr for instr in stage.body if instr.op == "index"]
    return [
        axis
        for axis in stage.reduced
        if all(same(at.strides[axis], 0) for at in indices) and not is_counted(stage.extents[axis])
    ]


def _all_zero(gaps: Sequence[Any], *, in_a_product: bool) -> bool:
    """The order of a product follows its reduced axes, so there chance counts too."""
    if not varies(*gaps):
        return not any(gaps)
    exact = next(filter(varies, gaps)).symbols.matches_exact and not is_counted(*gaps)
    possible = exact and in_a_product and all(least(gap) <= 0 <= most(gap) for gap in gaps)
    return possible and not any(gaps)


def align(
    first: Stage, first_at: Index, second: Stage, second_at: Index
) -> tuple[Stage, Stage] | None:
    """Both stages over the same axes, chosen so that the two indices become equal.

    That is possible when each index visits the same positions, each position once. The axes that
    `first` contracts take no part: they come last, and nothing in `second` depends on them.
    """
    contracted = first.reduced if first.factors else ()
    if not same(first_at.offset, second_at.offset):
        return None
    ours, theirs = _runs(first, first_at, contracted), _runs(second, second_at, ())
    shared: list[tuple[Piece, Piece]] = []
    while ours and theirs:
        (stride, our), (their_stride, their) = ours.pop(), theirs.pop()
        extent = our.extent if divides(our.extent, their.extent) else their.extent
        if not same(stride, their_stride) or same(stride, 0) or not divides(extent, our.extent):
            return None
        shared.insert(0, (our._replace(extent=extent), their._replace(extent=extent)))
        for runs, piece in ((ours, our), (theirs, their)):
            if not same(piece.extent, extent):
                rest = Piece(piece.extent // extent, piece.axis, piece.scale * extent)
                runs.append((stride * extent, rest))
    if ours or theirs:
        return None
    shared += [(Piece(first.extents[a], a), Piece(first.extents[a], None)) for a in contracted]
    return with_axes(first, [p[0] for p in shared]), with_axes(second, [p[1] for p in shared])


def _runs(stage: Stage, index: Index, skipped: Sequence[int]) -> list[tuple[int, Piece]]:
    """The axes with their strides, from the outermost to the innermost."""
    runs = [
        (index.strides[axis], Piece(extent, axis))
        for axis, extent in enumerate(stage.extents)
        if axis not in skipped
    ]
    return sorted(runs, key=lambda run: -abs(usual(run[0])))
