"""Rules for the elementwise primitives, and formulas for those that ONNX lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from treadle.ir.dtypes import DType, bool_, int32, int64
from treadle.ir.op import Operand
from treadle.ir.primitives import control, derived, elementary, pointwise
from treadle.ir.primitives.pointwise import (
    Elementwise,
    absolute,
    as_dtype,
    atan,
    cast,
    ceil,
    eq,
    exp,
    floor,
    log,
    remainder,
    tanh,
    where,
)
from treadle.onnx.builder import Builder, Input, Wire
from treadle.onnx.translation import EXPANSIONS, rule

#: The operators for floats, for integers and for booleans. None leaves it to an expansion.
_OPERATORS: dict[Elementwise, tuple[str | None, ...]] = {
    pointwise.add: ("Add", "Add", "Or"),
    pointwise.sub: ("Sub", "Sub"),
    pointwise.mul: ("Mul", "Mul", "And"),
    pointwise.neg: ("Neg", None),
    pointwise.absolute: ("Abs", "Abs"),
    pointwise.maximum: ("Max", "Max", "Or"),
    pointwise.minimum: ("Min", "Min", "And"),
    pointwise.remainder: (None, "Mod"),
    pointwise.eq: ("Equal", "Equal", "Equal"),
    pointwise.lt: ("Less", "Less"),
    pointwise.le: ("LessOrEqual", "LessOrEqual"),
    pointwise.bit_and: (None, "BitwiseAnd", "And"),
    pointwise.bit_or: (None, "BitwiseOr", "Or"),
    pointwise.bit_xor: (None, "BitwiseXor", "Xor"),
    pointwise.bit_not: (None, "BitwiseNot", "Not"),
    pointwise.power: ("Pow",),
    pointwise.rint: ("Round",),
    derived.isnan: ("IsNaN",),
    derived.sigmoid: ("Sigmoid",),
    derived.reciprocal: ("Reciprocal",),
    derived.truncated_quotient: (None, "Div"),
    elementary.asinh: ("Asinh",),
    elementary.acosh: ("Acosh",),
}
_SAME_NAMES = "acos asin atan atanh ceil cos cosh div erf exp floor log relu sin sinh sqrt tan tanh"
_OPERATORS |= {getattr(pointwise, name): (name.title(),) for name in _SAME_NAMES.split()}


def _shared_dtype(*operands: Wire) -> DType:
    """A 16-bit float may have a float32 number beside it. Then the operator works in float32."""
    return max((x.dtype for x in operands), key=lambda dtype: dtype.itemsize)


def _by_operator(op: Elementwise, kinds: tuple[str | None, ...]) -> Callable[..., Input]:
    def translate(b: Builder, *operands: Wire) -> Input:
        dtype, result = _shared_dtype(*operands), op.infer(*operands).dtype
        kind = (*kinds, None, None)[0 if dtype.is_floating_point else 2 if dtype is bool_ else 1]
        if kind is None:
            return None
        wide = b.op(kind, *(b.cast(x, dtype) for x in operands))
        return wide if result in (dtype, bool_) else b.cast(wide, result)

    return translate


for _op, _kinds in _OPERATORS.items():
    rule(_op)(_by_operator(_op, _kinds))


@rule(pointwise.copy, control.opaque)
def _copy(b: Builder, x: Wire) -> Input:
    return x


@rule(cast)
def _cast(b: Builder, x: Wire, *, dtype: DType) -> Input:
    return b.cast(x, dtype)


@rule(where)
def _where(b: Builder, condition: Wire, x: Wire, y: Wire) -> Input:
    # ONNX Runtime chooses only among elements of the common dtypes.
    result, dtype = where.infer(condition, x, y).dtype, _shared_dtype(x, y)
    wide = dtype if dtype.is_floating_point or dtype.itemsize >= 4 else int32
    chosen = b.op("Where", condition, b.cast(x, wide), b.cast(y, wide))
    return chosen if wide is result else b.cast(chosen, result)


@rule(derived.fmod)
def _fmod(b: Builder, x: Wire, y: Wire) -> Input:
    return b.op("Mod", x, y, fmod=1) if x.dtype is y.dtype and x.dtype.is_floating_point else None


def _shifted(b: Builder, x: Input, y: Wire, direction: str) -> Input:
    """BitShift takes only unsigned integers, and only by fewer bits than they have."""
    wide, count = (b.op("Cast", z, to=TensorProto.UINT64) for z in (x, y))
    shifted = b.cast(b.op("BitShift", wide, count, direction=direction), int64)
    return b.op("Where", b.op("Less", count, np.array(64, np.uint64)), shifted, b.size(0))


@rule(pointwise.shift_left)
def _shift_left(b: Builder, x: Wire, y: Wire) -> Input:
    return b.cast(_shifted(b, x, y, "LEFT"), x.dtype)


@rule(pointwise.shift_right)
def _shift_right(b: Builder, x: Wire, y: Wire) -> Input:
    wide = b.cast(x, int64)
    signs = b.op("Neg", b.cast(b.op("Less", wide, b.size(0)), int64))
    shifted = _shifted(b, b.op("BitwiseXor", wide, signs), y, "RIGHT")
    return b.cast(b.op("BitwiseXor", shifted, signs), x.dtype)


def _remainder(x: Operand, y: Operand) -> Operand:
    rest = derived.fmod(x, y)
    return where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)


def _log1p(x: Operand) -> Operand:
    """The quotient makes up for the rounding of `1 + x`."""
    u = 1 + x
    return where(eq(u, 1) | eq(u, math.inf), x, log(u) * (x / (u - 1)))


def _expm1(x: Operand) -> Operand:
    half = tanh(x / 2)
    return where(absolute(x) < 0.5, 2 * half / (1 - half), exp(x) - 1)


def _atan2(y: Operand, x: Operand) -> Operand:
    angle = atan(where(eq(y, 0), y, y / x))
    turned = where(y + 1 / y < 0, angle - math.pi, angle + math.pi)  # -0.0 counts as negative
    return where(x + 1 / x < 0, turned, angle)


def _widened(function: Callable[..., Operand]) -> Callable[..., Operand]:
    def expand(*operands: Operand) -> Any:
        narrowest = min((x.dtype for x in operands), key=lambda dtype: dtype.itemsize)
        return as_dtype(function(*(as_dtype(x, x.dtype.compute) for x in operands)), narrowest)

    return expand


EXPANSIONS.update(
    {
        pointwise.ne: lambda x, y: ~eq(x, y),
        pointwise.lt: lambda x, y: ~x & y,
        pointwise.le: lambda x, y: ~x | y,
        pointwise.neg: lambda x: 0 - x,
        pointwise.trunc: lambda x: where(x < 0, ceil(x), floor(x)),
        pointwise.floor_divide: lambda x, y: derived.truncated_quotient(x - remainder(x, y), y),
        pointwise.remainder: _widened(_remainder),
        pointwise.log1p: _widened(_log1p),
        pointwise.expm1: _widened(_expm1),
        pointwise.atan2: _widened(_atan2),
    }
)
