"""Fix the order of each sum of floats, from its own sizes alone.

A plan for a range of lengths fuses and cuts in other ways than one for the exact lengths does, and
which of the two runs depends on the shapes that came before. So what shows in the last bits is
settled here, and the later passes work around it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.compiler.kernel import Cut, Order, Stage
from treadle.ir.dtypes import DType
from treadle.ir.lengths import at_most, larger, varies
from treadle.ir.rounding import ceil_div
from treadle.ir.substitution import decisive
from treadle.ir.types import Shape

#: Up to this many terms are added one after another, wherever they lie.
_FEW_TERMS = 16
#: A row of up to so many terms is summed in the lanes of this many vectors.
_VECTORS_FOR_A_ROW = {256: 1, 1024: 2, 16384: 4}
_LONGEST_LINE = 256
_PARTS = 8
#: What repays the partial results of a product: a depth, and one that grows with the results.
_SHALLOWEST, _RESULTS_PER_STEP = 512, 32
#: Parts get more numerous beyond so many rows each, or so many terms.
_MOST_ROWS, _MOST_TERMS = 2048, 16384
#: A product with no more results than this, and at least this depth, has little else to divide.
_NARROW = 4096
#: A tile covers the two innermost axes of the depth. With fewer steps, its set-up shows.
_SHALLOW = 64


def order_of_fold(shape: Shape, axes: Shape, innermost: int, dtype: DType) -> Order | None:
    """None for a fold that is carried in twice the precision, so that any order will do.

    Those are the long ones that run across rows: tasks have to divide them.
    """
    reduced = [axis for axis in axes if shape[axis] != 1]
    if all(size == 1 for axis, size in enumerate(shape) if axis not in axes):
        return None
    terms = decisive(math.prod(shape[axis] for axis in reduced))
    if reduced != [innermost]:
        return Order(0, dtype) if terms <= _FEW_TERMS else None
    return next((Order(n, dtype) for most, n in _VECTORS_FOR_A_ROW.items() if terms <= most), None)


def line_of(shape: Shape, axes: Shape, in_memory: Sequence[int]) -> int | None:
    """The axis to sum first, if the fold is one over images with their channels last.

    Their lines are short enough for the operand's own precision, which takes half the time.
    """
    *outer, innermost = in_memory
    if innermost in axes or len(reduced := [axis for axis in outer if axis in axes]) < 3:
        return None
    return reduced[-1] if decisive(shape[reduced[-1]]) <= _LONGEST_LINE else None


def parts_of(stage: Stage, rows: int) -> Cut | None:
    """How the depth of a contraction falls into parts, whose sums are then added in order.

    That is for the gradients of weights. Their parts are made of whole `rows`, the outermost
    dimension of their depth, so that a task can take the same samples through all layers.
    """
    first = stage.reduced[0]
    depth = decisive(math.prod(stage.extents[axis] for axis in stage.reduced))
    results = decisive(math.prod(stage.extents[axis] for axis in stage.kept))
    steps = [[abs(decisive(n)) for n in factor.at.strides] for factor in stage.factors]
    if all(max(own) == own[first] for own in steps):
        repays = depth >= _SHALLOWEST and depth * _RESULTS_PER_STEP >= _rounded(results)
    else:
        repays = depth >= _NARROW and results <= _NARROW
    if not repays:
        return None
    count = _PARTS
    while decisive(rows) > count * _MOST_ROWS or depth > count * _MOST_TERMS:
        count *= 2
    choices = [(first, rows), *((axis, stage.extents[axis]) for axis in stage.reduced)]
    enough = (choice for choice in choices if decisive(choice[1]) >= count)
    axis, units = next(enough, choices[-1])
    part = ceil_div(larger(units, 1), count) * (stage.extents[axis] // units)
    part = larger(part, 1)
    at_most(count_blocks(stage.extents[axis], part), count)
    return Cut(axis, part)


def _rounded(results: int) -> int:
    """Weights of about one size then change their ways at one length, and so in one new plan."""
    return results if varies(results) else 1 << (results - 1).bit_length()


def count_blocks(extent: int, block: int) -> int:
    """A counted length of zero has one block as well, so that its sums are written."""
    return ceil_div(larger(extent, 1), block)


def depth_order(stage: Stage) -> Sequence[int]:
    """The reduced axes of a contraction, from the outside in."""
    if len(stage.reduced) < 3:
        return stage.reduced
    first, *_, inner, innermost = extents = [decisive(stage.extents[a]) for a in stage.reduced]
    if inner * innermost < _SHALLOW < math.prod(extents) and first > inner:
        return (*stage.reduced[1:], stage.reduced[0])
    return stage.reduced
