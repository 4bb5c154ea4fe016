"""Emit a map or a reduction as a nest of loops, one of which runs over vectors."""

from __future__ import annotations

from typing import NamedTuple

from treadle.backends.cpu.builder import VectorLoop
from treadle.backends.cpu.folds import Total, rounded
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
from treadle.compiler.kernel import FOLDING, Instr, Stage, Store
from treadle.ir.dtypes import DType, bool_, float32, float64, int32, int64
from treadle.ir.lengths import divides, most, same, usual
from treadle.ir.rounding import ceil_div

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
    inner = (*stage.loads, *(s.access for s in stage.stores if s.mode not in FOLDING))
    doubles = any(a.buffer.dtype.itemsize == 8 and not same(a.at.strides[last], 0) for a in inner)
    lanes, count = isa.lanes(float64 if doubles else float32), stage.block[last]
    registers = sum(
        ceil_div(lanes, isa.lanes(stage.body[store.value].dtype)) * (1 + store.compensated)
        for store in stage.stores
        if store.combine
    )
    for copies in (4, 2):
        fills = divides(copies * lanes, count) or usual(count) >= 8 * copies * lanes
        fits = copies * len(stage.body) <= _UNROLLED_INSTRUCTIONS
        if stage.reduced and fills and fits and copies * registers <= isa.registers // 2:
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
        self.totals: dict[Place, Total] = {}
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
        axis = self.nest.order[scope.depth]
        carrying = [carried for total in self.totals.values() for carried in total.carried]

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
            across = self.nest.vector_axis in self.nest.reduced
            self.totals[place].add(value, scope.mask if across else None)
            value = self.totals[place].words[0]
        if store.mode not in FOLDING:
            self._put(place, value, scope, offset)

    # Reductions

    def _reduce(self, scope: _Scope) -> None:
        nest = self.nest
        for place, store in nest.stores:
            if store.combine:
                dtype = nest.body[store.value].dtype
                self.totals[place] = Total(self.code, store, dtype, nest.lanes)
        self._loop(scope)
        for position, (place, store) in enumerate(nest.stores):
            if store.mode in ("reduce", "total"):
                following = nest.stores[position + 1 : position + 2]
                rest = [other for other, its in following if its.mode == "rest"]
                self._finish(self.totals[place], [place, *rest], store, scope)
        self.totals.clear()

    def _finish(self, total: Total, places: list[Place], store: Store, scope: _Scope) -> None:
        words = total.across_lanes() if self.nest.vector_axis in self.nest.reduced else total.words
        if store.mode == "total":
            joined = total.joined([self._load(place, scope) for place in places], words)
            words = list(map(self.code.is_at_first_block().select, words, joined))
        for place, word in zip(places, rounded(words), strict=False):
            self._put(place, word, scope)


def _from_bits(word: Vec, dtype: DType) -> Vec:
    if dtype is float32:
        return word.convert("trunc", int32).convert("bitcast", dtype)
    if dtype.itemsize == 8:
        return word.convert("bitcast", dtype)
    return word.ne(0) if dtype is bool_ else word.convert("trunc", dtype)


def _reversed(x: Vec) -> Vec:
    return x.shuffle(x, range(x.lanes)[::-1])
