"""What batching rules are written in. A batch is always the first dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.ir.op import Batch, Operand
from treadle.ir.primitives.views import expand, permute, reshape


def for_each(batch: Batch, operands: Sequence[Operand]) -> list[Operand]:
    """`operands`, all with the batch: one that the samples share is repeated, as a view."""
    pairs = zip(operands, batch.has, strict=True)
    return [x if has else expand(x, shape=(batch.size, *x.shape)) for x, has in pairs]


def aligned(x: Operand, rank: int) -> Operand:
    """The batch `x`, with samples of `rank` dimensions, so that it broadcasts as they would."""
    size, *shape = x.shape
    if len(shape) == rank:
        return x
    return reshape(x, shape=(size, *[1] * (rank - len(shape)), *shape))


def moved(x: Operand, source: int, target: int) -> Operand:
    axes = [axis for axis in range(len(x.shape)) if axis != source]
    axes.insert(target, source)
    return x if source == target else permute(x, axes=tuple(axes))


def joined(x: Operand, axis: int, groups: int = 1) -> Operand:
    """The samples of `x`, end to end along their `axis`, or within each of its `groups`."""
    size, *shape = x.shape
    before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
    parts = (length,) if groups == 1 else (groups, length // groups)
    x = moved(reshape(x, shape=(size, *before, *parts, *after)), 0, axis + len(parts) - 1)
    return reshape(x, shape=(*before, size * length, *after))


def parted(x: Operand, axis: int, size: int, groups: int = 1) -> Operand:
    """The batch of `size` that `joined` makes `x` of."""
    parts = (size,) if groups == 1 else (groups, size)
    before, length, after = x.shape[:axis], x.shape[axis] // math.prod(parts), x.shape[axis + 1 :]
    x = moved(reshape(x, shape=(*before, *parts, length, *after)), axis + len(parts) - 1, 0)
    return reshape(x, shape=(size, *before, groups * length, *after))
