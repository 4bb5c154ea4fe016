"""A compiled call, and the one straight-line function that guards and replays it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, final

import numpy as np

from treadle.backends.interrupts import Uninterrupted
from treadle.capturing.guards.watched import WatchedFacts, needs_own_check
from treadle.capturing.replay import aliasing, graphs
from treadle.capturing.replay.differentiable import Call, Kept, kept
from treadle.capturing.tracing.call import TracedCall
from treadle.capturing.writer import block
from treadle.core.mode import mode
from treadle.core.storage import Storage
from treadle.core.tape import edge_of
from treadle.ir.graph import Value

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
    """The graph that a traced call comes to, and where a replay finds its inputs."""

    def __init__(self, traced: TracedCall) -> None:
        recorder = traced.recorder
        #: The storage behind each input of the trace but the floats.
        self.storages = {value: storage for storage, value in recorder.inputs.items()}
        self._recorder = recorder
        self._floats = {value: variable for variable, value in recorder.graph.floats.items()}
        self.kept = {value: self._keep(traced, value) for value in traced.kept}
        self.graph, self.inputs = graphs.extract(
            recorder.graph, traced.outputs.values, traced.writes, traced.effects
        )

    def array(self, value: Value) -> str:
        code = self._recorder.code
        if value in self._floats:
            return f"{code(np.array)}({self._floats[value]})"
        found = self._recorder.given.found.get(self.storages[value])
        return found.array if found else code(self.storages[value].array)

    def _keep(self, traced: TracedCall, value: Value) -> str:
        code = self._recorder.code
        if value.node is not None or value in traced.writes:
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
        return graphs.fingerprint(self.graph), state, traced.outputs.constants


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
        self.executable = traced.subject.programs.compile(extract.graph, recorder.backend)
        self.audits = 0
        self.new_state = recorder.new_state
        #: The facts that each call checks one by one, and the guard for all others.
        self.polled = list(filter(needs_own_check, self.facts))
        self.watched = WatchedFacts([f for f in self.facts if not f.polled], traced.epoch)

        code = recorder.code
        self._names = code.namespace
        self._names.update(MISS=MISS, AUDIT=AUDIT, mode=mode, failures=0)
        self._names.update(run=self.executable.run, backend=recorder.backend, left=_FIRST_AUDIT)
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
            *_launch(traced, extract, on_failure),
        ]
        written = [s for s in recorder.state() if s in recorder.writes]
        if locks := aliasing.locks_for([*written, *(x._storage for x in recorder.grad_owners())]):
            body = block(f"with {', '.join(map(code, locks))}", body)
        head = ["global left, failures", f"if mode.__dict__ != {code(self.settings)}: return MISS"]
        self.replay: Replay = code.function("replay", "args, kwargs", [*head, *body])
        recorder.seal()

    @property
    def failures(self) -> int:
        """How many replays have stored nothing, because a check in the program failed."""
        return self._names["failures"]

    def agrees_with(self, traced: TracedCall) -> bool:
        return _Extract(traced).identity(traced) == self._identity

    def audited(self) -> None:
        self.audits += 1
        self._names["left"] = _FIRST_AUDIT * _AUDIT_SPACING**self.audits


def _launch(
    traced: TracedCall, extract: _Extract, on_failure: Callable[..., None] | None
) -> list[str]:
    recorder, outputs, code = traced.recorder, traced.outputs, traced.recorder.code
    fail = "raise failure" if on_failure is None else f"{code(on_failure)}(failure)"
    lines = [
        # Before the launch, so that no interrupt can leave a write that no version shows.
        *(f"{x}.version += 1" for s in recorder.writes if (x := _storage(traced, s))),
        f"arrays, failure = run({code.tuple(map(extract.array, extract.inputs))})",
        f"if failure is not None: failures += 1; {fail}",
        *outputs.lines,
    ]
    if outputs.effects:
        lines += block("if failure is None", outputs.effects)
    if stage := traced.stage:
        values = ", ".join(f"{code(value)}: {x}" for value, x in extract.kept.items())
        edges = code.tuple(f"{code(edge_of)}({recorder.variable_of(x)})" for x in stage.sources)
        results = code.tuple(outputs.tensors[x] for x in stage.results)
        lines.append(f"{code(Call)}({code(stage)}, backend, {{{values}}}, {edges}, {results})")
    if outputs.effects and traced.writes:
        lines = block(f"with {code(Uninterrupted)}()", lines)
    return [*lines, f"return {outputs.result}"]


def _storage(traced: TracedCall, storage: Storage) -> str | None:
    """How a replay spells a storage from outside."""
    if found := traced.recorder.given.found.get(storage):
        return f"{found.variable}._storage" if found.is_tensor else None
    return None if storage.array is None else traced.recorder.code(storage)
