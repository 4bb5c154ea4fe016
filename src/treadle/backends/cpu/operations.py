"""The elementwise primitives on vectors."""

from __future__ import annotations

import operator
from collections.abc import Callable

from treadle.backends.cpu import vector_math
from treadle.backends.cpu.values import Vec
from treadle.ir.dtypes import DType, bfloat16, bool_, float16, float32, int32, int64, uint32


def operate(op: str, *operands: Vec) -> Vec:
    return (_OPERATIONS.get(op) or vector_math.function(op))(*operands)


def cast(x: Vec, dtype: DType) -> Vec:
    source = x.dtype
    if source is dtype:
        return x
    if source.compute is not source:
        return cast(_widen(x), dtype)
    if dtype.compute is not dtype:
        return _narrow(cast(x, float32), dtype)
    if dtype is bool_:
        return x.ne(0)
    if dtype.is_floating_point:
        resize = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
        return x.convert(x.by_kind(resize, "sitofp", "uitofp"), dtype)
    if source.is_floating_point:
        # Out of range the result is arbitrary, but `freeze` keeps LLVM from reasoning about it.
        whole = x.convert("fptosi", int64 if dtype in (int64, uint32) else int32)
        return cast(x.code.value(whole.dtype, x.lanes, f"freeze {whole}"), dtype)
    if source is bool_ or dtype.itemsize > source.itemsize:
        return x.convert(x.by_kind("", "sext", "zext"), dtype)
    return x.convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)


def _halves(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def _widen(x: Vec) -> Vec:
    if x.dtype is bfloat16:
        return (x.convert("zext", uint32) << 16).convert("bitcast", float32)
    return x.as_type(_halves(x.lanes)).convert("fpext", float32)


def _narrow(x: Vec, dtype: DType) -> Vec:
    if dtype is float16:
        return x.as_type(_halves(x.lanes), "fptrunc").convert("bitcast", float16)
    # The processor's own conversion flushes denormals, so round to even on the bits.
    bits = x.convert("bitcast", uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.ne(x).select(0x7FC0, rounded).convert("trunc", bfloat16)


def _extreme(wins: Callable[[Vec, Vec], Vec]) -> Callable[[Vec, Vec], Vec]:
    def choose(x: Vec, y: Vec) -> Vec:
        best = wins(x, y).select(x, y)  # `y` if either is NaN
        return x.ne(x).select(x, best) if x.dtype.is_floating_point else best

    return choose


def _absolute(x: Vec) -> Vec:
    return x.intrinsic("fabs") if x.dtype.is_floating_point else (x < 0).select(-x, x)


def _divide_integers(x: Vec, y: Vec) -> tuple[Vec, Vec]:
    """Python's `divmod`. The divisors at which the processor traps are kept away from it."""
    by_zero = y.eq(0)
    by_minus_one = y.eq(-1) if x.dtype.is_signed else by_zero
    divisor = (by_zero | by_minus_one).select(1, y)
    quotient = x // divisor
    rest = x - quotient * divisor
    behind = rest.ne(0) & ((rest < 0) ^ (y < 0))
    quotient = by_minus_one.select(-x, behind.select(quotient - 1, quotient))
    return by_zero.select(0, quotient), behind.select(rest + y, rest)


def _remainder(x: Vec, y: Vec) -> Vec:
    if not x.dtype.is_floating_point:
        return _divide_integers(x, y)[1]
    rest = vector_math.function("fmod")(x, y)
    signed = ((rest < 0) ^ (y < 0)).select(rest + y, rest)
    return rest.eq(0).select(rest.intrinsic("copysign", y), signed)


def _too_far(shift: Vec) -> Vec:
    return (shift < 0) | (shift >= 8 * shift.dtype.itemsize)


def _shift_right(x: Vec, y: Vec) -> Vec:
    return _too_far(y).select((x < 0).select(-1, 0, x.dtype), x >> y)


def _mul_high(x: Vec, y: Vec) -> Vec:
    return ((x.convert("zext", int64) * y.convert("zext", int64)) >> 32).convert("trunc", uint32)


_OPERATIONS: dict[str, Callable[..., Vec]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": _absolute,
    "floor_divide": lambda x, y: _divide_integers(x, y)[0],
    "remainder": _remainder,
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "where": Vec.select,
    "eq": Vec.eq,
    "ne": Vec.ne,
    "lt": operator.lt,
    "le": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": lambda x, y: _too_far(y).select(0, x << y),
    "shift_right": _shift_right,
    "mul_high": _mul_high,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "rint": lambda x: x.intrinsic("rint"),
}
