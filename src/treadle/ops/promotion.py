"""Which dtype a result has, by PyTorch's rules.

Tensors with dimensions decide it. Tensors without, and after them Python numbers, have a say only
if they are of a higher category: bool, then integer, then floating, then complex.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.core import epoch
from treadle.core.dispatch import unary
from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.interpreter import QUIET
from treadle.ir.lengths import varies
from treadle.ir.primitives.pointwise import INTEGERS, NUMBERS, cast
from treadle.ir.types import DTypeError, Scalar
from treadle.ops.arguments import as_number, check_tensors

type TensorOrNumber = Tensor | bool | int | float

_CATEGORIES = {"bool": 0, "unsigned": 1, "signed": 1, "float": 2, "complex": 3}
_default = dtypes.float32


def get_default_dtype() -> DType:
    """The dtype of Python floats, and of new tensors that are given none."""
    return _default


def set_default_dtype(dtype: DType) -> None:
    """Choose the dtype of new floating tensors."""
    global _default
    if not isinstance(dtype, DType) or not dtype.is_floating_point:
        raise TypeError(f"set_default_dtype: expected a floating dtype, but got {dtype!r}.")
    _default = dtype
    epoch.bump()


def can_cast(from_: DType, to: DType) -> bool:
    """Whether a result may be stored as `to`: not if that is of a lower category."""
    return _CATEGORIES[from_.kind] <= _CATEGORIES[to.kind]


def promote_types(type1: DType, type2: DType) -> DType:
    """The smallest dtype of the higher category that holds the values of both."""
    if type1 is type2:
        return type1
    low, high = sorted((type1, type2), key=lambda d: (_CATEGORIES[d.kind], d.itemsize))
    if high.is_complex and low is dtypes.float64:
        return dtypes.complex128
    if low.itemsize == high.itemsize and can_cast(high, low):
        return dtypes.float32 if high.is_floating_point else dtypes.int16
    return high


def dtype_of_number(value: Scalar) -> DType:
    if isinstance(value, bool):
        return dtypes.bool_
    if isinstance(value, complex):
        return _default.to_complex()
    return dtypes.int64 if isinstance(value, int) else _default


def result_type(*operands: TensorOrNumber) -> DType:
    """The dtype in which an elementwise operation combines `operands`."""
    tiers: list[DType | None] = [None, None, None]
    for x in operands:
        if isinstance(x, Tensor):
            tier, dtype = (0 if x._shape else 1), x.dtype
        else:
            tier, dtype = 2, dtype_of_number(x)
        tiers[tier] = promote_types(tiers[tier] or dtype, dtype)
    result, *weaker = filter(None, tiers)
    for dtype in weaker:
        if not can_cast(dtype, result):
            result = result.to_complex() if result.is_floating_point else dtype
    return result


def to_dtype(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype:
        return x
    if x.dtype.is_complex and dtype.kind in NUMBERS:
        raise DTypeError(
            f"Converting {x.dtype.name} to {dtype.name} would drop the imaginary parts. Take "
            ".real or .abs() first."
        )
    return unary(cast, x, {"dtype": dtype})


def to_floating(x: Tensor) -> Tensor:
    return x if x.dtype.is_inexact else to_dtype(x, _default)


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype that it is computed in: 16-bit floats become float32."""
    return to_dtype(x, x.dtype.compute)


class NumberOverflowError(OverflowError, RuntimeError):
    """PyTorch raises the second base for this."""


def integer_range(dtype: DType) -> range:
    """The values of an integer dtype."""
    span = 1 << 8 * dtype.itemsize
    return range(-span // 2, span // 2) if dtype.is_signed else range(span)


def check_fits(name: str, value: Scalar, dtype: DType) -> None:
    """Refuse a number that would wrap around in an integer `dtype`."""
    if dtype.kind in INTEGERS:
        values = integer_range(dtype)
        if not values.start - 1 < value < values.stop:
            raise NumberOverflowError(
                f"{name}: {value} cannot be converted to {dtype.name} without overflow. Use a "
                "wider dtype."
            )


def number_as(value: Scalar, dtype: DType) -> Scalar:
    """The Python number that `value` becomes in `dtype`. Integers wrap around."""
    if varies(value) and dtype in (dtypes.float32, dtypes.float64, dtypes.int64):
        return value  # the program converts it
    if dtype.is_complex:
        return value if isinstance(value, float | complex) else float(value)
    if dtype.is_floating_point:
        if dtype.compute is dtype:
            return value if isinstance(value, float) else float(value)
        return float(QUIET.copy().run(np.array, float(value), dtype.numpy))
    if dtype is dtypes.bool_:
        return bool(value)
    if not -(1 << 63) <= value < 1 << 64:
        raise OverflowError(f"{value} does not fit into {dtype.name}.")
    values = integer_range(dtype)
    if varies(value) and values.start <= value < values.stop:
        return value
    return (int(value) - values.start) % (values.stop - values.start) + values.start


def _are_alike(operands: Sequence[Any], floating: bool) -> bool:
    """The usual case: tensors of one dtype, and beside float32 or float64 Python numbers too."""
    dtype, has_numbers = None, False
    for x in operands:
        if isinstance(x, Tensor):
            if dtype is not None and x.dtype is not dtype:
                return False
            dtype = x.dtype
        elif x.__class__ is float or x.__class__ is int:
            has_numbers = True
        else:
            return False
    return dtype is dtypes.float32 or dtype is dtypes.float64 or not (has_numbers or floating)


def promote(name: str, *operands: Any, floating: bool = False, wide: bool = False) -> Sequence[Any]:
    """`operands` in their common dtype, as elementwise primitives take them. Numbers stay numbers.

    Args:
        floating: turn integers into the default dtype.
        wide: beside 16-bit floats, keep numbers and tensors without dimensions in float32.
    """
    if _are_alike(operands, floating):
        return operands
    return _converted(name, operands, floating, wide)


def in_one_dtype(name: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """As `promote`, for operands that must all be tensors."""
    for x in tensors:
        if not isinstance(x, Tensor) or x.dtype is not tensors[0].dtype:
            check_tensors(name, *tensors)
            return _converted(name, tensors, floating=False, wide=False)
    return tensors


def _converted(name: str, operands: Sequence[Any], floating: bool, wide: bool) -> Sequence[Any]:
    values = [x if isinstance(x, Tensor) else as_number(name, x) for x in operands]
    dtype = result_type(*values)
    if floating and not dtype.is_inexact:
        dtype = _default
    scalar_dtype = dtype.compute if wide else dtype
    has_dimensions = any(isinstance(x, Tensor) and x._shape for x in values)

    def convert(x: TensorOrNumber) -> TensorOrNumber:
        if not isinstance(x, Tensor):
            check_fits(name, x, scalar_dtype)
            return number_as(x, scalar_dtype)
        is_scalar = has_dimensions and not x._shape and x.dtype is not dtype
        return to_dtype(x, scalar_dtype if is_scalar else dtype)

    return [convert(x) for x in values]
