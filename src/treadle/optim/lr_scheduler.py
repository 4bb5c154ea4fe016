"""Schedules for learning rates. Call `step()` after the optimizer's, outside of captured code.

Most derive the next rate from the group's present one, so that several can act on one optimizer.
"""

from __future__ import annotations

import bisect
import math
import types
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle.core.errors import CaptureError
from treadle.core.missing import lacking as _lacking
from treadle.core.mode import mode
from treadle.nn.functional.common import require_choice
from treadle.optim.optimizer import Optimizer

#: One value for all groups, or one for each.
PerGroup: TypeAlias = float | Sequence[float]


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
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The present rates are not part of it: they come with the optimizer's state dict."""
        vars(self).update(state_dict)


#: The name that older programs subclass.
_LRScheduler = LRScheduler


class LambdaLR(LRScheduler):
    """`initial_lr * lr_lambda(step)`, with one function for all groups or one for each."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._each("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * float(factor(self.last_epoch)) for base, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        """Functions are not saved, but the attributes of callable objects are."""
        attributes = [
            None if isinstance(f, types.FunctionType) else dict(getattr(f, "__dict__", {}))
            for f in self.lr_lambdas
        ]
        return {**super().state_dict(), "lr_lambdas": attributes}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for function, saved in list(zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True)):
            if saved:
                vars(function).update(saved)
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self._require(step_size > 0, "a positive step_size", step_size)
        self.step_size = step_size
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._rates(self.gamma if due else 1)

    def _get_closed_form_lr(self) -> list[float]:
        return [base * self.gamma ** (self.last_epoch // self.step_size) for base in self.base_lrs]


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the steps `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones = dict(Counter(map(int, milestones)))
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._rates(self.gamma ** self.milestones.get(self.last_epoch, 0))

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
        return _line(self.start_factor, self.end_factor, progress)


def _line(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    """Half a cosine wave, from the first rate down to `eta_min` in `T_max` steps, and up again."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self._require(T_max > 0, "a positive T_max", T_max)
        self.T_max = T_max
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        if self._step_count == 1 and self.last_epoch > 0:
            return self._get_closed_form_lr()
        now, before = (_cosine(1, 0, (self.last_epoch - ago) / self.T_max) for ago in (0, 1))
        if before == 0:  # at the bottom there is nothing left to scale
            pairs = zip(self._rates(), self.base_lrs, strict=True)
            return [rate + (base - self.eta_min) * now for rate, base in pairs]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.last_epoch / self.T_max) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine descents to `eta_min`: the first of `T_0` steps, each next `T_mult` times as long.

    `step(epoch)` takes fractions, for a change after every batch.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self._require(isinstance(T_0, int) and T_0 > 0, "a positive integer T_0", T_0)
        self._require(isinstance(T_mult, int) and T_mult > 0, "a positive integer T_mult", T_mult)
        self.T_0 = self.T_i = T_0
        self.T_mult = T_mult
        self.eta_min = eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        self._refuse_traces()
        if epoch is None:
            self.last_epoch += 1
            self.T_cur += 1
        else:
            self._require(epoch >= 0, "an epoch of 0 or more", epoch)
            self.last_epoch, self.T_i = math.floor(epoch), self.T_0
            self.T_cur = epoch % self.T_0 if self.T_mult == 1 else epoch
        while self.T_cur >= self.T_i:
            self.T_cur -= self.T_i
            self.T_i *= self.T_mult
        self._set_rates(self.get_lr())


class OneCycleLR(LRScheduler):
    """Up from `max_lr / div_factor` to `max_lr`, then down to `final_div_factor` below the start.

    The momentum, or Adam's first beta, moves the other way. `three_phase` first goes back down to
    the start, as quickly as it went up.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        total = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        self._require(total > 0, "positive total_steps, or epochs and steps_per_epoch", total)
        self._require(0 <= pct_start <= 1, "a pct_start in [0, 1]", pct_start)
        require_choice("OneCycleLR", "anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.use_beta1 = "betas" in optimizer.defaults
        if cycle_momentum and not self.use_beta1 and "momentum" not in optimizer.defaults:
            raise ValueError(
                "OneCycleLR: the optimizer has no momentum. Pass cycle_momentum=False."
            )
        self.total_steps = total
        self.cycle_momentum = cycle_momentum
        self._anneal_func_type = anneal_strategy

        rise = pct_start * total
        self._schedule_phases = [_phase(rise - 1, "initial_lr", "max_lr")]
        if three_phase:
            self._schedule_phases.append(_phase(2 * rise - 2, "max_lr", "initial_lr"))
        last = self._schedule_phases[-1]["end_lr"]
        self._schedule_phases.append(_phase(total - 1, last, "min_lr"))

        peaks = self._each("max_lr", max_lr)
        lows, highs = (self._each("momentum", m) for m in (base_momentum, max_momentum))
        for group, peak, low, high in zip(optimizer.param_groups, peaks, lows, highs, strict=True):
            if last_epoch == -1:
                start = peak / div_factor
                group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
                if cycle_momentum:
                    group.update(max_momentum=high, base_momentum=low)
        super().__init__(optimizer, last_epoch)

    def _annealed(self, group: Mapping[str, Any], what: str) -> float:
        start = 0.0
        for phase in self._schedule_phases:
            if self.last_epoch <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            start = phase["end_step"]
        progress = (self.last_epoch - start) / ((phase["end_step"] - start) or 1)
        curve = _cosine if self._anneal_func_type == "cos" else _line
        return curve(group[phase[f"start_{what}"]], group[phase[f"end_{what}"]], progress)

    def get_lr(self) -> list[float]:
        limit = self.total_steps
        self._require(self.last_epoch <= limit, f"at most {limit} steps", self.last_epoch)
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            if self.use_beta1:
                group["betas"] = (self._annealed(group, "momentum"), *group["betas"][1:])
            else:
                group["momentum"] = self._annealed(group, "momentum")
        return [self._annealed(group, "lr") for group in self.optimizer.param_groups]


def _phase(end_step: float, start_lr: str, end_lr: str) -> dict[str, Any]:
    """A part of one cycle, by the names of the group's items that it moves between."""
    phase: dict[str, Any] = {"end_step": end_step, "start_lr": start_lr, "end_lr": end_lr}
    for side, rate in ("start", start_lr), ("end", end_lr):
        phase[f"{side}_momentum"] = "base_momentum" if rate == "max_lr" else "max_momentum"
    return phase


class SequentialLR(LRScheduler):
    """Hands over from each of `schedulers` to the next at the steps `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        handovers = len(schedulers) - 1
        self._require(len(milestones) == handovers, f"{handovers} milestones", milestones)
        for scheduler in schedulers:
            got = type(scheduler).__name__
            self._require(scheduler.optimizer is optimizer, "one optimizer", f"another in {got}")
            self._require(not isinstance(scheduler, ReduceLROnPlateau), "no need of metrics", got)
        self._schedulers = list(schedulers)
        self._milestones = list(milestones)
        self.last_epoch = last_epoch + 1
        # Each constructor has made a step of its own, of which only the first one's is wanted.
        self._set_rates(group["initial_lr"] for group in optimizer.param_groups)
        self._undo_initial_steps()
        self._initial_step()

    def _undo_initial_steps(self) -> None:
        for scheduler in self._schedulers:
            if isinstance(scheduler, SequentialLR):
                scheduler._undo_initial_steps()
            else:
                scheduler.last_epoch -= 1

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

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for scheduler, saved in list(zip(self._schedulers, state_dict["_schedulers"], strict=True)):
            scheduler.load_state_dict(saved)
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for over `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: PerGroup = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        self._require(factor < 1, "a factor below 1", factor)
        require_choice("ReduceLROnPlateau", "mode", mode, ("min", "max"))
        require_choice("ReduceLROnPlateau", "threshold_mode", threshold_mode, ("rel", "abs"))
        self.mode = mode
        self.factor = factor
        self.patience = patience
        self.threshold = threshold
        self.threshold_mode = threshold_mode
        self.cooldown = cooldown
        self.min_lrs = self._each("min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else min_lr
        self.eps = eps
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def _improves(self, metric: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric < bar if self.mode == "min" else metric > bar

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        self._refuse_traces()
        metric = float(metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if self._improves(metric):
            self.best, self.num_bad_epochs = metric, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter > 0:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        if self.num_bad_epochs > self.patience:
            self._reduce()
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._last_lr = self._rates()

    def _reduce(self) -> None:
        groups = self.optimizer.param_groups
        if len(self.min_lrs) != len(groups):  # a group has been added
            floors = self.min_lrs if self.default_min_lr is None else self.default_min_lr
            self.min_lrs = self._each("min_lr", floors)
        for group, floor in zip(groups, self.min_lrs, strict=True):
            lower = max(group["lr"] * self.factor, floor)
            if group["lr"] - lower > self.eps:
                group["lr"] = lower


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
