"""The base class of transforms, and their inverses."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, final

from treadle.core.tensor import Tensor
from treadle.distributions.constraints import Constraint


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


class Fixed(Transform):
    """A map without parameters."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)
