"""Programs, the guard that records into them, and the names of their tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, final

import numpy as np

from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.types import ShapeError, TensorType
from treadle.ops import naming
from treadle.ops.arguments import DeviceLike, as_backend, as_dtype, as_int
from treadle.static.listing import listing
from treadle.static.phases import PhasedTrace

#: Tensors of a program, or their names.
type Variables = Tensor | str | Iterable[Tensor | str] | None

_numbers = itertools.count()


@final
class Program:
    """What was computed under `program_guard`, ready for an `Executor`. It prints as a listing."""

    def __init__(self) -> None:
        self.trace = PhasedTrace()
        self.feeds: dict[str, Tensor] = {}
        self.tensors: dict[str, Tensor] = {}
        self.names: dict[Tensor, str] = {}
        #: The programs that this one is the startup program of.
        self.initialises: list[Program] = []
        self.has_startup = False
        #: Real tensors that the startup program sets, each with its first values.
        self.resets: list[tuple[Tensor, Tensor]] = []
        #: Each raises if something that the program has built in has since been replaced.
        self.guards: list[Callable[[], None]] = []
        #: The epoch at which they last found nothing.
        self.checked_at = -1
        naming.programs[next(_numbers)] = self

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor._storage in self.trace.values

    def __repr__(self) -> str:
        lines = []
        for main in self.initialises:
            lines += listing(main.trace, main._state_names(), startup=True)
        lines += listing(self.trace, self._state_names() | self.names, startup=False)
        return "\n  ".join(["program:", *lines])

    def _state_names(self) -> dict[Tensor, str]:
        return {x: self.name_of(x) for x in self.trace.state.values()}

    def all_parameters(self) -> list[Tensor]:
        """The lasting tensors that need gradients, in the order that they were made or met."""
        return [x for x in self.trace.state.values() if x.requires_grad]

    def var(self, name: str) -> Tensor:
        """The tensor that is called `name`."""
        if name not in self.tensors:
            self._state_names()  # which makes up those that are missing
        if name not in self.tensors:
            raise ValueError(f"The program has no tensor {name!r}. It has {list(self.tensors)}.")
        return self.tensors[name]

    def find(self, caller: str, variables: Variables) -> list[Tensor]:
        """The tensors that these tensors or names stand for. Errors name `caller`."""
        items = [variables] if isinstance(variables, Tensor | str) else list(variables or ())
        tensors = [self.var(x) if isinstance(x, str) else x for x in items]
        for x in tensors:
            if not isinstance(x, Tensor):
                raise TypeError(f"{caller}: expected tensors or their names, but got {x!r}.")
            if x._storage.array is None and x not in self:
                raise ValueError(f"{caller}: got a tensor of another program.")
        return tensors

    def name_of(self, tensor: Tensor) -> str:
        """Its name, which is made up when it is first asked for."""
        if tensor not in self.names:
            if tensor._storage in self.trace.state:
                for number, x in enumerate(self.trace.state.values()):
                    stem = "buffer" if type(x) is Tensor and not x.requires_grad else "param"
                    if x not in self.names:
                        self.suggest_name(x, vars(x).get("name") or f"{stem}_{number}")
            if tensor not in self.names:
                self.suggest_name(tensor, vars(tensor).get("name") or f"tmp_{len(self.names)}")
        return self.names[tensor]

    def suggest_name(self, tensor: Tensor, name: str) -> None:
        """Call it `name`, or `name@RENAME@1` and so on if that is taken."""
        variants = itertools.chain([name], (f"{name}@RENAME@{n}" for n in itertools.count(1)))
        self.give_name(tensor, next(x for x in variants if x not in self.tensors))

    def give_name(self, tensor: Tensor, name: str) -> None:
        """What setting `tensor.name` does."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"Expected the name of a tensor to be a string, but got {name!r}.")
        if self.tensors.setdefault(name, tensor) is not tensor:
            raise ValueError(f"The program already has a tensor {name!r}.")
        self.names[tensor] = name


active_program: Callable[[], Program | None] = naming.active_program
program_of: Callable[[Tensor], Program | None] = naming.program_of


def program_of_all(caller: str, targets: Sequence[Tensor]) -> Program:
    """The one program that computes all of `targets`."""
    if not targets or not all(isinstance(x, Tensor) for x in targets):
        raise TypeError(f"{caller}: expected tensors to differentiate, but got {targets!r}.")
    program = program_of(targets[0])
    if program is None or not all(x in program for x in targets):
        raise ValueError(f"{caller}: expected tensors that were computed under one program_guard.")
    return program


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Record the operations of a block into `main_program`, in place of running them.

    Parameters that are made in the block get their values when `startup_program` runs or, if there
    is none, when `main_program` first does.
    """
    for program in (main_program, startup_program or main_program):
        if not isinstance(program, Program):
            raise TypeError(f"program_guard: expected a Program, not {type(program).__name__}.")
    if startup_program is main_program:
        raise ValueError("program_guard: expected two programs, but got the same one twice.")
    if startup_program is not None and main_program not in startup_program.initialises:
        startup_program.initialises.append(main_program)
        main_program.has_startup = True
    with using(trace=main_program.trace):
        yield


def data(
    name: str, shape: Sequence[int], dtype: Any = "float32", *, device: DeviceLike = None
) -> Tensor:
    """An input that each run must be fed. For its gradient, set `stop_gradient = False` at once."""
    program = active_program()
    if program is None:
        raise RuntimeError(f"data: {name!r} must be declared under program_guard(main, startup).")
    if any(size is None or as_int("data", size) < 0 for size in shape):
        raise ShapeError(f"data: expected concrete sizes for {name!r}, but got {list(shape)}.")
    like = TensorType(tuple(map(int, shape)), _dtype(name, dtype))
    tensor = program.trace.feed(like, as_backend(device))
    program.give_name(tensor, name)
    program.feeds[name] = tensor
    return tensor


def _dtype(name: str, dtype: Any) -> dtypes.DType:
    if isinstance(dtype, dtypes.DType) or dtype is None or dtype in (bool, int, float):
        return as_dtype("data", dtype, dtypes.float32)
    try:
        found = dtypes.BY_NUMPY.get(np.dtype(dtype))
    except TypeError:
        found = None
    if found is None or found is dtypes.uint32:
        raise TypeError(f"data: expected a dtype for {name!r}, but got {dtype!r}.")
    return found
