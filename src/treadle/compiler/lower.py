"""Turn a simplified graph into stages: one for each value that gets memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.compiler.axes import canonical
from treadle.compiler.expression import Expression, Point, operation_name
from treadle.compiler.kernel import Buffer, Instr, Order, Stage, Store
from treadle.compiler.plan import Command, Gate, Home, HostCall, Loop, Plan, Slice
from treadle.compiler.residence import UPDATES, Residence
from treadle.compiler.sums import line_of, order_of_fold, parts_of
from treadle.compiler.windows import in_order
from treadle.compiler.winograd import Matrix, mix
from treadle.ir.dtypes import float64, uint8
from treadle.ir.graph import Graph, Node, Source, Value
from treadle.ir.lengths import is_counted, least, most, same, usual, varies
from treadle.ir.primitives.control import check, opaque, region
from treadle.ir.primitives.creation import constant, full, iota, table
from treadle.ir.primitives.indexing import Combining, gather
from treadle.ir.primitives.pointwise import Elementwise, bit_or
from treadle.ir.primitives.products import matmul, terms
from treadle.ir.primitives.reductions import Reduction, Running, kept
from treadle.ir.primitives.scan import scan
from treadle.ir.primitives.views import (
    Key,
    View,
    concat,
    overwrite,
    permute,
    pieces,
    reshape,
    subscript,
)
from treadle.ir.spans import RUNS, count_of, span, whole
from treadle.ir.types import Layout, Shape, TensorType, contiguous_strides, type_of

#: What a pooling window leaves over at the end of a dimension.
_THIN = 3


def lower(graph: Graph, plan_body: Callable[[Graph], Plan], fixes_sums: bool) -> Plan:
    """`plan_body` compiles the body of a loop. For `fixes_sums`, see `Target`."""
    checks = [node for node in graph.nodes if node.op is check]
    failed = functools.reduce(bit_or, (node.inputs[0] for node in checks)) if checks else None
    lowering = _Lowering(graph, plan_body, fixes_sums)
    for node in graph.nodes:
        if node.op is not check:
            lowering.lower(node)
    for x in graph.outputs:
        lowering.give_to_caller(x)
    gate = failed and Gate(
        lowering.copy(failed),
        [HostCall(node, list(map(lowering.house, node.inputs)), []) for node in checks],
    )
    lowering.commit(graph.writes)
    plan = lowering.plan
    if gate:
        plan.steps = _around(gate, plan.steps)
    return plan


def _around(gate: Gate, steps: list[Command]) -> list[Command]:
    """Put after the gate every step that can wait, so that it may fuse with the write it feeds."""
    needed, overwritten = set(gate.reads), set[Buffer]()
    before: list[Command] = []
    after: list[Command] = []
    for step in reversed(steps):
        wanted = any(buffer in needed or buffer.space == "output" for buffer in step.writes)
        if wanted or isinstance(step, HostCall) or not overwritten.isdisjoint(step.reads):
            needed.update(step.reads, step.writes)
            overwritten.update(step.writes)
            before.append(step)
        else:
            after.append(step)
    return [*before[::-1], gate, *after[::-1]]


def _updates_between(old: Value, new: Value) -> list[Node]:
    """The updates of parts that lead from `old` to `new`; none if anything else does."""
    nodes = []
    while new.node and new.node.op in UPDATES:
        nodes.append(new.node)
        new = new.node.inputs[0]
    return nodes[::-1] if new is old else []


class _Lowering:
    def __init__(self, graph: Graph, plan_body: Callable[[Graph], Plan], fixes_sums: bool) -> None:
        self.plan = Plan()
        self.plan_body, self.fixes_sums = plan_body, fixes_sums
        self.fences = 0
        #: The line that a stage is credited to if it computes nothing, but only copies or fills.
        self.source: Source | None = None
        self.residence = Residence(graph)
        self.homes: dict[Value, Home] = {}
        #: For each buffer of the arena, the one value that may hand it on.
        self.owners: dict[Buffer, Value] = {}
        for place, x in enumerate(graph.inputs):
            layout = Layout(x.shape, graph.strides.get(x) or contiguous_strides(x.shape))
            self.homes[x] = Home(Buffer(x.dtype, x.size, "input", place, x in graph.writes), layout)

    # Where values lie

    def find(self, x: Value) -> Home | None:
        """The home of `x`, which may be that of a value that it is a view of."""
        if x not in self.homes and x.node and isinstance(x.node.op, View):
            base = self.find(x.node.inputs[0])
            if base and (layout := x.node.op.layout(base.layout, **x.node.params)):
                self.homes[x] = Home(base.buffer, layout)
        return self.homes.get(x)

    def house(self, x: Value) -> Home:
        """The home of `x`, which is computed into memory now if it has none."""
        if home := self.find(x):
            return home
        assert x.node is not None
        if not isinstance(x.node.op, View):
            return self.settle(x, self.store(x))
        (operand,) = x.node.inputs
        self.house(operand)
        if home := self.find(x):
            return home
        # A reshape that the strides of its operand cannot express. If that is only for the gaps
        # between its rows, keep the layout that a length without gaps would give.
        source = self.house(operand).layout
        order = sorted(range(len(source.shape)), key=lambda a: -abs(usual(source.strides[a])))
        dense = Home.in_order(operand, order)
        if not source.repeats and (layout := x.node.op.layout(dense.layout, **x.node.params)):
            return self.settle(x, Home(self.copy(operand, dense).buffer, layout))
        return self.settle(x, Home(self.copy(operand).buffer, Layout.contiguous(x.shape)))

    def settle(self, x: Value, home: Home) -> Home:
        self.homes[x] = home
        self.owners[home.buffer] = x
        return home

    def copy(self, x: Value, home: Home | None = None) -> Home:
        """Compute `x` into `home`, by default a new and contiguous one."""
        home = home or Home.new(x.shape, x.dtype)
        if x.size:
            body = self.expression(x.shape)
            value = body.value(x, body.axes)
            self.emit(body, Store(body.access(home, body.axes), value))
        return home

    def store(self, x: Value) -> Home:
        """Compute `x` into a new home that is laid out like what it is computed from."""
        if not x.size:
            return Home.new(x.shape, x.dtype)
        body = self.expression(x.shape)
        value = body.value(x, body.axes)
        home = body.home_for(x)
        self.emit(body, Store(body.access(home, body.axes), value))
        return home

    def expression(self, extents: Shape, node: Node | None = None) -> Expression:
        body = Expression(extents, self.find, self.house)
        if node:
            body.sources.append(node.source)
        return body

    def emit(self, body: Expression, *stores: Store, **fields: Any) -> Stage:
        sources = tuple(dict.fromkeys(filter(None, body.sources or [self.source])))
        stage = Stage(
            body.extents,
            tuple(body.instructions),
            stores,
            fences=self.fences,
            sources=sources,
            **fields,
        )
        self.plan.steps.append(stage := canonical(stage))
        return stage

    # What leaves the graph

    def give_to_caller(self, x: Value) -> None:
        home = self.find(x)
        is_all = home and home.layout.is_contiguous and most(home.buffer.size - x.size) == 0
        if not (home and is_all and home.buffer.space == "arena"):
            home = self.copy(x)
        home.buffer.space, home.buffer.place = "output", len(self.plan.outputs)
        self.plan.outputs.append(type_of(x))

    def commit(self, writes: dict[Value, Value]) -> None:
        """Compute all that is new before storing any, since one may be made from another's old."""
        homes = {target: self.homes[target] for target in writes if target.size}
        updates = {target: _updates_between(target, writes[target]) for target in homes}
        for target, nodes in updates.items():
            for x in [x for node in nodes for x in node.inputs[1:]] or [writes[target]]:
                home = self.find(x)
                if home is None or home.buffer.space == "input":
                    self.homes[x] = self.copy(x)
        for target, nodes in updates.items():
            for node in nodes:
                self.update(node, homes[target])
            if not nodes:
                self.copy(writes[target], homes[target])

    # One method for each kind of node

    def lower(self, node: Node) -> None:
        op, self.source = node.op, node.source
        if isinstance(op, Elementwise | View) or op in (full, iota):
            (out,) = node.outputs
            if self._ends_the_graph(out):
                self.settle(out, self.copy(out))
            elif out in self.residence.stored:
                self.settle(out, self.store(out))
        elif op is gather:
            if (out := node.outputs[0]) in self.residence.stored:
                self.settle(out, self.copy(out))
        elif op is opaque:
            self.homes[node.outputs[0]] = self.house(node.inputs[0])
            self.fences += 1
        elif op is in_order:
            (x,), (out,) = node.inputs, node.outputs
            home = self.find(x)
            self.homes[out] = home if home and home.layout.is_contiguous else self.copy(x)
        elif op is scan and (loop := self.scan(node, **node.params)):
            self.plan.steps.append(loop)
        elif method := _METHODS.get(op) or _METHODS.get(type(op)):
            self.settle(node.outputs[0], method(self, node, *node.inputs, **node.params))
        else:
            operands = list(map(self.house, node.inputs))
            results = [self.settle(x, Home.new(x.shape, x.dtype)) for x in node.outputs]
            self.plan.steps.append(HostCall(node, operands, results))

    def _ends_the_graph(self, x: Value) -> bool:
        """Such a value is computed where it stands, so that its operands can die there."""
        assert x.node is not None
        return isinstance(x.node.op, Elementwise) and None in self.residence.users[x]

    def table(self, node: Node, **params: Any) -> Home:
        waits = varies(*params["arguments"], *params["shape"])
        return self._constant(node, params if waits else table.reference(np, **params))

    def constant(self, node: Node, *, array: Any) -> Home:
        return self._constant(node, array.copy(order="C"))

    def _constant(self, node: Node, contents: Any) -> Home:
        (out,) = node.outputs
        buffer = Buffer(out.dtype, out.size, "constant", len(self.plan.constants))
        self.plan.constants.append(contents)
        return Home(buffer, Layout.contiguous(out.shape))

    def fold(self, node: Node, x: Value, *, axes: Shape = (), axis: int | None = None) -> Home:
        assert isinstance(node.op, Reduction | Running)
        body = self.expression(x.shape, node)
        value = body.cast(body.value(x, body.axes), x.dtype.compute)
        home = body.home_for(node.outputs[0])
        access, combine = body.access(home, body.axes), operation_name(node.op.combine, x.dtype)
        if axis is None:
            order, compensated = None, False
            if self.fixes_sums and x.dtype.is_floating_point and combine in ("add", "mul"):
                in_memory = [a for a in body.memory_order() if x.shape[a] > 1]
                order = order_of_fold(x.shape, axes, in_memory[-1], x.dtype.compute)
                if not order and (line := line_of(x.shape, axes, in_memory)) is not None:
                    body, value = self._lines_folded(body, value, line, combine, node)
                    access = body.access(home, body.axes)
                value = value if order else body.cast(value, float64)
                compensated = not order and x.dtype is float64 and combine == "add"
            store = Store(access, value, "reduce", combine, compensated=compensated)
            self.emit(body, store, reduced=axes, order=order)
        else:
            value = body.cast(value, float64) if x.dtype.is_floating_point else value
            self.emit(body, Store(access, value, "running", combine), reduced=(axis,))
        return home

    def _lines_folded(
        self, body: Expression, value: int, axis: int, combine: str, node: Node
    ) -> tuple[Expression, int]:
        """Fold `value` along `axis` in a stage of its own, and load that in a new body."""
        dtype = body.instructions[value].dtype
        lines = Home.in_order(TensorType(kept(body.extents, (axis,)), dtype), body.memory_order())
        store = Store(body.access(lines, body.axes), value, "reduce", combine)
        self.emit(body, store, reduced=(axis,), order=Order(0, dtype))
        rest = self.expression(lines.layout.shape, node)
        return rest, rest.load(lines, rest.axes)

    def matmul(self, node: Node, x: Value, y: Value, *, spec: str) -> Home:
        (out,) = node.outputs
        left, right, result = terms(spec)
        sizes = dict(zip(left + right, x.shape + y.shape, strict=True))
        labels = result + "".join(label for label in left if label not in result)
        body = self.expression(tuple(sizes[label] for label in labels), node)
        axes = dict(zip(labels, body.axes, strict=True))

        def factor(operand: Value, own: str, other: str) -> Any:
            home = self.house(operand)
            strides = zip(own, home.layout.strides, strict=True)
            # Back ends tell the rows from the columns by which factor moves along them.
            if any(not stride and sizes[i] > 1 and i not in other for i, stride in strides):
                home = self.copy(operand)
            return body.access(home, tuple(axes[label] for label in own))

        home = self._home_for_its_user(out)
        value = body.cast(body.add(Instr("product", out.dtype.compute)), out.dtype)
        reduced = tuple(a for a in range(len(result), len(labels)) if body.extents[a] > 1)
        factors = factor(x, left, right), factor(y, right, left)
        store = Store(body.access(home, body.axes[: len(result)]), value)
        stage = self.emit(body, store, reduced=reduced, factors=factors)
        if self.fixes_sums:
            steps = [[abs(usual(n)) for n in access.at.strides] for access in factors]
            outermost = max(reduced, key=lambda axis: steps[0][axis] or steps[1][axis])
            parts = parts_of(stage, body.extents[outermost])
            self.plan.steps[-1] = replace(stage, order=Order(0, out.dtype.compute), parts=parts)
        return home

    def _home_for_its_user(self, x: Value) -> Home:
        """A product can be stored in any order at no cost, so use the one that it is wanted in."""
        user, *others = self.residence.users[x]
        if others or user is None or user.op is not permute:
            return Home.new(x.shape, x.dtype)
        return Home.in_order(x, user.params["axes"])

    def mix(self, node: Node, x: Value, *, matrix: Matrix, axes: Shape, use: str = "") -> Home:
        (out,) = node.outputs
        home = Home.new(out.shape, out.dtype)
        body = self.expression(tuple(1 if a in axes else n for a, n in enumerate(x.shape)), node)

        def point(place: Shape) -> Point:
            fixed = {
                axis: body.origin._replace(offset=i) for axis, i in zip(axes, place, strict=True)
            }
            return tuple(fixed.get(axis, index) for axis, index in enumerate(body.axes))

        places = itertools.product(range(len(matrix[0])), repeat=len(axes))
        source = self.house(x)
        values = {place: body.load(source, point(place)) for place in places}
        for _ in axes:  # each round sums over the first index, and puts the new one last
            mixed: dict[Shape, int] = {}
            for rest in dict.fromkeys(place[1:] for place in values):
                line = [values[j, *rest] for j in range(len(matrix[0]))]
                mixed |= {(*rest, i): body.weighted_sum(row, line) for i, row in enumerate(matrix)}
            values = mixed
        self.emit(body, *(Store(body.access(home, point(at)), v) for at, v in values.items()))
        return home

    def updated(self, node: Node, x: Value, *_: Value, **params: Any) -> Home:
        home = self.find(x)
        ours = home and home.buffer.space == "arena" and self.owners.get(home.buffer) is x
        if not (home and ours and x in self.residence.expendable):
            home = self._home_like_its_part(node)
            if not (home and self._fill_margins(x, home, node.params["key"])):
                home = self.copy(x, home)
        self.update(node, home)
        return home

    def _fill_margins(self, blank: Value, home: Home, key: Key) -> bool:
        """Fill just the ends that a part leaves of dimensions that vary, if they are thin."""
        slabs = []
        for axis, (size, run) in enumerate(zip(blank.shape, key, strict=False)):
            if not isinstance(run, RUNS) or not same((run.start, run.step), (0, 1)):
                return False
            if not 0 <= (margin := most(size - count_of(run))) <= min(_THIN, least(size)):
                return False
            if margin:
                slabs.append((*map(whole, blank.shape[:axis]), span(size - margin, margin)))
        if not varies(blank.size) or is_counted(blank.size):
            return False
        for slab in slabs:
            part = home.seen(subscript, key=slab)
            body = self.expression(part.layout.shape)
            self.emit(body, Store(body.access(part, body.axes), body.value(blank, body.axes)))
        return True

    def _home_like_its_part(self, node: Node) -> Home | None:
        """What is padded keeps its layout."""
        (x, part, *_), (out,) = node.inputs, node.outputs
        pads = (
            node.op is overwrite
            and x.node
            and x.node.op is full
            and len(x.shape) == len(part.shape)
        )
        if not pads or any(user and user.op is in_order for user in self.residence.users[out]):
            return None
        body = self.expression(part.shape)
        body.value(part, body.axes)
        return body.home_for(out)

    def update(self, node: Node, home: Home) -> None:
        """Carry out an overwrite or a scatter in `home`, which holds its first operand."""
        if node.op is overwrite:
            self.copy(node.inputs[1], home.seen(subscript, **node.params))
            return
        op, (_, index, source), axis = node.op, node.inputs, node.params["axis"]
        combine = operation_name(op.combine, source.dtype) if isinstance(op, Combining) else None
        rows = self._rows_before_reshape(source, index) if combine and axis == 0 else None
        body = self.expression((rows or source).shape, node)
        if rows:
            leading = rows.shape[:-1]
            place = body.load(self.house(index).seen(reshape, shape=leading), body.axes[:-1])
            access, offset = body.offset_along(home, (body.origin, body.axes[-1]), axis, place)
        else:
            place = body.broadcast(index, body.axes)
            access, offset = body.offset_along(home, body.axes, axis, place)
        value = body.value(rows or source, body.axes)
        self.emit(body, Store(access, value, "scatter", combine, offset))

    def _rows_before_reshape(self, source: Value, index: Value) -> Value | None:
        """What `source` flattens into rows, if that would take a copy, as of a broadcast."""
        if not source.node or source.node.op is not reshape or self.find(source):
            return None
        (rows,) = source.node.inputs
        by_rows = same((index.shape, rows.shape[-1:]), ((source.shape[0], 1), source.shape[1:]))
        return rows if by_rows and self.house(index).layout.is_contiguous else None

    def concat(self, node: Node, *parts: Value, axis: int) -> Home:
        (out,) = node.outputs
        home = Home.new(out.shape, out.dtype)
        cuts = pieces(out.shape, axis, [part.shape[axis] for part in parts])
        for part, cut in zip(parts, cuts, strict=True):
            self.copy(part, home.seen(subscript, **cut))
        return home

    def scan(
        self, node: Node, *, body: Graph, carries: int, sequences: int, reverse: bool
    ) -> Loop | None:
        """None if the body calls the host, in which case all of the scan runs there."""
        turns = node.inputs[carries].shape[0]
        homes = [*map(self.copy, node.inputs[:carries]), *map(self.house, node.inputs[carries:])]
        stacked = [Home.new(y.shape, y.dtype) for y in node.outputs[carries:]]

        def sliced(home: Home) -> Slice:
            _, (step, *_), start = home.layout
            last = start + (turns - 1) * step
            return Slice(home.buffer, last, -step) if reverse else Slice(home.buffer, start, step)

        turn, inputs = Graph(), []
        for i, (x, home) in enumerate(zip(body.inputs, homes, strict=True)):
            moves = carries <= i < carries + sequences
            turn.add_input(x, home.layout.strides[moves:])
            inputs.append(sliced(home) if moves else Slice(home.buffer, home.layout.offset))
        turn.source = node.source
        results = turn.add(region, turn.inputs, {"name": "turn", "body": body})
        turn.writes = dict(zip(turn.inputs, results[:carries], strict=False))
        turn.outputs = list(results[carries:])
        plan = self.plan_body(turn)
        if any(isinstance(step, HostCall | Gate) for step in plan.steps):
            return None
        for x, home in zip(node.outputs, homes[:carries] + stacked, strict=True):
            self.settle(x, home)
        arena = Buffer(uint8, plan.arena_bytes)
        return Loop(plan, turns, inputs, list(map(sliced, stacked)), carries, arena)


_METHODS: dict[Any, Any] = {
    constant: _Lowering.constant,
    table: _Lowering.table,
    Reduction: _Lowering.fold,
    Running: _Lowering.fold,
    matmul: _Lowering.matmul,
    mix: _Lowering.mix,
    **dict.fromkeys(UPDATES, _Lowering.updated),
    concat: _Lowering.concat,
}
