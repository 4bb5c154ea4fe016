"""The trace of a captured call: it notes what the graph takes from outside, and leaves there."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Container, Hashable, Iterator, Sequence
from typing import Any, final

from treadle import system
from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.backends.interrupts import signals_held
from treadle.capturing.guards import contents
from treadle.capturing.guards.catching import may_catch
from treadle.capturing.guards.dependencies import Dependencies
from treadle.capturing.guards.facts import Fact, Holds, Members
from treadle.capturing.guards.handover import search_again
from treadle.capturing.guards.observer import Observer
from treadle.capturing.guards.places import Place
from treadle.capturing.tracing.first_use import NewState
from treadle.capturing.tracing.floats import (
    Floats,
    Number,
    ValueNeeded,
    counted_size_needed,
    numbers_in,
    type_of_number,
)
from treadle.capturing.tracing.inputs import Inputs
from treadle.capturing.tracing.shapes import History, Shapes, substitute_for
from treadle.capturing.writer import Code
from treadle.core.errors import CaptureError, user_source
from treadle.core.mode import mode, using
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor, leaked
from treadle.core.trace import Trace
from treadle.core.watched import WatchedDict
from treadle.ir.dtypes import float64
from treadle.ir.graph import Graph, Source, Value
from treadle.ir.op import Operand, Params, Primitive
from treadle.ir.primitives.creation import full
from treadle.ir.primitives.pointwise import cast
from treadle.ir.primitives.views import expand
from treadle.ir.types import TensorType

#: One thread traces at a time, since a function may change shared state and then restore it.
tracing = threading.RLock()


def free_after_fork(lock: Any) -> None:
    """In a child, release `lock` if a thread that was left behind holds it."""
    if not lock._is_owned():
        lock._at_fork_reinit()


system.register_at_fork(after_in_child=lambda: free_after_fork(tracing))


@final
class _Graph(Graph):
    """Makes an input of each float that is a stand-in, where a constant would have been."""

    def __init__(self) -> None:
        super().__init__()
        #: By the variable that has the float in a replay.
        self.floats: dict[str, Value] = {}
        #: Whether the function has a handler around some check, for an error that a trace lacks.
        self.catches = False

    def add(self, op: Primitive, operands: Sequence[Operand], params: Params) -> tuple[Value, ...]:
        if op is full and type(number := params["value"]) is Number:
            if not number.computed and number.variable not in self.floats:
                self.floats[number.variable] = self.add_input(TensorType((), float64))
            value = cast(number.computed or self.floats[number.variable], dtype=params["dtype"])
            return (expand(value, shape=params["shape"]) if params["shape"] else value,)
        for number in numbers_in(params):
            raise counted_size_needed() if number.computed else ValueNeeded(number.roots)
        values = super().add(op, operands, params)
        if not self.catches and self.nodes and self.nodes[-1].has_effect:
            self.catches = may_catch(sys._getframe(), Observer.run.__code__)
        return values


class Recorder(Trace):
    graph: _Graph

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fixed: Container[Hashable],
        pinned: Collection[Storage],
        history: History | None,
    ) -> None:
        super().__init__(name)
        #: The function that is being traced.
        self.run = run
        self.graph = _Graph()
        self.code = Code()
        self.dependencies = Dependencies(self.name)
        self.floats = Floats(self.code, fixed)
        self.shapes = Shapes(history, self.floats)
        self.given = Inputs(self.code, self.dependencies, self.floats, self.shapes, pinned)
        self.dependencies.on_tensor_attribute = self.given.require_no_attributes
        self.dependencies.substitute = self.substitute
        self.new_state = NewState()
        #: What a replay calls once its program has succeeded.
        self.afterwards: list[Callable[[], None]] = []
        #: The line that changed each attribute or item of a watched object.
        self.changes: dict[tuple[int, Any], Source | None] = {}
        #: The first use of each input with a history, by which gradients would have to leave.
        self.histories: dict[str, Source | None] = {}
        #: What the user's code in a backward pass reads: hooks, and rules of the user's own.
        self.read_backward: list[Fact] = []
        self._grads_before: dict[int, tuple[Tensor, Any]] = {}
        self._versions: dict[Storage, int] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.graph.symbols = self.shapes
        with signals_held(), tracing, using(trace=self):
            self.floats.thread = threading.get_ident()
            try:
                yield
            finally:
                self.floats.thread = None
                self.graph.symbols = self.shapes if self.shapes.atoms else None

    def substitute(self, function: object, argument: object) -> Callable[[Any], Any] | None:
        """What to call in place of a built-in that would see through a stand-in."""
        if function is type and type(argument) is Number:
            return type_of_number
        return substitute_for(function, argument)

    def take_new_state(self, grown: Members) -> None:
        """Accept the items that a watched dict has gained, and guard them."""
        self.new_state.add(grown)
        self.dependencies.ledger.remove((Members, id(grown.container), grown.deep))
        search_again(self.dependencies, grown.container)

    def seal(self) -> None:
        """End the recording. Backward passes may still be traced, but can add no guards."""
        self.floats.sealed = True
        self.new_state = NewState()
        self.given.let_go()
        self.dependencies = self.given.dependencies = Dependencies(self.name)
        self.code = self.given.code = self.floats.code = Code()

    @property
    def backend(self) -> Backend:
        return next((s.backend for s in self.values if s.backend is not CPU), CPU)

    def state(self) -> list[Storage]:
        """The real storages that it has met, which every replay will use."""
        return [storage for storage in self.inputs if storage not in self.given.found]

    def _is_state(self, tensor: Tensor) -> bool:
        """Whether it is a real tensor, and not just a view or `.detach()` of one, made inside."""
        if tensor._array is None:
            return False
        return tensor in self.dependencies or tensor._storage not in self.dependencies.storages

    def variable_of(self, tensor: Tensor) -> str | None:
        """How a replay spells `tensor`, unless that exists only in the trace."""
        if self._is_state(tensor):
            return self.code(tensor)
        found = self.given.found.get(tensor._storage)
        return found.variable if found and found.stand_in is tensor and found.is_tensor else None

    def _whole(self, tensor: Tensor) -> Value:
        storage = tensor._storage
        if storage not in self.values and storage not in self.given.found:
            if tensor._array is None:
                raise leaked()
            storage.watched = True
        if mode.grad and storage.array is not None and not self.floats.sealed:
            self._note_history(tensor if tensor._base is None else tensor._base[0])
        return super()._whole(tensor)

    def _note_history(self, base: Tensor) -> None:
        if base._edge is None:
            return
        if found := self.given.found.get(base._storage):
            if found.history is not None:
                self.histories.setdefault(found.label, user_source())
        elif base in self.dependencies and base._storage.array is not None:
            raise CaptureError.at(
                f"{self.name} uses a tensor that was computed outside it from others that need "
                "gradients, and a replay could not follow that history.",
                "Compute it inside the function, pass it as an argument, or .detach() it.",
            )

    def version_of(self, storage: Storage) -> int:
        # Replays move the real versions on, and may do so before a backward pass is traced.
        return self._versions.setdefault(storage, storage.version) + self.writes.get(storage, 0)

    def grad_of(self, tensor: Tensor) -> Tensor | None:
        if id(tensor) in self.grads:
            return self.grads[id(tensor)][1]
        variable = self.variable_of(tensor)
        if variable is None or self.floats.sealed:
            return tensor._grad
        if id(tensor) not in self._grads_before:
            found = self.given.found.get(tensor._storage)
            real = tensor if found is None else found.real
            before = self.given.fetch(real._grad, f"{variable}._grad", ".grad", None)
            self._grads_before[id(tensor)] = (tensor, before)
        return self._grads_before[id(tensor)][1]

    def grad_owners(self) -> list[Tensor]:
        """The real tensors whose `.grad` it read or set."""
        pairs = [*self._grads_before.values(), *self.grads.values()]
        return [tensor for tensor, _ in pairs if self._is_state(tensor)]

    def changed_grads(self) -> list[tuple[str, Tensor | None]]:
        """The variable of each tensor from outside whose `.grad` is set, and what to."""
        before = self._grads_before
        return [
            (variable, grad)
            for key, (tensor, grad) in self.grads.items()
            if (variable := self.variable_of(tensor))
            and not (key in before and before[key][1] is grad)
        ]

    def setting(self, owner: object, key: object) -> None:
        self.changes.setdefault((id(owner), key), user_source())
        if isinstance(owner, WatchedDict) and key in owner.live and owner in self.dependencies:
            # All of its numbers are about to be written into the graph as constants.
            contents.list_contents(self.dependencies, owner)

    def depends_on_offset(self, tensor: Tensor, operation: str) -> None:
        self.given.require_no_offset(tensor, operation)

    def from_host(self, operation: str) -> None:
        raise CaptureError.at(
            f"{operation} takes data from outside the graph: a replay of {self.name} would not "
            "read the NumPy array again.",
            "Pass the array as an argument, where it arrives as a tensor, or make the tensor "
            "once, outside.",
        )


def guard(place: Place, label: str) -> None:
    """Make the recording depend on `place`, which Treadle's own code reads."""
    if isinstance(mode.trace, Recorder):
        mode.trace.dependencies.ledger.note(place.identity, lambda: Holds(place, label, None, True))


def afterwards(action: Callable[[], None]) -> None:
    """Call `action` now or, in a recording, after each replay that succeeds."""
    if isinstance(mode.trace, Recorder):
        mode.trace.afterwards.append(action)
    else:
        action()
