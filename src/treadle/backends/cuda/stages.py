"""Write one tile of a stage: a map, a fold, a scatter or a contraction."""

from __future__ import annotations

from treadle.backends.cuda.attention import Sweep
from treadle.backends.cuda.operations import cast, constant, dot, operate
from treadle.backends.cuda.source import Tile
from treadle.backends.cuda.sweeps import write_sweep
from treadle.backends.cuda.tiling import Tiling, on_tensor_cores
from treadle.compiler.kernel import Instr, Store, identity
from treadle.ir.dtypes import bool_, int32

#: Up to this many in a tile, float32 products are quicker without the tensor cores.
_FEW_PRODUCTS = 32 * 32 * 16
_AS_INTEGERS = {"or": "maximum", "and": "minimum"}


def write_tile(task: Tile, tiling: Tiling, number: str, precision: str) -> None:
    batch, owner, row, column = task.code.digits(number, tiling.counts)
    stage, tile = task.stage, task.at(tiling.batch, batch)
    if isinstance(stage, Sweep):
        write_sweep(tile, stage, tiling, row, precision)
    elif stage.factors:
        product = _contract(tile, tiling, row, column, precision)
        _map(tile.at(tiling.rows, row, 0).at(tiling.columns, column, 1), product)
    elif stage.stores[0].mode == "scatter":
        _scatter(tile, tiling, owner, column)
    elif stage.reduced:
        _fold(tile.at(tiling.rows, row, 0), tiling)
    else:
        _map(tile.at(tiling.rows, row, 0).at(tiling.columns, column, 1))


def _map(tile: Tile, product: str = "") -> dict[int, str]:
    """Compute the body, and carry out the stores that fold nothing."""
    stage = tile.stage
    values = tile.values([store.value for store in stage.stores], product)
    # Triton may have one thread load an element that another one stores.
    if not set(stage.reads).isdisjoint(stage.writes):
        tile.code.barrier()
    for store in stage.stores:
        if store.mode == "set":
            tile.store(store.access, values[store.value], stage.body[store.value].dtype)
    return values


class _Fold:
    """The total of one store so far: for each lane, or if it is a running one, for each row."""

    def __init__(self, rows: Tile, store: Store, lanes: int) -> None:
        assert store.combine is not None
        self.code, self.store = rows.code, store
        self.given = rows.stage.body[store.value].dtype
        self.dtype = int32 if self.given is bool_ else self.given
        self.combine = _AS_INTEGERS.get(store.combine, store.combine)
        self.start = Instr.const(identity(store.combine, self.given), self.dtype)
        shape = [rows.shape[0], lanes if store.mode == "reduce" else 1]
        self.total = self.code.let("total", constant(self.start, str(shape)))

    def add(self, tile: Tile, x: str) -> None:
        x = cast(x, self.given, self.dtype)
        if mask := tile.mask(tile.stage.reduced):
            x = f"tl.where({mask}, {x}, {constant(self.start)})"
        x = self.code.let("v", tile.whole(x))
        if self.store.mode == "running":
            within = self.code.let("v", f"tl.associative_scan({x}, 1, {self.combine})")
            tile.store(self.store.access, self.code.let("v", self._with(within)), self.dtype)
            x = self._across(x)
        self.code(f"{self.total} = {self._with(x)}")

    def finish(self, rows: Tile) -> None:
        if self.store.mode == "reduce":
            rows.store(self.store.access, self._across(self.total), self.dtype)

    def _with(self, x: str) -> str:
        return operate(self.combine, self.dtype, self.total, x)

    def _across(self, x: str) -> str:
        return self.code.let("v", f"tl.reduce({x}, 1, {self.combine})[:, None]")


def _fold(rows: Tile, tiling: Tiling) -> None:
    stores = rows.stage.stores
    folds = [_Fold(rows, store, tiling.depth.size) for store in stores if store.mode != "set"]
    with rows.code.loop(tiling.depth.count) as turn:
        tile = rows.at(tiling.depth, turn, 1)
        values = _map(tile)
        for fold in folds:
            fold.add(tile, values[fold.store.value])
    for fold in folds:
        fold.finish(rows)


def _scatter(batch: Tile, tiling: Tiling, owner: str, column: str) -> None:
    """Each destination has one owner, which takes what goes there in order. Nothing is atomic."""
    code, depth, (store,) = batch.code, tiling.depth, batch.stage.stores
    assert store.offset is not None
    columns = batch.at(tiling.columns, column, 1)
    if tiling.owners == 1:
        with code.loop(depth.total) as turn:
            _put(columns.at(depth, turn), store)
        return
    with code.loop(depth.count) as turn:
        tile = batch.at(depth, turn, 1)
        offset = tile.values([store.offset])[store.offset]
        ours = " & ".join(
            filter(None, [f"(tl.abs({offset}) % {tiling.owners} == {owner})", tile.mask()])
        )
        left = code.let("left", f"tl.where({ours}, {tile.indices[depth.axes[0]]}, {depth.total})")
        first = code.let("first", f"tl.reduce({left}, None, minimum)")
        with code.block(f"while {first} < {depth.total}"):
            _put(columns.at(depth, first), store)
            code(f"{left} = tl.where({left} == {first}, {depth.total}, {left})")
            code(f"{first} = tl.reduce({left}, None, minimum)")


def _put(tile: Tile, store: Store) -> None:
    assert store.offset is not None
    values = tile.values([store.value, store.offset])
    x, offset, dtype = values[store.value], values[store.offset], tile.stage.body[store.value].dtype
    if store.combine:
        old = cast(tile.load(store.access, offset, whole=True), dtype, dtype.compute)
        x = operate(store.combine, dtype.compute, old, cast(x, dtype, dtype.compute))
        x, dtype = tile.code.let("v", x), dtype.compute
        tile.code.barrier()
    tile.store(store.access, x, dtype, offset)
    tile.code.barrier()


def _contract(batch: Tile, tiling: Tiling, row: str, column: str, precision: str) -> str:
    code, stage = batch.code, batch.stage
    given = stage.factors[0].buffer.dtype
    dtype = given.compute
    rows, columns = batch.at(tiling.rows, row, 0), batch.at(tiling.columns, column, 1)
    slices = [tiling.depth.slices] if tiling.depth.slices > 1 else []
    shape = [*slices, tiling.rows.size, tiling.columns.size]
    total = code.let("total", constant(Instr.const(0, dtype), str(shape)))
    with code.loop(tiling.turns) as turn:
        outer, inner = code.digits(turn, [tiling.outer_depth.count, tiling.depth.count])
        left, right = (
            tile.at(tiling.outer_depth, outer).at(tiling.depth, inner, across).load(x, whole=True)
            for tile, across, x in zip((rows, columns), (1, 0), stage.factors, strict=True)
        )
        if on_tensor_cores(stage):
            few = tiling.rows.size * tiling.columns.size * tiling.depth.size <= _FEW_PRODUCTS
            code(f"{total} = {dot(given, precision, few=few).format(left, right, total)}")
        else:
            times, plus = ("and", "or") if dtype is bool_ else ("mul", "add")
            term = operate(times, dtype, cast(left, given, dtype), cast(right, given, dtype))
            code(f"{total} = {operate(plus, dtype, total, code.let('v', term))}")
    return code.let("v", f"tl.reduce({total}, 0, add)") if slices else total
