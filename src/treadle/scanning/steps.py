"""A recorded step, the loop over it, and that loop's gradient.

The step's trace and tape are kept. A backward pass is traced on from there, and is itself a step,
which runs in the other direction: carries carry gradients, the gradients of outputs are its slices,
and those of shared tensors its sums. It reads what it needs of the forward steps from sequences
that the forward loop has stacked. Under `create_graph` it reads only the carries and computes the
rest again, so that it has a history, and every order works the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, final

from treadle.capturing.tracing.recorder import tracing
from treadle.core.errors import CaptureError
from treadle.core.fused import shared_backend
from treadle.core.mode import mode
from treadle.core.tape import Edge, Node, Saved, edge_of, freed
from treadle.core.tensor import Tensor
from treadle.core.traced import Pattern, Pullback, TracedFunction
from treadle.ir.graph import Node as GraphNode
from treadle.ir.graph import Value
from treadle.ir.op import Needs
from treadle.ir.primitives.creation import zeros
from treadle.ir.subgraphs import ancestry, dependents, values_of
from treadle.ir.types import Shape, TensorType
from treadle.scanning.body import BodyTrace
from treadle.scanning.program import Roles, ScanGraph, Template, build, is_worth_keeping

#: What each input of a step takes: for a carry its first value, for a slice its whole sequence.
type Operands = Mapping[Value, Tensor | Saved]


@final
@dataclass(eq=False)
class Scan:
    """Tensors of `trace` in the parts that `Roles` describes. Inputs are leaves."""

    trace: BodyTrace
    length: int
    reverse: bool
    carries: Sequence[Tensor]
    slices: Sequence[Tensor]
    shared: Sequence[Tensor]
    updated: Sequence[Tensor]
    outputs: Sequence[Tensor]
    sums: Sequence[Tensor] = ()
    effects: Sequence[GraphNode] = ()
    template: Template | None = None
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        trace = self.trace
        parts = self.carries, self.slices, self.updated, self.outputs, self.sums
        carries, slices, updated, outputs, sums = (list(map(trace.read, xs)) for xs in parts)
        self.roles = Roles(
            carries, slices, updated, outputs, sums, self.effects, self.length, self.reverse
        )
        self.results = [*self.updated, *self.outputs, *self.sums]
        inputs = [*self.carries, *self.slices, *self.shared, *trace.reached_from(self.results)]
        #: What gradients can go to.
        self.sources = [x for x in inputs if x.requires_grad]
        #: What differs from step to step, before any backward pass has added to the graph.
        self._computed = dependents(trace.graph, [*carries, *slices])
        self._function = TracedFunction(trace, results=self.results, sources=self.sources)
        #: The positions of the results that can have a gradient.
        ends = [*self.carries, *self.outputs, *self.sums]
        self.tracked = [i for i, x in enumerate(ends) if x.requires_grad]

    def bind(self, pairs: Mapping[Tensor, Tensor]) -> tuple[Operands, dict[Tensor, Edge]]:
        """The arguments of `run` that give some leaves the values and histories of tensors."""
        operands = {self.trace.read(leaf): x for leaf, x in pairs.items()}
        return operands, {leaf: edge_of(x) for leaf, x in pairs.items()}

    def run(self, operands: Operands, edges: Mapping[Tensor, Edge], sizes: Shape) -> list[Tensor]:
        """The last carries, the stacked outputs and the sums, for these `sizes` of the template."""
        trace = self.trace
        edges = {**trace.origins(), **edges}
        own_edges = [edges.get(x) for x in self.sources] if mode.grad else []
        needs = tuple([edge is not None for edge in own_edges])
        program, inputs, kept = self._cached(self._forward, needs if any(needs) else ())
        operands = {**{trace.inputs[s]: x for s, x in trace.outside.items()}, **operands}
        results = program([_unpacked(operands[x]) for x in inputs], sizes)
        if any(needs):
            stacked = dict(zip(kept, results[len(self.results) :], strict=True))
            tracked = [results[i] for i in self.tracked]
            _Scanned(self, sizes, operands, stacked, own_edges, tracked)
        return results[: len(self.results)]

    def _cached[T](self, make: Callable[..., T], *arguments: Hashable) -> T:
        key = (make.__name__, *arguments)
        if key not in self._cache:
            with tracing:
                self._cache[key] = make(*arguments)
        return self._cache[key]

    def _forward(self, needs: Needs) -> tuple[ScanGraph, list[Value], list[Value]]:
        """The program, its inputs, and the values that it stacks for gradients that `needs`."""
        kept = self._wanted_by_gradients(needs) if needs else []
        roles = self.roles
        keeping = roles._replace(outputs=[*roles.outputs, *kept])
        program, inputs = build(self.trace.graph, keeping, self.template)
        # The caller's results come first.
        results, end = program.graph.outputs, len(roles.carries) + len(roles.outputs)
        results += results[end : end + len(kept)]
        del results[end : end + len(kept)]
        return program, inputs, kept

    def _wanted_by_gradients(self, needs: Needs) -> list[Value]:
        try:
            return self.backward_pass((True,) * len(self.tracked), needs, False).reads
        except CaptureError:
            raise
        except RuntimeError:  # it comes again if somebody does ask for a gradient
            return []

    def backward_pass(self, present: Needs, needs: Needs, create_graph: bool) -> _Pass:
        return self._cached(self._trace_backward, present, needs, create_graph)

    def _trace_backward(self, present: Needs, needs: Needs, create_graph: bool) -> _Pass:
        trace, count = self.trace, len(self.carries)
        needed = [x for x, need in zip(self.sources, needs, strict=True) if need]
        backend = shared_backend("scan", self.results)
        with trace.active(grad=create_graph):
            seeded = [i for i, has in zip(self.tracked, present, strict=True) if has]
            seeds, pullback = self._pullback(set(seeded), needs, create_graph)
            found, effects = pullback.grads, pullback.effects
            carried = [i for i in seeds if i < count]
            updated = [
                found[x] if (x := self.carries[i]) in found else zeros(x, x) for i in carried
            ]
        slices = [x for x in self.slices if x in found]
        shared = [x for x in needed if x in found and x not in {*self.carries, *slices}]
        first_sum = count + len(self.outputs)
        step = Scan(
            trace,
            self.length,
            not self.reverse,
            carries=[seeds[i] for i in carried],
            slices=[*(seeds[i] for i in seeds if count <= i < first_sum), *self.slices],
            shared=[*(seeds[i] for i in seeds if i >= first_sum), *self.shared],
            updated=updated,
            outputs=[found[x] for x in slices],
            sums=[found[x] for x in shared],
            effects=effects,
            template=self.template,
        )
        keepable = {*filter(is_worth_keeping, self._computed), *self.roles.carries}
        keepable -= {*self.roles.slices}
        results = [*step.roles.updated, *step.roles.outputs, *step.roles.sums]
        read = ancestry(results, effects, keepable).sources & keepable
        reads = [x for x in values_of(trace.graph) if x in read]
        return _Pass(
            seeds,
            [*(self.carries[i] for i in carried), *slices, *shared],
            reads,
            replace(step, slices=[*step.slices, *(trace.tensor(x, backend) for x in reads)]),
            replace(step, slices=[*step.slices, *self.carries]),
        )

    def _pullback(
        self, seeded: set[int], needs: Needs, create_graph: bool
    ) -> tuple[dict[int, Tensor], Pullback]:
        """One step's backward pass, and its seeds by the positions of their results.

        Each carry that the gradients reach gets a seed too. Seeding every carry would multiply
        zeros by derivatives that may be infinite.
        """
        carries = set(self.carries)
        needs = tuple(need or x in carries for x, need in zip(self.sources, needs, strict=True))
        while True:
            present = tuple(i in seeded for i in range(len(self.results)))
            pullback = self._function.pullback(Pattern(present, needs, create_graph))
            reached = {i for i, x in enumerate(self.carries) if x in pullback.grads}
            if reached <= seeded:
                return dict(zip(sorted(seeded), pullback.seeds, strict=True)), pullback
            seeded |= reached

    def with_carries_as_outputs(self) -> Scan:
        return self._cached(self._carries_as_outputs)

    def _carries_as_outputs(self) -> Scan:
        return replace(self, outputs=self.carries, sums=(), effects=())


class _Pass(NamedTuple):
    """A backward pass of a step, in two forms."""

    #: The leaves that take the gradients of results, by the position of the result.
    seeds: dict[int, Tensor]
    #: The sources that its results are the gradients of.
    targets: list[Tensor]
    #: The values of the forward step that `reading` takes as slices.
    reads: list[Value]
    reading: Scan
    #: It takes the forward step's carries as slices.
    recomputing: Scan


def _unpacked(x: Tensor | Saved) -> Tensor:
    return x.unpack("scan") if isinstance(x, Saved) else x


def _saved(operands: Operands) -> dict[Value, Saved]:
    return {value: x if isinstance(x, Saved) else Saved(x) for value, x in operands.items()}


@final
class _Scanned(Node):
    """One run of a loop, as a step on the tape."""

    __slots__ = ("saved", "sizes")

    def __init__(
        self,
        step: Scan,
        sizes: Shape,
        operands: Operands,
        stacked: Operands,
        edges: Sequence[Edge],
        results: Sequence[Tensor],
    ) -> None:
        self.saved: tuple[Scan, Operands, Operands] | None = step, _saved(operands), _saved(stacked)
        self.sizes = sizes
        super().__init__(edges, results)

    def __repr__(self) -> str:
        return "<scan backward>"

    def release(self) -> None:
        self.saved = None

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        if self.saved is None:
            raise freed("scan")
        step, operands, stacked = self.saved
        edges = dict(zip(step.sources, self.edges, strict=True))
        traced = step.backward_pass(tuple([grad is not None for grad in grads]), needs, mode.grad)
        backward = traced.reading
        if mode.grad or not all(x in stacked for x in traced.reads):
            results = step.with_carries_as_outputs().run(operands, edges, self.sizes)
            carries = results[len(step.carries) :]
            stacked, histories = step.bind(dict(zip(step.carries, carries, strict=True)))
            backward, edges = traced.recomputing, edges | histories

        some = next(grad for grad in grads if grad is not None)
        given = {
            traced.seeds[i]: zeros(some, TensorType(*like)) if grad is None else grad
            for i, grad, like in zip(step.tracked, grads, self.result_types, strict=True)
            if i in traced.seeds
        }
        seeds, histories = step.bind(given)
        results = backward.run({**operands, **stacked, **seeds}, edges | histories, self.sizes)
        found = dict(zip(traced.targets, results, strict=True))
        return [found.get(x) for x in step.sources]
