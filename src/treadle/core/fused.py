"""Functions of tensors that run as one compiled program, cached by the types of their operands."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from treadle.backends.base import Backend, Executable, totals
from treadle.backends.cpu import CPU
from treadle.backends.interrupts import signals_held
from treadle.backends.ranges import Ranged
from treadle.core.lengths import filled, pattern_of
from treadle.core.mode import mode, using
from treadle.core.programs import launch, program_for, storages_to_write
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor, leaked, make, not_a_tensor, wrap
from treadle.core.trace import Trace
from treadle.ir import dtypes
from treadle.ir.graph import Graph
from treadle.ir.interpreter import QUIET
from treadle.ir.op import ALL, SMALL, Lengths, Params
from treadle.ir.primitives.control import region
from treadle.ir.symbolic import Symbols
from treadle.ir.types import Scalar, TensorType

_CACHED_PROGRAMS = 4096
#: Of regions, which are quick to trace again, and of plans that each serve many lengths.
_CACHED_RECORDINGS = 1024
#: For one pattern. There are several where the body compares lengths, and many if it needs one.
_MOST_VARIANTS = 32
_NUMBER_DTYPES: dict[type, dtypes.DType] = {
    **dict.fromkeys((bool, np.bool_), dtypes.bool_),
    **dict.fromkeys((int, np.int32, np.int64), dtypes.int64),
    **dict.fromkeys((float, np.float32, np.float64), dtypes.float64),
    **dict.fromkeys((complex, np.complex64, np.complex128), dtypes.complex128),
}


def number(value: Scalar, dtype: dtypes.DType) -> Tensor:
    """A Python number as a tensor without dimensions, which any device accepts."""
    if mode.trace is not None:
        return mode.trace.tensor(mode.trace.graph.scalar(value, dtype), CPU)
    array = QUIET.copy().run(np.array, value, dtype.numpy)
    return make(Storage(array, (), CPU), array, (), dtype)


def as_argument(x: Any, name: str) -> Tensor | None:
    """An operand as the function of a `Fused` receives it."""
    if x is None or isinstance(x, Tensor):
        return x
    return number(x, _NUMBER_DTYPES.get(x.__class__) or _refuse(name, x))


def _refuse(name: str, x: object) -> NoReturn:
    raise not_a_tensor(name, x)


def shared_backend(name: str, operands: Sequence[Any], default: Backend = CPU) -> Backend:
    """The back end of the operands. A CPU scalar goes along with any, even if it is expanded."""
    found = None
    for x in operands:
        if isinstance(x, Tensor):
            backend = x._storage.backend
            if backend is found or (backend is CPU and not (x._shape and x._storage.shape)):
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
    #: The positions of the operands that it writes to.
    written: tuple[int, ...]


class Origin(NamedTuple):
    """The call that the body of a region stands for."""

    function: Fused
    params: Params
    #: For each argument, whether it is an operand of the region and not None.
    given: tuple[bool, ...]


#: For a pass that keeps some regions whole, as an export does.
origins = weakref.WeakKeyDictionary[Graph, Origin]()

#: `present` and `written` of a recording, and its program. The graph would double the memory.
type _Compiled = tuple[tuple[bool, ...] | None, tuple[int, ...], Executable, Backend]


def _arranged(tensors: list[Tensor], present: tuple[bool, ...] | None) -> Any:
    if present is None:
        return tensors[0] if tensors else None
    if len(tensors) == len(present):
        return tuple(tensors)
    remaining = iter(tensors)
    return tuple([next(remaining) if is_tensor else None for is_tensor in present])


class Fused:
    """A function of tensors that eager mode runs as one program. It is not seen by the tape.

    Positional arguments are tensors, None, or Python numbers, which arrive as tensors without
    dimensions (float64, int64 or bool) and so cost no new program. Keyword arguments are hashable
    constants. The function returns None, a tensor, or a tuple of tensors and Nones, and may write
    to its arguments in place. It must depend on nothing but its arguments.
    """

    def __init__(
        self, function: Callable[..., Any], name: str | None = None, lengths: Lengths = ()
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = name or function.__name__
        self.lengths = lengths

    @staticmethod
    def with_lengths(function: Callable[..., Any]) -> Fused:
        """For a function that meets many shapes: each program serves a range of them."""
        return Fused(function, lengths=(ALL,))

    def __call__(self, *operands: Any, **params: Any) -> Any:
        return self.call(operands, params)

    def call(self, operands: Sequence[Any], params: Params) -> Any:
        if mode.keeper is not None:
            mode.keeper.after_read(operands)
        if mode.trace is not None:
            return self._trace(mode.trace, operands, params)
        # This is the path of every composite, so it has no comprehensions, which cost a call each.
        arrays = []
        signature: list[Hashable] = []
        for x in operands:
            if isinstance(x, Tensor):
                array = x._array
                if array is None:
                    raise leaked()
                signature.append((x._shape, x.dtype, x._storage.backend, array.strides))
                arrays.append(array)
            elif x is None:
                signature.append(None)
            else:
                dtype = _NUMBER_DTYPES.get(x.__class__) or _refuse(self.name, x)
                signature.append(dtype)
                arrays.append(np.array(x, dtype.numpy))
        present, written, executable, backend = _compile(self, (*params.items(),), *signature)
        if not written:
            outputs = launch(executable, tuple(arrays))
        elif storages := storages_to_write(operands, written):
            outputs = launch(executable, tuple(arrays), storages)
        else:
            return self._step_by_step(operands, params)
        if present is None:
            return wrap(outputs[0], backend) if outputs else None
        results = []
        for array in outputs:
            results.append(wrap(array, backend))
        return _arranged(results, present)

    def program(self, params: tuple[Any, ...], *signature: Any) -> Executable:
        """What `call` runs, for a caller that sees to the operands and their versions itself."""
        return _compile(self, params, *signature)[2]

    def _trace(self, trace: Trace, operands: Sequence[Any], params: Params) -> Any:
        arguments = [as_argument(x, self.name) for x in operands]
        signature = [
            None if x is None else (x._shape, x.dtype, x._storage.backend, None) for x in arguments
        ]
        recording = _region(self, tuple(signature), tuple(params.items()))
        if recording.written and not storages_to_write(arguments, recording.written):
            return self._step_by_step(arguments, params)
        tensors = [x for x in arguments if x is not None]
        body = {"name": self.name, "body": recording.graph}
        results = trace.apply(region, tensors, body, _backend_of(signature))
        for position in reversed(recording.written):
            trace.write(operands[position], results.pop())
        return _arranged(results, recording.present)

    def if_large(self, size: int) -> Callable[..., Any]:
        """Itself for work on `size` elements, or its function where NumPy would be as quick."""
        return self if mode.trace is None and size > SMALL else self.function

    def _step_by_step(self, operands: Sequence[Any], params: Params) -> Any:
        with using(grad=False, autocast=()):
            return self.function(*[as_argument(x, self.name) for x in operands], **params)


def _backend_of(signature: Sequence[Any]) -> Backend:
    """The first that is not the CPU's. The operations of the body refuse what may not be mixed."""
    return next((entry[2] for entry in signature if entry and entry[2] is not CPU), CPU)


def _record(fused: Fused, signature: tuple[Any, ...], params: tuple[Any, ...]) -> _Recording:
    trace = Trace(fused.name)

    def placeholder(shape: Any, dtype: dtypes.DType, backend: Backend, steps: Any) -> Tensor:
        strides = steps and tuple(step // dtype.itemsize for step in steps)
        return trace.placeholder(TensorType(shape, dtype), backend, strides)

    arguments = [entry and placeholder(*entry) for entry in signature]
    given = [i for i, entry in enumerate(signature) if entry]
    with signals_held(), using(trace=trace, grad=False, autocast=()):
        result = fused.function(*arguments, **dict(params))
    results = result if isinstance(result, tuple | list) else (result,)
    graph = trace.finish([x for x in results if x is not None])
    for node in graph.nodes:  # A profile credits each call to its own line, not to the first.
        node.source = None
    assert len(graph.inputs) == len(given), f"{fused.name} reads a tensor that it was not given"
    return _Recording(
        graph,
        tuple(x is not None for x in results) if results is result else None,
        tuple(i for i, value in zip(given, graph.inputs, strict=True) if value in graph.writes),
    )


@functools.lru_cache(_CACHED_RECORDINGS)
def _region(fused: Fused, signature: tuple[Any, ...], params: tuple[Any, ...]) -> _Recording:
    """The recording as a region's body, which returns what it would write after its results."""
    recording = _record(fused, signature, params)
    graph = recording.graph
    graph.outputs += [graph.writes.pop(value) for value in graph.inputs if value in graph.writes]
    origins[graph] = Origin(fused, dict(params), tuple([x is not None for x in signature]))
    return recording


@functools.lru_cache(_CACHED_PROGRAMS)
def _compile(fused: Fused, params: tuple[Any, ...], *operands: Any) -> _Compiled:
    """Each of `operands` is the entry of a signature, or the dtype of a Python number."""
    signature = tuple([((), x, CPU, ()) if type(x) is dtypes.DType else x for x in operands])
    backend = _backend_of(signature)
    sizes: list[int] = []
    if fused.lengths and backend.takes_lengths:
        pattern = pattern_of(fused.lengths, signature, params, sizes)
    if not sizes:
        graph, present, written = _record(fused, signature, params)
        return present, written, program_for(graph, backend), backend
    variants = _variants(fused, pattern)
    for symbols, present, written, program in variants:
        if symbols.admit(sizes):
            return present, written, program.at(sizes), backend
    symbols = Symbols(seen_by_users=False, matches_exact=False)
    graph, present, written = _record(fused, *filled(pattern, map(symbols.new, sizes)))
    symbols.close()
    totals.pins += symbols.needed_a_length
    graph.symbols = symbols
    program = Ranged(graph, backend)
    variants[:] = [(symbols, present, written, program), *variants[: _MOST_VARIANTS - 1]]
    return present, written, program.at(sizes), backend


@functools.lru_cache(_CACHED_RECORDINGS)
def _variants(fused: Fused, pattern: Hashable) -> list[tuple[Symbols, Any, Any, Executable]]:
    """The recordings so far of calls that differ only in their lengths."""
    return []
