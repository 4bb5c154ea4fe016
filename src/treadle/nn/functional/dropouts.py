"""Dropout. The mask is never stored: the backward pass draws it again from the same state."""

from __future__ import annotations

from collections.abc import Callable

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.primitives.random import dropout_factors
from treadle.ir.types import Shape
from treadle.nn.functional.common import operand, require_floating, require_rank
from treadle.ops.elementwise import where
from treadle.ops.generator import Draw
from treadle.ops.promotion import widened


@Draw
def _state(state: Tensor) -> Tensor:
    return state.clone()


def next_state(x: Tensor) -> Tensor:
    """The random state of one draw on the device of `x`. The generator moves past it."""
    return _state.new(None, x._storage.backend, (), {})


def _blocks(x: Tensor, spatial: int) -> Shape:
    return (*x.shape[: x.ndim - spatial], *[1] * spatial)


def _dropout_vjp(grad: Tensor, state: Tensor, p: Tensor, spatial: int) -> Tensor:
    return _dropout(grad, state, p, spatial=spatial)


@composite(_dropout_vjp)
def _dropout(x: Tensor, state: Tensor, p: Tensor, *, spatial: int) -> Tensor:
    return (widened(x) * dropout_factors(state, p, _blocks(x, spatial), x.dtype.compute)).to(
        x.dtype
    )


def require_probability(operation: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{operation}: expected a probability between 0 and 1, but got {p}.")


#: What SELU tends to for very negative inputs.
_SELU_FLOOR = -1.7580993408473766


@composite()
def _alpha_dropout(x: Tensor, state: Tensor, p: Tensor, *, spatial: int) -> Tensor:
    y = widened(x)
    scale = where(p < 1, ((1 - p) * (1 + p * _SELU_FLOOR**2)).rsqrt(), 0)
    kept = where(dropout_factors(state, p, _blocks(x, spatial), y.dtype) == 0, _SELU_FLOOR, y)
    return ((kept - (p * _SELU_FLOOR).to(y.dtype)) * scale.to(y.dtype)).to(x.dtype)


def _drop(
    name: str,
    x: Tensor,
    p: float,
    training: bool,
    inplace: bool,
    spatial: int,
    kind: Callable[..., Tensor] = _dropout,
) -> Tensor:
    """Drop whole blocks of the last `spatial` dimensions."""
    require_probability(name, p)
    if not training or p == 0:
        return x
    require_floating(name, input=x)
    saved = x.clone() if inplace and kind is not _dropout else x
    out = kind(saved, next_state(x), operand(p), spatial=spatial)
    return x.copy_(out) if inplace else out


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and divide the others by `1 - p`."""
    return _drop("dropout", input, p, training, inplace, 0)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of (N, C, L) or (C, L)."""
    require_rank("dropout1d", input, 2, 3)
    return _drop("dropout1d", input, p, training, inplace, 1)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of (N, C, H, W). Three dimensions are read as (N, C, L)."""
    return _drop("dropout2d", input, p, training, inplace, max(input.ndim - 2, 0))


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of (N, C, D, H, W) or (C, D, H, W)."""
    require_rank("dropout3d", input, 4, 5)
    return _drop("dropout3d", input, p, training, inplace, 3)


def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Dropout to the least value of `selu`, which keeps a mean of zero and a variance of one."""
    return _drop("alpha_dropout", input, p, training, inplace, 0, _alpha_dropout)


def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """`alpha_dropout` of whole channels of (N, C, ...)."""
    spatial = max(input.ndim - 2, 0)
    return _drop("feature_alpha_dropout", input, p, training, inplace, spatial, _alpha_dropout)
