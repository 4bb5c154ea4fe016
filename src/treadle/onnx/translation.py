"""From a graph to ONNX's operators: by a rule where one fits, and else through an expansion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.core.errors import CaptureError
from treadle.core.fused import origins
from treadle.ir.graph import Graph, Node, Source, Value
from treadle.ir.op import Op
from treadle.ir.primitives.control import region
from treadle.ir.subgraphs import ancestry
from treadle.onnx.builder import Builder, Input, Unsupported, Wire, element_type

#: `(builder, *operands, **params)` gives the result, or a list of the first few. It gives None for
#: operands that its operator does not take. A composite's missing operands are None.
type Rule = Callable[..., Input | list[Input]]

#: By primitive, or by the `Fused` function that a region stands for; each with its first opset.
RULES: dict[Any, tuple[Rule, int]] = {}
#: In place of those that the compiler uses, or where it has kernels and ONNX has no operator.
EXPANSIONS: dict[Op, Callable[..., Any]] = {}


def rule(*operations: Any, since: int = 0) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update({getattr(op, "body", op): (function, since) for op in operations})
        return function

    return register


def translate(
    b: Builder, graph: Graph, inputs: Sequence[Wire], wanted: Sequence[bool] | None = None
) -> list[Any]:
    """The outputs of `graph`. If only some are `wanted`, it is inside the node being translated."""
    outputs = [x for i, x in enumerate(graph.outputs) if wanted is None or wanted[i]]
    live = ancestry(outputs, [node for node in graph.nodes if node.has_effect]).nodes
    used = {*outputs, *(x for node in live for x in node.inputs)}
    wires: dict[Value, Wire] = dict(zip(graph.inputs, inputs, strict=True))
    for node in (node for node in graph.nodes if node in live):
        if wanted is None:
            b.source = node.source
        operands = [wires[x] for x in node.inputs]
        try:
            results = _node(b, node, operands, [x in used for x in node.outputs])
        except Unsupported as error:
            if wanted is not None:
                raise
            raise refusal(error, node.source) from None
        wires.update((x, wire) for x, wire in zip(node.outputs, results, strict=False) if wire)
    return [wires.get(x) for x in graph.outputs]


def refusal(error: Unsupported, source: Source | None) -> CaptureError:
    return CaptureError.at(
        f"ONNX has no operator for {error}.",
        "Compute this part outside the exported model, or write it in other operations.",
        source,
    )


def _node(b: Builder, node: Node, operands: list[Wire], wanted: list[bool]) -> list[Any]:
    for value in node.outputs:
        element_type(value.dtype)
    found = _by_rule(b, node, operands)
    if found is not None and not any(wanted[len(found) :]):
        return [_wire(b, x, like) for x, like in zip(found, node.outputs, strict=False)]
    return translate(b, _expansion(node), operands, wanted)


def _by_rule(b: Builder, node: Node, operands: Sequence[Wire | None]) -> list[Input] | None:
    key: Any = node.op
    params = node.params
    if node.op is region and (origin := origins.get(params["body"])):
        key, params, remaining = origin.function, origin.params, iter(operands)
        operands = [next(remaining) if is_given else None for is_given in origin.given]
    if key not in RULES or b.opset < RULES[key][1]:
        return None
    found = RULES[key][0](b, *operands, **params)
    return found if found is None or isinstance(found, list) else [found]


def _wire(b: Builder, x: Input, like: Value) -> Wire:
    fill = x.fill if isinstance(x, Wire) else None
    return Wire(b.name_of(x), like.shape, like.dtype, fill)


def _expansion(node: Node) -> Graph:
    if node.op is region:
        return node.params["body"]
    expand = EXPANSIONS.get(node.op, node.op.expand)
    if expand is None:
        dtypes = ", ".join(dict.fromkeys(x.dtype.name for x in node.inputs))
        raise Unsupported(f"{node.op} of {dtypes}")
    graph = Graph()
    results = expand(*[graph.add_input(x) for x in node.inputs], **node.params)
    graph.outputs = list(results) if node.op.returns_tuple else [results]
    return graph
