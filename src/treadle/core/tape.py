"""The tape: how each tensor that needs a gradient was computed.

Nodes point only at older nodes and at leaves, and what they save carries no history, so reference
counts alone free a graph.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, final

from treadle.backends.base import timelines
from treadle.core.errors import user_source
from treadle.core.fused import Fused
from treadle.core.mode import mode
from treadle.core.tensor import Tensor, make
from treadle.ir.dtypes import DType
from treadle.ir.graph import Source
from treadle.ir.op import SMALL, Needs, Op, Params, Primitive
from treadle.ir.primitives.complex import conj
from treadle.ir.types import Shape, TensorType, type_of

#: Where a gradient goes: to one result of a node, to a leaf, or nowhere.
type Edge = "tuple[Node, int] | Tensor | None"

#: Nodes are numbered in the order that they are made in.
next_number = itertools.count().__next__


@dataclass(slots=True)
class _Anomaly:
    """Whether nodes note their line, and whether their gradients are searched for NaN."""

    enabled: bool = False
    check_nan: bool = True


anomaly = _Anomaly()


def edge_of(x: Any) -> Edge:
    if not isinstance(x, Tensor):
        return None
    if x._base is not None:
        x._rejoin()
    return (x._edge or x) if x._requires_grad else None


@dataclass(slots=True)
class Hooks:
    """Who waits for the gradient of one tensor."""

    functions: dict[object, Callable[[Tensor], Tensor | None]] = field(default_factory=dict)
    #: The tensor itself, if it is no leaf and yet wants a `.grad`.
    retained: weakref.ref[Tensor] | None = None


class Node(ABC):
    """One step on the tape, from the gradients of its results to those of its operands."""

    __slots__ = ("__weakref__", "edges", "hooks", "needs", "number", "result_types", "source")

    def __init__(self, edges: Sequence[Edge], results: Sequence[Tensor]) -> None:
        """Become the history of the floating tensors among `results`."""
        self.edges = edges
        # Comprehensions cost a call each, which here would be a tenth of a small operation.
        if len(edges) == 1:
            self.needs: Needs = (edges[0] is not None,)
        elif len(edges) == 2:
            self.needs = (edges[0] is not None, edges[1] is not None)
        else:
            self.needs = tuple([edge is not None for edge in edges])
        self.number = next_number()
        self.hooks: dict[int, Hooks] | None = None
        self.source: Source | None = None
        if mode.trace or anomaly.enabled or timelines:
            self.source = (mode.trace and mode.trace.source) or user_source()
        self.result_types: list[tuple[Shape, DType]] = []
        index = 0
        for result in results:
            self.result_types.append((result._shape, result.dtype))
            if result.dtype.is_inexact:
                if result._edge is not None:
                    self._take_over(result._edge, index)
                result._edge = (self, index)
                result._requires_grad = True
            index += 1  # noqa: SIM113

    def _take_over(self, old: tuple[Node, int], index: int) -> None:
        """After a write, `retain_grad` follows the tensor, while hooks stay with its old values."""
        hooks = (old[0].hooks or {}).get(old[1])
        if hooks is not None and hooks.retained is not None:
            self.hooks_of(index).retained, hooks.retained = hooks.retained, None

    def hooks_of(self, index: int) -> Hooks:
        if self.hooks is None:
            self.hooks = {}
        return self.hooks.setdefault(index, Hooks())

    @abstractmethod
    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        """A gradient for each edge that `needs` one; it may still be broadcast or too wide."""

    def release(self) -> None:  # noqa: B027
        """Let go of what was saved for `backward`."""


def freed(saver: object) -> RuntimeError:
    return RuntimeError(
        f"Trying to go backward through {saver} a second time, but the first pass freed what it "
        "had saved. Pass retain_graph=True to the first backward() or grad()."
    )


class Keeper:
    """Takes tensors that the tape has saved out of memory, and computes them again when needed.

    It sees what happens while it is `mode.keeper`, but not inside a trace that began after it.
    """

    def __init__(self) -> None:
        self.trace = mode.trace
        self.outer = mode.keeper

    def on_save(self, saved: Saved) -> None:
        """It may evict `saved`, now or later."""

    def on_result(
        self, op: Op, operands: Sequence[Any], params: Params, results: Sequence[Tensor]
    ) -> None:
        """Called once `op` has saved its operands, and before it saves its results."""

    def on_read(self, operand: Tensor) -> None:
        """`operand` goes into an operation, here or under an inner keeper."""

    def on_write(self, target: Tensor) -> None:
        """`target` still has its old values."""

    def before_draw(self, name: str) -> None:
        """Random numbers are about to be drawn."""
        if self.outer is not None:
            self.outer.before_draw(name)

    def after_read(self, operands: Sequence[Any]) -> None:
        if self.trace is mode.trace:
            for x in operands:
                if isinstance(x, Tensor):
                    self.on_read(x)
        if self.outer is not None:
            self.outer.after_read(operands)

    @final
    def before_write(self, target: Tensor) -> None:
        if self.trace is mode.trace:
            self.on_write(target)
        if self.outer is not None:
            self.outer.before_write(target)


@final
class Saved:
    """The values of a tensor, kept for the backward pass. They must not be written until then."""

    __slots__ = ("__weakref__", "restore", "tensor", "version")

    #: While `tensor` is None: what gives it back, by calling `hold`.
    restore: Callable[[Saved], None] | None

    def __init__(self, x: Tensor) -> None:
        trace, keeper, storage = mode.trace, mode.keeper, x._storage
        self.tensor: Tensor | None = make(storage, x._array, x._shape, x.dtype, x._chain)
        self.version = storage.version if trace is None else trace.version_of(storage)
        if keeper is not None and keeper.trace is trace:
            keeper.on_save(self)

    def evict(self, restore: Callable[[Saved], None]) -> None:
        self.tensor, self.restore = None, restore

    def hold(self, tensor: Tensor, version: int) -> None:
        self.tensor, self.version, self.restore = tensor, version, None

    def unpack(self, saver: object, edge: Edge = None) -> Tensor:
        """The tensor, with `edge` for its history if the backward pass is being recorded."""
        if self.tensor is None and self.restore is not None:
            self.restore(self)
        tensor = self.tensor
        assert tensor is not None
        trace, storage = mode.trace, tensor._storage
        if self.version != (storage.version if trace is None else trace.version_of(storage)):
            raise RuntimeError(
                f"{saver} saved a tensor of {type_of(tensor)} to compute its gradient, and that "
                "tensor has since been modified by an inplace operation. Modify a .clone() of it, "
                "or use the operation that returns a new tensor."
            )
        return tensor if edge is None or not mode.grad else with_history(tensor, edge)


def with_history(values: Tensor, edge: Edge) -> Tensor:
    """A tensor on the memory of `values` whose gradient goes to `edge`."""
    if isinstance(edge, Tensor):
        return edge
    tensor = values._alias()
    if edge is not None and tensor.dtype.is_inexact:
        tensor._edge, tensor._requires_grad = edge, True
    return tensor


#: `TensorType(*pair)`, without the Python frame of a named tuple's constructor.
_type = functools.partial(tuple.__new__, TensorType)


@final
class OpNode(Node):
    """A call of a primitive or a composite."""

    __slots__ = ("op", "params", "saved", "types")

    def __init__(
        self,
        op: Op,
        edges: Sequence[Edge],
        operands: Sequence[Any],
        params: Params,
        results: Sequence[Tensor],
    ) -> None:
        Node.__init__(self, edges, results)
        saved_operands, saved_results, saves_types = op.saves(self.needs)
        self.op = op
        self.params = params
        #: By position among the operands and then the results; None once it is released.
        self.saved: dict[int, Any] | None
        self.saved = saved = {}
        for i in saved_operands:
            x = operands[i]
            saved[i] = Saved(x) if isinstance(x, Tensor) else x
        keeper = mode.keeper
        if keeper is not None and keeper.trace is mode.trace:
            keeper.after_read(operands)
            keeper.on_result(op, operands, params, results)
        for i in saved_results:
            saved[len(edges) + i] = Saved(results[i])
        self.types: tuple[TensorType | None, ...] = ()
        if saves_types:
            self.types = tuple(
                [_type((x._shape, x.dtype)) if isinstance(x, Tensor) else None for x in operands]
            )

    def __repr__(self) -> str:
        return f"<{self.op.name} backward>"

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        op, count = self.op, len(needs)
        if self.saved is None:
            raise freed(op)
        values: list[Any] = [None] * (count + len(grads))
        recording = mode.grad
        for i, saved in self.saved.items():
            if type(saved) is not Saved:
                values[i] = saved
            elif recording:
                values[i] = saved.unpack(op, self.edges[i] if i < count else (self, i - count))
            else:
                values[i] = saved.unpack(op)
        if op.analytic and self.result_types[0][1].is_complex:
            values = list(map(_conjugated, values))
        if recording or not self._worth_fusing((*values, *grads)):
            return op.pullback(
                grads, values[:count], values[count:], self.types, self.params, needs
            )
        params = tuple(self.params.items())
        constants = {"types": self.types, "needs": needs, "params": params}
        return _fused_pullback(op).call((*values, *grads), constants)

    def _worth_fusing(self, read: Sequence[Any]) -> bool:
        if not isinstance(self.op, Primitive):
            return True
        # A rule that saves nothing only passes its gradient on or rearranges it.
        if not self.saved or mode.trace is not None:
            return False
        if not self.op.direct:  # it is compiled for each shape anyway
            return True
        for x in read:  # noqa: SIM110, a generator costs more than a small rule
            if isinstance(x, Tensor) and x._array.size > SMALL:
                return True
        return False


def _conjugated(x: Any) -> Any:
    if isinstance(x, Tensor):
        return conj(x) if x.dtype.is_complex else x
    return x.conjugate() if type(x) is complex else x


def record(op: Op, operands: Sequence[Any], params: Params, results: Sequence[Tensor]) -> None:
    """Make this call the history of `results`, if any of its operands needs a gradient."""
    if op.differentiable and mode.grad:
        edges = tuple(map(edge_of, operands))
        for edge in edges:
            if edge is not None:
                OpNode(op, edges, operands, params, results)
                return
    if mode.keeper is not None:
        mode.keeper.after_read(operands)


@functools.lru_cache(1024)
def _fused_pullback(op: Op) -> Fused:
    return Fused(functools.partial(_pullback, op), f"{op.name}_backward", op.lengths)


def _pullback(
    op: Op, *tensors: Any, types: tuple[TensorType | None, ...], needs: Needs, params: Any
) -> tuple[Tensor | None, ...]:
    """Run the rules of `op`, given its operands, its results and their gradients."""
    count = (len(tensors) - len(needs)) // 2
    operands, results, grads = tensors[: len(needs)], tensors[len(needs) : -count], tensors[-count:]
    found = op.pullback(grads, operands, results, types, dict(params), needs)
    return tuple(grad if need else None for grad, need in zip(found, needs, strict=True))
