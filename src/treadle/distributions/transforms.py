"""Invertible maps that know how much they stretch space."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, final

from treadle.core.missing import lacking as _lacking
from treadle.core.tensor import Size, Tensor
from treadle.distributions import constraints
from treadle.distributions.constraints import Constraint
from treadle.distributions.distribution import broadcast_all, sum_last
from treadle.ir.types import broadcast_shapes
from treadle.nn.functional import logsigmoid
from treadle.ops.limits import finfo


class Transform:
    """`y = transform(x)` and `x = transform.inv(y)`.

    A subclass defines `_call`, `_inverse`, `log_abs_det_jacobian`, `domain` and `codomain`. With
    `cache_size=1` it remembers the last pair, so the inverse of a saturated `y` is still exact.
    """

    bijective = False
    domain: Constraint
    codomain: Constraint

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"Transform: expected a cache_size of 0 or 1, but got {cache_size}.")
        self._cache_size = cache_size
        self._last: tuple[Any, Any] = (None, None)

    def __call__(self, x: Tensor) -> Tensor:
        return self._last[1] if x is self._last[0] else self._remembered(x, self._call(x))[1]

    def _inv_call(self, y: Tensor) -> Tensor:
        return self._last[0] if y is self._last[1] else self._remembered(self._inverse(y), y)[0]

    def _remembered(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self._cache_size:
            self._last = (x, y)
        return x, y

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define _call.")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define _inverse.")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """`log |det dy/dx|`, for each event."""
        raise NotImplementedError(f"{type(self).__name__} must define log_abs_det_jacobian.")

    @property
    def inv(self) -> Transform:
        """The inverse, as a transform."""
        return _Inverse(self)

    @property
    def sign(self) -> Any:
        """1 where the map rises and -1 where it falls."""
        raise NotImplementedError(f"{type(self).__name__} has no sign.")

    @property
    def event_dim(self) -> int:
        """How many of the last dimensions it maps as one."""
        return self.domain.event_dim

    def with_cache(self, cache_size: int = 1) -> Transform:
        """A copy with this `cache_size`."""
        twin = copy.copy(self)
        Transform.__init__(twin, cache_size)
        return twin

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        """The shape of `y` for an `x` of `shape`."""
        return shape

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        """The shape of `x` for a `y` of `shape`."""
        return shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@final
class _Inverse(Transform):
    def __init__(self, forward: Transform) -> None:
        super().__init__()
        self._forward = forward
        self.bijective = forward.bijective
        self.domain, self.codomain = forward.codomain, forward.domain

    def _call(self, x: Tensor) -> Tensor:
        return self._forward._inv_call(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._forward(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._forward.log_abs_det_jacobian(y, x)

    @property
    def inv(self) -> Transform:
        return self._forward

    @property
    def sign(self) -> Any:
        return self._forward.sign

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self._forward.inverse_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self._forward.forward_shape(shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Inverse) and self._forward == other._forward


class _Rising(Transform):
    """An increasing function of each real number, without parameters."""

    bijective = True
    domain = constraints.real
    sign = 1

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)


class ExpTransform(_Rising):
    """`y = exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Rising):
    """`y = 1 / (1 + exp(-x))`, kept off 0 and 1 so that the inverse is finite."""

    codomain = constraints.unit_interval

    @staticmethod
    def _inside(y: Tensor) -> Tensor:
        limits = finfo(y.dtype)
        return y.clamp(limits.tiny, 1 - limits.eps)

    def _call(self, x: Tensor) -> Tensor:
        return self._inside(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        y = self._inside(y)
        return y.log() - (-y).log1p()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)


class TanhTransform(_Rising):
    """`y = tanh(x)`. Use `cache_size=1` where `y` may round to 1."""

    codomain = constraints.interval(-1, 1)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        # 1 - tanh(x)^2 = 4 sigmoid(2x)^2 exp(-2x), whose logarithm does not overflow.
        return 2 * (math.log(2) + logsigmoid(2 * x) - x)


class AffineTransform(Transform):
    """`y = loc + scale * x`, on events that span the last `event_dim` dimensions."""

    bijective = True

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, event_dim: int = 0, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = constraints.independent(constraints.real, event_dim)

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        _, scale = broadcast_all(x, self.scale)
        return sum_last(scale.abs().log(), self.event_dim)

    @property
    def sign(self) -> Any:
        return self.scale.sign() if isinstance(self.scale, Tensor) else math.copysign(1, self.scale)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        own = (getattr(x, "shape", ()) for x in (self.loc, self.scale))
        return Size(broadcast_shapes("AffineTransform", tuple(shape), *own))

    inverse_shape = forward_shape

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, AffineTransform)
            and self.event_dim == other.event_dim
            and _same(self.loc, other.loc)
            and _same(self.scale, other.scale)
        )


def _same(a: Tensor | float, b: Tensor | float) -> bool:
    equal: Any = a is b or a == b  # no values are read for a shared one, so it can be captured
    return bool(equal.all() if isinstance(equal, Tensor) else equal)


class ComposeTransform(Transform):
    """Each of `parts` in turn. Its events are as large as the largest that a part needs."""

    def __init__(self, parts: Iterable[Transform], cache_size: int = 0) -> None:
        super().__init__()
        self.parts = list(parts)
        if not all(isinstance(part, Transform) for part in self.parts):
            raise ValueError(f"ComposeTransform: expected transforms, but got {self.parts}.")
        if cache_size:
            self.parts = [part.with_cache(cache_size) for part in self.parts]
        self.bijective = all(part.bijective for part in self.parts)
        rank = 0  # of the events that go into the part at hand
        for part in reversed(self.parts):
            rank = max(rank - _growth(part), part.domain.event_dim)
        first = self.parts[0].domain if self.parts else constraints.real
        last = self.parts[-1].codomain if self.parts else constraints.real
        self.domain = constraints.over_events(first, rank)
        self.codomain = constraints.over_events(last, rank + sum(map(_growth, self.parts)))

    def _call(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def _inverse(self, y: Tensor) -> Tensor:
        for part in reversed(self.parts):
            y = part._inv_call(y)
        return y

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        values = [x]
        for part in self.parts[:-1]:
            values.append(part(values[-1]))
        return self.log_stretch([*values, y], self.domain.event_dim)

    def log_stretch(self, values: Sequence[Tensor], event_dim: int) -> Tensor:
        """`log |det dy/dx|` from the values before, between and after the parts.

        The events of the first value span `event_dim` dimensions.
        """
        total = values[0].new_zeros(values[0].shape[: values[0].ndim - event_dim])
        for part, x, y in zip(self.parts, values, values[1:], strict=False):
            stretch = part.log_abs_det_jacobian(x, y)
            total = total + sum_last(stretch, event_dim - part.domain.event_dim)
            event_dim += _growth(part)
        return total

    @property
    def sign(self) -> Any:
        return math.prod(part.sign for part in self.parts)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return ComposeTransform(part.with_cache(cache_size) for part in self.parts)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ComposeTransform) and self.parts == other.parts

    def __repr__(self) -> str:
        return f"ComposeTransform({self.parts})"


def _growth(transform: Transform) -> int:
    """How many dimensions `transform` adds to an event."""
    return transform.codomain.event_dim - transform.domain.event_dim


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
