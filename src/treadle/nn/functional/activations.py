"""Nonlinearities."""

from __future__ import annotations

import math
from collections.abc import Callable

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType
from treadle.ir.op import LEADING
from treadle.ir.types import ShapeError
from treadle.nn.functional.common import (
    applied,
    operand,
    require_choice,
    require_dtype_of,
    require_floating,
)
from treadle.ops import elementwise, reductions
from treadle.ops.declaration import function
from treadle.ops.elementwise import where
from treadle.ops.promotion import widened

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _activate(
    name: str, op: Callable[..., Tensor], x: Tensor, *numbers: float, inplace: bool = False
) -> Tensor:
    require_floating(name, input=x)
    return applied(lambda x: op(x, *map(operand, numbers)), x, inplace)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`"""
    return input.relu_() if inplace else elementwise.relu(input)


def relu_(input: Tensor) -> Tensor:
    """`relu` in place."""
    return relu(input, inplace=True)


def tanh(input: Tensor) -> Tensor:
    """`tanh(x)`"""
    return elementwise.tanh(input)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`"""
    return elementwise.sigmoid(input)


@composite(lengths=(LEADING,))
def _hardtanh(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    low, high = low.to(x.dtype), high.to(x.dtype)
    return where(x <= low, low, where(x >= high, high, x))


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`x` clamped, with no gradient at the bounds themselves."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: expected min_val <= max_val, but got {min_val} > {max_val}.")
    return _activate("hardtanh", _hardtanh, input, min_val, max_val, inplace=inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`min(max(x, 0), 6)`"""
    return hardtanh(input, 0.0, 6.0, inplace)


@composite(lengths=(LEADING,))
def _leaky_relu(x: Tensor, slope: Tensor) -> Tensor:
    y = widened(x)
    return where(y > 0, y, y * slope.to(y.dtype)).to(x.dtype)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` above zero, else `negative_slope * x`."""
    return _activate("leaky_relu", _leaky_relu, input, negative_slope, inplace=inplace)


@function(autocast="narrow")
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` of (N, C, ...) with learned slopes: one for each channel, or one for all."""
    require_floating("prelu", input=input, weight=weight)
    require_dtype_of("prelu", input, weight=weight)
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise ShapeError(
            f"prelu: expected 1 or {channels} slopes for an input of shape {list(input.shape)}, "
            f"but got a weight of shape {list(weight.shape)}."
        )
    shape = () if weight.numel() == 1 else (channels, *[1] * (input.ndim - 2))
    return _leaky_relu(input, weight.reshape(shape))


@composite(lengths=(LEADING,))
def _elu(x: Tensor, alpha: Tensor, scale: Tensor) -> Tensor:
    y = widened(x)
    # The side that is not taken must not overflow, or its zero gradient would turn NaN.
    below = alpha.to(y.dtype) * where(y > 0, 0, y).expm1()
    return (scale.to(y.dtype) * where(y > 0, y, below)).to(x.dtype)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above zero, else `alpha * (exp(x) - 1)`."""
    return _activate("elu", _elu, input, alpha, 1.0, inplace=inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`1.0507 * elu(x, 1.6733)`, which keeps a mean of zero and a variance of one."""
    return _activate("selu", _elu, input, _SELU_ALPHA, _SELU_SCALE, inplace=inplace)


_TANH_FACTOR = 2 * math.sqrt(2 / math.pi)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
        return (x * (_TANH_FACTOR + (_TANH_FACTOR * 0.044715) * (x * x))).sigmoid()
    return 0.5 + 0.5 * (x * math.sqrt(0.5)).erf()


def _gelu_vjp(grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    """The slope stands apart from `grad`, so that a captured step can compute it with the value."""
    y = widened(x)
    gate = _gelu_gate(y, approximate)
    if approximate == "tanh":
        rise = gate * (1 - gate) * (_TANH_FACTOR + (3 * _TANH_FACTOR * 0.044715) * (y * y))
    else:
        rise = (-0.5 * (y * y)).exp() * (1 / math.sqrt(2 * math.pi))
    return (widened(grad) * (gate + y * rise)).to(x.dtype)


@composite(_gelu_vjp, lengths=(LEADING,))
def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    y = widened(x)
    return (y * _gelu_gate(y, approximate)).to(x.dtype)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x * P(N(0, 1) < x)`, or `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2`."""
    require_floating("gelu", input=input)
    require_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return _gelu(input, approximate=approximate)


def _silu_vjp(grad: Tensor, x: Tensor) -> Tensor:
    y = widened(x)
    gate = y.sigmoid()
    return (widened(grad) * (gate * (1 + y * (1 - gate)))).to(x.dtype)


@composite(_silu_vjp, lengths=(LEADING,))
def _silu(x: Tensor) -> Tensor:
    y = widened(x)
    return (y * y.sigmoid()).to(x.dtype)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`"""
    return _activate("silu", _silu, input, inplace=inplace)


@composite(lambda grad, x: grad * (-x).sigmoid(), lengths=(LEADING,))
def _logsigmoid(x: Tensor) -> Tensor:
    y = widened(x)
    return (where(y > 0, 0, y) - (-y.abs()).exp().log1p()).to(x.dtype)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return _activate("logsigmoid", _logsigmoid, input)


@composite(lengths=(LEADING,))
def _softplus(x: Tensor, beta: Tensor, threshold: Tensor) -> Tensor:
    y = widened(x)
    beta, threshold = beta.to(y.dtype), threshold.to(y.dtype)
    return where(beta * y > threshold, y, _logsigmoid(-beta * y) / -beta).to(x.dtype)


@function(autocast="widen on cuda")
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is over `threshold`."""
    return _activate("softplus", _softplus, input, beta, threshold)


@composite(lengths=(LEADING,))
def _mish(x: Tensor) -> Tensor:
    y = widened(x)
    return (y * (-_logsigmoid(-y)).tanh()).to(x.dtype)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`"""
    return _activate("mish", _mish, input, inplace=inplace)


@composite(lengths=(LEADING,))
def _glu(x: Tensor, *, dim: int) -> Tensor:
    value, gate = widened(x).chunk(2, dim)
    return (value * gate.sigmoid()).to(x.dtype)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """`a * sigmoid(b)`, where `a` and `b` are the halves of the input along `dim`."""
    require_floating("glu", input=input)
    if input.size(dim) % 2:
        raise ShapeError(
            f"glu: expected an even size in dimension {dim}, but got shape {list(input.shape)}."
        )
    return _glu(input, dim=dim)


def _class_dim(x: Tensor, dim: int | None) -> int:
    """Old programs leave `dim` out, and rely on this choice."""
    if dim is None:
        return 0 if x.ndim in (0, 1, 3) else 1
    return dim


def softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`."""
    return reductions.softmax(input, _class_dim(input, dim), dtype=dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """`x - log(sum(exp(x)))` along `dim`."""
    return reductions.log_softmax(input, _class_dim(input, dim), dtype=dtype)
