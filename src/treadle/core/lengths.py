"""Replace the lengths in the signature of a call by symbols, so that other lengths share its plan.

Lengths fall into ranges, and each range has one plan. Which plan runs thus depends on the operands
alone.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from treadle.ir.op import Lengths
from treadle.ir.symbolic import length, varies
from treadle.ir.types import Shape, TensorType

#: On more elements than this, a plan for the exact sizes costs little beside the work.
_MOST_ELEMENTS = 1 << 20
#: Tasks and memory suit the longest lengths, so those may not hold many times the elements.
_MOST_SLACK = 64


def generalized(
    lengths: Lengths, signature: tuple[Any, ...], params: tuple[Any, ...]
) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[int, ...]] | None:
    """The signature and parameters with symbols, and the length behind each; None for no symbols.

    A parameter called `types` has the type of each operand, as derivative rules get them.
    """
    symbols: dict[int, Any] = {}

    def shape_of(position: int, shape: Shape) -> Shape:
        general = list(shape)
        for axis in range(len(shape))[lengths[min(position, len(lengths) - 1)]]:
            if (size := shape[axis]) > 1:
                if size not in symbols:
                    symbols[size] = _symbol(len(symbols), (size - 1).bit_length())
                general[axis] = symbols[size]
        return tuple(general)

    entries = list(signature)
    for position, entry in enumerate(signature):
        if entry and varies(*(general := shape_of(position, entry[0]))):
            shape, dtype, backend, strides = entry
            size = math.prod(shape)
            if not 0 < size <= _MOST_ELEMENTS or math.prod(general) > _MOST_SLACK * size:
                return None
            entries[position] = general, dtype, backend, _strides(shape, general, strides)
    named = dict(params)
    if types := named.get("types"):
        named["types"] = tuple(
            [
                like and TensorType(shape_of(i, like.shape), like.dtype)
                for i, like in enumerate(types)
            ]
        )
    return (tuple(entries), tuple(named.items()), tuple(symbols)) if symbols else None


@functools.cache
def _symbol(number: int, bits: int) -> Any:
    """The ranges end at 16, 64 and 256, and from there on at each power of two."""
    if bits > 8:
        return length(number, usual=3 << bits - 2, most=1 << bits)
    most = 1 << max(4, bits + bits % 2)
    return length(number, usual=most // 2, most=most)


def _strides(shape: Shape, general: Shape, strides: Shape) -> Shape:
    """A stride that steps over exactly the dimension inside it grows with that dimension."""
    found, span, general_span = [0] * len(shape), 0, 0
    for stride, axis in sorted(zip(strides, range(len(shape)), strict=True)):
        if shape[axis] > 1:
            found[axis] = general_span if stride == span else stride
            span, general_span = stride * shape[axis], found[axis] * general[axis]
    return tuple(found)
