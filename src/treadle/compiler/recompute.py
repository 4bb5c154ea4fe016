"""Compute elementwise values again where they are needed, if that saves keeping them in memory.

The backward pass of an activation reads several intermediates of its forward pass. Writing each of
them out and reading it back costs more than deriving them all again from the one they came from.
"""

from __future__ import annotations

import itertools
from collections import Counter

from treadle.compiler.residence import operations
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.lengths import same, usual
from treadle.ir.primitives.control import opaque
from treadle.ir.primitives.pointwise import Elementwise
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.views import View

#: Smaller values stay in the cache.
_FEWEST_ELEMENTS = 32768
#: A use is far if at least this many products lie between it and the value.
_FAR = 2
_MOST_OPERATIONS = 24


def products_so_far(graph: Graph) -> dict[Node | None, int]:
    """How many products there are up to each node. An input, which has no node, is before all."""
    counts = itertools.accumulate(int(node.op is matmul) for node in graph.nodes)
    return {None: 0, **dict(zip(graph.nodes, counts, strict=True))}


def recompute(graph: Graph) -> None:
    """Give far users copies of the nodes that they read. The originals may then be dead."""
    products = products_so_far(graph)

    def is_far(x: Value, user: Node) -> bool:
        return products[user] - products[x.node] >= _FAR

    far = {x for node in graph.nodes for x in node.inputs if is_far(x, node)}
    anchored = _kept_anyway(graph)
    roots = _roots(graph, anchored, far)
    wanted = Counter(roots.get(x, x) for x in far)

    nodes, graph.nodes = graph.nodes, []
    copies: dict[Value, tuple[Value, int]] = {}

    def again(x: Value, user: Node) -> Value:
        if x not in copies or products[user] - copies[x][1] >= _FAR:
            if x in roots and x.node:
                operands = (again(y, user) if same(y.size, x.size) else y for y in x.node.inputs)
                twin = Node(graph, x.node.op, tuple(operands), x.node.params)
            else:  # or fusion would move the copies back up to the originals
                twin = Node(graph, opaque, (x,), {})
            twin.source = user.source
            graph.nodes.append(twin)
            copies[x] = twin.outputs[0], products[user]
        return copies[x][0]

    def repays(x: Value, user: Node) -> bool:
        return x in roots and is_far(x, user) and (wanted[roots[x]] > 1 or roots[x] in anchored)

    for node in nodes:
        node.inputs = tuple(again(x, node) if repays(x, node) else x for x in node.inputs)
        graph.nodes.append(node)


def _kept_anyway(graph: Graph) -> set[Value]:
    """The values that need memory in any case: products read them, or the caller does."""
    kept = {*graph.inputs, *graph.outputs, *graph.writes.values()}
    for node in reversed(graph.nodes):
        if node.op is matmul or (isinstance(node.op, View) and node.outputs[0] in kept):
            kept.update(node.inputs)
    return kept


def _roots(graph: Graph, anchored: set[Value], far: set[Value]) -> dict[Value, Value]:
    """For each large value that follows cheaply from just one other large value, that other."""
    roots: dict[Value, Value] = {}
    chains: dict[Value, set[Node]] = {}
    for node in graph.nodes:
        if not isinstance(node.op, Elementwise):
            continue
        (out,) = node.outputs
        large = [x for x in node.inputs if same(x.size, out.size)]
        origins = {roots.get(x, x) for x in large}
        if len(origins) == 1 and out not in anchored and usual(out.size) >= _FEWEST_ELEMENTS:
            chain = {node}.union(*(chains.get(x, ()) for x in large))
            # Keep the result of an expensive function, unless its operand is kept anyway.
            in_vain = operations(node) > 1 and not any(
                x in far and same(x.size, out.size) for link in chain for x in link.inputs
            )
            if not in_vain and sum(map(operations, chain)) <= _MOST_OPERATIONS:
                roots[out], chains[out] = origins.pop(), chain
    return roots
