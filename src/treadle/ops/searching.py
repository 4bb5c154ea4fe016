"""Find the bins that values fall into, and count them."""

from __future__ import annotations

import math

from treadle.core.composite import composite
from treadle.core.tensor import Tensor, wrap
from treadle.ir.dtypes import float32, float64, int32, int64
from treadle.ir.op import SMALL
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.indexing import gather
from treadle.ir.primitives.ordering import count_before
from treadle.ir.primitives.pointwise import INTEGERS
from treadle.ir.primitives.selection import least
from treadle.ir.primitives.views import stack
from treadle.ir.types import DTypeError, ShapeError
from treadle.ops.arguments import as_number, as_shape, check_tensors
from treadle.ops.counted import values_for_shape
from treadle.ops.declaration import function, operation
from treadle.ops.promotion import (
    TensorOrNumber,
    in_one_dtype,
    promote_types,
    result_type,
    to_dtype,
)
from treadle.ops.putting import unravel_index


@composite()
def _positions(ascending: Tensor, values: Tensor, *, right: bool) -> Tensor:
    if not (ascending.dtype.is_floating_point or values.dtype.is_floating_point):
        # Promotion would narrow a value without dimensions, and 256 would be 0 among bytes.
        ascending = to_dtype(ascending, promote_types(ascending.dtype, values.dtype))
    ascending, values = in_one_dtype("searchsorted", (ascending, values))
    rows = values.flatten() if len(ascending._shape) == 1 else values
    return count_before(ascending, rows, with_ties=right).reshape(values._shape)


def _searched(
    name: str, ascending: Tensor, values: TensorOrNumber, right: bool, out_int32: bool
) -> Tensor:
    check_tensors(name, ascending)
    if not isinstance(values, Tensor):
        number = as_number(name, values)
        dtype = result_type(ascending, number)
        values = ascending.new_full((), number, dtype=dtype if dtype.is_floating_point else int64)
    shape = ascending._shape
    if len(shape) != 1 and (not shape or shape[:-1] != values._shape[:-1]):
        raise ShapeError(
            f"{name}: expected one sorted vector, or one for each row of the values, but got "
            f"shapes {list(shape)} and {list(values._shape)}."
        )
    found = _positions.call((ascending, values), {"right": bool(right)})
    return to_dtype(found, int32) if out_int32 else found


@function
def searchsorted(
    sorted_sequence: Tensor,
    input: TensorOrNumber,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each of `input` would go in its row of `sorted_sequence`, to keep that ascending.

    It goes before elements that equal it, or after them if `right`, or if `side` is "right".
    `sorter` holds the positions that sort rows which are not ascending themselves.
    """
    if side not in (None, "right") and (side != "left" or right):
        raise RuntimeError(
            f"searchsorted: expected side 'left' or 'right', in agreement with right={right}, but "
            f"got {side!r}."
        )
    if sorter is not None:
        sorted_sequence = sorted_sequence.gather(-1, sorter)
    return _searched("searchsorted", sorted_sequence, input, right or side == "right", out_int32)


@function
def bucketize(
    input: TensorOrNumber, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """For each of `input`, how many ascending `boundaries` lie below it; or at it, if `right`."""
    check_tensors("bucketize", boundaries)
    if len(boundaries._shape) != 1:
        raise ShapeError(
            f"bucketize: expected a vector of boundaries, but got shape {list(boundaries._shape)}."
        )
    return _searched("bucketize", boundaries, input, right, out_int32)


#: Up to this many candidates, comparing with each is quicker than a search.
_FEW = 16


@composite()
def _is_among(elements: Tensor, candidates: Tensor, *, invert: bool) -> Tensor:
    x, among = in_one_dtype("isin", (elements.reshape(-1), candidates.reshape(-1)))
    if among._shape[0] <= _FEW:
        found = (among.unsqueeze(1) == x).any(0)
    else:
        among = among.sort().values
        # NaN sorts last, and must count as beyond any value.
        limits = among.nan_to_num(math.inf, math.inf, -math.inf)
        found = gather(among, count_before(limits, x, with_ties=False), axis=0) == x
    return (~found if invert else found).view(elements._shape)


@function
def isin(
    elements: TensorOrNumber,
    test_elements: TensorOrNumber,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> Tensor:
    """Whether each of `elements` is among `test_elements`; with `invert`, whether it is not."""
    if not isinstance(test_elements, Tensor):
        return (Tensor.ne if invert else Tensor.eq)(elements, test_elements)  # type: ignore[arg-type]
    if not isinstance(elements, Tensor):
        found = (test_elements == as_number("isin", elements)).any()
        return ~found if invert else found
    return _is_among(elements, test_elements, invert=bool(invert))


@operation
def argwhere(input: Tensor) -> Tensor:
    """`nonzero`, under NumPy's name."""
    return input.nonzero()


@operation
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """The first `size` rows of `nonzero`, and rows of `fill_value` if there are fewer."""
    (size,), shape = as_shape("nonzero_static", (size,)), input._shape
    if not shape or 0 in shape:
        return input.new_full((size, len(shape)), fill_value, dtype=int64)
    counts = (input != 0).reshape(-1).cumsum(0)
    flat = searchsorted(counts, iota.beside(counts, size=size), right=True)
    rows = stack(*unravel_index(flat, shape), axis=1)
    return rows.masked_fill((flat == len(counts)).unsqueeze(1), fill_value)


@operation
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of `0, 1, ...` is in the vector `input`, or the sum of its `weights` there."""
    if input.dtype.kind not in INTEGERS:
        raise DTypeError(f"bincount: expected integers, but got {input.dtype.name}.")
    if len(input._shape) != 1:
        raise ShapeError(f"bincount: expected a vector, but got shape {list(input._shape)}.")
    (length,), bins = as_shape("bincount", (minlength,)), to_dtype(input, int64)
    advice = "Give the size: td.zeros(size).index_add(0, input, weights)."
    array, backend = values_for_shape(bins, "bincount()", advice), input._storage.backend
    is_small = 0 < array.size <= SMALL
    if array.size and (lowest := least(array) if is_small else int(bins.amin())) < 0:
        raise RuntimeError(f"bincount: expected no negative integers, but got {lowest}.")
    if weights is None and is_small:
        return wrap(backend.xp.bincount(array, minlength=length), backend)
    terms = bins.new_ones(()).expand_as(bins) if weights is None else _weights(weights, bins)
    size = max(length, int(bins.amax()) + 1 if array.size else 0)
    return terms.new_zeros(size).index_add(0, bins, terms)


def _weights(weights: Tensor, bins: Tensor) -> Tensor:
    check_tensors("bincount", weights)
    if weights._shape != bins._shape:
        raise ShapeError(
            f"bincount: expected weights of shape {list(bins._shape)}, but got "
            f"{list(weights._shape)}."
        )
    return to_dtype(weights._alias(), float32 if weights.dtype is float32 else float64)
