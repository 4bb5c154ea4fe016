"""A function that has been traced: its graph, its backward passes and its program.

The trace and its tape are kept. A backward pass is traced on from there, once for each pattern of
gradients, and is a traced function like the first, so that every order works the same way.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, final

from treadle.backends.base import Backend, Executable
from treadle.core.engine import backpropagate
from treadle.core.errors import CaptureError
from treadle.core.mode import using
from treadle.core.programs import program_for
from treadle.core.tensor import Tensor
from treadle.core.trace import Trace
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.op import Needs
from treadle.ir.primitives.views import View
from treadle.ir.subgraphs import ancestry, extract, values_of
from treadle.ir.substitution import Substitution
from treadle.ir.symbolic import Symbols


class Pattern(NamedTuple):
    """Which backward pass is asked for."""

    #: For each result whether it has a gradient, and for each source whether it wants one.
    present: Needs
    needs: Needs
    create_graph: bool = False


class TracedFunction:
    """The part of `trace` that computes `outputs`, stores `writes` and has `effects`.

    Args:
        results: the tensors that gradients can come from.
        sources: the tensors that they can go to.
        given: values of the trace that it takes as inputs, in place of computing them.
    """

    def __init__(
        self,
        trace: Trace,
        outputs: Sequence[Value] = (),
        *,
        writes: Mapping[Value, Value] | None = None,
        effects: Sequence[Node] = (),
        results: Sequence[Tensor] = (),
        sources: Sequence[Tensor] = (),
        given: Collection[Value] = (),
    ) -> None:
        self.trace = trace
        self.outputs = outputs
        self.writes = writes or {}
        self.effects = effects
        self.results = results
        self.sources = sources
        self._given = given
        #: The values that a call hands on to its backward passes: see `keep_for_gradients`.
        self.kept: dict[Value, None] = {}
        self.pullbacks: dict[Pattern, Pullback] = {}
        self._programs: dict[Backend, Executable] = {}
        self._variants: dict[Hashable, list[tuple[Symbols, Executable]]] = {}

    @functools.cached_property
    def _cut(self) -> tuple[Graph, list[Value]]:
        return extract(self.trace.graph, self.outputs, self.writes, self.effects, self._given)

    @property
    def graph(self) -> Graph:
        return self._cut[0]

    @property
    def inputs(self) -> list[Value]:
        """The value of the trace behind each input of the graph."""
        return self._cut[1]

    def program(self, backend: Backend) -> Executable:
        if backend not in self._programs:
            self._programs[backend] = program_for(self.graph, backend)
        return self._programs[backend]

    def program_at(self, backend: Backend, sizes: Sequence[int]) -> Executable:
        """Its program for the sizes of all symbols, those that another program counted too."""
        symbols = self.graph.symbols
        if symbols is None or not symbols.counts:
            return self.program(backend).at(sizes) if symbols else self.program(backend)
        exact = tuple([size if size < 2 else None for size in sizes])
        free = [size for size in sizes if size >= 2]
        variants = self._variants.setdefault((backend, exact), [])
        for twins, program in variants:
            if twins.admit(free):
                return program.at(free)
        twins = Symbols(seen_by_users=False, matches_exact=False)
        pairs = zip([*symbols.given, *symbols.counts], sizes, strict=False)
        values = {symbol: size if size < 2 else twins.new(size) for symbol, size in pairs}
        variants.append((twins, program_for(Substitution(values, twins)(self.graph), backend)))
        twins.close()
        return variants[-1][1].at(free)

    def pullback(self, pattern: Pattern) -> Pullback:
        """A backward pass. The trace has to be active, unless that is among the `pullbacks`."""
        if pattern not in self.pullbacks:
            self.pullbacks[pattern] = Pullback(self, pattern)
        return self.pullbacks[pattern]

    def keep_for_gradients(self) -> None:
        """Trace the first backward pass, and note in `kept` what it reads of this function.

        If that fails, as it does once the function has called backward() itself, the same error
        comes again when somebody asks for a gradient.
        """
        graph, count = self.trace.graph, len(self.results)
        computed = {x for node in graph.nodes if not _is_free(node) for x in node.outputs}
        patterns = [(True,) * count]
        if count > 1 and not any(self._possible(patterns)):
            patterns = [tuple(i == j for j in range(count)) for i in range(count)]
        if not (passes := list(self._possible(patterns))):
            return
        with using(grad=False):
            results = [self.trace.read(x) for x in self.results]
        # With all inputs at hand, a pass of higher order can recompute what was not kept.
        keep = ancestry(results).sources
        for backward in passes:
            read = ancestry(backward.outputs, backward.effects, computed).sources
            keep |= read - {*backward.seed_values}
        self.kept.update((value, None) for value in values_of(graph) if value in keep)

    def _possible(self, patterns: Sequence[Needs]) -> Iterator[Pullback]:
        for present in patterns:
            try:
                yield self.pullback(Pattern(present, (True,) * len(self.sources)))
            except CaptureError:
                raise
            except RuntimeError:
                continue


@final
class Pullback(TracedFunction):
    """From the gradients of some results of a function, its `seeds`, to those of its sources."""

    def __init__(self, forward: TracedFunction, pattern: Pattern) -> None:
        trace, (present, needs, create_graph) = forward.trace, pattern
        start, values, writes = len(trace.graph.nodes), dict(trace.values), dict(trace.writes)
        ends = [x for x, has in zip(forward.results, present, strict=True) if has]
        self.seeds = [trace.placeholder(x, x._storage.backend) for x in ends]
        self.seed_values = [trace.values[seed._storage] for seed in self.seeds]
        for seed in self.seeds:
            seed._requires_grad = create_graph
        pairs = [pair for pair in zip(ends, self.seeds, strict=True) if pair[0].requires_grad]
        wanted = [x for x, need in zip(forward.sources, needs, strict=True) if need]
        with trace.enclosing(ends):
            found = backpropagate(
                pairs, wanted, retain_graph=True, create_graph=create_graph, leaf_hooks=False
            )
        #: For each source that gets a gradient, that gradient. They are the outputs, in order.
        self.grads = {x: found[x] for x in wanted if x in found}
        with using(grad=False):
            outputs = [trace.read(grad) for grad in self.grads.values()]
        trace.values.update(values)  # a checkpoint rewinds state, and then writes it back
        if any(trace.writes.get(s, 0) != writes.get(s, 0) for s in trace.inputs):
            raise CaptureError.at(
                f"The backward pass of {trace.name} writes to a tensor from outside it.",
                "Draw random numbers and update state in the forward pass. A captured function "
                "may also call backward() itself.",
            )
        #: For each output whether it is among the results, which have a history.
        self.tracked = [create_graph and grad.requires_grad for grad in self.grads.values()]
        super().__init__(
            trace,
            outputs,
            effects=[node for node in trace.graph.nodes[start:] if node.has_effect],
            results=[x for x, has in zip(self.grads.values(), self.tracked, strict=True) if has],
            sources=[*forward.sources, *self.seeds],
            given=forward.kept,
        )
        self.kept = forward.kept


def _is_free(node: Node) -> bool:
    """Whether computing it again costs less than keeping it."""
    return isinstance(node.op, View) or not node.inputs
