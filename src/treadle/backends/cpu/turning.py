"""Emit a map that reads across the grain of some operands, as in adding a transposed matrix.

Gathering them would cost ten times a load. So the map runs over blocks, and each such operand's
block is first transposed into scratch memory, by the function that packs for products.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from treadle.backends.cpu import microkernels
from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.nest import Nest, NestEmitter, schedule_nest
from treadle.backends.cpu.routine import Argument, Blocks, Lifter, Place, Routine, Scratch, is_unit
from treadle.compiler.kernel import Access, Stage
from treadle.ir.lengths import usual

_BLOCK_ROWS = 32
_BLOCK_COLUMNS = 128
#: Lines that are a power of two apart would share a few sets of the cache.
_PITCH = _BLOCK_COLUMNS + 16
_FEWEST = 8


class Turning(NamedTuple):
    """A lifted and scheduled map. Its nest runs over one block, and loads from the copies."""

    nest: Nest
    #: For each operand that is turned: where it is, its copy, whether its rows run backward,
    #: and the function that copies.
    turned: tuple[tuple[Place, Place, bool, Argument], ...]


def across_the_grain(stage: Stage, columns: int) -> tuple[int, list[Access]]:
    """The loads that are worth turning, and the axis along which they lie."""
    if stage.reduced or any(store.mode != "set" for store in stage.stores):
        return -1, []
    along: dict[int, list[Access]] = {}
    for load in dict.fromkeys(stage.loads):
        strides, dtype = load.at.strides, load.buffer.dtype
        if dtype.is_floating_point and dtype.compute is dtype and not load.gathered:
            for axis, stride in enumerate(strides):
                long_enough = min(usual(stage.block[axis]), usual(stage.block[columns])) >= _FEWEST
                if is_unit(stride) and abs(usual(strides[columns])) > 1 and long_enough:
                    along.setdefault(axis, []).append(load)
    return max(along.items(), key=lambda item: len(item[1]), default=(-1, []))


def schedule_turning(
    stage: Stage, isa: Isa, lifter: Lifter, address: Callable[..., int], scratch: Scratch
) -> Turning:
    columns = lifter.vector_axis
    rows, loads = across_the_grain(stage, columns)
    turned = []
    for load in loads:
        dtype, backward = load.buffer.dtype, load.at.strides[rows] < 0
        lanes = isa.lanes(dtype)
        offset = scratch.take((_BLOCK_ROWS + lanes) * _PITCH * dtype.itemsize, lasting=False)
        strides = {rows: -_PITCH if backward else _PITCH, columns: 1}
        motion = tuple(strides.get(axis, 0) for axis in range(len(stage.extents)))
        pack = lifter.lift(address(microkernels.pack, dtype, lanes, "along", False))
        copy = Place(dtype, None, lifter.lift(offset), motion)
        turned.append((lifter.access(load), copy, backward, pack))
    nest, copies = schedule_nest(stage, isa, lifter), {old: new for old, new, _, _ in turned}
    body = (i._replace(attr=copies.get(i.attr, i.attr)) for i in nest.body)
    return Turning(nest._replace(body=tuple(body), order=(rows, columns)), tuple(turned))


def turning_routine(turning: Turning) -> str:
    nest = turning.nest
    code = Routine(has_ldexp=nest.has_ldexp)
    rows, columns = nest.order
    blocks = Blocks(code, [*nest.places, *(old for old, *_ in turning.turned)], nest.extents)
    copies = {new: blocks.cursors.pop(new) for _, new, _, _ in turning.turned}
    with ExitStack() as loops:
        for axis in range(len(nest.extents)):
            if axis not in nest.order:
                loops.enter_context(blocks.along(axis))
        loops.enter_context(blocks.along(rows, _BLOCK_ROWS))
        loops.enter_context(blocks.along(columns, _BLOCK_COLUMNS))
        height, width = blocks.extents[rows], blocks.extents[columns]
        for old, new, backward, pack in turning.turned:
            source = blocks.cursors[old] + (1 - height if backward else 0)
            across = blocks.walker.stride(old, columns)
            code.call(code.function(pack), source, copies[new], height, width, 1, across, _PITCH)
            copies[new] += (height - 1) * _PITCH if backward else 0
        cursors = {place: (blocks.cursors | copies)[place] for place in nest.places}
        NestEmitter(code, nest, blocks.walker, blocks.extents).emit(cursors)
    return code.finish()
