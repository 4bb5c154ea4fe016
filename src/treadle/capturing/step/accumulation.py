"""Gather the gradients of several batches for one update."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import final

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

    def __init__(self) -> None:
        #: The parameters that have a sum.
        self.pending: tuple[Tensor, ...] = ()
        self.count = wrap(np.zeros(()), CPU)
        self._sums: dict[Tensor, Tensor] = {}

    def _sum(self, p: Tensor) -> Tensor:
        total, like = self._sums.get(p), (p._shape, p.dtype.compute, p.device)
        if total is None or (total._shape, total.dtype, total.device) != like:
            with using(trace=None):
                total = self._sums[p] = zeros(p._shape, dtype=p.dtype.compute, device=p.device)
        guard(Item(self._sums, p), "the accumulated gradient")
        return total

    def add(self, grads: Mapping[Tensor, Tensor]) -> None:
        for p, grad in grads.items():
            self._sum(p).add_(grad)
        self.count.add_(1)
        afterwards(functools.partial(self._extend, tuple(grads)))

    def _extend(self, parameters: tuple[Tensor, ...]) -> None:
        self.pending = tuple(dict.fromkeys(self.pending + parameters))

    def average(self, grads: Mapping[Tensor, Tensor]) -> Mapping[Tensor, Tensor]:
        """The mean of `grads` and all that was gathered, which is then forgotten."""
        guard(Attribute(self, "pending"), "whether gradients were accumulated")
        if not self.pending:
            return grads
        sums = {p: self._sum(p) + grads.get(p, 0) for p in self.pending}
        count = self.count + 1
        means = {p: (x / count.to(x.dtype)).to(p.dtype) for p, x in {**grads, **sums}.items()}
        self.clear()
        return means

    def clear(self) -> None:
        for p in self.pending:
            self._sums[p].zero_()
        self.count.zero_()
        afterwards(functools.partial(setattr, self, "pending", ()))

    def free(self) -> None:
        self._sums = {p: self._sums[p] for p in self.pending}
