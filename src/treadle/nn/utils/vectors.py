"""All parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.ir.types import ShapeError
from treadle.ops.joining import cat


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The elements of `parameters`, end to end. Gradients flow through it."""
    return cat([p.reshape(-1) for p in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy consecutive parts of `vec` into `parameters`, which keep their own memory."""
    parameters = list(parameters)
    sizes = [p.numel() for p in parameters]
    if vec.shape != (sum(sizes),):
        raise ShapeError(
            f"vector_to_parameters: expected a vector of {sum(sizes)} elements, but got shape "
            f"{list(vec.shape)}."
        )
    with using(grad=False):
        for p, part in zip(parameters, vec.split(sizes), strict=True):
            p.copy_(part.reshape(p.shape))
