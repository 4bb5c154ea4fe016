"""From the graph of one step to a program that runs all steps, with the least work in the loop.

What is the same at every step is computed before the loop. A sum over time of products, which is
what the gradient of a weight is, becomes one product after it. Effects come last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

from treadle.capturing.tracing.floats import Number
from treadle.core.errors import CaptureError
from treadle.core.fused import Fused, shared_backend
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType, bool_, int64
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.lengths import varies
from treadle.ir.linear import contraction, linear_operands
from treadle.ir.op import FIXED, Batch
from treadle.ir.primitives import reductions, views
from treadle.ir.primitives.control import call_for_each, callback, check
from treadle.ir.primitives.creation import full
from treadle.ir.primitives.pointwise import as_dtype, copy
from treadle.ir.primitives.reductions import reverse
from treadle.ir.primitives.scan import scan
from treadle.ir.primitives.views import View
from treadle.ir.subgraphs import dependents, extract, fingerprint
from treadle.ir.substitution import Substitution
from treadle.ir.symbolic import Symbols
from treadle.ir.types import Shape, TensorType

_CACHED_GRAPHS = 256

#: Adds a value to the program, once the loop stands in it.
type _Later = Callable[[], Value]


class Roles(NamedTuple):
    """The parts that some values of a graph play in a loop. Its other inputs are shared."""

    carries: Sequence[Value]
    slices: Sequence[Value]
    #: The carries for the next step.
    updated: Sequence[Value]
    #: What is stacked over time, and what is summed over time.
    outputs: Sequence[Value]
    sums: Sequence[Value]
    effects: Sequence[Node]
    length: int
    reverse: bool


def is_worth_keeping(x: Value) -> bool:
    """Whether `x` is computed, and at a higher cost than that of being handed over."""
    if x.node is None or isinstance(x.node.op, View) or x.node.op is views.split:
        return False
    return bool(x.node.inputs) or type(x.node.params.get("value")) is Number


@final
class Template(Symbols):
    """Symbols for the length and the batch size of a scan, which each run replaces by its own.

    Only Treadle's code meets them, and its choices hold for all sizes from 2 on.
    """

    def __init__(self) -> None:
        super().__init__(seen_by_users=False)

    def size(self) -> int:
        # Far from any width, which a comparison would tie it to.
        return self.new(1_000_003 + 30 * len(self.given))


@final
class ScanGraph:
    """The graph of a whole scan, as a function of tensors. Equal ones share their programs."""

    def __init__(self, graph: Graph, template: Template | None) -> None:
        assert not (template and template.needed_a_length), "the graph holds for one size only"
        self.graph = graph
        self.symbols = template.given if template else []

    @functools.cached_property
    def _fingerprint(self) -> tuple[int, object]:
        key = fingerprint(self.graph)
        return hash(key), key

    def __hash__(self) -> int:
        return self._fingerprint[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScanGraph) and self._fingerprint == other._fingerprint

    def __call__(self, operands: Sequence[Tensor], sizes: Shape) -> list[Tensor]:
        """`sizes` are those of the template's symbols."""
        if mode.trace is None:
            return list(_fused(self).call(operands, {"sizes": sizes}))
        return list(self.add_to_trace(*operands, sizes=sizes))

    def add_to_trace(self, *operands: Tensor, sizes: Shape) -> tuple[Tensor, ...]:
        trace, backend = mode.trace, shared_backend("scan", operands)
        assert trace is not None
        sized = Substitution(dict(zip(self.symbols, sizes, strict=True))) if sizes else dict
        values = self.graph.evaluate(
            operands, lambda node, xs: trace.apply(node.op, xs, sized(node.params), backend)
        )
        return tuple(trace.apply(copy, [values[x]], {}, backend)[0] for x in self.graph.outputs)


@functools.lru_cache(_CACHED_GRAPHS)
def _fused(scan: ScanGraph) -> Fused:
    def leading(shape: Shape) -> slice:
        return slice(max((axis + 1 for axis, size in enumerate(shape) if varies(size)), default=0))

    return Fused(scan.add_to_trace, "scan", (*(leading(x.shape) for x in scan.graph.inputs), FIXED))


def build(whole: Graph, loop: Roles, template: Template | None) -> tuple[ScanGraph, list[Value]]:
    """The program, and the value of `whole` behind each operand: for a slice, its sequence.

    It returns the last carries, the stacked outputs and the sums.
    """
    builder = _Builder(whole, loop)
    outputs = [builder.stacked(x) for x in loop.outputs]
    sums = builder.totals(loop.sums)
    effects = [(node, list(map(builder.stacked, node.inputs))) for node in loop.effects]
    last = builder.emit_loop()
    graph = builder.graph
    graph.outputs = [*last, *(make() for make in (*outputs, *sums))]
    for node, operands in effects if loop.length else ():
        _repeat_effect(graph, node, [make() for make in operands], loop)
    return ScanGraph(graph, template), builder.operands


@final
class _Builder:
    """First it is asked for values and notes what they need of the loop; then it emits the loop."""

    def __init__(self, whole: Graph, loop: Roles) -> None:
        self.whole = whole
        self.loop = loop
        self.graph = Graph()
        self.operands: list[Value] = []
        self._given = {*loop.carries, *loop.slices}
        self._varying = dependents(whole, self._given)
        #: The values of the step that are wanted so, each with its result once there is a loop.
        self._stacked: dict[Value, Any] = {}
        self._accumulated: dict[Value, Any] = {}
        self._constants: dict[Value, Any] = {}
        self._totals: dict[Value, _Later] = {}

    def stacked(self, x: Value) -> _Later:
        self._stacked[x] = None
        return lambda: self._stacked[x]

    def constant(self, x: Value) -> _Later:
        self._constants[x] = None
        return lambda: self._constants[x]

    def totals(self, values: Sequence[Value]) -> list[_Later]:
        """A first round finds all that gets stacked, which the second then need not accumulate."""
        for _ in range(2):
            self._totals, self._accumulated, self._constants = {}, {}, {}
            totals = list(map(self.total, values))
        return totals

    def total(self, x: Value) -> _Later:
        """The sum of `x` over all steps."""
        if x not in self._totals:
            self._totals[x] = functools.cache(self._total_after(x) or self._total_within(x))
        return self._totals[x]

    def _total_within(self, x: Value) -> _Later:
        self._accumulated[x] = None
        return lambda: as_dtype(self._accumulated[x], x.dtype)

    def _total_after(self, x: Value) -> _Later | None:
        """The sum, if it can be made from the sums or the stacks of what `x` is computed from."""
        if x not in self._varying:
            same = self.constant(x)
            return lambda: same() * self.loop.length
        if x in self._stacked or x in self.loop.slices:
            whole = self.stacked(x)
            return lambda: reductions.total(whole(), axes=(0,), keepdim=False)
        node = x.node
        if node is None:
            return None
        if linear := linear_operands(node, self._varying):
            parts = [
                self.total(y) if i in linear else self.constant(y)
                for i, y in enumerate(node.inputs)
            ]
            return lambda: node.op(*[make() for make in parts], **node.params)
        if found := contraction(node):
            summed, contract = found
            parts = [
                self.total(y) if i in summed else self.stacked(y) for i, y in enumerate(node.inputs)
            ]
            return lambda: contract(*[make() for make in parts], **node.params)
        return None

    def emit_loop(self) -> list[Value]:
        """Add the loop and what comes before it. The results are the last carries."""
        loop = self.loop
        stacked = [x for x in self._stacked if x not in loop.slices]
        body, slices, shared = self._body(stacked)
        constants = [*dict.fromkeys([*shared, *self._constants])]
        self.graph, self.operands = extract(self.whole, constants, {}, ())
        self._constants = dict(zip(constants, self.graph.outputs, strict=True))
        carries = [self._operand(x, x.shape) for x in loop.carries]
        sums = [self._zeros(x.shape, x.dtype.compute) for x in self._accumulated]
        read = dict.fromkeys([*slices, *(x for x in self._stacked if x in loop.slices)])
        sequences = {x: self._operand(x, (loop.length, *x.shape)) for x in read}

        state = [*carries, *sums]
        if loop.length:
            scanned = [sequences[x] for x in slices] or [self._zeros((loop.length,), bool_)]
            counts = {"carries": len(state), "sequences": len(scanned)}
            operands = [*state, *scanned, *(self._constants[x] for x in shared)]
            results = list(scan(*operands, body=body, **counts, reverse=loop.reverse))
        else:
            results = state + [self._zeros((0, *x.shape), x.dtype) for x in stacked]
        self._accumulated.update(zip(self._accumulated, results[len(carries) :], strict=False))
        self._stacked.update(zip(stacked, results[len(state) :], strict=True))
        self._stacked.update(sequences)
        return results[: len(carries)]

    def _body(self, stacked: Sequence[Value]) -> tuple[Graph, list[Value], list[Value]]:
        """The body of the primitive, with the slices and the shared values that it reads."""
        loop, nodes = self.loop, self.whole.nodes
        constant = (x for node in nodes for x in node.outputs if x not in self._varying)
        given = self._given.union(filter(is_worth_keeping, constant))
        results = [*loop.updated, *self._accumulated, *stacked]
        body, sources = extract(self.whole, results, {}, (), given)
        inputs = dict(zip(sources, body.inputs, strict=True))
        slices = [x for x in loop.slices if x in inputs]
        shared = [x for x in sources if x not in self._given]

        sums = [Value(body, TensorType(x.shape, x.dtype.compute)) for x in self._accumulated]
        for i, so_far in enumerate(sums, len(loop.carries)):
            body.outputs[i] = so_far + as_dtype(body.outputs[i], so_far.dtype)
        body.strides = {}
        body.inputs = [
            *(inputs.get(x) or Value(body, x) for x in loop.carries),
            *sums,
            # The primitive takes its length from a sequence, so there has to be one.
            *([inputs[x] for x in slices] or [Value(body, TensorType((), bool_))]),
            *(inputs[x] for x in shared),
        ]
        return body, slices, shared

    def _operand(self, x: Value, shape: Shape) -> Value:
        self.operands.append(x)
        return self.graph.add_input(TensorType(shape, x.dtype))

    def _zeros(self, shape: Shape, dtype: DType) -> Value:
        return self.graph.add(full, (), {"shape": shape, "dtype": dtype, "value": 0})[0]


def _repeat_effect(graph: Graph, node: Node, stacked: list[Value], loop: Roles) -> None:
    """Do what `node` would have done in the loop, from the operands that it had at each step."""
    graph.source = node.source
    if loop.reverse:
        stacked = [reverse(x, 0) for x in stacked]
    if node.op is check:
        assert callable(check.batch)
        check.batch(Batch(loop.length, (True,) * len(stacked)), *stacked, **node.params)
    elif node.op is callback:
        details = node.params["function"], node.params["details"]
        operands = [graph.scalar(loop.length, int64), *stacked]
        graph.add(callback, operands, {"function": call_for_each, "details": details})
    else:
        raise CaptureError.at(
            f"{node.op} cannot run inside a scan.", "Do that after the scan.", node.source
        )
