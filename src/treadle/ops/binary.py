"""Functions of two elements, with broadcasting and type promotion, and their operators."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.core.dispatch import apply, binary, unary
from treadle.core.fused import number
from treadle.core.tensor import Tensor, not_a_tensor
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.lengths import varies
from treadle.ir.primitives import derived, pointwise
from treadle.ir.primitives.pointwise import Elementwise
from treadle.ir.types import DTypeError
from treadle.ops.arguments import as_number, check_tensors
from treadle.ops.creation import tensor
from treadle.ops.declaration import attach, named, operation
from treadle.ops.limits import LARGEST
from treadle.ops.promotion import (
    TensorOrNumber,
    integer_range,
    number_as,
    promote,
    promote_types,
    to_dtype,
)
from treadle.ops.shortcuts import of_two

_Binary = Callable[[TensorOrNumber, TensorOrNumber], Tensor]


def _is_mask(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype is dtypes.bool_


def _within_width(mask: Any, x: Any) -> Any:
    """An unsigned `x` has no bits beyond its width, so those of a mask such as `~1` are idle."""
    is_unsigned = isinstance(x, Tensor) and x.dtype.kind == "unsigned"
    return number_as(mask, x.dtype) if is_unsigned and type(mask) is int else mask


def _promoted(
    name: str, x: Any, y: Any, floating: bool = False, wide: bool = False
) -> Sequence[Any]:
    if name == "sub" and (_is_mask(x) or _is_mask(y)):
        raise DTypeError("sub: expected numbers, but got bool. Invert a mask with ~.")
    if name == "bitwise_and":
        x, y = _within_width(x, y), _within_width(y, x)
    if not isinstance(x, Tensor):
        if not isinstance(y, Tensor):
            raise not_a_tensor(name, x)
    elif isinstance(y, Tensor) and x.dtype is y.dtype and not floating:
        return x, y
    return promote(name, x, y, floating=floating, wide=wide)


def declare_binary(
    name: str,
    op: Elementwise,
    *aliases: str,
    numbers: bool = True,
    **rules: bool,
) -> _Binary:
    """Declare `op` on operands that `rules` promote. Without `numbers`, both must be tensors."""

    def body(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
        if not numbers:
            check_tensors(name, input, other)
        return binary(op, *_promoted(name, input, other, **rules))

    named(body, name, f"`{name}`, element by element.")
    shortcut = of_two(op, numbers=numbers)
    return operation(body, aliases=aliases, in_place="fused", shortcut=shortcut)


def _comparison(name: str, op: Elementwise, *aliases: str, swap: bool = False) -> _Binary:
    """Declare a comparison, which is exact for integers that the other dtype cannot hold."""
    holds = getattr(operator, name)

    def compare(input: Any, other: Any) -> Tensor:
        x, y = _promoted(name, input, other)
        return binary(op, y, x) if swap else binary(op, x, y)

    def body(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
        if isinstance(other, Tensor):
            if not isinstance(input, Tensor):
                return getattr(other, _MIRRORED[name])(input)
            if input.dtype is not other.dtype and input.dtype.kind != "float" != other.dtype.kind:
                input = to_dtype(input, promote_types(input.dtype, other.dtype))
                other = to_dtype(other, input.dtype)
        elif (
            isinstance(input, Tensor) and isinstance(other, _INTEGERS) and _may_round(other, input)
        ):
            other = int(other)
            if (nearest := _nearest(other, input.dtype)) != other:
                # No element lies between the two, so only a tie with `nearest` can change.
                result, ties = compare(input, nearest), input == nearest
                return result | ties if holds(nearest, other) else result & ~ties
        return compare(input, other)

    named(body, name, f"`{name}`, element by element.")
    return operation(body, aliases=aliases, in_place="fused", shortcut=of_two(op, swap=swap))


_INTEGERS = (int, np.integer)
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def _may_round(value: Any, x: Tensor) -> bool:
    """Whether the dtype of `x` might not hold `value`. A length should not have to be read."""
    if varies(value) and x.dtype.itemsize >= 4:
        return x.dtype.itemsize == 4 and not -(1 << 24) <= value <= 1 << 24
    return not 0 <= value < 128


def _nearest(value: int, dtype: DType) -> int | float:
    """`value` as a number that a tensor of `dtype` can be compared with."""
    if dtype.is_complex:
        return value
    if dtype.is_floating_point:
        return float(dtype.numpy.type(float(max(-LARGEST[dtype], min(value, LARGEST[dtype])))))
    values = integer_range(dtypes.int64 if dtype is dtypes.bool_ else dtype)
    return max(values.start, min(value, values.stop - 1))


mul = declare_binary("mul", pointwise.mul, "multiply", wide=True)
eq = _comparison("eq", pointwise.eq)
ne = _comparison("ne", pointwise.ne, "not_equal")
lt = _comparison("lt", pointwise.lt, "less")
le = _comparison("le", pointwise.le, "less_equal")
gt = _comparison("gt", pointwise.lt, "greater", swap=True)
ge = _comparison("ge", pointwise.le, "greater_equal", swap=True)
bitwise_and = declare_binary("bitwise_and", pointwise.bit_and)
bitwise_or = declare_binary("bitwise_or", pointwise.bit_or)
bitwise_xor = declare_binary("bitwise_xor", pointwise.bit_xor)
bitwise_left_shift = declare_binary("bitwise_left_shift", pointwise.shift_left)
bitwise_right_shift = declare_binary("bitwise_right_shift", pointwise.shift_right)
maximum = declare_binary("maximum", pointwise.maximum, numbers=False)
minimum = declare_binary("minimum", pointwise.minimum, numbers=False)
atan2 = declare_binary("atan2", pointwise.atan2, "arctan2", numbers=False, floating=True)
logical_and = declare_binary("logical_and", derived.logical_and, numbers=False)
logical_or = declare_binary("logical_or", derived.logical_or, numbers=False)
logical_xor = declare_binary("logical_xor", derived.logical_xor, numbers=False)
logaddexp = declare_binary("logaddexp", derived.logaddexp, numbers=False, floating=True)


def _scaled(name: str, input: Any, other: Any, alpha: Any) -> list[Any]:
    x, y = _promoted(name, input, other, wide=True)
    is_floating = (x if isinstance(x, Tensor) else y).dtype.is_inexact
    if isinstance(alpha, float) and not is_floating:
        raise DTypeError(f"{name}: integer tensors need an integer alpha, but got {alpha}.")
    return [x, y * alpha]


@operation(in_place="fused", shortcut=of_two(pointwise.add))
def add(input: TensorOrNumber, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
    """`input + alpha * other`."""
    if type(alpha) is int and alpha == 1:
        return binary(pointwise.add, *_promoted("add", input, other, wide=True))
    return add(*_scaled("add", input, other, alpha))


@operation(aliases=("subtract",), in_place="fused", shortcut=of_two(pointwise.sub))
def sub(input: TensorOrNumber, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
    """`input - alpha * other`."""
    if type(alpha) is int and alpha == 1:
        return binary(pointwise.sub, *_promoted("sub", input, other, wide=True))
    return sub(*_scaled("sub", input, other, alpha))


def _division(name: str, input: Any, other: Any) -> tuple[Any, Any, bool]:
    """The promoted operands and whether they are floating. Integer division by zero is refused."""
    x, y = _promoted(name, input, other)
    if (x if isinstance(x, Tensor) else y).dtype.is_inexact:
        return x, y, True
    if isinstance(y, Tensor):
        apply(derived.check_divisor, (y,), {"operation": name})
    elif y == 0:
        raise derived.IntegerDivisionError(derived.BY_ZERO.format(name))
    return x, y, False


@operation(in_place="fused")
def floor_divide(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """`floor(input / other)`"""
    x, y, is_floating = _division("floor_divide", input, other)
    return binary(derived.floored_quotient if is_floating else pointwise.floor_divide, x, y)


@operation(in_place="fused")
def remainder(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """What flooring division leaves: it has the sign of `other`."""
    return binary(pointwise.remainder, *_division("remainder", input, other)[:2])


@operation(in_place="fused")
def fmod(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """What truncating division leaves: it has the sign of `input`."""
    return binary(derived.fmod, *_division("fmod", input, other)[:2])


@operation(aliases=("divide", "true_divide"), in_place="fused", shortcut=of_two(pointwise.div))
def div(
    input: TensorOrNumber, other: TensorOrNumber, *, rounding_mode: str | None = None
) -> Tensor:
    """`input / other`, which `rounding_mode` may round by "floor" or "trunc"."""
    if rounding_mode is None:
        return binary(pointwise.div, *_promoted("div", input, other, floating=True, wide=True))
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise RuntimeError(
            f"div: expected rounding_mode None, 'trunc' or 'floor', but got {rounding_mode!r}."
        )
    x, y, is_floating = _division("div", input, other)
    if is_floating:
        return unary(pointwise.trunc, div(x, y))
    return binary(derived.truncated_quotient, x, y)


_COMMON_POWERS = {2: derived.square, 0.5: pointwise.sqrt, -0.5: derived.rsqrt}
#: Whole exponents up to this are multiplied out.
_LARGEST_UNROLLED = 8


@operation(in_place=True, autocast="widen on cuda")
def pow(input: TensorOrNumber, exponent: TensorOrNumber) -> Tensor:
    """`input ** exponent`"""
    if (
        isinstance(input, Tensor)
        and input.dtype.is_floating_point
        and type(exponent) in (int, float)
    ):
        x, y = input, exponent
    else:
        x, y = _promoted("pow", input, exponent)
    dtype = (x if isinstance(x, Tensor) else y).dtype
    if not isinstance(y, (Tensor, complex)):
        if not dtype.is_inexact and as_number("pow", exponent) < 0:
            raise RuntimeError(f"pow: integers have no negative powers, but got {exponent}.")
        # Only comparisons, which leave the float argument of a captured function an input.
        for common, op in _COMMON_POWERS.items():
            if y == common:
                return unary(op, x)
        if -_LARGEST_UNROLLED <= y <= _LARGEST_UNROLLED and y % 1 == 0:
            return apply(derived.whole_power, (x,), {"exponent": int(y)})
    x = x if isinstance(x, Tensor) else number(x, dtype)
    y = y if isinstance(y, Tensor) else number(y, dtype)
    return binary(pointwise.power if dtype.is_inexact else derived.integer_power, x, y)


# Python's operators.

_OPERANDS = (Tensor, float, int, complex, np.generic)


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Any]:
    compute = getattr(Tensor, name)

    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            if not isinstance(other, np.ndarray):
                return NotImplemented
            other = tensor(other)
        return compute(other, self) if reflected else compute(self, other)

    return method


for _symbol, _name in {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}.items():
    attach(_operator(_name), f"__{_symbol}__")
    attach(_operator(_name, reflected=True), f"__r{_symbol}__")
    attach(_operator(f"{_name}_"), f"__i{_symbol}__")
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    attach(_operator(_name), f"__{_name}__")
