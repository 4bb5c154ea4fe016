"""Tensors and what happens when an operation is called on them: run, record on the tape, trace."""

# Dispatch installs itself as `Tensor._apply`.
from treadle.core import dispatch as dispatch
