"""Take the lengths out of the signature of a call, so that other lengths share its program.

What remains is a pattern, in which `...` stands for each length. Which program runs thus depends on
the operands alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from treadle.ir.op import Lengths
from treadle.ir.spans import span
from treadle.ir.types import Shape, TensorType, contiguous_strides

#: A last dimension up to this long holds colours, taps or pairs, and is no length.
_FEW = 4
#: The parameters that hold sizes, and the one that holds a derivative rule's own parameters.
_SIZES, _NESTED = ("shape", "size", "sizes"), "params"

#: None for a contiguous operand. Else its axes from the inside out, each with its direction, with
#: whether its stride is a multiple of the one before, and then that factor (None: the size of that
#: axis) or else the stride.
type _Steps = tuple[tuple[int, int, bool, Any], ...] | None


def pattern_of(
    lengths: Lengths, signature: tuple[Any, ...], params: tuple[Any, ...], sizes: list[int]
) -> tuple[Any, ...]:
    """Its lengths are appended to `sizes`.

    A parameter called `types` has the type of each operand, as derivative rules get them.
    """
    entries, last = [], len(lengths) - 1
    for position, entry in enumerate(signature):
        if entry and entry[0]:
            shape, dtype, backend, strides = entry
            general = _shape(shape, lengths[min(position, last)], sizes)
            if ... in general:
                entry = (
                    general,
                    dtype,
                    backend,
                    strides and _steps(shape, strides, dtype.itemsize, sizes),
                )
        entries.append(entry)
    return tuple(entries), _params(params, lengths, sizes)


def _shape(shape: Shape, axes: slice, sizes: list[int]) -> tuple[Any, ...]:
    general: list[Any] = list(shape)
    for axis in range(len(shape))[axes]:
        if shape[axis] > (_FEW if 0 < axis == len(shape) - 1 else 1):
            sizes.append(shape[axis])
            general[axis] = ...
    return tuple(general)


def _number(number: int, sizes: list[int]) -> Any:
    if number <= _FEW:
        return number
    sizes.append(number)
    return ...


def _steps(shape: Shape, strides: Shape, itemsize: int, sizes: list[int]) -> _Steps:
    step = itemsize
    for axis in range(len(shape) - 1, -1, -1):
        if strides[axis] != step and shape[axis] > 1:
            break
        step *= shape[axis]
    else:
        return None
    steps, inner, extent = [], itemsize, 1
    for stride, axis in sorted(zip(map(abs, strides), range(len(shape)), strict=True)):
        if shape[axis] > 1 and stride:
            (factor, rest), sign = divmod(stride, inner), 1 if strides[axis] > 0 else -1
            is_dense = factor == extent and not rest
            number = None if is_dense else _number(stride // itemsize if rest else factor, sizes)
            steps.append((axis, sign, not rest, number))
            inner, extent = stride, shape[axis]
    return tuple(steps)


def _params(params: tuple[Any, ...], lengths: Lengths, sizes: list[int]) -> tuple[Any, ...]:
    general = []
    for name, value in params:
        if name == "types":
            value = tuple(
                [
                    like
                    and (_shape(like.shape, lengths[min(i, len(lengths) - 1)], sizes), like.dtype)
                    for i, like in enumerate(value)
                ]
            )
        elif name in _SIZES and type(value) is int:
            value = _number(value, sizes)
        elif name in _SIZES and isinstance(value, tuple):
            value = _shape(value, slice(None), sizes)
        elif name == "key":
            value = tuple([_part(part, sizes) for part in value])
        elif name == "ranks":
            value = _part(value, sizes)
        elif name == _NESTED:
            value = _params(value, lengths, sizes)
        general.append((name, value))
    return tuple(general)


def _part(part: int | range | None, sizes: list[int]) -> Any:
    if isinstance(part, range):
        return _number(part.start, sizes), _number(len(part), sizes), part.step
    return part and _number(part, sizes)


def filled(pattern: tuple[Any, ...], lengths: Iterator[Any]) -> tuple[Any, Any]:
    """The signature and the parameters of `pattern`, with `lengths` in it."""
    entries, params = pattern
    signature = []
    for entry in entries:
        if entry and ... in entry[0]:
            shape, dtype = _fill(entry[0], lengths), entry[1]
            strides = _strides(shape, _fill(entry[3], lengths))
            entry = shape, dtype, entry[2], tuple(n * dtype.itemsize for n in strides)
        signature.append(entry)
    return tuple(signature), _filled_params(params, lengths)


def _fill(x: Any, lengths: Iterator[Any]) -> Any:
    if isinstance(x, tuple):
        return tuple([_fill(part, lengths) for part in x])
    return next(lengths) if x is ... else x


def _strides(shape: Shape, steps: _Steps) -> Shape:
    if steps is None:
        return contiguous_strides(shape)
    strides, inner, extent = [0] * len(shape), 1, 1
    for axis, sign, is_factor, number in steps:
        inner = inner * (extent if number is None else number) if is_factor else number
        strides[axis], extent = sign * inner, shape[axis]
    return tuple(strides)


def _filled_params(params: tuple[Any, ...], lengths: Iterator[Any]) -> tuple[Any, ...]:
    found = []
    for name, value in params:
        if name == "types":
            value = tuple([like and TensorType(*like) for like in _fill(value, lengths)])
        elif name == "key":
            value = tuple([span(*p) if type(p) is tuple else p for p in _fill(value, lengths)])
        elif name == "ranks":
            value = span(*_fill(value, lengths))
        elif name in _SIZES:
            value = _fill(value, lengths)
        elif name == _NESTED:
            value = _filled_params(value, lengths)
        found.append((name, value))
    return tuple(found)
