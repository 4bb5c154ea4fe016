"""A function that was traced for one sample, run for a batch, as one step on the tape.

The gradient of a batch is the batch of the gradients. So a backward pass is the sample's own,
traced on from the same tape and run in the same way, to any order. It computes what it needs of the
forward pass again, which the compiler merges with that pass if both are in one program.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, final

from treadle.backends.base import Backend
from treadle.core.fused import Fused
from treadle.core.mode import mode
from treadle.core.storage import Storage
from treadle.core.tape import Edge, Node, Saved, edge_of, freed
from treadle.core.tensor import Tensor
from treadle.core.traced import Pattern, TracedFunction
from treadle.ir.batching import Output, batched
from treadle.ir.dtypes import int64
from treadle.ir.graph import Graph, Value
from treadle.ir.graph import Node as GraphNode
from treadle.ir.op import FIXED, Needs
from treadle.ir.primitives.pointwise import copy
from treadle.ir.subgraphs import fingerprint
from treadle.ir.types import TensorType
from treadle.scanning.body import BodyTrace

_CACHED_GRAPHS = 256

#: What the inputs of a trace take: for those that differ among the samples, their stack.
type Operands = Mapping[Value, Tensor | Saved]


@final
class SampleTrace(BodyTrace):
    """The trace of one sample of a `vmap`."""

    def __init__(self, randomness: str, backend: Backend) -> None:
        super().__init__("a function under vmap")
        self.randomness = randomness
        #: The inputs that differ among the samples.
        self.varying: set[Value] = set()
        self.number = self.sample(TensorType((), int64), backend, tracked=False)
        self._samples: list[Tensor] | None = None
        self._versions: dict[Storage, int] = {}

    def sample(self, like: TensorType, backend: Backend, tracked: bool) -> Tensor:
        """An input that differs among the samples."""
        leaf = self.leaf(like, backend, tracked)
        self.varying.add(self.inputs[leaf._storage])
        return leaf

    def samples(self, draw: str) -> list[Tensor]:
        if self.randomness == "error":
            raise RuntimeError(
                f"vmap: {draw} draws random numbers, which randomness='error' refuses. Pass "
                "randomness='different' for other numbers in each sample, or 'same'."
            )
        if self._samples is None:  # a checkpoint draws again, perhaps under another vmap
            own = [self.number] if self.randomness == "different" else []
            self._samples = super().samples(draw) + own
        return self._samples

    def version_of(self, storage: Storage) -> int:
        """It goes on from the version outside, since it may go backward through older nodes."""
        if storage not in self._versions:
            outer = self._outer if self._is_outside(storage) else None
            self._versions[storage] = outer.version_of(storage) if outer else storage.version
        return self._versions[storage] + self.writes.get(storage, 0)


@final
@dataclass(frozen=True)
class _Program:
    """The graph of one sample, as a function of the batch. Equal ones share their programs."""

    graph: Graph = field(compare=False)
    inputs: tuple[bool, ...]
    outputs: tuple[Output, ...]
    key: Any = None

    def __call__(self, numbers: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        """Add it to the active trace. `numbers` counts the samples."""
        trace, backend = mode.trace, numbers._storage.backend
        assert trace is not None
        graph, source = (
            batched(self.graph, numbers._shape[0], self.inputs, self.outputs),
            trace.source,
        )

        def add(node: GraphNode, tensors: list[Tensor]) -> list[Tensor]:
            trace.source = node.source
            return trace.apply(node.op, tensors, node.params, backend)

        try:
            found = graph.evaluate(operands, add)
        finally:
            trace.source = source
        return tuple([trace.apply(copy, [found[x]], {}, backend)[0] for x in graph.outputs])


@functools.lru_cache(_CACHED_GRAPHS)
def _compiled(program: _Program) -> Fused:
    """One plan serves a range of batch sizes."""
    lengths = [slice(1) if varies else FIXED for varies in (True, *program.inputs)]
    return Fused(program, "vmap", (*lengths, FIXED))


def run(
    function: TracedFunction,
    outputs: Sequence[Output],
    tracked: Sequence[bool],
    operands: Operands,
    edges: Sequence[Edge],
) -> list[Tensor]:
    """The `outputs` of `function` for a batch.

    Args:
        tracked: for each output whether it is among the function's results, and has a history.
        edges: where the gradient of each of its sources goes.
    """
    trace = function.trace
    assert isinstance(trace, SampleTrace)
    operands = {**{trace.inputs[s]: x for s, x in trace.outside.items()}, **operands}
    given = [
        x.unpack("vmap") if isinstance(x := operands[value], Saved) else x
        for value in (trace.inputs[trace.number._storage], *function.inputs)
    ]
    graph, inputs = function.graph, tuple([x in trace.varying for x in function.inputs])
    if mode.trace is None:
        results = _compiled(_Program(graph, inputs, tuple(outputs), fingerprint(graph)))(*given)
    else:
        results = _Program(graph, inputs, tuple(outputs))(*given)
    if mode.grad and function.results:
        saved = {v: x if isinstance(x, Saved) else Saved(x) for v, x in operands.items()}
        kinds = list(itertools.compress(outputs, tracked))
        _Mapped(function, kinds, saved, edges, list(itertools.compress(results, tracked)))
    return list(results)


@final
class _Mapped(Node):
    __slots__ = ("outputs", "saved")

    def __init__(
        self,
        function: TracedFunction,
        outputs: Sequence[Output],
        operands: Operands,
        edges: Sequence[Edge],
        results: Sequence[Tensor],
    ) -> None:
        self.saved: tuple[TracedFunction, Operands] | None = function, operands
        self.outputs = outputs
        super().__init__(edges, results)

    def __repr__(self) -> str:
        return "<vmap backward>"

    def release(self) -> None:
        self.saved = None

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        if self.saved is None:
            raise freed("vmap")
        function, operands = self.saved
        trace, present = function.trace, tuple([grad is not None for grad in grads])
        assert isinstance(trace, SampleTrace)
        with trace.active():
            pullback = function.pullback(Pattern(present, needs, mode.grad))
        seeds = [grad for grad in grads if grad is not None]
        kinds = zip(pullback.seed_values, itertools.compress(self.outputs, present), strict=True)
        trace.varying.update(value for value, kind in kinds if kind is Output.STACKED)
        # What all samples share gets the sum of their gradients.
        outputs = [
            Output.STACKED if trace.inputs.get(x._storage) in trace.varying else Output.SUMMED
            for x in pullback.grads
        ]
        operands = {**operands, **dict(zip(pullback.seed_values, seeds, strict=True))}
        edges = [*self.edges, *map(edge_of, seeds)]
        results = run(pullback, outputs, pullback.tracked, operands, edges)
        found = dict(zip(pullback.grads, results, strict=True))
        return [found.get(x) for x in function.sources]
