"""Functions of single elements, with broadcasting and type promotion, and Python's operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from treadle.core.dispatch import apply, binary, unary
from treadle.core.fused import number
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.primitives import derived, pointwise, special
from treadle.ir.primitives.pointwise import Elementwise
from treadle.ir.types import DTypeError, ShapeError
from treadle.ops.arguments import as_int, as_number, check_floating, check_tensors, not_a_tensor
from treadle.ops.autocast import cast_for
from treadle.ops.conversion import checked_number
from treadle.ops.creation import tensor
from treadle.ops.limits import LARGEST
from treadle.ops.promotion import (
    TensorOrNumber,
    number_as,
    promote,
    result_type,
    to_dtype,
    to_floating,
    widened,
)
from treadle.ops.registry import Function, attach, export, in_place, method

_Unary = Callable[[Tensor], Tensor]
_Binary = Callable[[TensorOrNumber, TensorOrNumber], Tensor]


def _elementwise(function: Function, name: str | None = None) -> Function:
    """Offer `function`, which checks its own operands, as a method and in place."""
    if name is not None:
        function.__name__ = function.__qualname__ = name
    attach(function, function.__name__)
    return in_place(function, fuse=True)


# One operand.


def _unary(name: str, op: Elementwise, convert: _Unary = lambda x: x) -> _Unary:
    """`op` as a function. An operand of a dtype that it lacks goes through `convert`."""

    def function(input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise not_a_tensor(name, input)
        return unary(op, input if input.dtype in op.native else cast_for(name, convert(input)))

    return _elementwise(function, name)


def _floating(op: Elementwise) -> _Unary:
    return _unary(op.name, op, to_floating)


def _rounding(op: Elementwise) -> _Unary:
    def function(input: Tensor) -> Tensor:
        check_tensors(op.name, input)
        return unary(op if input.dtype.is_floating_point else pointwise.copy, input)

    return _elementwise(function, op.name)


abs = _unary("abs", pointwise.absolute)
neg = _unary("neg", pointwise.neg)
relu = _unary("relu", pointwise.relu)
square = _unary("square", derived.square, lambda x: x.long() if x.dtype is dtypes.bool_ else x)
bitwise_not = _unary("bitwise_not", pointwise.bit_not)
isnan = _unary("isnan", derived.isnan)
isinf = _unary("isinf", derived.isinf, to_floating)
isfinite = _unary("isfinite", derived.isfinite, to_floating)

floor = _rounding(pointwise.floor)
ceil = _rounding(pointwise.ceil)
trunc = _rounding(pointwise.trunc)

sqrt = _floating(pointwise.sqrt)
rsqrt = _floating(derived.rsqrt)
reciprocal = _floating(derived.reciprocal)
exp = _floating(pointwise.exp)
expm1 = _floating(pointwise.expm1)
log = _floating(pointwise.log)
log1p = _floating(pointwise.log1p)
log2 = _floating(derived.log2)
log10 = _floating(derived.log10)
sin = _floating(pointwise.sin)
cos = _floating(pointwise.cos)
tan = _floating(pointwise.tan)
asin = _floating(pointwise.asin)
acos = _floating(pointwise.acos)
atan = _floating(pointwise.atan)
sinh = _floating(pointwise.sinh)
cosh = _floating(pointwise.cosh)
tanh = _floating(pointwise.tanh)
atanh = _floating(pointwise.atanh)
sigmoid = _floating(derived.sigmoid)
erf = _floating(pointwise.erf)
lgamma = _floating(special.lgamma)


@_elementwise
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1 for each element."""
    check_tensors("sign", input)
    return unary(pointwise.copy if input.dtype is dtypes.bool_ else derived.sign, input)


@in_place
@method
def digamma(input: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    return special.polygamma(to_floating(input), order=0)


@in_place
@method
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """The nearest value with `decimals` places. Halves go to the even one."""
    if as_int("round", decimals) == 0:
        return unary(pointwise.rint if input.dtype.is_floating_point else pointwise.copy, input)
    check_floating("round", input)
    x, scale = widened(input), 10.0 ** math.fabs(decimals)
    rounded = round(x * scale) / scale if decimals > 0 else round(x / scale) * scale
    return to_dtype(rounded, input.dtype)


# Two operands.


def _is_mask(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype is dtypes.bool_


def _promoted(
    name: str, x: Any, y: Any, floating: bool = False, wide: bool = False
) -> Sequence[Any]:
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        raise not_a_tensor(name, x)
    if name == "sub" and (_is_mask(x) or _is_mask(y)):
        raise DTypeError("sub: expected numbers, but got bool. Invert a mask with ~.")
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


def _of_tensors(name: str, op: Elementwise, **rules: bool) -> _Binary:
    combine = _binary(name, op, **rules)

    def function(input: Any, other: Any) -> Tensor:
        check_tensors(name, input, other)
        return combine(input, other)

    return _elementwise(function, name)


_add = _binary("add", pointwise.add, wide=True)
_sub = _binary("sub", pointwise.sub, wide=True)
_div = _binary("div", pointwise.div, wide=True, floating=True)
mul = _elementwise(_binary("mul", pointwise.mul, wide=True))
eq = _elementwise(_binary("eq", pointwise.eq))
ne = _elementwise(_binary("ne", pointwise.ne))
lt = _elementwise(_binary("lt", pointwise.lt))
le = _elementwise(_binary("le", pointwise.le))
gt = _elementwise(_binary("gt", pointwise.lt, swap=True))
ge = _elementwise(_binary("ge", pointwise.le, swap=True))
bitwise_and = _elementwise(_binary("bitwise_and", pointwise.bit_and))
bitwise_or = _elementwise(_binary("bitwise_or", pointwise.bit_or))
bitwise_xor = _elementwise(_binary("bitwise_xor", pointwise.bit_xor))
bitwise_left_shift = _elementwise(_binary("bitwise_left_shift", pointwise.shift_left))
bitwise_right_shift = _elementwise(_binary("bitwise_right_shift", pointwise.shift_right))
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


@_elementwise
def add(input: TensorOrNumber, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
    """`input + alpha * other`."""
    if type(alpha) is int and alpha == 1:
        return _add(input, other)
    return _add(*_scaled("add", input, other, alpha))


@_elementwise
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


@_elementwise
def floor_divide(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """`floor(input / other)`"""
    x, y, is_floating = _division("floor_divide", input, other)
    return binary(derived.floored_quotient if is_floating else pointwise.floor_divide, x, y)


@_elementwise
def remainder(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """What flooring division leaves: it has the sign of `other`."""
    return binary(pointwise.remainder, *_division("remainder", input, other)[:2])


@_elementwise
def fmod(input: TensorOrNumber, other: TensorOrNumber) -> Tensor:
    """What truncating division leaves: it has the sign of `input`."""
    return binary(derived.fmod, *_division("fmod", input, other)[:2])


@_elementwise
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
        return trunc(_div(x, y))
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


@_elementwise
def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    check_tensors("logical_not", input)
    return binary(pointwise.eq, input, False)


# More operands.


def _check_mask(name: str, mask: Tensor) -> None:
    check_tensors(name, mask)
    if mask.dtype is not dtypes.bool_:
        raise DTypeError(f"{name}: expected a bool condition, but got {mask.dtype.name}.")


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: TensorOrNumber, other: TensorOrNumber) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where `condition` holds and `other` elsewhere; alone, the positions where it does."""
    if input is None and other is None:
        check_tensors("where", condition)
        return condition.nonzero(as_tuple=True)
    if isinstance(condition, Tensor) and condition.dtype is dtypes.uint8:
        condition = condition.bool()
    _check_mask("where", condition)
    if not isinstance(input, Tensor) and not isinstance(other, Tensor):
        input, other = as_number("where", input), as_number("where", other)
        input = number(input, result_type(input, other))
    return apply(pointwise.where, (condition, *promote("where", input, other)), {})


attach(lambda self, condition, other: where(condition, self, other), "where")


@_elementwise
def masked_fill(input: Tensor, mask: Tensor, value: TensorOrNumber) -> Tensor:
    """A copy with `value` where `mask` is true."""
    check_tensors("masked_fill", input)
    _check_mask("masked_fill", mask)
    if not isinstance(value, Tensor):
        value = checked_number("masked_fill", value, input.dtype)
    elif value._shape:
        raise ShapeError(f"masked_fill: expected one value, but got shape {list(value._shape)}.")
    else:
        value = to_dtype(value, input.dtype)
    return apply(pointwise.where, (mask, value, input), {})


@_elementwise
def clamp(
    input: Tensor, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None
) -> Tensor:
    """`minimum(maximum(input, min), max)`."""
    check_tensors("clamp", input)
    if min is None and max is None:
        raise RuntimeError("clamp: expected at least one of min and max.")
    if input.dtype.kind in pointwise.INTEGERS:
        for bound in (min, max):
            if isinstance(bound, int) and number_as(bound, input.dtype) != bound:
                raise RuntimeError(f"clamp: {bound} lies outside the range of {input.dtype.name}.")
    if max is None:
        return binary(derived.clamp_min, *promote("clamp", input, min))
    if min is None:
        return binary(derived.clamp_max, *promote("clamp", input, max))
    return apply(derived.clamp, promote("clamp", input, min, max), {})


@_elementwise
def clip(
    input: Tensor, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None
) -> Tensor:
    """`min(max(input, min), max)`"""
    return clamp(input, min, max)


@_elementwise
def clamp_min(input: Tensor, min: TensorOrNumber) -> Tensor:
    """`max(input, min)`"""
    return clamp(input, min, None)


@_elementwise
def clamp_max(input: Tensor, max: TensorOrNumber) -> Tensor:
    """`min(input, max)`"""
    return clamp(input, None, max)


@_elementwise
def lerp(input: Tensor, end: Tensor, weight: TensorOrNumber) -> Tensor:
    """`input + weight * (end - input)`, exact at both ends."""
    check_tensors("lerp", input, end)
    return apply(derived.lerp, promote("lerp", input, end, weight, wide=True), {})


def _add_scaled(op: Elementwise, tensors: tuple[Tensor, ...], value: TensorOrNumber) -> Tensor:
    check_tensors(op.name, *tensors)
    operands = promote(op.name, *tensors)
    dtype = operands[0].dtype.compute
    if isinstance(value, Tensor):
        return apply(op, (*operands, to_dtype(value, dtype)), {})
    return apply(op, (*operands, number_as(as_number(op.name, value), dtype)), {})


@_elementwise
def addcmul(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: TensorOrNumber = 1
) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return _add_scaled(derived.addcmul, (input, tensor1, tensor2), value)


@_elementwise
def addcdiv(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: TensorOrNumber = 1
) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    return _add_scaled(derived.addcdiv, (input, tensor1, tensor2), value)


@in_place
@method
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, the latter by default with the dtype's finite limits."""
    if not input.dtype.is_floating_point:
        return unary(pointwise.copy, input)
    given = ((nan, 0.0), (posinf, LARGEST[input.dtype]), (neginf, -LARGEST[input.dtype]))
    values = [usual if x is None else float(as_number("nan_to_num", x)) for x, usual in given]
    return apply(derived.nan_to_num, (input, *values), {})


@method
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `|input - other| <= atol + rtol * |other|`."""
    check_tensors("isclose", other)
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"isclose: tolerances cannot be negative, but got {rtol} and {atol}.")
    if input.dtype is not other.dtype:
        raise DTypeError(f"isclose: got both {input.dtype.name} and {other.dtype.name}.")
    x, y = widened(to_floating(input)), widened(to_floating(other))
    distance = abs(x - y)
    close = eq(input, other) | (isfinite(distance) & (distance <= atol + rtol * abs(y)))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


# NumPy's names.

absolute, negative, arcsin, arccos, arctan, arctan2 = abs, neg, asin, acos, atan, atan2
subtract, multiply, divide, true_divide = sub, mul, div, div


# Python's operators.

_OPERANDS = (Tensor, float, int, np.generic)


def _operator(function: _Binary, *, reflected: bool = False) -> Callable[[Tensor, Any], Any]:
    def operator(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS):
            if not isinstance(other, np.ndarray):
                return NotImplemented
            other = tensor(other)
        return function(other, self) if reflected else function(self, other)

    return operator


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
for _comparison in (eq, ne, lt, le, gt, ge):
    attach(_operator(_comparison), f"__{_comparison.__name__}__")
attach(neg, "__neg__")
attach(abs, "__abs__")
attach(bitwise_not, "__invert__")
attach(lambda self: self, "__pos__")

export(globals())
