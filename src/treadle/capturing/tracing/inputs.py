"""What may differ from call to call: arguments, `.grad`, and state that was seen to change."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

import numpy as np

from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.capturing import trees
from treadle.capturing.guards.dependencies import Dependencies
from treadle.capturing.guards.values import equals, is_plain, is_traced, same, shown
from treadle.capturing.tracing.floats import Floats
from treadle.capturing.tracing.shapes import Shapes
from treadle.capturing.writer import Code
from treadle.core.errors import CaptureError
from treadle.core.mode import using
from treadle.core.storage import Storage
from treadle.core.tape import Edge, Node
from treadle.core.tensor import Tensor, leaked, make
from treadle.ir.op import Needs
from treadle.ir.types import Layout, Shape, type_of
from treadle.ops.exchange import from_numpy


@final
class _Outside(Node):
    """Stands for the history that an input has from before the call."""

    __slots__ = ()

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        return ()


class _Outline(NamedTuple):
    """As much of an array as it takes to work out the layout of its views."""

    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    flags: Any = None

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize


@final
@dataclass(eq=False)
class Input:
    """A tensor or NumPy array whose stand-in the function gets, and its variables in the replay."""

    label: str
    variable: str
    #: The variable of its array: the same one for a NumPy array.
    array: str
    real: Tensor
    stand_in: Tensor
    requires_grad: bool
    #: The edge that stands for its history, if it has any.
    history: Edge

    @property
    def is_tensor(self) -> bool:
        return self.array != self.variable


@final
@dataclass
class Signature:
    """The arguments of a call in words, by their names, to explain why a recording did not fit."""

    words: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    #: In place of the words for an argument that has symbols, its type with those.
    general: dict[str, str] = field(default_factory=dict)

    def differences(self, before: Signature) -> dict[str, str]:
        changes = {}
        for name in dict.fromkeys([*self.words, *before.words]):
            old, new = (x.words.get(name, "nothing") for x in (before, self))
            if old != new:
                changes[name] = f"argument {name} changed from {old} to {new}"
        return changes


@final
class Inputs:
    """Swaps values for stand-ins, and writes the lines that fetch and check them in a replay.

    A tensor on one of the `pinned` storages gets no stand-in, because the function reaches the
    same memory in another way too. It is treated like state, and selects the recording.
    """

    def __init__(
        self,
        code: Code,
        dependencies: Dependencies,
        floats: Floats,
        shapes: Shapes,
        pinned: Collection[Storage],
    ):
        self.code = code
        self.dependencies = dependencies
        self.floats = floats
        self.shapes = shapes
        self.pinned = pinned
        self.lines = floats.lines
        self.signature = Signature()
        #: Where the stand-ins of NumPy arrays are. A program on any device takes host arrays.
        self.array_backend: Backend = CPU
        #: By the storage of the stand-in.
        self.found: dict[Storage, Input] = {}
        self._by_identity: dict[int, Input] = {}
        self._originals: list[object] = []
        self._containers: list[tuple[str, Any, Any]] = []

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return MISS")

    def arguments(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        names = [*_positional_names(function, len(args)), *kwargs]
        variables = [self.code.variable() for _ in names]
        self.lines.append(f"{self.code.tuple(variables[: len(args)])} = args")
        self.require(f"tuple(kwargs) == {tuple(kwargs)!r}" if kwargs else "not kwargs")
        if kwargs:
            self.lines.append(f"{self.code.tuple(variables[len(args) :])} = kwargs.values()")
        values = list(map(self._argument, [*args, *kwargs.values()], variables, names))
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))

    def _argument(self, value: Any, variable: str, label: str) -> Any:
        if (parts := trees.split(value)) is None:
            self.signature.words[label] = _described(value)
            if isinstance(value, Tensor | np.ndarray):
                self.signature.shapes[label] = tuple(value.shape)
            return self._leaf(value, variable, label, label)
        branch, children = parts
        variables = [self.code.variable() for _ in children]
        test, unpacking = branch.unpacking(self.code, variable, variables)
        self.require(test)
        self.lines.append(unpacking)
        self.signature.words[label] = f"a {branch.kind.__name__} of {len(children)}"
        labels = [label + branch.step(key) for key in branch.keys]
        rebuilt = branch.build(*map(self._argument, children, variables, labels))
        self._containers.append((label, rebuilt, trees.split(rebuilt)))
        self.dependencies.add((branch.keys, branch.factory), label)
        return rebuilt

    def fetch(self, value: Any, expression: str, label: str, key: Hashable) -> Any:
        """The stand-in for `value`, which a replay finds at `expression`."""
        variable = self.code.variable()
        self.lines.append(f"{variable} = {expression}")
        return self._leaf(value, variable, label, key)

    def _leaf(self, value: Any, variable: str, label: str, key: Hashable) -> Any:
        if type(value) in (float, np.float64) and key not in self.floats.fixed:
            self.require(f"type({variable}) is {self.code(type(value))}")
            self.signature.words.pop(label, None)
            return self.floats.root(variable, value, key)
        if type(value) is int and (count := self.shapes.count(label, value, variable)) is not value:
            self.require(f"type({variable}) is int and {variable} == {count.text}")
            self.signature.general[label] = count.text
            return count
        if is_traced(value):
            raise leaked()
        if type(value) is Tensor and value._storage not in self.pinned and not vars(value):
            return self._array(value, value, variable, label, may_vary=key is not None)
        if isinstance(value, np.ndarray):
            with using(trace=None):
                return self._array(value, from_numpy(value), variable, label, may_vary=True)
        if type(value) is Tensor and not value.requires_grad and not vars(value):
            self.require(f"{self.code(_same_view)}({variable}, {self.code(value)})")
        else:
            self.require(equals(self.code, variable, value))
        self.dependencies.add(value, label)
        return value

    def _array(self, value: Any, real: Tensor, variable: str, label: str, may_vary: bool) -> Tensor:
        if twin := self._by_identity.get(id(value)):
            self.require(f"{variable} is {twin.variable}")
            self.signature.words[label] = f"the same as {twin.label}"
            return twin.stand_in
        backend = real._storage.backend if value is real else self.array_backend
        self.require(f"type({variable}) is {self.code(type(value))}")
        if value is real:
            array, shape = self.code.variable(), f"{variable}._shape"
            self.lines.append(f"{array} = {variable}._array")
        else:
            array, shape = variable, f"{variable}.shape"
            self.require(f"{variable}.dtype == {self.code(value.dtype)}")
        memory, exact = real._array, Layout.of(real._array)
        layout = self.shapes.layout(label, exact, array) if may_vary else exact
        if layout is exact:
            self.require(f"{shape} == {exact.shape} and {array}.strides == {memory.strides}")
        else:
            self.require(self.shapes.layout_test(layout, array, memory.itemsize))
            strides = tuple(stride * memory.itemsize for stride in layout.strides)
            memory = _Outline(layout.shape, strides, memory.dtype, memory.flags)
            sizes = ", ".join(map(self.shapes.spelled, layout.shape))
            self.signature.general[label] = f"{real.dtype.name}[{sizes}]"
        storage = Storage(memory, layout.shape, backend)
        storage.lent = True  # so that its strides count, as they would for the tensor itself
        stand_in = make(storage, None, layout.shape, real.dtype)
        stand_in._requires_grad = real.requires_grad
        if real.grad_fn is not None:
            _Outside((), (stand_in,))
        found = Input(label, variable, array, real, stand_in, real.requires_grad, stand_in._edge)
        self.found[storage] = self._by_identity[id(value)] = found
        self._originals.append(value)
        if value is real:
            self.require(self._tensor_test(found))
        return stand_in

    def _tensor_test(self, found: Input) -> str:
        code, x, real = self.code, found.variable, found.real
        tests = [
            f"{x}.dtype is {code(real.dtype)}",
            f"{x}._storage.backend is {code(real._storage.backend)}",
        ]
        if found.requires_grad:
            history = "is None" if found.history is None else "is not None"
            tests += [f"{x}.requires_grad", f"{x}._edge {history}", f"not {x}.__dict__"]
        else:
            base = f"{x}._base is None or not {x}._base[0]._requires_grad or not {x}.requires_grad"
            tests += [f"not {x}._requires_grad", f"({base})"]
        return " and ".join(tests)

    def require_no_attributes(self, tensor: Tensor) -> None:
        """The function looks for an attribute on a stand-in, which has none."""
        found = self.found.get(tensor._storage)
        if found and found.stand_in is tensor and found.is_tensor:
            self.require(f"not {found.variable}.__dict__")

    def require_no_offset(self, tensor: Tensor, operation: str) -> None:
        """The memory of a stand-in begins at its first element, so the argument's must too."""
        found = self.found.get(tensor._storage)
        if found and found.is_tensor:
            if found.real._layout().offset:
                raise CaptureError.at(
                    f"{operation} counts from the start of the memory of {found.label}, but a "
                    "recording gets only the part that this view shows.",
                    "Pass the whole tensor, and take the view inside the function.",
                )
            self.require(f"not {found.variable}._layout().offset")

    def require_distinct(self) -> None:
        """Inputs that had stand-ins of their own must be different objects again."""
        names = [found.variable for found in self.found.values()]
        if len(names) > 3:
            self.require(f"len(set(map(id, {self.code.tuple(names)}))) == {len(names)}")
        elif len(names) > 1:
            self.require(
                " and ".join(f"{x} is not {y}" for x, y in itertools.combinations(names, 2))
            )

    def let_go(self) -> None:
        """Drop the arguments of the traced call, whose trace may live on for its gradients."""
        for storage, found in self.found.items():
            array = storage.array
            storage.array = _Outline(array.shape, array.strides, array.dtype)
            found.real = found.stand_in
        self._originals.clear()

    def refuse_changes(self, name: str, written: Collection[Storage]) -> None:
        """The function worked on copies of the caller's containers and tensor objects."""
        changed = [found.label for found in self.found.values() if vars(found.stand_in)]
        if self.array_backend is not CPU:  # where a write would reach only the uploaded copy
            changed += [f.label for s, f in self.found.items() if s in written and not f.is_tensor]
        for label, container, before in self._containers:
            branch, children = trees.split(container) or (None, [])
            if not (same(branch, before[0]) and same(tuple(children), tuple(before[1]))):
                changed.append(label)
        if changed:
            raise CaptureError.at(
                f"{name} changes its argument {changed[0]}, which a replay would not do again.",
                "Change a copy of it, and return that if the caller needs it.",
            )


def _same_view(x: Any, y: Tensor) -> bool:
    if type(x) is not Tensor or x.requires_grad:
        return False
    return x._storage is y._storage and x._chain == y._chain


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        words = [str(type_of(value))]
        if value._array is not None and not value._array.flags.c_contiguous:
            words.append(f"with strides {list(Layout.of(value._array).strides)}")
        if value._storage.backend is not CPU:
            words.append(f"on {value.device}")
        if value.requires_grad:
            words.append("needing a gradient")
        if type(value) is not Tensor:
            words.append(f"({type(value).__name__} at {id(value):#x})")
        return " ".join(words)
    if isinstance(value, np.ndarray):
        return f"NumPy {value.dtype}{list(value.shape)}"
    return shown(value) if is_plain(value) else f"{shown(value)} at {id(value):#x}"


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
    except ValueError:  # a function written in C need not have a signature
        names = []
    return [*names[:count], *(f"#{i}" for i in range(len(names), count))]
