"""Make tensors from sizes, ranges and Python data."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.core.dispatch import apply
from treadle.core.fused import Fused
from treadle.core.mode import mode
from treadle.core.tensor import Tensor, wrap
from treadle.ir import dtypes
from treadle.ir.dtypes import DType
from treadle.ir.interpreter import QUIET
from treadle.ir.lengths import larger, varies
from treadle.ir.op import SMALL, THREADED_COPY
from treadle.ir.primitives import creation, pointwise, views
from treadle.ir.types import DTypeError, Scalar, Shape, ShapeError
from treadle.ops.arguments import (
    DeviceLike,
    DTypeLike,
    as_backend,
    as_dtype,
    as_number,
    as_shape,
    check_tensors,
    one_shape,
)
from treadle.ops.conversion import checked_number, converted
from treadle.ops.declaration import function, method, named
from treadle.ops.exchange import (
    dtype_of_array,
    from_numpy,
    is_shareable,
    refuse_arrays_in_a_trace,
    refuse_masked,
)
from treadle.ops.promotion import (
    check_fits,
    dtype_of_number,
    get_default_dtype,
    promote_types,
    to_dtype,
)


def _leaf(x: Tensor, requires_grad: bool) -> Tensor:
    if requires_grad:
        x.requires_grad = True
    return x


# From data.


@function(out=False)
def tensor(
    data: Any,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of a number, an array, a tensor or nested sequences of them, without history."""
    if isinstance(data, Tensor):
        wanted = as_dtype("tensor", dtype, data.dtype)
        backend = as_backend(device, data._storage.backend)
        return _leaf(converted(data._alias(), wanted, backend, copy=True), requires_grad)
    if (data.__class__ is float or varies(data)) and mode.trace is not None:  # it may change
        return full((), data, dtype=dtype, device=device, requires_grad=requires_grad)
    leaves = list(_representatives(data))
    wanted = (
        _common_dtype(leaves) if dtype is None else as_dtype("tensor", dtype, get_default_dtype())
    )
    if dtype is not None and not wanted.is_complex and any(map(_is_complex, leaves)):
        raise DTypeError(f"tensor: {wanted.name} cannot hold complex numbers.")
    if any(isinstance(leaf, Tensor) for leaf in leaves):
        rows = [tensor(_as_leaf(x), dtype=wanted, device=as_backend(device).device) for x in data]
        rows = [views.subscript(row, key=(None,)) for row in rows]
        return _leaf(views.concat(*rows, axis=0), requires_grad)
    return _leaf(_from_host(data, wanted, as_backend(device)), requires_grad)


def _is_complex(leaf: Any) -> bool:
    return isinstance(leaf, complex) or (hasattr(leaf, "flags") and leaf.dtype.kind == "c")


def _as_leaf(item: Any) -> Any:
    """In a sequence, a tensor stands for one number."""
    if not isinstance(item, Tensor):
        return item
    if math.prod(item._shape) != 1:
        raise ShapeError(
            f"tensor: a tensor in a sequence must have one element, but got shape "
            f"{list(item._shape)}. Use treadle.stack."
        )
    return views.reshape(item._alias(), shape=())


def _representatives(data: Any) -> Iterator[Any]:
    """Enough of the leaves of nested sequences to tell their common dtype."""
    if isinstance(data, np.ndarray):
        refuse_arrays_in_a_trace("tensor")
        refuse_masked("tensor", data)
    if isinstance(data, bool | int | float | complex | np.generic | np.ndarray | Tensor):
        yield data
    elif not isinstance(data, Sequence) or isinstance(data, str | bytes):
        raise TypeError(f"tensor: expected numbers, but got {type(data).__name__}.")
    elif (kinds := set(map(type, data))) <= {bool, int, float, complex}:
        yield from (kind() for kind in kinds)
    else:
        for item in data:
            yield from _representatives(item)


def _common_dtype(leaves: Sequence[Any]) -> DType:
    def dtype_of(leaf: Any) -> DType:
        if isinstance(leaf, np.generic | np.ndarray):
            return dtype_of_array("tensor", leaf)
        return leaf.dtype if isinstance(leaf, Tensor) else dtype_of_number(leaf)

    return functools.reduce(promote_types, set(map(dtype_of, leaves)) or [get_default_dtype()])


def _from_host(data: Any, dtype: DType, backend: Backend) -> Tensor:
    try:
        array = QUIET.copy().run(np.array, data, dtype.numpy, order="C")
    except ValueError as error:
        raise ValueError(f"tensor: expected rectangular data of {dtype.name}: {error}") from None
    if mode.trace is None:
        return converted(wrap(array, CPU), dtype, backend)
    if not array.shape:
        return _filled((), array.item(), dtype, backend)
    return apply(creation.constant, (), {"array": array}, backend)


@function(out=False)
def as_tensor(data: Any, dtype: DTypeLike = None, device: DeviceLike = None) -> Tensor:
    """As `tensor`, but it keeps the history of a tensor, and shares memory where it can."""
    if isinstance(data, np.ndarray) and is_shareable(data):
        data = from_numpy(data)
    if not isinstance(data, Tensor):
        return tensor(data, dtype=dtype, device=device)
    wanted = as_dtype("as_tensor", dtype, data.dtype)
    return converted(data, wanted, as_backend(device, data._storage.backend))


@function(out=False)
def asarray(
    obj: Any,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`as_tensor`. With `copy` it never shares memory, and with `copy=False` it must."""
    given = as_tensor(obj) if isinstance(obj, np.ndarray) and is_shareable(obj) else obj
    result = as_tensor(given, dtype, device)
    if copy is False and result is not given:
        raise ValueError("asarray: copy is False, but this conversion needs a copy.")
    return _leaf(result.clone() if copy and result is given else result, requires_grad)


@function
def scalar_tensor(
    s: Any, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A number as a tensor without dimensions, by default of the default dtype."""
    dtype = dtype or get_default_dtype()
    return full((), s, dtype=dtype, device=device, requires_grad=requires_grad)


@method
def _new_tensor(
    self: Tensor,
    data: Any,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`tensor`, by default with this dtype and device."""
    device = self.device if device is None else device
    return tensor(data, dtype=dtype or self.dtype, device=device, requires_grad=requires_grad)


# From a size. `value` is None for memory that need not be set.


def _filled(shape: Shape, value: Scalar | None, dtype: DType, backend: Backend) -> Tensor:
    if mode.trace is not None:
        params = {"shape": shape, "dtype": dtype, "value": 0 if value is None else value}
        return apply(creation.full, (), params, backend)
    array = backend.for_result(shape, dtype)
    if value is not None and backend is CPU and array.size > THREADED_COPY:
        return wrap(array, backend).fill_(value)
    if value is not None:
        array.fill(value)
    return wrap(array, backend)


@function
def full(
    size: Sequence[int],
    fill_value: Any,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of `size` that is filled with one value."""
    shape, backend = as_shape("full", (size,)), as_backend(device)
    if isinstance(fill_value, Tensor) and not fill_value._shape:
        wanted = as_dtype("full", dtype, fill_value.dtype)
        stretched = views.expand(converted(fill_value._alias(), wanted, backend), shape=shape)
        return _leaf(pointwise.copy(stretched), requires_grad)
    value = as_number("full", fill_value)
    wanted = as_dtype("full", dtype, dtype_of_number(value))
    return _leaf(
        _filled(shape, checked_number("full", value, wanted), wanted, backend), requires_grad
    )


@function(memory_format=True)
def full_like(
    input: Tensor,
    fill_value: Any,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`full`, with the shape, dtype and device of `input`."""
    return input.new_full(
        input._shape, fill_value, dtype=dtype, device=device, requires_grad=requires_grad
    )


@method
def _new_full(
    self: Tensor,
    size: Sequence[int],
    fill_value: Any,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`full`, by default with this dtype and device."""
    dtype, device = dtype or self.dtype, self.device if device is None else device
    return full(size, fill_value, dtype=dtype, device=device, requires_grad=requires_grad)


def _constant(name: str, value: int | None) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Declare the three ways to ask for a tensor of one fixed value: by size, like, and new."""

    def sized(
        *sizes: Any,
        size: Sequence[int] | None = None,
        dtype: DTypeLike = None,
        device: DeviceLike = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
    ) -> Tensor:
        shape, wanted = one_shape(name, sizes, size), as_dtype(name, dtype, get_default_dtype())
        return _leaf(_filled(shape, value, wanted, as_backend(device)), requires_grad)

    def like(
        input: Tensor,
        *,
        dtype: DTypeLike = None,
        device: DeviceLike = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
    ) -> Tensor:
        wanted, backend = as_dtype(name, dtype, input.dtype), input._storage.backend
        return _leaf(
            _filled(input._shape, value, wanted, as_backend(device, backend)), requires_grad
        )

    def new(
        self: Tensor,
        *sizes: Any,
        size: Sequence[int] | None = None,
        dtype: DTypeLike = None,
        device: DeviceLike = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
    ) -> Tensor:
        shape, wanted = one_shape(name, sizes, size), as_dtype(name, dtype, self.dtype)
        backend = as_backend(device, self._storage.backend)
        return _leaf(_filled(shape, value, wanted, backend), requires_grad)

    named(sized, name, f"A tensor of {'unset values' if value is None else name}.")
    named(like, f"{name}_like", f"`{name}`, with the shape, dtype and device of `input`.")
    method(named(new, f"new_{name}", f"`{name}`, by default with this dtype and device."))
    return function(sized, memory_format=True), function(like, memory_format=True)


empty, empty_like = _constant("empty", None)
zeros, zeros_like = _constant("zeros", 0)
ones, ones_like = _constant("ones", 1)


# Ranges.


def _place(device: DeviceLike) -> Tensor:
    """A tensor without elements, which only tells a `Fused` on which device its result goes."""
    return _filled((0,), None, dtypes.bool_, as_backend(device))


@Fused.with_lengths
def _arange(
    place: Tensor, start: Any, step: Any, *, size: int, whole: bool, dtype: DType
) -> Tensor:
    index = creation.iota.beside(place, size=size)
    return to_dtype((index if whole else index.double()) * step + start, dtype)


@Fused.with_lengths
def _linspace(place: Tensor, start: Any, end: Any, *, size: int, dtype: DType) -> Tensor:
    index, last = creation.iota.beside(place, size=size).double(), larger(size - 1, 1)
    step = (end - start) / last
    # Each half counts from its own end, so that both ends are exact.
    values = pointwise.where(index * 2 < last, start + index * step, end - (last - index) * step)
    return to_dtype(values, dtype)


@function
def arange(
    start: Any = 0,
    end: Any = None,
    step: Any = 1,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`start, start + step, ...` up to but without `end`. One argument is `end`."""
    if end is None:
        start, end = 0, start
    start, end, step = [as_number("arange", x) for x in (start, end, step)]
    whole = not any(isinstance(x, float) for x in (start, end, step))
    if not (step and (whole or math.isfinite(end - start)) and (end - start) * step >= 0):
        raise RuntimeError(f"arange: steps of {step} do not lead from {start} to {end}.")
    size = (
        (abs(end - start) + abs(step) - 1) // abs(step)
        if whole
        else math.ceil((end - start) / step)
    )
    wanted = as_dtype("arange", dtype, dtypes.int64 if whole else get_default_dtype())
    for value in (start, start + (size - 1) * step) if varies(size) or size else ():
        check_fits("arange", value, wanted)
    if start == 0 and step == 1 and (mode.trace is not None or size <= SMALL):
        values = to_dtype(apply(creation.iota, (), {"size": size}, as_backend(device)), wanted)
    else:
        count = _arange.if_large(size)
        values = count(_place(device), start, step, size=size, whole=whole, dtype=wanted)
    return _leaf(values, requires_grad)


@function
def linspace(
    start: Any,
    end: Any,
    steps: int,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`steps` evenly spaced values, of which the first is `start` and the last is `end`."""
    (count,) = as_shape("linspace", (steps,))
    start, end = _end_point(start), _end_point(end)
    wanted = as_dtype("linspace", dtype, get_default_dtype())
    for value in (start, end):
        if not isinstance(value, Tensor):
            check_fits("linspace", value, wanted)
    return _leaf(_linspace(_place(device), start, end, size=count, dtype=wanted), requires_grad)


@function
def logspace(
    start: Any,
    end: Any,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`base ** linspace(start, end, steps)`"""
    powers = float(base) ** linspace(start, end, steps, dtype=dtypes.float64, device=device)
    return _leaf(to_dtype(powers, as_dtype("logspace", dtype, get_default_dtype())), requires_grad)


def _end_point(x: Any) -> Tensor | float:
    if not isinstance(x, Tensor):
        return 1.0 * as_number("linspace", x)
    if x._shape:
        raise ShapeError(f"linspace: expected single values, but got shape {list(x._shape)}.")
    return to_dtype(x._alias(), dtypes.float64)


@function
def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A matrix with ones on its diagonal."""
    n, m = as_shape("eye", (n, n if m is None else m))
    wanted, backend = as_dtype("eye", dtype, get_default_dtype()), as_backend(device)
    if mode.trace is None and backend is CPU and n * m <= SMALL:
        return _leaf(wrap(np.eye(n, m, dtype=wanted.numpy), CPU), requires_grad)
    result = _filled((n, m), 0, wanted, backend)
    result.diagonal().fill_(1)
    return _leaf(result, requires_grad)


@function(out=False)
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector stretched over the grid that all of them span. "xy" swaps the first two axes."""
    if len(tensors) == 1 and isinstance(tensors[0], (tuple, list)):
        tensors = tuple(tensors[0])
    check_tensors("meshgrid", *tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid: expected indexing 'ij' or 'xy', but got {indexing!r}.")
    shape = tuple([x._shape[0] if x._shape else 1 for x in tensors])
    for x in tensors:
        if len(x._shape) > 1:
            raise ShapeError(f"meshgrid: expected vectors, but got shape {list(x._shape)}.")
    if indexing == "xy" and len(tensors) > 1:
        y, x, *rest = meshgrid(tensors[1], tensors[0], *tensors[2:])
        return (x, y, *rest)
    grids, after = [], (1,) * len(shape)
    for x, size in zip(tensors, shape, strict=True):
        after = after[1:]
        column = x.view(size, *after) if after or not x._shape else x
        grids.append(column.expand(shape))
    return tuple(grids)
