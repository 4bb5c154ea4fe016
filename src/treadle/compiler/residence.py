"""Decide which values of a graph get memory, and which are computed wherever they are used."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from treadle.ir.graph import Graph, Node, Value
from treadle.ir.lengths import same, usual
from treadle.ir.primitives.creation import full, iota
from treadle.ir.primitives.indexing import COMBINING, gather, scatter
from treadle.ir.primitives.pointwise import Elementwise
from treadle.ir.primitives.views import View, overwrite, subscript

#: These give their first operand with a part of it replaced.
UPDATES = (overwrite, scatter, *COMBINING)
#: Operations that take less time than a load from the cache.
CHEAP = frozenset({"add", "sub", "mul", "neg", "abs", "cast", "where", "maximum", "minimum"}) | {
    *("eq", "ne", "lt", "le", "and", "or", "xor", "not", "shift_left", "shift_right")
}
_MOST_REPEATED_OPERATIONS = 6
#: Bounds the depth to which lowering recurses. Fusion joins the pieces again.
_MOST_OPERATIONS = 64
#: Shorter rows do not fill a vector, and are gathered element by element.
_SHORTEST_ROW = 8


class _Cost(NamedTuple):
    """What computing a value takes, beyond what is in memory."""

    operations: int = 0
    #: The values in memory, as large as it, that it reads.
    reads: frozenset[Value] = frozenset()


class Residence:
    def __init__(self, graph: Graph) -> None:
        #: For each value the nodes that use it, in order, then None if the caller does.
        self.users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in graph.nodes:
            for x in dict.fromkeys(node.inputs):
                self.users[x].append(node)
        for x in (*graph.outputs, *graph.writes.values()):
            self.users[x].append(None)
        #: The elementwise results, views and gathers that get memory of their own where they stand.
        self.stored: set[Value] = set()
        #: The values whose memory the node that updates a part of them may take over.
        self.expendable: set[Value] = set()
        self._find_updates_in_place(graph)
        self._store_what_is_costly_to_repeat(graph)

    def _find_updates_in_place(self, graph: Graph) -> None:
        """Copy out the slices that are read before an update, so that the whole can stay put."""
        for node in graph.nodes:
            if node.op in UPDATES:
                base = node.inputs[0]
                *earlier, last = self.users[base]
                slices = [user.outputs[0] for user in earlier if user and user.op is subscript]
                if last is node and len(slices) == len(earlier) and base not in node.inputs[1:]:
                    self.expendable.add(base)
                    self.stored.update(slices)

    def _is_shared(self, x: Value) -> bool:
        """Slices that take no more than the whole between them, as a pool's do, share nothing."""
        users = self.users[x]
        parts = (u.outputs[0].size if u and u.op is subscript else x.size for u in users)
        return len(users) > 1 and usual(sum(parts)) > usual(x.size)

    def _store_what_is_costly_to_repeat(self, graph: Graph) -> None:
        repeated: set[Value] = set()
        for node in reversed(graph.nodes):
            repeated.update(filter(self._is_shared, node.outputs))
            # A slice that is used repeatedly is stored itself, and not the whole that it is from.
            is_whole_view = isinstance(node.op, View) and node.op is not subscript
            through_view = is_whole_view and node.outputs[0] in repeated
            for x in node.inputs:
                if through_view or any(usual(out.size) > usual(x.size) for out in node.outputs):
                    repeated.add(x)

        costs: dict[Value, _Cost] = {}
        for node in graph.nodes:
            if node.op in (full, iota):
                costs[node.outputs[0]] = _Cost()
            elif node.op is gather:
                (out,), (table, index) = node.outputs, node.inputs
                # Rows are read again sooner than a copy of them is, unless the copy is smaller.
                scarce = out in repeated and usual(out.size) < usual(table.size)
                if scarce or None in self.users[out] or not moves_rows(table, index, **node.params):
                    self.stored.add(out)
                else:
                    costs[out] = _Cost(2 + costs.get(index, _Cost()).operations)
            elif isinstance(node.op, Elementwise | View) and node.outputs[0] not in self.stored:
                (out,) = node.outputs
                parts = [costs.get(x) or _Cost(0, frozenset([x])) for x in node.inputs]
                pairs = zip(parts, node.inputs, strict=True)
                large = [p.reads for p, x in pairs if usual(x.size) >= usual(out.size)]
                cost = _Cost(
                    operations(node) + sum(p.operations for p in parts), frozenset().union(*large)
                )
                costly = cost.operations > _MOST_REPEATED_OPERATIONS or len(cost.reads) > 1
                too_long = cost.operations > _MOST_OPERATIONS
                storable = isinstance(node.op, Elementwise) or node.op is subscript
                if storable and (too_long or (costly and out in repeated)):
                    self.stored.add(out)
                else:
                    costs[out] = cost


def moves_rows(table: Value, index: Value, *, axis: int) -> bool:
    """Whether each position in `index` stands for a long run of elements of `table`."""
    after = slice(axis + 1, None)
    width = usual(math.prod(table.shape[after]))
    return width >= _SHORTEST_ROW and same(math.prod(index.shape[after]), 1)


def operations(node: Node) -> int:
    """What the node costs, in cheap operations."""
    if isinstance(node.op, View):
        return 0
    return 1 if node.op.name in CHEAP else _MOST_REPEATED_OPERATIONS + 1
