"""The tape: how each tensor that needs a gradient was computed.

Nodes point only at older nodes and at leaves, never at their own results, so reference counts
alone free a graph.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias, final

from treadle.core.fused import Fused
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.op import SMALL, Needs, Op, Params, Primitive
from treadle.ir.primitives.views import View, split
from treadle.ir.types import TensorType

#: Where a gradient goes: to one result of a node, to a leaf, or nowhere.
Edge: TypeAlias = "tuple[Node, int] | Tensor | None"

_sequence = itertools.count()


def edge_of(x: Any) -> Edge:
    if not isinstance(x, Tensor):
        return None
    if x._base is not None:
        x._rejoin()
    return (x._edge or x) if x._requires_grad else None


class Node(ABC):
    """One step on the tape, from the gradients of its results to those of its operands."""

    __slots__ = ("__weakref__", "edges", "number", "result_types")

    def __init__(self, edges: Sequence[Edge], results: Sequence[Tensor]) -> None:
        """Become the history of the floating tensors among `results`."""
        self.edges = edges
        self.number = next(_sequence)
        self.result_types = [(x._shape, x.dtype) for x in results]
        for index, result in enumerate(results):
            if result.dtype.is_floating_point:
                result._edge = (self, index)
                result._requires_grad = True

    @abstractmethod
    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        """A gradient for each edge that `needs` one; it may still be broadcast or too wide."""

    def release(self) -> None:  # noqa: B027
        """Let go of what was saved for `backward`."""


@final
class Saved:
    """A tensor kept for the backward pass, which must not be written to until then."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = tensor._version

    def unpack(self, saver: object) -> Tensor:
        if self.tensor._version != self.version:
            like = TensorType(self.tensor._shape, self.tensor.dtype)
            raise RuntimeError(
                f"{saver} saved a tensor of {like} to compute its gradient, and that tensor has "
                "since been modified by an inplace operation. Modify a .clone() of it, or use the "
                "operation that returns a new tensor."
            )
        return self.tensor


@final
class OpNode(Node):
    """A call of a primitive or a composite."""

    __slots__ = ("op", "operands", "params", "results", "types")

    def __init__(
        self,
        op: Op,
        edges: Sequence[Edge],
        operands: Sequence[Any],
        params: Params,
        results: Sequence[Tensor],
    ) -> None:
        saves = op.saves(tuple([edge is not None for edge in edges]))
        self.op = op
        self.params = params
        self.operands: dict[int, Any] | None = {
            i: Saved(x) if isinstance(x := operands[i], Tensor) else x for i in saves.operands
        }
        self.results = {i: Saved(results[i]._alias()) for i in saves.results}
        self.types: tuple[TensorType | None, ...] = ()
        if saves.types:
            self.types = tuple(
                [TensorType(x._shape, x.dtype) if isinstance(x, Tensor) else None for x in operands]
            )
        super().__init__(edges, results)

    def __repr__(self) -> str:
        return f"<{self.op.name} backward>"

    def release(self) -> None:
        if self.operands or self.results:
            self.operands, self.results = None, {}

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        if self.operands is None:
            raise RuntimeError(
                f"Trying to go backward through {self.op.name} a second time, but the first pass "
                "freed what it had saved. Pass retain_graph=True to the first backward() or grad()."
            )
        op = self.op
        operands: list[Any] = [None] * len(needs)
        results: list[Tensor | None] = [None] * len(grads)
        for i, saved in self.operands.items():
            operands[i] = saved.unpack(op) if type(saved) is Saved else saved
        for i, saved in self.results.items():
            results[i] = result = saved.unpack(op)._alias() if mode.grad else saved.unpack(op)
            if mode.grad and result.dtype.is_floating_point:
                result._edge, result._requires_grad = (self, i), True
        if mode.grad or not self._worth_fusing(grads):
            return op.pullback(grads, operands, results, self.types, self.params, needs)
        constants = {"op": op, "types": self.types, "needs": needs}
        constants["params"] = tuple(self.params.items())
        return _pullback.call((*grads, *results, *operands), constants)

    def _worth_fusing(self, grads: Sequence[Tensor | None]) -> bool:
        op = self.op
        if not isinstance(op, Primitive):
            return True
        if mode.trace is not None or isinstance(op, View) or op is split:
            return False
        # A rule that saves nothing only passes its gradient on or rearranges it.
        return bool(self.operands or self.results) and any(
            grad is not None and grad._array.size > SMALL for grad in grads
        )


@Fused
def _pullback(
    *tensors: Any, op: Op, types: tuple[TensorType | None, ...], needs: Needs, params: Any
) -> tuple[Tensor | None, ...]:
    count = (len(tensors) - len(needs)) // 2
    grads, results, operands = tensors[:count], tensors[count : 2 * count], tensors[2 * count :]
    found = op.pullback(grads, operands, results, types, dict(params), needs)
    return tuple(grad if need else None for grad, need in zip(found, needs, strict=True))
