"""The trace of one step of a scan or one sample of a vmap, and of its backward passes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, final

from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.backends.interrupts import signals_held
from treadle.capturing.tracing.floats import numbers_in
from treadle.core.errors import CaptureError
from treadle.core.mode import mode, using
from treadle.core.storage import Storage
from treadle.core.tape import Edge, Node, edge_of
from treadle.core.tensor import Tensor, make
from treadle.core.trace import Trace
from treadle.ir.graph import Graph, Value
from treadle.ir.op import Needs, Operand, Params, Primitive
from treadle.ir.primitives.control import region
from treadle.ir.primitives.creation import full
from treadle.ir.primitives.pointwise import copy
from treadle.ir.types import Typed


@final
class _Flat(Graph):
    """A graph without regions or copies, so that any of its nodes can move out of the loop."""

    def add(self, op: Primitive, operands: Sequence[Operand], params: Params) -> tuple[Value, ...]:
        if op is copy:
            return tuple(operands)
        if op.effect and op.expand:  # its check can leave the loop only apart from its result
            results = op.expand(*operands, **params)
            return tuple(results) if op.returns_tuple else (results,)
        if op is region:
            return self.inline(params["body"], operands)
        # A float that a captured call may change reaches that call's trace only as a `full`.
        for number in () if op is full else numbers_in(params):
            number.needed()
        return super().add(op, operands, params)


@final
class _Boundary(Node):
    """The history of the stand-ins. It is older than all of the body's nodes, and leads nowhere."""

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        return ()


class BodyTrace(Trace):
    """A trace with the tape on, inside which tensors from outside may be used, history and all."""

    def __init__(self, name: str = "the body of a scan") -> None:
        super().__init__(name)
        self.graph = _Flat()
        #: Each storage from outside, as a tensor.
        self.outside: dict[Storage, Tensor] = {}
        #: The tensors on those storages that were read with their history.
        self.tracked: dict[Tensor, None] = {}
        #: For each place outside that a gradient goes to, the tensor that receives it in here.
        self.stand_ins: dict[Edge, Tensor] = {}
        self._boundary = _Boundary((), ())
        self._outer: Trace | None = None

    @contextlib.contextmanager
    def active(self, **settings: Any) -> Iterator[None]:
        self._outer = mode.trace
        try:
            with signals_held(), using(trace=self, **settings):
                yield
        finally:
            self._outer = None

    def leaf(self, like: Typed, backend: Backend, tracked: bool) -> Tensor:
        """An input of the step."""
        leaf = self.placeholder(like, backend)
        leaf._requires_grad = tracked and like.dtype.is_inexact
        return leaf

    def _is_outside(self, storage: Storage) -> bool:
        return storage in self.outside or storage not in self.values

    def _whole(self, tensor: Tensor) -> Value:
        storage = tensor._storage
        if self._is_outside(storage):
            self.outside.setdefault(
                storage, make(storage, storage.array, storage.shape, tensor._storage_dtype)
            )
            if mode.grad and tensor.requires_grad:
                self.tracked[tensor] = None
        return super()._whole(tensor)

    def write(self, tensor: Tensor, new: Tensor) -> None:
        tracked = mode.grad and (new.requires_grad or tensor.requires_grad)
        if tracked and self._is_outside(tensor._storage):
            raise CaptureError.at(
                f"A tensor from outside {self.name} is given values that need a gradient.",
                "Return those values from it, or write value.detach().",
            )
        super().write(tensor, new)

    def version_of(self, storage: Storage) -> int:
        """Writes from outside are for the loop's own tape node to notice."""
        return self.writes.get(storage, 0)

    def grad_of(self, tensor: Tensor) -> Tensor | None:
        if self._outer is not None and self._is_outside(tensor._storage):
            return self._outer.grad_of(tensor)
        return super().grad_of(tensor)

    def set_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        if self._is_outside(tensor._storage):
            raise CaptureError.at(
                f"The .grad of a tensor from outside {self.name} is set, which would happen once "
                "and not at each step or for each sample.",
                "Use autograd.grad or func.grad inside it, or call backward() afterwards.",
            )
        super().set_grad(tensor, grad)

    def setting(self, owner: object, key: object) -> None:
        if self._outer is not None:
            self._outer.setting(owner, key)

    def from_host(self, operation: str) -> None:
        if self._outer is not None:
            self._outer.from_host(operation)

    def samples(self, draw: str) -> list[Tensor]:
        return [] if self._outer is None else self._outer.samples(draw)

    # Gradients

    def reached_from(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The stand-ins for what the history of `results` leads to outside."""
        edges = [edge for node in self._history(results) for edge in node.edges]
        inside = {self._inside(edge) for edge in edges}
        return [x for x in self.stand_ins.values() if x._edge in inside]

    @contextlib.contextmanager
    def enclosing(self, results: Sequence[Tensor]) -> Iterator[None]:
        """Gradients go to the stand-ins, so that no node or hook from outside runs."""
        edges = {node: node.edges for node in self._history(results)}
        try:
            for node, old in edges.items():
                node.edges = [self._inside(edge) for edge in old]
            yield
        finally:
            for node, old in edges.items():
                node.edges = old

    def _history(self, results: Sequence[Tensor]) -> list[Node]:
        """The nodes in here that `results` come from."""
        nodes: dict[Node, None] = {}
        pending = [edge_of(x) for x in results]
        while pending:
            edge = pending.pop()
            if isinstance(edge, tuple) and not self._leaves(edge) and edge[0] not in nodes:
                nodes[edge[0]] = None
                pending.extend(edge[0].edges)
        return list(nodes)

    def _leaves(self, edge: Edge) -> bool:
        """Whether `edge` leads out of the body."""
        if isinstance(edge, tuple):
            return edge[0].number < self._boundary.number
        return edge is not None and self._is_outside(edge._storage)

    def _inside(self, edge: Edge) -> Edge:
        """`edge`, or that of its stand-in if it leads out of the body."""
        if edge is None or not self._leaves(edge):
            return edge
        if edge not in self.stand_ins:
            shape, dtype = (
                edge[0].result_types[edge[1]]
                if isinstance(edge, tuple)
                else (edge._shape, edge.dtype)
            )
            stand_in = self.stand_ins[edge] = make(Storage(None, shape, CPU), None, shape, dtype)
            stand_in._edge = (self._boundary, len(self._boundary.result_types))
            stand_in._requires_grad = True
            self._boundary.result_types.append((shape, dtype))
        return self.stand_ins[edge]._edge

    def origins(self) -> dict[Tensor, Edge]:
        """Where the gradient of each stand-in goes."""
        return {stand_in: edge for edge, stand_in in self.stand_ins.items()}
