"""`x[key]` and `x[key] = value`, and the functions that select along one dimension."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, final, overload

from treadle.backends.cpu import CPU
from treadle.core.composite import composite
from treadle.core.dispatch import apply
from treadle.core.errors import CaptureError
from treadle.core.fused import number, shared_backend
from treadle.core.mode import mode
from treadle.core.mutation import may_overlap, write
from treadle.core.tensor import Tensor, require_writable, wrap
from treadle.core.trace import Trace
from treadle.core.views import can_reshape, memoised, view_of
from treadle.ir.callers import any_length
from treadle.ir.dtypes import bool_, int32, int64
from treadle.ir.op import SMALL, Operand
from treadle.ir.primitives.control import check
from treadle.ir.primitives.counting import repeats_of, true_positions
from treadle.ir.primitives.pointwise import copy, where
from treadle.ir.primitives.selection import (
    Put,
    Sites,
    along,
    least,
    put,
    put_add,
    repeated_positions,
    take,
)
from treadle.ir.primitives.views import View, reshape, stack, subscript
from treadle.ir.types import DTypeError, Shape, ShapeError
from treadle.ops import keys
from treadle.ops.arguments import as_axis, as_int, as_shape, check_tensors
from treadle.ops.conversion import checked_number, converted
from treadle.ops.counted import READ_ADVICE, can_count, counted, values_for_shape
from treadle.ops.creation import arange, tensor
from treadle.ops.declaration import attach, operation
from treadle.ops.promotion import to_dtype
from treadle.ops.shaping import broadcast_tensors

_WRITE_ADVICE = (
    "Assign one value, as in x[mask] = 0, or choose from a tensor of the same shape: "
    "x[mask] = y[mask] is x = td.where(mask, y, x)."
)
_FEW = 1024


def _true_positions(x: Tensor, shape: Shape, use: str, advice: str = READ_ADVICE) -> list[Tensor]:
    """For each dimension of `x` seen as `shape`, the positions of the nonzero elements."""
    if can_count(x):
        size = math.prod(shape)
        return _unravelled(counted(true_positions, x.bool().reshape(size), size), shape)
    truth, backend = values_for_shape(x, use, advice).astype(bool, copy=False), x._storage.backend
    # Only for a flat mask does NumPy have a fast way.
    if len(shape) > 1 and truth.size <= _FEW:
        columns = truth.reshape(shape).nonzero()
    else:
        columns = _unravelled(truth.ravel().nonzero()[0], shape)
    return [wrap(backend.xp.ascontiguousarray(column), backend) for column in columns]


def _unravelled(flat: Any, shape: Shape) -> list[Any]:
    positions = []
    for size in reversed(shape[1:]):
        rest = flat // (size or 1)
        positions.append(flat - rest * size)
        flat = rest
    return [flat, *reversed(positions)]


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@operation
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """`[count, ndim]`, the positions of the elements that are not zero; or a tuple of columns."""
    columns, backend = _true_positions(input, input._shape, "nonzero()"), input._storage.backend
    if as_tuple:
        return tuple(columns)
    if mode.trace is not None:
        return stack(*columns, axis=1)[:, : len(input._shape)]
    rows = backend.for_result((*columns[0]._shape, len(input._shape)), int64)
    for axis in range(len(input._shape)):
        rows[:, axis] = columns[axis]._array
    return wrap(rows, backend)


# Square brackets.


def _integer_indices(
    view: Tensor, tensors: dict[int, Tensor], advice: str
) -> tuple[Tensor, list[Tensor], Sites]:
    """What `take` and `put` need: masks become positions, and `view` may be seen another way."""
    indices: dict[int, Tensor] = {}
    for axis, index in tensors.items():
        if index.dtype is not bool_:
            indices[axis] = index
            continue
        shape = index._shape
        if len(tensors) == 1 and len(shape) > 1:
            merged = (*view._shape[:axis], math.prod(shape), *view._shape[axis + len(shape) :])
            if can_reshape(view, merged):
                view, shape = view_of(reshape, view, {"shape": merged}), (merged[axis],)
        indices.update(enumerate(_true_positions(index, shape, "x[mask]", advice), axis))

    # In a trace, a tensor without dimensions stands for an int. Beside the first true index it has
    # no say in where the indexed dimensions go, as an int has none.
    arrays = [axis for axis, index in indices.items() if index._shape] if len(indices) > 1 else []
    if 0 < len(arrays) < len(indices):
        numbers = [axis for axis in indices if axis not in arrays]
        order = [axis for axis in range(len(view._shape)) if axis not in numbers]
        place = order.index(arrays[0])
        order[place:place] = numbers
        view = view.permute(order)
        indices = {new: indices[old] for new, old in enumerate(order) if old in indices}
    return view, list(indices.values()), _at(tuple(indices))


@final
class _Snapshot(View):
    """Marks `x[i]` for a traced integer `i`: a copy, where eager code gets a view of `x`.

    It refuses whatever would tell the two apart: a write to it, and a read after a write to `x`.
    """

    def __init__(self, x: Tensor, trace: Trace) -> None:
        super().__init__(
            "snapshot",
            reference=lambda xp, x: x,
            layout=lambda x: x,
            write_back=self._refuse,
            vjp=lambda grad: grad,
        )
        self._trace, self._storage, self._version = trace, x._storage, x._version

    def __call__(self, *operands: Operand, **params: Any) -> Any:
        is_stale = self._trace.version_of(self._storage) != self._version
        return self._refuse() if is_stale else operands[0]

    @staticmethod
    def _refuse(*operands: Operand) -> NoReturn:
        raise CaptureError.at(
            "A recording cannot keep x[i] a view of x, since i is a tensor, but one of the two is "
            "written to while the other is in use.",
            "Assign with one key, as in x[i, j] = y or x[i] = x[i] + y, or keep x[i].clone().",
        )


def are_positions(x: Tensor, parts: Sequence[Any]) -> bool:
    """Whether `parts` index the leading dimensions of `x` just as `take` and `put` want them."""
    for part in parts:
        is_index = type(part) is Tensor and part.dtype is int64 and part._shape
        if not is_index or part._storage.backend is not x._storage.backend:
            return False
    return 0 < len(parts) <= len(x._shape)


_at = functools.cache(Sites)


def _get(self: Tensor, key: Any) -> Tensor:
    shape = self._shape
    if shape:
        if type(key) is int:
            return view_of(subscript, self, {"key": (keys.position(key, 0, shape[0]),)})
        if type(key) is slice:
            return view_of(subscript, self, {"key": (keys.span(key, shape[0]),)})
        parts = key if type(key) is tuple else (key,)
        if are_positions(self, parts):
            return apply(take, (self, *parts), {"sites": _at(tuple(range(len(parts))))})
    return _get_by_any_key(self, key)


@memoised
def _get_by_any_key(self: Tensor, key: Any) -> Tensor:
    selection = keys.parse(self, key)
    if not (selection.whole and selection.tensors):
        self = view_of(subscript, self, {"key": tuple(selection.view)})
    if not selection.tensors:
        return self
    view, indices, sites = _integer_indices(self, selection.tensors, READ_ADVICE)
    result = apply(take, (view, *indices), {"sites": sites})
    if mode.trace is not None and not any(index._shape for index in indices):
        return view_of(_Snapshot(self, mode.trace), result, {})
    return result


def assign(self: Tensor, key: Any, value: Any, *, accumulate: bool = False) -> None:
    """`self[key] = value`; or `+=`, where repeated positions add up."""
    if type(key) is int and self._shape:
        view, tensors = _get(self, key), {}
    else:
        selection = keys.parse(self, key)
        view = self if selection.whole else view_of(subscript, self, {"key": tuple(selection.view)})
        tensors = selection.tensors
    source = _as_source(view, value)
    if not tensors:
        (view.add_ if accumulate else view.copy_)(_without_leading_ones(source, len(view._shape)))
        return
    if source._shape and source.dtype is not view.dtype and any(x._shape for x in tensors.values()):
        raise DTypeError(
            f"index: expected a value of {view.dtype.name}, like the tensor that it is put into, "
            f"but got {source.dtype.name}."
        )
    backend = view._storage.backend if source._shape else source._storage.backend
    source = _without_leading_ones(converted(source, view.dtype, backend), 0)
    if accumulate or not _chose_by_mask(view, tensors, source):
        view, indices, sites = _integer_indices(view, tensors, _WRITE_ADVICE)
        update(put_add if accumulate else put, view, source, indices, sites)


def _as_source(target: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return tensor(value, dtype=target.dtype, device=target.device)
    return number(checked_number("index", value, target.dtype), target.dtype)


@any_length
def _without_leading_ones(x: Tensor, rank: int) -> Tensor:
    """`x` without those of its leading dimensions of size one that take it beyond `rank`."""
    shape = x._shape
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return x if shape == x._shape else x.reshape(shape)


@any_length
def _chose_by_mask(view: Tensor, tensors: dict[int, Tensor], source: Tensor) -> bool:
    """Do `view[mask] = source` by `where`, if every selected place is to get the same values."""
    (axis, mask), *others = tensors.items()
    if others or mask.dtype is not bool_:
        return False
    after = view._shape[axis + len(mask._shape) :]
    if mode.trace is None and mask._shape != view._shape:
        return False  # positions reach only the rows that change
    if len(source._shape) > len(after):
        count = len(source._shape) - len(after) - 1  # the dimension that runs over the selected
        if source._shape[count] != 1:
            return False
        source = source.unflatten(count, (1,) * len(mask._shape))
    if source._shape:
        source = source.expand(view._shape)
    if after:
        mask = mask.reshape(mask._shape + (1,) * len(after))
    write(view, apply(where, (mask, source, view), {}), derived=True)
    return True


def update(op: Put, x: Tensor, source: Tensor, indices: Sequence[Tensor], sites: Sites) -> None:
    """`op` in place. On the CPU, untraced and untaped, it takes time only for what is written."""
    operands, size = (x, source, *indices), math.prod(x._shape)
    # NumPy adds at repeated positions so slowly that a kernel is quicker, for all its copying.
    is_dense = op is put_add and mode.trace is None and SMALL < size < 16 * math.prod(source._shape)
    base = x if x._base is None else x._base[0]
    is_taped = mode.grad and (x.requires_grad or base.requires_grad or source.requires_grad)
    # At repeated positions, CuPy's own writes come in no fixed order.
    if mode.trace is not None or is_dense or is_taped or x._storage.backend is not CPU:
        write(x, apply(op, operands, {"sites": sites}), derived=True)
        return
    shared_backend(sites.operation, operands)
    op.infer(*operands, sites=sites)
    require_writable(x)
    if mode.keeper is not None:
        mode.keeper.before_write(x)
    # What is read must not change while the write goes on.
    values, *positions = [
        y._array.copy() if may_overlap(x, y) else y._values(sites.operation) for y in operands[1:]
    ]
    op.in_place(CPU.xp, x._values(sites.operation), positions, sites, values)
    x._storage.version += 1


attach(_get, "__getitem__")
attach(assign, "__setitem__")


# Selecting along one dimension.


def as_index(name: str, index: Tensor) -> Tensor:
    check_tensors(name, index)
    if index.dtype is not int64 and index.dtype is not int32:
        raise DTypeError(
            f"{name}: expected an index of int64 or int32, but got {index.dtype.name}."
        )
    return to_dtype(index, int64)


def as_index_vector(name: str, index: Tensor) -> Tensor:
    index = as_index(name, index)
    if len(index._shape) > 1:
        raise IndexError(f"{name}: expected a vector as index, but got shape {list(index._shape)}.")
    return index if index._shape else index.reshape(1)


@operation
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For `dim=0`, `out[i] = input[index[i]]`."""
    axis = as_axis("index_select", dim, len(input._shape))
    if not input._shape:
        return index_select(input.reshape(1), 0, index).reshape(())
    sites = along(axis, "index_select")
    return apply(take, (input, as_index_vector("index_select", index)), {"sites": sites})


@operation
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements of `input` where `mask`, which broadcasts against it, is true."""
    check_tensors("masked_select", mask)
    if mask.dtype is not bool_:
        raise DTypeError(f"masked_select: expected a bool mask, but got {mask.dtype.name}.")
    if input._shape != mask._shape:
        input, mask = broadcast_tensors(input, mask)
    return _get(input, mask)


@operation
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each element along `dim`, by default of the flattened tensor, `repeats` times.

    `repeats` is an int, or a tensor with a count for each element. The total of those is the size
    of the result, which a trace has to count unless it is given as `output_size`. Given only
    counts, it repeats `0, 1, ...`.
    """
    if repeats is None:
        input, repeats = arange(input.numel(), dtype=input.dtype, device=input.device), input
    if dim is None or not input._shape:
        input = input.flatten()
    axis = as_axis("repeat_interleave", dim or 0, len(input._shape))
    size = input._shape[axis]
    if isinstance(repeats, Tensor):
        return index_select(input, axis, _repeated_positions(repeats, size, output_size))
    count = as_int("repeat_interleave", repeats)
    if count < 0:
        raise RuntimeError(_NEGATIVE_COUNT.format(count))
    if output_size not in (None, size * count):
        raise ShapeError(_WRONG_TOTAL.format(size * count, output_size))
    return _repeated(input, axis=axis, count=count)


#: A recording has room for this many on average. A call with more runs eagerly.
_MOST_REPEATS = 256
_NEGATIVE_COUNT = "repeat_interleave: repeats cannot be negative, but got {}."
_WRONG_TOTAL = "repeat_interleave: the repeats add up to {}, but output_size is {}."


@composite()
def _repeated(x: Tensor, *, axis: int, count: int) -> Tensor:
    shape = (*x._shape[: axis + 1], count, *x._shape[axis + 1 :])
    return copy(x.unsqueeze(axis + 1).expand(shape)).flatten(axis, axis + 1)


def _check_counts(counts: Tensor) -> None:
    if counts._shape[0]:
        fewest = counts.amin()
        check(fewest < 0, fewest, error=RuntimeError, message=_NEGATIVE_COUNT)


def _repeated_positions(counts: Tensor, size: int, total: int | None) -> Tensor:
    """The positions `[0, size)`, each as often as `counts` says."""
    counts = as_index_vector("repeat_interleave", counts)
    if counts._shape[0] not in (1, size):
        raise ShapeError(f"repeat_interleave: got {counts._shape[0]} repeats for {size} elements.")
    if counts._shape[0] != size:
        counts = counts.expand(size)
    if total is None and can_count(counts):
        _check_counts(counts)
        return counted(repeats_of, counts, _MOST_REPEATS * size)
    if total is None:
        advice = "Pass output_size=, the sum of the repeats."
        values = values_for_shape(counts, "repeat_interleave()", advice)
        if size and (lowest := least(values)) < 0:
            raise RuntimeError(_NEGATIVE_COUNT.format(lowest))
        return repeated_positions(counts, total=int(values.sum()))
    _check_counts(counts)
    (total,), found = as_shape("repeat_interleave", (total,)), counts.sum()
    check(found != total, found, found.new_full((), total), error=ShapeError, message=_WRONG_TOTAL)
    return repeated_positions(counts, total=total)
