"""What the functions of layers share: argument checks, and the dtype that they compute in."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir.rounding import round_up
from treadle.ir.types import DTypeError, Shape, ShapeError


def operand(setting: float | Tensor) -> float | Tensor:
    """A setting as a composite takes it at run time, so that a new value is no new program."""
    # A float goes through as it is, because a trace may be following it as a run-time input.
    return setting if isinstance(setting, Tensor | float) else float(setting)


def applied(function: Callable[[Tensor], Tensor], x: Tensor, inplace: bool) -> Tensor:
    """`function(x)`, written over `x` if `inplace`. The function may save its argument."""
    if not inplace:
        return function(x)
    return x.copy_(function(x.clone() if mode.grad and x.requires_grad else x))


def rounded_up(steps: int) -> int:
    """At most an eighth more, so that batches of many lengths share a few compiled loops."""
    unit = 1 << max(steps.bit_length() - 4, 0)
    return round_up(steps, unit)


def require_tensors(operation: str, **tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{operation}: expected a tensor as {name}, but got {type(x).__name__}."
            )


def require_floating(operation: str, **tensors: Any) -> None:
    require_tensors(operation, **tensors)
    for name, x in tensors.items():
        if not x.dtype.is_floating_point:
            raise DTypeError(f"{operation}: expected a floating {name}, but got {x.dtype.name}.")


def require_integers(operation: str, name: str, x: Tensor) -> None:
    require_tensors(operation, **{name: x})
    if x.dtype.kind not in ("signed", "unsigned"):
        raise DTypeError(
            f"{operation}: expected {name} of an integer dtype, but got {x.dtype.name}. Convert "
            "them with .long()."
        )


def require_dtype_of(operation: str, x: Tensor, **others: Tensor | None) -> None:
    for name, other in others.items():
        if other is not None and other.dtype is not x.dtype:
            raise DTypeError(
                f"{operation}: expected the input and the {name} to have one dtype, but got "
                f"{x.dtype.name} and {other.dtype.name}. Convert one with .to(dtype)."
            )


def require_shape(operation: str, shape: Shape, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and getattr(x, "_shape", None) != shape:
            require_tensors(operation, **{name: x})
            raise ShapeError(
                f"{operation}: expected a {name} of shape {list(shape)}, but got {list(x.shape)}."
            )


def require_rank(operation: str, x: Tensor, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise ShapeError(
            f"{operation}: expected an input with {' or '.join(map(str, ranks))} dimensions, but "
            f"got shape {list(x.shape)}."
        )


def require_choice(operation: str, name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        expected = ", ".join(map(repr, choices))
        raise ValueError(
            f"{operation}: expected {name} to be one of {expected}, but got {value!r}."
        )
