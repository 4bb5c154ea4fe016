"""Distances between all pairs of points."""

from __future__ import annotations

from treadle.core.composite import composite
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.ir.op import Joint, Needs
from treadle.ir.primitives.pointwise import where
from treadle.ir.types import DTypeError, ShapeError, broadcast_shapes
from treadle.ops.arguments import as_number, check_floating, check_tensors
from treadle.ops.declaration import function
from treadle.ops.promotion import to_dtype, widened

#: For each `compute_mode`, the most points that are measured by their differences.
_MOST_POINTS = {
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": -1,
    "donot_use_mm_for_euclid_dist": float("inf"),
}


@composite()
def _by_differences(x: Tensor, y: Tensor, *, p: float) -> Tensor:
    return (x.unsqueeze(-2) - y.unsqueeze(-3)).norm(p, -1)


def _by_products_vjp(
    grad: Tensor, x: Tensor, y: Tensor, out: Tensor, needs: Needs
) -> list[Tensor | None]:
    is_zero = out == 0
    weights = where(is_zero, 0, widened(grad) / where(is_zero, 1, widened(out)))
    x, y = _centred(x, y)

    def pull(weights: Tensor, own: Tensor, others: Tensor) -> Tensor:
        with using(autocast=()):
            return own * weights.sum(-1, keepdim=True) - weights @ others

    return [pull(weights, x, y) if needs[0] else None, pull(weights.mT, y, x) if needs[1] else None]


def _centred(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Distances do not depend on the origin, but far from it the squares would drown them."""
    x, y = widened(x), widened(y)
    centre = y.detach().mean(-2, keepdim=True).nan_to_num(0, 0, 0)
    return x - centre, y - centre


@composite(vjp=Joint(_by_products_vjp))
def _by_products(x: Tensor, y: Tensor) -> Tensor:
    """`|x - y|**2 = |x|**2 + |y|**2 - 2 x.y`."""
    a, b = _centred(x, y)
    squares = (a * a).sum(-1).unsqueeze(-1) + (b * b).sum(-1).unsqueeze(-2) - 2 * (a @ b.mT)
    return to_dtype(squares.relu().sqrt(), x.dtype)


@function(autocast="widen")
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """`[..., n, d], [..., m, d] -> [..., n, m]`: the `p`-norm of each row less each row.

    For `p=2` and over 25 points it goes through a matrix product, which is faster but less exact
    for close points; "donot_use_mm_for_euclid_dist" forbids that. At zero the gradient is zero.
    """
    check_tensors("cdist", x1, x2)
    check_floating("cdist", x1)
    if x1.dtype is not x2.dtype:
        raise DTypeError(f"cdist: expected one dtype, but got {x1.dtype.name} and {x2.dtype.name}.")
    left, right = x1._shape, x2._shape
    if len(left) < 2 or len(right) < 2 or left[-1] != right[-1]:
        raise ShapeError(
            f"cdist: expected shapes [..., n, d] and [..., m, d], but got {list(left)} and "
            f"{list(right)}."
        )
    broadcast_shapes("cdist", left[:-2], right[:-2])
    if not (p := as_number("cdist", p)) >= 0:
        raise RuntimeError(f"cdist: expected p >= 0, but got {p}.")
    if compute_mode not in _MOST_POINTS:
        raise ValueError(
            f"cdist: expected a compute_mode in {list(_MOST_POINTS)}, but got {compute_mode!r}."
        )
    if (p == 2 and max(left[-2], right[-2]) > _MOST_POINTS[compute_mode]) or left[-1] == 0:
        return _by_products(x1, x2)
    return _by_differences(x1, x2, p=p)
