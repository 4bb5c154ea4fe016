"""Convolutions and transposed convolutions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.backends.precision import matmul
from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float32
from treadle.ir.op import ALL, FIXED
from treadle.ir.primitives.convolution import Padding, conv, conv_input_grad
from treadle.ir.types import Shape, ShapeError
from treadle.nn.functional.common import (
    require_choice,
    require_dtype_of,
    require_floating,
    require_shape,
    require_tensors,
)
from treadle.nn.functional.resizing import pad
from treadle.nn.functional.windows import Sizes, batched, batched_like, per_axis
from treadle.ops.arguments import as_int
from treadle.ops.autocast import cast_for


def padding_pairs(
    operation: str, padding: Sizes | str, kernel: Shape, stride: Shape, dilation: Shape
) -> Padding:
    """What is added before and after each dimension. "same" puts an odd one after."""
    if not isinstance(padding, str):
        return tuple([(p, p) for p in per_axis(operation, "padding", padding, len(kernel), 0)])
    require_choice(operation, "padding", padding, ("valid", "same"))
    if padding == "valid":
        return ((0, 0),) * len(kernel)
    if max(stride) > 1:
        raise ShapeError(f"{operation}: padding='same' needs a stride of 1, but got {stride}.")
    totals = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    return tuple([(total // 2, total - total // 2) for total in totals])


def as_pad(padding: Padding) -> list[int]:
    """`padding` in the order that `pad` takes."""
    return [side for pair in reversed(padding) for side in pair]


def transposed_size(
    size: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> Shape:
    """The smallest input from which a convolution makes `size`."""
    axes = zip(size, kernel, stride, padding, dilation, strict=True)
    return tuple([(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in axes])


def _require_operands(name: str, x: Tensor, weight: Tensor, groups: int) -> None:
    require_tensors(name, weight=weight)
    if len(weight._shape) != len(x._shape) or 0 in weight._shape:
        raise ShapeError(
            f"{name}: expected a weight with {len(x._shape)} dimensions and some elements, but "
            f"got shape {list(weight._shape)}."
        )
    if groups < 1 or weight._shape[0] % groups:
        raise ShapeError(
            f"{name}: expected a number of groups that divides dimension 0 of the weight, of "
            f"shape {list(weight._shape)}, but got {groups}."
        )


def _require_fit(name: str, x: Tensor, weight: Tensor, bias: Tensor | None, channels: int) -> None:
    require_floating(name, weight=weight)
    require_dtype_of(name, x, weight=weight, bias=bias)
    if x.shape[1] != channels:
        raise ShapeError(
            f"{name}: for a weight of shape {list(weight.shape)}, expected an input with "
            f"{channels} channels, but got {x.shape[1]} in shape {list(x.shape)}."
        )


def _may_round(x: Tensor) -> bool:
    """Whether the user has lowered the precision of products of this dtype."""
    return matmul.precision != "highest" and x.dtype is float32


def _plus_bias(name: str, out: Tensor, bias: Tensor | None) -> Tensor:
    require_shape(name, out._shape[1:2], bias=bias)
    return out if bias is None else out + bias.reshape(-1, *[1] * (out.ndim - 2))


@composite(lengths=(ALL, FIXED, FIXED, ALL))
def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, name: str, **params: Any
) -> Tensor:
    _require_fit(name, x, weight, bias, weight.shape[1] * params["groups"])
    return _plus_bias(name, conv(x, weight, **params), bias)


@composite(lengths=(ALL, FIXED, FIXED, ALL))
def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    name: str,
    stride: Shape,
    padding: Shape,
    extra: Shape,
    dilation: Shape,
    **params: Any,
) -> Tensor:
    _require_fit(name, x, weight, bias, weight.shape[0])
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        raise ShapeError(
            f"{name}: expected an output_padding below the stride {stride} or the dilation "
            f"{dilation}, but got {extra}."
        )
    least = transposed_size(x._shape[2:], weight._shape[2:], stride, padding, dilation)
    size = tuple(n + e for n, e in zip(least, extra, strict=True))
    if any(n < 1 for n in size):
        raise ShapeError(f"{name}: a padding of {padding} leaves an output of size {list(size)}.")
    # An output_padding of a whole stride makes room for windows that the input does not have.
    missing = tuple((0, e // s) for e, s in zip(extra, stride, strict=True))
    if any(after for _, after in missing):
        x = pad(x, as_pad(missing))
    sliding = {"stride": stride, "padding": tuple((p, p) for p in padding), "dilation": dilation}
    return _plus_bias(name, conv_input_grad(x, weight, size=size, **sliding, **params), bias)


def _conv(spatial: int) -> Callable[..., Tensor]:
    name = f"conv{spatial}d"

    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """`out[n, o, p] = bias[o] + sum(weight[o, c, k] * input[n, c, p*stride + k*dilation])`.

        From (N, C, ...) or (C, ...) and a weight of (O, C / groups, *kernel) to (N, O, ...). The
        input is first padded with zeros on both sides; `padding` may be "valid" or "same".
        """
        x, groups = batched(name, input, spatial), as_int(name, groups)
        _require_operands(name, x, weight, groups)
        stride = per_axis(name, "stride", stride, spatial)
        dilation = per_axis(name, "dilation", dilation, spatial)
        pairs = padding_pairs(name, padding, weight._shape[2:], stride, dilation)
        sliding = {"stride": stride, "padding": pairs, "dilation": dilation}
        out = _convolution(
            *cast_for("narrow", (x, weight, bias)),
            name=name,
            groups=groups,
            winograd=_may_round(x),
            **sliding,
        )
        return batched_like(input, out)

    function.__name__ = function.__qualname__ = name
    return function


def _conv_transpose(spatial: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{spatial}d"

    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """The gradient of a convolution with respect to its input, plus `bias`.

        From (N, C, ...) or (C, ...) and a weight of (C, O / groups, *kernel) to (N, O, ...), where
        a size `n` becomes `(n-1)*stride - 2*padding + dilation*(kernel-1) + output_padding + 1`.
        """
        x, groups = batched(name, input, spatial), as_int(name, groups)
        _require_operands(name, x, weight, groups)
        sliding = {
            "stride": per_axis(name, "stride", stride, spatial),
            "padding": per_axis(name, "padding", padding, spatial, 0),
            "extra": per_axis(name, "output_padding", output_padding, spatial, 0),
            "dilation": per_axis(name, "dilation", dilation, spatial),
        }
        operands = cast_for("narrow", (x, weight, bias))
        out = _transposed_convolution(
            *operands, name=name, groups=groups, winograd=_may_round(x), **sliding
        )
        return batched_like(input, out)

    function.__name__ = function.__qualname__ = name
    return function


conv1d, conv2d, conv3d = map(_conv, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_conv_transpose, (1, 2, 3))
