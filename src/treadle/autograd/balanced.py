"""Keep the results of costly operations for the backward pass, and compute the cheap ones again."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, final

from treadle.backends.interrupts import signals_held
from treadle.core.composite import Composite
from treadle.core.mode import mode, using
from treadle.core.storage import Storage
from treadle.core.tape import Keeper, Saved
from treadle.core.tensor import Chain, Tensor
from treadle.core.trace import Trace, through
from treadle.ir.graph import Graph
from treadle.ir.op import Op, Params
from treadle.ir.primitives.control import check, opaque, region
from treadle.ir.primitives.creation import constant, full, iota
from treadle.ir.primitives.pointwise import Elementwise, copy
from treadle.ir.primitives.reductions import Reduction
from treadle.ir.primitives.views import View
from treadle.ir.types import type_of


@contextmanager
def checkpointing(strategy: str) -> Iterator[None]:
    """Choose what the operations in a block keep in memory for the backward pass.

    With "balanced", the results of elementwise operations, norms and the like are not kept. The
    backward pass computes each once more, from the nearest value that is. "none" keeps them all.
    """
    if strategy not in ("balanced", "none"):
        raise ValueError(f"checkpointing: expected 'balanced' or 'none', but got {strategy!r}.")
    with using(keeper=_Balanced() if strategy == "balanced" else Keeper()):
        yield


@final
class _Recipe:
    """One call of a cheap operation. Once it has run again, it holds results and no operands."""

    __slots__ = ("op", "operands", "params", "results")

    def __init__(self, op: Op, operands: list[Any], params: Params) -> None:
        self.op, self.operands, self.params = op, operands, params
        self.results: Sequence[Tensor] | None = None

    def unmade(self) -> list[_Recipe]:
        """The recipes of its operands that have not run."""
        parts = (x.restore for x in self.operands if isinstance(x, Saved) and x.tensor is None)
        return [p.recipe for p in parts if isinstance(p, _Part) and p.recipe.results is None]

    def make(self) -> Sequence[Tensor]:
        """Run what it needs and then itself, without recursion: chains may be long."""
        stack = [self]
        while stack:
            if waiting := stack[-1].unmade():
                stack.extend(waiting)
            elif (recipe := stack.pop()).results is None:
                recipe._run()
        assert self.results is not None
        return self.results

    def _run(self) -> None:
        with using(grad=False, keeper=None):
            operands = [self._operand(x) if isinstance(x, Saved) else x for x in self.operands]
            results = self.op(*operands, **self.params)
        self.results, self.operands = results if self.op.returns_tuple else (results,), []

    def _operand(self, saved: Saved) -> Tensor:
        stored = saved.tensor is not None
        x = saved.unpack(f'Under checkpointing("balanced"), {self.op}')
        return opaque(x) if stored and mode.trace is not None else x


@final
class _Part:
    """Restores a saved tensor that is a view of one result of a recipe."""

    __slots__ = ("chain", "index", "recipe")

    def __init__(self, recipe: _Recipe, index: int, chain: Chain) -> None:
        self.recipe, self.index, self.chain = recipe, index, chain

    def __call__(self, saved: Saved) -> None:
        with using(grad=False):
            tensor = through(self.chain, self.recipe.make()[self.index])
        saved.hold(tensor, tensor._version)


@final
class _Balanced(Keeper):
    def __init__(self) -> None:
        super().__init__()
        #: For each result that can be made again: how, which result it is, and its anchor, the
        #: large value (if any) that its recipe keeps in memory though the tape does not.
        self.recipes = weakref.WeakKeyDictionary[Storage, tuple[_Recipe, int, Storage | None]]()
        #: What the tape keeps in memory anyway.
        self.stored = weakref.WeakSet[Storage]()
        #: The operands of recipes that are in memory.
        self.operands = weakref.WeakKeyDictionary[Storage, weakref.WeakSet[Saved]]()

    def on_save(self, saved: Saved) -> None:
        assert saved.tensor is not None
        if not self._evict(saved, saved.tensor):
            self.stored.add(saved.tensor._storage)

    def _evict(self, saved: Saved, x: Tensor) -> bool:
        known = self.recipes.get(x._storage)
        if known is not None:
            saved.evict(_Part(known[0], known[1], x._chain))
        return known is not None

    def on_result(
        self, op: Op, operands: Sequence[Any], params: Params, results: Sequence[Tensor]
    ) -> None:
        if not _is_cheap(op, operands, params):
            return
        # A recipe must not keep more in memory than the result that it stands in for.
        size = max(_size(x._storage) for x in results)
        anchors = {self._anchor(x) for x in operands if isinstance(x, Tensor)}
        large = [a for a in anchors if a and a not in self.stored and _size(a) >= size]
        if sum(map(_size, large)) > size:
            return
        kept = [self._keep(x) if isinstance(x, Tensor) else x for x in operands]
        recipe = _Recipe(op, kept, params)
        for index, x in enumerate(results):
            if _size(x._storage) == size and not x._chain:
                self.recipes[x._storage] = (recipe, index, large[0] if large else None)

    def _anchor(self, x: Tensor) -> Storage | None:
        if x._storage in self.recipes:
            return self.recipes[x._storage][2]
        return None if x._requires_grad and x._edge is None else x._storage

    def _keep(self, x: Tensor) -> Saved:
        with using(keeper=None):
            saved = Saved(x)
        if not self._evict(saved, x):
            self.operands.setdefault(x._storage, weakref.WeakSet()).add(saved)
        return saved

    def on_write(self, target: Tensor) -> None:
        """Recipes go on with a copy, since the program may write to what only they have kept."""
        self.recipes.pop(target._storage, None)
        for saved in self.operands.pop(target._storage, ()):
            if saved.tensor is not None:
                with using(grad=False):
                    old = copy(saved.tensor)
                saved.hold(old, old._version)


def _size(storage: Storage) -> int:
    return math.prod(storage.shape)


def _is_cheap(op: Op, operands: Sequence[Any], params: Params) -> bool:
    if not isinstance(op, Composite):
        return isinstance(op, Elementwise)
    types = [(type_of(x), x._storage.backend) if isinstance(x, Tensor) else x for x in operands]
    # The value of a number does not matter: it is an input of the composite's program.
    kinds = tuple(type(x)() if isinstance(x, int | float) else x for x in types)
    return _has_cheap_body(op, kinds, tuple(params.items()))


@functools.lru_cache(1024)
def _has_cheap_body(op: Composite, kinds: tuple[Any, ...], params: tuple[Any, ...]) -> bool:
    trace = Trace(op.name)
    with signals_held(), using(trace=trace, grad=False):
        op(*[trace.placeholder(*x) if isinstance(x, tuple) else x for x in kinds], **dict(params))
    return _is_memory_bound(trace.graph)


def _is_memory_bound(graph: Graph) -> bool:
    return all(
        all(map(_is_memory_bound, node.regions))
        if node.op is region
        else isinstance(node.op, Elementwise | Reduction | View)
        or node.op in (full, iota, constant, check)
        for node in graph.nodes
    )
