"""A compiled call, and the one straight-line function that guards and replays it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, final

import numpy as np

from treadle.backends.interrupts import Uninterrupted
from treadle.capturing import trees
from treadle.capturing.guards.facts import Fact, Stays
from treadle.capturing.guards.watched import WatchedFacts
from treadle.capturing.replay import aliasing, audits
from treadle.capturing.replay.differentiable import Kept, Replayed, kept
from treadle.capturing.replay.fallback import Fallback
from treadle.capturing.tracing.call import TracedCall
from treadle.capturing.tracing.recorder import Recorder
from treadle.capturing.weak import is_held_weakly
from treadle.capturing.writer import block
from treadle.core.errors import NonFiniteError
from treadle.core.mode import mode
from treadle.core.programs import Unstored, launch
from treadle.core.tape import edge_of
from treadle.core.tensor import Tensor
from treadle.ir.graph import Value
from treadle.ir.subgraphs import fingerprint
from treadle.ir.symbolic import NeedsLength


@final
class NotReplayed:
    """What a replay returns in place of a result."""


#: A guard failed.
MISS = NotReplayed()
#: The guards hold, but it is time to trace again and compare.
AUDIT = NotReplayed()

Replay = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@final
class _Extract:
    """Where a replay finds the inputs of a traced call, and what it keeps for gradients."""

    def __init__(self, traced: TracedCall) -> None:
        recorder = traced.recorder
        #: The storage behind each input of the trace but the floats.
        self.storages = {value: storage for storage, value in recorder.inputs.items()}
        self._recorder = recorder
        self._floats = {value: variable for variable, value in recorder.graph.floats.items()}
        self.kept = {value: self._keep(traced, value) for value in traced.function.kept}
        #: The lengths that the program finds, which a backward pass is then given.
        counts = recorder.shapes.counts if traced.function.results else ()
        self.counts = list(map(traced.outputs.size, counts))
        self.inputs = traced.function.inputs

    def array(self, value: Value) -> str:
        code = self._recorder.code
        if value in self._floats:
            return f"{code(np.array)}({self._floats[value]})"
        found = self._recorder.given.found.get(self.storages[value])
        return found.array if found else code(self.storages[value].array)

    def _keep(self, traced: TracedCall, value: Value) -> str:
        code = self._recorder.code
        if value.node is not None or value in traced.function.writes:
            return f"{code(Kept)}({traced.outputs.array(value)})"
        storage = self.storages.get(value)
        found = storage and self._recorder.given.found.get(storage)
        if storage is None or (found and not found.is_tensor):
            return f"{code(Kept)}({self.array(value)})"
        if found:
            return f"{code(kept)}({found.variable})"
        return f"{code(Kept)}({code(storage.array)}, {code(storage)}, {code(storage)}.version)"

    def identity(self, traced: TracedCall) -> object:
        """Equal for two traces of one call only if a replay of either does the same."""
        given = self._recorder.given.found
        storages = [self.storages.get(value) for value in self.inputs]
        state = [None if storage in given else storage for storage in storages]
        return fingerprint(traced.function.graph), state, traced.outputs.constants


class _RunEagerly(Exception):
    """The call takes a path that the trace did not. Nothing has been stored.

    A check failed for which the function may have a handler, or it branched on a length that
    depends on values.
    """


@final
class _Failures:
    """Counts the failed checks of a recording, and raises them unless `handle` does otherwise."""

    def __init__(self, handle: Callable[[Exception], None] | None, catches: bool) -> None:
        self.count = 0
        self.catches = catches
        self.handle = handle

    def __call__(self, failure: Exception) -> None:
        if isinstance(failure, NeedsLength):
            raise _RunEagerly
        if self.catches and not isinstance(failure, NonFiniteError):
            raise _RunEagerly
        self.count += 1
        if self.handle is None:
            raise failure
        self.handle(failure)

    def fall_back(self, run: Replay, state: list[Tensor], args: Any, kwargs: Any) -> Any:
        given = (x for x in trees.leaves((args, kwargs)) if isinstance(x, Tensor))
        fallback = Fallback([*state, *given])
        try:
            return fallback.run(run, args, kwargs)
        finally:
            self.count += fallback.is_undone


@final
class Recording:
    """`replay(args, kwargs)` gives what the function would, or MISS or AUDIT.

    A third argument takes the place of `launch`.
    """

    def __init__(
        self,
        traced: TracedCall,
        on_failure: Callable[[Exception], None] | None,
        on_death: Callable[[Any], None],
    ) -> None:
        """`on_death` is called when an object dies without which it can serve no call."""
        recorder = traced.recorder
        aliasing.require_no_aliasing(recorder)
        extract = _Extract(traced)
        self._identity = extract.identity(traced)
        #: The subject as it was for this trace, so that an audit makes the same stand-ins.
        self.subject = replace(traced.subject, lifted=dict(traced.subject.lifted))
        self.signature = recorder.given.signature
        self.settings = traced.settings
        #: If not, it serves only the call that was traced, and needs no guards.
        self.is_reusable = not (traced.changed or traced.opaque)
        self.facts = list(recorder.dependencies.ledger)
        guarded = self.facts if self.is_reusable else []
        self.executable = traced.function.program(recorder.backend)
        #: Whether a replay does nothing but run the program, and whether it computes floats first.
        self.is_only_a_program = not (traced.outputs.effects or traced.function.results)
        self.reads_floats = bool(recorder.floats.roots)
        self.audits = 0
        self.slots, self.needed_at = recorder.shapes.slots, recorder.shapes.needed_at
        #: Sizes that it leaves to exact recordings, which are a little faster.
        self._left_to_others: set[tuple[int, ...]] = set()
        self.new_state = recorder.new_state
        #: The facts that each call checks one by one, and the guard for all others.
        self.polled = [fact for fact in guarded if fact.polled]
        self.watched = WatchedFacts([f for f in guarded if not f.polled], traced.epoch)

        code = recorder.code
        self._names = code.namespace
        self._names.update(MISS=MISS, AUDIT=AUDIT, mode=mode, launch=launch)
        self._failures = failures = _Failures(on_failure, recorder.graph.catches)
        self._names.update(program=self.executable, backend=recorder.backend, left=0)
        self.put_off_audit()
        every = audits.CALLS_BETWEEN_CHECKS
        guards = [
            *recorder.given.lines,
            *self._size_guards(recorder),
            *self.watched.lines(code),
            *(f"if not ({fact.test(code)}): return MISS" for fact in self.polled),
        ]
        body = [
            *block("try", guards),
            *block("except Exception", ["return MISS"]),
            *block(
                "if left <= 0", [f"if {code(audits.is_due)}(): return AUDIT", f"left = {every}"]
            ),
            "left -= 1",
            *_launch(traced, extract, failures),
        ]
        if failures.catches or recorder.shapes.counts:
            state = [fact.tensor for fact in self.facts if isinstance(fact, Stays)]
            call = f"{code(self.subject.run_eagerly)}, {code(state)}, args, kwargs"
            eagerly = f"return {code(failures.fall_back)}({call})"
            body = [*block("try", body), *block(f"except {code(_RunEagerly)}", ["pass"]), eagerly]
        written = [s for s in recorder.state() if s in recorder.writes]
        if locks := aliasing.locks_for([*written, *(x._storage for x in recorder.grad_owners())]):
            body = block(f"with {', '.join(map(code, locks))}", body)
        head = ["global left", f"if mode.__dict__ != {code(self.settings)}: return MISS"]
        parameters = "args, kwargs, launch=launch"
        self.replay: Callable[..., Any] = code.function("replay", parameters, [*head, *body])
        needed = filter(is_held_weakly, recorder.dependencies.objects())
        self._needed = [weakref.ref(x, on_death) for x in needed]
        #: What the lines refer to weakly and nothing else keeps, as a key that the function made.
        self._kept = [x for x in code.weak if x not in recorder.dependencies]
        recorder.seal()

    def _size_guards(self, recorder: Recorder) -> list[str]:
        code, shapes = recorder.code, recorder.shapes
        if recorder.graph.symbols is None:
            return []
        misfit = f"not {code(shapes.admit)}(sizes) or sizes in {code(self._left_to_others)}"
        return [f"sizes = {shapes.sizes}", f"if {misfit}: return MISS"]

    def leave_to(self, other: Recording) -> None:
        """If `other` is exact, miss the calls that have its sizes."""
        pairs = [(slot, other.signature.shapes.get(slot.label, ())) for slot in self.slots]
        found = all(slot.kind == "size" and slot.rank == len(shape) for slot, shape in pairs)
        if pairs and found and not other.slots:
            self._left_to_others.add(tuple(shape[slot.axis] for slot, shape in pairs))

    def replay_any_sizes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`replay`, for a call that no other recording has served."""
        result, left = self.replay(args, kwargs), set(self._left_to_others)
        if result is not MISS or not left:
            return result
        self._left_to_others.clear()
        if (result := self.replay(args, kwargs)) is MISS:
            self._left_to_others.update(left)
        return result

    @property
    def is_alive(self) -> bool:
        return all(x() is not None for x in self._needed)

    @property
    def failures(self) -> int:
        """How many replays have stored nothing, because a check in the program failed."""
        return self._failures.count

    def broken_facts(self) -> list[Fact]:
        needed = [x() for x in self._needed]  # none can die meanwhile
        is_alive = all(x is not None for x in needed)
        return [fact for fact in self.facts if is_alive and not fact.holds()]

    def agrees_with(self, traced: TracedCall) -> bool:
        return _Extract(traced).identity(traced) == self._identity

    def put_off_audit(self) -> None:
        self._names["left"] = audits.CALLS_BETWEEN_CHECKS


def _launch(traced: TracedCall, extract: _Extract, failures: _Failures) -> list[str]:
    recorder, outputs, function = traced.recorder, traced.outputs, traced.function
    code, given = recorder.code, recorder.given.found
    written = code(tuple(s for s in recorder.state() if s in recorder.writes))
    if arguments := [f for s, f in given.items() if s in recorder.writes and f.is_tensor]:
        written += f" + {code.tuple(f'{found.variable}._storage' for found in arguments)}"
    arrays = code.tuple(map(extract.array, extract.inputs))
    program, sizes = ("program.at(sizes)", "sizes") if recorder.graph.symbols else ("program", "()")
    lines = [f"arrays = launch({program}, {arrays}, {written}, {code(failures)})", *outputs.lines]
    if outputs.effects:
        lines += block(f"if type(arrays) is not {code(Unstored)}", outputs.effects)
    if function.results:
        values = ", ".join(f"{code(value)}: {x}" for value, x in extract.kept.items())
        edges = code.tuple(f"{code(edge_of)}({recorder.variable_of(x)})" for x in function.sources)
        results = code.tuple(outputs.tensors[x] for x in function.results)
        sizes += f" + {code.tuple(extract.counts)}" if extract.counts else ""
        call = f"{code(recorder)}, {code(function)}, backend, {sizes}, {{{values}}}"
        lines.append(f"{code(Replayed)}({call}, {edges}, {results})")
    if outputs.effects and function.writes:
        lines = block(f"with {code(Uninterrupted)}()", lines)
    return [*lines, f"return {outputs.result}"]
