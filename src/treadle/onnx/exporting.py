"""`export`: its arguments, and the file."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

from treadle.core.errors import CaptureError
from treadle.core.mode import mode
from treadle.core.storage import Storage
from treadle.nn.module import Module
from treadle.onnx.tracing import Call, Dynamic, trace
from treadle.serialization.atomic import replacing

if TYPE_CHECKING:
    from onnx import ModelProto

#: The oldest opset that the rules are written for, and the first with Attention.
_OLDEST_OPSET, _OPSET = 18, 23

type DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]


def export(
    model: Callable[..., Any],
    args: Any = (),
    f: str | os.PathLike[str] | IO[bytes] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset_version: int | None = None,
    export_params: bool = True,
    do_constant_folding: bool = True,
    dynamo: bool = True,
    verbose: bool | None = None,
) -> ModelProto:
    """Trace `model(*args, **kwargs)` in evaluation mode, and give it as an ONNX model.

    Args:
        model: a module, a method or any function.
        args: a tuple of arguments, or one. Its tensors are the inputs, and all else is constant.
        f: a path or a binary file to write the model to. If anything raises, nothing is written.
        input_names: for the tensors in order. The default is the name of the parameter.
        output_names: the default is "output", or "output_0" and so on.
        dynamic_axes: by the name of an input or an output, the axes that may have any size, as
            `{0: "batch"}` or `[0]`. Axes with the same name have the same size.
        opset_version: from 18 on. The default is 23.

    `do_constant_folding`, `dynamo` and `verbose` are PyTorch's, and have no effect.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError(
            "onnx.export needs the onnx package: pip install 'treadle[onnx]'", name="onnx"
        )
    from treadle.onnx.model import build

    if not callable(model):
        raise TypeError(f"onnx.export: expected a module or a function, but got {model!r}.")
    if not (f is None or isinstance(f, str | os.PathLike) or hasattr(f, "write")):
        raise TypeError(f"onnx.export: expected a path or a binary file as f, but got {f!r}.")
    if not export_params:
        raise NotImplementedError("onnx.export: Treadle does not support export_params=False.")
    if mode.trace is not None:
        raise CaptureError.at(
            f"onnx.export is called while {mode.trace.name} is being recorded.", "Call it outside."
        )
    opset, given = _opset(opset_version), dynamic_axes or {}
    call = Call(model, args if type(args) is tuple else (args,), dict(kwargs or {}))
    inputs = _names("input", input_names, call.tensor_names())
    pairs = zip(inputs, call.tensors, strict=True)
    traced = trace(call, [_dynamic(given, name, x.ndim) for name, x in pairs])

    results = traced.function.outputs
    usual = [f"output_{i}" for i in range(len(results))] if len(results) > 1 else ["output"]
    names = _names("output", output_names, usual)
    if len({*inputs, *names}) < len(inputs) + len(names):
        raise ValueError(f"onnx.export: expected distinct names, but got {inputs} and {names}.")
    if unknown := [name for name in given if name not in (*inputs, *names)]:
        raise ValueError(
            f"onnx.export: dynamic_axes has {unknown}, but the inputs are {inputs} and the "
            f"outputs {names}."
        )
    outputs = {n: _dynamic(given, n, len(x.shape)) for n, x in zip(names, results, strict=True)}
    proto = build(traced, inputs, outputs, _weight_names(model), opset)
    if isinstance(f, str | os.PathLike):
        data = proto.SerializeToString()
        with replacing(f, len(data)) as file:
            file.write(data)
    elif f is not None:
        f.write(proto.SerializeToString())
    return proto


def _opset(wanted: int | None) -> int:
    from onnx.defs import onnx_opset_version

    if wanted is None:
        return _OPSET
    if not isinstance(wanted, int) or wanted > onnx_opset_version():
        raise ValueError(
            f"onnx.export: expected an opset_version of up to {onnx_opset_version()}, but got "
            f"{wanted!r}."
        )
    if wanted < _OLDEST_OPSET:
        message = (
            f"onnx.export: writing opset {_OLDEST_OPSET}, the oldest it can, and not {wanted}."
        )
        warnings.warn(message, stacklevel=3)
    return max(wanted, _OLDEST_OPSET)


def _names(kind: str, given: Sequence[str] | None, usual: list[str]) -> list[str]:
    given = given or []
    are_names = not isinstance(given, str) and all(x and isinstance(x, str) for x in given)
    if not are_names or len(given) > len(usual):
        raise ValueError(
            f"onnx.export: expected a list of up to {len(usual)} names as {kind}_names, but got "
            f"{given!r}."
        )
    return [*given, *usual[len(given) :]]


def _dynamic(given: DynamicAxes, name: str, rank: int) -> Dynamic:
    axes = given.get(name, {})
    if isinstance(axes, Sequence):
        axes = {axis: f"{name}_dim_{axis}" for axis in axes}
    if not isinstance(axes, Mapping) or not all(
        isinstance(axis, int) and -rank <= axis < rank and label and isinstance(label, str)
        for axis, label in axes.items()
    ):
        raise ValueError(
            f"onnx.export: expected dynamic_axes[{name!r}] to name some of its {rank} axes, as "
            f"{{0: 'batch'}} does, but got {given[name]!r}."
        )
    return {axis % rank: label for axis, label in axes.items()}


def _weight_names(model: Any) -> dict[Storage, str]:
    owner = getattr(model, "__self__", model)
    named = [*owner.named_parameters(), *owner.named_buffers()] if isinstance(owner, Module) else []
    return {x._storage: name for name, x in named}
