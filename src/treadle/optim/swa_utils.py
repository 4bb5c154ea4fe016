"""Running averages of a model's weights."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from treadle.core.fused import Fused
from treadle.core.missing import lacking as _lacking
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import int64
from treadle.nn.functional.common import require_choice
from treadle.nn.module import Module
from treadle.nn.normalization import _BatchNorm
from treadle.nn.parameter import settled
from treadle.ops.creation import zeros
from treadle.ops.elementwise import where
from treadle.ops.promotion import widened
from treadle.optim.lr_scheduler.base import LRScheduler, PerGroup, cosine, line
from treadle.optim.optimizer import Optimizer

#: From the average, the new value and how many values the average holds, to the new average.
type Average = Callable[[Tensor, Tensor, Tensor], Tensor]
#: The same for lists of averages and values, in place.
type MultiAverage = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], None]


@Fused
def _towards(average: Tensor, value: Tensor, share: Tensor) -> Tensor:
    old = widened(average) if average.dtype.is_inexact else average.double()
    return (old + (value - old) * share.to(old.dtype)).to(average.dtype)


def get_swa_avg_fn() -> Average:
    """The plain mean of all values."""
    return lambda average, value, count: _towards(average, value, 1 / (count + 1).double())


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """`decay * average + (1 - decay) * value`"""
    if not 0 <= decay <= 1:
        raise ValueError(f"get_ema_avg_fn: expected a decay between 0 and 1, but got {decay}.")
    return lambda average, value, count: _towards(average, value, 1 - float(decay))


def _for_lists(function: Average) -> MultiAverage:
    def update(averages: Sequence[Tensor], values: Sequence[Tensor], count: Tensor) -> None:
        for average, value in zip(averages, values, strict=True):
            average.detach().copy_(function(average, value, count))

    return update


def get_swa_multi_avg_fn() -> MultiAverage:
    """`get_swa_avg_fn` in the form of a `multi_avg_fn`."""
    return _for_lists(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    """`get_ema_avg_fn` in the form of a `multi_avg_fn`."""
    return _for_lists(get_ema_avg_fn(decay))


@Fused
def _start_from(average: Tensor, value: Tensor, count: Tensor) -> None:
    average.copy_(where(count == 0, value.to(average.dtype), average))


class AveragedModel(Module):
    """A copy of `model`, in `.module`, whose weights are the mean of those that it has been shown.

    Buffers are averaged too if `use_buffers`, and otherwise copied.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("AveragedModel: expected avg_fn or multi_avg_fn, but got both.")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        device = next((p.device for p in self.module.parameters()), device)
        self.register_buffer("n_averaged", settled(zeros((), dtype=int64, device=device)))
        self.avg_fn = avg_fn
        self.multi_avg_fn = multi_avg_fn
        self.use_buffers = use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module) -> None:
        """Take the present weights of `model` into the average. The first ones become it."""
        own, given = ([*m.parameters(), *m.buffers()] for m in (self.module, model))
        if [x.shape for x in own] != [x.shape for x in given]:
            raise ValueError("update_parameters: expected a model like the one that is averaged.")
        count = len(own) if self.use_buffers else len(list(model.parameters()))
        update = self.multi_avg_fn or _for_lists(self.avg_fn or get_swa_avg_fn())
        with using(grad=False):
            given = [value.to(x.device) for x, value in zip(own, given, strict=True)]
            update(own[:count], given[:count], self.n_averaged)
            for average, value in zip(own[:count], given, strict=False):
                _start_from(average, value, self.n_averaged)
            for buffer, value in zip(own[count:], given[count:], strict=True):
                buffer.copy_(value)
            self.n_averaged.add_(1)


class SWALR(LRScheduler):
    """Takes the rate from where it is to `swa_lr` in `anneal_epochs` steps, and keeps it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: PerGroup,
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        require_choice("SWALR", "anneal_strategy", anneal_strategy, ("cos", "linear"))
        self._require(anneal_epochs >= 0, "anneal_epochs of 0 or more", anneal_epochs)
        for group, rate in zip(optimizer.param_groups, self._each("swa_lr", swa_lr), strict=True):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _remaining(self, step: int) -> float:
        """The share of the way that is left after `step` steps."""
        curve = cosine if self._anneal_strategy == "cos" else line
        return curve(1, 0, max(step, 0) / self.anneal_epochs) if step < self.anneal_epochs else 0

    def get_lr(self) -> list[float]:
        step = max(self.last_epoch, 0)
        now = self._remaining(step)
        share = now and (1 if self._is_initial else now / self._remaining(step - 1))
        return [line(group["swa_lr"], group["lr"], share) for group in self.optimizer.param_groups]


def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Measure the statistics of all batch norms anew, as the mean over the inputs of `loader`."""
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    try:
        model.train()
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        with using(grad=False):
            for batch in loader:
                inputs = batch[0] if isinstance(batch, list | tuple) else batch
                model(inputs if device is None else inputs.to(device))
    finally:
        model.train(was_training)
        for norm, momentum in momenta.items():
            norm.momentum = momentum


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
