"""Step a scheduler ahead of training, so that a native loop can be given the rates of its steps."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, final

from treadle.core.mode import mode
from treadle.core.storage import Storage
from treadle.core.tape import Keeper
from treadle.core.tensor import Tensor


class _UsesTensors(BaseException):
    """No `except Exception` in a user's schedule stops it."""


@final
class _NoTensors(Keeper):
    def on_read(self, operand: Tensor) -> None:
        raise _UsesTensors

    def on_write(self, target: Tensor) -> None:
        raise _UsesTensors


@final
class Schedule:
    """The scheduler of an epoch, or None."""

    def __init__(self, scheduler: Any) -> None:
        try:
            if scheduler is not None:
                inspect.signature(scheduler.step).bind()
        except (AttributeError, TypeError):
            raise TypeError(
                "epoch: expected a scheduler whose step() takes no argument, but got "
                f"{type(scheduler).__name__}. One that needs a metric is stepped after the epoch."
            ) from None
        self.scheduler = scheduler
        #: A `step` of the user's own may do anything, and so has to wait for its turn.
        self.can_run_ahead = scheduler is None or getattr(
            scheduler.step, "__module__", ""
        ).startswith("treadle.optim.")
        self._keeper = _NoTensors()
        self._saved: Any = None
        #: The steps since `mark`; -1 if the last one did not end.
        self._ahead = 0

    def step(self) -> None:
        if self.scheduler is not None:
            self.scheduler.step()

    def storages(self) -> Sequence[Storage]:
        """Where programs read the numbers that it sets."""
        return [group.numbers._storage for group in self.scheduler.optimizer.param_groups]

    def mark(self) -> None:
        groups = self.scheduler.optimizer.param_groups
        settings = [{key: group[key] for key in ("lr", *group.live)} for group in groups]
        self._saved, self._ahead = (self.scheduler.state_dict(), settings), 0

    def run_ahead(self) -> bool:
        """Take a step, unless that raises or uses tensors, which training is yet to change."""
        mode.keeper = self._keeper
        try:
            self.scheduler.step()
        except (Exception, _UsesTensors):
            self.can_run_ahead, self._ahead = False, -1
            return False
        finally:
            mode.keeper = None
        self._ahead += 1
        return True

    def settle(self, steps: int) -> None:
        """Be so many steps past the `mark`."""
        if self._ahead != steps:
            state, settings = self._saved
            self.scheduler.load_state_dict(state)
            for group, saved in zip(self.scheduler.optimizer.param_groups, settings, strict=True):
                for key, value in saved.items():
                    group[key] = value
            for _ in range(steps):
                self.scheduler.step()
