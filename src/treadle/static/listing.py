"""A program as text: one line for each input, operation and write."""

from __future__ import annotations

import itertools

from treadle.core.tensor import Tensor
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.primitives.control import region
from treadle.ir.primitives.creation import constant, full
from treadle.ir.types import type_of
from treadle.static.phases import PhasedTrace


def listing(trace: PhasedTrace, named: dict[Tensor, str], startup: bool) -> list[str]:
    """The lines of one phase. Values without a name are numbered."""
    names = {trace.values[x._storage]: name for x, name in named.items() if not x._chain}
    names |= {trace.inputs[x._storage]: name for x, name in named.items() if _is_input(trace, x)}
    unnamed = [value for value in trace.inputs.values() if value not in names]
    names |= {value: f"state_{i}" for i, value in enumerate(unnamed)}
    written = {write.after: write for write in trace.log}
    names |= {after: names[trace.inputs[write.storage]] for after, write in written.items()}

    nodes = trace.nodes(startup=True)
    if not startup:
        early = set(nodes)
        late = [x for node in trace.graph.nodes if node not in early for x in node.outputs]
        nodes = trace.nodes(startup=False, outputs=late)
    read = {x for node in nodes for x in node.inputs}
    read |= {trace.inputs[written[x].storage] for x in read if x in written}

    lines = [
        f"{'feed' if storage.array is None else 'state'} {names[value]}: {type_of(value)}"
        for storage, value in trace.inputs.items()
        if value in read or (storage.array is None and not startup)
    ]
    numbers = itertools.count()
    for node in nodes:
        if node.outputs and node.outputs[0] in written:
            lines.append(f"{names[node.outputs[0]]} <- {names[node.inputs[0]]}")
        elif node.op is full and not node.params["shape"] and node.outputs[0] not in names:
            names[node.outputs[0]] = repr(node.params["value"])
        else:
            names |= {x: f"%{next(numbers)}" for x in node.outputs if x not in names}
            results = ", ".join(f"{names[x]}: {type_of(x)}" for x in node.outputs)
            lines.append(f"{results} = {_call(node, names)}" if results else _call(node, names))
    return lines


def _is_input(trace: PhasedTrace, x: Tensor) -> bool:
    return x._storage in trace.inputs and not x._chain


def _call(node: Node, names: dict[Value, str]) -> str:
    arguments = [names[x] for x in node.inputs]
    if node.op is region:
        return f"{node.params['name']}({', '.join(arguments)})"
    if node.op is not constant:
        arguments += [f"{k}={v!r}" for k, v in node.params.items() if not isinstance(v, Graph)]
    return f"{node.op}({', '.join(arguments)})"
