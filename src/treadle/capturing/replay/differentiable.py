"""Gradients of the results of a captured call.

The trace and its tape are kept. A backward pass is traced on from there, once for each pattern of
results that have gradients and of sources that want them, and is cut out as a program of its own.
Under `create_graph` that pass is a stage like the first, so every order works the same way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, final

from treadle.backends.base import Backend, Executable
from treadle.capturing.replay import graphs
from treadle.capturing.tracing.floats import ValueNeeded
from treadle.capturing.tracing.recorder import Recorder, tracing
from treadle.core.engine import backpropagate
from treadle.core.errors import CaptureError
from treadle.core.mode import mode, using
from treadle.core.storage import Storage
from treadle.core.tape import Edge, Node, edge_of, freed
from treadle.core.tensor import Tensor, leaked, wrap
from treadle.ir.graph import Node as GraphNode
from treadle.ir.graph import Value
from treadle.ir.op import Needs
from treadle.ir.primitives.views import View
from treadle.ir.types import Array, type_of


class Kept(NamedTuple):
    """An array for a backward pass. If others may write to it, its storage and that's version."""

    array: Array
    storage: Storage | None = None
    version: int = 0


def kept(x: Tensor) -> Kept:
    return Kept(x._array, x._storage, x._storage.version)


@final
class _Pass:
    """One traced backward pass of a stage."""

    def __init__(self, stage: Stage, present: Needs, needs: Needs, create_graph: bool) -> None:
        recorder = stage.recorder
        start = len(recorder.graph.nodes)
        values, writes = dict(recorder.values), dict(recorder.writes)
        results = [x for x, has in zip(stage.results, present, strict=True) if has]
        seeds = [recorder.placeholder(x, x._storage.backend) for x in results]
        for seed in seeds:
            seed._requires_grad = create_graph
        self.seeds = [recorder.read(seed) for seed in seeds]
        wanted = [x for x, need in zip(stage.sources, needs, strict=True) if need]
        found = backpropagate(
            list(zip(results, seeds, strict=True)),
            wanted,
            retain_graph=True,
            create_graph=create_graph,
            leaf_hooks=False,
        )
        #: For each source whether it gets a gradient.
        self.reached = [need and x in found for x, need in zip(stage.sources, needs, strict=True)]
        grads = [found[x] for x in wanted if x in found]
        with using(grad=False):
            self.outputs = [recorder.read(grad) for grad in grads]
        self.effects = [node for node in recorder.graph.nodes[start:] if node.has_effect]
        recorder.values.update(values)  # a checkpoint rewinds state, and then writes it back
        if any(recorder.writes.get(s, 0) != writes.get(s, 0) for s in recorder.inputs):
            raise CaptureError.at(
                f"The backward pass of {recorder.name} writes to a tensor from outside it.",
                "Call backward() inside the captured function, or use capture_step.",
            )
        self.tracked = [create_graph and grad.requires_grad for grad in grads]
        tracked = [grad for grad, is_tracked in zip(grads, self.tracked, strict=True) if is_tracked]
        self.next = Stage(recorder, stage.programs, [*stage.sources, *seeds], tracked)
        self.program: tuple[Executable, list[Value]] | None = None


@final
class Stage:
    """Some `results` of a trace, as functions of some `sources` of it."""

    def __init__(
        self,
        recorder: Recorder,
        programs: graphs.Programs,
        sources: Sequence[Tensor],
        results: Sequence[Tensor],
    ) -> None:
        self.recorder = recorder
        self.programs = programs
        self.sources = sources
        self.results = results
        self.passes: dict[tuple[Needs, Needs, bool], _Pass] = {}

    def backward_pass(self, present: Needs, needs: Needs, create_graph: bool) -> _Pass:
        key = (present, needs, create_graph)
        if key not in self.passes:
            self.passes[key] = _Pass(self, *key)
        return self.passes[key]

    def plan(self) -> list[Value] | None:
        """The values that the call should keep; None if no result can be differentiated.

        The first backward pass is traced now, while the observer sees what its hooks read. If
        that fails, as it does once the function has called backward() itself, the same error
        comes again when somebody asks for a gradient.
        """
        graph, count = self.recorder.graph, len(self.results)
        forward = {x for node in graph.nodes if not _is_free(node) for x in node.outputs}
        patterns = [(True,) * count]
        if count > 1 and not any(self._possible(patterns)):
            patterns = [tuple(i == j for j in range(count)) for i in range(count)]
        passes = list(self._possible(patterns))
        if not passes:
            return None
        with using(grad=False):
            results = [self.recorder.read(x) for x in self.results]
        # With all inputs at hand, a pass of higher order can recompute what was not kept.
        keep = graphs.ancestry(results).sources
        for traced in passes:
            read = graphs.ancestry(traced.outputs, traced.effects, forward).sources
            keep |= read - {*traced.seeds}
        return [value for value in graphs.values_of(graph) if value in keep]

    def _possible(self, patterns: Sequence[Needs]) -> Iterator[_Pass]:
        for present in patterns:
            try:
                yield self.backward_pass(present, (True,) * len(self.sources), False)
            except CaptureError:
                raise
            except RuntimeError:
                continue


def _is_free(node: GraphNode) -> bool:
    """Whether computing it again costs less than keeping it."""
    return isinstance(node.op, View) or not node.inputs


def sources_of(recorder: Recorder, results: Sequence[Tensor]) -> list[Tensor]:
    """The tensors from outside that the history of `results` leads to."""
    outside = {f.history[0]: f.stand_in for f in recorder.given.found.values() if f.history}
    found: dict[Tensor, None] = {}
    seen: set[Node] = set()
    edges = [edge_of(x) for x in results]
    while edges:
        edge = edges.pop()
        if isinstance(edge, Tensor):
            if recorder.variable_of(edge):
                found[edge] = None
        elif edge is not None and edge[0] not in seen:
            seen.add(edge[0])
            edges.extend(edge[0].edges)
            if edge[0] in outside:
                found[outside[edge[0]]] = None
    return list(found)


@final
class Call(Node):
    """One replay, as a step on the tape."""

    __slots__ = ("backend", "kept", "stage")

    def __init__(
        self,
        stage: Stage,
        backend: Backend,
        kept: dict[Value, Kept],
        edges: Sequence[Edge],
        results: Sequence[Tensor],
    ) -> None:
        self.stage = stage
        self.backend = backend
        self.kept: dict[Value, Kept] | None = kept
        super().__init__(edges, results)

    def __repr__(self) -> str:
        return f"<{self.stage.recorder.name} backward>"

    def release(self) -> None:
        self.kept = None

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        if self.kept is None:
            raise freed(self.stage.recorder.name)
        seeds = [grad.contiguous() for grad in grads if grad is not None]
        if any(seed._array is None for seed in seeds):
            raise leaked()
        traced = self._traced(tuple([grad is not None for grad in grads]), needs)
        known = self.kept | dict(zip(traced.seeds, map(kept, seeds), strict=True))
        if traced.program is None:
            with tracing:
                whole = self.stage.recorder.graph
                graph, inputs = graphs.extract(whole, traced.outputs, {}, traced.effects, known)
                traced.program = self.stage.programs.compile(graph, self.backend), inputs
        executable, inputs = traced.program
        arrays, failure = executable.run(tuple([self._unpack(known, value) for value in inputs]))
        if failure is not None:
            raise failure
        found = [wrap(array, self.backend) for array in arrays]
        if any(traced.tracked):
            tracked = [x for x, is_tracked in zip(found, traced.tracked, strict=True) if is_tracked]
            Call(traced.next, self.backend, known, [*self.edges, *map(edge_of, seeds)], tracked)
        remaining = iter(found)
        return [next(remaining) if reached else None for reached in traced.reached]

    def _traced(self, present: Needs, needs: Needs) -> _Pass:
        recorder = self.stage.recorder
        for fact in recorder.read_backward:
            if not fact.holds():
                raise CaptureError.at(
                    f"Between a call of {recorder.name} and its backward pass, {fact.change()}, "
                    "and a hook or rule in that pass reads it.",
                    "Change it before the call, or after the backward pass.",
                    fact.source,
                )
        if traced := self.stage.passes.get((present, needs, mode.grad)):
            return traced
        try:
            with recorder.active():
                return self.stage.backward_pass(present, needs, mode.grad)
        except ValueNeeded:
            raise CaptureError.at(
                f"This gradient of {recorder.name} needs the value of one of its float arguments.",
                "Take the gradient inside the captured function, or pass a tensor for the float.",
            ) from None

    def _unpack(self, known: dict[Value, Kept], value: Value) -> Array:
        name = self.stage.recorder.name
        if value not in known:
            raise CaptureError.at(
                f"This gradient of {name} reads a tensor that the call itself did not.",
                "Take the gradient inside the captured function.",
            )
        array, storage, version = known[value]
        if storage is not None and storage.version != version:
            raise RuntimeError(
                f"{name} saved a tensor of {type_of(value)} to compute its gradient, and that "
                "tensor has since been modified by an inplace operation. Modify a .clone() of it, "
                "or use the operation that returns a new tensor."
            )
        return array
