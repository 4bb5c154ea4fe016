"""Trace a model for export: in evaluation mode, with symbols for its dynamic axes."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

from treadle.capturing import trees
from treadle.capturing.guards.observer import Observer
from treadle.capturing.tracing.recorder import Recorder
from treadle.capturing.tracing.side_effects import Changes
from treadle.core.errors import CaptureError
from treadle.core.mode import using
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor
from treadle.core.traced import TracedFunction
from treadle.ir.graph import Value
from treadle.ir.substitution import evaluate
from treadle.ir.types import TensorType
from treadle.nn.module import Module
from treadle.onnx.axes import Axes, Condition, substitute

#: For one input or output, the name of each of its dynamic axes.
type Dynamic = Mapping[int, str]


class Call(NamedTuple):
    """The example of a call of the model."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.model, "__name__", type(self.model).__name__)

    @property
    def tensors(self) -> list[Tensor]:
        return _tensors((self.args, self.kwargs))

    def tensor_names(self) -> list[str]:
        """For each tensor, the name of its parameter, with a number if that holds several."""
        try:
            signature = inspect.signature(getattr(self.model, "forward", self.model))
            positional = [
                p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL
            ]
        except ValueError:  # a function written in C need not have a signature
            positional = []
        positional += [f"args_{i}" for i in range(len(positional), len(self.args))]
        names = []
        for name, value in [*zip(positional, self.args, strict=False), *self.kwargs.items()]:
            count = len(_tensors(value))
            names += [name] if count == 1 else [f"{name}_{i}" for i in range(count)]
        return names


class Traced(NamedTuple):
    function: TracedFunction
    axes: Axes
    #: The value of the trace for each tensor of the call.
    arguments: list[Value]
    #: The storage behind each of its other inputs.
    state: dict[Value, Storage]


@final
class _Recorder(Recorder):
    def from_host(self, operation: str) -> None:
        """A NumPy array is one more constant of the file."""


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in trees.leaves(tree) if isinstance(x, Tensor)]


def trace(call: Call, dynamic: Sequence[Dynamic]) -> Traced:
    """A trace that is right for the example, and leaves every dynamic axis free."""
    sizes: dict[str, int] = {}
    for x, names in zip(call.tensors, dynamic, strict=True):
        for axis, name in names.items():
            if sizes.setdefault(name, x.shape[axis]) != x.shape[axis]:
                raise ValueError(
                    f"onnx.export: the axis {name!r} has both the size {sizes[name]} and the size "
                    f"{x.shape[axis]} in the example. Give the two axes different names."
                )
    example = [max(size, 1) for size in sizes.values()]
    # A size of one broadcasts, so it cannot stand for others.
    usual = {name: max(size, 2) for name, size in sizes.items()}
    with _evaluating(call.model):
        traced = _trace(call, dynamic, usual)
        if traced.axes.equalities:  # perhaps only because a size happens to equal another
            shifts = {name: 3 + 4 * i for i, name in enumerate(sizes)}
            for sign in 1, -1:
                other = {name: max(2, n + sign * shifts[name]) for name, n in usual.items()}
                with contextlib.suppress(Exception):
                    again = _trace(call, dynamic, other)
                    is_freer = len(again.axes.equalities) < len(traced.axes.equalities)
                    if is_freer and not _broken(again.axes, example):
                        traced = again
    axes = traced.axes
    for symbol, name in zip(axes.given, axes.names, strict=True):
        if symbol.low == symbol.high:
            raise CaptureError.at(
                f"The axis {name!r} cannot be dynamic: this line fixes it at {symbol.low}.",
                "Use the size only in shapes and in operations on tensors, or leave the axis out "
                "of dynamic_axes.",
                next((x.source for x in reversed(axes.equalities)), None),
            )
    for condition in _broken(axes, example):
        raise CaptureError.at(
            "This line treats the example's size of 1 apart from other sizes.",
            "Export with a larger example, or leave the axis out of dynamic_axes.",
            condition.source,
        )
    return traced


def _broken(axes: Axes, sizes: Sequence[int]) -> list[Condition]:
    values = [(x, evaluate(x.size, axes, sizes)) for x in axes.conditions]
    return [x for x, value in values if (value < 0 if x.is_bound else value == 0)]


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    owner = getattr(model, "__self__", model)
    before = {m: m.training for m in owner.modules()} if isinstance(owner, Module) else {}
    try:
        if before:
            owner.eval()
        yield
    finally:
        if before:
            owner.train(before[owner])
        for module, training in before.items():
            module.training = training


def _trace(call: Call, dynamic: Sequence[Dynamic], sizes: Mapping[str, int]) -> Traced:
    recorder, axes = _Recorder(call.name, call.model, (), (), None), Axes()
    stand_ins = []
    for x, names in zip(call.tensors, dynamic, strict=True):
        shape = list(x.shape)
        for axis, name in names.items():
            shape[axis] = axes.named(name, sizes[name])
        like = TensorType(tuple(shape), x.dtype)
        stand_ins.append(recorder.placeholder(like, x._storage.backend))
    arguments, remaining = list(recorder.graph.inputs), iter(stand_ins)
    args, kwargs = trees.mapped(
        lambda x: next(remaining) if isinstance(x, Tensor) else x, (call.args, call.kwargs)
    )
    # The observer makes `len(x)` symbolic, and notes what the model stores in Python's objects.
    observer = Observer(recorder.dependencies)
    recorder.dependencies.substitute = substitute
    recorder.dependencies.add(call.model, call.name)
    observer.expect(call.model, args, kwargs)
    try:
        with recorder.active(), using(grad=False):
            recorder.graph.symbols = axes
            result = observer.run(lambda: call.model(*args, **kwargs))
            outputs = [recorder.read(x) for x in _outputs(call.name, result)]
    finally:
        Changes(recorder, observer.disturbed).undo()
    if recorder.refusals:
        raise recorder.refusals[0]
    state = {value: s for s, value in recorder.inputs.items() if value not in arguments}
    for value, storage in state.items():
        if (new := recorder.values[storage]) is not value:
            raise CaptureError.at(
                f"{call.name} draws random numbers or updates a tensor of its own, but an ONNX "
                "file keeps no state.",
                "Pass the noise or the state as an input. A function's modules need .eval().",
                new.node.source if new.node else None,
            )
    effects = [node for node in recorder.graph.nodes if node.has_effect]
    return Traced(TracedFunction(recorder, outputs, effects=effects), axes, arguments, state)


def _outputs(name: str, result: Any) -> list[Tensor]:
    if isinstance(result, Mapping):
        result = dict(result)
    leaves = [x for x in trees.leaves(result) if x is not None]
    for other in [x for x in leaves if not isinstance(x, Tensor)] if leaves else [result]:
        raise TypeError(
            f"onnx.export: expected {name} to return tensors, perhaps in tuples, lists, dicts or "
            f"dataclasses, but got {type(other).__name__}."
        )
    return leaves
