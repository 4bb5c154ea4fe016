"""Automatic differentiation: gradients of any order, of real and of traced tensors."""

from typing import TYPE_CHECKING

from treadle.autograd import function, functional
from treadle.autograd.anomaly import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from treadle.autograd.balanced import checkpointing
from treadle.autograd.differentiate import Gradients, backward, grad, gradients
from treadle.autograd.function import Function
from treadle.autograd.grad_mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from treadle.autograd.numerical import GradcheckError, gradcheck, gradgradcheck
from treadle.core.missing import lacking as _lacking

__all__ = [
    "Function",
    "GradcheckError",
    "Gradients",
    "backward",
    "checkpointing",
    "detect_anomaly",
    "enable_grad",
    "function",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "gradients",
    "inference_mode",
    "is_anomaly_enabled",
    "is_grad_enabled",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]

if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
