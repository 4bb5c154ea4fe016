"""Let each task along a reduced axis store partial results of its own, and fold those later."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from treadle.compiler.axes import canonical
from treadle.compiler.kernel import Access, Buffer, Index, Instr, Kernel, Stage, Store
from treadle.ir.dtypes import DType


def in_two_phases(stage: Stage, kernel: Kernel, innermost: int) -> tuple[Stage, list[Stage]]:
    """What `stage` becomes in `kernel`, and the stages that have to follow that kernel.

    The partial results have their neighbours along the kept axis `innermost`.
    """
    parts = _Parts(stage, kernel, sorted(stage.kept, key=lambda axis: axis == innermost))
    if stage.factors:
        return _split_contraction(stage, parts)
    stores, finishing = [], []
    for store in stage.stores:
        if store.mode != "reduce":
            stores.append(store)
            continue
        (access, *rest), fold = parts.new(stage.body[store.value].dtype, store)
        stores.append(store._replace(access=access, mode="total" if stage.is_nested else "reduce"))
        stores += [Store(access, store.value, "rest") for access in rest]
        finishing.append(fold)
    return replace(stage, stores=tuple(stores)), finishing


def _split_contraction(stage: Stage, parts: _Parts) -> tuple[Stage, list[Stage]]:
    """Only the product is divided. The epilogue, if there is one, becomes a map of its own."""
    product = next(instr for instr in stage.body if instr.op == "product")
    plain = len(stage.body) == len(stage.stores) == 1
    sums = (
        stage.stores[0].access if plain else Access(Buffer(product.dtype, parts.size), parts.dense)
    )
    (access,), fold = parts.new(product.dtype, Store(sums, 0, "reduce", "add"))
    store = Store(access, 0, "total" if stage.is_nested else "set")
    first = replace(stage, body=(product,), stores=(store,))
    if plain:
        return first, [fold]
    body = tuple(Instr("load", i.dtype, (), sums) if i is product else i for i in stage.body)
    kept = tuple(1 if axis in stage.reduced else n for axis, n in enumerate(stage.extents))
    return first, [fold, canonical(Stage(kept, body, stage.stores, sources=stage.sources))]


class _Parts:
    """The partial results of a stage lie one after another, each dense in the axes `kept`."""

    def __init__(self, stage: Stage, kernel: Kernel, kept: Sequence[int]) -> None:
        self.stage = stage
        cuts = zip(stage.cuts, kernel.grid, strict=True)
        ((self.across, self.count),) = [(c.axis, n) for c, n in cuts if c.axis in stage.reduced]
        self.size = math.prod(stage.extents[axis] for axis in kept)
        strides = [0] * len(stage.extents)
        for position, axis in enumerate(kept):
            strides[axis] = math.prod(stage.extents[a] for a in kept[position + 1 :])
        self.dense = Index(tuple(strides))

    def new(self, dtype: DType, result: Store) -> tuple[list[Access], Stage]:
        """Where a task stores each word of its part, and the stage that folds all into `result`."""
        stage, words = self.stage, 2 if result.compensated else 1
        buffer, each = Buffer(dtype, self.count * words * self.size), words * self.size
        extents = [1 if axis in stage.reduced else n for axis, n in enumerate(stage.extents)]
        strides = list(self.dense.strides)
        steps = tuple(each if a == self.across else strides[a] * block for a, block in stage.cuts)
        at = self.dense._replace(steps=(0, each) if stage.is_nested else steps)
        extents[self.across], strides[self.across] = self.count * words, self.size
        load = Instr("load", dtype, (), Access(buffer, Index(tuple(strides))))
        store = result._replace(value=0)
        fold = Stage(tuple(extents), (load,), (store,), (self.across,), sources=stage.sources)
        parts = [Access(buffer, at._replace(offset=word * self.size)) for word in range(words)]
        return parts, canonical(replace(fold, order=stage.order))
