"""The joint norm of some gradients, and the factor that clips it. The tape sees neither."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from treadle.core.fused import Fused
from treadle.core.scopes import updating
from treadle.core.tensor import Tensor
from treadle.ir.primitives.pointwise import add, maximum, minimum, where
from treadle.ops.complex import as_pairs


def total_norm(grads: Sequence[Tensor], norm_type: float = 2.0) -> Tensor:
    """The norm of the elements of all of `grads` together, in float32 at least."""
    with updating("gradient norm"):
        return _total_norm(*grads, order=norm_type)


@Fused
def _total_norm(*grads: Tensor, order: float) -> Tensor:
    if order == 2:
        grads = tuple(map(as_pairs, grads))
    grads = tuple([grad.abs() if grad.dtype.is_complex else grad for grad in grads])
    dtype = max((grad.dtype.compute for grad in grads), key=lambda dtype: dtype.itemsize)
    parts = [grad.to(dtype) for grad in grads if grad.numel()] or [grads[0].sum().to(dtype)]
    if order == 2:
        return functools.reduce(add, [(x * x).sum() for x in parts]).sqrt()
    if order == math.inf:
        return functools.reduce(maximum, [x.abs().amax() for x in parts])
    if order == -math.inf:
        return functools.reduce(minimum, [x.abs().amin() for x in parts])
    if order == 0:  # as PyTorch has it: how many of the gradients are not all zero
        return functools.reduce(add, [(x != 0).any().to(dtype) for x in parts])
    return functools.reduce(add, [(x.abs() ** order).sum() for x in parts]) ** (1 / order)


@Fused
def clip_factor(norm: Tensor, limit: Tensor) -> Tensor:
    """`min(1, limit / (norm + 1e-6))`, and NaN if the norm is. The limit may be a float."""
    factor = limit.to(norm.dtype) / (norm + 1e-6)
    return where(factor > 1, 1, factor)
