"""Helpers for writing a distribution, under PyTorch's names."""

from __future__ import annotations

from treadle.core.tensor import Tensor
from treadle.distributions.distribution import broadcast_all
from treadle.distributions.distribution import unless_given as lazy_property
from treadle.ir.dtypes import int64
from treadle.ir.types import ShapeError
from treadle.ops.joining import cat
from treadle.ops.limits import finfo
from treadle.ops.triangles import tril_indices

__all__ = [
    "broadcast_all",
    "clamp_probs",
    "lazy_property",
    "logits_to_probs",
    "probs_to_logits",
    "tril_matrix_to_vec",
    "vec_to_tril_matrix",
]


def clamp_probs(probs: Tensor) -> Tensor:
    """Probabilities whose logarithms, and those of their complements, are finite."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The sigmoid, or the softmax over the last dimension."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The finite log odds, or the finite logarithms."""
    probs = clamp_probs(probs)
    return probs.log() - (-probs).log1p() if is_binary else probs.log()


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """The elements on and below the diagonal `diag`, row by row."""
    rows, columns = tril_indices(mat.shape[-2], mat.shape[-1], diag, device=mat.device)
    return mat[..., rows, columns]


def triangle_side(count: int, diag: int) -> int:
    """The size of the square that has `count` elements on and below its diagonal `diag <= 0`."""
    rows = int((2 * count) ** 0.5)
    if diag > 0 or rows * (rows + 1) != 2 * count:
        raise ShapeError(f"Expected as many numbers as fill a triangle, but got {count}.")
    return rows - diag


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The inverse of `tril_matrix_to_vec`, with zeros above."""
    side = triangle_side(vec.shape[-1], diag)
    inside = vec.new_ones((side, side), dtype=int64).tril(diag)
    places = inside.flatten().cumsum(0).view(side, side) * inside
    return cat([vec.new_zeros((*vec.shape[:-1], 1)), vec], -1)[..., places]
