"""Convolution and its two gradients: three primitives that are closed under differentiation.

With any number of spatial dimensions, `x` is `[N, C, *size]`, the weight is
`[O, C / groups, *kernel]`, and the result or its gradient `y` is `[N, O, *positions]`:

    out[n, o, p] = sum(weight[o, c, k] * x[n, c, p * stride + k * dilation - before] for c, k)

where `c` runs over the group of `o`, and `x` is zero outside its bounds. `stride` and `dilation`
have one entry for each spatial dimension, and `padding` one pair `(before, after)`, not negative.
16-bit floats sum in float32. `winograd=True` lets a back end take that less exact form.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from treadle.ir.op import ALL, FIXED, Batch, Operand, Params, Primitive
from treadle.ir.primitives.batches import joined, parted
from treadle.ir.spans import Run, span
from treadle.ir.types import Array, DTypeError, Shape, ShapeError, TensorType, Typed

type Padding = tuple[tuple[int, int], ...]


class Windows(NamedTuple):
    """How a kernel slides over the last dimensions of a tensor, whose sizes are `size`."""

    size: Shape
    kernel: Shape
    stride: Shape
    padding: Padding
    dilation: Shape

    @property
    def padded(self) -> Shape:
        return tuple(n + sum(pair) for n, pair in zip(self.size, self.padding, strict=True))

    @property
    def spans(self) -> Shape:
        """How far a window reaches, with its gaps."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def positions(self) -> Shape:
        sizes = zip(self.padded, self.spans, self.stride, strict=True)
        return tuple((padded - reach) // stride + 1 for padded, reach, stride in sizes)

    @property
    def interior(self) -> tuple[Run, ...]:
        """The part of the padded tensor that is not padding."""
        return tuple(span(p, n) for n, (p, _) in zip(self.size, self.padding, strict=True))

    def taps(self) -> Iterator[tuple[Shape, tuple[Run, ...]]]:
        """Each place in the kernel, with the elements of the padded tensor that it meets."""
        for tap in itertools.product(*map(range, self.kernel)):
            runs = zip(tap, self.dilation, self.stride, self.positions, strict=True)
            yield tap, tuple(span(k * d, n, s) for k, d, s, n in runs)

    def require_fit(self, operation: str) -> None:
        if any(size < 1 for size in (*self.positions, *self.kernel)):
            raise ShapeError(
                f"{operation}: expected a kernel that is not empty and fits into the padded input, "
                f"of size {list(self.padded)}, but it spans {list(self.spans)}."
            )


def trailing(ranges: tuple[Run, ...]) -> tuple[Any, ...]:
    """The NumPy key that takes `ranges` of the last dimensions."""
    return (..., *(slice(r.start, r.stop, r.step) for r in ranges))


def pad_array(xp: Any, x: Array, windows: Windows, value: float = 0) -> Array:
    padded = xp.full((*x.shape[: -len(windows.size)], *windows.padded), value, x.dtype)
    padded[trailing(windows.interior)] = x
    return padded


def _by_group(x: Array, axis: int, groups: int) -> Array:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _conv(
    xp: Any, x: Array, weight: Array, *, groups: int, winograd: bool = False, **sliding: Any
) -> Array:
    windows = Windows(x.shape[2:], weight.shape[2:], **sliding)
    padded, filters = _by_group(pad_array(xp, x, windows), 1, groups), _by_group(weight, 0, groups)
    out = sum(
        xp.einsum("ngc...,goc->ngo...", padded[trailing(met)], filters[(..., *tap)])
        for tap, met in windows.taps()
    )
    return xp.reshape(out, (len(x), len(weight), *windows.positions))


def _conv_input_grad(
    xp: Any,
    y: Array,
    weight: Array,
    *,
    size: Shape,
    groups: int,
    winograd: bool = False,
    **sliding: Any,
) -> Array:
    windows = Windows(size, weight.shape[2:], **sliding)
    y, filters = _by_group(y, 1, groups), _by_group(weight, 0, groups)
    padded = xp.zeros((len(y), groups, weight.shape[1], *windows.padded), y.dtype)
    for tap, met in windows.taps():
        padded[trailing(met)] += xp.einsum("ngo...,goc->ngc...", y, filters[(..., *tap)])
    return padded[trailing(windows.interior)].reshape(len(y), groups * weight.shape[1], *size)


def _conv_weight_grad(
    xp: Any,
    x: Array,
    y: Array,
    *,
    kernel: Shape,
    groups: int,
    winograd: bool = False,
    **sliding: Any,
) -> Array:
    windows = Windows(x.shape[2:], kernel, **sliding)
    weight = xp.zeros((y.shape[1], x.shape[1] // groups, *kernel), x.dtype)
    padded, y = _by_group(pad_array(xp, x, windows), 1, groups), _by_group(y, 1, groups)
    places = "pqrstuvw"[: len(kernel)]
    for tap, met in windows.taps():
        total = xp.einsum(f"ngc{places},ngo{places}->goc", padded[trailing(met)], y)
        weight[(..., *tap)] = total.reshape(weight.shape[:2])
    return weight


def _conv_type(
    x: Typed, weight: Typed, *, groups: int, winograd: bool = False, **sliding: Any
) -> TensorType:
    if x.dtype is not weight.dtype or not x.dtype.is_floating_point:
        raise DTypeError(
            f"conv: expected an input and a weight of one floating dtype, but got {x.dtype.name} "
            f"and {weight.dtype.name}."
        )
    if x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ShapeError(
            f"conv: with groups={groups} and a weight of shape {list(weight.shape)}, expected "
            f"{weight.shape[1] * groups} input channels and filters that divide into the groups, "
            f"but got an input of shape {list(x.shape)}."
        )
    windows = Windows(tuple(x.shape[2:]), tuple(weight.shape[2:]), **sliding)
    windows.require_fit("conv")
    return TensorType((x.shape[0], weight.shape[0], *windows.positions), x.dtype)


def _require_result(grad: Typed, x: Typed, weight: Typed, params: Params) -> None:
    expected, got = _conv_type(x, weight, **params), TensorType(tuple(grad.shape), grad.dtype)
    if got != expected:
        raise ShapeError(f"conv: expected a gradient of {expected}, but got {got}.")


def _input_type(grad: Typed, weight: Typed, *, size: Shape, **params: Any) -> TensorType:
    x = TensorType((grad.shape[0], weight.shape[1] * params["groups"], *size), grad.dtype)
    _require_result(grad, x, weight, params)
    return x


def _weight_type(x: Typed, grad: Typed, *, kernel: Shape, **params: Any) -> TensorType:
    weight = TensorType((grad.shape[1], x.shape[1] // params["groups"], *kernel), x.dtype)
    _require_result(grad, x, weight, params)
    return weight


def _shared(params: Params) -> Params:
    return {name: x for name, x in params.items() if name not in ("size", "kernel")}


#: A dimension that takes in a batch, and whether it runs through the groups.
_IMAGES, _CHANNELS = (0, False), (1, True)
_FILTERS, _DEPTH = (0, True), (1, False)


def _batched(op: Primitive, places: Any, batch: Batch, *operands: Operand, **params: Any) -> Any:
    """One call for all samples. If both operands have the batch, each sample has its own groups.

    `places` says where the batch goes in the operands that have it, and then in the result: if the
    first has it, if the second does, and if both do.
    """
    size, groups = batch.size, params["groups"]
    if all(batch.has):
        *axes, result = (axis for axis, _ in places[2])
        out = op(*map(joined, operands, axes), **params | {"groups": int(size) * groups})
        return parted(out, result, int(size))
    (axis, within), (result, result_within) = places[batch.has.index(True)]
    pairs = zip(operands, batch.has, strict=True)
    out = op(
        *[joined(x, axis, groups if within else 1) if has else x for x, has in pairs], **params
    )
    return parted(out, result, size, groups if result_within else 1)


#: `conv(x, weight, *, stride, padding, dilation, groups)`
conv: Primitive = Primitive(
    "conv",
    reference=_conv,
    infer=_conv_type,
    vjp=(
        lambda grad, weight, types, params: conv_input_grad(
            grad, weight, size=types[0].shape[2:], **params
        ),
        lambda grad, x, types, params: conv_weight_grad(
            x, grad, kernel=types[1].shape[2:], **params
        ),
    ),
    direct=0,
)

#: `conv_input_grad(y, weight, *, size, ...)`, which is also the transposed convolution.
conv_input_grad: Primitive = Primitive(
    "conv_input_grad",
    reference=_conv_input_grad,
    infer=_input_type,
    vjp=(
        lambda grad, weight, params: conv(grad, weight, **_shared(params)),
        lambda grad, y, types, params: conv_weight_grad(
            grad, y, kernel=types[1].shape[2:], **_shared(params)
        ),
    ),
    direct=0,
)

#: `conv_weight_grad(x, y, *, kernel, ...)`
conv_weight_grad: Primitive = Primitive(
    "conv_weight_grad",
    reference=_conv_weight_grad,
    infer=_weight_type,
    vjp=(
        lambda grad, y, types, params: conv_input_grad(
            y, grad, size=types[0].shape[2:], **_shared(params)
        ),
        lambda grad, x, params: conv(x, grad, **_shared(params)),
    ),
    direct=0,
)

conv.batch = functools.partial(
    _batched, conv, [(_IMAGES, _IMAGES), (_FILTERS, _CHANNELS), (_CHANNELS, _FILTERS, _CHANNELS)]
)
conv_input_grad.batch = functools.partial(
    _batched,
    conv_input_grad,
    [(_IMAGES, _IMAGES), (_DEPTH, _CHANNELS), (_CHANNELS, _FILTERS, _CHANNELS)],
)
conv_weight_grad.batch = functools.partial(
    _batched,
    conv_weight_grad,
    [(_CHANNELS, _DEPTH), (_CHANNELS, _FILTERS), (_CHANNELS, _CHANNELS, _FILTERS)],
)

# Weights have no lengths.
conv.lengths = conv_input_grad.lengths = (ALL, FIXED, ALL)
