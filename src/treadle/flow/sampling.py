"""Generate samples by integrating a learned velocity from t = 0 to t = 1."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType

from treadle.autograd import no_grad
from treadle.capturing import capture
from treadle.core.tensor import Tensor
from treadle.flow.arguments import as_count, check_batch
from treadle.ir.dtypes import DType
from treadle.ir.types import ShapeError
from treadle.ops.arguments import check_tensors
from treadle.ops.promotion import widened

type Velocity = Callable[[Tensor, Tensor], Tensor]

#: Runge-Kutta methods whose every stage follows the slope of the one before. For each stage: how
#: far into the step it looks, and its weight in the result.
_STAGES = {
    "euler": ((0, 1),),
    "midpoint": ((0, 0), (1 / 2, 1)),
    "rk4": ((0, 1 / 6), (1 / 2, 1 / 3), (1 / 2, 1 / 3), (1, 1 / 6)),
}


@capture
def _step(model: Velocity, x: Tensor, t: float, h: float, method: str, dtype: DType) -> Tensor:
    result, slope = x, None
    for reach, weight in _STAGES[method]:
        point = x if slope is None else x + reach * h * slope
        slope = _velocity(model, point.to(dtype), x.new_zeros(x.shape[0]) + (t + reach * h))
        if weight:
            result = result + weight * h * slope
    return result


def _velocity(model: Velocity, x: Tensor, t: Tensor) -> Tensor:
    velocity = model(x, t)
    check_tensors("sample: the model's result", velocity)
    if velocity.shape != x.shape:
        raise ShapeError(
            f"sample: expected the model to return a velocity of the shape {list(x.shape)}, but "
            f"got {list(velocity.shape)}."
        )
    return velocity.to(t.dtype)


def sample(model: Velocity, noise: Tensor, steps: int = 50, method: str = "euler") -> Tensor:
    """Solve `dx/dt = model(x, t)` from `noise [B, ...]` in equal steps, without gradients.

    The model gets `t` as `[B]`, in float32 at least. `method` is "euler", "midpoint" or "rk4",
    which call it once, twice and four times a step. One step is captured, and serves any number
    of steps.
    """
    if not callable(model):
        raise TypeError(f"sample: expected a model to call with (x, t), but got {model!r}.")
    check_batch("sample", noise)
    steps = as_count("sample", "steps", steps)
    if method not in list(_STAGES):
        raise ValueError(f"sample: expected a method in {list(_STAGES)}, but got {method!r}.")
    if isinstance(model, MethodType):
        model = functools.partial(model)  # Its attributes are its function's, which never goes.
    step = _step.__get__(model)  # As a method of the model, its recordings go when the model goes.
    with no_grad():
        x = widened(noise.detach())  # Small steps would vanish in a 16-bit sum.
        for i in range(steps):
            x = step(x, i / steps, 1 / steps, method, noise.dtype)
        return x.to(noise.dtype)
