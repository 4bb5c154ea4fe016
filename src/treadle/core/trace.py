"""Record operations into a graph in place of running them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.backends.base import Backend
from treadle.core.errors import CaptureError, user_source
from treadle.core.storage import Storage
from treadle.core.tensor import Chain, Tensor, make
from treadle.ir.graph import Graph, Source, Value
from treadle.ir.op import Operand, Params, Primitive
from treadle.ir.types import Shape, TensorType, Typed


def through(chain: Chain, x: Operand) -> Operand:
    """`x` seen through the views of `chain`."""
    for view, params in chain:
        x = view(x, **params)
    return x


def write_through(chain: Chain, x: Operand, new: Operand) -> Operand:
    """The value of `x` once `through(chain, x)` has been set to `new`."""
    if not chain:
        return new
    view, params = chain[0]
    return view.write_back(x, write_through(chain[1:], view(x, **params), new), **params)


class Trace:
    """A graph in the making, and the value that each storage has in it so far.

    It touches no real state: writes, versions and `.grad` are kept here. A storage that it has
    not met becomes a new input of the graph. Activate it with `using(trace=...)`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.graph = Graph()
        #: The line that new nodes are credited to, if not the one that is running.
        self.source: Source | None = None
        #: The storage behind each input of the graph, in order.
        self.inputs: dict[Storage, Value] = {}
        self.values: dict[Storage, Value] = {}
        self.writes: dict[Storage, int] = {}
        #: The errors about this trace, which stand even if the traced function catches them.
        self.refusals: list[CaptureError] = []
        #: The tensors whose `.grad` was set, by their `id`, each with what it was set to.
        self.grads: dict[int, tuple[Tensor, Tensor | None]] = {}

    def placeholder(self, like: Typed, backend: Backend, strides: Shape | None = None) -> Tensor:
        """A tensor that stands for the next input of the graph."""
        value = self.graph.add_input(like, strides)
        tensor = self.tensor(value, backend)
        self.inputs[tensor._storage] = value
        return tensor

    def tensor(self, value: Value, backend: Backend) -> Tensor:
        storage = Storage(None, value.shape, backend)
        self.values[storage] = value
        return make(storage, None, value.shape, value.dtype)

    def read(self, tensor: Tensor) -> Value:
        value: Value = through(tensor._chain, self._whole(tensor))
        return value

    def write(self, tensor: Tensor, new: Tensor) -> None:
        storage = tensor._storage
        self.values[storage] = write_through(tensor._chain, self._whole(tensor), self.read(new))
        self.writes[storage] = self.writes.get(storage, 0) + 1

    def meet(self, tensor: Tensor) -> None:
        """Take in the storage of `tensor`, as reading it would."""
        self._whole(tensor)

    def _whole(self, tensor: Tensor) -> Value:
        storage = tensor._storage
        if storage not in self.values:
            like = TensorType(storage.shape, tensor._storage_dtype)
            value = self.graph.add_input(like, storage.layout.strides)
            self.inputs[storage] = self.values[storage] = value
        return self.values[storage]

    def apply(
        self, op: Primitive, operands: Sequence[Any], params: Params, backend: Backend
    ) -> list[Tensor]:
        self.graph.source = self.source or user_source()
        values = [self.read(x) if isinstance(x, Tensor) else x for x in operands]
        return [self.tensor(value, backend) for value in self.graph.add(op, values, params)]

    def version_of(self, storage: Storage) -> int:
        return storage.version + self.writes.get(storage, 0)

    def grad_of(self, tensor: Tensor) -> Tensor | None:
        return self.grads[id(tensor)][1] if id(tensor) in self.grads else tensor._grad

    def set_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        self.grads[id(tensor)] = (tensor, grad)

    def rebind(self, tensor: Tensor, other: Tensor) -> None:
        raise CaptureError.at(
            f"Assigning to .data gives a tensor other memory, but {self.name} is being recorded.",
            "Write into the memory that it has: tensor.data.copy_(value).",
        )

    def declare(self, tensor: Tensor) -> None:
        """Note that a parameter or a buffer was made while recording."""

    def setting(self, owner: object, key: object) -> None:
        """Note that an attribute or item of a watched object is about to be changed."""

    def depends_on_offset(self, tensor: Tensor, operation: str) -> None:
        """Note that `operation` counts positions from the start of the memory of `tensor`."""

    def from_host(self, operation: str) -> None:
        """Note that `operation` is about to make a tensor from the user's NumPy array."""

    def samples(self, draw: str) -> list[Tensor]:
        """For each `vmap` around it in which `draw` differs among the samples, their number."""
        return []

    @contextlib.contextmanager
    def enclosing(self, results: Sequence[Tensor]) -> Iterator[None]:
        """A block in which a backward pass from `results` stays within this trace."""
        yield

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        """The graph that returns `outputs` and stores what was written to its inputs."""
        self.graph.outputs = [self.read(tensor) for tensor in outputs]
        self.graph.writes = {
            value: self.values[storage]
            for storage, value in self.inputs.items()
            if self.values[storage] is not value
        }
        return self.graph
