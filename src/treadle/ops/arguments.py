"""Turn what users pass into what primitives expect. `name` is the operation, for errors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.backends import backend_for
from treadle.backends.base import Backend, Device
from treadle.backends.cpu import CPU
from treadle.core.tensor import Tensor, not_a_tensor
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.lengths import varies
from treadle.ir.types import DTypeError, Scalar, Shape, ShapeError

type Dims = int | Sequence[int] | None
type DeviceLike = Device | str | int | None
type DTypeLike = DType | type | None

_PYTHON_DTYPES: dict[type, DType] = {
    bool: dtypes.bool_,
    int: dtypes.int64,
    float: dtypes.float64,
    complex: dtypes.complex128,
}


def check_tensors(name: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise not_a_tensor(name, value)


def check_floating(name: str, x: Tensor) -> None:
    if not x.dtype.is_floating_point:
        raise DTypeError(f"{name}: expected a floating dtype, but got {x.dtype.name}.")


def as_int(name: str, value: Any) -> int:
    """A Python int from an int, a NumPy integer or an integer tensor of one element."""
    if type(value) is int or varies(value):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, but got {value!r}.") from None


def as_number(name: str, value: Any) -> Scalar:
    """A Python number from a Python or NumPy number, or a tensor of one element."""
    kind: type = value.__class__  # not type(): a captured function's float is a stand-in
    if kind in _PYTHON_DTYPES:
        return value
    if isinstance(value, np.generic | Tensor):
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, complex):
        return value  # type: ignore[return-value]
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"{name}: expected a number, but got {type(value).__name__}.")


def as_axis(name: str, dim: Any, rank: int) -> int:
    """`dim` counted from the front. A tensor without dimensions takes 0 and -1."""
    if type(dim) is not int:
        dim = as_int(name, dim)
    rank = rank or 1
    if not -rank <= dim < rank:
        raise IndexError(f"{name}: expected a dimension in [{-rank}, {rank - 1}], but got {dim}.")
    return dim % rank


def as_axes(name: str, dims: Dims, rank: int) -> Shape:
    """Distinct `dims` in ascending order. None and an empty sequence stand for all."""
    if dims is None:
        return _all_axes(rank)
    if not isinstance(dims, (tuple, list, range)):
        axis = as_axis(name, dims, rank)
        return (axis,) if rank else ()
    axes = sorted([as_axis(name, dim, rank) for dim in dims])
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{name}: a dimension appears twice in {list(dims)}.")
    return tuple(axes if axes and rank else range(rank))


@functools.cache
def _all_axes(rank: int) -> Shape:
    return tuple(range(rank))


def as_ints(name: str, values: Sequence[Any]) -> Shape:
    """The integers of `*values`, given one by one or as one sequence."""
    if len(values) == 1 and type(only := values[0]) is not int:
        is_sequence = isinstance(only, (tuple, list, range)) or getattr(only, "ndim", 0) > 0
        values = only if is_sequence else values
    for value in values:
        if type(value) is not int:
            return tuple([as_int(name, value) for value in values])
    return tuple(values)


def as_shape(name: str, sizes: Sequence[Any]) -> Shape:
    """As `as_ints`, but none may be negative."""
    shape = as_ints(name, sizes)
    for size in shape:
        if size < 0:
            raise ShapeError(f"{name}: sizes cannot be negative, but got {list(shape)}.")
    return shape


def one_shape(name: str, sizes: Sequence[Any], size: Sequence[int] | None) -> Shape:
    """The shape of a new tensor, from either `*sizes` or the keyword `size`."""
    if size is None and sizes:
        return as_shape(name, sizes)
    if size is None or sizes:
        raise TypeError(f"{name}: expected one size, such as (2, 3), or () for a number.")
    return as_shape(name, (size,))


def as_dtype(name: str, dtype: Any, default: DType) -> DType:
    """`dtype`, which may be Python's `bool`, `int` or `float`; `default` for None."""
    if dtype is None:
        return default
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, type) and dtype in _PYTHON_DTYPES:
        return _PYTHON_DTYPES[dtype]
    raise TypeError(f"{name}: expected a dtype such as treadle.float32, but got {dtype!r}.")


def as_backend(device: DeviceLike, default: Backend = CPU) -> Backend:
    if device is None:
        return default
    if not isinstance(device, Device):
        device = Device("cuda", device) if isinstance(device, int) else _parsed(device)
    return backend_for(device)


_parsed = functools.lru_cache(Device)
