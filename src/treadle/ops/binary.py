"""Functions of two elements, with broadcasting and type promotion, and their operators."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.core.dispatch import apply, binary, unary
from treadle.core.fused import number
from treadle.core.mode import mode
from treadle.core.tensor import Tensor, not_a_tensor
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.primitives import derived, pointwise
from treadle.ir.primitives.pointwise import Elementwise
from treadle.ir.types import DTypeError
from treadle.ops.arguments import as_number, check_tensors
from treadle.ops.autocast import cast_for
from treadle.ops.creation import tensor
from treadle.ops.limits import LARGEST
from treadle.ops.promotion import (
    TensorOrNumber,
    integer_range,
    number_as,
    promote,
    promote_types,
    to_dtype,
)
from treadle.ops.registry import alias, attach, elementwise, export, in_place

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


def _binary(name: str, op: Elementwise, *, swap: bool = False, **rules: bool) -> _Binary:
    """`op` as a function that promotes by `rules`, unless its operands plainly need none."""
    native = op.native

    def function(input: Any, other: Any) -> Tensor:
        x, y = (other, input) if swap else (input, other)
        if isinstance(input, Tensor) and (dtype := input.dtype) in native:
            if other.__class__ is float or type(other) is int:
                if dtype.is_floating_point:
                    return binary(op, x, y)
            elif isinstance(other, Tensor) and other.dtype is dtype:
                return binary(op, x, y)
        return binary(op, *_promoted(name, x, y, **rules))

    function.__name__ = function.__qualname__ = name
    return function


def _comparison(name: str, op: Elementwise, *, swap: bool = False) -> _Binary:
    """As `_binary`, but exact for integers that the dtype of the other operand cannot hold."""
    compare = _binary(name, op, swap=swap)
    holds = getattr(operator, name)

    def function(input: Any, other: Any) -> Tensor:
        if isinstance(other, Tensor):
            if not isinstance(input, Tensor):
                return getattr(other, _MIRRORED[name])(input)
            if input.dtype is not other.dtype and input.dtype.kind != "float" != other.dtype.kind:
                input = to_dtype(input, promote_types(input.dtype, other.dtype))
                other = to_dtype(other, input.dtype)
        elif isinstance(input, Tensor) and isinstance(other, _INTEGERS) and not 0 <= other < 128:
            other = int(other)
            if (nearest := _nearest(other, input.dtype)) != other:
                # No element lies between the two, so only a tie with `nearest` can change.
                result, ties = compare(input, nearest), input == nearest
                return result | ties if holds(nearest, other) else result & ~ties
        return compare(input, other)

    function.__name__ = function.__qualname__ = name
    return elementwise(function)


_INTEGERS = (int, np.integer)
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def _nearest(value: int, dtype: DType) -> int | float:
    """`value` as a number that a tensor of `dtype` can be compared with."""
    if dtype.is_floating_point:
        return float(dtype.numpy.type(float(max(-LARGEST[dtype], min(value, LARGEST[dtype])))))
    values = integer_range(dtypes.int64 if dtype is dtypes.bool_ else dtype)
    return max(values.start, min(value, values.stop - 1))


def _of_tensors(name: str, op: Elementwise, **rules: bool) -> _Binary:
    combine = _binary(name, op, **rules)

    def function(input: Any, other: Any) -> Tensor:
        check_tensors(name, input, other)
        return combine(input, other)

    return elementwise(function, name)


_add = _binary("add", pointwise.add, wide=True)
_sub = _binary("sub", pointwise.sub, wide=True)
_div = _binary("div", pointwise.div, wide=True, floating=True)
mul = elementwise(_binary("mul", pointwise.mul, wide=True))
eq = _comparison("eq", pointwise.eq)
ne = _comparison("ne", pointwise.ne)
lt = _comparison("lt", pointwise.lt)
le = _comparison("le", pointwise.le)
gt = _comparison("gt", pointwise.lt, swap=True)
ge = _comparison("ge", pointwise.le, swap=True)
bitwise_and = elementwise(_binary("bitwise_and", pointwise.bit_and))
bitwise_or = elementwise(_binary("bitwise_or", pointwise.bit_or))
bitwise_xor = elementwise(_binary("bitwise_xor", pointwise.bit_xor))
bitwise_left_shift = elementwise(_binary("bitwise_left_shift", pointwise.shift_left))
bitwise_right_shift = elementwise(_binary("bitwise_right_shift", pointwise.shift_right))
maximum = _of_tensors("maximum", pointwise.maximum)
minimum = _of_tensors("minimum", pointwise.minimum)
atan2 = _of_tensors("atan2", pointwise.atan2, floating=True)
logical_and = _of_tensors("logical_and", derived.logical_and)
logical_or = _of_tensors("logical_or", derived.logical_or)
logical_xor = _of_tensors("logical_xor", derived.logical_xor)
logaddexp = _of_tensors("logaddexp", derived.logaddexp, floating=True)


def _scaled(name: str, input: Any, other: Any, alpha: Any) -> list[Any]:
    x, y = _promoted(name, input, other, wide=True)
    is_floating = (x if isinstance(x, Tensor) else y).dtype.is_floating_point
    if isinstance(alpha, float) and not is_floating:
        raise DTypeError(f"{name}: integer tensors need an integer alpha, but got {alpha}.")
    return [x, y * alpha]


@elementwise
def add(input: TensorOrNumber, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
    """`input + alpha * other`."""
    if type(alpha) is int and alpha == 1:
        return _add(input, other)
    return _add(*_scaled("add", input, other, alpha))


@elementwise
def sub(input: TensorOrNumber, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
    """`input - alpha * other`."""
    if type(alpha) is int and alpha == 1:
        return _sub(input, other)
    return _sub(*_scaled("sub", input, other, alpha))


def _division(name: str, input: Any, other: Any) -> tuple[Any, Any, bool]:
    """The promoted operands and whether they are floating. Integer division by zero is refused."""
    x, y = _promoted(name, input, other)
    if (x if isinstance(x, Tensor) else y).dtype.is_floating_point:
        return x, y, True
    if isinstance(y, Tensor):
        apply(derived.check_divisor, (y,), {"operation": name})
    elif y == 0:
        raise derived.IntegerDivisionError(derived.BY_ZERO.format(name))
    return x, y, False


@elementwise
def floor_divide(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """`floor(input / other)`"""
    x, y, is_floating = _division("floor_divide", input, other)
    return binary(derived.floored_quotient if is_floating else pointwise.floor_divide, x, y)


@elementwise
def remainder(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """What flooring division leaves: it has the sign of `other`."""
    return binary(pointwise.remainder, *_division("remainder", input, other)[:2])


@elementwise
def fmod(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """What truncating division leaves: it has the sign of `input`."""
    return binary(derived.fmod, *_division("fmod", input, other)[:2])


@elementwise
def div(
    input: TensorOrNumber, other: TensorOrNumber, *, rounding_mode: str | None = None
) -> Tensor:
    """`input / other`, which `rounding_mode` may round by "floor" or "trunc"."""
    if rounding_mode is None:
        return _div(input, other)
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise RuntimeError(
            f"div: expected rounding_mode None, 'trunc' or 'floor', but got {rounding_mode!r}."
        )
    x, y, is_floating = _division("div", input, other)
    if is_floating:
        return unary(pointwise.trunc, _div(x, y))
    return binary(derived.truncated_quotient, x, y)


_COMMON_POWERS = {2: derived.square, 0.5: pointwise.sqrt, -0.5: derived.rsqrt}
#: Whole exponents up to this are multiplied out.
_LARGEST_UNROLLED = 8


@in_place
def pow(input: TensorOrNumber, exponent: TensorOrNumber) -> Tensor:
    """`input ** exponent`"""
    if mode.autocast:
        input, exponent = cast_for("pow", (input, exponent))
    if (
        isinstance(input, Tensor)
        and input.dtype.is_floating_point
        and type(exponent) in (int, float)
    ):
        x, y = input, exponent
    else:
        x, y = _promoted("pow", input, exponent)
    dtype = (x if isinstance(x, Tensor) else y).dtype
    if not isinstance(y, Tensor):
        if not dtype.is_floating_point and as_number("pow", exponent) < 0:
            raise RuntimeError(f"pow: integers have no negative powers, but got {exponent}.")
        # Only comparisons, which leave the float argument of a captured function an input.
        for common, op in _COMMON_POWERS.items():
            if y == common:
                return unary(op, x)
        if -_LARGEST_UNROLLED <= y <= _LARGEST_UNROLLED and y % 1 == 0:
            return apply(derived.whole_power, (x,), {"exponent": int(y)})
    x = x if isinstance(x, Tensor) else number(x, dtype)
    y = y if isinstance(y, Tensor) else number(y, dtype)
    return binary(pointwise.power if dtype.is_floating_point else derived.integer_power, x, y)


attach(pow, "pow")


arctan2, subtract = alias(atan2, "arctan2"), alias(sub, "subtract")
multiply, divide = alias(mul, "multiply"), alias(div, "divide")
true_divide = alias(div, "true_divide")


# Python's operators.

_OPERANDS = (Tensor, float, int, np.generic)


def _operator(function: _Binary, *, reflected: bool = False) -> Callable[[Tensor, Any], Any]:
    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            if not isinstance(other, np.ndarray):
                return NotImplemented
            other = tensor(other)
        return function(other, self) if reflected else function(self, other)

    return method


def _in_place_operator(name: str) -> Callable[[Tensor, Any], Any]:
    return _operator(getattr(Tensor, f"{name}_"))


for _symbol, _function in {
    "add": _add,
    "sub": _sub,
    "mul": mul,
    "truediv": _div,
    "floordiv": floor_divide,
    "mod": remainder,
    "pow": pow,
    "and": bitwise_and,
    "or": bitwise_or,
    "xor": bitwise_xor,
    "lshift": bitwise_left_shift,
    "rshift": bitwise_right_shift,
}.items():
    attach(_operator(_function), f"__{_symbol}__")
    attach(_operator(_function, reflected=True), f"__r{_symbol}__")
    attach(_in_place_operator(_function.__name__), f"__i{_symbol}__")
for _function in (eq, ne, lt, le, gt, ge):
    attach(_operator(_function), f"__{_function.__name__}__")

export(globals())
