"""Primitives that rearrange elements without computing, and their duals."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.ir.lengths import agree, same
from treadle.ir.op import (
    ALWAYS,
    THREADED_COPY,
    Batch,
    Batching,
    Joint,
    Operand,
    Params,
    Primitive,
    Vjp,
)
from treadle.ir.primitives.creation import zeros
from treadle.ir.spans import RUNS, Run, count_of, span, whole
from treadle.ir.types import Array, DTypeError, Layout, Shape, ShapeError, TensorType, Typed

#: One entry for each leading dimension, all in bounds and none negative: an int drops the
#: dimension and a range keeps part of it. None adds a dimension of size one.
type Key = tuple[int | Run | None, ...]
type Bound = Callable[[Array], Array]


class View(Primitive):
    """A primitive whose result shares the memory of its operand.

    Args:
        layout: `(layout, **params)`, the layout of the result, or None if it needs a copy.
        write_back: `(x, new, **params)`, the value of `x` once its view has been set to `new`.
        bind: `(x, **params)`, the reference as a function of any NumPy array that is laid out as
            `x` is. Give one if that can be made quicker than the reference.
    """

    def __init__(
        self,
        name: str,
        *,
        reference: Callable[..., Array],
        layout: Callable[..., Layout | None],
        write_back: Callable[..., Operand],
        vjp: Vjp,
        expand: Callable[..., Operand] | None = None,
        bind: Callable[..., Bound] | None = None,
        batch: Batching = "stacks",
    ) -> None:
        def infer(x: Typed, **params: Any) -> TensorType:
            result = layout(Layout.contiguous(tuple(x.shape)), **params)
            assert result is not None, "every view of contiguous memory has strides"
            return TensorType(result.shape, x.dtype)

        super().__init__(
            name, reference=reference, infer=infer, vjp=vjp, expand=expand, direct=ALWAYS
        )
        self.batch = batch
        self.layout = layout
        self.write_back = write_back
        self.bind = bind or (lambda x, **params: functools.partial(reference, np, **params))


def _reshaped(x: Layout, *, shape: Shape) -> Layout | None:
    if not agree(math.prod(shape), math.prod(x.shape)):
        raise ShapeError(
            f"reshape: shape {list(shape)} is invalid for the {math.prod(x.shape)} elements of a "
            f"tensor of shape {list(x.shape)}."
        )
    return x.reshaped(shape)


reshape: View = View(
    "reshape",
    reference=lambda xp, x, *, shape: x.reshape(shape),
    layout=_reshaped,
    write_back=lambda x, new, *, shape: reshape(new, shape=tuple(x.shape)),
    vjp=lambda grad, types: reshape(grad, shape=types[0].shape),
    bind=lambda _, *, shape: lambda x: x.reshape(shape),
)


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes `axes`."""
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


permute: View = View(
    "permute",
    reference=lambda xp, x, *, axes: x.transpose(axes),
    layout=lambda x, *, axes: Layout(
        tuple(x.shape[a] for a in axes), tuple(x.strides[a] for a in axes), x.offset
    ),
    write_back=lambda x, new, *, axes: permute(new, axes=inverse(axes)),
    vjp=lambda grad, axes: permute(grad, axes=inverse(axes)),
    bind=lambda _, *, axes: lambda x: x.transpose(axes),
    batch=lambda _, x, *, axes: permute(x, axes=(0, *[axis + 1 for axis in axes])),
)


def _expanded(x: Layout, *, shape: Shape) -> Layout:
    added = len(shape) - len(x.shape)
    if added < 0 or any(
        old != 1 and not agree(old, new) for old, new in zip(x.shape, shape[added:], strict=True)
    ):
        raise ShapeError(f"expand: shape {list(x.shape)} does not stretch to {list(shape)}.")
    kept = (0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True))
    return Layout(shape, (0,) * added + tuple(kept), x.offset)


def _expand(xp: Any, x: Array, *, shape: Shape) -> Array:
    return _bind_expand(x, xp, shape=shape)(x)


def _bind_expand(x: Array, xp: Any = np, *, shape: Shape) -> Bound:
    is_dense = type(x) is np.ndarray and x.flags.c_contiguous
    return _stretcher(xp, x.shape, shape, x.itemsize if is_dense else None)


@functools.lru_cache(1024)
def _stretcher(xp: Any, old: Shape, new: Shape, itemsize: int | None) -> Bound:
    """What expands arrays of shape `old`. `itemsize` is given for contiguous NumPy arrays."""
    strides = _expanded(Layout.contiguous(old), shape=new).strides
    # NumPy's broadcasts are read-only even where nothing repeats.
    if math.prod(old) == math.prod(new) and new[len(new) - len(old) :] == old:
        return lambda x: x.reshape(new)
    if itemsize is None:
        return lambda x: xp.broadcast_to(x, new)
    in_bytes = tuple(step * itemsize for step in strides)

    def stretch(x: Array) -> Array:
        """Several times quicker than `broadcast_to`, and every gradient of a sum comes this way."""
        view: Array = np.ndarray(new, x.dtype, x, 0, in_bytes)
        view.setflags(False)
        return view

    return stretch


def _expand_batch(batch: Batch, x: Operand, *, shape: Shape) -> Operand:
    ones = (1,) * (len(shape) + 1 - len(x.shape))
    return expand(reshape(x, shape=(batch.size, *ones, *x.shape[1:])), shape=(batch.size, *shape))


expand: View = View(
    "expand",
    reference=_expand,
    layout=_expanded,
    # Writing through a view that repeats elements is refused, so only ones were added.
    write_back=lambda x, new, *, shape: reshape(new, shape=tuple(x.shape)),
    vjp=lambda grad: grad,
    bind=_bind_expand,
    batch=_expand_batch,
)


def _slices(key: Key) -> tuple[Any, ...]:
    """`key` as NumPy reads it. The ellipsis keeps a result without dimensions a view."""
    parts: list[Any] = []
    for part in key:
        if type(part) is not range:
            parts.append(part)
        elif part:
            parts.append(slice(part.start, None if part.stop < 0 else part.stop, part.step))
        else:
            parts.append(slice(0))
    parts.append(...)
    return tuple(parts)


def _subscripted(x: Layout, *, key: Key) -> Layout:
    dimensions = zip(x.shape, x.strides, strict=True)
    kept, offset = [], x.offset
    for part in key:
        if part is None:
            kept.append((1, 0))
            continue
        _, stride = next(dimensions)
        if isinstance(part, RUNS):
            kept.append((count_of(part), stride * part.step))
            offset += part.start * stride if type(part) is not range or part else 0
        else:
            offset += part * stride
    kept.extend(dimensions)
    return Layout(tuple(size for size, _ in kept), tuple(stride for _, stride in kept), offset)


subscript: View = View(
    "subscript",
    reference=lambda xp, x, *, key: x[_slices(key)],
    layout=_subscripted,
    write_back=lambda x, new, *, key: overwrite(x, new, key=key),
    vjp=lambda grad, types, key: _unsubscript(grad, types[0].shape, key),
    bind=lambda _, *, key: operator.itemgetter(_slices(key)),
)


def _unsubscript(part: Operand, shape: Shape, key: Key) -> Operand:
    # Ranges that leave nothing out are their own inverse.
    if same(part.shape, shape) and all(type(k) in RUNS for k in key):
        return subscript(part, key=key)
    return embed(part, shape=shape, key=key)


def _embed(xp: Any, part: Array, *, shape: Shape, key: Key) -> Array:
    result = xp.zeros(shape, part.dtype)
    result[_slices(key)] = part
    return result


#: Zeros of `shape`, but for `part` at `key`.
embed = Primitive(
    "embed",
    reference=_embed,
    infer=lambda part, *, shape, key: TensorType(shape, part.dtype),
    vjp=lambda grad, key: subscript(grad, key=key),
    expand=lambda part, *, shape, key: overwrite(
        zeros(part, TensorType(shape, part.dtype)), part, key=key
    ),
    moves_only=True,
)


def _overwrite(xp: Any, x: Array, part: Array, *, key: Key) -> Array:
    result = x.copy()
    result[_slices(key)] = part
    return result


def _overwritten_type(x: Typed, part: Typed, *, key: Key) -> TensorType:
    expected = subscript.infer(x, key=key)
    if (part.shape, part.dtype) != expected:
        raise ShapeError(
            f"overwrite: expected {expected}, got {TensorType(part.shape, part.dtype)}."
        )
    return TensorType(tuple(x.shape), x.dtype)


#: A copy of `x` in which `x[key]` is `part`.
overwrite: Primitive = Primitive(
    "overwrite",
    reference=_overwrite,
    infer=_overwritten_type,
    batch="stacks",
    moves_only=True,
    vjp=(
        lambda grad, types, key: overwrite(grad, zeros(grad, types[1]), key=key),
        lambda grad, key: subscript(grad, key=key),
    ),
)


def _diagonal(xp: Any, x: Array) -> Array:
    if type(x) is not np.ndarray:
        return xp.einsum("...ii->...i", x)
    view: Array = x.diagonal(0, -2, -1)
    view.setflags(x.flags.writeable)  # NumPy's diagonals are read-only
    return view


def _flat_diagonal(shape: Shape, offset: int = 0) -> tuple[Shape, Key]:
    """The shape of matrices as vectors, and the key of their `offset`-th diagonals there."""
    *batch, height, width = shape
    start, count = max(offset, -offset * width), min(height, width) - abs(offset)
    positions = span(start, count, width + 1) if count else range(0)
    return (*batch, height * width), (*map(whole, batch), positions)


def _read_diagonal(x: Operand, offset: int = 0) -> Operand:
    flat_shape, key = _flat_diagonal(x.shape, offset)
    return subscript(reshape(x, shape=flat_shape), key=key)


def embed_diagonal(part: Operand, shape: Shape, offset: int = 0) -> Operand:
    """Matrices of `shape` that are zero but for `part` on their `offset`-th diagonals."""
    flat_shape, key = _flat_diagonal(shape, offset)
    return reshape(embed(part, shape=flat_shape, key=key), shape=shape)


def _write_diagonal(x: Operand, new: Operand) -> Operand:
    flat_shape, key = _flat_diagonal(x.shape)
    return reshape(overwrite(reshape(x, shape=flat_shape), new, key=key), shape=tuple(x.shape))


#: The diagonals of the square matrices in the last two dimensions.
diagonal = View(
    "diagonal",
    reference=_diagonal,
    layout=lambda x: Layout(x.shape[:-1], (*x.strides[:-2], sum(x.strides[-2:])), x.offset),
    write_back=_write_diagonal,
    vjp=lambda grad, types: embed_diagonal(grad, types[0].shape),
    expand=_read_diagonal,
)


def _squares(vectors: Typed | Array, offset: int) -> Shape:
    side = vectors.shape[-1] + abs(offset)
    return (*vectors.shape[:-1], side, side)


def _on_diagonal(xp: Any, x: Array, *, offset: int) -> Array:
    result = xp.zeros(_squares(x, offset), x.dtype)
    square = result[..., : x.shape[-1], offset:] if offset >= 0 else result[..., -offset:, :offset]
    _diagonal(xp, square)[...] = x
    return result


#: Square matrices that are zero but for the vectors `x` on their `offset`-th diagonals.
on_diagonal = Primitive(
    "on_diagonal",
    reference=_on_diagonal,
    infer=lambda x, *, offset: TensorType(_squares(x, offset), x.dtype),
    vjp=lambda grad, offset: _read_diagonal(grad, offset),
    expand=lambda x, *, offset: embed_diagonal(x, _squares(x, offset), offset),
    moves_only=True,
)


def pieces(shape: Shape, axis: int, sizes: Sequence[int]) -> list[Params]:
    """The parameters of the subscripts that cut `shape` into `sizes` along `axis`."""
    before = tuple(map(whole, shape[:axis]))
    starts = itertools.accumulate(sizes, initial=0)
    return [{"key": (*before, span(*part))} for part in zip(starts, sizes, strict=False)]


def _split_types(x: Typed, *, axis: int, sizes: Shape) -> list[TensorType]:
    if sum(sizes) != x.shape[axis] or any(size < 0 for size in sizes):
        raise ShapeError(
            f"split: sizes {list(sizes)} do not add up to dimension {axis} of {list(x.shape)}."
        )
    return [TensorType((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype) for size in sizes]


def _split_vjp(
    grads: Sequence[Operand | None], types: Sequence[TensorType], axis: int, sizes: Shape
) -> Operand:
    some = next(grad for grad in grads if grad is not None)
    parts = zip(grads, _split_types(types[0], axis=axis, sizes=sizes), strict=True)
    return concat(*(zeros(some, like) if grad is None else grad for grad, like in parts), axis=axis)


#: Subscripts with one gradient between them. Each on its own would pad its gradient to the size
#: of the whole, which is quadratic in the number of pieces.
split: Primitive = Primitive(
    "split",
    reference=lambda xp, x, *, axis, sizes: [
        subscript.reference(xp, x, **piece) for piece in pieces(x.shape, axis, sizes)
    ],
    infer=_split_types,
    vjp=_split_vjp,
    results=(),
    expand=lambda x, *, axis, sizes: [subscript(x, **p) for p in pieces(x.shape, axis, sizes)],
)


def _joined_type(*parts: Typed, axis: int) -> TensorType:
    first = parts[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for i, part in enumerate(parts):
        if part.dtype is not first.dtype:
            raise DTypeError(f"cat: got both {first.dtype.name} and {part.dtype.name}.")
        same_rank = len(part.shape) == len(first.shape)
        if not same_rank or part.shape[:axis] != before or part.shape[axis + 1 :] != after:
            raise ShapeError(
                f"cat: sizes must match except in dimension {axis}, but tensor 0 has shape "
                f"{list(first.shape)} and tensor {i} has shape {list(part.shape)}."
            )
    return TensorType((*before, sum(part.shape[axis] for part in parts), *after), first.dtype)


concat: Primitive = Primitive(
    "concat",
    reference=lambda xp, *parts, axis: xp.concatenate(parts, axis),
    infer=_joined_type,
    vjp=Joint(
        lambda grad, types, axis: split(grad, axis=axis, sizes=tuple(t.shape[axis] for t in types))
    ),
    batch="stacks",
    direct=THREADED_COPY,
    moves_only=True,
)


def _stacked_type(*parts: Typed, axis: int) -> TensorType:
    shape = parts[0].shape
    return TensorType((*shape[:axis], len(parts), *shape[axis:]), parts[0].dtype)


def _stack(xp: Any, *parts: Array, axis: int) -> Array:
    key = (slice(None),) * axis + (None,)
    return xp.concatenate([part[key] for part in parts], axis)


def _stack_by_concat(*parts: Operand, axis: int) -> Operand:
    shape = _stacked_type(parts[0], axis=axis).shape
    return concat(*(reshape(part, shape=shape) for part in parts), axis=axis)


def _stack_vjp(grad: Operand, types: Sequence[TensorType], axis: int) -> list[Operand]:
    parts = split(grad, axis=axis, sizes=(1,) * len(types))
    return [reshape(part, shape=types[0].shape) for part in parts]


#: Its operands have one shape and one dtype.
stack = Primitive(
    "stack",
    reference=_stack,
    infer=_stacked_type,
    vjp=Joint(_stack_vjp),
    expand=_stack_by_concat,
    direct=THREADED_COPY,
    moves_only=True,
)
