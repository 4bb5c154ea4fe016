"""Find what depends on what in a graph, cut parts out of it, and tell equal graphs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from treadle.ir.graph import Graph, Node, Value
from treadle.ir.spans import Span
from treadle.ir.symbolic import Symbolic


def values_of(graph: Graph) -> list[Value]:
    """All of them, in the order that they were made in."""
    return [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]


class Ancestry(NamedTuple):
    """What it takes to compute some values."""

    nodes: set[Node]
    #: The values that those nodes start from.
    sources: set[Value]


def ancestry(
    results: Iterable[Value], effects: Collection[Node] = (), given: Container[Value] = ()
) -> Ancestry:
    """What `results` and `effects` are computed from, back to inputs and `given` values."""
    found = Ancestry(set(effects), set())
    pending = [*results, *(x for node in effects for x in node.inputs)]
    while pending:
        value = pending.pop()
        if value.node is None or value in given:
            found.sources.add(value)
        elif value.node not in found.nodes:
            found.nodes.add(value.node)
            pending.extend(value.node.inputs)
    return found


def dependents(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """`values`, and all that is computed from them."""
    found = set(values)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


@final
class Copies(dict[Value, Value]):
    """For `Graph.add_copies`: a value that no copied node has made gets `otherwise(value)`."""

    def __init__(self, otherwise: Callable[[Value], Value]) -> None:
        self._otherwise = otherwise

    def __missing__(self, value: Value) -> Value:
        copy = self[value] = self._otherwise(value)
        return copy


def extract(
    whole: Graph,
    outputs: Sequence[Value],
    writes: Mapping[Value, Value],
    effects: Collection[Node],
    given: Container[Value] = (),
) -> tuple[Graph, list[Value]]:
    """A graph of just what is asked for, and the value of `whole` behind each of its inputs."""
    wanted = ancestry([*outputs, *writes, *writes.values()], effects, given)
    graph = Graph()
    graph.symbols = whole.symbols
    inputs: list[Value] = []

    # Inputs are numbered by first use, so that the order of arguments makes no new program.
    def new_input(value: Value) -> Value:
        inputs.append(value)
        return graph.add_input(value, whole.strides.get(value))

    copies = Copies(new_input)
    graph.add_copies((node for node in whole.nodes if node in wanted.nodes), copies)
    graph.outputs = [copies[value] for value in outputs]
    graph.writes = {copies[target]: copies[value] for target, value in writes.items()}
    return graph, inputs


def fingerprint(graph: Graph, known: dict[Graph, Hashable] | None = None) -> Hashable:
    """Equal for two graphs only if they are the same program, constants and all.

    Lengths count by their formulas, whatever the conditions on their symbols are.
    """
    known = {} if known is None else known

    def frozen(x: Any) -> Hashable:
        if type(x) is int:
            return x
        if isinstance(x, Graph):
            return known[x] if x in known else known.setdefault(x, fingerprint(x, known))
        if isinstance(x, np.ndarray):
            return x.shape, x.dtype, x.tobytes()
        if isinstance(x, tuple | list):
            return tuple(map(frozen, x))
        if isinstance(x, range):  # ranges compare by their elements
            return x.start, x.stop, x.step
        if isinstance(x, Span):
            return Span, frozen((x.start, x.count, x.step))
        if type(x) is Symbolic:
            return x.text
        return repr(x) if isinstance(x, float) else x

    number = {value: i for i, value in enumerate(values_of(graph))}.__getitem__
    return (
        frozen([(x.shape, x.dtype, graph.strides.get(x)) for x in graph.inputs]),
        tuple(
            (node.op, tuple(map(number, node.inputs)), frozen(list(node.params.items())))
            for node in graph.nodes
        ),
        tuple(map(number, graph.outputs)),
        frozenset((number(target), number(value)) for target, value in graph.writes.items()),
    )
