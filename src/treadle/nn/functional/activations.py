"""Nonlinearities."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from treadle.core.composite import Composite, composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType, float32
from treadle.ir.primitives.random import exponential, uniform
from treadle.ir.primitives.reductions import positions
from treadle.ir.types import ShapeError
from treadle.nn.functional.common import (
    applied,
    operand,
    require_choice,
    require_dtype_of,
    require_floating,
    require_tensors,
)
from treadle.nn.functional.dropouts import next_state
from treadle.ops import elementwise, reductions
from treadle.ops.declaration import function, named
from treadle.ops.elementwise import where
from treadle.ops.promotion import promote_types, widened

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _activate(name: str, op: Composite, x: Tensor, *numbers: Any, inplace: bool = False) -> Tensor:
    # On a small tensor, each further call here would cost a tenth of the whole.
    if not (isinstance(x, Tensor) and x.dtype.is_floating_point):
        require_floating(name, input=x)
    for number in numbers:
        if type(number) is not float:
            numbers = tuple(map(operand, numbers))
            break
    if inplace:
        return applied(lambda x: op(x, *numbers), x, inplace)
    return op.call((x, *numbers), {})


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`"""
    return input.relu_() if inplace else elementwise.relu(input)


def tanh(input: Tensor) -> Tensor:
    """`tanh(x)`"""
    return elementwise.tanh(input)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`"""
    return elementwise.sigmoid(input)


def clipped(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Unlike `clamp`, it has no gradient at the bounds."""
    return where(x <= low, low, where(x >= high, high, x))


@composite()
def _hardtanh(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return clipped(x, low.to(x.dtype), high.to(x.dtype))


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


@composite()
def _hardsigmoid(x: Tensor) -> Tensor:
    return ((clipped(widened(x), -3, 3) + 3) / 6).to(x.dtype)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`"""
    return _activate("hardsigmoid", _hardsigmoid, input, inplace=inplace)


def _hardswish_vjp(grad: Tensor, x: Tensor) -> Tensor:
    y = widened(x)
    return (widened(grad) * where(y <= -3, 0, where(y < 3, y * (1 / 3) + 0.5, 1))).to(x.dtype)


@composite(_hardswish_vjp)
def _hardswish(x: Tensor) -> Tensor:
    y = widened(x)
    return (y * _hardsigmoid(y)).to(x.dtype)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`"""
    return _activate("hardswish", _hardswish, input, inplace=inplace)


@composite()
def _threshold(x: Tensor, threshold: Tensor, value: Tensor) -> Tensor:
    return where(x <= threshold.to(promote_types(x.dtype, float32)), value.to(x.dtype), x)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`x` above `threshold`, else `value`."""
    require_tensors("threshold", input=input)
    return applied(lambda x: _threshold(x, operand(threshold), operand(value)), input, inplace)


@composite()
def _hardshrink(x: Tensor, lambd: Tensor) -> Tensor:
    return where(x.abs() <= lambd.to(x.dtype), 0, x)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Zero within `lambd` of zero, else `x`."""
    return _activate("hardshrink", _hardshrink, input, lambd)


@composite()
def _softshrink(x: Tensor, lambd: Tensor) -> Tensor:
    y = widened(x)
    lambd = lambd.to(y.dtype)
    return where(y.abs() <= lambd, 0, where(y > 0, y - lambd, y + lambd)).to(x.dtype)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`x` moved towards zero by `lambd`, and no further than zero."""
    if not lambd >= 0:
        raise RuntimeError(f"softshrink: expected a lambd of 0 or more, but got {lambd}.")
    return _activate("softshrink", _softshrink, input, lambd)


@composite()
def _tanhshrink(x: Tensor) -> Tensor:
    y = widened(x)
    return (y - y.tanh()).to(x.dtype)


def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`"""
    return _activate("tanhshrink", _tanhshrink, input)


@composite()
def _softsign(x: Tensor) -> Tensor:
    y = widened(x)
    return (y / (1 + y.abs())).to(x.dtype)


def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`"""
    return _activate("softsign", _softsign, input)


@composite()
def _leaky_relu(x: Tensor, slope: Tensor) -> Tensor:
    y = widened(x)
    return where(y > 0, y, y * slope.to(y.dtype)).to(x.dtype)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` above zero, else `negative_slope * x`."""
    return _activate("leaky_relu", _leaky_relu, input, negative_slope, inplace=inplace)


@composite()
def _rrelu(x: Tensor, state: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    dtype = x.dtype.compute
    slopes = lower.to(dtype) + (upper - lower).to(dtype) * uniform(state, x.shape, dtype)
    return _leaky_relu(x, slopes)


def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """`leaky_relu` with uniformly random slopes in training, and otherwise with their mean."""
    require_floating("rrelu", input=input)
    if lower > upper:
        raise RuntimeError(f"rrelu: expected lower <= upper, but got {lower} > {upper}.")
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    bounds = operand(lower), operand(upper)
    return applied(lambda x: _rrelu(x, next_state(x), *bounds), input, inplace)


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


@composite()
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


@composite()
def _celu(x: Tensor, alpha: Tensor) -> Tensor:
    y = widened(x)
    alpha = alpha.to(y.dtype)
    return where(y > 0, y, alpha * (where(y > 0, 0, y) / alpha).expm1()).to(x.dtype)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above zero, else `alpha * (exp(x / alpha) - 1)`."""
    if alpha == 0:
        raise RuntimeError("celu: expected an alpha that is not zero.")
    return _activate("celu", _celu, input, alpha, inplace=inplace)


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


@composite(_gelu_vjp)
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


@composite(_silu_vjp)
def _silu(x: Tensor) -> Tensor:
    y = widened(x)
    return (y * y.sigmoid()).to(x.dtype)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`"""
    return _activate("silu", _silu, input, inplace=inplace)


@composite(lambda grad, x: grad * (-x).sigmoid())
def _logsigmoid(x: Tensor) -> Tensor:
    y = widened(x)
    return (where(y > 0, 0, y) - (-y.abs()).exp().log1p()).to(x.dtype)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return _activate("logsigmoid", _logsigmoid, input)


@composite()
def _softplus(x: Tensor, beta: Tensor, threshold: Tensor) -> Tensor:
    y = widened(x)
    beta, threshold = beta.to(y.dtype), threshold.to(y.dtype)
    return where(beta * y > threshold, y, _logsigmoid(-beta * y) / -beta).to(x.dtype)


@function(autocast="widen on cuda")
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is over `threshold`."""
    return _activate("softplus", _softplus, input, beta, threshold)


@composite()
def _mish(x: Tensor) -> Tensor:
    y = widened(x)
    return (y * (-_logsigmoid(-y)).tanh()).to(x.dtype)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`"""
    return _activate("mish", _mish, input, inplace=inplace)


@composite()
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


def softmin(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """`softmax(-x)`"""
    return softmax(-input, dim, dtype=dtype)


@composite()
def _gumbel_softmax(x: Tensor, state: Tensor, tau: Tensor, *, dim: int, hard: bool) -> Tensor:
    y = widened(x)
    noisy = y - exponential(state, y.shape, y.dtype).log()
    soft = (noisy / tau.to(y.dtype)).softmax(dim)
    if hard:
        chosen = noisy.argmax(dim, keepdim=True) == positions(y, y.shape, dim % y.ndim)
        soft = chosen.to(y.dtype) + (soft - soft.detach())
    return soft.to(x.dtype)


def gumbel_softmax(
    logits: Tensor, tau: float = 1.0, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """A differentiable draw of a class: `softmax((logits + Gumbel noise) / tau)`.

    With `hard` the result is one-hot, and has the gradient of the soft one. `eps` has no effect.
    """
    require_floating("gumbel_softmax", logits=logits)
    return _gumbel_softmax(logits, next_state(logits), operand(tau), dim=dim, hard=bool(hard))


def _in_place(activation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def update(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return activation(input, *args, **kwargs, inplace=True)

    return named(update, f"{activation.__name__}_", f"`{activation.__name__}` in place.")


relu_, leaky_relu_, rrelu_ = _in_place(relu), _in_place(leaky_relu), _in_place(rrelu)
elu_, selu_, celu_ = _in_place(elu), _in_place(selu), _in_place(celu)
hardtanh_, threshold_ = _in_place(hardtanh), _in_place(threshold)
