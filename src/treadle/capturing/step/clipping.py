"""`max_grad_norm`, as captured steps and static programs take it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.core.tensor import Tensor
from treadle.ops.clipping import clip_factor


def as_limit(value: Any) -> float:
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 < float(value) < math.inf):
        raise ValueError(f"max_grad_norm: expected one positive finite number, but got {value!r}.")
    return float(value)


def clipped(
    grads: Mapping[Tensor, Tensor], norm: Tensor, limit: Tensor | float
) -> dict[Tensor, Tensor]:
    """`grads`, whose joint norm is `norm`, scaled down to at most `limit`."""
    factor = clip_factor(norm, limit)
    return {p: (grad * factor).to(grad.dtype) for p, grad in grads.items()}
