"""For each constraint, a map from unconstrained numbers into it.

That of `biject_to` is invertible. That of `transform_to` need not be, and is better to optimize.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, final

from treadle.distributions import constraints, transforms
from treadle.distributions.constraints import Constraint
from treadle.distributions.transforms import AffineTransform, ComposeTransform, Transform

type Factory = Callable[[Any], Transform]


@final
class ConstraintRegistry:
    """Call it with a constraint for its transform."""

    def __init__(self) -> None:
        self._factories: dict[Constraint | type, Factory] = {}

    def register(self, constraint: Constraint | type, factory: Factory | None = None) -> Any:
        """Add `factory`, from constraints of this kind to transforms. This can decorate it."""
        if factory is None:
            return lambda factory: self.register(constraint, factory)
        is_own = isinstance(constraint, type | constraints._Described)
        self._factories[constraint if is_own else type(constraint)] = factory
        return factory

    def __call__(self, constraint: Constraint) -> Transform:
        factory = self._factories.get(constraint) or self._factories.get(type(constraint))
        if factory is None:
            raise NotImplementedError(f"There is no transform to what is {constraint}.")
        return factory(constraint)


def _moved(first: Transform, loc: Any, scale: Any) -> Transform:
    is_plain = all(type(x) in (int, float) for x in (loc, scale)) and (loc, scale) == (0, 1)
    return first if is_plain else ComposeTransform([first, AffineTransform(loc, scale)])


def _registry(own: dict[Constraint, Callable[[], Transform]]) -> ConstraintRegistry:
    to, exp = ConstraintRegistry(), transforms.ExpTransform
    to.register(constraints.real, lambda _: transforms.identity_transform)
    to.register(constraints.corr_cholesky, lambda _: transforms.CorrCholeskyTransform())
    for constraint, make in own.items():
        to.register(constraint, lambda _, make=make: make())  # type: ignore[misc]
    for above in constraints.greater_than, constraints.greater_than_eq:
        to.register(above, lambda c: _moved(exp(), c.lower_bound, 1))
    to.register(constraints.less_than, lambda c: _moved(exp(), c.upper_bound, -1))
    for between in constraints.interval, constraints.half_open_interval:
        to.register(
            between,
            lambda c: _moved(
                transforms.SigmoidTransform(), c.lower_bound, c.upper_bound - c.lower_bound
            ),
        )
    to.register(
        constraints.independent,
        lambda c: transforms.IndependentTransform(
            to(c.base_constraint), c.reinterpreted_batch_ndims
        ),
    )
    to.register(
        constraints.cat, lambda c: transforms.CatTransform(map(to, c.cseq), c.dim, c.lengths)
    )
    to.register(constraints.stack, lambda c: transforms.StackTransform(map(to, c.cseq), c.dim))
    return to


biject_to = _registry({constraints.simplex: transforms.StickBreakingTransform})
transform_to = _registry(
    {
        constraints.simplex: transforms.SoftmaxTransform,
        constraints.lower_cholesky: transforms.LowerCholeskyTransform,
        constraints.positive_definite: transforms.PositiveDefiniteTransform,
        constraints.positive_semidefinite: transforms.PositiveDefiniteTransform,
    }
)
