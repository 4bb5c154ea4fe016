"""The rest of a step for an optimizer whose update has to be PyTorch's own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import final

import torch

type Gradients = dict[torch.Tensor, torch.Tensor]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


@contextlib.contextmanager
def _grads_set(
    optimizer: torch.optim.Optimizer, grads: Mapping[torch.Tensor, torch.Tensor]
) -> Iterator[None]:
    """A step neither reads `.grad` nor leaves it changed."""
    before = {p: p.grad for p in parameters_of(optimizer)}
    try:
        for p in before:
            p.grad = grads.get(p)
        yield
    finally:
        for p, grad in before.items():
            p.grad = grad


def gradients_of(loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> Gradients:
    """By `backward`, since the hooks that average gradients among processes hang on `.grad`."""
    parameters = [p for p in parameters_of(optimizer) if p.requires_grad]
    if not (parameters and loss.requires_grad):
        return {}
    with _grads_set(optimizer, {}):
        torch.autograd.backward(loss, inputs=parameters)
        return {p: p.grad for p in parameters if p.grad is not None}


def total_norm(grads: Gradients) -> torch.Tensor:
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads.values()]
    return torch.nn.utils.get_total_norm(dense)


@final
class Updates:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.sums: Gradients = {}
        #: How many batches have been gathered.
        self.count = 0

    def with_batch(self, grads: Gradients) -> Gradients:
        """What the sums would become."""
        sums = self.sums
        return sums | {p: sums[p] + grad if p in sums else grad for p, grad in grads.items()}

    def keep(self, sums: Gradients) -> None:
        self.sums, self.count = sums, self.count + 1

    def average(self, grads: Gradients) -> Gradients:
        """The mean of `grads` and all that was gathered."""
        if not self.count:
            return grads
        return {p: total / (self.count + 1) for p, total in self.with_batch(grads).items()}

    def apply(self, grads: Gradients, norm: torch.Tensor, limit: float | None) -> None:
        if limit is not None:
            factor = (limit / (norm + 1e-6)).clamp(max=1)
            grads = {p: grad * factor.to(grad.device) for p, grad in grads.items()}
        with _grads_set(self._optimizer, grads):
            self._optimizer.step()
        self.sums, self.count = {}, 0
