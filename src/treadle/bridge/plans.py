"""The functions that Treadle's own `capture_step` gets in place of a PyTorch `loss_fn`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, final

from treadle.autograd.function import Function
from treadle.bridge.calls import Slot
from treadle.bridge.segment import Segment
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.ir.graph import Source


@final
class WholeForward:
    """A forward pass that is one segment.

    `weights` has an entry for each input: the optimizer's tensor, or None if it is an argument.
    """

    #: For capture: it never changes.
    _read_when_called = ()

    def __init__(
        self, segment: Segment, weights: Sequence[Tensor | None], loss: Slot, source: Source | None
    ) -> None:
        self._source = source
        self._segment = segment
        self._weights = weights
        self._loss = segment.results.index(loss)

    def __call__(self, *arguments: Any) -> dict[str, Any]:
        segment, rest = self._segment, iter(arguments)
        inputs = [next(rest) if weight is None else weight for weight in self._weights]
        results = segment.compute(*inputs, *rest)
        if mode.trace is not None:  # or profiles would credit the rest of the step to Dynamo
            mode.trace.source = self._source
        with using(grad=False):
            for slot in reversed(segment.replaced):
                inputs[segment.inputs.index(slot)].copy_(results.pop())
        return {"loss": results[self._loss], "results": results}


@final
class KnownGradients:
    """For a loss that PyTorch has differentiated. Call it with that and the gradients."""

    _read_when_called = ()

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights

    def __call__(self, loss: Tensor, *grads: Tensor) -> Tensor:
        return _WithGradients.apply(loss, grads, *self._weights)


class _WithGradients(Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: Sequence[Tensor], *weights: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.grads
