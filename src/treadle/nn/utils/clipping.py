"""Limit the size of gradients, in place."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping

from treadle.capturing.step.rules import averagers_of
from treadle.core.fused import Fused
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.ir.primitives.control import check
from treadle.ops.clipping import clip_factor, total_norm
from treadle.ops.creation import zeros


def _averaged(
    parameters: Tensor | Iterable[Tensor], grads: MutableMapping[Tensor, Tensor] | None = None
) -> list[Tensor]:
    """`parameters` as a list. Among several ranks, their gradients become the mean of all."""
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for averager in averagers_of(listed):
        averager.average(listed, grads)
    return listed


@Fused
def _scale_(grad: Tensor, factor: Tensor) -> None:
    grad.mul_(factor)


def _scale_grads(parameters: Iterable[Tensor], max_norm: float | Tensor, norm: Tensor) -> None:
    with using(grad=False):
        factor = clip_factor(norm, max_norm)
        for p in parameters:
            if (grad := p.grad) is not None:
                _scale_(grad, factor)


def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the elements of `tensors` together."""
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not tensors:
        return zeros(())
    with using(grad=False):
        norm = total_norm(tensors, float(norm_type))
        if error_if_nonfinite:
            message = "The gradients are non-finite: their norm is {}."
            check(~norm.isfinite(), norm, error=RuntimeError, message=message)
    return norm


def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Multiply all gradients by `min(1, max_norm / (total_norm + 1e-6))`."""
    _scale_grads(
        [parameters] if isinstance(parameters, Tensor) else parameters, max_norm, total_norm
    )


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    grads: MutableMapping[Tensor, Tensor] | None = None,
) -> Tensor:
    """Multiply all gradients by `min(1, max_norm / (norm + 1e-6))`, and return their joint norm.

    With `grads` its entries are replaced, and no `.grad` is touched.
    """
    found = {
        p: grad
        for p in _averaged(parameters, grads)
        if (grad := p.grad if grads is None else grads.get(p)) is not None
    }
    norm = get_total_norm(found.values(), norm_type, error_if_nonfinite)
    if grads is None:
        _scale_grads(found, max_norm, norm)
    elif found:
        with using(grad=False):
            factor = clip_factor(norm, max_norm)
            grads.update({p: grad * factor.to(grad.dtype) for p, grad in found.items()})
    return norm


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of each gradient to within `clip_value` of zero."""
    with using(grad=False):
        for p in _averaged(parameters):
            if (grad := p.grad) is not None:
                grad.clamp_(-clip_value, clip_value)
