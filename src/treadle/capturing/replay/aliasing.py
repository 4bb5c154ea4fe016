"""A program may write only to memory that none of its other inputs reaches."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from treadle import system
from treadle.capturing.guards.facts import Probe, Stays
from treadle.capturing.tracing.inputs import Input
from treadle.capturing.tracing.recorder import Recorder, free_after_fork
from treadle.core.errors import CaptureError
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor
from treadle.ir.types import Array

_locks: weakref.WeakKeyDictionary[Storage, Any] = weakref.WeakKeyDictionary()
system.register_at_fork(after_in_child=lambda: list(map(free_after_fork, _locks.values())))


def locks_for(storages: Iterable[Storage]) -> list[Any]:
    """The locks of `storages`, in the order to take them in. Those that have none share one."""
    storages = list(storages)
    locks = {_locks[storage] for storage in storages if storage in _locks}
    spare = next(iter(locks), None) or threading.RLock()
    return sorted({_locks.setdefault(storage, spare) for storage in storages}, key=id)


def _overlap(x: Array, y: Array) -> bool:
    # NumPy hands the call to CuPy for its arrays.
    return isinstance(x, np.ndarray) == isinstance(y, np.ndarray) and bool(np.shares_memory(x, y))


def _lent(x: Any) -> Array | None:
    """The array of a tensor or storage whose memory others may have too, or a NumPy array."""
    if isinstance(x, Tensor):
        return x._array if x._storage.lent else None
    if isinstance(x, Storage):
        return x.array if x.lent else None
    return x


def lent_apart(written: Sequence[Any], read: Sequence[Any]) -> bool:
    """Whether the lent memory among `written` is writable, and overlaps no other."""
    targets = [array for array in map(_lent, written) if array is not None]
    if not targets:
        return True
    others = [*targets, *(array for array in map(_lent, read) if array is not None)]
    return all(
        getattr(target.flags, "writeable", True)
        and not any(_overlap(target, other) for other in others[i + 1 :])
        for i, target in enumerate(targets)
    )


def apart(written: Sequence[Any], read: Sequence[Any], state: Sequence[Storage]) -> bool:
    """Whether the `written` inputs have their storages and their memory to themselves."""
    storages = [x._storage for x in written if isinstance(x, Tensor)]
    distinct = set(storages)
    return (
        len(distinct) == len(storages)
        and not any(isinstance(x, Tensor) and x._storage in distinct for x in read)
        and lent_apart(written, [*read, *state])
    )


def reached_twice(recorder: Recorder) -> set[Storage]:
    """The storages of the inputs that the function could find among its state as well."""
    return {
        f.real._storage for f in recorder.given.found.values() if f.real in recorder.dependencies
    }


def _forbidden(recorder: Recorder) -> dict[Input, frozenset[Storage]]:
    """For each input, the storages of the state that it cannot share and still have a stand-in."""
    state = recorder.state()
    tensors = [fact.tensor for fact in recorder.dependencies.ledger if isinstance(fact, Stays)]
    everything = frozenset([*state, *(x._storage for x in (*tensors, *recorder.grad_owners()))])
    updated = frozenset(storage for storage in state if storage in recorder.writes)
    return {
        found: everything
        if storage in recorder.writes or found.stand_in._requires_grad
        else updated
        for storage, found in recorder.given.found.items()
    }


def conflicts(recorder: Recorder) -> set[Storage]:
    """The storages that the function reached in two ways which the trace took for different."""
    users = collections.Counter(found.real._storage for found in recorder.given.found.values())
    return {
        found.real._storage
        for found, forbidden in _forbidden(recorder).items()
        if found.real._storage in forbidden
        or (users[found.real._storage] > 1 and found.stand_in._storage in recorder.writes)
    }


def require_no_aliasing(recorder: Recorder) -> None:
    """Add the guards that keep the inputs of later calls as separate as those of this one."""
    code, given, state = recorder.code, recorder.given, recorder.state()
    inputs = list(given.found.values())
    written = [found for found in inputs if found.stand_in._storage in recorder.writes]
    read = [found for found in inputs if found.stand_in._storage not in recorder.writes]
    updated = [storage for storage in state if storage in recorder.writes]
    if not lent_apart(
        [*updated, *(found.real for found in written)],
        [*(s for s in state if s not in recorder.writes), *(found.real for found in read)],
    ):
        raise CaptureError.at(
            f"{recorder.name} writes to memory that it also reaches through a NumPy array or "
            "another tensor made from one, and a replay would not see the write there.",
            "Pass a copy, or take both as views of one tensor.",
        )

    given.require_distinct()
    for found, forbidden in _forbidden(recorder).items():
        if found.is_tensor and forbidden:
            given.require(f"{found.variable}._storage not in {code(forbidden)}")
    variables = [code.tuple(found.variable for found in group) for group in (written, read)]
    if written:
        given.require(f"{code(apart)}({variables[0]}, {variables[1]}, {code(state)})")

    # Lending a storage starts a new epoch, so the usual case costs nothing per call.
    def lent() -> tuple[Storage, ...]:
        return tuple(storage for storage in updated if storage.lent)

    recorder.dependencies.ledger.note(
        lent, lambda: Probe(lent, "which tensors NumPy shares", None, False)
    )
    if read and lent():
        given.require(f"{code(_none_inside)}({variables[1]}, {code(lent())})")


def _none_inside(inputs: Sequence[Any], updated: Sequence[Storage]) -> bool:
    arrays = [array for array in map(_lent, inputs) if array is not None]
    return not any(_overlap(array, storage.array) for array in arrays for storage in updated)
