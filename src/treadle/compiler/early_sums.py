"""Take a sum before the products that it follows: `(x @ w).sum(0)` is `x.sum(0) @ w`.

A sum moves back through what is linear, as long as nothing else uses the terms. The Laplacian of a
network so carries one second derivative through its layers, and not one for each direction.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import final

from treadle.ir.graph import Graph, Node, Value
from treadle.ir.lengths import same
from treadle.ir.primitives import pointwise
from treadle.ir.primitives.products import matmul, terms
from treadle.ir.primitives.reductions import kept, reduce_sum
from treadle.ir.primitives.views import permute, reshape, subscript
from treadle.ir.spans import whole

#: How many operations back a sum moves at most, which bounds the recursion.
_FURTHEST = 100

#: For each operand that takes the sum, by its position, the axis of that sum.
type _Passing = dict[int, int]


def sum_early(graph: Graph) -> Graph | None:
    """The simplified `graph` with its sums moved, or None if that would shrink no product."""
    if not any(node.op is matmul for node in graph.nodes):
        return None
    moves = _Moves(graph)
    return graph.rewrite(moves.rule) if moves.passing else None


def _passing(node: Node, axis: int) -> _Passing:
    """Where a sum of the result along `axis` can be taken in its place; nowhere if it is empty."""
    op, shape = node.op, node.outputs[0].shape
    if op is matmul:
        *operands, result = terms(node.params["spec"])
        found = {i: x.index(result[axis]) for i, x in enumerate(operands) if result[axis] in x}
        return found if len(found) == 1 else {}
    if op is permute:
        return {0: node.params["axes"][axis]}
    if op is reshape:
        old, place = node.inputs[0].shape, (math.prod(shape[:axis]), shape[axis])
        alike = (i for i, size in enumerate(old) if same((math.prod(old[:i]), size), place))
        return dict(enumerate(alike))
    if op is subscript:
        key = node.params["key"]
        is_whole = axis < len(key) and all(
            same(key[i], whole(size)) for i, size in enumerate(node.inputs[0].shape[: axis + 1])
        )
        return {0: axis} if is_whole else {}
    if op is reduce_sum:
        return {0: axis}
    if op not in (pointwise.add, pointwise.sub, pointwise.neg, pointwise.mul, pointwise.div):
        return {}
    axes = ((i, x, axis + len(x.shape) - len(shape)) for i, x in enumerate(node.inputs))
    found = {i: own for i, x, own in axes if own >= 0 and not same(x.shape[own], 1)}
    if op is pointwise.mul:
        return found if len(found) == 1 else {}
    return {} if op is pointwise.div and 1 in found else found


@final
class _Moves:
    def __init__(self, graph: Graph) -> None:
        used = [x for node in graph.nodes for x in node.inputs]
        self._uses = collections.Counter([*used, *graph.outputs, *graph.writes.values()])
        #: The nodes that a sum moves through, and the sums that move.
        self.passing: dict[Node, _Passing] = {}
        self._sums: dict[Node, int] = {}
        self._copies: dict[Value, Value] = {}
        for node in reversed(graph.nodes):
            if node.op is reduce_sum and node not in self.passing:
                self._start(node)

    def _start(self, node: Node) -> None:
        (x,) = node.inputs
        axes = [axis for axis in node.params["axes"] if not same(x.shape[axis], 1)]
        is_wide = x.dtype.is_floating_point and x.dtype.compute is x.dtype
        if is_wide and len(axes) == 1 and self._gains(x, axes[0], _FURTHEST):
            self._sums[node] = axes[0]

    def _gains(self, x: Value, axis: int, depth: int) -> bool:
        """Whether the sum of `x` reaches a product. If so, its way there is noted."""
        node = x.node
        if node is None or not depth or self._uses[x] > 1 or len(node.outputs) > 1:
            return False
        if not (passing := _passing(node, axis)):
            return False
        reached = [self._gains(node.inputs[i], own, depth - 1) for i, own in passing.items()]
        if node.op is matmul or any(reached):
            self.passing[node] = passing
        return node in self.passing

    def rule(self, node: Node, operands: list[Value]) -> Sequence[Value] | None:
        self._copies.update(zip(node.inputs, operands, strict=True))
        return [self._summed(node.inputs[0], self._sums[node])] if node in self._sums else None

    def _summed(self, x: Value, axis: int) -> Value:
        node = x.node
        if node is None or node not in self.passing:
            return reduce_sum(self._copies[x], axes=(axis,))
        passing, operands = self.passing[node], []
        for i, y in enumerate(node.inputs):
            if i in passing:
                operands.append(self._summed(y, passing[i]))
            elif node.op in (pointwise.add, pointwise.sub):  # each term has the same
                operands.append(self._copies[y] * x.shape[axis])
            else:
                operands.append(self._copies[y])
        params = node.params
        if node.op is reshape:
            params = {"shape": kept(x.shape, (axis,))}
        elif node.op is subscript:
            params = {"key": (*params["key"][:axis], range(1), *params["key"][axis + 1 :])}
        return node.op(*operands, **params)
