"""The sets that parameters and samples must lie in."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, final

from treadle import linalg
from treadle.core.missing import lacking as _lacking
from treadle.core.tensor import Tensor
from treadle.ir.primitives import control
from treadle.ops.elementwise import where

__all__ = [
    "Constraint",
    "boolean",
    "greater_than",
    "independent",
    "integer_interval",
    "interval",
    "less_than",
    "lower_cholesky",
    "nonnegative",
    "positive",
    "positive_definite",
    "real",
    "real_vector",
    "simplex",
    "unit_interval",
]


class Constraint:
    """A set whose members span the last `event_dim` dimensions. A subclass defines `check`."""

    event_dim = 0
    is_discrete = False

    def check(self, value: Tensor) -> Tensor:
        """Whether each member of the batch `value` is in the set."""
        raise NotImplementedError(f"{type(self).__name__} must define check.")


@final
class _Described(Constraint):
    def __init__(
        self,
        description: str,
        test: Callable[..., Tensor],
        *arguments: Any,
        event_dim: int = 0,
        is_discrete: bool = False,
    ) -> None:
        self._description, self._test, self._arguments = description, test, arguments
        self.event_dim, self.is_discrete = event_dim, is_discrete

    def check(self, value: Tensor) -> Tensor:
        return self._test(value, *self._arguments)

    def __repr__(self) -> str:
        return self._description


@final
class _Independent(Constraint):
    """`base_constraint` for all of the last `reinterpreted_batch_ndims` dimensions together."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint = base_constraint
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete

    def check(self, value: Tensor) -> Tensor:
        inside = self.base_constraint.check(value)
        for _ in range(self.reinterpreted_batch_ndims):
            inside = inside.all(-1)
        return inside

    def __repr__(self) -> str:
        return repr(self.base_constraint)


def require(constraint: Constraint, value: Tensor, owner: str, name: str) -> None:
    """Raise ValueError unless `value` meets `constraint`. Captured code raises when it runs."""
    if 0 in value.shape:
        return
    while isinstance(constraint, _Independent):
        constraint = constraint.base_constraint
    value = value.detach()
    inside = constraint.check(value)
    wanted = str(constraint).replace("{", "{{").replace("}", "}}")
    message = f"{owner}: expected {name} to be {wanted}, but "
    if constraint.event_dim:
        control.check(~inside.all(), error=ValueError, message=message + "it is not.")
    else:
        culprit = where(inside, -math.inf, value).amax()
        control.check(~inside.all(), culprit, error=ValueError, message=message + "it holds {:g}.")


def _is_real(x: Tensor) -> Tensor:
    return ~x.isnan()


def _is_above(x: Tensor, low: Any) -> Tensor:
    return x > low


def _is_below(x: Tensor, high: Any) -> Tensor:
    return x < high


def _is_between(x: Tensor, low: Any, high: Any) -> Tensor:
    return (x >= low) & (x <= high)


def _is_whole_between(x: Tensor, low: Any, high: Any) -> Tensor:
    inside = _is_between(x, low, high)
    return inside & (x.floor() == x) if x.dtype.is_floating_point else inside


def _is_simplex(x: Tensor) -> Tensor:
    # Rounding alone may move the sum of 16-bit probabilities by one unit of their last place.
    tolerance = 1e-2 if x.dtype.itemsize == 2 else 1e-6
    return (x >= 0).all(-1) & ((x.sum(-1) - 1).abs() < tolerance)


def _is_cholesky_factor(x: Tensor) -> Tensor:
    return (x.tril() == x).all((-2, -1)) & (x.diagonal(0, -2, -1) > 0).all(-1)


def _is_positive_definite(x: Tensor) -> Tensor:
    # With ones on the diagonal, variances of very different sizes cost no accuracy.
    scale = x.diagonal(0, -2, -1).rsqrt()
    scaled = x * scale.unsqueeze(-1) * scale.unsqueeze(-2)
    symmetric = ((x - x.mT).abs() <= 1e-6 + 1e-5 * x.abs()).all((-2, -1))
    eigenvalues, _ = linalg.eigh(where(scaled.isfinite(), scaled, 0))
    return symmetric & (eigenvalues > 0).all(-1)


def _spelled(bound: Any, name: str) -> str:
    """A bound for a message. That of a tensor cannot be read while it is recorded."""
    return f"its {name} bound" if isinstance(bound, Tensor) else str(bound)


def greater_than(lower_bound: Any) -> Constraint:
    """The bound is not included."""
    return _Described(f"above {_spelled(lower_bound, 'lower')}", _is_above, lower_bound)


def less_than(upper_bound: Any) -> Constraint:
    """The bound is not included."""
    return _Described(f"below {_spelled(upper_bound, 'upper')}", _is_below, upper_bound)


def interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """Both bounds are included."""
    description = f"from {_spelled(lower_bound, 'lower')} to {_spelled(upper_bound, 'upper')}"
    return _Described(description, _is_between, lower_bound, upper_bound)


def integer_interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    """Both bounds are included."""
    description = f"whole and {interval(lower_bound, upper_bound)}"
    return _Described(description, _is_whole_between, lower_bound, upper_bound, is_discrete=True)


def over_events(constraint: Constraint, event_dim: int) -> Constraint:
    """`constraint` on events that span `event_dim` dimensions."""
    extra = event_dim - constraint.event_dim
    return _Independent(constraint, extra) if extra else constraint


independent = _Independent
real = _Described("a number", _is_real)
real_vector = independent(real, 1)
positive = greater_than(0)
nonnegative = interval(0, math.inf)
unit_interval = interval(0, 1)
boolean = integer_interval(0, 1)
simplex = _Described("non-negative with a sum of 1", _is_simplex, event_dim=1)
lower_cholesky = _Described(
    "lower triangular with a positive diagonal", _is_cholesky_factor, event_dim=2
)
positive_definite = _Described(
    "symmetric and positive definite", _is_positive_definite, event_dim=2
)


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
