"""Walk the tape backward."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence

from treadle.core.mode import using
from treadle.core.tape import Edge, Node, edge_of
from treadle.core.tensor import Tensor
from treadle.ir.primitives.pointwise import add, cast
from treadle.ir.primitives.reductions import sum_to


def backpropagate(
    seeds: Sequence[tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor] | None = None,
    *,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> dict[Tensor, Tensor]:
    """The gradients of `inputs`, or of all leaves, given pairs of an output and its gradient.

    Tensors that no gradient reaches are left out. Gradients may be views, and may share memory
    with each other or with the seeds. No `.grad` is touched.
    """
    found: dict[Tensor, Tensor] = {}
    pending: dict[Node, list[Tensor | None]] = {}
    # A node is younger than all that it points at, so taking the youngest first needs no counts.
    youngest: list[tuple[int, Node]] = []

    def send(edge: Edge, grad: Tensor) -> None:
        if isinstance(edge, Tensor):
            found[edge] = _add_up(found.get(edge), grad, edge._shape, edge.dtype)
        elif edge is not None:
            node, index = edge
            if node not in pending:
                pending[node] = [None] * len(node.result_types)
                heapq.heappush(youngest, (-node.number, node))
            pending[node][index] = _add_up(pending[node][index], grad, *node.result_types[index])

    roots = [edge_of(output) for output, _ in seeds]
    wanted = None if inputs is None else _Wanted(inputs, roots)
    with using(grad=create_graph):
        for root, (_, seed) in zip(roots, seeds, strict=True):
            if wanted is None or wanted.through(root):
                send(root, seed)
        while youngest:
            node = heapq.heappop(youngest)[1]
            grads = pending.pop(node)
            if wanted is None:
                needs = tuple([edge is not None for edge in node.edges])
            else:
                for x, index in wanted.results.get(node, ()):
                    if (grad := grads[index]) is not None:
                        found[x] = grad
                needs = tuple([wanted.through(edge) for edge in node.edges])
                if not any(needs):
                    continue
            results = node.backward(grads, needs)
            if not retain_graph:
                node.release()
            for edge, need, grad in zip(node.edges, needs, results, strict=True):
                if need and grad is not None:
                    send(edge, grad)
    return found


def _add_up(total: Tensor | None, grad: Tensor, shape: tuple[int, ...], dtype: object) -> Tensor:
    if grad._shape != shape:
        grad = sum_to(grad, shape)
    if grad.dtype is not dtype:
        grad = cast(grad, dtype=dtype)
    return grad if total is None else add(total, grad)


class _Wanted:
    """The part of the tape that lies between some roots and the inputs that were asked for."""

    def __init__(self, inputs: Sequence[Tensor], roots: Iterable[Edge]) -> None:
        self.leaves: set[Tensor] = set()
        self.results: dict[Node, list[tuple[Tensor, int]]] = {}
        for x in inputs:
            if isinstance(edge := edge_of(x), tuple):
                self.results.setdefault(edge[0], []).append((x, edge[1]))
            else:
                self.leaves.add(x)
        oldest = -1 if self.leaves else min((node.number for node in self.results), default=-1)

        reached: set[Node] = set()
        stack = list(roots)
        while stack:
            edge = stack.pop()
            if isinstance(edge, tuple) and edge[0] not in reached and edge[0].number >= oldest:
                reached.add(edge[0])
                stack.extend(edge[0].edges)
        self.nodes = set(self.results)
        for node in sorted(reached, key=lambda node: node.number):
            if any(map(self.through, node.edges)):
                self.nodes.add(node)

    def through(self, edge: Edge) -> bool:
        return edge[0] in self.nodes if isinstance(edge, tuple) else edge in self.leaves
