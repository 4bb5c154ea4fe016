"""Read what stands between square brackets."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import bool_, int32, int64, uint8
from treadle.ir.lengths import same
from treadle.ir.spans import Run, count_of, sliced, whole
from treadle.ir.symbolic import Symbolic
from treadle.ir.types import Shape
from treadle.ops.creation import tensor
from treadle.ops.promotion import to_dtype


@final
@dataclass(slots=True)
class Selection:
    """A key as PyTorch applies it: first a view, then tensors on some dimensions of that view."""

    #: The key of the `subscript` that makes the view.
    view: list[int | Run | None]
    #: By the first dimension of the view that each stands for: int64 positions, or a mask.
    tensors: dict[int, Tensor]
    #: Whether the view is all of the tensor, in the same shape.
    whole: bool


def position(index: int, axis: int, size: int) -> int:
    """`index` counted from the front."""
    if not -size <= index < size:
        raise IndexError(
            f"index: index {index} is out of bounds for dimension {axis} with size {size}."
        )
    return index + size if index < 0 else index


def span(part: slice, size: int) -> Run:
    """The positions that `part` selects."""
    positions = sliced(size, part)
    if positions.step < 0:
        raise ValueError(
            f"index: a step must be greater than zero, but got {part.step}. Use .flip() to reverse."
        )
    return positions if type(positions) is not range or positions else range(0)


def parse(x: Tensor, key: Any) -> Selection:
    shape = x._shape
    if isinstance(key, Tensor) and key._shape and shape:  # the usual case, which needs no view
        index = _normalised(x, key)
        assert isinstance(index, Tensor)
        _covered(index, shape, 0)
        return Selection([], {0: index}, whole=True)
    parts: list[Any] = [
        part if type(part) in _PLAIN else _normalised(x, part)
        for part in (key if _lists_dimensions(key) else (key,))
    ]
    used = 0
    for part in parts:
        if isinstance(part, Tensor):
            used += len(part._shape) if part.dtype is bool_ else 1
        elif part is not None and part is not ... and type(part) is not bool:
            used += 1
    if used > len(shape):
        raise IndexError(f"index: got {used} indices for a tensor of shape {list(shape)}.")

    view: list[int | Run | None] = []
    tensors: dict[int, Tensor] = {}
    axis = dropped = 0
    spare: int | None = len(shape) - used
    is_whole = True
    for part in parts:
        if type(part) is slice:
            view.append(positions := span(part, shape[axis]))
            is_whole &= same(count_of(positions), shape[axis])
            axis += 1
        elif type(part) in (int, Symbolic):
            view.append(position(part, axis, shape[axis]))
            is_whole, axis, dropped = False, axis + 1, dropped + 1
        elif part is None:
            view.append(None)
            is_whole = False
        elif part is ...:
            if spare is None:
                raise IndexError("index: a key can hold only one ellipsis.")
            view.extend(map(whole, shape[axis : axis + spare]))
            axis, spare = axis + spare, None
        elif type(part) is bool or (part.dtype is bool_ and not part._shape):
            # One truth value is a mask on a new dimension of size one.
            mask = part.reshape(1) if isinstance(part, Tensor) else _from_host(x, [0] * part)
            tensors[len(view) - dropped] = mask
            view.append(None)
            is_whole = False
        else:
            covered = _covered(part, shape, axis)
            tensors[len(view) - dropped] = part
            view.extend(map(whole, covered))
            axis += len(covered)
    return Selection(view, tensors, is_whole)


_PLAIN = {int, Symbolic, slice, bool, type(None), type(...)}


def _lists_dimensions(key: Any) -> bool:
    """Whether `key` has an entry for each dimension. In PyTorch some short lists do, too."""
    if isinstance(key, list) and len(key) < 32:
        nested = (Tensor, np.ndarray, list, tuple, range, slice)
        return any(part is None or part is ... or isinstance(part, nested) for part in key)
    return isinstance(key, tuple)


def _covered(index: Tensor, shape: Shape, axis: int) -> Shape:
    """The sizes of the dimensions that `index` stands for, from `axis` on."""
    if index.dtype is not bool_:
        return shape[axis : axis + 1]
    if index._shape != shape[axis : axis + len(index._shape)]:
        raise IndexError(
            f"index: a mask of shape {list(index._shape)} does not match shape {list(shape)} from "
            f"dimension {axis} on."
        )
    return index._shape


def _normalised(x: Tensor, part: Any) -> Tensor | int | bool:
    """`part` as a Python number, or as an int64 or bool tensor on the device of `x`."""
    if isinstance(part, Tensor):
        if part.dtype is bool_ or part.dtype is uint8:
            part = to_dtype(part, bool_)
        elif not part._shape and not part.dtype.is_inexact:
            return int(part) if mode.trace is None else to_dtype(part, int64)
        elif part.dtype is int32:
            part = to_dtype(part, int64)
        elif part.dtype is not int64:
            raise _unusable(f"a tensor of {part.dtype.name}")
        return part if part._storage.backend is x._storage.backend else part.to(x.device)
    if isinstance(part, np.ndarray | list | tuple | range):
        return _normalised(x, _from_host(x, part))
    if isinstance(part, np.bool_):
        return bool(part)
    try:
        return operator.index(part)
    except TypeError:
        raise _unusable(type(part).__name__) from None


def _from_host(x: Tensor, data: Any) -> Tensor:
    if isinstance(data, np.ndarray):
        integral = data.dtype.kind in "iu" and data.dtype != np.uint8
    else:
        integral = not data
    return tensor(data, dtype=int64 if integral else None, device=x.device)


def _unusable(got: str) -> IndexError:
    return IndexError(
        f"index: expected integers, slices, None, ..., or tensors of int64, int32 or bool, but got "
        f"{got}."
    )
