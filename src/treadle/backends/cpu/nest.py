"""Emit a map or a reduction as a nest of loops, one of which runs over vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.backends.cpu.builder import Carried, VectorLoop
from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.operations import cast, operate
from treadle.backends.cpu.routine import (
    Argument,
    Blocks,
    Cursors,
    Extent,
    Lifter,
    Place,
    Routine,
    Walker,
    is_unit,
)
from treadle.backends.cpu.values import Int, Pointer, Vec
from treadle.compiler.kernel import Instr, Stage, Store, identity
from treadle.ir.dtypes import DType, bool_, float32, float64, int32, int64
from treadle.ir.lengths import divides, most, same, usual

#: Reductions use several vectors at once to hide latency, if the body stays under this size.
_UNROLLED_INSTRUCTIONS = 48


class Nest(NamedTuple):
    """A lifted and scheduled stage: everything that its machine code depends on."""

    extents: tuple[Extent, ...]
    body: tuple[Instr, ...]
    stores: tuple[tuple[Place, Store], ...]
    #: The loops, from the outside in. Those in `reduced` come last.
    order: tuple[int, ...]
    reduced: tuple[int, ...]
    vector_axis: int
    lanes: int
    has_whole_vectors: bool
    has_ragged_end: bool
    has_ldexp: bool

    @property
    def places(self) -> list[Place]:
        loads = (instr.attr for instr in self.body if isinstance(instr.attr, Place))
        return [*loads, *(place for place, _ in self.stores)]


def vector_axis_of(stage: Stage) -> int:
    """The axis along which the fewest accesses have to gather, unless it is very short."""
    if stage.order and stage.order.vectors:
        return stage.reduced[0]
    # A store cannot be turned, as a load can.
    strides = [access.at.strides for access in (*stage.accesses, *(s.access for s in stage.stores))]

    picked = _axes_of_offsets(stage)

    def cost(axis: int) -> float:
        steps = 12 * (axis in picked) + sum(
            0 if same(s[axis], 0) else 1 if is_unit(s[axis]) else 12 for s in strides
        )
        return (1 + steps) / min(usual(stage.extents[axis]), 8)

    axes = stage.kept if stage.order else range(len(stage.extents))
    return min(reversed(axes), key=cost, default=-1)


def _axes_of_offsets(stage: Stage) -> set[int]:
    """Those along which the offset of a gather or a scatter changes."""
    offsets = [instr.args[0] for instr in stage.body if instr.op == "load" and instr.args]
    offsets += [store.offset for store in stage.stores if store.offset is not None]
    axes: set[int] = set()
    seen: set[int] = set()
    while offsets:
        instr = stage.body[position := offsets.pop()]
        seen.add(position)
        offsets += set(instr.args) - seen
        if instr.op in ("load", "index"):
            index = instr.attr.at if instr.op == "load" else instr.attr
            axes.update(axis for axis, stride in enumerate(index.strides) if not same(stride, 0))
    return axes


def lanes_of(stage: Stage, last: int, isa: Isa) -> int:
    """How many elements of the vector axis, `last`, one pass of the body takes."""
    if not stage.extents:
        return 1
    for store in stage.stores:
        collides = store.mode == "scatter" and same(store.access.at.strides[last], 0)
        if collides or (store.mode == "running" and last in stage.reduced):
            return 1
    if stage.order and stage.order.vectors:
        return stage.order.vectors * isa.lanes(stage.order.dtype)
    inner = (*stage.loads, *(s.access for s in stage.stores if s.mode not in ("reduce", "total")))
    doubles = any(a.buffer.dtype.itemsize == 8 and not same(a.at.strides[last], 0) for a in inner)
    lanes, count = isa.lanes(float64 if doubles else float32), stage.block[last]
    for copies in (4, 2):
        fills = divides(copies * lanes, count) or usual(count) >= 8 * copies * lanes
        if stage.reduced and fills and copies * len(stage.body) <= _UNROLLED_INSTRUCTIONS:
            return copies * lanes
    return lanes


def block_ends(stage: Stage, axis: int, lanes: int) -> tuple[bool, bool]:
    """Whether some task has whole vectors along `axis`, and whether some task has a rest."""
    ragged = not all(divides(lanes, size) for size in stage.lengths_along(axis))
    return most(stage.block[axis]) >= lanes, ragged


def schedule_nest(stage: Stage, isa: Isa, lifter: Lifter) -> Nest:
    axis, lanes = lifter.vector_axis, lanes_of(stage, lifter.vector_axis, isa)
    return Nest(
        lifter.extents(),
        lifter.body(),
        lifter.stores(),
        tuple(sorted(range(len(stage.extents)), key=lambda a: (a in stage.reduced, a == axis))),
        stage.reduced,
        axis,
        lanes,
        *(block_ends(stage, axis, lanes) if stage.extents else (True, False)),
        has_ldexp=isa.is_avx512,
    )


def nest_routine(nest: Nest) -> str:
    code = Routine(has_ldexp=nest.has_ldexp)
    whole = Blocks(code, nest.places, nest.extents)
    NestEmitter(code, nest, whole.walker, whole.extents).emit(whole.cursors)
    return code.finish()


class _Scope(NamedTuple):
    """The inside of some loops."""

    depth: int
    cursors: Cursors
    values: dict[int, Vec]
    mask: Vec | None


class NestEmitter:
    """Each instruction is emitted in the outermost loop that has all the axes it depends on."""

    def __init__(self, code: Routine, nest: Nest, walker: Walker, extents: dict[int, Int]) -> None:
        self.code, self.nest, self.walker, self.extents = code, nest, walker, extents
        self.depths: list[int] = []
        for instr in nest.body:
            depths = [self.depths[arg] for arg in instr.args]
            if isinstance(instr.attr, Place):
                depths += [d + 1 for d, a in enumerate(nest.order) if instr.attr.strides[a] != 0]
            self.depths.append(max(depths, default=0))
        self.totals: dict[Place, Carried] = {}
        if nest.order:
            self.vectors = VectorLoop(
                code,
                extents[nest.vector_axis],
                nest.lanes,
                whole=nest.has_whole_vectors,
                ragged=nest.has_ragged_end,
            )

    def emit(self, cursors: Cursors) -> None:
        self._inside(_Scope(0, cursors, {}, None))

    def _inside(self, scope: _Scope) -> None:
        nest = self.nest
        for position, instr in enumerate(nest.body):
            if self.depths[position] == scope.depth:
                scope.values[position] = self._instruction(instr, scope)
        if scope.depth == len(nest.order):
            for place, store in nest.stores:
                self._store(place, store, scope)
        elif nest.reduced and scope.depth == len(nest.order) - len(nest.reduced):
            self._reduce(scope)
        else:
            self._loop(scope)

    def _loop(self, scope: _Scope) -> None:
        axis, carrying = self.nest.order[scope.depth], list(self.totals.values())

        def body(start: Int, mask: Vec | None) -> None:
            cursors = self.walker.advance(scope.cursors, axis, start)
            self._inside(_Scope(scope.depth + 1, cursors, dict(scope.values), mask))

        if axis == self.nest.vector_axis:
            self.vectors.run(body, carrying)
        else:
            with self.code.loop(self.extents[axis], 1, carrying) as index:
                body(index, scope.mask)

    def _instruction(self, instr: Instr, scope: _Scope) -> Vec:
        operands = [scope.values[arg] for arg in instr.args]
        if instr.op == "const" and isinstance(instr.attr, Argument):
            return _from_bits(self.code.const(self.code.number(instr.attr), int64), instr.dtype)
        if instr.op == "const":
            is_half = instr.dtype.compute is not instr.dtype
            return self.code.const(instr.attr if is_half else instr.number, instr.dtype)
        if instr.op == "index":
            across = self._across_lanes(instr.attr)
            return scope.cursors[instr.attr] + (0 if across is None else across)
        if instr.op == "load":
            return self._load(instr.attr, scope, *operands)
        if instr.op == "cast":
            return cast(operands[0], instr.dtype)
        return operate(instr.op, *operands)

    # Memory

    def _across_lanes(self, place: Place) -> Vec | None:
        """How far each lane is from the first; None if all are in one place."""
        nest = self.nest
        if nest.lanes == 1 or place.strides[nest.vector_axis] == 0:
            return None
        return self.code.vector(range(nest.lanes), int64) * self.walker.stride(
            place, nest.vector_axis
        )

    def _address(
        self, place: Place, scope: _Scope, offset: Vec | None
    ) -> tuple[Pointer, int, Vec | None]:
        """The pointer, the number of lanes, and their offsets unless they lie in a row."""
        pointer, lanes = scope.cursors[place], self.nest.lanes
        if offset is not None and offset.lanes > 1:
            across = self._across_lanes(place)
            return pointer, lanes, offset if across is None else offset + across
        if offset is not None:
            pointer += offset
        if lanes > 1 and place.strides[self.nest.vector_axis] == 1:
            return pointer, lanes, None
        across = self._across_lanes(place)
        return pointer, 1 if across is None else lanes, across

    def _load(self, place: Place, scope: _Scope, offset: Vec | None = None) -> Vec:
        lanes = self.nest.lanes
        if offset is None and lanes > 1 and place.strides[self.nest.vector_axis] == -1:
            mask = None if scope.mask is None else _reversed(scope.mask)
            return _reversed((scope.cursors[place] + (1 - lanes)).load(lanes, mask))
        pointer, lanes, offsets = self._address(place, scope, offset)
        return pointer.load(lanes, scope.mask if lanes > 1 else None, offsets)

    def _put(self, place: Place, value: Vec, scope: _Scope, offset: Vec | None = None) -> None:
        pointer, lanes, offsets = self._address(place, scope, offset)
        value = cast(value, pointer.dtype).splat(lanes)
        pointer.store(value, scope.mask if lanes > 1 else None, offsets)

    def _store(self, place: Place, store: Store, scope: _Scope) -> None:
        value = scope.values[store.value]
        offset = None if store.offset is None else scope.values[store.offset]
        if store.combine and store.mode == "scatter":
            # In the other order, LLVM turns a maximum into a masked store, which is far slower.
            value = operate(store.combine, value, self._load(place, scope, offset))
        elif store.combine:
            total = self.totals[place]
            value = operate(store.combine, total.value, cast(value, total.value.dtype))
            if scope.mask is not None and self.nest.vector_axis in self.nest.reduced:
                value = scope.mask.select(value, total.value)
            total.value = value
        if store.mode not in ("reduce", "total"):
            self._put(place, value, scope, offset)

    # Reductions

    def _reduce(self, scope: _Scope) -> None:
        folds = [(place, store) for place, store in self.nest.stores if store.combine]
        for place, store in folds:
            assert store.combine
            dtype = self.nest.body[store.value].dtype
            start = self.code.const(identity(store.combine, dtype), dtype)
            self.totals[place] = Carried(start.splat(self.nest.lanes))
        self._loop(scope)
        for place, store in folds:
            total = self.totals.pop(place).value
            if not store.combine or store.mode == "running":
                continue
            if self.nest.vector_axis in self.nest.reduced:
                total = _fold_lanes(store.combine, total)
            if store.mode == "total":
                with_earlier = operate(store.combine, self._load(place, scope), total)
                total = self.code.is_at_first_block().select(total, with_earlier)
            self._put(place, total, scope)


def _from_bits(word: Vec, dtype: DType) -> Vec:
    if dtype is float32:
        return word.convert("trunc", int32).convert("bitcast", dtype)
    if dtype.itemsize == 8:
        return word.convert("bitcast", dtype)
    return word.ne(0) if dtype is bool_ else word.convert("trunc", dtype)


def _reversed(x: Vec) -> Vec:
    return x.shuffle(x, range(x.lanes)[::-1])


def _fold_lanes(combine: str, x: Vec) -> Vec:
    while x.lanes > 1:
        halves: Sequence[range] = (range(x.lanes // 2), range(x.lanes // 2, x.lanes))
        x = operate(combine, *(x.shuffle(x, half) for half in halves))
    return x
