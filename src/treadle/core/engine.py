"""Walk the tape backward."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush

from treadle.core import scopes
from treadle.core.mode import mode, using
from treadle.core.tape import Edge, Hooks, Node, edge_of
from treadle.core.tensor import Tensor
from treadle.ir.graph import Source
from treadle.ir.op import Needs
from treadle.ir.primitives.control import check
from treadle.ir.primitives.pointwise import add, cast, ne
from treadle.ir.primitives.reductions import reduce_sum, sum_to
from treadle.ir.primitives.views import reshape
from treadle.ir.types import type_of


def backpropagate(
    seeds: Sequence[tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor] | None = None,
    *,
    retain_graph: bool = False,
    create_graph: bool = False,
    retained: bool = False,
    stopped: Sequence[Tensor] = (),
    leaf_hooks: bool = True,
    refuse_nan: bool = False,
) -> dict[Tensor, Tensor]:
    """The gradients of `inputs`, or of all leaves, given pairs of an output and its gradient.

    Tensors that no gradient reaches are left out. Gradients may be views, and may share memory
    with each other or with the seeds. Hooks run, but no `.grad` is touched.

    Args:
        retained: also give the gradients of the tensors that called `retain_grad`.
        stopped: tensors to treat as constants.
        leaf_hooks: False for a pass inside another, which will run the hooks of leaves itself.
        refuse_nan: raise at the first node whose gradients hold a NaN.
    """
    roots = [edge_of(output) for output, _ in seeds]
    wanted = _Wanted(inputs, roots, stopped) if inputs is not None or stopped else None
    walk = _Walk(wanted, retain_graph, retained, refuse_nan)
    before = mode.grad
    try:
        mode.grad = create_graph
        for root, (_, seed) in zip(roots, seeds, strict=True):
            if wanted is None or wanted.through(root):
                walk.send(root, seed)
        found = walk.finish()
        for x in found if leaf_hooks else ():
            if x._hooks is not None and x._edge is None:
                found[x] = _run_hooks(x._hooks, found[x])
        return found
    finally:
        mode.grad = before


def depends_on(x: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether a gradient of `x` would reach any of `inputs`."""
    edge = edge_of(x)
    return _Wanted(inputs, [edge], ()).through(edge)


class _Walk:
    """One backward pass. It holds a gradient only until the node that it waits for has run."""

    __slots__ = ("found", "pending", "refuse_nan", "retain_graph", "retained", "wanted", "youngest")

    def __init__(
        self, wanted: _Wanted | None, retain_graph: bool, retained: bool, refuse_nan: bool
    ) -> None:
        self.wanted = wanted
        self.retain_graph = retain_graph
        self.retained = retained
        self.refuse_nan = refuse_nan
        self.found: dict[Tensor, Tensor] = {}
        self.pending: dict[Node, list[Tensor | None]] = {}
        #: A node is younger than all that it points at, so taking the youngest needs no counts.
        self.youngest: list[tuple[int, Node]] = []

    def send(self, edge: Edge, grad: Tensor) -> None:
        if isinstance(edge, tuple):
            node, index = edge
            shape, dtype = node.result_types[index]
            # Tuples compare their items before their lengths, which would set idle conditions.
            if len(grad._shape) != len(shape) or grad._shape != shape or grad.dtype is not dtype:
                grad = _fit(grad, shape, dtype)
            grads = self.pending.get(node)
            if grads is None:
                grads = self.pending[node] = [None] * len(node.result_types)
                heappush(self.youngest, (-node.number, node))
            total = grads[index]
            grads[index] = grad if total is None else add(total, grad)
        elif edge is not None:
            shape, dtype = edge._shape, edge.dtype
            if len(grad._shape) != len(shape) or grad._shape != shape or grad.dtype is not dtype:
                grad = _fit(grad, shape, dtype)
            total = self.found.get(edge)
            self.found[edge] = grad if total is None else add(total, grad)

    def finish(self) -> dict[Tensor, Tensor]:
        youngest = self.youngest
        while youngest:
            node = heappop(youngest)[1]
            if node.source is None:
                self._visit(node)
            else:
                self._visit_at_source(node, node.source._replace(phase="backward"))
        return self.found

    def _visit(self, node: Node) -> None:
        grads, edges, wanted = self.pending.pop(node), node.edges, self.wanted
        if node.hooks is not None:
            self._announce(node.hooks, grads)
        if wanted is None:
            needs = node.needs
        else:
            for x, index in wanted.results.get(node, ()):
                if (grad := grads[index]) is not None:
                    self.found[x] = grad
            needs = tuple([wanted.through(edge) for edge in edges])
            if True not in needs:
                return
        results = node.backward(grads, needs)
        del grads
        if not self.retain_graph:
            node.release()
        if self.refuse_nan:
            _refuse_nan(node, results, needs)
        for i, grad in enumerate(results):
            if grad is not None and needs[i]:
                self.send(edges[i], grad)

    def _visit_at_source(self, node: Node, source: Source) -> None:
        """Put what the node adds to a trace, or raises, down to the line of its forward call."""
        trace = mode.trace
        before = None if trace is None else trace.source
        try:
            if trace is not None:
                trace.source = source
            with scopes.entering(scopes.Scope(source.module, "backward", source=source)):
                self._visit(node)
        except Exception as error:
            error.add_note(f"This happened in {_describe(node)}.")
            raise
        finally:
            if trace is not None:
                trace.source = before

    def _announce(self, waiting: dict[int, Hooks], grads: list[Tensor | None]) -> None:
        for index, hooks in list(waiting.items()):
            if (grad := grads[index]) is not None:
                grads[index] = grad = _run_hooks(hooks, grad)
                if self.retained and hooks.retained and (x := hooks.retained()) is not None:
                    self.found[x] = grad


def _fit(grad: Tensor, shape: tuple[int, ...], dtype: object) -> Tensor:
    if len(grad._shape) != len(shape) or grad._shape != shape:
        grad = sum_to(grad, shape)
    return grad if grad.dtype is dtype else cast(grad, dtype=dtype)


def _run_hooks(hooks: Hooks, grad: Tensor) -> Tensor:
    for function in list(hooks.functions.values()):
        new = function(grad)
        if new is None:
            continue
        if not isinstance(new, Tensor) or type_of(new) != type_of(grad):
            got = type_of(new) if isinstance(new, Tensor) else type(new).__name__
            raise RuntimeError(
                f"register_hook: expected the hook to return None or {type_of(grad)}, like the "
                f"gradient that it was given, but got {got}."
            )
        grad = new
    return grad


def _describe(node: Node) -> str:
    if node.source is None:
        return repr(node)
    return f"{node!r}, whose forward ran at {os.path.basename(node.source.file)}:{node.source.line}"


def _refuse_nan(node: Node, results: Sequence[Tensor | None], needs: Needs) -> None:
    where = _describe(node).replace("{", "{{").replace("}", "}}")
    with using(grad=False):
        for i, grad in enumerate(results):
            if grad is not None and needs[i]:
                count = cast(ne(grad, grad), dtype=grad.dtype.compute)
                count = reshape(reduce_sum(count, axes=tuple(range(len(grad._shape)))), shape=())
                message = f"Found nan values in the gradient for operand {i} of {where}."
                check(ne(count, 0), error=RuntimeError, message=message)


class _Wanted:
    """The part of the tape that lies between some roots and the inputs that were asked for."""

    def __init__(
        self, inputs: Sequence[Tensor] | None, roots: Iterable[Edge], stopped: Sequence[Tensor]
    ) -> None:
        self.all_leaves = inputs is None
        self.leaves: set[Tensor] = set()
        self.results: dict[Node, list[tuple[Tensor, int]]] = {}
        self.stopped = {edge_of(x) for x in stopped}
        for x in inputs or ():
            if isinstance(edge := edge_of(x), tuple):
                self.results.setdefault(edge[0], []).append((x, edge[1]))
            else:
                self.leaves.add(x)
        oldest = -1 if self.leaves else min((node.number for node in self.results), default=-1)

        reached: dict[int, Node] = {}
        stack = list(roots)
        while stack:
            if isinstance(edge := stack.pop(), tuple):
                node = edge[0]
                if node.number >= oldest and node.number not in reached:
                    reached[node.number] = node
                    stack.extend(node.edges)
        self.nodes = set(self.results)
        for number in sorted(reached):
            if any(map(self.through, reached[number].edges)):
                self.nodes.add(reached[number])

    def through(self, edge: Edge) -> bool:
        if edge is None or (self.stopped and edge in self.stopped):
            return False
        if isinstance(edge, tuple):
            return edge[0] in self.nodes
        return self.all_leaves or edge in self.leaves
