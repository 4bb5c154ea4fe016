"""What is known of a tensor without its values: shape, dtype and place in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from treadle.ir.dtypes import DType
from treadle.ir.lengths import agree, divides, same, varies

type Shape = tuple[int, ...]
type Scalar = bool | int | float
#: A NumPy or CuPy array.
type Array = Any


class Typed(Protocol):
    """A tensor, a graph value or a `TensorType`."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


def type_of(x: Typed) -> TensorType:
    return TensorType(tuple(x.shape), x.dtype)


@functools.lru_cache(1024)
def broadcast_shapes(operation: str, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` stretch to, aligned at their last dimension."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and not agree(size, result[axis]):
                raise ShapeError(
                    f"{operation}: shapes {' and '.join(str(list(s)) for s in shapes)} do not "
                    f"broadcast: dimension {axis} has sizes {result[axis]} and {size}."
                )
    return tuple(result)


class ShapeError(RuntimeError, ValueError):
    """An operation got shapes that it cannot work on. PyTorch raises either base for this."""


class DTypeError(RuntimeError, TypeError):
    """An operation got dtypes that it cannot work on. PyTorch raises either base for this."""


def contiguous_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


class Layout(NamedTuple):
    """Element `i` lies `offset + sum(i * strides)` elements into its memory."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def contiguous(shape: Shape) -> Layout:
        return Layout(shape, contiguous_strides(shape))

    @staticmethod
    def of(array: Array) -> Layout:
        return Layout(array.shape, tuple(step // array.itemsize for step in array.strides))

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or _agree(got, want) for size, got, want in steps)

    @property
    def repeats(self) -> bool:
        """Whether several elements share one place, as after `expand`."""
        return 0 not in self.shape and any(
            size > 1 and stride == 0 for size, stride in zip(self.shape, self.strides, strict=True)
        )

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same memory under another shape, or None where no strides can describe it."""
        if math.prod(shape) <= 1 or same(self.strides, contiguous_strides(self.shape)):
            return Layout(shape, contiguous_strides(shape), self.offset)
        # Where sizes divide each other at all lengths, no condition is needed.
        surely = varies(*shape) and self._regrouped(shape, divides)
        return surely or self._regrouped(shape, lambda size, run: not run % size)

    def _regrouped(self, shape: Shape, fits: Callable[[int, int], bool]) -> Layout | None:
        old = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        strides: list[int] = []
        run, stride = old.pop()  # the part of an evenly spaced run that is not yet handed out
        for size in reversed(shape):
            while not fits(size, run):
                if not old:
                    return None
                outer_size, outer_stride = old.pop()
                if run == 1:
                    stride = outer_stride
                elif not _agree(outer_stride, run * stride):
                    return None
                run *= outer_size
            strides.append(stride)
            run, stride = run // size, stride * size
        return Layout(shape, tuple(reversed(strides)), self.offset)


def _agree(stride: Any, other: Any) -> bool:
    """Users can tell a view from a copy. A plan had rather copy than hold for only some lengths."""
    gap = stride - other
    return not gap if not varies(gap) or not gap.symbols.is_for_a_plan else False
