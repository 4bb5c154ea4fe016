"""Explicit programs: build a graph once, then feed it arrays and fetch results."""

from treadle.static.backward import append_backward, gradients, strip_grad_suffix
from treadle.static.executor import Executor
from treadle.static.program import Program, data, program_guard
from treadle.static.updates import minimize

__all__ = [
    "Executor",
    "Program",
    "append_backward",
    "data",
    "gradients",
    "minimize",
    "program_guard",
    "strip_grad_suffix",
]
