"""Running extremes and log-sums, and differences and integrals of sampled functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import bool_, int64
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.indexing import accumulate
from treadle.ir.primitives.pointwise import Elementwise, maximum, minimum, where
from treadle.ir.primitives.reductions import Running, positions
from treadle.ir.types import ShapeError
from treadle.ops.arguments import as_axis, as_int, as_ints, check_floating, check_tensors
from treadle.ops.declaration import function, operation
from treadle.ops.joining import cat
from treadle.ops.limits import LARGEST
from treadle.ops.promotion import to_dtype, to_floating, widened
from treadle.ops.sorting import Ranked


def _running(name: str, combine: Elementwise) -> Running:
    """Only `_records` calls these, so they need no rule."""
    return Running(
        name, combine, lambda xp, x, *, axis: getattr(xp, combine.name).accumulate(x, axis), None
    )


_cummax, _cummin = _running("cummax", maximum), _running("cummin", minimum)


def _records_vjp(grad: Tensor, indices: Tensor, axis: int) -> Tensor:
    return accumulate(zeros(grad, grad), indices, grad, axis=axis)


@composite(vjp=_records_vjp, results=("values", "indices"))
def _records(x: Tensor, *, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The position is that of the last NaN so far, or else of the last extreme."""
    best = (_cummax if largest else _cummin)(x, axis=axis)
    places = where((x == best) | (x != x), positions(x, x._shape, axis), 0)
    return best, _cummax(places, axis=axis)


def _extremes_so_far(name: str, x: Tensor, dim: int, largest: bool) -> Ranked:
    axis = as_axis(name, dim, len(x._shape))
    if not x._shape or 0 in x._shape:
        return Ranked(x.clone(), x.new_zeros(x._shape, dtype=int64))
    return Ranked(*_records(x, axis=axis, largest=largest))


@operation
def cummax(input: Tensor, dim: int) -> Ranked:
    """`(values, indices)` of the running maximum along `dim`. Of equal values the last counts."""
    return _extremes_so_far("cummax", input, dim, largest=True)


@operation
def cummin(input: Tensor, dim: int) -> Ranked:
    """`(values, indices)` of the running minimum along `dim`. Of equal values the last counts."""
    return _extremes_so_far("cummin", input, dim, largest=False)


def _doublings(size: int) -> Iterator[tuple[int, int]]:
    """1, 2, 4, ..., each with what it leaves of `size`. Each element then has met all before it."""
    shift = 1
    while shift < size:
        yield shift, size - shift
        shift *= 2


def _logcumsumexp_vjp(grad: Tensor, x: Tensor, out: Tensor, axis: int) -> Tensor:
    """The sum over later `j` of `grad[j] * exp(x - out[j])`, by factors that never exceed one."""
    total, out = widened(grad), widened(out)
    out = out.clamp(min=-LARGEST[out.dtype])  # what is all masked so far gets no gradient
    for shift, rest in _doublings(x._shape[axis]):
        decay = (out.narrow(axis, 0, rest) - out.narrow(axis, shift, rest)).exp()
        head = total.narrow(axis, 0, rest) + decay * total.narrow(axis, shift, rest)
        total = cat([head, total.narrow(axis, rest, shift)], axis)
    return total * (widened(x) - out).exp()


@composite(vjp=_logcumsumexp_vjp)
def _logcumsumexp(x: Tensor, *, axis: int) -> Tensor:
    """One shift for a whole row would lose its early sums, if they are far below the later ones."""
    total = widened(x).clone()
    for shift, rest in _doublings(x._shape[axis]):
        tail = total.narrow(axis, shift, rest).logaddexp(total.narrow(axis, 0, rest))
        total = cat([total.narrow(axis, 0, shift), tail], axis)
    return to_dtype(total, x.dtype)


@operation
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(x)))` along `dim`, without overflow."""
    check_floating("logcumsumexp", input)
    axis = as_axis("logcumsumexp", dim, len(input._shape))
    return _logcumsumexp(input, axis=axis) if input._shape else input.clone()


# Differences and integrals.


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Views of all but the last, and of all but the first, along `dim`."""
    size = x.size(dim)
    count = size - 1 if size else 0
    return x.narrow(dim, 0, count), x.narrow(dim, size - count, count)


@operation
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Each element minus the one before it along `dim`, `n` times over, after joining the ends."""
    if as_int("diff", n) < 0:
        raise RuntimeError(f"diff: expected an order of at least zero, but got {n}.")
    if not n:
        return input.clone()
    if prepend is not None or append is not None:
        input = cat([x for x in (prepend, input, append) if x is not None], dim)
    for _ in range(n):
        earlier, later = _neighbours(input, dim)
        input = later ^ earlier if input.dtype is bool_ else later - earlier
    return input


def _trapezoids(name: str, y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> Tensor:
    """Their areas. `dim` counts from the end, so that it holds for `x` too."""
    left, right = _neighbours(y, dim)
    if x is None:
        return (left + right) * ((1 if dx is None else dx) / 2)
    check_tensors(name, x)
    if dx is not None:
        raise TypeError(f"{name}: expected x or dx, but got both.")
    if len(x._shape) == 1:
        x = x.view(x._shape + (1,) * (-dim - 1))
    if len(x._shape) < -dim or x._shape[dim] != y._shape[dim]:
        raise ShapeError(f"{name}: x of shape {list(x._shape)} does not fit {list(y._shape)}.")
    return (left + right) * diff(x, dim=dim) / 2


@function(aliases=("trapz",))
def trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """The integral along `dim` by the trapezoidal rule, of samples at `x`, or `dx` apart."""
    dim = as_axis("trapezoid", dim, len(y._shape)) - len(y._shape)
    return _trapezoids("trapezoid", y, x, dx, dim).sum(dim)


@function
def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """As `trapezoid`, up to each sample after the first."""
    dim = as_axis("cumulative_trapezoid", dim, len(y._shape)) - len(y._shape)
    return _trapezoids("cumulative_trapezoid", y, x, dx, dim).cumsum(dim)


def _derivative(y: Tensor, spacing: Any, axis: int, edge_order: int) -> Tensor:
    """The slope of the parabola through each sample and its two neighbours."""
    y = to_floating(y).movedim(axis, -1)
    if y._shape[-1] <= edge_order:
        raise ShapeError(f"gradient: expected more than {edge_order} samples along {axis}.")
    if isinstance(spacing, Tensor) and spacing._shape:
        if spacing._shape != y._shape[-1:]:
            raise ShapeError(f"gradient: expected {y._shape[-1]} coordinates along {axis}.")
        gaps = diff(spacing)
    else:
        gaps = y.new_ones(y._shape[-1] - 1) * (1 if spacing is None else spacing)
    slopes = diff(y) / gaps
    bends = diff(slopes) / (gaps[:-1] + gaps[1:])
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * gaps[0], last + bends[..., -1:] * gaps[-1]
    parts = first, slopes[..., :-1] + bends * gaps[:-1], last
    return cat([part.movedim(-1, axis) for part in parts], axis)


@function(out=False)
def gradient(
    input: Tensor,
    *,
    spacing: Any = None,
    dim: int | Sequence[int] | None = None,
    edge_order: int = 1,
) -> tuple[Tensor, ...]:
    """The derivative of samples along each of `dim`, by central differences.

    Args:
        spacing: a distance, or for each dimension a distance or a vector of coordinates.
        edge_order: 1 or 2, the order of accuracy at the ends.
    """
    rank = len(input._shape)
    dims = range(rank) if dim is None else as_ints("gradient", (dim,))
    spacings = spacing if isinstance(spacing, tuple | list) else [spacing] * len(dims)
    if len(spacings) != len(dims) or edge_order not in (1, 2):
        raise RuntimeError(
            f"gradient: expected {len(dims)} spacings and an edge_order of 1 or 2, but got "
            f"{len(spacings)} and {edge_order}."
        )
    pairs = zip(spacings, [as_axis("gradient", dim, rank) for dim in dims], strict=True)
    return tuple([_derivative(input, step, axis, edge_order) for step, axis in pairs])
