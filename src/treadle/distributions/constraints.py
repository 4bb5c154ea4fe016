"""The sets that parameters and samples must lie in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, final

from treadle import linalg
from treadle.core.missing import lacking as _lacking
from treadle.core.tensor import Tensor
from treadle.ir.primitives import control
from treadle.ops import joining
from treadle.ops.elementwise import where
from treadle.ops.limits import finfo

__all__ = [
    "Constraint",
    "MixtureSameFamilyConstraint",
    "boolean",
    "cat",
    "corr_cholesky",
    "dependent",
    "dependent_property",
    "greater_than",
    "greater_than_eq",
    "half_open_interval",
    "independent",
    "integer_interval",
    "interval",
    "is_dependent",
    "less_than",
    "lower_cholesky",
    "lower_triangular",
    "multinomial",
    "nonnegative",
    "nonnegative_integer",
    "one_hot",
    "positive",
    "positive_definite",
    "positive_integer",
    "positive_semidefinite",
    "real",
    "real_vector",
    "simplex",
    "square",
    "stack",
    "symmetric",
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
    if 0 in value.shape or is_dependent(constraint):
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


def _is_whole(x: Tensor, inside: Tensor) -> Tensor:
    return inside & (x % 1 == 0) if x.dtype.is_floating_point else inside


def _is_count(x: Tensor, least: int) -> Tensor:
    return _is_whole(x, x >= least)


def _is_positive_probability(x: Tensor) -> Tensor:
    return (x > 0) & (x <= 1)


def _is_one_hot(x: Tensor) -> Tensor:
    return ((x == 0) | (x == 1)).all(-1) & (x.sum(-1) == 1)


def _is_simplex(x: Tensor) -> Tensor:
    # Rounding alone may move the sum of 16-bit probabilities by one unit of their last place.
    tolerance = 1e-2 if x.dtype.itemsize == 2 else 1e-6
    return (x >= 0).all(-1) & ((x.sum(-1) - 1).abs() < tolerance)


def _is_square(x: Tensor) -> Tensor:
    return x.new_full(x.shape[:-2], x.shape[-2] == x.shape[-1]).bool()


def _is_lower(x: Tensor) -> Tensor:
    return (x.tril() == x).all((-2, -1))


def _is_cholesky_factor(x: Tensor) -> Tensor:
    return _is_lower(x) & (x.diagonal(0, -2, -1) > 0).all(-1)


def _is_correlation_factor(x: Tensor) -> Tensor:
    tolerance = 10 * x.shape[-1] * finfo(x.dtype).eps
    return _is_cholesky_factor(x) & ((x.square().sum(-1).sqrt() - 1).abs() <= tolerance).all(-1)


def _is_symmetric(x: Tensor) -> Tensor:
    if x.shape[-2] != x.shape[-1]:
        return _is_square(x)
    return ((x - x.mT).abs() <= 1e-6 + 1e-5 * x.abs()).all((-2, -1))


def _is_positive_definite(x: Tensor) -> Tensor:
    # With ones on the diagonal, variances of very different sizes cost no accuracy.
    scale = x.diagonal(0, -2, -1).rsqrt()
    scaled = x * scale.unsqueeze(-1) * scale.unsqueeze(-2)
    eigenvalues, _ = linalg.eigh(where(scaled.isfinite(), scaled, 0))
    return _is_symmetric(x) & (eigenvalues > 0).all(-1)


def _is_positive_semidefinite(x: Tensor) -> Tensor:
    eigenvalues = linalg.eigvalsh(where(x.isfinite(), x, 0))
    rounding = x.shape[-1] * finfo(x.dtype).eps * eigenvalues[..., -1:]
    return _is_symmetric(x) & (eigenvalues >= -rounding).all(-1)


def _spelled(bound: Any, name: str) -> str:
    """A bound for a message. That of a tensor cannot be read while it is recorded."""
    return f"its {name} bound" if isinstance(bound, Tensor) else str(bound)


class greater_than(Constraint):
    """The bound is not included."""

    def __init__(self, lower_bound: Any) -> None:
        self.lower_bound = lower_bound

    def check(self, value: Tensor) -> Tensor:
        return value > self.lower_bound

    def __repr__(self) -> str:
        return f"above {_spelled(self.lower_bound, 'lower')}"


class greater_than_eq(greater_than):
    """The bound is included."""

    def check(self, value: Tensor) -> Tensor:
        return value >= self.lower_bound

    def __repr__(self) -> str:
        return f"at least {_spelled(self.lower_bound, 'lower')}"


class less_than(Constraint):
    """The bound is not included."""

    def __init__(self, upper_bound: Any) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return value < self.upper_bound

    def __repr__(self) -> str:
        return f"below {_spelled(self.upper_bound, 'upper')}"


class interval(Constraint):
    """Both bounds are included."""

    _description = "from {} to {}"

    def __init__(self, lower_bound: Any, upper_bound: Any) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound)

    def __repr__(self) -> str:
        bounds = _spelled(self.lower_bound, "lower"), _spelled(self.upper_bound, "upper")
        return self._description.format(*bounds)


class half_open_interval(interval):
    """The upper bound is not included."""

    _description = "at least {} and below {}"

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value < self.upper_bound)


class integer_interval(interval):
    """Both bounds are included."""

    _description = "whole and from {} to {}"
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return _is_whole(value, super().check(value))


class multinomial(Constraint):
    """Counts that sum to at most `upper_bound`."""

    is_discrete, event_dim = True, 1

    def __init__(self, upper_bound: int) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)

    def __repr__(self) -> str:
        return f"non-negative with a sum of at most {self.upper_bound}"


class MixtureSameFamilyConstraint(Constraint):
    """What all components of a mixture allow."""

    def __init__(self, base_constraint: Constraint) -> None:
        self.base_constraint = base_constraint
        self.event_dim, self.is_discrete = base_constraint.event_dim, base_constraint.is_discrete

    def check(self, value: Tensor) -> Tensor:
        return self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).all(-1)

    def __repr__(self) -> str:
        return repr(self.base_constraint)


class _SideBySide(Constraint):
    def __init__(self, cseq: Iterable[Constraint], dim: int = 0) -> None:
        self.cseq, self.dim = list(cseq), dim
        self.is_discrete = any(part.is_discrete for part in self.cseq)
        self.event_dim = max(part.event_dim for part in self.cseq)

    def _checks(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        return [part.check(piece) for part, piece in zip(self.cseq, pieces, strict=True)]

    def __repr__(self) -> str:
        return f"{self.cseq} along dimension {self.dim}"


class cat(_SideBySide):
    """Each of `cseq` holds for one of `lengths` places along `dim`, by default one."""

    def __init__(
        self, cseq: Iterable[Constraint], dim: int = 0, lengths: Sequence[int] | None = None
    ) -> None:
        super().__init__(cseq, dim)
        self.lengths = [1] * len(self.cseq) if lengths is None else list(lengths)

    def pieces(self, value: Tensor) -> Sequence[Tensor]:
        """The part of `value` for each constraint."""
        return value.split(self.lengths, self.dim)

    def check(self, value: Tensor) -> Tensor:
        return joining.cat(self._checks(self.pieces(value)), self.dim)


class stack(_SideBySide):
    """Each of `cseq` holds for one of the slices along `dim`."""

    def pieces(self, value: Tensor) -> Sequence[Tensor]:
        """The part of `value` for each constraint."""
        return value.unbind(self.dim)

    def check(self, value: Tensor) -> Tensor:
        return joining.stack(self._checks(self.pieces(value)), self.dim)


class _Dependent(Constraint):
    """Stands for a set that depends on other parameters. It is not checked."""

    def __init__(self, *, is_discrete: bool = False, event_dim: int = 0) -> None:
        self.is_discrete, self.event_dim = is_discrete, event_dim

    def __call__(self, **traits: Any) -> Any:
        return _Dependent(**traits)


def is_dependent(constraint: object) -> bool:
    """Whether it is `dependent`, or a `dependent_property` that was read from its class."""
    return isinstance(constraint, _Dependent | property)


def dependent_property(fn: Callable[[Any], Constraint] | None = None, **traits: Any) -> Any:
    """`property`, for a support that depends on the parameters."""
    return property if fn is None else property(fn)


def over_events(constraint: Constraint, event_dim: int) -> Constraint:
    """`constraint` on events that span `event_dim` dimensions."""
    extra = event_dim - constraint.event_dim
    return _Independent(constraint, extra) if extra else constraint


independent = _Independent
dependent = _Dependent()
real = _Described("a number", _is_real)
real_vector = independent(real, 1)
positive = greater_than(0)
nonnegative = greater_than_eq(0)
nonnegative_integer = _Described("whole and at least 0", _is_count, 0, is_discrete=True)
positive_integer = _Described("whole and at least 1", _is_count, 1, is_discrete=True)
positive_probability = _Described("above 0 and at most 1", _is_positive_probability)
one_hot = _Described("one-hot", _is_one_hot, event_dim=1, is_discrete=True)
square = _Described("square", _is_square, event_dim=2)
symmetric = _Described("symmetric", _is_symmetric, event_dim=2)
lower_triangular = _Described("lower triangular", _is_lower, event_dim=2)
corr_cholesky = _Described(
    "a Cholesky factor with rows of length 1", _is_correlation_factor, event_dim=2
)
positive_semidefinite = _Described(
    "symmetric and positive semidefinite", _is_positive_semidefinite, event_dim=2
)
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
