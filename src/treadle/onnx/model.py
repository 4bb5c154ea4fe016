"""Make the ONNX model of a trace: its inputs, weights, conditions and outputs."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from treadle.core.errors import CaptureError
from treadle.core.storage import Storage
from treadle.core.tensor import make
from treadle.ir.graph import Value
from treadle.ir.lengths import varies
from treadle.onnx.axes import Axes, Condition
from treadle.onnx.builder import Builder, Unsupported, Wire, described
from treadle.onnx.tracing import Dynamic, Traced
from treadle.onnx.translation import refusal, translate

# They are here for their rules, which a lazy import would leave out.
for _module in "elementwise", "primitives", "layers":
    importlib.import_module(f"treadle.onnx.{_module}")

#: Protocol buffers cannot hold more.
_MOST_BYTES = (2 << 30) - (16 << 20)


def build(
    traced: Traced,
    inputs: Sequence[str],
    outputs: Mapping[str, Dynamic],
    weights: Mapping[Storage, str],
    opset: int,
) -> onnx.ModelProto:
    """`outputs` has the names that the user gave to their axes, and `weights` those of tensors."""
    function, axes = traced.function, traced.axes
    b = Builder(opset, [*inputs, *outputs])
    wires = {x: Wire(n, x.shape, x.dtype) for n, x in zip(inputs, traced.arguments, strict=True)}
    for wire in wires.values():
        for axis, size in enumerate(wire.shape):
            if varies(size):
                b.learn(size, wire, axis)
    state = {x: traced.state[x] for x in function.inputs if x in traced.state}
    if (size := sum(x.size * x.dtype.itemsize for x in state)) > _MOST_BYTES:
        raise ValueError(
            f"onnx.export: an ONNX file holds up to 2 GB, but the weights take {size / 2**30:.1f}."
        )
    arguments = list(wires.values())
    wires |= {x: _weight(b, x, s, weights.get(s, "tensor")) for x, s in state.items()}

    for condition in axes.conditions:
        _require(b, axes, condition)
    results: list[Wire] = translate(b, function.graph, [wires[x] for x in function.inputs])
    b.source = None
    for assumed in axes.assumed:
        _require(b, axes, Condition(assumed, True, None))
    results[0] = results[0]._replace(name=b.after_requirements(results[0]))
    for name, result in zip(outputs, results, strict=True):
        b.op("Identity", result)
        b.nodes[-1].output[0] = name
    try:
        graph = b.graph(
            function.trace.name,
            [_described(axes, x.name, x, {}) for x in arguments],
            [_described(axes, n, x, outputs[n]) for n, x in zip(outputs, results, strict=True)],
        )
    except Unsupported as error:
        raise refusal(error, None) from None
    model = helper.make_model_gen_version(
        graph,
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="treadle",
        producer_version=importlib.metadata.version("treadle"),
    )
    _check(b, model)
    return model


def _weight(b: Builder, value: Value, storage: Storage, name: str) -> Wire:
    array = make(storage, storage.array, storage.shape, value.dtype).cpu()._array
    return Wire(b.constant(array, name), value.shape, value.dtype)


def _require(b: Builder, axes: Axes, condition: Condition) -> None:
    size, is_bound, source = condition
    text = f"requires {axes.spelled(size)} {'>=' if is_bound else '!='} 0"
    if source:
        text += f" at {os.path.basename(source.file)}:{source.line}"
    # The one size that ONNX cannot compute is how often resizing repeats an element. The lengths
    # that follow from that have conditions of their own.
    with contextlib.suppress(Unsupported):
        b.require(b.op("Less" if is_bound else "Equal", b.size(size), b.size(0)), text)


def _described(axes: Axes, name: str, x: Wire, labels: Dynamic) -> Any:
    spelled = [axes.spelled(size) if varies(size) else None for size in x.shape]
    return described(name, x, [labels.get(axis, text) for axis, text in enumerate(spelled)])


def _check(b: Builder, model: onnx.ModelProto) -> None:
    """Some operators do not take all dtypes. The checker knows which, and names the node."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.shape_inference.InferenceError as error:
        named = (line for name, line in b.sources.items() if f"node name: {name})" in str(error))
        raise CaptureError.at(
            f"ONNX does not accept what this line does: {str(error).strip()}",
            "Convert its operands to float32 or int64.",
            next(named, None),
        ) from None
