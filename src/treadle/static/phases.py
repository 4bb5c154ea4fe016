"""One recording, two graphs: what gives parameters their first values, and the rest."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

from treadle.backends.base import Backend
from treadle.core.mode import mode, using
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor
from treadle.core.trace import Trace
from treadle.ir.dtypes import int64
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.op import Params, Primitive
from treadle.ir.primitives.pointwise import copy
from treadle.ir.subgraphs import Copies, ancestry

#: The memory of all parameters and buffers that were made in programs. Until it is written to for
#: the first time, it has no values.
declared = weakref.WeakSet[Storage]()


@dataclass
class Write:
    """One write to real memory. `after` is a value that stands for nothing else."""

    storage: Storage
    before: Value
    after: Value
    at_startup: bool


class Phase(NamedTuple):
    graph: Graph
    #: The storage behind each input of the graph.
    inputs: list[Storage]


@final
class PhasedTrace(Trace):
    """A trace that tells the writes that initialise from those that belong to each run.

    A write to a parameter or buffer that was made here initialises it, if it comes before the
    first use and needs nothing that changes from run to run.
    """

    def __init__(self) -> None:
        super().__init__("a static program")
        #: It grows with every change, so that compiled graphs can tell that they are outdated.
        self.revision = 0
        self.log: list[Write] = []
        #: The parameters and buffers made here, and the leaves from outside that need gradients.
        self.state: dict[Storage, Tensor] = {}
        self._made_by: dict[Value, Write] = {}
        self._replaced_by: dict[Value, Write] = {}
        self._initialising: set[Storage] = set()
        #: What may change from run to run, as far as the first `_scanned` nodes tell.
        self._varying: set[Value] = set()
        self._scanned = 0
        self._startup_end = 0

    def feed(self, like: Any, backend: Backend) -> Tensor:
        tensor = self.placeholder(like, backend)
        self._varying.add(self.values[tensor._storage])
        return tensor

    def declare(self, tensor: Tensor) -> None:
        """Give `tensor` real memory, and make what it holds now its first value."""
        is_real = tensor._storage.array is not None
        if tensor._storage in declared or (is_real and type(tensor) is Tensor):
            return
        if is_real or tensor._chain or tensor._storage in self.inputs:
            with using(grad=False):
                tensor._storage, tensor._chain, tensor._base = copy(tensor)._storage, (), None
        storage = tensor._storage
        storage.array = tensor._array = storage.backend.empty(tensor._shape, tensor.dtype)
        storage.array.fill(0)
        declared.add(storage)
        self.state[storage] = tensor
        self._initialising.add(storage)
        self.inputs[storage] = self.graph.add_input(tensor)
        self._log(storage, self.inputs[storage], at_startup=True)

    def version_of(self, storage: Storage) -> int:
        """Real writes between two guards spoil nothing: a run reads the values of its time."""
        return self.writes.get(storage, 0)

    def apply(
        self, op: Primitive, operands: Sequence[Any], params: Params, backend: Backend
    ) -> list[Tensor]:
        self.revision += 1
        for x in operands:
            if isinstance(x, Tensor) and x._storage.array is not None:
                self._use(x)
        return super().apply(op, operands, params, backend)

    def _use(self, x: Tensor) -> None:
        base = x if x._base is None else x._base[0]
        if mode.grad and base._requires_grad:
            self.state.setdefault(x._storage, base)
            self._initialising.discard(x._storage)
            self._varying.add(self._whole(x))

    def write(self, tensor: Tensor, new: Tensor) -> None:
        self.revision += 1
        storage, before = tensor._storage, self._whole(tensor)
        super().write(tensor, new)
        if storage.array is not None:
            self._log(storage, before, self._initialises(storage, before))

    def _initialises(self, storage: Storage, before: Value) -> bool:
        new = self.values[storage]
        if storage not in self._initialising or self._varies(new):
            return False
        # A buffer that is computed from itself is a counter. A parameter is being scaled.
        is_buffer = type(self.state[storage]) is Tensor
        return not (is_buffer and before in self._sources(new))

    def _log(self, storage: Storage, before: Value, at_startup: bool) -> None:
        sources = self._sources(self.values[storage]) if at_startup else ()
        self.values[storage] = after = copy(self.values[storage])
        write = Write(storage, before, after, at_startup)
        self.log.append(write)
        self._made_by[after] = self._replaced_by[before] = write
        if at_startup:
            self._startup_end = len(self.graph.nodes)
            for source in sources:
                self._take_generator_along(source)
        elif storage in self.state:
            self._initialising.discard(storage)
            self._varying.add(after)

    def _take_generator_along(self, state: Value) -> None:
        """If a first value was drawn from `state`, the seeding and the advance are startup's."""
        seeding, advance = self._made_by.get(state), self._replaced_by.get(state)
        if advance is None or advance.storage in self.state:
            return
        if self._sources(_copied(advance.after)) == {state}:
            advance.at_startup = True
            if seeding is not None and not self._sources(_copied(state)):
                seeding.at_startup = True

    def _varies(self, value: Value) -> bool:
        for node in self.graph.nodes[self._scanned :]:
            if not self._varying.isdisjoint(node.inputs):
                self._varying.update(x for x in node.outputs if not self._is_generator(x))
        self._scanned = len(self.graph.nodes)
        return value in self._varying

    def _is_generator(self, value: Value) -> bool:
        """A draw that needs a feed also advances its generator, which later layers draw from."""
        write = self._made_by.get(value)
        return write is not None and write.storage not in self.state and value.dtype is int64

    def _sources(self, value: Value) -> set[Value]:
        """The feeds and the values of real memory that `value` is computed from."""
        return ancestry([value], given=self._made_by).sources

    def _effects(self, startup: bool) -> Iterator[Node]:
        for position, node in enumerate(self.graph.nodes):
            if node.has_effect:
                early = position < self._startup_end and not any(map(self._varies, node.inputs))
                if early == startup:
                    yield node

    def nodes(self, startup: bool, outputs: Iterable[Value] = ()) -> list[Node]:
        """The nodes that a phase needs for its writes, its effects and `outputs`, in order."""
        roots = [w.after.node for w in self.log if w.at_startup == startup and w.after.node]
        roots += self._effects(startup)
        needed = ancestry(outputs, roots, self._made_by).nodes
        return [node for node in self.graph.nodes if node in needed]

    def phase(self, startup: bool, outputs: Sequence[Value] = ()) -> Phase:
        """The graph of one phase. To it, the writes of the other phase never happened."""
        graph = Graph()
        storages = {value: storage for storage, value in self.inputs.items()}
        inputs: dict[Storage, Value] = {}

        def not_computed(value: Value) -> Value:
            if value in self._made_by:
                while value not in copies and value in self._made_by:
                    value = self._made_by[value].before
                return copies[value]
            inputs[storages[value]] = graph.add_input(value, self.graph.strides.get(value))
            return inputs[storages[value]]

        copies = Copies(not_computed)
        graph.add_copies(self.nodes(startup, outputs), copies)
        graph.outputs = [copies[value] for value in outputs]
        for write in self.log:
            if write.at_startup == startup:
                graph.writes[copies[self.inputs[write.storage]]] = copies[write.after]
        return Phase(graph, list(inputs))


def _copied(value: Value) -> Value:
    assert value.node is not None
    return value.node.inputs[0]
