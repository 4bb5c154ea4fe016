"""Check the operands of a function of matrices, and give them the same stack dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import complex64, complex128, float32, float64
from treadle.ir.types import DTypeError, ShapeError, broadcast_shapes
from treadle.ops.arguments import check_tensors
from treadle.ops.declaration import function

_DTYPES = frozenset({float32, float64, complex64, complex128})


def by_lapack[F: Callable[..., Any]](body: F) -> F:
    """Declare a function that LAPACK computes, which has no 16-bit floats."""
    return function(body, autocast="widen on cpu")


def check_shape(name: str, a: Tensor, *, square: bool) -> None:
    if len(a._shape) < 2 or (square and a._shape[-1] != a._shape[-2]):
        raise ShapeError(
            f"{name}: expected {'square ' * square}matrices, but got shape {list(a._shape)}."
        )


def check_matrices(name: str, a: Tensor, *, square: bool = False) -> None:
    check_tensors(name, a)
    if a.dtype not in _DTYPES:
        raise DTypeError(
            f"{name}: expected float32 or float64, or a complex dtype, but got {a.dtype.name}."
        )
    check_shape(name, a, square=square)


def check_system(
    name: str, a: Tensor, b: Tensor, *, left: bool = True, square: bool = True
) -> None:
    """For the equation `a @ x = b`, or `x @ a = b` unless `left`."""
    check_matrices(name, a, square=square)
    check_tensors(name, b)
    if b.dtype is not a.dtype:
        raise DTypeError(f"{name}: expected one dtype, but got {a.dtype.name} and {b.dtype.name}.")
    axis = -2 if left else -1
    if len(b._shape) < 2 or b._shape[axis] != a._shape[axis]:
        raise ShapeError(
            f"{name}: shapes {list(a._shape)} and {list(b._shape)} do not fit the equation "
            f"{'A @ X' if left else 'X @ A'} = B."
        )


def holds_vectors(a: Tensor, b: Tensor) -> bool:
    """Whether `b` has one dimension, or the shape of `a` without its last."""
    return isinstance(b, Tensor) and (len(b._shape) == 1 or b._shape == a._shape[:-1])


def stacked_alike(name: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if a._shape[:-2] == b._shape[:-2]:
        return a, b
    stack = broadcast_shapes(name, a._shape[:-2], b._shape[:-2])
    return a.expand(*stack, -1, -1), b.expand(*stack, -1, -1)


type Solver = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def solved(name: str, solver: Solver, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """`solver(a, b)`, which gives the solution and its `info`, for stacks that broadcast."""
    if len(a._shape) == 2 < len(b._shape):
        # Side by side, all of the stack shares one factorisation.
        columns = b.movedim(-2, 0)
        x, info = solver(a, columns.flatten(1))
        return x.reshape(columns._shape).movedim(0, -2), info
    return solver(*stacked_alike(name, a, b))


def identity_like(a: Tensor) -> Tensor:
    """One identity matrix with as many rows as `a`."""
    return a.new_ones(a._shape[-2]).diag_embed()
