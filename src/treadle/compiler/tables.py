"""Keep the gradient of a large table as the few rows that were looked up.

Such a gradient is rows that are added into zeros. If only elementwise work reads it, as an
optimizer's does, the rows are added up in a small table instead, whose first row stays zero. The
gradient is then a gather from that, which fuses into its readers: the same numbers, never stored.
"""

from __future__ import annotations

import math
from collections import defaultdict

from treadle.compiler.residence import moves_rows
from treadle.compiler.simplify import remove_dead_nodes
from treadle.ir.dtypes import int64
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.lengths import is_counted, same, varies
from treadle.ir.primitives.creation import full, iota
from treadle.ir.primitives.indexing import gather, scatter, scatter_add
from treadle.ir.primitives.pointwise import Elementwise, mul
from treadle.ir.primitives.reductions import reduce_sum
from treadle.ir.primitives.views import reshape
from treadle.ir.substitution import decisive

#: A smaller table stays in the cache.
_FEWEST_ELEMENTS = 1 << 17
#: The table has at least this many rows for each one that is added.
_SPARSENESS = 4


def keep_rows(graph: Graph) -> Graph:
    users: dict[Value, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            users[x].append(node)
    for x in (*graph.outputs, *graph.writes.values()):
        users[x].append(None)
    chosen = {node for node in graph.nodes if node.op is scatter_add and _repays(node, users)}
    if not chosen:
        return graph
    small_tables: dict[Value, Value] = {}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node in chosen:
            whole = scatter_add(*operands, axis=0)
            small, slots = _compacted(whole)
            small_tables[result := gather(small, slots, axis=0)] = small
            return [result]
        # Each row of the small table is in the gradient once, or is zero: so the norms are equal.
        square = operands[0].node if node.op is reduce_sum else None
        if square and square.op is mul and same(node.outputs[0].size, 1):
            x, y = square.inputs
            if x is y and x in small_tables:
                return [reduce_sum(small_tables[x] * small_tables[x], **node.params)]
        return None

    result = graph.rewrite(rule)
    remove_dead_nodes(result)
    return result


def _additions(total: Value) -> list[Node]:
    """The scatters of rows that make `total` out of zeros, in order; none if anything else does."""
    nodes = []
    while (node := total.node) and node.op is scatter_add and node.params["axis"] == 0:
        total, index, _ = node.inputs
        if not moves_rows(total, index, axis=0):
            return []
        nodes.append(node)
    fill = node.params["value"] if node and node.op is full else None
    return nodes[::-1] if not varies(fill) and fill == 0 else []


def _repays(node: Node, users: dict[Value, list[Node | None]]) -> bool:
    (total,) = node.outputs
    if not all(user and isinstance(user.op, Elementwise) for user in users[total]):
        return False
    nodes = _additions(total)
    if not nodes or any(len(users[earlier.outputs[0]]) > 1 for earlier in nodes[:-1]):
        return False
    added = sum(addition.inputs[1].shape[0] for addition in nodes)
    if is_counted(added, total.size) or decisive(total.size) < _FEWEST_ELEMENTS:
        return False
    return bool(_SPARSENESS * decisive(added) <= decisive(total.shape[0]))


def _compacted(total: Value) -> tuple[Value, Value]:
    """The small table, and for each row of `total` the one of it that has its values."""
    nodes = _additions(total)
    rows, *rest = total.shape
    slots = full.beside(total, shape=(rows, *[1] * len(rest)), dtype=int64, value=0)
    used = 1
    for node in nodes:  # Of the places at which one row is added, the last stands for them all.
        index = node.inputs[1]
        places = iota.beside(total, size=(count := math.prod(index.shape))) + used
        slots = scatter(slots, index, reshape(places, shape=index.shape), axis=0)
        used += count
    blank = nodes[0].inputs[0].node
    assert blank
    small = full.beside(total, **{**blank.params, "shape": (used, *rest)})
    for node in nodes:
        _, index, added = node.inputs
        small = scatter_add(small, gather(slots, index, axis=0), added, axis=0)
    return small, slots
