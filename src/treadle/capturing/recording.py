"""A compiled call, and the one straight-line function that guards and replays it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, final

import numpy as np

from treadle.backends.interrupts import Uninterrupted
from treadle.capturing import aliasing, graphs
from treadle.capturing.differentiable import Call, Kept, kept
from treadle.capturing.draft import Draft
from treadle.capturing.guards.announced import Announced, needs_own_check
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
    """The graph that a draft comes to, and where a replay finds its inputs."""

    def __init__(self, draft: Draft) -> None:
        recorder = draft.recorder
        #: The storage behind each input of the trace but the floats.
        self.storages = {value: storage for storage, value in recorder.inputs.items()}
        self._recorder = recorder
        self._floats = {value: variable for variable, value in recorder.graph.floats.items()}
        self.kept = {value: self._keep(draft, value) for value in draft.kept}
        self.graph, self.inputs = graphs.extract(
            recorder.graph, draft.outputs.values, draft.writes, draft.effects
        )

    def array(self, value: Value) -> str:
        code = self._recorder.code
        if value in self._floats:
            return f"{code(np.array)}({self._floats[value]})"
        found = self._recorder.given.found.get(self.storages[value])
        return found.array if found else code(self.storages[value].array)

    def _keep(self, draft: Draft, value: Value) -> str:
        code = self._recorder.code
        if value.node is not None or value in draft.writes:
            return f"{code(Kept)}({draft.outputs.array(value)})"
        storage = self.storages.get(value)
        found = storage and self._recorder.given.found.get(storage)
        if storage is None or (found and not found.is_tensor):
            return f"{code(Kept)}({self.array(value)})"
        if found:
            return f"{code(kept)}({found.variable})"
        return f"{code(Kept)}({code(storage.array)}, {code(storage)}, {code(storage)}.version)"

    def identity(self, draft: Draft) -> object:
        """Equal for two traces of one call only if a replay of either does the same."""
        given = self._recorder.given.found
        storages = [self.storages.get(value) for value in self.inputs]
        state = [None if storage in given else storage for storage in storages]
        return graphs.fingerprint(self.graph), state, draft.outputs.constants


@final
class Recording:
    """`replay(args, kwargs)` gives what the function would, or MISS or AUDIT."""

    def __init__(self, draft: Draft, on_failure: Callable[[Exception], None] | None) -> None:
        recorder = draft.recorder
        aliasing.require_no_aliasing(recorder)
        extract = _Extract(draft)
        self._identity = extract.identity(draft)
        #: The subject as it was for this trace, so that an audit makes the same stand-ins.
        self.subject = replace(draft.subject, lifted=dict(draft.subject.lifted))
        self.signature = recorder.given.signature
        self.settings = draft.settings
        #: If not, it serves only the call that was traced, and needs no guards.
        self.is_reusable = not draft.changed
        self.facts = [f for f in recorder.reach.ledger if f.guards and self.is_reusable]
        self.executable = draft.subject.programs.compile(extract.graph, recorder.backend)
        self.audits = 0
        self.new_state = recorder.new_state
        #: The facts that each call checks one by one, and the guard for all others.
        self.polled = list(filter(needs_own_check, self.facts))
        self.announced = Announced([f for f in self.facts if not f.polled], draft.epoch)

        code = recorder.code
        self._names = code.namespace
        self._names.update(MISS=MISS, AUDIT=AUDIT, mode=mode, failures=0)
        self._names.update(run=self.executable.run, backend=recorder.backend, left=_FIRST_AUDIT)
        guards = [
            *recorder.given.lines,
            *self.announced.lines(code),
            *(f"if not ({fact.test(code)}): return MISS" for fact in self.polled),
        ]
        body = [
            *block("try", guards),
            *block("except Exception", ["return MISS"]),
            "if left <= 0: return AUDIT",
            "left -= 1",
            *_launch(draft, extract, on_failure),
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

    def agrees_with(self, draft: Draft) -> bool:
        return _Extract(draft).identity(draft) == self._identity

    def audited(self) -> None:
        self.audits += 1
        self._names["left"] = _FIRST_AUDIT * _AUDIT_SPACING**self.audits


def _launch(draft: Draft, extract: _Extract, on_failure: Callable[..., None] | None) -> list[str]:
    recorder, outputs, code = draft.recorder, draft.outputs, draft.recorder.code
    fail = "raise failure" if on_failure is None else f"{code(on_failure)}(failure)"
    lines = [
        # Before the launch, so that no interrupt can leave a write that no version shows.
        *(f"{x}.version += 1" for storage in recorder.writes if (x := _storage(draft, storage))),
        f"arrays, failure = run({code.tuple(map(extract.array, extract.inputs))})",
        f"if failure is not None: failures += 1; {fail}",
        *outputs.lines,
    ]
    if outputs.effects:
        lines += block("if failure is None", outputs.effects)
    if stage := draft.stage:
        values = ", ".join(f"{code(value)}: {x}" for value, x in extract.kept.items())
        edges = code.tuple(f"{code(edge_of)}({recorder.variable_of(x)})" for x in stage.sources)
        results = code.tuple(outputs.tensors[x] for x in stage.results)
        lines.append(f"{code(Call)}({code(stage)}, backend, {{{values}}}, {edges}, {results})")
    if outputs.effects and draft.writes:
        lines = block(f"with {code(Uninterrupted)}()", lines)
    return [*lines, f"return {outputs.result}"]


def _storage(draft: Draft, storage: Storage) -> str | None:
    """How a replay spells a storage from outside."""
    if found := draft.recorder.given.found.get(storage):
        return f"{found.variable}._storage" if found.is_tensor else None
    return None if storage.array is None else draft.recorder.code(storage)
