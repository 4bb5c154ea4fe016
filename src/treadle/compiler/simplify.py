"""Graph passes: inline regions, rewrite to simpler forms, merge twins and drop dead nodes.

All but the last happen in one sweep, by copying the graph into one that rewrites each node as it is
added. No rewrite changes a result by more than the order of a sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.compiler import convolution
from treadle.compiler.kernel import Bits, Instr, identity, word_of
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.interpreter import run_reference
from treadle.ir.lengths import same, varies
from treadle.ir.op import Operand, Params, Primitive
from treadle.ir.primitives import pointwise
from treadle.ir.primitives.control import check, opaque, region
from treadle.ir.primitives.convolution import conv, conv_input_grad, conv_weight_grad
from treadle.ir.primitives.creation import full, zeros
from treadle.ir.primitives.indexing import gather, scatter, scatter_add
from treadle.ir.primitives.pointwise import Elementwise, cast
from treadle.ir.primitives.products import matmul, terms
from treadle.ir.primitives.reductions import Reduction, Running, reduce_sum
from treadle.ir.primitives.views import (
    Key,
    View,
    concat,
    expand,
    overwrite,
    permute,
    reshape,
    subscript,
)
from treadle.ir.spans import RUNS, within
from treadle.ir.types import Layout, Scalar, TensorType, type_of

#: Gives a simpler value for the one result of a node, or None to keep the node.
type Rewrite = Callable[[Node], Value | None]
#: For some primitives, what gives the results of a node in a back end's own way, or else None.
type Lowerings = Mapping[Primitive, Callable[[Node], Sequence[Value] | None]]


def simplify(
    graph: Graph, lowerings: Lowerings | None = None, *, use_winograd: bool = False
) -> Graph:
    result = graph.rewrite(into=_Simplifying(lowerings or {}, use_winograd))
    remove_dead_nodes(result)
    return result


def remove_dead_nodes(graph: Graph) -> None:
    live = {*graph.outputs, *graph.writes.values()}
    kept = []
    for node in reversed(graph.nodes):
        if node.has_effect or not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]


class _Simplifying(Graph):
    def __init__(self, lowerings: Lowerings, use_winograd: bool) -> None:
        super().__init__()
        self.lowerings = lowerings
        self.use_winograd = use_winograd
        self._seen: dict[Hashable, tuple[Value, ...]] = {}

    def add(self, op: Primitive, operands: Sequence[Operand], params: Params) -> tuple[Value, ...]:
        if op is region:
            return self.inline(params["body"], operands)
        operands = self.with_constants(op, operands)
        key = _key(op, operands, params)
        if key not in self._seen:
            self._seen[key] = self._add_new(Node(self, op, operands, params))
        return self._seen[key]

    def _add_new(self, node: Node) -> tuple[Value, ...]:
        op = node.op
        if op is check and _constant(node.inputs[0]) == 0:
            return ()
        if not op.returns_tuple and op is not full:
            if not node.outputs[0].size:
                return (zeros(node.outputs[0], node.outputs[0]),)
            rewrite = _REWRITES.get(op) or _REWRITES.get(type(op))
            if rewrite and (simpler := rewrite(node)):
                return (simpler,)
        if op in self.lowerings and (lowered := self.lowerings[op](node)) is not None:
            return tuple(lowered)
        if op.expand:
            results = op.expand(*node.inputs, **node.params)
            return tuple(results) if op.returns_tuple else (results,)
        self.nodes.append(node)
        return node.outputs


def _key(op: Primitive, operands: tuple[Value, ...], params: Params) -> Hashable:
    """Equal for two nodes only if one can stand for the other."""
    if op is opaque or (op.effect and op is not check):
        return object()
    if op is full:  # Python calls 0.0 and -0.0 equal
        return params["shape"], Instr.const(params["value"], params["dtype"])
    commutes = op is pointwise.add or op is pointwise.mul
    settings = (
        (x.dtype, x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x for x in params.values()
    )
    return op, frozenset(operands) if commutes else operands, tuple(params), tuple(settings)


def _made_by(x: Value, op: Primitive) -> Node | None:
    return x.node if x.node and x.node.op is op else None


def _constant(x: Value) -> Scalar | Bits | None:
    if not (node := _made_by(x, full)):
        return None
    instr = Instr.const(node.params["value"], x.dtype)
    return Bits(instr.attr) if varies(instr.attr) else instr.number


def _filled(like: Value, value: Scalar | Bits) -> Value:
    return full.beside(like, shape=like.shape, dtype=like.dtype, value=value)


def _unexpanded(x: Value) -> Value:
    if x.shape and (value := _constant(x)) is not None:
        return full.beside(x, shape=(), dtype=x.dtype, value=value)
    node = _made_by(x, expand)
    return node.inputs[0] if node else x


def _elementwise(node: Node) -> Value | None:
    op, operands, (out,) = node.op, node.inputs, node.outputs
    narrow = tuple(map(_unexpanded, operands))
    if narrow != operands:
        return expand(op(*narrow, **node.params), shape=out.shape)
    constants = [_constant(x) for x in operands]
    if None not in constants:
        return _filled(out, _folded(node, constants))
    known = [None if isinstance(value, Bits) else value for value in constants]
    if (kept := _unchanged_operand(op, operands, known)) and kept.dtype is out.dtype:
        return expand(kept, shape=out.shape)
    if op is pointwise.add:
        return _add_to_a_part(*operands) or _add_to_a_part(*operands[::-1])
    return None


def _folded(node: Node, constants: Sequence[Any]) -> Scalar | Bits:
    """By the reference, also where lengths take part: a kernel might round in another way."""
    op, params, dtypes = node.op, node.params, [x.dtype for x in node.inputs]
    result = TensorType((), node.outputs[0].dtype)

    def folded(*words: int) -> Scalar:
        numbers = (
            Instr("const", t, (), word).number for t, word in zip(dtypes, words, strict=True)
        )
        arrays = [np.array(n, t.numpy) for n, t in zip(numbers, dtypes, strict=True)]
        return run_reference(np, op, arrays, params, [result])[0].item()

    words = [Instr.const(value, t).attr for value, t in zip(constants, dtypes, strict=True)]
    return (
        Bits(word_of(result.dtype, *words, function=folded)) if varies(*words) else folded(*words)
    )


def _unchanged_operand(
    op: Primitive, operands: Sequence[Value], constants: Sequence[Scalar | None]
) -> Value | None:
    if op is pointwise.copy or op is cast:
        return operands[0]
    if op in (pointwise.mul, pointwise.div) and constants[1] == 1:
        return operands[0]
    if op is pointwise.mul and constants[0] == 1:
        return operands[1]
    if op is pointwise.where and constants[0] is not None:
        return operands[1 if constants[0] else 2]
    if op is pointwise.neg and (inner := _made_by(operands[0], pointwise.neg)):
        return inner.inputs[0]
    return None


def _add_to_a_part(x: Value, padded: Value) -> Value | None:
    """The gradient of a slice or of a lookup is mostly zeros; adding it need not touch those."""
    node = _made_by(padded, overwrite) or _made_by(padded, scatter_add)
    if not node or _constant(node.inputs[0]) != 0 or not same(type_of(x), type_of(padded)):
        return None
    if node.op is scatter_add:
        return scatter_add(x, *node.inputs[1:], **node.params)
    return overwrite(x, subscript(x, **node.params) + node.inputs[1], **node.params)


def _view(node: Node) -> Value | None:
    op, (x,), (out,) = node.op, node.inputs, node.outputs
    assert isinstance(op, View)
    if (value := _constant(x)) is not None:
        return _filled(out, value)
    if same(x.shape, out.shape):
        seen = op.layout(Layout.contiguous(x.shape), **node.params)
        if seen and seen.is_contiguous:
            return x
    if inner := _made_by(x, op):
        if op is permute:
            axes = tuple(inner.params["axes"][axis] for axis in node.params["axes"])
            return permute(inner.inputs[0], axes=axes)
        if op is subscript and None not in (*inner.params["key"], *node.params["key"]):
            return subscript(inner.inputs[0], key=_in_turn(inner.params["key"], node.params["key"]))
        if op is reshape or op is expand:
            return op(inner.inputs[0], **node.params)
    if (
        op is subscript
        and (inner := _made_by(x, overwrite))
        and same(inner.params["key"], node.params["key"])
    ):
        return inner.inputs[1]
    if (inner := _made_by(x, expand)) and inner.inputs[0].size == 1:
        return expand(reshape(inner.inputs[0], shape=()), shape=out.shape)
    return None


def _in_turn(first: Key, second: Key) -> Key:
    """The one key that does what these two do, neither of which adds a dimension."""
    remaining, key = iter(second), []
    for part in first:
        if isinstance(part, RUNS) and (then := next(remaining, None)) is not None:
            part = within(part, then) if isinstance(then, RUNS) else part.start + then * part.step
        key.append(part)
    return (*key, *remaining)


def _fold(node: Node) -> Value | None:
    (x,), (out,) = node.inputs, node.outputs
    assert isinstance(node.op, Reduction | Running)
    if not x.size:
        return _filled(out, identity(node.op.combine.name, out.dtype))
    axes = node.params["axes"] if isinstance(node.op, Reduction) else (node.params["axis"],)
    return x if all(x.shape[axis] == 1 for axis in axes) else None


def _matmul(node: Node) -> Value | None:
    """A product of integers, or one with a side of one, is a sum of an elementwise product."""
    (x, y), (out,) = node.inputs, node.outputs
    left, right, result = terms(node.params["spec"])
    sizes = dict(zip(left + right, x.shape + y.shape, strict=True))
    summed = "".join(label for label in left if label not in result)
    sides = (set(left) - set(right), set(right) - set(left), summed)
    if x.dtype.is_floating_point and all(math.prod(sizes[i] for i in side) > 1 for side in sides):
        return None

    def aligned(operand: Value, labels: str) -> Value:
        order = tuple(labels.index(label) for label in result + summed if label in labels)
        shape = tuple(sizes[label] if label in labels else 1 for label in result + summed)
        return cast(reshape(permute(operand, axes=order), shape=shape), dtype=x.dtype.compute)

    axes = tuple(range(len(result), len(sizes)))
    total = reduce_sum(aligned(x, left) * aligned(y, right), axes=axes)
    return cast(reshape(total, shape=out.shape), dtype=out.dtype)


def _concat(node: Node) -> Value | None:
    parts = [part for part in node.inputs if part.size]
    if len(parts) == 1:
        return parts[0]
    return concat(*parts, **node.params) if len(parts) < len(node.inputs) else None


def _overwrite(node: Node) -> Value | None:
    x, part = node.inputs
    if not part.size:
        return x
    view = subscript.layout(Layout.contiguous(x.shape), **node.params)
    whole = same(part.size, x.size) and view is not None and view.is_contiguous
    return reshape(part, shape=x.shape) if whole else None


def _scatter(node: Node) -> Value | None:
    x, index, source = node.inputs
    if not source.size or not x.size:
        return x
    if (narrow := _without_repeats(index, **node.params)) is not index:
        return node.op(x, narrow, source, **node.params)
    if node.op is scatter_add and x.dtype.compute is not x.dtype:
        wide_x, wide_source = (cast(y, dtype=x.dtype.compute) for y in (x, source))
        return cast(scatter_add(wide_x, index, wide_source, **node.params), dtype=x.dtype)
    return None


def _gather(node: Node) -> Value | None:
    x, index = node.inputs
    if not x.size:
        return zeros(node.outputs[0], node.outputs[0])
    narrow = _without_repeats(index, **node.params)
    return None if narrow is index else gather(x, narrow, **node.params)


def _without_repeats(index: Value, *, axis: int) -> Value:
    """An index broadcasts outside of `axis`, so it need not be expanded there."""
    if not (node := _made_by(index, expand)):
        return index
    (inner,) = node.inputs
    shape = (*[1] * (len(index.shape) - len(inner.shape)), *inner.shape)
    needed = (*shape[:axis], index.shape[axis], *shape[axis + 1 :])
    return index if same(needed, index.shape) else expand(reshape(inner, shape=shape), shape=needed)


def _as_products(expansion: Callable[..., Value]) -> Rewrite:
    def rewrite(node: Node) -> Value:
        if not all(x.size for x in node.inputs):
            return zeros(node.outputs[0], node.outputs[0])
        graph = node.outputs[0].graph
        assert isinstance(graph, _Simplifying)
        params = dict(node.params)
        use_winograd = params.pop("winograd", False) and graph.use_winograd
        return expansion(*node.inputs, use_winograd=use_winograd, **params)

    return rewrite


_REWRITES: dict[Any, Rewrite] = {
    conv: _as_products(convolution.conv),
    conv_input_grad: _as_products(convolution.conv_input_grad),
    conv_weight_grad: _as_products(convolution.conv_weight_grad),
    Elementwise: _elementwise,
    View: _view,
    Reduction: _fold,
    Running: _fold,
    matmul: _matmul,
    concat: _concat,
    overwrite: _overwrite,
    scatter: _scatter,
    scatter_add: _scatter,
    gather: _gather,
}
