"""Compile programs and run them, with NumPy arrays in and out."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from treadle.backends.base import Executable
from treadle.backends.interrupts import Uninterrupted
from treadle.core import epoch
from treadle.core.mode import using
from treadle.core.programs import launch, program_for
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor, wrap
from treadle.ir.types import Array, DTypeError, ShapeError
from treadle.ops.arguments import DeviceLike, as_backend
from treadle.static.phases import declared
from treadle.static.program import Program, Variables

_FETCH_LISTS_KEPT = 32


class _Compiled(NamedTuple):
    revision: int
    executable: Executable
    inputs: list[Storage]
    written: list[Storage]
    #: The inputs that must have values.
    read: list[Storage]
    #: Held, so that their `id`s stay theirs.
    fetched: Sequence[Tensor]


@final
class Executor:
    """Runs programs on `device`. Each program and fetch list is compiled on its first run."""

    def __init__(self, device: DeviceLike = None) -> None:
        self._backend = as_backend(device)
        self._compiled = weakref.WeakKeyDictionary[Program, dict[object, _Compiled]]()

    def run(
        self,
        program: Program,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Variables = None,
    ) -> list[Array]:
        """The values that `fetch_list` has at the end of a run, each given as a tensor or a name.

        A run makes all of the program's updates, whatever is fetched, or none if it raises.
        """
        if not isinstance(program, Program):
            raise TypeError(f"Executor.run: expected a Program, but got {type(program).__name__}.")
        with using(trace=None, grad=False):
            fed = self._fed(program, feed or {})
            fetched = program.find("Executor.run", fetch_list)
            for main in program.initialises:
                self._initialise(main)
            if not program.has_startup and any(map(_is_blank, program.trace.state)):
                self._initialise(program)
            _check_current(program)
            outputs = self._launch(program, self._compile(program, False, fetched), fed)
            return [wrap(array, self._backend).cpu().numpy() for array in outputs]

    def _initialise(self, program: Program) -> None:
        self._launch(program, self._compile(program, True, ()), {})
        for tensor, first in program.resets:
            tensor.copy_(first)

    def _fed(self, program: Program, feed: Mapping[str, Any]) -> dict[Storage, Array]:
        arrays = {}
        for name, value in feed.items():
            if name not in program.feeds:
                raise ValueError(
                    f"Executor.run: the feed {name!r} is unknown. The program takes "
                    f"{list(program.feeds)}."
                )
            like = program.feeds[name]
            # A copy, because the caller's array may be strided or share a parameter's memory.
            arrays[like._storage] = self._backend.empty(like._shape, like.dtype)
            self._backend.assign(arrays[like._storage], _fitting(name, like, value))
        return arrays

    def _compile(self, program: Program, startup: bool, fetched: Sequence[Tensor]) -> _Compiled:
        trace, cache = program.trace, self._compiled.setdefault(program, {})
        key = (startup, *map(id, fetched))
        compiled = cache.pop(key, None)
        if compiled is None or compiled.revision != trace.revision:
            graph, inputs = trace.phase(startup, [trace.read(x) for x in fetched])
            storages = dict(zip(graph.inputs, inputs, strict=True))
            used = {*graph.outputs, *(x for node in graph.nodes for x in node.inputs)}
            written = [storages[value] for value in graph.writes]
            read = [storage for value, storage in storages.items() if value in used]
            executable = program_for(graph, self._backend)
            compiled = _Compiled(trace.revision, executable, inputs, written, read, fetched)
        cache[key] = compiled
        if len(cache) > _FETCH_LISTS_KEPT:
            del cache[next(iter(cache))]
        return compiled

    def _launch(
        self, program: Program, compiled: _Compiled, fed: dict[Storage, Array]
    ) -> list[Array]:
        for storage in compiled.read:
            if storage.array is None and storage not in fed:
                raise _missing(program, storage)
            if _is_blank(storage):
                owner = program.trace.state.get(storage)
                raise RuntimeError(
                    f"Executor.run: {'a buffer' if owner is None else program.name_of(owner)} is "
                    "not initialised. Run the startup program first."
                )
        arrays = tuple([fed[s] if s.array is None else s.array for s in compiled.inputs])
        with Uninterrupted():  # a version says here whether there are values at all
            return launch(compiled.executable, arrays, compiled.written)


def _is_blank(storage: Storage) -> bool:
    return storage.version == 0 and storage in declared


def _check_current(program: Program) -> None:
    for storage, tensor in program.trace.state.items():
        if tensor._storage is not storage:
            raise RuntimeError(
                f"Executor.run: {program.name_of(tensor)} was given other memory after the program "
                "was built, as by .data = ... or .to(). Use .copy_(), or build the program again."
            )
    if program.checked_at != (now := epoch.current):
        for guard in program.guards:
            guard()
        program.checked_at = now


def _missing(program: Program, storage: Storage) -> Exception:
    for name, x in program.feeds.items():
        if x._storage is storage:
            return ValueError(f"Executor.run: the feed {name!r} is missing.")
    return ValueError("Executor.run: the program uses a tensor that belongs to another program.")


def _fitting(name: str, like: Tensor, value: Any) -> Array:
    array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
    if array.shape != like._shape:
        raise ShapeError(
            f"Executor.run: expected the feed {name!r} to have shape {list(like._shape)}, but got "
            f"shape {list(array.shape)}."
        )
    wanted = like.dtype.compute.numpy
    if array.dtype != like.dtype.numpy and not np.can_cast(array.dtype, wanted, "same_kind"):
        raise DTypeError(
            f"Executor.run: expected the feed {name!r} to be {like.dtype.name}, but got "
            f"{array.dtype}."
        )
    return array
