"""Count floats in bins. The results have no history."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float64, int64
from treadle.ir.primitives.control import check
from treadle.ir.types import ShapeError
from treadle.ops.arguments import as_int, check_floating, check_tensors
from treadle.ops.creation import linspace
from treadle.ops.declaration import function, operation
from treadle.ops.elementwise import where
from treadle.ops.promotion import widened
from treadle.ops.searching import searchsorted


class Histogram(NamedTuple):
    """The count in each bin, and the edges: for several dimensions, those of each."""

    hist: Tensor
    bin_edges: Any


def _count(name: str, bins: Any) -> int:
    if (count := as_int(name, bins)) < 1:
        raise RuntimeError(f"{name}: expected at least one bin, but got {count}.")
    return count


def _bounds(name: str, x: Tensor, given: Sequence[float] | None, margin: float) -> list[Tensor]:
    """The `given` range, or that of the values. One without width grows by `margin` each way."""
    if given is None and x.numel():
        low, high = x.aminmax()
    else:
        low, high = (x.new_full((), bound) for bound in given or (0, 1))
    message = f"{name}: expected a finite, ascending range, but got [{{}}, {{}}]."
    is_valid = low.isfinite() & high.isfinite() & (low <= high)
    check(~is_valid, low, high, error=RuntimeError, message=message)
    return [where(low == high, low - margin, low), where(low == high, high + margin, high)]


def _tally(bins: Tensor, is_inside: Tensor, count: int, weight: Tensor | None = None) -> Tensor:
    """In float64, since a count in float32 would stop growing at 2 ** 24."""
    terms = bins.new_ones((), dtype=float64).expand_as(bins) if weight is None else weight.double()
    return terms.new_zeros(count + 1).index_add(0, where(is_inside, bins, count), terms)[:count]


@operation
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in equal bins from `min` to `max`; if those are equal, over all values."""
    check_floating("histc", input)
    x, count = widened(input.detach()).reshape(-1), _count("histc", bins)
    low, high = _bounds("histc", x, None if min == max and x.numel() else (min, max), 1)
    places = ((x - low) * count / (high - low)).long().clamp(max=count - 1)
    return _tally(places, (x >= low) & (x <= high), count).to(input.dtype)


@function(out=False)
def histogramdd(
    input: Tensor,
    bins: Any,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """`histogram` of points `[..., d]`, with `bins` and a pair in `range` for each coordinate."""
    check_floating("histogram", input)
    if len(input._shape) < 2:
        raise ShapeError(f"histogramdd: expected points in rows, but got {list(input._shape)}.")
    *batch, rank = input._shape
    points = input.detach().reshape(math.prod(batch), rank)
    bins = bins if isinstance(bins, tuple | list) else [bins] * rank
    if len(bins) != rank or (range is not None and len(range) != 2 * rank):
        raise ShapeError(f"histogram: expected bins, and any range, for {rank} coordinates.")
    if weight is not None:
        check_tensors("histogram", weight)
        weight = weight.detach().reshape(len(points))

    flat, volume = points.new_zeros(len(points), dtype=int64), points.new_ones((), dtype=float64)
    is_inside, all_edges = flat == 0, []
    for i, (x, edges) in enumerate(zip(points.unbind(1), bins, strict=True)):
        if not isinstance(edges, Tensor):
            low, high = _bounds("histogram", x, range and range[2 * i : 2 * i + 2], 0.5)
            steps = _count("histogram", edges) + 1
            edges = linspace(low, high, steps, dtype=x.dtype, device=x.device)
        elif len(edges._shape) != 1 or not len(edges):
            raise ShapeError(f"histogram: expected a vector of edges, not {list(edges._shape)}.")
        all_edges.append(edges := edges.detach().clone())
        flat = flat * (len(edges) - 1) + searchsorted(edges[1:-1], x, right=True)
        is_inside = is_inside & (x >= edges[0]) & (x <= edges[-1])
        volume = volume.unsqueeze(-1) * edges.diff()
    hist = _tally(flat, is_inside, volume.numel(), weight).view(volume._shape)
    hist = hist / hist.sum() / volume if density else hist
    return Histogram(hist.to(input.dtype), tuple(all_edges))


@operation
def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """`(hist, bin_edges)`. `bins` is their number or their edges; the last holds its right edge."""
    hist, (edges,) = histogramdd(input.reshape(input.numel(), 1), [bins], range, weight, density)
    return Histogram(hist, edges)
