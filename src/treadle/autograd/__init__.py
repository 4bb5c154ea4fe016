"""Automatic differentiation: gradients of any order, of real and of traced tensors."""

from treadle.autograd import methods as methods
from treadle.autograd.differentiate import Gradients, backward, grad, gradients
from treadle.autograd.grad_mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)

__all__ = [
    "Gradients",
    "backward",
    "enable_grad",
    "grad",
    "gradients",
    "inference_mode",
    "is_grad_enabled",
    "no_grad",
    "set_grad_enabled",
]
