"""Gradients of the results of a captured call."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, final

from treadle.backends.base import Backend
from treadle.capturing.tracing.floats import ValueNeeded
from treadle.capturing.tracing.recorder import Recorder
from treadle.core.errors import CaptureError
from treadle.core.mode import mode
from treadle.core.programs import launch
from treadle.core.storage import Storage
from treadle.core.tape import Edge, Node, edge_of, freed
from treadle.core.tensor import Tensor, leaked, wrap
from treadle.core.traced import Pattern, Pullback, TracedFunction
from treadle.ir.graph import Value
from treadle.ir.op import Needs
from treadle.ir.types import Array, type_of


class Kept(NamedTuple):
    """An array for a backward pass. If others may write to it, its storage and that's version."""

    array: Array
    storage: Storage | None = None
    version: int = 0


def kept(x: Tensor) -> Kept:
    return Kept(x._array, x._storage, x._storage.version)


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
class Replayed(Node):
    """One run of a recorded function, or of one of its backward passes, on the tape."""

    __slots__ = ("backend", "function", "kept", "recorder", "sizes")

    def __init__(
        self,
        recorder: Recorder,
        function: TracedFunction,
        backend: Backend,
        sizes: tuple[int, ...],
        kept: dict[Value, Kept],
        edges: Sequence[Edge],
        results: Sequence[Tensor],
    ) -> None:
        self.recorder = recorder
        self.function = function
        self.backend = backend
        #: Those of the recording's symbols: the given ones, and then the counted.
        self.sizes = sizes
        self.kept: dict[Value, Kept] | None = kept
        super().__init__(edges, results)

    def __repr__(self) -> str:
        return f"<{self.recorder.name} backward>"

    def release(self) -> None:
        self.kept = None

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        if self.kept is None:
            raise freed(self.recorder.name)
        seeds = [grad.contiguous() for grad in grads if grad is not None]
        if mode.trace is not None:
            raise CaptureError.at(
                f"{mode.trace.name} goes backward through a replay of {self.recorder.name}.",
                "Call the function itself there, or capture all of this as one function.",
            )
        if any(seed._array is None for seed in seeds):
            raise leaked()
        present = tuple([grad is not None for grad in grads])
        pullback = self._pullback(Pattern(present, needs, mode.grad))
        program = pullback.program_at(self.backend, self.sizes)
        known = self.kept | dict(zip(pullback.seed_values, map(kept, seeds), strict=True))
        arrays = launch(program, tuple([self._unpack(known, value) for value in pullback.inputs]))
        found = [wrap(array, self.backend) for array in arrays]
        if pullback.results:
            tracked = list(itertools.compress(found, pullback.tracked))
            edges = [*self.edges, *map(edge_of, seeds)]
            Replayed(self.recorder, pullback, self.backend, self.sizes, known, edges, tracked)
        by_source = dict(zip(pullback.grads, found, strict=True))
        return [by_source.get(x) for x in self.function.sources]

    def _pullback(self, pattern: Pattern) -> Pullback:
        recorder = self.recorder
        for fact in recorder.read_backward:
            if not fact.holds():
                raise CaptureError.at(
                    f"Between a call of {recorder.name} and its backward pass, {fact.change()}, "
                    "and a hook or rule in that pass reads it.",
                    "Change it before the call, or after the backward pass.",
                    fact.source,
                )
        given = self.sizes[: len(recorder.shapes.given)]
        if given and not recorder.shapes.admit(given):
            raise CaptureError.at(
                f"A backward pass of {recorder.name} branches on a size, and was recorded for "
                "another call after this one was made.",
                "Take the gradient inside the captured function, or right after each call.",
            )
        if pullback := self.function.pullbacks.get(pattern):
            return pullback
        try:
            with recorder.active(), recorder.shapes.reopened(given):
                return self.function.pullback(pattern)
        except ValueNeeded:
            raise CaptureError.at(
                f"This gradient of {recorder.name} needs the value of one of its float arguments.",
                "Take the gradient inside the captured function, or pass a tensor for the float.",
            ) from None

    def _unpack(self, known: dict[Value, Kept], value: Value) -> Array:
        name = self.recorder.name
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
