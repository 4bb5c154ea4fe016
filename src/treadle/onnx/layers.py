"""Rules that keep layers whole, so that a runtime can use its own kernels for them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from treadle.ir.dtypes import bool_, float16, float32, int64
from treadle.ir.lengths import varies
from treadle.ir.primitives.attention import attention
from treadle.ir.primitives.convolution import Padding, Windows, conv, conv_input_grad
from treadle.ir.primitives.pooling import max_pool
from treadle.ir.types import Shape
from treadle.nn.functional import (
    activations,
    affine,
    convolutions,
    embeddings,
    normalization,
    pooling,
    recurrence,
    resizing,
)
from treadle.nn.functional.windows import Sliding
from treadle.onnx.builder import Builder, Input, Wire, ints, scalar
from treadle.onnx.translation import rule
from treadle.ops import reductions


def _are_usual(*operands: Wire | None) -> bool:
    """Whether they share a dtype for which runtimes have these kernels."""
    return {x.dtype for x in operands if x} in ({float32}, {float16})


@rule(affine._linear)
def _linear(b: Builder, x: Wire, weight: Wire, bias: Wire | None) -> Input:
    return b.op("Gemm", x, weight, *filter(None, [bias]), transB=1) if len(x.shape) == 2 else None


@rule(embeddings._embedding)
def _embedding(b: Builder, weight: Wire, indices: Wire, **_: Any) -> Input:
    return b.op("Gather", weight, b.cast(indices, int64))


# Activations


@rule(reductions._softmax)
def _softmax(b: Builder, x: Wire, *, axes: Shape) -> Input:
    return b.op("Softmax", x, axis=axes[0]) if len(axes) == 1 else None


@rule(reductions._log_softmax)
def _log_softmax(b: Builder, x: Wire, *, axes: Shape) -> Input:
    return b.op("LogSoftmax", x, axis=axes[0]) if len(axes) == 1 else None


@rule(activations._gelu, since=20)
def _gelu(b: Builder, x: Wire, *, approximate: str) -> Input:
    return b.op("Gelu", x, approximate=approximate) if _are_usual(x) else None


@rule(activations._silu)
def _silu(b: Builder, x: Wire) -> Input:
    return b.op("Mul", x, b.op("Sigmoid", x))


@rule(activations._hardswish)
def _hardswish(b: Builder, x: Wire) -> Input:
    return b.op("HardSwish", x) if _are_usual(x) else None


@rule(activations._hardsigmoid)
def _hardsigmoid(b: Builder, x: Wire) -> Input:
    return b.op("HardSigmoid", x, alpha=1 / 6, beta=0.5) if _are_usual(x) else None


@rule(activations._hardtanh)
def _hardtanh(b: Builder, x: Wire, low: Wire, high: Wire) -> Input:
    if low.fill is None or high.fill is None or not _are_usual(x):
        return None
    return b.op("Clip", x, scalar(low.fill, x.dtype), scalar(high.fill, x.dtype))


@rule(activations._leaky_relu)
def _leaky_relu(b: Builder, x: Wire, slope: Wire) -> Input:
    if slope.fill is None or not _are_usual(x):
        return None
    return b.op("LeakyRelu", x, alpha=float(slope.fill))


# Windows


def _sliding(stride: Shape, padding: Padding, dilation: Shape) -> dict[str, list[int]]:
    before, after = zip(*padding, strict=True)
    return {"strides": list(stride), "pads": [*before, *after], "dilations": list(dilation)}


@rule(convolutions._convolution, conv)
def _convolution(
    b: Builder, x: Wire, weight: Wire, bias: Wire | None = None, *, groups: int, **params: Any
) -> Input:
    sliding = _sliding(params["stride"], params["padding"], params["dilation"])
    return b.op("Conv", x, weight, *filter(None, [bias]), group=groups, **sliding)


@rule(conv_input_grad)
def _transposed_convolution(
    b: Builder, y: Wire, weight: Wire, *, size: Shape, groups: int, **params: Any
) -> Input:
    sliding = params["stride"], params["padding"], params["dilation"]
    windows = Windows(size, weight.shape[2:], *sliding)
    axes = zip(windows.padded, y.shape[2:], windows.stride, windows.spans, strict=True)
    extra = [padded - (count - 1) * stride - span for padded, count, stride, span in axes]
    if varies(*extra):
        return None
    attributes = _sliding(*sliding)
    return b.op("ConvTranspose", y, weight, group=groups, output_padding=extra, **attributes)


@rule(max_pool)
def _max_pool(b: Builder, x: Wire, *, kernel: Shape, **sliding: Any) -> Input:
    sides = zip(kernel, sliding["padding"], strict=True)
    if varies(*kernel) or not _are_usual(x) or any(max(pair) >= k for k, pair in sides):
        return None
    return b.op("MaxPool", x, kernel_shape=list(kernel), **_sliding(**sliding))


@rule(pooling._avg_pool)
def _avg_pool(
    b: Builder, x: Wire, *, sliding: Sliding, with_padding: bool, divisor: int | None
) -> Input:
    kernel, stride, padding, _ = sliding
    is_even = all(before == after for before, after in padding)
    if divisor or varies(*kernel) or not (is_even and _are_usual(x)):
        return None
    pads = [before for before, _ in padding] * 2
    window = {"kernel_shape": list(kernel), "strides": list(stride), "pads": pads}
    return b.op("AveragePool", x, count_include_pad=int(with_padding), **window)


@rule(resizing._pad)
def _pad(b: Builder, x: Wire, *, pad: Shape, mode: str) -> Input:
    kind = {"reflect": "reflect", "replicate": "edge"}.get(mode)
    if kind is None or min(pad, default=-1) < 0:
        return None
    axes = ints(len(x.shape) - 1 - i for i in range(len(pad) // 2))
    return b.op("Pad", x, b.sizes(pad[::2] + pad[1::2]), None, axes, mode=kind)


@rule(resizing._interpolate)
def _interpolate(
    b: Builder, x: Wire, *, sizes: Shape, steps: tuple[Any, ...], mode: str, corners: bool
) -> Input:
    # Other factors round in ways of their own.
    is_whole = all(step is None or (1 / step).is_integer() for step in steps)
    if not (mode.endswith("linear") and is_whole and _are_usual(x)):
        return None
    coordinates = "align_corners" if corners else "half_pixel"
    shape = b.sizes((*x.shape[:2], *sizes))
    return b.op(
        "Resize", x, None, None, shape, mode="linear", coordinate_transformation_mode=coordinates
    )


# Norms


def _or_filled(b: Builder, given: Wire | None, value: int, size: int, x: Wire) -> Input:
    if given is None and varies(size):
        return b.full((size,), value, x.dtype)
    return given or np.full(size, value, x.dtype.numpy)


def _affine(b: Builder, x: Wire, size: int, weight: Wire | None, bias: Wire | None) -> list[Input]:
    return [_or_filled(b, weight, 1, size, x), _or_filled(b, bias, 0, size, x)]


@rule(normalization._standardize_rows)
def _layer_norm(b: Builder, x: Wire, *vectors: Wire | None, plan: Any) -> Input:
    if not _are_usual(x, *vectors):
        return None
    return b.op(
        "LayerNormalization", x, *_affine(b, x, x.shape[-1], *vectors), epsilon=float(plan.eps)
    )


@rule(normalization._rms_norm, since=23)
def _rms_norm(b: Builder, x: Wire, weight: Wire | None, *, plan: Any) -> Input:
    if not _are_usual(x, weight):
        return None
    scale = _or_filled(b, weight, 1, x.shape[-1], x)
    return b.op("RMSNormalization", x, scale, epsilon=float(plan.eps))


@rule(normalization._standardize_channels)
def _group_norm(b: Builder, x: Wire, *vectors: Wire | None, plan: Any) -> Input:
    if plan.axes[:1] != (2,) or varies(x.shape[1]) or not _are_usual(x, *vectors):
        return None
    operands, eps = [x, *_affine(b, x, x.shape[1], *vectors)], float(plan.eps)
    if plan.group == 1:
        return b.op("InstanceNormalization", *operands, epsilon=eps)
    if b.opset < 21:
        return None
    return b.op("GroupNormalization", *operands, epsilon=eps, num_groups=x.shape[1] // plan.group)


@rule(normalization._standardize_by)
def _batch_norm(
    b: Builder, x: Wire, mean: Wire, variance: Wire, *vectors: Wire | None, plan: Any
) -> Input:
    if not _are_usual(x, mean, variance, *vectors):
        return None
    scales = _affine(b, x, x.shape[1], *vectors)
    return b.op("BatchNormalization", x, *scales, mean, variance, epsilon=float(plan.eps))


# Attention and recurrence


@rule(attention, since=23)
def _attention(
    b: Builder, *operands: Wire, names: tuple[str, ...], causal: bool, scale: float
) -> Input:
    query, key, value, *rest = operands
    if "state" in names or scale <= 0 or not _are_usual(query, key, value):
        return None
    batch, scores = query.shape[:-2], (query.shape[-2], key.shape[-2])
    heads = batch if len(batch) == 2 else (math.prod(batch), 1)
    given = [b.reshape(x, (*heads, *x.shape[-2:])) for x in (query, key, value)]
    shape = (*query.shape[:-1], value.shape[-1])
    if not rest:
        out = b.op("Attention", *given, is_causal=int(causal), scale=scale)
        return b.reshape(Wire(out, (*heads, *shape[-2:]), query.dtype), shape)

    (mask,), zero, never = rest, scalar(0, query.dtype), scalar(-math.inf, query.dtype)
    bias = b.op("Where", mask, zero, never) if mask.dtype is bool_ else b.cast(mask, query.dtype)
    if causal:
        bias = b.op("Add", bias, b.op("Trilu", b.full(scores, -math.inf, query.dtype), b.size(1)))
    if len(batch) == 2:
        bias = b.op("Expand", bias, b.sizes((1, 1, *scores)))
    else:
        bias = b.reshape(b.op("Expand", bias, b.sizes((*batch, *scores))), (*heads, *scores))
    # A query that may look nowhere gets zeros, on which runtimes do not agree.
    is_blind = b.op("Equal", b.op("ReduceMax", bias, ints([-1])), never)
    out = b.op("Where", is_blind, zero, b.op("Attention", *given, bias, scale=scale))
    return b.reshape(Wire(out, (*heads, *shape[-2:]), query.dtype), shape)


#: For each cell, its operator, the order in which that takes the gates, and its attributes.
_CELLS: dict[recurrence.Cell, tuple[str, Shape, dict[str, Any]]] = {
    recurrence.CELLS["RNN_TANH"]: ("RNN", (0,), {}),
    recurrence.CELLS["RNN_RELU"]: ("RNN", (0,), {"activations": ["Relu"]}),
    recurrence.CELLS["LSTM"]: ("LSTM", (0, 3, 1, 2), {}),
    recurrence.CELLS["GRU"]: ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
}


@rule(recurrence.layer)
def _recurrent(
    b: Builder, x: Wire, inside: Wire | None, *rest: Any, cell: Any, reverse: bool, **_: Any
) -> list[Input] | None:
    weight_ih, weight_hh, bias_ih, bias_hh, projection, *state = rest
    if inside or projection or x.dtype is not float32:
        return None
    kind, gates, attributes = _CELLS[cell]
    steps, *batch, width = x.shape
    count, hidden = math.prod(batch), weight_hh.shape[1]
    rows = ints(gate * hidden + i for gate in gates for i in range(hidden))

    def arranged(y: Wire) -> str:
        return b.op("Unsqueeze", b.op("Gather", y, rows), ints([0]))

    bias = bias_ih and b.op("Concat", arranged(bias_ih), arranged(bias_hh), axis=1)
    firsts = [b.reshape(y, (1, count, hidden)) for y in state]
    given = b.reshape(x, (steps, count, width)), arranged(weight_ih), arranged(weight_hh), bias
    attributes = attributes | {"direction": "reverse" if reverse else "forward"}
    every, *lasts = b.ops(
        kind, 1 + len(state), *given, None, *firsts, hidden_size=hidden, **attributes
    )
    return [
        *(b.reshape(y, (*batch, hidden)) for y in lasts),
        b.reshape(every, (steps, *batch, hidden)),
    ]
