"""Check derivative rules against finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.autograd.differentiate import grad
from treadle.autograd.functional import blocks_of
from treadle.autograd.grad_mode import enable_grad
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float64
from treadle.ops.complex import as_pairs
from treadle.ops.creation import tensor


class GradcheckError(RuntimeError):
    """A derivative rule disagrees with finite differences."""


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Whether the Jacobian of `func(*inputs)` is close to `(f(x + eps) - f(x - eps)) / (2 eps)`.

    It is checked for each input that needs a gradient, and those should be float64. `fast_mode`
    is a hint about speed, without effect.
    """
    inputs = _as_tuple(inputs)
    variables = _variables(inputs)
    if not variables:
        raise ValueError("gradcheck: expected at least one input that requires grad, but got none.")
    if any(x.dtype.to_real() is not float64 for x in variables.values()):
        warnings.warn("gradcheck: an input is not float64, so this may well fail.", stacklevel=3)

    def outputs() -> dict[int, Tensor]:
        numbered = enumerate(_as_tuple(func(*inputs)))
        return {i: as_pairs(y) for i, y in numbered if isinstance(y, Tensor) and y.dtype.is_inexact}

    rules = {i: blocks_of(y, list(variables.values())) for i, y in outputs().items()}
    for column, (j, x) in enumerate(variables.items()):
        for i, numerical in _differences(outputs, x, eps).items():
            block = rules[i][column]
            analytical = np.zeros_like(numerical) if block is None else _values(block)
            analytical = analytical.reshape(numerical.shape)
            if np.allclose(analytical, numerical, rtol=rtol, atol=atol):
                continue
            if not raise_exception:
                return False
            raise GradcheckError(
                f"Jacobian mismatch for output {i} with respect to input {j}.\n"
                f"numerical:\n{numerical}\nanalytical:\n{analytical}"
            )
    return True


@enable_grad()
def gradgradcheck(
    func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any
) -> bool:
    """`gradcheck` of the gradient of `func`, for its inputs and for `grad_outputs`."""
    inputs = _as_tuple(inputs)
    count = len(inputs)

    def outputs(*args: Any) -> list[Tensor]:
        return list(_variables(_as_tuple(func(*args))).values())

    def gradient(*args: Any) -> tuple[Tensor, ...]:
        xs = list(_variables(args[:count]).values())
        ys = outputs(*args[:count])
        return grad(ys, xs, args[count:], create_graph=True, materialize_grads=True)

    if grad_outputs is None:
        random = np.random.default_rng(0)
        grad_outputs = [
            tensor(random.uniform(-1, 1, y.shape)).to(y).requires_grad_() for y in outputs(*inputs)
        ]
    return gradcheck(gradient, (*inputs, *_as_tuple(grad_outputs)), **options)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _variables(values: Sequence[Any]) -> dict[int, Tensor]:
    return {i: x for i, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad}


def _values(x: Tensor) -> NDArray[np.float64]:
    return np.array(as_pairs(x.detach()).cpu().double().numpy()).reshape(-1)


def _differences(
    outputs: Callable[[], dict[int, Tensor]], x: Tensor, eps: float
) -> dict[int, NDArray[np.float64]]:
    """For each output, its Jacobian as a matrix. `x` moves in place: a closure may hold it too."""
    data = as_pairs(x.detach())
    matrices = {i: np.empty((y.numel(), data.numel())) for i, y in outputs().items()}
    for column, index in enumerate(np.ndindex(*data.shape)):
        centre = data[index].item()
        try:
            data[index] = centre + eps
            above = {i: _values(y) for i, y in outputs().items()}
            data[index] = centre - eps
            for i, y in outputs().items():
                matrices[i][:, column] = (above[i] - _values(y)) / (2 * eps)
        finally:
            data[index] = centre
    return matrices
