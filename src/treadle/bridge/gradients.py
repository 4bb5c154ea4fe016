"""Put what Treadle has computed on PyTorch's tape, with gradients of any order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from treadle import autograd
from treadle.bridge import memory, threads
from treadle.core.mode import using
from treadle.core.tensor import Tensor

_address = torch.UntypedStorage.data_ptr


class History(NamedTuple):
    """`results` on Treadle's tape, which starts at `leaves`: those are `tensors` in PyTorch."""

    results: Sequence[Tensor]
    leaves: Sequence[Tensor]
    tensors: Sequence[torch.Tensor]
    #: For each result, the permutation that gives PyTorch's tensor, if it needs any.
    permutations: Sequence[Sequence[int] | None]


def follow_versions(leaves: Sequence[Tensor], tensors: Sequence[torch.Tensor]) -> None:
    """Let Treadle see PyTorch's writes, so that it refuses a gradient from overwritten values."""
    for leaf, x in zip(leaves, tensors, strict=True):
        if not x.is_inference():
            leaf._storage.version = x._version


def converted(results: Sequence[Tensor], permutations: Sequence[Any]) -> list[torch.Tensor]:
    """`results` as PyTorch's tensors, without their history."""
    return [
        memory.from_array(x._array if axes is None else x._array.transpose(axes))
        for x, axes in zip(results, permutations, strict=False)
    ]


def attached(history: History) -> Sequence[torch.Tensor]:
    """The results, as PyTorch's tensors that know their history."""
    if not any(x.requires_grad for x in history.results):
        return converted(history.results, history.permutations)
    with torch.enable_grad():
        return Treadle.apply([history], *(x for x in history.tensors if x.requires_grad))


class Treadle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: list[History], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.history = history = box[0]
        ctx.wanted = [i for i, x in enumerate(history.tensors) if x.requires_grad]
        ctx.storages = list(map(torch.Tensor.untyped_storage, history.tensors))
        ctx.addresses = list(map(_address, ctx.storages))
        ctx.set_materialize_grads(False)
        results = converted(history.results, history.permutations)
        pairs = zip(results, history.results, strict=True)
        ctx.mark_non_differentiable(*(theirs for theirs, ours in pairs if not ours.requires_grad))
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        history: History | None = ctx.history
        if history is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved values have "
                "been freed. Pass retain_graph=True the first time."
            )
        if list(map(_address, ctx.storages)) != ctx.addresses:  # Treadle would read freed memory
            raise RuntimeError(
                "The memory of an input or a weight has moved since the forward pass, as it does "
                "in share_memory_(), resize_() or a multiprocessing queue. Do that before the "
                "forward pass or after the backward pass, or to a .clone()."
            )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.history = None
        create_graph = torch.is_grad_enabled()
        outputs, given = [], []
        for result, grad, axes in zip(history.results, grads, history.permutations, strict=True):
            if grad is not None and result.requires_grad:
                outputs.append(result)
                given.append(grad if axes is None else grad.movedim(tuple(range(len(axes))), axes))
        if not outputs:
            return (None,) * (1 + len(ctx.wanted))
        given = [grad if grad.layout is torch.strided else grad.to_dense() for grad in given]
        seeds = [memory.from_torch(grad, create_graph and grad.requires_grad) for grad in given]
        follow_versions(history.leaves, history.tensors)
        threads.take_cores()
        with using(autocast=()):
            # A pass of higher order may come through here again, so only dropping it frees it.
            found = autograd.grad(
                outputs,
                [history.leaves[i] for i in ctx.wanted],
                seeds,
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
            )
        present = [grad for grad in found if grad is not None]
        leaves, tensors = [*history.leaves, *seeds], [*history.tensors, *given]
        results = iter(attached(History(present, leaves, tensors, [None] * len(present))))
        return None, *(None if grad is None else next(results) for grad in found)
