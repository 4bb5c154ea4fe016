"""Compute the slope of an activation beside its value, and keep that in place of its argument.

An expensive function that both need, such as the sigmoid of SiLU, then runs only once.
"""

from __future__ import annotations

from collections import defaultdict

from treadle.compiler.kernel import Instr
from treadle.compiler.recompute import products_so_far
from treadle.compiler.residence import operations
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.lengths import is_counted
from treadle.ir.primitives.control import opaque
from treadle.ir.primitives.creation import full
from treadle.ir.primitives.pointwise import Elementwise


def _is_constant(node: Node | None) -> bool:
    """From the start of the program, which a counted length is not."""
    if node is None or node.op is not full:
        return False
    return not is_counted(Instr.const(node.params["value"], node.params["dtype"]).attr)


def precompute(graph: Graph) -> None:
    """Move up the late functions of one value, if only their one result then has to be kept."""
    products = products_so_far(graph)
    users: dict[Value, list[Node]] = defaultdict(list)
    roots: dict[Value, Value] = {}
    # The elementwise functions of each root alone: before the next product, and after it.
    early: dict[Value, list[Node]] = defaultdict(list)
    late: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            users[x].append(node)
        origins = {roots.get(x, x) for x in node.inputs if not _is_constant(x.node)}
        if isinstance(node.op, Elementwise) and len(origins) == 1:
            roots[node.outputs[0]] = root = origins.pop()
            (early if products[root.node] == products[node] else late)[root].append(node)

    moved: dict[Node, list[Node]] = {}
    for root, chain in late.items():
        *_, last = chain
        before, members = set(early[root]), set(chain)
        read = {x for node in chain for x in node.inputs if roots.get(x, x) is root}
        shared = any(x.node in before and operations(x.node) > 1 for x in read if x.node)
        others = (user for x in read for user in users[x] if user not in members)
        if shared and all(products[user] == products[root.node] for user in others):
            kept = Node(graph, opaque, last.outputs, {})
            for user in users[last.outputs[0]]:
                user.inputs = tuple(kept.outputs[0] if x.node is last else x for x in user.inputs)
            moved[early[root][-1]] = [*chain, kept]

    if moved:
        constants = [node for node in graph.nodes if _is_constant(node)]
        placed = {*constants, *(node for chain in moved.values() for node in chain)}
        rest = (node for node in graph.nodes if node not in placed)
        graph.nodes = [*constants, *(x for node in rest for x in (node, *moved.get(node, ())))]
