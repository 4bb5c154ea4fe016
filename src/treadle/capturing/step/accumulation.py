"""Gather the gradients of several batches for one update."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, final

import numpy as np

from treadle.backends.cpu import CPU
from treadle.capturing.guards.places import Attribute, Item
from treadle.capturing.tracing.recorder import afterwards, guard
from treadle.core.mode import using
from treadle.core.tensor import Tensor, wrap
from treadle.ops.creation import zeros


@final
class Accumulator:
    """The sums of the gradients that `accumulate` has gathered since the last update."""

    #: It makes its own guards.
    _read_when_called = ()

    def __init__(self) -> None:
        #: The parameters that have a sum.
        self.pending: tuple[Tensor, ...] = ()
        self.count = wrap(np.zeros(()), CPU)
        self._sums: dict[Tensor, Tensor] = {}

    def _count(self) -> Tensor:
        guard(Attribute(self, "count"), "the number of accumulated batches")
        return self.count

    def _sum(self, p: Tensor) -> Tensor:
        total, like = self._sums.get(p), (p._shape, p.dtype.compute, p.device)
        if total is None or (total._shape, total.dtype, total.device) != like:
            with using(trace=None):
                total = self._sums[p] = zeros(p._shape, dtype=p.dtype.compute, device=p.device)
        guard(Attribute(self, "_sums"), "the accumulated gradients")
        guard(Item(self._sums, p), "the accumulated gradient")
        return total

    def with_batch(self, grads: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """What the sums of the parameters in `grads` would become."""
        return {p: self._sum(p) + grad for p, grad in grads.items()}

    def keep(self, sums: Mapping[Tensor, Tensor]) -> None:
        """Count one more batch, which has led to `sums`."""
        for p, total in sums.items():
            self._sum(p).copy_(total)
        self._count().add_(1)
        afterwards(functools.partial(self._extend, tuple(sums)))

    def _extend(self, parameters: tuple[Tensor, ...]) -> None:
        self.pending = tuple(dict.fromkeys(self.pending + parameters))

    def average(self, grads: Mapping[Tensor, Tensor]) -> Mapping[Tensor, Tensor]:
        """The mean of `grads` and all that was gathered."""
        guard(Attribute(self, "pending"), "whether gradients were accumulated")
        if not self.pending:
            return grads
        sums = {p: self._sum(p) + grads.get(p, 0) for p in self.pending}
        count = self._count() + 1
        return {p: (x / count.to(x.dtype)).to(p.dtype) for p, x in {**grads, **sums}.items()}

    def clear(self) -> None:
        if not self.pending:
            return
        for p in self.pending:
            self._sums[p].zero_()
        self._count().zero_()
        afterwards(functools.partial(setattr, self, "pending", ()))

    def saved(self, numbers: Mapping[Tensor, int]) -> dict[str, Any] | None:
        """The count and the sums, by the `numbers` of their parameters; None if there are none."""
        sums = {numbers[p]: self._sums[p].clone() for p in self.pending if p in numbers}
        return {"count": self.count.item(), "sums": sums} if sums else None

    def restore(self, count: float, sums: dict[Tensor, Tensor]) -> None:
        """Take `sums` in place of its own, whose tensors stay as they are."""
        if sums or self.pending:
            self.pending, self._sums = tuple(sums), sums
            self.count = wrap(np.array(float(count)), CPU)

    def free(self) -> None:
        self._sums = {p: self._sums[p] for p in self.pending}
