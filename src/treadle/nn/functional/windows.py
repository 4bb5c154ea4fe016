"""The arguments that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.core.tensor import Tensor
from treadle.ir.types import Shape, ShapeError
from treadle.nn.functional.common import require_rank, require_tensors
from treadle.ops.arguments import as_ints

#: One number for all spatial dimensions, or one for each.
type Sizes = int | Sequence[int]
#: All of `Windows` but the size, which as a parameter would tie a program to it.
type Sliding = tuple[Any, ...]


def per_axis(operation: str, name: str, sizes: Sizes, spatial: int, least: int = 1) -> Shape:
    """`sizes` as one integer, of `least` or more, for each of the `spatial` dimensions."""
    values = as_ints(operation, (sizes,))
    if len(values) not in (1, spatial) or any(n < least for n in values):
        count = "an integer" if spatial == 1 else f"one or {spatial} integers"
        raise ShapeError(
            f"{operation}: expected {name} to be {count} of at least {least}, but got {sizes}."
        )
    return values * (spatial // len(values))


def batched(operation: str, x: Tensor, spatial: int) -> Tensor:
    """`x` as (N, C, ...), which it may be without N."""
    require_tensors(operation, input=x)
    require_rank(operation, x, spatial + 1, spatial + 2)
    if 0 in x._shape[-spatial:]:
        raise ShapeError(
            f"{operation}: expected spatial dimensions that are not empty, but got shape "
            f"{list(x._shape)}."
        )
    return x if len(x._shape) == spatial + 2 else x.unsqueeze(0)


def batched_like(input: Tensor, out: Tensor) -> Tensor:
    """Undo `batched`."""
    return out if len(out._shape) == len(input._shape) else out.squeeze(0)
