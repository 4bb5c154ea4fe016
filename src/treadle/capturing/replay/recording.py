"""A compiled call, and the one straight-line function that guards and replays it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, final

import numpy as np

from treadle.backends.interrupts import Uninterrupted
from treadle.capturing.guards.watched import WatchedFacts, needs_own_check
from treadle.capturing.replay import aliasing
from treadle.capturing.replay.differentiable import Kept, Replayed, kept
from treadle.capturing.tracing.call import TracedCall
from treadle.capturing.writer import block
from treadle.core.mode import mode
from treadle.core.programs import Unstored, launch
from treadle.core.tape import edge_of
from treadle.ir.graph import Value
from treadle.ir.subgraphs import fingerprint

_FIRST_AUDIT = 16
_AUDIT_SPACING = 8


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


@final
class _Failures:
    """Counts the failed checks of a recording, and raises them unless `handle` does otherwise."""

    def __init__(self, handle: Callable[[Exception], None] | None) -> None:
        self.count = 0
        self.handle = handle

    def __call__(self, failure: Exception) -> None:
        self.count += 1
        if self.handle is None:
            raise failure
        self.handle(failure)


@final
class Recording:
    """`replay(args, kwargs)` gives what the function would, or MISS or AUDIT."""

    def __init__(self, traced: TracedCall, on_failure: Callable[[Exception], None] | None) -> None:
        recorder = traced.recorder
        aliasing.require_no_aliasing(recorder)
        extract = _Extract(traced)
        self._identity = extract.identity(traced)
        #: The subject as it was for this trace, so that an audit makes the same stand-ins.
        self.subject = replace(traced.subject, lifted=dict(traced.subject.lifted))
        self.signature = recorder.given.signature
        self.settings = traced.settings
        #: If not, it serves only the call that was traced, and needs no guards.
        self.is_reusable = not traced.changed
        self.facts = [f for f in recorder.reach.ledger if f.guards and self.is_reusable]
        self.executable = traced.function.program(recorder.backend)
        self.audits = 0
        self.new_state = recorder.new_state
        #: The facts that each call checks one by one, and the guard for all others.
        self.polled = list(filter(needs_own_check, self.facts))
        self.watched = WatchedFacts([f for f in self.facts if not f.polled], traced.epoch)

        code = recorder.code
        self._names = code.namespace
        self._names.update(MISS=MISS, AUDIT=AUDIT, mode=mode, launch=launch)
        self._failures = failures = _Failures(on_failure)
        self._names.update(program=self.executable, backend=recorder.backend, left=_FIRST_AUDIT)
        guards = [
            *recorder.given.lines,
            *self.watched.lines(code),
            *(f"if not ({fact.test(code)}): return MISS" for fact in self.polled),
        ]
        body = [
            *block("try", guards),
            *block("except Exception", ["return MISS"]),
            "if left <= 0: return AUDIT",
            "left -= 1",
            *_launch(traced, extract, failures),
        ]
        written = [s for s in recorder.state() if s in recorder.writes]
        if locks := aliasing.locks_for([*written, *(x._storage for x in recorder.grad_owners())]):
            body = block(f"with {', '.join(map(code, locks))}", body)
        head = ["global left", f"if mode.__dict__ != {code(self.settings)}: return MISS"]
        self.replay: Replay = code.function("replay", "args, kwargs", [*head, *body])
        recorder.seal()

    @property
    def failures(self) -> int:
        """How many replays have stored nothing, because a check in the program failed."""
        return self._failures.count

    def agrees_with(self, traced: TracedCall) -> bool:
        return _Extract(traced).identity(traced) == self._identity

    def audited(self) -> None:
        self.audits += 1
        self._names["left"] = _FIRST_AUDIT * _AUDIT_SPACING**self.audits


def _launch(traced: TracedCall, extract: _Extract, failures: _Failures) -> list[str]:
    recorder, outputs, function = traced.recorder, traced.outputs, traced.function
    code, given = recorder.code, recorder.given.found
    written = code(tuple(s for s in recorder.state() if s in recorder.writes))
    if arguments := [f for s, f in given.items() if s in recorder.writes and f.is_tensor]:
        written += f" + {code.tuple(f'{found.variable}._storage' for found in arguments)}"
    arrays = code.tuple(map(extract.array, extract.inputs))
    lines = [f"arrays = launch(program, {arrays}, {written}, {code(failures)})", *outputs.lines]
    if outputs.effects:
        lines += block(f"if type(arrays) is not {code(Unstored)}", outputs.effects)
    if function.results:
        values = ", ".join(f"{code(value)}: {x}" for value, x in extract.kept.items())
        edges = code.tuple(f"{code(edge_of)}({recorder.variable_of(x)})" for x in function.sources)
        results = code.tuple(outputs.tensors[x] for x in function.results)
        call = f"{code(recorder)}, {code(function)}, backend, {{{values}}}"
        lines.append(f"{code(Replayed)}({call}, {edges}, {results})")
    if outputs.effects and function.writes:
        lines = block(f"with {code(Uninterrupted)}()", lines)
    return [*lines, f"return {outputs.result}"]
