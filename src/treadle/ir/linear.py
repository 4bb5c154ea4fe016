"""How to sum the results of many calls of a primitive, over time or over a batch, without them."""

from __future__ import annotations

from collections.abc import Callable, Container

from treadle.ir.graph import Node, Value
from treadle.ir.op import Primitive
from treadle.ir.primitives import pointwise, reductions, views
from treadle.ir.primitives.batches import joined
from treadle.ir.primitives.convolution import conv_weight_grad
from treadle.ir.primitives.indexing import scatter_add
from treadle.ir.primitives.products import free_label, matmul, terms

#: Operations that are linear in all of their operands at once.
_LINEAR = {
    *(pointwise.add, pointwise.sub, pointwise.neg, pointwise.cast),
    *(reductions.total, reductions.reduce_sum),
    *(views.reshape, views.permute, views.expand, views.subscript, views.embed, views.overwrite),
    *(views.concat, views.stack),
}
#: Operations that are linear in the operands at some positions, while the others are constant.
_LINEAR_IN = {
    pointwise.mul: [{0}, {1}],
    matmul: [{0}, {1}],
    pointwise.div: [{0}],
    pointwise.where: [{1, 2}],
}


def _product(x: Value, y: Value, *, spec: str) -> Value:
    label, (left, right, result) = free_label(spec), terms(spec)
    return matmul(x, y, spec=f"{label}{left},{label}{right}->{result}")


#: What makes the gradient of a weight: for each, the positions of the operands that it takes as
#: sums, and the sum of its results from those and from the stacks of all others.
_CONTRACTIONS: dict[Primitive, tuple[set[int], Callable[..., Value]]] = {
    matmul: (set(), _product),
    scatter_add: (
        {0},
        lambda x, *added, axis: scatter_add(x, *[joined(y, axis) for y in added], axis=axis),
    ),
    conv_weight_grad: (
        set(),
        lambda x, y, **params: conv_weight_grad(joined(x, 0), joined(y, 0), **params),
    ),
}


def linear_operands(node: Node, varying: Container[Value]) -> set[int]:
    """The positions of operands that `node` is linear in, if they include all that vary."""
    wanted = {i for i, x in enumerate(node.inputs) if x in varying}
    choices = [set(range(len(node.inputs)))] if node.op in _LINEAR else []
    for positions in _LINEAR_IN.get(node.op, choices):
        if wanted <= positions and all(node.inputs[i].dtype.is_inexact for i in positions):
            return positions
    return set()


def contraction(node: Node) -> tuple[set[int], Callable[..., Value]] | None:
    """The entry of `_CONTRACTIONS` for `node`, if there is one."""
    return _CONTRACTIONS.get(node.op)
