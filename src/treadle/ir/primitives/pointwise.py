"""Elementwise primitives. They broadcast, and take Python numbers, but never promote dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.ir.dtypes import NATIVE, DType, bool_, float32
from treadle.ir.op import SMALL, Operand, Primitive, Vjp
from treadle.ir.types import Array, DTypeError, TensorType, Typed, broadcast_shapes

FLOATS = ("float",)
INTEGERS = ("unsigned", "signed")
NUMBERS = (*INTEGERS, *FLOATS)
BITS = ("bool", *INTEGERS)
ANY = ("bool", *NUMBERS)
_KIND_NAMES = {"bool": "bool", "unsigned": "integer", "signed": "integer", "float": "floating"}


class Elementwise(Primitive):
    """A primitive that works on each element alone.

    Its operands, after the first `conditions` boolean ones, share one dtype out of `kinds`. That
    is also the dtype of the result, unless `returns` or a `dtype` parameter gives another.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Array],
        vjp: Vjp = None,
        *,
        kinds: tuple[str, ...] = FLOATS,
        returns: DType | None = None,
        conditions: int = 0,
        expand: Callable[..., Operand] | None = None,
        direct: int = SMALL,
    ) -> None:
        super().__init__(
            name, reference=reference, infer=self._infer, vjp=vjp, expand=expand, direct=direct
        )
        self.kinds = kinds
        self.returns = returns
        self.conditions = conditions
        self.native = frozenset(dtype for dtype in NATIVE if dtype.kind in kinds)

    def work(self, sizes: Sequence[int], results: Sequence[TensorType]) -> int:
        return max(math.prod(results[0].shape), *sizes)

    def scalar_dtype(self, operands: Sequence[Operand]) -> DType:
        """The dtype of a Python number among `operands`: float32 beside 16-bit floats."""
        typed: Typed = next(x for x in operands[self.conditions :] if hasattr(x, "shape"))
        return typed.dtype.compute

    def _infer(self, *operands: Operand, dtype: DType | None = None, **_: Any) -> TensorType:
        shape = broadcast_shapes(self.name, *(x.shape for x in operands if hasattr(x, "shape")))
        typed = [x for x in operands[self.conditions :] if hasattr(x, "shape")]
        shared = min((x.dtype for x in typed), key=lambda d: d.itemsize)
        if not all(
            x.dtype is shared or (x.dtype is shared.compute is float32 and not x.shape)
            for x in typed
        ):
            got = " and ".join(x.dtype.name for x in typed)
            raise DTypeError(f"{self.name}: expected operands of one dtype, but got {got}.")
        if shared.is_complex:
            self.check_complex(typed)
        elif shared.kind not in self.kinds:
            kinds = " or ".join(dict.fromkeys(_KIND_NAMES[kind] for kind in self.kinds))
            raise DTypeError(f"{self.name}: expected {kinds} operands, but got {shared.name}.")
        return TensorType(shape, dtype or self.returns or shared)


def _each(function: Callable[[float], float]) -> Callable[..., Array]:
    """A reference for a function that NumPy lacks. It is slow, so declare it with `direct=0`."""
    return lambda xp, x: np.vectorize(function, otypes=[x.dtype])(x)


def _share(grad: Operand, x: Operand, y: Operand) -> Operand:
    """The part of the gradient of `maximum(x, y)` that goes to `x`: half on a tie."""
    return where(x < y, 0, where(eq(x, y), grad * 0.5, grad))


def _over_squares(x: Operand, y: Operand) -> Operand:
    """`x / (x^2 + y^2)`, scaled so that no square overflows or vanishes.

    It is zero at the origin and at infinity.
    """
    size = maximum(absolute(x), absolute(y))
    is_flat = eq(size, 0) | eq(size, math.inf)
    size = where(is_flat, 1, size)
    x, y = x / size, y / size
    return where(is_flat, 0, x / where(is_flat, 1, x * x + y * y) / size)


def _whole_quotient(x: Operand, y: Operand, out: Operand) -> Operand:
    """How often `y` was taken from `x` to leave `out`. The floor of `x / y` can be one too high."""
    return where(eq(out, x), 0, where(eq(absolute(out), math.inf), -1, rint((x - out) / y)))


copy = Elementwise("copy", lambda xp, x: x.copy(), lambda grad: grad, kinds=ANY)


def _cast(xp: Any, x: Array, *, dtype: DType) -> Array:
    drops_part = x.dtype.kind == "c" and dtype.kind in NUMBERS  # NumPy would warn of that
    return (x.real if drops_part else x).astype(dtype.numpy)


cast = Elementwise("cast", _cast, lambda grad: grad, kinds=ANY)


def as_dtype(x: Operand, dtype: DType) -> Operand:
    return x if x.dtype is dtype else cast(x, dtype=dtype)


where: Elementwise = Elementwise(
    "where",
    lambda xp, condition, x, y: xp.where(condition, x, y),
    (
        None,
        lambda grad, condition: where(condition, grad, 0),
        lambda grad, condition: where(condition, 0, grad),
    ),
    kinds=ANY,
    conditions=1,
)

# Arithmetic. Integers wrap around, and an integer divided by zero gives zero.

add = Elementwise(
    "add", lambda xp, x, y: xp.add(x, y), (lambda grad: grad, lambda grad: grad), kinds=ANY
)
sub = Elementwise(
    "sub",
    lambda xp, x, y: xp.subtract(x, y),
    (lambda grad: grad, lambda grad: -grad),
    kinds=NUMBERS,
)
mul = Elementwise(
    "mul",
    lambda xp, x, y: xp.multiply(x, y),
    (lambda grad, y: grad * y, lambda grad, x: grad * x),
    kinds=ANY,
)
div = Elementwise(
    "div",
    lambda xp, x, y: xp.divide(x, y),
    (lambda grad, y: grad / y, lambda grad, x, y: -grad * (x / y / y)),
)
floor_divide = Elementwise("floor_divide", lambda xp, x, y: xp.floor_divide(x, y), kinds=INTEGERS)
remainder = Elementwise(
    "remainder",
    lambda xp, x, y: xp.remainder(x, y),
    (lambda grad: grad, lambda grad, x, y, out: -grad * _whole_quotient(x, y, out)),
    kinds=NUMBERS,
)
neg = Elementwise("neg", lambda xp, x: xp.negative(x), lambda grad: -grad, kinds=NUMBERS)
absolute = Elementwise(
    "abs",
    lambda xp, x: xp.abs(x),
    lambda grad, x: where(x > 0, grad, where(x < 0, -grad, 0)),
    kinds=NUMBERS,
)
maximum = Elementwise(
    "maximum",
    lambda xp, x, y: xp.maximum(x, y),
    (lambda grad, x, y: _share(grad, x, y), lambda grad, x, y: _share(grad, y, x)),
    kinds=ANY,
)
minimum = Elementwise(
    "minimum",
    lambda xp, x, y: xp.minimum(x, y),
    (lambda grad, x, y: _share(grad, y, x), lambda grad, x, y: _share(grad, x, y)),
    kinds=ANY,
)
#: NaN stays NaN.
relu = Elementwise(
    "relu",
    lambda xp, x: xp.maximum(x, 0),
    lambda grad, out: where(out <= 0, 0, grad),
    kinds=NUMBERS,
    expand=lambda x: where(x <= 0, 0, x),
)

floor: Elementwise = Elementwise("floor", lambda xp, x: xp.floor(x), lambda grad: grad * 0)
ceil = Elementwise("ceil", lambda xp, x: xp.ceil(x), lambda grad: grad * 0)
trunc = Elementwise("trunc", lambda xp, x: xp.trunc(x), lambda grad: grad * 0)
rint = Elementwise("rint", lambda xp, x: xp.rint(x), lambda grad: grad * 0)

# Comparisons and bits.

eq = Elementwise("eq", lambda xp, x, y: xp.equal(x, y), kinds=ANY, returns=bool_)
ne = Elementwise("ne", lambda xp, x, y: xp.not_equal(x, y), kinds=ANY, returns=bool_)
lt = Elementwise("lt", lambda xp, x, y: xp.less(x, y), kinds=ANY, returns=bool_)
le = Elementwise("le", lambda xp, x, y: xp.less_equal(x, y), kinds=ANY, returns=bool_)
bit_and = Elementwise("and", lambda xp, x, y: xp.bitwise_and(x, y), kinds=BITS)
bit_or = Elementwise("or", lambda xp, x, y: xp.bitwise_or(x, y), kinds=BITS)
bit_xor = Elementwise("xor", lambda xp, x, y: xp.bitwise_xor(x, y), kinds=BITS)
bit_not = Elementwise("not", lambda xp, x: xp.invert(x), kinds=BITS)
shift_left = Elementwise("shift_left", lambda xp, x, y: xp.left_shift(x, y), kinds=INTEGERS)
shift_right = Elementwise("shift_right", lambda xp, x, y: xp.right_shift(x, y), kinds=INTEGERS)
#: The upper 32 bits of the product of two uint32 words.
mul_high = Elementwise(
    "mul_high",
    lambda xp, x, y: (xp.multiply(x, y, dtype=xp.uint64) >> 32).astype(xp.uint32),
    kinds=("unsigned",),
)

# Functions that carry the name of their twin in the C library.

sqrt = Elementwise("sqrt", lambda xp, x: xp.sqrt(x), lambda grad, out: grad / (2 * out))
exp = Elementwise("exp", lambda xp, x: xp.exp(x), lambda grad, out: grad * out)
expm1 = Elementwise("expm1", lambda xp, x: xp.expm1(x), lambda grad, out: grad * (out + 1))
log = Elementwise("log", lambda xp, x: xp.log(x), lambda grad, x: grad / x)
log1p = Elementwise("log1p", lambda xp, x: xp.log1p(x), lambda grad, x: grad / (x + 1))
#: Both operands are tensors. The gradients are zero where the other operand makes it constant.
power: Elementwise = Elementwise(
    "pow",
    lambda xp, x, y: xp.power(x, y),
    (
        lambda grad, x, y: grad * y * power(x, where(eq(y, 0) & eq(x, 0), 1, y) - 1),
        lambda grad, x, y, out: (
            grad * out * log(where(eq(x, 0) & (as_dtype(y, y.dtype.to_real()) >= 0), 1, x))
        ),
    ),
)
sin = Elementwise("sin", lambda xp, x: xp.sin(x), lambda grad, x: grad * cos(x))
cos: Elementwise = Elementwise("cos", lambda xp, x: xp.cos(x), lambda grad, x: -grad * sin(x))
tan = Elementwise("tan", lambda xp, x: xp.tan(x), lambda grad, out: grad * (1 + out * out))
asin = Elementwise("asin", lambda xp, x: xp.arcsin(x), lambda grad, x: grad / sqrt(1 - x * x))
acos = Elementwise("acos", lambda xp, x: xp.arccos(x), lambda grad, x: -grad / sqrt(1 - x * x))
atan = Elementwise("atan", lambda xp, x: xp.arctan(x), lambda grad, x: grad / (1 + x * x))
atan2 = Elementwise(
    "atan2",
    lambda xp, y, x: xp.arctan2(y, x),
    (
        lambda grad, y, x: grad * _over_squares(x, y),
        lambda grad, y, x: -grad * _over_squares(y, x),
    ),
)
sinh = Elementwise("sinh", lambda xp, x: xp.sinh(x), lambda grad, x: grad * cosh(x))
cosh: Elementwise = Elementwise("cosh", lambda xp, x: xp.cosh(x), lambda grad, x: grad * sinh(x))
tanh = Elementwise("tanh", lambda xp, x: xp.tanh(x), lambda grad, out: grad * (1 - out * out))
atanh = Elementwise("atanh", lambda xp, x: xp.arctanh(x), lambda grad, x: grad / (1 - x * x))
erf = Elementwise(
    "erf",
    _each(math.erf),
    lambda grad, x: grad * (2 / math.sqrt(math.pi)) * exp(-x * x),
    direct=0,
)
