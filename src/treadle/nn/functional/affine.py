"""Affine maps."""

from __future__ import annotations

from treadle.core.composite import composite
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.op import FIXED, LEADING
from treadle.ir.primitives.products import batch_labels, matmul
from treadle.ir.primitives.reductions import sum_to
from treadle.ir.types import ShapeError, broadcast_shapes
from treadle.nn.functional.common import (
    require_dtype_of,
    require_floating,
    require_shape,
    require_tensors,
)
from treadle.ops.autocast import cast_for
from treadle.ops.declaration import function
from treadle.ops.promotion import widened


def _product(x: Tensor, y: Tensor, spec: str) -> Tensor:
    """A matmul in which "m" stands for all but the last dimension of `x`."""
    return matmul(x, y, spec=spec.replace("m", batch_labels(x.ndim - 1)))


@composite(
    (
        lambda grad, weight: _product(grad, weight, "mn,nk->mk"),
        lambda grad, x: _product(grad, x, "mn,mk->nk"),
        lambda grad, types: sum_to(grad, types[2].shape),
    ),
    lengths=(LEADING, FIXED, LEADING),
)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Checks in here run once for each kind of call, not on every call.
    require_floating("linear", weight=weight)
    require_dtype_of("linear", x, weight=weight, bias=bias)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear: expected an input of shape [..., k] and a weight of shape [n, k], but got "
            f"{list(x.shape)} and {list(weight.shape)}."
        )
    out = _product(x, weight, "mk,nk->mn")
    if bias is None:
        return out
    if broadcast_shapes("linear", out.shape, bias.shape) != out.shape:
        raise ShapeError(
            f"linear: a bias of shape {list(bias.shape)} does not fit outputs of {list(out.shape)}."
        )
    return out + bias


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, from (..., in), (out, in) and (out,) to (..., out)."""
    require_tensors("linear", input=input, weight=weight)
    if mode.autocast:
        input, weight, bias = cast_for("narrow", (input, weight, bias))
    if len(weight._shape) == 1:
        return _linear(input, weight[None], bias).squeeze(-1)
    return _linear(input, weight, bias)


@composite(lengths=(LEADING, LEADING, FIXED, FIXED, LEADING))
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require_dtype_of("bilinear", x, weight=weight, bias=bias)
    if x.shape[:-1] != y.shape[:-1] or weight.shape[1:] != (*x.shape[-1:], *y.shape[-1:]):
        raise ShapeError(
            "bilinear: expected inputs of shapes [..., a] and [..., b] and a weight of shape "
            f"[n, a, b], but got {list(x.shape)}, {list(y.shape)} and {list(weight.shape)}."
        )
    require_shape("bilinear", weight.shape[:1], bias=bias)
    halfway = _linear(y, weight.flatten(0, 1), None).unflatten(-1, weight.shape[:2])
    out = (widened(halfway) * widened(x).unsqueeze(-2)).sum(-1)
    return (out if bias is None else out + bias).to(x.dtype)


@function(autocast="widen on cuda")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output `k`."""
    require_floating("bilinear", input1=input1, input2=input2, weight=weight)
    return _bilinear(input1, input2, weight, bias)
