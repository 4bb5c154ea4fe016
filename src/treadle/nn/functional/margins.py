"""Losses that ask for a margin between scores or distances, and the distances that they use."""

from __future__ import annotations

from collections.abc import Callable

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.primitives.indexing import gather
from treadle.ir.primitives.selection import Sites, check_range
from treadle.ir.types import ShapeError
from treadle.nn.functional.activations import logsigmoid
from treadle.nn.functional.common import (
    operand,
    require_choice,
    require_floating,
    require_integers,
    require_rank,
    require_shape,
    require_tensors,
)
from treadle.nn.functional.losses import as_loss, reduced, reduction_from
from treadle.ops.creation import arange
from treadle.ops.declaration import function
from treadle.ops.distances import cdist
from treadle.ops.elementwise import where
from treadle.ops.promotion import promote_types, widened
from treadle.ops.triangles import triu_indices


def _require_one_rank(name: str, **tensors: Tensor) -> None:
    """Broadcasting a column against a row is the usual mistake with these losses."""
    require_tensors(name, **tensors)
    if len({len(x._shape) for x in tensors.values()}) > 1:
        shapes = ", ".join(f"{label} {list(x.shape)}" for label, x in tensors.items())
        raise ShapeError(f"{name}: expected one number of dimensions, but got {shapes}.")


@composite()
def _pairwise_distance(x: Tensor, y: Tensor, eps: Tensor, *, p: float, keepdim: bool) -> Tensor:
    dtype = promote_types(x.dtype, y.dtype)
    require_floating("pairwise_distance", input=x.to(dtype))
    difference = x.to(dtype.compute) - y.to(dtype.compute) + eps.to(dtype.compute)
    return difference.norm(p, -1, keepdim).to(dtype)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last dimension."""
    require_tensors("pairwise_distance", x1=x1, x2=x2)
    return _pairwise_distance(x1, x2, operand(eps), p=float(p), keepdim=bool(keepdim))


@composite()
def _pdist(x: Tensor, *, p: float) -> Tensor:
    first, second = triu_indices(len(x), len(x), 1, device=x.device)
    return cdist(x, x, p, "donot_use_mm_for_euclid_dist")[first, second]


@function(autocast="widen on cuda")
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The distances between all pairs of rows, in the order (0, 1), (0, 2), ..., (1, 2), ..."""
    require_rank("pdist", input, 2)
    return _pdist(input, p=float(p))


@as_loss
def _soft_margin_loss(x: Tensor, y: Tensor) -> Tensor:
    require_shape("soft_margin_loss", x._shape, target=y.expand_as(x) if y.ndim <= x.ndim else y)
    return -logsigmoid(x * y)


@function(autocast="widen")
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`log(1 + exp(-target * input))`, for targets of 1 and -1."""
    require_tensors("soft_margin_loss", target=target)
    reduction = reduction_from(size_average, reduce, reduction)
    return _soft_margin_loss(input, target, None, reduction=reduction)


@as_loss
def _multilabel_soft_margin_loss(x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
    losses = -(y * logsigmoid(x) + (1 - y) * logsigmoid(-x))
    return (losses if weight is None else losses * weight).mean(x.ndim - 1)


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The binary cross entropy of logits, averaged over the classes in the last dimension."""
    require_tensors("multilabel_soft_margin_loss", input=input, target=target)
    reduction = reduction_from(size_average, reduce, reduction)
    return _multilabel_soft_margin_loss(input, target, None, weight, reduction=reduction)


@as_loss
def _hinge_embedding_loss(x: Tensor, y: Tensor, margin: Tensor) -> Tensor:
    return where(y != 1, (margin - x).clamp(min=0), 0) + where(y != -1, x, 0)


@function(autocast="widen")
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`input` where the target is 1, and `max(0, margin - input)` where it is -1."""
    require_tensors("hinge_embedding_loss", target=target)
    reduction = reduction_from(size_average, reduce, reduction)
    return _hinge_embedding_loss(input, target, None, operand(margin), reduction=reduction)


@as_loss
def _margin_ranking_loss(x: Tensor, y: Tensor, target: Tensor, margin: Tensor) -> Tensor:
    _require_one_rank("margin_ranking_loss", input1=x, input2=y, target=target)
    return (margin - target * (x - y)).clamp(min=0)


@function(autocast="widen")
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin - target * (input1 - input2))`, for targets of 1 and -1."""
    require_tensors("margin_ranking_loss", input2=input2, target=target)
    reduction = reduction_from(size_average, reduce, reduction)
    return _margin_ranking_loss(input1, input2, None, target, operand(margin), reduction=reduction)


@as_loss
def _cosine_embedding_loss(x: Tensor, y: Tensor, target: Tensor, margin: Tensor) -> Tensor:
    if target.ndim > 1 or not x.ndim == y.ndim == target.ndim + 1:
        raise ShapeError(
            "cosine_embedding_loss: expected inputs [N, D] and a target [N], or [D] and [], but "
            f"got {list(x.shape)}, {list(y.shape)} and {list(target.shape)}."
        )
    cosine = (x * y).sum(-1) / (((x * x).sum(-1) + 1e-12) * ((y * y).sum(-1) + 1e-12)).sqrt()
    return where(target == 1, 1 - cosine, where(target == -1, (cosine - margin).clamp(min=0), 0))


@function(autocast="widen")
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`1 - cos` of two rows where the target is 1, and `max(0, cos - margin)` where it is -1."""
    require_tensors("cosine_embedding_loss", input2=input2, target=target)
    reduction = reduction_from(size_average, reduce, reduction)
    operands = input1, input2, None, target, operand(margin)
    return _cosine_embedding_loss(*operands, reduction=reduction)


def _triplet(
    distance: Callable[[Tensor, Tensor], Tensor],
    triplet: tuple[Tensor, Tensor, Tensor],
    margin: float | Tensor,
    swap: bool,
) -> Tensor:
    anchor, positive, negative = triplet
    _require_one_rank("triplet_margin_loss", anchor=anchor, positive=positive, negative=negative)
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = far.minimum(distance(positive, negative))
    return (margin + near - far).clamp(min=0)


def _require_margin(margin: float) -> None:
    if not margin > 0:
        raise ValueError(f"triplet_margin_loss: expected a positive margin, but got {margin}.")


@as_loss
def _triplet_margin_loss(
    x: Tensor, y: Tensor, z: Tensor, margin: Tensor, eps: Tensor, *, p: float, swap: bool
) -> Tensor:
    return _triplet(lambda a, b: pairwise_distance(a, b, p, eps), (x, y, z), margin, swap)  # type: ignore[arg-type]


@function(autocast="widen")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`, by `pairwise_distance`.

    With `swap`, the negative's distance is from the nearer of the other two.
    """
    require_tensors("triplet_margin_loss", positive=positive, negative=negative)
    _require_margin(margin)
    reduction = reduction_from(size_average, reduce, reduction)
    operands = anchor, positive, None, negative, operand(margin), operand(eps)
    return _triplet_margin_loss(*operands, reduction=reduction, p=float(p), swap=bool(swap))


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_loss` with any function as the distance."""
    _require_margin(margin)
    distance = pairwise_distance if distance_function is None else distance_function
    losses = _triplet(distance, (anchor, positive, negative), margin, swap)
    return reduced("triplet_margin_with_distance_loss", losses, reduction)


def _rows(name: str, x: Tensor) -> Tensor:
    """Scores as (N, C)."""
    require_floating(name, input=x)
    require_rank(name, x, 0, 1, 2)
    return widened(x if x.ndim == 2 else x.reshape(1, x.numel()))


@composite()
def _multi_margin_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, margin: Tensor, *, p: int, reduction: str
) -> Tensor:
    name = "multi_margin_loss"
    scores = _rows(name, x)
    count, classes = scores.shape
    require_integers(name, "class indices", target)
    require_shape(name, (count,), target=target if target.ndim else target[None])
    require_shape(name, (classes,), weight=weight)
    index = target.long().reshape(count, 1)
    check_range(scores._shape, [index], Sites((1,), name, wraps=False))
    short = (margin.to(scores.dtype) - gather(scores, index, axis=1) + scores).relu()
    losses = where(arange(classes, device=x.device) == index, 0, short**p).mean(1)
    if weight is not None:
        losses = losses * gather(weight.to(scores.dtype), index[:, 0], axis=0)
    return reduced(name, losses.reshape(target.shape), reduction).to(x.dtype)


@function(autocast="widen")
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin - x[target] + x[i]) ** p`, summed over the other classes `i`, over C."""
    require_tensors("multi_margin_loss", target=target)
    require_choice("multi_margin_loss", "p", p, (1, 2))
    reduction = reduction_from(size_average, reduce, reduction)
    return _multi_margin_loss(input, target, weight, operand(margin), p=p, reduction=reduction)


@composite()
def _multilabel_margin_loss(x: Tensor, target: Tensor, *, reduction: str) -> Tensor:
    name = "multilabel_margin_loss"
    scores = _rows(name, x)
    require_integers(name, "class indices", target)
    require_shape(name, x.shape, target=target.reshape(()) if x.numel() == 1 > x.ndim else target)
    index = target.long().reshape(scores.shape)
    check_range(scores._shape, [where(index == -1, 0, index)], Sites((1,), name, wraps=False))
    listed = (index < 0).cumsum(1) == 0
    times = scores.new_zeros(scores.shape).scatter_add(1, index.clamp(min=0), listed.to(scores))
    short = (1 - scores.unsqueeze(2) + scores.unsqueeze(1)).relu()
    counted = (times > 0).unsqueeze(2) & (times == 0).unsqueeze(1)
    losses = (where(counted, short, 0).sum(2) * times).mean(1)
    return reduced(name, losses.reshape(x.shape[:-1]), reduction).to(x.dtype)


@function(autocast="widen")
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, 1 - x[j] + x[i])`, summed over the right classes `j` and the wrong `i`, over C.

    `target` has the shape of `input`. Each row lists the right classes, up to its first -1.
    """
    require_tensors("multilabel_margin_loss", target=target)
    reduction = reduction_from(size_average, reduce, reduction)
    return _multilabel_margin_loss(input, target, reduction=reduction)
