"""Write the value of a graph, at one point of a stage's axes, as scalar instructions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from treadle.compiler.kernel import Access, Body, Index, Instr
from treadle.compiler.plan import Home
from treadle.ir.dtypes import DType, bool_, int64
from treadle.ir.graph import Node, Source, Value
from treadle.ir.lengths import same, usual
from treadle.ir.primitives.creation import full, iota
from treadle.ir.primitives.indexing import gather
from treadle.ir.primitives.pointwise import Elementwise, cast
from treadle.ir.primitives.views import expand, inverse, permute, reshape, subscript
from treadle.ir.spans import RUNS
from treadle.ir.types import Layout, Shape

#: For each dimension of a value, the position along it, in terms of the axes of the stage.
type Point = tuple[Index, ...]

_ON_BOOLEANS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def operation_name(op: Elementwise, dtype: DType) -> str:
    return _ON_BOOLEANS.get(op.name, op.name) if dtype is bool_ else op.name


class Expression(Body):
    """The body of a stage over `extents`.

    Args:
        find: where a value lies in memory, or None if it is to be computed here.
        house: the same, after giving the value memory if it had none.
    """

    def __init__(
        self, extents: Shape, find: Callable[[Value], Home | None], house: Callable[[Value], Home]
    ) -> None:
        super().__init__()
        self.extents = extents
        self.origin = Index((0,) * len(extents))
        #: The point at which each dimension follows the axis of the same number.
        self.axes: Point = tuple(
            Index(tuple(int(i == axis) for i in range(len(extents))))
            for axis in range(len(extents))
        )
        self.sources: list[Source | None] = []
        self._find, self._house = find, house
        #: For each gather, the strides that it would be read with if it were stored.
        self._as_if_stored: dict[Access, Index] = {}
        self._values: dict[tuple[Value, Point], int] = {}

    def position(self, layout: Layout, point: Point) -> Index:
        strides, offset = self.origin.strides, layout.offset
        for size, step, index in zip(layout.shape, layout.strides, point, strict=True):
            if not same(size, 1):
                strides = tuple([a + step * b for a, b in zip(strides, index.strides, strict=True)])
                offset += step * index.offset
        return Index(strides, offset)

    def access(self, home: Home, point: Point, *, gathered: bool = False) -> Access:
        return Access(home.buffer, self.position(home.layout, point), gathered)

    def memory_order(self) -> list[int]:
        """The axes from the outside in, as the widest load has them that moves along the most.

        One that this load stays put on follows the axis before it.
        """
        loads = [instr.attr for instr in self.instructions if instr.op == "load"]
        loads = [
            load._replace(at=self._as_if_stored[load]) if load.gathered else load for load in loads
        ]
        moving = [axis for axis, extent in enumerate(self.extents) if extent > 1]

        def weight(load: Access) -> tuple[int, int]:
            return sum(not same(load.at.strides[a], 0) for a in moving), load.buffer.dtype.itemsize

        steps, last = [], math.inf
        for stride in max(loads, key=weight).at.strides if loads else self.origin.strides:
            steps.append(last := abs(usual(stride)) or last)
        return sorted(range(len(steps)), key=lambda axis: -steps[axis])

    def home_for(self, x: Value) -> Home:
        """New memory for `x`, whose dimensions are the axes, in their `memory_order`."""
        return Home.in_order(x, self.memory_order())

    def load(self, home: Home, point: Point) -> int:
        return self.add(Instr("load", home.buffer.dtype, (), self.access(home, point)))

    def broadcast(self, x: Value, point: Point) -> int:
        """`x` at the `point` of a shape that it stretches to."""
        trailing = zip(x.shape, point[len(point) - len(x.shape) :], strict=True)
        return self.value(x, tuple([self.origin if n == 1 else index for n, index in trailing]))

    def value(self, x: Value, point: Point) -> int:
        if (x, point) not in self._values:
            home = self._find(x)
            self._values[x, point] = self.load(home, point) if home else self.compute(x, point)
        return self._values[x, point]

    def compute(self, x: Value, point: Point) -> int:
        node = x.node
        assert node is not None
        if node.op is full:
            return self.add(Instr.const(node.params["value"], x.dtype))
        if node.op is iota:
            return self.add(Instr("index", int64, (), point[0]))
        if isinstance(node.op, Elementwise):
            self.sources.append(node.source)
            return self._elementwise(node.op, node, [self.broadcast(y, point) for y in node.inputs])
        if node.op is gather:
            return self._gathered(node, point)
        (operand,) = node.inputs
        if node.op is expand:
            return self.broadcast(operand, point)
        if node.op is reshape and operand.node and operand.node.op is iota:
            return self.add(
                Instr("index", int64, (), self.position(Layout.contiguous(x.shape), point))
            )
        inner = self._point_before_view(node, point)
        return self.load(self._house(x), point) if inner is None else self.value(operand, inner)

    def _gathered(self, node: Node, point: Point) -> int:
        (table, index), (out,) = node.inputs, node.outputs
        self.sources.append(node.source)
        home, row = self._house(table), self.broadcast(index, point)
        access, offset = self.offset_along(home, point, node.params["axis"], row)
        self._as_if_stored[access] = self.position(Layout.contiguous(out.shape), point)
        return self.add(Instr("load", out.dtype, (offset,), access))

    def _elementwise(self, op: Elementwise, node: Node, operands: Sequence[int]) -> int:
        dtype = node.outputs[0].dtype
        if op is cast:
            return self.cast(operands[0], dtype)
        wide = tuple(self.cast(p, self.instructions[p].dtype.compute) for p in operands)
        return self.cast(self.add(Instr(operation_name(op, dtype), dtype.compute, wide)), dtype)

    def weighted_sum(self, weights: Sequence[float], values: Sequence[int]) -> int:
        dtype, total = self.instructions[values[0]].dtype, None
        for weight, term in sorted(zip(weights, values, strict=True), reverse=True):
            if weight and abs(weight) != 1:
                term = self.add(
                    Instr("mul", dtype, (term, self.add(Instr.const(abs(weight), dtype))))
                )
            if weight and total is None:
                total = term if weight > 0 else self.add(Instr("neg", dtype, (term,)))
            elif weight and total is not None:
                total = self.add(Instr("add" if weight > 0 else "sub", dtype, (total, term)))
        assert total is not None
        return total

    def _point_before_view(self, node: Node, point: Point) -> Point | None:
        """The point of the operand that a view shows at `point`; None if that needs a division."""
        if node.op is permute:
            return tuple(point[axis] for axis in inverse(node.params["axes"]))
        if node.op is subscript:
            remaining, inner = iter(point), []
            for part in node.params["key"]:
                if part is not None and not isinstance(part, RUNS):
                    inner.append(Index(self.origin.strides, part))
                    continue
                strides, offset, _ = next(remaining)
                if part is not None:
                    strides = tuple(stride * part.step for stride in strides)
                    inner.append(Index(strides, part.start + offset * part.step))
            return (*inner, *remaining)
        before, after = node.inputs[0].shape, node.outputs[0].shape
        old, new = (tuple([n for n in shape if n > 1]) for shape in (before, after))
        if node.op is not reshape or not same(old, new):
            return None
        moving = (index for n, index in zip(after, point, strict=True) if n > 1)
        return tuple(next(moving) if n > 1 else self.origin for n in before)

    def offset_along(self, home: Home, point: Point, axis: int, index: int) -> tuple[Access, int]:
        """An access to `home` at the start of `axis`, and how far on the clamped `index` leads."""
        offset = index
        steps = ("minimum", home.layout.shape[axis] - 1), ("maximum", 0)
        for op, operand in (*steps, ("mul", home.layout.strides[axis])):
            offset = self.add(Instr(op, int64, (offset, self.add(Instr.const(operand, int64)))))
        start = (*point[:axis], self.origin, *point[axis + 1 :])
        return self.access(home, start, gathered=True), offset
