"""The elementwise primitives as expressions in Triton's language."""

from __future__ import annotations

import math

from treadle.compiler.kernel import Instr
from treadle.ir.dtypes import DType, bool_, float32, int8, int32, int64, uint32

#: What Triton lacks, or defines otherwise. A kernel's module holds those that it names.
HELPERS = {
    "add": "def add(x, y):\n    return x + y",
    "mul": "def mul(x, y):\n    return x * y",
    "maximum": "def maximum(x, y):\n    return tl.where((x > y) | (x != x), x, y)",
    "minimum": "def minimum(x, y):\n    return tl.where((x < y) | (x != x), x, y)",
    # A float32 is the sum of three bfloat16 pieces. Triton's own split converts, which is slow.
    "exact_dot": """def head(x):
    bits = x.to(tl.int32, bitcast=True) & -65536
    piece = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return piece, x - bits.to(tl.float32, bitcast=True)

@jit
def exact_dot(x, y, total):
    x0, x_rest = head(x)
    y0, y_rest = head(y)
    x1, x_last = head(x_rest)
    y1, y_last = head(y_rest)
    x2, y2 = head(x_last)[0], head(y_last)[0]
    low = tl.dot(x1, y0, tl.dot(x0, y1, tl.dot(x1, y1, tl.dot(x2, y0, tl.dot(x0, y2)))))
    return total + tl.dot(x0, y0, tl.where(low == low, low, 0.0))""",
    # The tensor cores cut the last 13 bits off, which would make every product too small.
    "tf32_dot": """def rounded(x):
    nearest = ((x.to(tl.int32, bitcast=True) + 4096) & -8192).to(tl.float32, bitcast=True)
    return tl.where(x == x, nearest, x)

@jit
def tf32_dot(x, y, total):
    return tl.dot(rounded(x), rounded(y), total, 'tf32')""",
    "divide": """def divide(x, y):
    divisor = tl.where(y == 0, 1, y).to(y.dtype)
    quotient = x // divisor
    rest = x - quotient * divisor
    behind = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = tl.where(y == 0, 0, tl.where(behind, quotient - 1, quotient))
    return quotient.to(x.dtype), tl.where(behind, rest + y, rest)""",
    "modulo": """def modulo(x, y):
    rest = libdevice.fmod(x, y)
    signed = tl.where((rest < 0) != (y < 0), rest + y, rest)
    return tl.where(rest == 0, libdevice.copysign(rest, y), signed)""",
}

_TEMPLATES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "floor_divide": "divide({0}, {1})[0]",
    "remainder": "divide({0}, {1})[1]",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "-{0} - 1",
    "shift_left": "tl.where(({1} < 0) | ({1} >= {bits}), 0, {0} << {1}).to({0}.dtype)",
    "shift_right": "tl.where(({1} < 0) | ({1} >= {bits}), {0} >> {bits} - 1 >> 1, {0} >> {1})",
    "mul_high": "tl.umulhi({0}, {1})",
}
# Triton negates by subtracting from zero, which loses the sign of zero.
_ON_FLOATS = {"neg": "{0} * -1.0", "remainder": "modulo({0}, {1})"}
# Its plain division and root are approximate.
_ON_FLOAT32 = {**_ON_FLOATS, "div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
_ON_BOOLEANS = {"lt": "({0} == 0) & {1}", "le": "({0} == 0) | {1}", "not": "{0} == 0"}
_BY_DTYPE = {bool_: _ON_BOOLEANS, float32: _ON_FLOAT32}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is bool_ else f"tl.{dtype.name}"


def stored_as(dtype: DType) -> DType:
    return int8 if dtype is bool_ else dtype


def constant(instr: Instr, shape: str = "[]") -> str:
    number, name = instr.number, type_name(instr.dtype)
    if not instr.dtype.is_floating_point:
        return f"tl.full({shape}, {int(number)}, {name})"
    if not instr.attr or (number and math.isfinite(number)):
        return f"tl.full({shape}, {float(number)}, {name})"
    bits = f"tl.full({shape}, {instr.attr:#x}, tl.uint{8 * instr.dtype.itemsize})"
    return f"{bits}.to({name}, bitcast=True)"


def cast(x: str, source: DType, dtype: DType) -> str:
    if source is dtype:
        return x
    if source.compute is not source:
        return cast(f"{x}.to(tl.float32)", float32, dtype)
    if dtype is bool_:
        return f"({x} != 0)"
    if dtype.compute is not dtype:
        x = cast(x, source, float32)
    elif source.is_floating_point and not dtype.is_floating_point:
        # The device's own conversion to a narrow type saturates, where the CPU's wraps around.
        x = f"{x}.to({type_name(int64 if dtype in (int64, uint32) else int32)})"
    return f"{x}.to({type_name(dtype)})"


def operate(op: str, dtype: DType, *operands: str) -> str:
    """`op` on `operands`, the last of which has `dtype`. Others are in CUDA's maths library."""
    special = _BY_DTYPE.get(dtype, _ON_FLOATS if dtype.is_floating_point else {})
    template = special.get(op) or _TEMPLATES.get(op)
    if template is None:
        return f"libdevice.{op}({', '.join(operands)})"
    return template.format(*operands, bits=8 * dtype.itemsize)


def dot(dtype: DType, precision: str, *, few: bool = False) -> str:
    """The template that adds the product of two tiles to a total.

    `exact_dot` keeps all 24 bits of each factor, and drops only terms below float32's rounding.
    A `few` products of float32 do without the tensor cores, as all do at the precision "ieee".
    """
    if precision == "ieee" and dtype.compute is float32:
        return "tl.dot({}.to(tl.float32), {}.to(tl.float32), {}, 'ieee')"
    if dtype is not float32 or few:
        return "tl.dot({0}, {1}, {2}, 'ieee', out_dtype={2}.dtype)"
    return "exact_dot({}, {}, {})" if precision == "highest" else "tf32_dot({}, {}, {})"
