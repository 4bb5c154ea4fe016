"""Schedules that are made of others: one after another, or all at once."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.optim.lr_scheduler.base import LRScheduler
from treadle.optim.lr_scheduler.plateau import ReduceLROnPlateau
from treadle.optim.optimizer import Optimizer


class _Combined(LRScheduler):
    def _combine(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        self._attach(optimizer)
        for scheduler in schedulers:
            got = type(scheduler).__name__
            self._require(scheduler.optimizer is optimizer, "one optimizer", f"another in {got}")
            self._require(not isinstance(scheduler, ReduceLROnPlateau), "no need of metrics", got)
        self._schedulers = list(schedulers)

    def _undo_initial_steps(self) -> None:
        for scheduler in self._schedulers:
            if isinstance(scheduler, _Combined):
                scheduler._undo_initial_steps()
            else:
                scheduler.last_epoch -= 1

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for scheduler, saved in list(zip(self._schedulers, state_dict["_schedulers"], strict=True)):
            scheduler.load_state_dict(saved)
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})


class SequentialLR(_Combined):
    """Hands over from each of `schedulers` to the next at the steps `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._combine(optimizer, schedulers)
        handovers = len(schedulers) - 1
        self._require(len(milestones) == handovers, f"{handovers} milestones", milestones)
        self._milestones = list(milestones)
        self.last_epoch = last_epoch + 1
        # Each constructor has made a step of its own, of which only the first one's is wanted.
        self._set_rates(group["initial_lr"] for group in optimizer.param_groups)
        self._undo_initial_steps()
        self._initial_step()
        if last_epoch != -1:
            self.step(self.last_epoch)

    def _initial_step(self) -> None:
        self._schedulers[0]._initial_step()
        self._last_lr = self._rates()

    def step(self, epoch: Any = None) -> None:
        self._refuse_traces()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        turn = bisect.bisect_right(self._milestones, self.last_epoch)
        since = self.last_epoch - (self._milestones[turn - 1] if turn else 0)
        if epoch is None and (since or not turn):
            self._schedulers[turn].step()
        else:
            self._schedulers[turn].step(since)
        self._last_lr = self._rates()


class ChainedScheduler(_Combined):
    """Steps each of `schedulers` at every step, so that their factors multiply."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        self._require(len(schedulers) > 0, "at least one scheduler", "none")
        self._combine(optimizer or schedulers[0].optimizer, schedulers)

    def _initial_step(self) -> None:
        for scheduler in self._schedulers:
            scheduler._initial_step()
        self._last_lr = self._rates()

    def step(self, epoch: Any = None) -> None:
        found = []
        for scheduler in self._schedulers:
            scheduler.step(*() if epoch is None else (epoch,))
            found.append(self._rates())
        if epoch is not None:  # In a jump each has started from the first rates.
            starts = (group["initial_lr"] for group in self.optimizer.param_groups)
            self._set_rates(
                start and start * math.prod(rate / start for rate in rates)
                for start, *rates in zip(starts, *found, strict=True)
            )
        self._last_lr = self._rates()
