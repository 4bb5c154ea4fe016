"""What all schedules share."""

from __future__ import annotations

import math
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle.core.errors import CaptureError
from treadle.core.mode import mode
from treadle.optim.groups import as_numbers
from treadle.optim.optimizer import Optimizer

#: One value for all groups, or one for each.
type PerGroup = float | Sequence[float]

_RATES = "_present_lr"


class LRScheduler:
    """A subclass defines `get_lr`, the rate of each group after `last_epoch` steps.

    A `last_epoch` other than -1 resumes, on an optimizer whose state dict has been loaded.
    """

    #: Whether this is the step that the constructor makes, which must not repeat a change.
    _is_initial = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    f"{type(self).__name__}: resuming needs 'initial_lr', which group {number} "
                    "lacks. Load the optimizer's state dict first."
                )
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._initial_step()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            got = type(optimizer).__name__
            raise TypeError(f"{type(self).__name__}: expected an Optimizer, but got {got}.")
        self.optimizer = optimizer
        optimizer._has_loaded_rates = False
        for group in optimizer.param_groups:  # From here on it sets them, and not a tensor.
            group["lr"] = as_numbers(group["lr"])
        self._last_lr = self._rates()

    def _initial_step(self) -> None:
        self._step_count = 0
        self._is_initial = True
        self.step()
        self._is_initial = False

    def _rates(self, factor: float = 1) -> list[float]:
        return [group["lr"] * factor for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Iterable[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self._last_lr = self._rates()

    def _each(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        if len(values) != count:
            raise ValueError(
                f"{type(self).__name__}: expected one {name} for each of {count} groups, but got "
                f"{len(values)}."
            )
        return values

    def _require(self, holds: bool, expected: str, got: object) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: expected {expected}, but got {got}.")

    def _refuse_traces(self) -> None:
        if mode.trace is not None:
            raise CaptureError.at(
                f"{type(self).__name__} counts its steps in Python, but {mode.trace.name} is being "
                "recorded.",
                "Step the scheduler after the call. The recording picks up the new rate.",
            )

    def get_lr(self) -> list[float]:
        """The next rate of each group. Only `step` should call it: see `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} defines no get_lr method.")

    def _get_closed_form_lr(self) -> list[float]:
        """The rates at `last_epoch`, whatever the present ones are."""
        return self.get_lr()

    def get_last_lr(self) -> list[float]:
        """The rates that the last step has set."""
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        """Go on by one step, or jump to `epoch`."""
        self._refuse_traces()
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def state_dict(self) -> dict[str, Any]:
        """All attributes but the optimizer, and the present rates, whoever has set them."""
        state = {name: value for name, value in vars(self).items() if name != "optimizer"}
        return state | {_RATES: self._rates()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, and give the optimizer the rates that it had then."""
        state = dict(state_dict)
        rates = state.pop(_RATES, None)
        if rates is None and not getattr(self.optimizer, "_has_loaded_rates", False):
            # PyTorch saves only what this schedule set last, which another may have changed since.
            rates = state.get("_last_lr")
        for group, rate in zip(self.optimizer.param_groups, rates or (), strict=False):
            group["lr"] = as_numbers(rate)
        vars(self).update(state)


def saved_function(function: Any) -> dict[str, Any] | None:
    """Functions are not saved, but the attributes of callable objects are."""
    is_plain = function is None or isinstance(function, types.FunctionType)
    return None if is_plain else dict(getattr(function, "__dict__", {}))


def restore_function(function: Any, saved: Mapping[str, Any] | None) -> None:
    if saved:
        vars(function).update(saved)


def line(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
