"""Cut programs out of the graph of a trace, and compile each distinct one once."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from treadle.backends.base import Backend, Executable
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.types import type_of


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


def extract(
    whole: Graph,
    outputs: Sequence[Value],
    writes: Mapping[Value, Value],
    effects: Collection[Node],
    given: Container[Value] = (),
) -> tuple[Graph, list[Value]]:
    """A graph of just what is asked for, and the value of `whole` behind each of its inputs."""
    wanted = ancestry([*outputs, *writes, *writes.values()], effects, given)
    graph, inputs = Graph(), []
    copies: dict[Value, Value] = {}

    # Inputs are numbered by first use, so that the order of arguments makes no new program.
    def copy_of(value: Value) -> Value:
        if value not in copies:
            inputs.append(value)
            copies[value] = graph.add_input(value, whole.strides.get(value))
        return copies[value]

    for node in whole.nodes:
        if node in wanted.nodes:
            graph.source = node.source
            results = graph.add(node.op, [copy_of(x) for x in node.inputs], node.params)
            for value, result in zip(node.outputs, results, strict=True):
                copies.setdefault(value, result)
    graph.outputs = [copy_of(value) for value in outputs]
    graph.writes = {copy_of(target): copy_of(value) for target, value in writes.items()}
    return graph, inputs


def fingerprint(graph: Graph, known: dict[Graph, Hashable] | None = None) -> Hashable:
    """Equal for two graphs only if they are the same program, constants and all."""
    known = {} if known is None else known

    def frozen(x: Any) -> Hashable:
        if isinstance(x, Graph):
            return known[x] if x in known else known.setdefault(x, fingerprint(x, known))
        if isinstance(x, np.ndarray):
            return x.shape, x.dtype, x.tobytes()
        if isinstance(x, tuple | list):
            return tuple(map(frozen, x))
        if isinstance(x, range):  # ranges compare by their elements
            return x.start, x.stop, x.step
        return repr(x) if isinstance(x, float) else x

    number = {value: i for i, value in enumerate(values_of(graph))}.__getitem__
    return (
        tuple((type_of(x), graph.strides.get(x)) for x in graph.inputs),
        tuple(
            (node.op, tuple(map(number, node.inputs)), frozen(list(node.params.items())))
            for node in graph.nodes
        ),
        tuple(map(number, graph.outputs)),
        frozenset((number(target), number(value)) for target, value in graph.writes.items()),
    )


@final
class Programs:
    """The executables of one captured function, for as long as a recording uses them."""

    def __init__(self) -> None:
        self._compiled: weakref.WeakValueDictionary[Hashable, Executable]
        self._compiled = weakref.WeakValueDictionary()

    def compile(self, graph: Graph, backend: Backend) -> Executable:
        key = (backend, fingerprint(graph))
        executable = self._compiled.get(key)
        if executable is None:
            executable = self._compiled[key] = backend.compile(graph)
        return executable
