"""What the layers above ask of a back end."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

from treadle.ir.dtypes import DType
from treadle.ir.graph import Graph, Source
from treadle.ir.interpreter import run_reference
from treadle.ir.op import Params, Primitive
from treadle.ir.types import Array, Scalar, Shape, Typed


@dataclass(frozen=True, init=False)
class Device:
    """A place for tensors: `Device("cpu")`, `Device("cuda:1")` or `Device("cuda", 1)`."""

    type: str
    index: int | None

    def __init__(self, type: str | Device, index: int | None = None) -> None:
        parsed = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(type))
        if parsed is None:
            raise RuntimeError(f"device: expected 'cpu', 'cuda' or 'cuda:N', but got {type!r}.")
        object.__setattr__(self, "type", parsed[1])
        object.__setattr__(self, "index", int(parsed[2]) if parsed[2] else index)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"


@dataclass(slots=True)
class Counters:
    """How often each costly thing has happened, counted where it happens."""

    launches: int = 0
    uploads: int = 0
    downloads: int = 0
    traces: int = 0
    compiles: int = 0
    audits: int = 0
    #: Recordings and plans that were meant for many lengths, but needed the actual one.
    pins: int = 0


totals = Counters()


class Event(NamedTuple):
    """One run of a stage or of a host call, in seconds of `time.perf_counter`."""

    name: str
    #: The lines whose operations it computes, the main one first.
    sources: tuple[Source, ...]
    start: float
    duration: float
    #: Floating-point operations, counted in float32, and the bytes that it reads and writes.
    operations: int = 0
    nbytes: int = 0
    on_device: bool = False


#: One for each open profile. Each launch hands them what makes its events: see `timing.report`.
timelines: list[Callable[[Callable[[], Iterable[Event]]], None]] = []


class Executable(ABC):
    """A compiled graph. Several threads may run it at once."""

    @abstractmethod
    def run(self, inputs: tuple[Array, ...]) -> tuple[list[Array], Exception | None]:
        """New arrays for the outputs, and the error of the first check that failed, if any.

        The graph's writes are stored into `inputs` unless a check failed. Nothing is validated
        here: each input must have exactly the shape, dtype and strides that the graph declares,
        and one that is written must be writable and overlap no other.
        """

    def at(self, sizes: Sequence[int]) -> Executable:
        """The program of a graph that has symbols, for these sizes of the given ones."""
        return self

    @abstractmethod
    def describe(self) -> str:
        """The kernels and the size of the arena, for people."""


class Backend(ABC):
    """There is one instance for each device."""

    device: Device
    #: The array namespace that the references of primitives run in.
    xp: ModuleType
    #: Whether it compiles graphs that have symbols.
    takes_lengths = False

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array:
        """A contiguous array, aligned as kernels like it best."""

    def for_result(self, shape: Shape, dtype: DType) -> Array:
        """As `empty`, but a small array may go unaligned, if that is quicker."""
        return self.empty(shape, dtype)

    def assign(self, target: Array, source: Array) -> None:
        """Copy `source`, which may overlap `target` or lie on the host, into `target`."""
        target[...] = source

    def item(self, array: Array, *, unchanged: bool) -> Scalar:
        """The one element of `array`, which may be known already if nothing has written to it."""
        return array.item()

    def interprets(self, op: Primitive, size: int) -> bool:
        """Whether an eager call on `size` elements runs the reference, and not a program."""
        return size <= op.direct

    def run_reference(
        self, op: Primitive, arrays: Sequence[Array], params: Params, types: Sequence[Typed]
    ) -> list[Array]:
        return run_reference(self.xp, op, arrays, params, types)

    def compile(self, graph: Graph) -> Executable:
        # The compiler is loaded by its first use, not by `import treadle`.
        from treadle.backends.complex import ComplexProgram
        from treadle.compiler.complex import has_complex

        if has_complex(graph):
            return ComplexProgram(graph, self)
        totals.compiles += 1
        return self.compile_real(graph)

    @abstractmethod
    def compile_real(self, graph: Graph) -> Executable:
        """`graph` has no complex numbers."""
