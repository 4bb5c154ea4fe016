"""Maps that are made of others, or that only rearrange."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle.core.tensor import Size, Tensor
from treadle.distributions import constraints
from treadle.distributions.distribution import sum_last
from treadle.distributions.transforms.base import Transform
from treadle.ir.types import ShapeError
from treadle.ops.joining import cat, stack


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
        return (
            isinstance(other, ComposeTransform)
            and self.event_dim == other.event_dim
            and self.parts == other.parts
        )

    def __repr__(self) -> str:
        return f"ComposeTransform({self.parts})"


def _growth(transform: Transform) -> int:
    """How many dimensions `transform` adds to an event."""
    return transform.codomain.event_dim - transform.domain.event_dim


identity_transform = ComposeTransform([])


class IndependentTransform(ComposeTransform):
    """`base_transform`, with `reinterpreted_batch_ndims` more dimensions in each event."""

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__([base_transform], cache_size)
        (self.base_transform,), self.reinterpreted_batch_ndims = (
            self.parts,
            reinterpreted_batch_ndims,
        )
        self.domain = constraints.independent(self.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(self.codomain, reinterpreted_batch_ndims)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return IndependentTransform(
            self.base_transform.with_cache(cache_size), self.reinterpreted_batch_ndims
        )


class ReshapeTransform(Transform):
    """Gives the last dimensions, `in_shape`, the shape `out_shape`."""

    bijective = True

    def __init__(
        self, in_shape: Sequence[int], out_shape: Sequence[int], cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if self.in_shape.numel() != self.out_shape.numel():
            raise ShapeError(f"ReshapeTransform: {list(in_shape)} does not fit {list(out_shape)}.")
        self.domain = constraints.independent(constraints.real, len(in_shape))
        self.codomain = constraints.independent(constraints.real, len(out_shape))

    @staticmethod
    def _batch(shape: Sequence[int], event: Size) -> tuple[int, ...]:
        kept = len(shape) - len(event)
        if kept < 0 or tuple(shape[kept:]) != event:
            raise ShapeError(
                f"ReshapeTransform: expected events of {list(event)}, but got {list(shape)}."
            )
        return tuple(shape[:kept])

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(self._batch(x.shape, self.in_shape))

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return Size(self._batch(shape, self.in_shape) + self.out_shape)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return Size(self._batch(shape, self.out_shape) + self.in_shape)


class _SideBySide(Transform):
    """Each of `transforms` maps its own piece along `dim`."""

    domain: constraints.cat | constraints.stack
    _join: Callable[[list[Tensor], int], Tensor]

    def __init__(self, tseq: Iterable[Transform], dim: int, cache_size: int) -> None:
        super().__init__(cache_size)
        self.transforms, self.dim = list(tseq), dim
        self.bijective = all(part.bijective for part in self.transforms)

    def _each(self, *tensors: Tensor) -> Iterable[Any]:
        return zip(self.transforms, *map(self.domain.pieces, tensors), strict=True)

    def _call(self, x: Tensor) -> Tensor:
        return self._join([part(piece) for part, piece in self._each(x)], self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._join([part.inv(piece) for part, piece in self._each(y)], self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        dim, rank = self.dim % x.ndim, self.event_dim
        # A piece of a stack lacks `dim`.
        lacking = isinstance(self.domain, constraints.stack) and dim >= x.ndim - rank
        logs = [
            sum_last(part.log_abs_det_jacobian(*pair), rank - lacking - part.event_dim)
            for part, *pair in self._each(x, y)
        ]
        return self._join(logs, dim) if dim < x.ndim - rank else stack(logs).sum(0)


class CatTransform(_SideBySide):
    """Each of `tseq` maps one of `lengths` places along `dim`, by default one."""

    _join = staticmethod(cat)

    def __init__(
        self,
        tseq: Iterable[Transform],
        dim: int = 0,
        lengths: Sequence[int] | None = None,
        cache_size: int = 0,
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        self.domain = constraints.cat([part.domain for part in self.transforms], dim, lengths)
        self.codomain = constraints.cat([part.codomain for part in self.transforms], dim, lengths)
        self.lengths = self.domain.lengths


class StackTransform(_SideBySide):
    """Each of `tseq` maps one of the slices along `dim`."""

    _join = staticmethod(stack)

    def __init__(self, tseq: Iterable[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(tseq, dim, cache_size)
        self.domain = constraints.stack([part.domain for part in self.transforms], dim)
        self.codomain = constraints.stack([part.codomain for part in self.transforms], dim)
