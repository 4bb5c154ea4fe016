"""Rules for the primitives that make, move, index, reduce and multiply tensors, and for loops."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.compiler.kernel import identity
from treadle.ir.dtypes import DType, bool_, int32, int64
from treadle.ir.graph import Graph
from treadle.ir.lengths import same, varies
from treadle.ir.op import Operand
from treadle.ir.primitives import control, counting, creation, indexing, ordering, reductions, views
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.products import matmul, terms
from treadle.ir.primitives.scan import scan, slice_type
from treadle.ir.primitives.selection import Sites, take
from treadle.ir.primitives.strides import Walk, restride
from treadle.ir.primitives.views import Key, permute, reshape, subscript
from treadle.ir.spans import RUNS, Run, count_of, whole
from treadle.ir.types import Array, Shape
from treadle.onnx.builder import Builder, Input, Unsupported, Wire, described, ints, scalar
from treadle.onnx.translation import EXPANSIONS, rule, translate
from treadle.ops import running

# Making tensors


@rule(creation.full)
def _full(b: Builder, *, shape: Shape, dtype: DType, value: Any) -> Input:
    if varies(value):
        return b.op("Expand", b.cast(b.size(value), dtype), b.sizes(shape))
    return Wire(b.full(shape, value, dtype), shape, dtype, value)


@rule(iota)
def _iota(b: Builder, *, size: int) -> Input:
    return b.op("Range", b.size(0), b.size(size), b.size(1))


@rule(creation.constant)
def _constant(b: Builder, *, array: Array) -> Input:
    return array


@rule(creation.table)
def _table(b: Builder, **params: Any) -> Input:
    if varies(*params["arguments"], *params["shape"]):
        raise Unsupported("this kind of padding, pooling or resizing along a dynamic axis")
    return creation.table.reference(np, **params)


# Moving elements


@rule(reshape)
def _reshape(b: Builder, x: Wire, *, shape: Shape) -> Input:
    return b.reshape(x, shape)


@rule(permute)
def _permute(b: Builder, x: Wire, *, axes: Shape) -> Input:
    return b.transpose(x, axes)


@rule(views.expand)
def _expand(b: Builder, x: Wire, *, shape: Shape) -> Input:
    return b.expand(x, shape)


@rule(views.concat)
def _concat(b: Builder, *parts: Wire, axis: int) -> Input:
    return b.op("Concat", *parts, axis=axis)


def _runs(shape: Shape, key: Key) -> list[tuple[Any, Any, int]]:
    """The start, count and step that `key` takes of each dimension."""
    parts: list[Any] = [part for part in key if part is not None]
    parts += map(whole, shape[len(parts) :])
    return [(x.start, count_of(x), x.step) if isinstance(x, RUNS) else (x, 1, 1) for x in parts]


@rule(subscript)
def _subscript(b: Builder, x: Wire, *, key: Key) -> Input:
    runs, slices = _runs(x.shape, key), []
    for axis, ((start, count, step), size) in enumerate(zip(runs, x.shape, strict=True)):
        if same(count, 0):
            slices.append((0, 0, axis, 1))
        elif not same((start, count, step), (0, size, 1)):
            # Backward, the end may lie before the first element: only a count from the end says so.
            slices.append((start, start + count * step - (size if step < 0 else 0), axis, step))
    name = b.op("Slice", x, *map(b.sizes, zip(*slices, strict=True))) if slices else x.name
    sliced = Wire(name, tuple(count for _, count, _ in runs), x.dtype)
    return b.reshape(sliced, subscript.infer(x, key=key).shape)


@rule(views.overwrite)
def _pad(b: Builder, x: Wire, part: Wire, *, key: Key) -> Input:
    runs = _runs(x.shape, key)
    if x.fill is None or not runs or any(not same(step, 1) for _, _, step in runs):
        return None
    starts, counts, _ = zip(*runs, strict=True)
    ends = [
        size - start - count for size, start, count in zip(x.shape, starts, counts, strict=True)
    ]
    return b.op("Pad", b.reshape(part, counts), b.sizes([*starts, *ends]), scalar(x.fill, x.dtype))


def _overwrite(x: Operand, part: Operand, *, key: Key) -> Operand:
    places = subscript(reshape(iota.beside(x, size=x.size), shape=x.shape), key=key)
    flat = [reshape(y, shape=(y.size,)) for y in (x, places, part)]
    return reshape(indexing.scatter(*flat, axis=0), shape=x.shape)


def _restride(x: Operand, *, walk: Walk) -> Operand:
    index = reshape(iota.beside(x, size=1), shape=()) + walk.start
    for size, step in zip(walk.sizes, walk.steps, strict=True):
        index = reshape(index, shape=(*index.shape, 1)) + iota.beside(x, size=size) * step
    return take(x, index, sites=Sites((walk.axis,)))


# Indexing


def _clamped(b: Builder, index: Wire, size: int) -> Wire:
    return index._replace(name=b.op("Clip", index, b.size(0), b.size(size - 1)))


def _stretched(b: Builder, x: Wire, index: Wire, axis: int) -> str:
    shape = indexing.gather.infer(x, index, axis=axis).shape
    return b.expand(_clamped(b, index, x.shape[axis]), shape)


@rule(take)
def _take(b: Builder, x: Wire, *indices: Wire, sites: Sites) -> Input:
    return b.op("Gather", x, *indices, axis=sites.axes[0]) if len(indices) == 1 else None


@rule(indexing.gather)
def _gather(b: Builder, x: Wire, index: Wire, *, axis: int) -> Input:
    count = index.shape[axis]
    if all(same(size, 1) for size in reductions.without(index.shape, (axis,))):
        return b.op("Gather", x, b.reshape(_clamped(b, index, x.shape[axis]), (count,)), axis=axis)
    return b.op("GatherElements", x, _stretched(b, x, index, axis), axis=axis)


def _scattering(reduction: str) -> Callable[..., Input]:
    return lambda b, x, index, source, *, axis: b.op(
        "ScatterElements", x, _stretched(b, x, index, axis), source, axis=axis, reduction=reduction
    )


rule(indexing.scatter)(_scattering("none"))
for _op in indexing.COMBINING:
    rule(_op)(_scattering(_op.name.removeprefix("scatter_")))


@rule(counting.true_positions)
def _true_positions(b: Builder, mask: Wire, *, count: Any) -> Input:
    found = b.op("Squeeze", b.op("NonZero", mask), ints([0]))
    b.learn(count, found, 0)
    return found


@rule(ordering.ranked)
def _ranked(b: Builder, x: Wire, *, axis: int, descending: bool, ranks: Run) -> Input:
    values = b.cast(x, int32 if x.dtype is bool_ else x.dtype)
    first = b.ops("TopK", 2, values, b.sizes([ranks.stop]), axis=axis, largest=int(descending))[1]
    if same(ranks.start, 0):
        return first
    return b.op("Slice", first, b.sizes([ranks.start]), b.sizes([ranks.stop]), ints([axis]))


# Reducing


def _reducing(kind: str) -> Callable[..., Input]:
    def translate(b: Builder, x: Wire, *, axes: Shape, keepdim: bool = True) -> Input:
        if not axes:
            return x
        dtype = x.dtype if x.dtype.is_floating_point or x.dtype.itemsize >= 4 else int32
        result = b.op(kind, b.cast(x, dtype), ints(axes), keepdims=int(keepdim))
        return result if dtype is x.dtype else b.cast(result, x.dtype)

    return translate


rule(reductions.reduce_sum, reductions.total)(_reducing("ReduceSum"))
rule(reductions.reduce_prod, reductions.product)(_reducing("ReduceProd"))
rule(reductions.reduce_max, reductions.largest)(_reducing("ReduceMax"))
rule(reductions.reduce_min, reductions.smallest)(_reducing("ReduceMin"))
rule(reductions.mean)(_reducing("ReduceMean"))


@rule(reductions.arg_extreme)
def _arg_extreme(b: Builder, x: Wire, *, axis: int, keepdim: bool, largest: bool) -> Input:
    if not x.dtype.is_floating_point:
        return None
    return b.op("ArgMax" if largest else "ArgMin", x, axis=axis, keepdims=int(keepdim))


@rule(reductions.cumsum)
def _cumsum(b: Builder, x: Wire, *, axis: int) -> Input:
    if x.dtype.is_floating_point or x.dtype in (int32, int64):
        return b.op("CumSum", x, b.size(axis))
    return None


_RUNNING = reductions.cumsum, reductions.cumprod, running._cummax, running._cummin


def _running(op: reductions.Running) -> Callable[..., Operand]:
    def by_scan(x: Operand, *, axis: int) -> Operand:
        order = (axis, *reductions.without(tuple(range(len(x.shape))), (axis,)))
        steps, body = permute(x, axes=order), Graph()
        folded = op.combine(*(body.add_input(slice_type(steps)) for _ in range(2)))
        body.outputs = [folded, folded]
        first = creation.full.beside(
            x, shape=folded.shape, dtype=x.dtype, value=identity(op.combine.name, x.dtype)
        )
        results = scan(first, steps, body=body, carries=1, sequences=1, reverse=False)
        return permute(results[1], axes=views.inverse(order))

    return by_scan


# Products, checks and loops


@rule(matmul)
def _matmul(b: Builder, x: Wire, y: Wire, *, spec: str) -> Input:
    left, right, result = terms(spec)
    summed = [label for label in left if label not in result]
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([c for c in result if c in side and c not in batch] for side in (left, right))
    if len(summed) == len(columns) == 1 and (len(rows) == 1 or (rows and not batch)):
        first = b.transpose(x, list(map(left.index, batch + rows + summed)))
        second = b.transpose(y, list(map(right.index, batch + summed + columns)))
        order = list(map((batch + rows + columns).index, result))
        return b.transpose(b.op("MatMul", first, second), order)
    if not (left and right):
        side = left or right
        return b.transpose(b.op("Mul", x, y), list(map(side.index, result)))
    letters = dict(zip(dict.fromkeys(left + right), string.ascii_lowercase, strict=False))
    return b.op("Einsum", x, y, equation="".join(letters.get(c, c) for c in spec))


@rule(control.check)
def _check(b: Builder, failed: Wire, *details: Wire, error: type, message: str) -> list[Input]:
    b.require(failed, message)
    return []


@rule(control.callback)
def _callback(b: Builder, *operands: Wire, function: Any, details: Any) -> list[Input]:
    """It prints, and changes no result."""
    return []


def _reversed(b: Builder, x: Input) -> str:
    return b.op("Slice", x, ints([-1]), ints([-(1 << 62)]), ints([0]), ints([-1]))


@rule(scan)
def _scan(
    b: Builder, *operands: Wire, body: Graph, carries: int, sequences: int, reverse: bool
) -> list[Input]:
    def in_order(values: Sequence[Input]) -> list[Input]:
        return [*values[:carries], *(_reversed(b, x) if reverse else x for x in values[carries:])]

    own = carries + sequences
    inputs = [Wire(b.name("step"), x.shape, x.dtype) for x in body.inputs[:own]]
    with b.adding_to([]):
        results = translate(b, body, [*inputs, *operands[own:]], [True] * len(body.outputs))
        outputs = [described(b.op("Identity", x), x) for x in results]
        step = b.graph(b.name("scan_body"), [described(x.name, x) for x in inputs], outputs)
    found = b.ops(
        "Scan", len(outputs), *in_order(operands[:own]), body=step, num_scan_inputs=sequences
    )
    return in_order(found)


EXPANSIONS.update({views.overwrite: _overwrite, restride: _restride})
EXPANSIONS.update({op: _running(op) for op in _RUNNING})
