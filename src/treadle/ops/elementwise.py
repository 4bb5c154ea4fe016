"""Functions of single elements that have one operand, or more than two."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Unpack, overload

from treadle.core.dispatch import apply, binary, unary
from treadle.core.fused import number
from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.primitives import derived, pointwise, special
from treadle.ir.primitives.pointwise import Elementwise
from treadle.ir.types import DTypeError, ShapeError
from treadle.ops.arguments import as_int, as_number, check_floating, check_tensors
from treadle.ops.complex import magnitude, view_as_complex, view_as_real
from treadle.ops.conversion import checked_number
from treadle.ops.declaration import Options, attach, function, method, named, operation
from treadle.ops.limits import LARGEST
from treadle.ops.promotion import (
    TensorOrNumber,
    in_one_dtype,
    integer_range,
    promote,
    result_type,
    to_dtype,
    to_floating,
    widened,
)
from treadle.ops.shortcuts import of_one

_Unary = Callable[[Tensor], Tensor]


# One operand.

#: The functions whose primitives take only real numbers.
_OF_COMPLEX: dict[str, _Unary] = {
    "abs": magnitude,  # type: ignore[has-type]
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
    "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
    "log2": lambda z: z.log() / math.log(2),
    "log10": lambda z: z.log() / math.log(10),
}


def declare_unary(
    name: str, op: Elementwise, convert: _Unary = lambda x: x, **options: Unpack[Options]
) -> _Unary:
    """Declare `op`. An operand of a dtype that it lacks goes through `convert`."""

    def body(input: Tensor) -> Tensor:
        if input.dtype.is_complex and name in _OF_COMPLEX:
            return _OF_COMPLEX[name](input)
        return unary(op, convert(input))

    named(body, name, f"`{name}`, element by element.")
    options |= {"in_place": "fused", "shortcut": of_one(op)}
    return operation(body, **options)


def declare_floating(op: Elementwise, **options: Unpack[Options]) -> _Unary:
    return declare_unary(op.name, op, to_floating, **options)


def _rounding(op: Elementwise, *aliases: str) -> _Unary:
    def body(input: Tensor) -> Tensor:
        return unary(op if input.dtype.is_inexact else pointwise.copy, input)

    named(body, op.name, f"`{op.name}`, element by element.")
    return operation(body, aliases=aliases, in_place="fused", shortcut=of_one(op))


abs = declare_unary("abs", pointwise.absolute, aliases=("absolute",))
neg = declare_unary("neg", pointwise.neg, aliases=("negative",))
relu = declare_unary("relu", pointwise.relu)
square = declare_unary(
    "square", derived.square, lambda x: x.long() if x.dtype is dtypes.bool_ else x
)
bitwise_not = declare_unary("bitwise_not", pointwise.bit_not)
isnan = declare_unary("isnan", derived.isnan)
isinf = declare_unary("isinf", derived.isinf, to_floating)
isfinite = declare_unary("isfinite", derived.isfinite, to_floating)

floor = _rounding(pointwise.floor)
ceil = _rounding(pointwise.ceil)
trunc = _rounding(pointwise.trunc, "fix")

sqrt = declare_floating(pointwise.sqrt)
rsqrt = declare_floating(derived.rsqrt, autocast="widen on cuda")
reciprocal = declare_floating(derived.reciprocal, autocast="widen on cuda")
exp = declare_floating(pointwise.exp, autocast="widen on cuda")
expm1 = declare_floating(pointwise.expm1, autocast="widen on cuda")
log = declare_floating(pointwise.log, autocast="widen on cuda")
log1p = declare_floating(pointwise.log1p, autocast="widen on cuda")
log2 = declare_floating(derived.log2, autocast="widen on cuda")
log10 = declare_floating(derived.log10, autocast="widen on cuda")
sin = declare_floating(pointwise.sin)
cos = declare_floating(pointwise.cos)
tan = declare_floating(pointwise.tan, autocast="widen on cuda")
asin = declare_floating(pointwise.asin, aliases=("arcsin",), autocast="widen on cuda")
acos = declare_floating(pointwise.acos, aliases=("arccos",), autocast="widen on cuda")
atan = declare_floating(pointwise.atan, aliases=("arctan",))
sinh = declare_floating(pointwise.sinh, autocast="widen on cuda")
cosh = declare_floating(pointwise.cosh, autocast="widen on cuda")
tanh = declare_floating(pointwise.tanh)
atanh = declare_floating(pointwise.atanh, aliases=("arctanh",))
sigmoid = declare_floating(derived.sigmoid)
erf = declare_floating(pointwise.erf)
lgamma = declare_floating(special.lgamma)


@operation(in_place="fused")
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1 for each element."""
    return unary(pointwise.copy if input.dtype is dtypes.bool_ else derived.sign, input)


@operation(in_place=True)
def digamma(input: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    return special.polygamma(to_floating(input), order=0)


@operation(in_place=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """The nearest value with `decimals` places. Halves go to the even one."""
    if as_int("round", decimals) == 0:
        return unary(pointwise.rint if input.dtype.is_inexact else pointwise.copy, input)
    check_floating("round", input)
    x, scale = widened(input), 10.0 ** math.fabs(decimals)
    rounded = round(x * scale) / scale if decimals > 0 else round(x / scale) * scale
    return to_dtype(rounded, input.dtype)


@operation(in_place="fused")
def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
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
@function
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


@method
def _where(self: Tensor, condition: Tensor, other: TensorOrNumber) -> Tensor:
    """This tensor where `condition` holds, and `other` elsewhere."""
    return where(condition, self, other)


@operation(in_place="fused")
def masked_fill(input: Tensor, mask: Tensor, value: TensorOrNumber) -> Tensor:
    """A copy with `value` where `mask` is true."""
    _check_mask("masked_fill", mask)
    if not isinstance(value, Tensor):
        value = checked_number("masked_fill", value, input.dtype)
    elif value._shape:
        raise ShapeError(f"masked_fill: expected one value, but got shape {list(value._shape)}.")
    else:
        value = to_dtype(value, input.dtype)
    return apply(pointwise.where, (mask, value, input), {})


@operation(aliases=("clip",), in_place="fused")
def clamp(
    input: Tensor, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None
) -> Tensor:
    """`minimum(maximum(input, min), max)`."""
    if min is None and max is None:
        raise RuntimeError("clamp: expected at least one of min and max.")
    if input.dtype.kind in pointwise.INTEGERS:  # a bound beyond all values has no effect
        values = integer_range(input.dtype)
        min = values.start if isinstance(min, int) and min < values.start else min
        max = values[-1] if isinstance(max, int) and max >= values.stop else max
    by_tensors = isinstance(min, Tensor) or isinstance(max, Tensor)
    if max is None:
        op = pointwise.maximum if by_tensors else derived.clamp_min
        return binary(op, *promote("clamp", input, min))
    if min is None:
        op = pointwise.minimum if by_tensors else derived.clamp_max
        return binary(op, *promote("clamp", input, max))
    op = derived.clamp_between if by_tensors else derived.clamp
    return apply(op, promote("clamp", input, min, max), {})


@operation(in_place="fused")
def clamp_min(input: Tensor, min: TensorOrNumber) -> Tensor:
    """`max(input, min)`"""
    return clamp(input, min, None)


@operation(in_place="fused")
def clamp_max(input: Tensor, max: TensorOrNumber) -> Tensor:
    """`min(input, max)`"""
    return clamp(input, None, max)


@operation(in_place="fused")
def lerp(input: Tensor, end: Tensor, weight: TensorOrNumber) -> Tensor:
    """`input + weight * (end - input)`, exact at both ends."""
    check_tensors("lerp", end)
    if input.dtype.is_complex:
        return input + weight * (end - input)
    return apply(derived.lerp, promote("lerp", input, end, weight, wide=True), {})


def _add_scaled(op: Elementwise, tensors: tuple[Tensor, ...], value: TensorOrNumber) -> Tensor:
    operands = in_one_dtype(op.name, tensors)
    dtype = operands[0].dtype.compute
    if isinstance(value, Tensor):
        return apply(op, (*operands, to_dtype(value, dtype)), {})
    return apply(op, (*operands, checked_number(op.name, value, dtype)), {})


@operation(in_place="fused")
def addcmul(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: TensorOrNumber = 1
) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return _add_scaled(derived.addcmul, (input, tensor1, tensor2), value)


@operation(in_place="fused")
def addcdiv(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: TensorOrNumber = 1
) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    return _add_scaled(derived.addcdiv, (input, tensor1, tensor2), value)


@operation(in_place=True)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, the latter by default with the dtype's finite limits."""
    if input.dtype.is_complex:
        return view_as_complex(nan_to_num(view_as_real(input), nan, posinf, neginf))
    if not input.dtype.is_floating_point:
        return unary(pointwise.copy, input)
    given = ((nan, 0.0), (posinf, LARGEST[input.dtype]), (neginf, -LARGEST[input.dtype]))
    values = [usual if x is None else float(as_number("nan_to_num", x)) for x, usual in given]
    return apply(derived.nan_to_num, (input, *values), {})


@operation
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
    close = (input == other) | (isfinite(distance) & (distance <= atol + rtol * abs(y)))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


attach(Tensor.neg, "__neg__")
attach(Tensor.abs, "__abs__")
attach(Tensor.bitwise_not, "__invert__")
attach(lambda self: self, "__pos__")
