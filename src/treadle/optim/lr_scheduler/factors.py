"""Schedules that multiply the rate by a factor."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from treadle.optim.lr_scheduler.base import LRScheduler, line, restore_function, saved_function
from treadle.optim.optimizer import Optimizer


class _OfFunctions(LRScheduler):
    """Has one function of the step for all groups, or one for each."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._each("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def _times_factors(self, rates: Sequence[float]) -> list[float]:
        pairs = zip(rates, self.lr_lambdas, strict=True)
        return [rate * float(factor(self.last_epoch)) for rate, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "lr_lambdas": list(map(saved_function, self.lr_lambdas))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for function, saved in list(zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True)):
            restore_function(function, saved)
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})


class LambdaLR(_OfFunctions):
    """`initial_lr * lr_lambda(step)`, with one function for all groups or one for each."""

    def get_lr(self) -> list[float]:
        return self._times_factors(self.base_lrs)


class MultiplicativeLR(_OfFunctions):
    """Multiplies the rate by `lr_lambda(step)` at every step."""

    def get_lr(self) -> list[float]:
        is_first = self._is_initial or self.last_epoch == 0
        return self._rates() if is_first else self._times_factors(self._rates())


class _Staircase(LRScheduler):
    """Multiplies the rate by `gamma` at some steps."""

    gamma: float

    def _drops(self) -> int:
        """How many times it does so at `last_epoch`."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        lowered = self._rates(self.gamma ** self._drops())
        if not (self._is_initial and self.last_epoch > 0):
            return lowered
        # A loaded optimizer has this step's drop already, unless it was saved just before it.
        is_due = all(map(math.isclose, lowered, self._get_closed_form_lr()))
        return lowered if is_due else self._rates()


class StepLR(_Staircase):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self._require(step_size > 0, "a positive step_size", step_size)
        self.step_size = step_size
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _drops(self) -> int:
        return self.last_epoch > 0 and self.last_epoch % self.step_size == 0

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self.gamma ** (self.last_epoch // self.step_size) for base in self.base_lrs]


class MultiStepLR(_Staircase):
    """Multiplies the rate by `gamma` at each of the steps `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones = dict(Counter(map(float, milestones)))
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _drops(self) -> int:
        return self.milestones.get(self.last_epoch, 0)

    def _get_closed_form_lr(self) -> list[float]:
        passed = sum(count for step, count in self.milestones.items() if step <= self.last_epoch)
        return [base * self.gamma**passed for base in self.base_lrs]


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._rates(1 if self._is_initial else self.gamma)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self.gamma**self.last_epoch for base in self.base_lrs]


class _Scaling(LRScheduler):
    """Scales the rate by a factor that depends on the step alone."""

    def _factor(self, step: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._rates(self._factor(0))
        now, before = self._factor(self.last_epoch), self._factor(self.last_epoch - 1)
        return self._rates(1 if self._is_initial or now == before else now / before)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self._factor(self.last_epoch) for base in self.base_lrs]


class ConstantLR(_Scaling):
    """Scales the rate by `factor` for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 < factor <= 1, "a factor in (0, 1]", factor)
        self.factor = factor
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.factor if step < self.total_iters else 1


class LinearLR(_Scaling):
    """Scales the rate by a factor that goes from `start_factor` to `end_factor` in a line."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 < start_factor <= 1, "a start_factor in (0, 1]", start_factor)
        self._require(0 <= end_factor <= 1, "an end_factor in [0, 1]", end_factor)
        self.start_factor = start_factor
        self.end_factor = end_factor
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        progress = min(step, self.total_iters) / (self.total_iters or 1)
        return line(self.start_factor, self.end_factor, progress)


class PolynomialLR(_Scaling):
    """Scales the rate by `(1 - step / total_iters) ** power`, down to zero."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self._require(total_iters > 0, "a positive total_iters", total_iters)
        self.total_iters = total_iters
        self.power = power
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return (1 - min(step, self.total_iters) / self.total_iters) ** self.power
