"""Let each task along a reduced axis store partial results of its own, and fold those later."""

from __future__ import annotations

import math
from dataclasses import replace

from treadle.compiler.axes import canonical
from treadle.compiler.kernel import Access, Buffer, Index, Instr, Kernel, Stage, Store
from treadle.ir.dtypes import DType
from treadle.ir.rounding import ceil_div


def in_two_phases(stage: Stage, kernel: Kernel) -> tuple[Stage, list[Stage]]:
    """What `stage` becomes in `kernel`, and the stages that have to follow that kernel."""
    if stage.factors:
        return _split_contraction(stage, kernel)
    parts, stores, finishing = _Parts(stage, kernel, 1), [], []
    for store in stage.stores:
        if store.mode == "reduce":
            dtype = stage.body[store.value].dtype
            access, fold = parts.new(dtype, store.access, store.combine)
            store = store._replace(access=access)
            finishing.append(fold)
        stores.append(store)
    return replace(stage, stores=tuple(stores)), finishing


def _split_contraction(stage: Stage, kernel: Kernel) -> tuple[Stage, list[Stage]]:
    """Only the product is divided. The epilogue, if there is one, becomes a map of its own."""
    parts = _Parts(stage, kernel, kernel.blocks_per_task)
    product = next(instr for instr in stage.body if instr.op == "product")
    plain = len(stage.body) == len(stage.stores) == 1
    sums = (
        stage.stores[0].access if plain else Access(Buffer(product.dtype, parts.size), parts.dense)
    )
    access, fold = parts.new(product.dtype, sums, "add")
    store = Store(access, 0, "total" if kernel.blocks_per_task > 1 else "set")
    first = replace(stage, body=(product,), stores=(store,))
    if plain:
        return first, [fold]
    body = tuple(Instr("load", i.dtype, (), sums) if i is product else i for i in stage.body)
    kept = tuple(1 if axis in stage.reduced else n for axis, n in enumerate(stage.extents))
    return first, [fold, canonical(Stage(kept, body, stage.stores, sources=stage.sources))]


class _Parts:
    """The partial results of a stage lie one after another, each dense in its kept axes."""

    def __init__(self, stage: Stage, kernel: Kernel, blocks_per_part: int) -> None:
        self.stage = stage
        cuts = zip(stage.cuts, kernel.grid, strict=True)
        ((self.across, blocks),) = [(cut.axis, n) for cut, n in cuts if cut.axis in stage.reduced]
        self.count = ceil_div(blocks, blocks_per_part)
        self.size = math.prod(stage.extents[axis] for axis in stage.kept)
        strides = [0] * len(stage.extents)
        for axis in stage.kept:
            strides[axis] = math.prod(stage.extents[a] for a in stage.kept if a > axis)
        self.dense = Index(tuple(strides))
        steps = (self.size if a == self.across else strides[a] * block for a, block in stage.cuts)
        self.steps = tuple(steps) if blocks_per_part == 1 else (0, self.size)

    def new(self, dtype: DType, result: Access, combine: str | None) -> tuple[Access, Stage]:
        """Where a task stores its part, and the stage that folds all of them into `result`."""
        stage, buffer = self.stage, Buffer(dtype, self.count * self.size)
        extents = [1 if axis in stage.reduced else n for axis, n in enumerate(stage.extents)]
        strides = list(self.dense.strides)
        extents[self.across], strides[self.across] = self.count, self.size
        load = Instr("load", dtype, (), Access(buffer, Index(tuple(strides))))
        store = Store(result, 0, "reduce", combine)
        fold = Stage(tuple(extents), (load,), (store,), (self.across,), sources=stage.sources)
        return Access(buffer, self.dense._replace(steps=self.steps)), canonical(fold)
