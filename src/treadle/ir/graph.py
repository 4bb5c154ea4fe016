"""Graphs: pure programs over values of known shape and dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from treadle.ir.dtypes import DType
from treadle.ir.lengths import same
from treadle.ir.op import Op, Operand, Params, Primitive
from treadle.ir.primitives import creation, pointwise
from treadle.ir.symbolic import Symbols
from treadle.ir.types import Shape, TensorType, Typed, contiguous_strides, type_of

type Phase = Literal["forward", "backward", "update"]


class Source(NamedTuple):
    """A line of the user's program, and for a profile the module and the phase that it ran in."""

    file: str
    line: int
    module: str = ""
    phase: Phase = "forward"


def _operator(op: Op, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda x, y: op(y, x) if reflected else op(x, y)


class Value:
    """An input of a graph or a result of one of its nodes. Operating on it adds nodes."""

    __slots__ = ("dtype", "graph", "node", "shape")

    def __init__(self, graph: Graph, like: Typed, node: Node | None = None) -> None:
        self.graph = graph
        self.shape: Shape = tuple(like.shape)
        self.dtype: DType = like.dtype
        self.node = node

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _apply(self, op: Primitive, operands: Sequence[Operand], params: Params) -> Any:
        results = self.graph.add(op, operands, params)
        return results if op.returns_tuple else results[0]

    __add__, __radd__ = _operator(pointwise.add), _operator(pointwise.add, reflected=True)
    __sub__, __rsub__ = _operator(pointwise.sub), _operator(pointwise.sub, reflected=True)
    __mul__, __rmul__ = _operator(pointwise.mul), _operator(pointwise.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(pointwise.div), _operator(pointwise.div, reflected=True)
    __lt__, __gt__ = _operator(pointwise.lt), _operator(pointwise.lt, reflected=True)
    __le__, __ge__ = _operator(pointwise.le), _operator(pointwise.le, reflected=True)
    __and__, __or__ = _operator(pointwise.bit_and), _operator(pointwise.bit_or)
    __xor__ = _operator(pointwise.bit_xor)

    def __neg__(self) -> Value:
        return pointwise.neg(self)

    def __invert__(self) -> Value:
        return pointwise.bit_not(self)


class Node:
    """One call of a primitive. Parameters that are graphs are its nested regions."""

    __slots__ = ("inputs", "op", "outputs", "params", "source")

    def __init__(self, graph: Graph, op: Primitive, inputs: tuple[Value, ...], params: Params):
        self.op = op
        self.inputs = inputs
        self.params = params
        self.source = graph.source
        types = op.infer(*inputs, **params)
        self.outputs: tuple[Value, ...] = tuple(
            Value(graph, t, self) for t in (types if op.returns_tuple else (types,))
        )

    @property
    def regions(self) -> list[Graph]:
        return [value for value in self.params.values() if isinstance(value, Graph)]

    @property
    def has_effect(self) -> bool:
        return self.op.effect or any(n.has_effect for g in self.regions for n in g.nodes)


#: Given a node and the copies of its operands, gives what is to stand for its results, or None to
#: copy the node as it is.
type Rule = Callable[[Node, list[Value]], Sequence[Value] | None]


class Graph:
    """Nodes in an order that they can run in; those with effects must keep that order.

    Nothing in a graph is mutated. `writes` maps an input to the value that its memory holds once
    the graph has run, and either all of them are stored or, if a check fails, none.
    """

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        #: The element strides of each input that is not contiguous.
        self.strides: dict[Value, Shape] = {}
        #: The lengths that its shapes depend on, if any do.
        self.symbols: Symbols | None = None
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self.writes: dict[Value, Value] = {}
        #: Where the nodes that are added next come from.
        self.source: Source | None = None

    def add_input(self, like: Typed, strides: Shape | None = None) -> Value:
        value = Value(self, like)
        self.inputs.append(value)
        if strides is not None and not same(strides, contiguous_strides(value.shape)):
            self.strides[value] = strides
        return value

    def add(self, op: Primitive, operands: Sequence[Operand], params: Params) -> tuple[Value, ...]:
        node = Node(self, op, self.with_constants(op, operands), params)
        self.nodes.append(node)
        return node.outputs

    def with_constants(self, op: Primitive, operands: Sequence[Operand]) -> tuple[Value, ...]:
        """`operands`, with constants for the Python numbers that elementwise primitives take."""
        if not isinstance(op, pointwise.Elementwise):
            return tuple(operands)
        return tuple(
            [
                x if isinstance(x, Value) else self.scalar(x, op.scalar_dtype(operands))
                for x in operands
            ]
        )

    def scalar(self, value: float, dtype: DType) -> Value:
        return self.add(creation.full, (), {"shape": (), "dtype": dtype, "value": value})[0]

    def rewrite(self, rule: Rule | None = None, into: Graph | None = None) -> Graph:
        """A copy, in which `rule` may have replaced nodes. A subclass of Graph can be `into`."""
        result = Graph() if into is None else into
        result.symbols = self.symbols
        copies = {x: result.add_input(x, self.strides.get(x)) for x in self.inputs}
        result.add_copies(self.nodes, copies, rule)
        result.outputs = [copies[x] for x in self.outputs]
        stored = ((copies[target], copies[x]) for target, x in self.writes.items())
        result.writes = {target: x for target, x in stored if x is not target}
        return result

    def inline(self, body: Graph, operands: Sequence[Value]) -> tuple[Value, ...]:
        """Add the nodes of a region's `body`, and give its outputs."""
        copies = dict(zip(body.inputs, operands, strict=True))
        # A body is shared by all of its callers, so its nodes are credited to the caller's line.
        self.add_copies(body.nodes, copies, keep_sources=False)
        return tuple([copies[x] for x in body.outputs])

    def add_copies(
        self,
        nodes: Iterable[Node],
        copies: dict[Value, Value],
        rule: Rule | None = None,
        *,
        keep_sources: bool = True,
    ) -> None:
        """Add `nodes` of another graph. `copies` has their operands, and gains their results."""
        for node in nodes:
            if keep_sources:
                self.source = node.source
            operands = [copies[x] for x in node.inputs]
            if rule is None or (results := rule(node, operands)) is None:
                results = self.add(node.op, operands, node.params)
            for value, result in zip(node.outputs, results, strict=True):
                copies.setdefault(value, result)

    def evaluate(
        self, inputs: Sequence[Any], run: Callable[[Node, list[Any]], Sequence[Any]]
    ) -> dict[Value, Any]:
        """Give every value a meaning, from those of the inputs and one for each node."""
        meanings = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            results = run(node, [meanings[x] for x in node.inputs])
            meanings.update(zip(node.outputs, results, strict=True))
        return meanings

    def validate(self) -> None:
        """Raise `AssertionError` unless each value is made before its use and has its due type."""
        known = set(self.inputs)
        for node in self.nodes:
            assert known.issuperset(node.inputs), f"{node.op} uses a value that is not yet made"
            fresh = Node(self, node.op, node.inputs, node.params)
            assert list(map(type_of, fresh.outputs)) == list(map(type_of, node.outputs)), node.op
            known.update(node.outputs)
            for region in node.regions:
                region.validate()
        assert known.issuperset([*self.outputs, *self.writes.values()]), "a result is never made"
        for target, value in self.writes.items():
            assert target.node is None, "only inputs can be written"
            assert type_of(target) == type_of(value), "a write changes the type of its target"

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        names: dict[Value, str] = {}

        def define(values: Sequence[Value]) -> str:
            for value in values:
                names[value] = f"%{len(names)}"
            return ", ".join(f"{names[v]}: {TensorType(v.shape, v.dtype)}" for v in values)

        yield f"graph({define(self.inputs)}):"
        for node in self.nodes:
            arguments = [names[x] for x in node.inputs]
            arguments += [f"{k}={v!r}" for k, v in node.params.items() if not isinstance(v, Graph)]
            results = f"{define(node.outputs)} = " if node.outputs else ""
            yield f"  {results}{node.op}({', '.join(arguments)})"
            for region in node.regions:
                yield from (f"    {line}" for line in region._lines())
        for target, value in self.writes.items():
            yield f"  {names[target]} <- {names[value]}"
        yield f"  return {', '.join(names[x] for x in self.outputs)}"
