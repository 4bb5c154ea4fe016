"""From the graph for one sample to the graph for a batch of them.

A value that differs from sample to sample gets a new first dimension, and all others stay as they
are. A primitive follows its `batch` rule, or else its expansion does.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, final

from treadle.ir.dtypes import DType
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.linear import contraction, linear_operands
from treadle.ir.op import Batch, Batching, Params
from treadle.ir.primitives.batches import aligned, for_each
from treadle.ir.primitives.creation import full
from treadle.ir.primitives.pointwise import Elementwise, as_dtype
from treadle.ir.primitives.reductions import Reduction, Running, total
from treadle.ir.spans import whole
from treadle.ir.types import Shape, TensorType

_BY_KIND: dict[type, Batching] = {Elementwise: "broadcasts", Reduction: "stacks", Running: "stacks"}


class Output(enum.Enum):
    """What becomes of an output of each sample."""

    STACKED = enum.auto()
    SUMMED = enum.auto()
    #: It depends on no sample, and stays as it is.
    SHARED = enum.auto()


class NoBatchingRuleError(NotImplementedError):
    """A primitive cannot take a batch."""

    def __init__(self, node: Node) -> None:
        line = f" ({node.source.file}:{node.source.line})" if node.source else ""
        super().__init__(
            f"vmap: {node.op} has no rule for a batch{line}. Call it outside of vmap, or on "
            "tensors that all samples share."
        )


def batched(graph: Graph, size: int, inputs: Sequence[bool], outputs: Sequence[Output]) -> Graph:
    """`graph`, which has no writes, for `size` samples of the inputs that `inputs` marks."""
    work = _Batching(graph, size, inputs)
    sums = work.sums(graph, [x for i, x in enumerate(graph.outputs) if outputs[i] is Output.SUMMED])
    for x, kind in zip(graph.outputs, outputs, strict=True):
        if kind is Output.SHARED:
            result = work.copies[x]
        elif size == 0:
            result = work.zeros((0, *x.shape) if kind is Output.STACKED else x.shape, x.dtype)
        else:
            result = work.stacked(x) if kind is Output.STACKED else sums[x]
        work.graph.outputs.append(result)
    return work.graph


def varying_outputs(graph: Graph, inputs: Sequence[bool]) -> list[bool]:
    """For each output of `graph` whether it has a batch, if the marked `inputs` do."""
    work = _Batching(graph, 2, inputs)
    return [x in work.varying for x in graph.outputs]


@final
class _Batching:
    """The nodes of `graph` for a batch, in a new graph that has no outputs yet."""

    def __init__(self, graph: Graph, size: int, inputs: Sequence[bool]) -> None:
        self.size = size
        self.graph = Graph()
        pairs = list(zip(graph.inputs, inputs, strict=True))
        #: The values of `graph` that differ among the samples.
        self.varying = {x for x, varies in pairs if varies}
        self.copies = {
            x: self.graph.add_input(TensorType((size,) * varies + x.shape, x.dtype))
            for x, varies in pairs
        }
        if size == 0:  # a blank sample stands in, so that no rule has to think of an empty batch
            self.size = 1
            self.copies |= {x: self.zeros((1, *x.shape), x.dtype) for x, varies in pairs if varies}
        self.add(node for node in graph.nodes if size != 0 or not node.has_effect)

    def zeros(self, shape: Shape, dtype: DType) -> Value:
        return self.graph.add(full, (), {"shape": shape, "dtype": dtype, "value": 0})[0]

    def add(self, nodes: Iterable[Node]) -> None:
        self.graph.add_copies(nodes, self.copies, self._results)

    def stacked(self, x: Value) -> Value:
        return for_each(Batch(self.size, (x in self.varying,)), [self.copies[x]])[0]

    def _results(self, node: Node, operands: list[Value]) -> Sequence[Value] | None:
        op, batch = node.op, Batch(self.size, tuple([x in self.varying for x in node.inputs]))
        if True not in batch.has:
            return None
        rule = op.batch or _BY_KIND.get(type(op))
        results = rule(batch, *operands, **node.params) if callable(rule) else rule
        if results == "stacks":
            results = op(*for_each(batch, operands), **_shifted(node.params, self.size))
        elif results == "broadcasts":
            results = _broadcast(node, batch, operands)
        elif results is None:
            results = self._expanded(node, batch, operands)
        values: Any = results if op.returns_tuple else (results,)
        pairs = zip(node.outputs, values, strict=True)
        self.varying.update(x for x, y in pairs if len(y.shape) > len(x.shape))
        return list(values)

    def _expanded(self, node: Node, batch: Batch, operands: list[Value]) -> Any:
        if node.op.expand is None:
            raise NoBatchingRuleError(node)
        body = Graph()
        body.source = node.source
        inputs = [body.add_input(x) for x in node.inputs]
        results = node.op.expand(*inputs, **node.params)
        self.copies.update(zip(inputs, operands, strict=True))
        self.varying.update(itertools.compress(inputs, batch.has))
        self.add(body.nodes)
        return [self.copies[x] for x in results] if node.op.returns_tuple else self.copies[results]

    def sums(self, graph: Graph, values: Sequence[Value]) -> dict[Value, Value]:
        """The sums of `values` over the batch.

        Each is taken as early as it can be: the gradient of a shared weight is then one product,
        and never exists for each sample.
        """
        wanted = set(values)
        for node in reversed(graph.nodes):
            if not wanted.isdisjoint(node.outputs) and node.outputs[0] in self.varying:
                summed = linear_operands(node, self.varying) or (contraction(node) or [()])[0]
                wanted.update(node.inputs[i] for i in summed)
        sums: dict[Value, Value] = {}
        for x in (*graph.inputs, *(x for node in graph.nodes for x in node.outputs)):
            if x in wanted:
                self.graph.source = x.node.source if x.node else None
                sums[x] = self._sum(x, sums)
        return sums

    def _sum(self, x: Value, sums: dict[Value, Value]) -> Value:
        node = x.node
        if node is not None and x in self.varying:
            if linear := linear_operands(node, self.varying):
                parts = [
                    (sums if i in linear else self.copies)[y] for i, y in enumerate(node.inputs)
                ]
                return node.op(*parts, **node.params)
            if found := contraction(node):
                summed, contract = found
                parts = [
                    sums[y] if i in summed else self.stacked(y) for i, y in enumerate(node.inputs)
                ]
                return contract(*parts, **node.params)
        if x not in self.varying:
            return self.copies[x] * self.size
        return total(self.copies[x], axes=(0,), keepdim=False)


def _shifted(params: Params, size: int) -> Params:
    """The parameters of a primitive that "stacks", for operands with one more dimension."""
    shifts: dict[str, Any] = {
        "axis": lambda axis: axis + 1,
        "axes": lambda axes: tuple([axis + 1 for axis in axes]),
        "shape": lambda shape: (size, *shape),
        "key": lambda key: (whole(size), *key),
        "walk": lambda walk: walk._replace(axis=walk.axis + 1),
    }
    return {name: shifts[name](x) if name in shifts else x for name, x in params.items()}


def _broadcast(node: Node, batch: Batch, operands: list[Value]) -> Any:
    op, out = node.op, node.outputs[0]
    pairs = zip(operands, batch.has, strict=True)
    operands = [aligned(x, len(out.shape)) if has else x for x, has in pairs]
    if isinstance(op, Elementwise):
        # A float32 number may stand beside 16-bit floats, but a batch of them may not.
        conditions, numbers = operands[: op.conditions], operands[op.conditions :]
        if len({x.dtype for x in numbers}) > 1 and any(
            x.shape and x.dtype is x.dtype.compute for x in numbers
        ):
            wide = [as_dtype(x, x.dtype.compute) for x in numbers]
            return as_dtype(op(*conditions, *wide, **node.params), out.dtype)
    return op(*operands, **node.params)
