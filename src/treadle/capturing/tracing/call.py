"""Trace one call of a function: its graph, and all that the graph depends on."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np

from treadle import system
from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.backends.interrupts import signals_held
from treadle.backends.precision import matmul
from treadle.capturing import trees
from treadle.capturing.guards.dependencies import Opaque
from treadle.capturing.guards.facts import Fact, Functions, Holds, Probe
from treadle.capturing.guards.handover import Reader, hand_over
from treadle.capturing.guards.observer import Observer
from treadle.capturing.guards.origin import Origin
from treadle.capturing.guards.places import Attribute, Place
from treadle.capturing.guards.stand_ins import Swap
from treadle.capturing.guards.values import is_traced
from treadle.capturing.replay import aliasing
from treadle.capturing.replay.differentiable import sources_of
from treadle.capturing.replay.outputs import Outputs
from treadle.capturing.tracing.floats import Number, ValueNeeded
from treadle.capturing.tracing.recorder import Recorder
from treadle.capturing.tracing.shapes import ExactSizesNeeded, History
from treadle.capturing.tracing.side_effects import Changes
from treadle.core import epoch
from treadle.core.errors import CaptureError
from treadle.core.mode import Mode, mode, using
from treadle.core.storage import Storage
from treadle.core.tape import anomaly
from treadle.core.tensor import Tensor
from treadle.core.traced import TracedFunction
from treadle.core.watched import WatchedDict, WatchedList
from treadle.ir.types import Shape
from treadle.ops.exchange import from_numpy
from treadle.ops.promotion import get_default_dtype, set_default_dtype


@final
@dataclass
class Subject:
    """A function to be recorded, and what earlier recordings have shown about it."""

    name: str
    run: Callable[..., Any]
    #: The user's own function, which names the arguments.
    function: Callable[..., Any]
    #: Everything else that `run` reads, by name.
    roots: Mapping[str, object] = field(default_factory=dict)
    #: The places whose float or tensor has changed, and is therefore read at each call.
    lifted: dict[Hashable, tuple[Place, str]] = field(default_factory=dict)
    #: The arguments and places whose floats have to be constants.
    fixed: set[Hashable] = field(default_factory=set)
    #: The shape that each argument must have, once known; None if any will do.
    shapes: dict[str, Shape] | None = None
    #: The sizes that it has been recorded for; None once it has failed on symbols.
    history: History | None = field(default_factory=dict)
    #: How it has failed on them.
    why_exact: str = ""
    #: Gives the back end that NumPy arguments go to.
    array_backend: Callable[[], Backend] = field(default=lambda: CPU)

    def run_eagerly(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def as_tensor(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x
            return from_numpy(x).to(self.array_backend().device)

        args, kwargs = trees.mapped(as_tensor, (args, kwargs))
        return self.run(*args, **kwargs)

    def check_shapes(self, given: Mapping[str, Shape]) -> None:
        for name, shape in (self.shapes or {}).items():
            if given.get(name, shape) != shape:
                raise CaptureError.at(
                    f"The shapes are fixed for {self.name}: expected {name} of shape "
                    f"{list(shape)}, but got {list(given[name])}.",
                    "Drop or pad the odd batch, or make the step without fixed_shapes=True.",
                )

    def learn(self, fact: Fact) -> None:
        """Make an input of what `fact` is about, if it can be one, since it has changed."""
        if not isinstance(fact, Holds) or fact.place.identity in self.lifted:
            return
        if fact.place.owner is None or not fact.place.takes_stand_ins:
            return
        if fact.holds():
            return
        kinds = {type(fact.value), type(fact.place.read())}
        if kinds <= {float, np.float64} or (kinds == {Tensor} and not _is_state(fact.place)):
            self.lifted[fact.place.identity] = (fact.place, fact.label)


def _is_state(place: Place) -> bool:
    """Whether `place` is in a watched dict or list, where Treadle tells tensors by identity."""
    return isinstance(place.owner, WatchedDict | WatchedList)


def settings() -> dict[str, Any]:
    """The calling thread's `mode`, with its defaults filled in so that one `==` compares it."""
    for name in Mode.__annotations__:
        vars(mode).setdefault(name, getattr(Mode, name))
    return dict(vars(mode))


def _checkable(facts: Sequence[Fact]) -> list[Fact]:
    """Those of `facts` that a backward pass can check when it runs, long after the call."""
    found = []
    for fact in dict.fromkeys(facts):
        value = fact.value if isinstance(fact, Holds) else None
        if type(value) is Number:
            raise ValueNeeded(value.roots)
        if not is_traced(value):
            found.append(fact)
    return found


_LIFTED = (float, np.float64, Tensor)
#: The modules whose functions users replace, and through which Treadle's layers call them.
_PATCHED = ("treadle.nn.functional", "treadle.autograd")


def _global_settings() -> list[Fact]:
    return [
        Probe(get_default_dtype, "the default dtype", None, False, set_default_dtype),
        Holds(Attribute(matmul, "precision"), "the precision of products", None, False),
        Holds(Attribute(anomaly, "enabled"), "anomaly detection", None, False),
        Holds(Attribute(anomaly, "check_nan"), "anomaly detection", None, False),
        *(Functions(sys.modules[name]) for name in _PATCHED if name in sys.modules),
    ]


_running: set[TracedCall] = set()


def _abandon_traces() -> None:
    """In a child, undo what the threads that were left behind were in the middle of."""
    for traced in [x for x in _running if x.recorder.floats.thread != threading.get_ident()]:
        Changes(traced.recorder, disturbed=True).undo()
        traced.recorder.dependencies.stand_ins.put_back()
        _running.remove(traced)


system.register_at_fork(after_in_child=_abandon_traces)


@final
class TracedCall:
    """A finished trace, not yet compiled."""

    def __init__(
        self, subject: Subject, fixed: set[Hashable], pinned: set[Storage], history: History | None
    ) -> None:
        self.subject = subject
        self.settings = settings()
        #: An epoch in which all facts held.
        self.epoch = 0
        self.recorder = Recorder(subject.name, subject.run, fixed, pinned, history)
        self.recorder.given.array_backend = subject.array_backend()
        #: What is different after the call, in words and by its name. It is a library's own state
        #: or somebody else's doing, and the recording serves this call alone.
        self.changed: dict[str, str] = {}
        #: Whether an installed package changed some of that.
        self.changed_a_package = False

    @property
    def opaque(self) -> Opaque | None:
        return self.recorder.dependencies.opaque

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[Storage]:
        """Run the function. If storages come back, it has to be traced again with those pinned."""
        subject, recorder, dependencies = self.subject, self.recorder, self.recorder.dependencies
        observer = Observer(dependencies)
        with self._lifted(), using(**self.settings):
            arguments, keywords = recorder.given.arguments(subject.function, args, kwargs)
            subject.check_shapes(recorder.given.signature.shapes)
            for fact in _global_settings():
                dependencies.ledger.add(fact)
            for label, root in {subject.name: subject.function, **subject.roots}.items():
                dependencies.add(root, label)
            dependencies.methods(Tensor)
            hand_over(dependencies, subject.roots.values(), Reader.TREADLE)
            observer.expect(subject.function, arguments, keywords)
            try:
                with recorder.active():
                    observer.run(lambda: self._run(observer, arguments, keywords))
                self._refuse_other_changes()
                dependencies.guard_tensors_in(recorder.inputs)
            except BaseException:
                Changes(recorder, observer.disturbed).undo()
                raise
            self.epoch = epoch.current
            self.changes = changes = Changes(recorder, observer.disturbed)
            error, conflicts = changes.objection(), aliasing.conflicts(recorder)
            if error or conflicts:
                changes.undo()
            if error:
                raise error
            self.changed = changes.in_words()
            if dependencies.filled_a_cache:
                self.changed.setdefault("a cache", "a functools cache was filled")
            authors = {write.author for write in changes.writes}
            self.changed_a_package = Origin.INSTALLED in authors or bool(changes.requested)
        return conflicts

    @contextlib.contextmanager
    def _lifted(self) -> Iterator[None]:
        """Make stand-ins for the places that are read at each call."""
        recorder, lifted = self.recorder, self.subject.lifted
        stand_ins = recorder.dependencies.stand_ins
        for key, (place, label) in list(lifted.items()):
            if place.owner is None:
                del lifted[key]
            elif type(value := place.read()) in _LIFTED and key not in recorder.floats.fixed:
                stand_in = recorder.given.fetch(value, place.expression(recorder.code), label, key)
                stand_ins.swaps[key] = Swap(place, label, value, stand_in)
        _running.add(self)
        try:
            yield
        finally:
            stand_ins.put_back()
            _running.discard(self)
        for key in stand_ins.swaps.keys() - stand_ins.used:
            del lifted[key]

    def _run(self, observer: Observer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        recorder = self.recorder
        result = self.subject.run(*args, **kwargs)
        if recorder.dependencies.may_test_types:
            recorder.shapes.give_up()
            if recorder.floats.roots:
                raise ValueNeeded(frozenset(recorder.floats.roots))
        if recorder.refusals:
            raise recorder.refusals[0]
        if observer.differentiated and recorder.histories:
            label, source = next(iter(recorder.histories.items()))
            raise CaptureError.at(
                f"{recorder.name} takes gradients, and {label} was computed outside it from "
                "tensors that need them. A replay could not follow that history.",
                f"Compute {label} inside the function, or .detach() it.",
                source,
            )
        self.outputs = Outputs(recorder, result)
        results = [x for x in self.outputs.tensors if x.requires_grad]
        self.function = TracedFunction(
            recorder,
            self.outputs.values,
            writes=dict(recorder.finish([]).writes),
            effects=[node for node in recorder.graph.nodes if node.has_effect],
            results=results,
            sources=sources_of(recorder, results),
        )
        if results:
            # Now, while the observer sees what the hooks of the backward pass read.
            start = len(recorder.dependencies.ledger.noted)
            self.function.keep_for_gradients()
            recorder.read_backward = _checkable(recorder.dependencies.ledger.noted[start:])

    def _refuse_other_changes(self) -> None:
        name = self.subject.name
        self.recorder.given.refuse_changes(name, self.recorder.writes)
        for setting, value in self.settings.items():
            if getattr(mode, setting) != value:
                raise CaptureError.at(
                    f"{name} leaves the {setting} mode changed, which a replay would not do again.",
                    "Change it in a `with` block.",
                )


def trace_call(subject: Subject, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedCall:
    """Trace a call, and once more if only the first use of something made it unfit for others."""
    first = None
    try:
        with signals_held():
            first = _with_stand_ins(subject, args, kwargs)
            if not first.changed or first.opaque or first.changed_a_package:
                return first
            first.recorder.new_state.withdraw()
            second = _with_stand_ins(subject, args, kwargs)
            if not (second.changes.writes or second.changed_a_package):
                first = second
                return second
            second.changes.undo()  # the function is called once, not twice
            first.recorder.new_state.put_back()
            return first
    except BaseException:  # perhaps from a signal handler, after the trace
        if first is not None:
            first.recorder.new_state.withdraw()
        raise


def _with_stand_ins(subject: Subject, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedCall:
    """Trace a call, again and again with fewer stand-ins until none is in the way."""
    fixed, pinned, history = set(subject.fixed), set[Storage](), subject.history
    why_exact = subject.why_exact
    while True:
        attempt = TracedCall(subject, fixed, pinned, history)
        roots = attempt.recorder.floats.roots
        try:
            conflicts = attempt.trace(args, kwargs)
        except ValueNeeded as needed:
            fixed |= needed.roots
        except ExactSizesNeeded:
            history, why_exact = None, "it can tell a symbol from an int"
        except Exception as error:
            if attempt.recorder.shapes.given:
                # If the error is the function's own, it comes again with numbers.
                history, why_exact = None, f"with symbols it raised {type(error).__name__}: {error}"
                continue
            # It may have failed only on a stand-in, as by testing `type(x)` or `x is w`.
            twice = aliasing.reached_twice(attempt.recorder)
            if not (roots or twice) or isinstance(error, CaptureError):
                if attempt.recorder.shapes.assumed and not isinstance(error, CaptureError):
                    error.add_note(
                        f"{subject.name} was being recorded, and that takes each size that depends "
                        "on values to be at least 2, whatever it is in this call."
                    )
                raise
            if twice:
                pinned |= twice
            else:
                fixed |= roots
        else:
            if not conflicts:
                attempt.recorder.shapes.close()
                subject.fixed, subject.history = fixed, attempt.recorder.shapes.history()
                subject.why_exact = why_exact
                if subject.shapes is not None:
                    subject.shapes.update(attempt.recorder.given.signature.shapes)
                return attempt
            pinned |= conflicts
