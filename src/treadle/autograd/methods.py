"""The methods of `Tensor` that belong to autodiff."""

from __future__ import annotations

from treadle.autograd.differentiate import Tensors
from treadle.autograd.differentiate import backward as backward_from
from treadle.core.tensor import Tensor


def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
    *,
    grad_tensor: Tensor | None = None,
) -> None:
    """`autograd.backward` from this tensor. `grad_tensor` is another name for `gradient`."""
    if gradient is not None and grad_tensor is not None:
        raise ValueError("backward: expected gradient or grad_tensor, but got both.")
    seed = grad_tensor if gradient is None else gradient
    backward_from(self, (seed,), retain_graph, create_graph, inputs)


Tensor.backward = backward  # type: ignore[attr-defined]
