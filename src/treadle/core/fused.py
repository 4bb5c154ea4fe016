"""Functions of tensors that run as one compiled program, cached by the types of their operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.base import Backend, Executable
from treadle.backends.cpu import CPU
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor, leaked, wrap
from treadle.core.trace import Trace
from treadle.ir import dtypes
from treadle.ir.graph import Graph
from treadle.ir.interpreter import QUIET
from treadle.ir.op import Params
from treadle.ir.primitives.control import region
from treadle.ir.types import Scalar, TensorType

_CACHED_PROGRAMS = 4096
_NUMBER_DTYPES = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}


def number(value: Scalar, dtype: dtypes.DType) -> Tensor:
    """A Python number as a tensor without dimensions, which any device accepts."""
    if mode.trace is not None:
        return mode.trace.tensor(mode.trace.graph.scalar(value, dtype), CPU)
    return wrap(QUIET.copy().run(np.array, value, dtype.numpy), CPU)


def shared_backend(name: str, operands: Sequence[Any], default: Backend = CPU) -> Backend:
    """The back end of the operands. CPU tensors without dimensions go along with any."""
    found = None
    for x in operands:
        if isinstance(x, Tensor):
            backend = x._storage.backend
            if backend is found or (backend is CPU and not x._shape):
                continue
            if found is not None:
                raise RuntimeError(
                    f"{name}: expected all tensors on one device, but got both {found.device} and "
                    f"{backend.device}. Move one with .to(device)."
                )
            found = backend
    return found or default


class _Recording(NamedTuple):
    graph: Graph
    #: For each result whether it is a tensor and not None; None if there is one and no tuple.
    present: tuple[bool, ...] | None
    #: The positions, among the operands that are not None, of those that it writes to.
    written: tuple[int, ...]

    def arrange(self, tensors: list[Tensor]) -> Any:
        if self.present is None:
            return tensors[0] if tensors else None
        remaining = iter(tensors)
        return tuple([next(remaining) if present else None for present in self.present])


class Fused:
    """A function of tensors that eager mode runs as one program. It is not seen by the tape.

    Positional arguments are tensors, None, or Python numbers, which arrive as tensors without
    dimensions (float64, int64 or bool) and so cost no new program. Keyword arguments are hashable
    constants. The function returns None, a tensor, or a tuple of tensors and Nones, and may write
    to its arguments in place. It must depend on nothing but its arguments.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = name or function.__name__

    def __call__(self, *operands: Any, **params: Any) -> Any:
        return self.call(operands, params)

    def call(self, operands: Sequence[Any], params: Params) -> Any:
        trace = mode.trace
        arguments: list[Tensor | None] = []
        tensors: list[Tensor] = []
        signature: list[Hashable] = []
        for x in operands:
            if x is None:
                signature.append(None)
            else:
                if not isinstance(x, Tensor):
                    x = number(x, _NUMBER_DTYPES[x.__class__])
                if trace is None and x._array is None:
                    raise leaked()
                strides = None if trace else x._array.strides
                signature.append((x._shape, x.dtype, x._storage.backend, strides))
                tensors.append(x)
            arguments.append(x)
        key = (self, tuple(signature), tuple(params.items()))

        if trace is not None:
            recording = _record(*key)
            if recording.written:
                return self._step_by_step(arguments, params)
            body = {"name": self.name, "body": recording.graph}
            backend = shared_backend(self.name, tensors)
            return recording.arrange(trace.apply(region, tensors, body, backend))

        recording, executable, backend = _compile(*key)
        if recording.written:
            if not _exclusive(tensors, recording.written):
                return self._step_by_step(arguments, params)
            for position in recording.written:
                if mode.keeper is not None:
                    mode.keeper.before_write(tensors[position])
                tensors[position]._storage.version += 1
        outputs, failure = executable.run(tuple([x._array for x in tensors]))
        if failure is not None:
            raise failure
        return recording.arrange([wrap(array, backend) for array in outputs])

    def _step_by_step(self, arguments: Sequence[Tensor | None], params: Params) -> Any:
        with using(grad=False):
            return self.function(*arguments, **params)


def _exclusive(tensors: Sequence[Tensor], written: Sequence[int]) -> bool:
    """Whether a kernel can write the tensors at `written` without changing any of the others."""
    storages = [x._storage for x in tensors]
    if len(set(storages)) < len(storages) and any(storages.count(storages[i]) > 1 for i in written):
        return False
    # Only the memory that NumPy lends can be read-only, or overlap that of another storage.
    lent = [x for x in tensors if x._storage.lent]
    return not any(
        not x._array.flags.writeable
        or (x._chain and x._layout().repeats)
        or (x._storage.lent and len(lent) > 1)
        for x in map(tensors.__getitem__, written)
    )


@functools.lru_cache(_CACHED_PROGRAMS)
def _record(fused: Fused, signature: tuple[Any, ...], params: tuple[Any, ...]) -> _Recording:
    trace = Trace(fused.name)

    def placeholder(shape: Any, dtype: dtypes.DType, backend: Backend, steps: Any) -> Tensor:
        strides = steps and tuple(step // dtype.itemsize for step in steps)
        return trace.placeholder(TensorType(shape, dtype), backend, strides)

    arguments = [entry and placeholder(*entry) for entry in signature]
    declared = len(trace.inputs)
    with using(trace=trace, grad=False):
        result = fused.function(*arguments, **dict(params))
    results = result if isinstance(result, tuple | list) else (result,)
    graph = trace.finish([x for x in results if x is not None])
    assert len(graph.inputs) == declared, f"{fused.name} reads a tensor that it was not given"
    return _Recording(
        graph,
        tuple(x is not None for x in results) if results is result else None,
        tuple(i for i, value in enumerate(graph.inputs) if value in graph.writes),
    )


@functools.lru_cache(_CACHED_PROGRAMS)
def _compile(
    fused: Fused, signature: tuple[Any, ...], params: tuple[Any, ...]
) -> tuple[_Recording, Executable, Backend]:
    recording = _record.__wrapped__(fused, signature, params)
    backend = next((entry[2] for entry in signature if entry and entry[2] is not CPU), CPU)
    return recording, backend.compile(recording.graph), backend
