"""Schedules that go down and up again."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.nn.functional.common import require_choice
from treadle.optim.groups import as_numbers
from treadle.optim.lr_scheduler.base import (
    LRScheduler,
    PerGroup,
    cosine,
    line,
    restore_function,
    saved_function,
)
from treadle.optim.optimizer import Optimizer

_MOMENTA = "_present_momentum"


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
        now, before = (cosine(1, 0, (self.last_epoch - ago) / self.T_max) for ago in (0, 1))
        if before == 0:  # at the bottom there is nothing left to scale
            pairs = zip(self._rates(), self.base_lrs, strict=True)
            return [rate + (base - self.eta_min) * now for rate, base in pairs]
        return [self.eta_min + (rate - self.eta_min) * now / before for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [cosine(base, self.eta_min, self.last_epoch / self.T_max) for base in self.base_lrs]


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
        return [cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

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


class _WithMomentum(LRScheduler):
    """If `cycle_momentum`, the momentum, or Adam's first beta, moves against the rate."""

    def _take_momentum(self, optimizer: Optimizer, cycle_momentum: bool) -> None:
        self._attach(optimizer)
        self.cycle_momentum, self.use_beta1 = cycle_momentum, "betas" in optimizer.defaults
        if cycle_momentum and not self.use_beta1 and "momentum" not in optimizer.defaults:
            raise ValueError(
                f"{type(self).__name__}: the optimizer has no momentum. Pass cycle_momentum=False."
            )

    def _momenta(self) -> Sequence[float]:
        raise NotImplementedError

    def _set_momenta(self, momenta: Sequence[float] | None = None) -> None:
        if momenta is None:
            momenta = self._momenta() if self.cycle_momentum else ()
        for group, momentum in zip(self.optimizer.param_groups, momenta, strict=False):
            if self.use_beta1:
                group["betas"] = (momentum, *as_numbers(group["betas"])[1:])
            else:
                group["momentum"] = momentum

    def state_dict(self) -> dict[str, Any]:
        """With the present momenta, which in a `SequentialLR` another schedule may have set."""
        groups = self.optimizer.param_groups if self.cycle_momentum else ()
        momenta = [group["betas"][0] if self.use_beta1 else group["momentum"] for group in groups]
        return super().state_dict() | {_MOMENTA: momenta}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        momenta = state.pop(_MOMENTA, None)
        super().load_state_dict(state)
        # PyTorch saves none. They follow from the step, once this schedule has had its turn.
        if momenta is not None or self.last_epoch >= 0:
            self._set_momenta(momenta)


class CyclicLR(_WithMomentum):
    """Straight up from `base_lr` to `max_lr` and down again, over and over.

    The height is halved after each cycle ("triangular2"), or scaled by `gamma` at each step
    ("exp_range"), or by `scale_fn` of the cycle or of the step, as `scale_mode` says.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._take_momentum(optimizer, cycle_momentum)
        if scale_fn is None:
            require_choice("CyclicLR", "mode", mode, ("triangular", "triangular2", "exp_range"))
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        self._require(step_size_up > 0, "a positive step_size_up", step_size_up)
        self.total_size = step_size_up + (
            step_size_up if step_size_down is None else step_size_down
        )
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode = mode, gamma, scale_mode
        self._scale_fn_custom = scale_fn
        lows, self.max_lrs = self._each("base_lr", base_lr), self._each("max_lr", max_lr)
        self.base_momentums = self._each("base_momentum", base_momentum)
        self.max_momentums = self._each("max_momentum", max_momentum)
        for group, low in zip(optimizer.param_groups, lows, strict=True):
            group["initial_lr"] = low
        super().__init__(optimizer, last_epoch)

    def scale_fn(self, x: float) -> float:
        """The height in the cycle, or at the step, `x`."""
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        if self.mode == "exp_range":
            return self.gamma**x
        return 0.5 ** (x - 1) if self.mode == "triangular2" else 1.0

    def _between(self, starts: Sequence[float], peaks: Sequence[float]) -> list[float]:
        done, part = divmod(self.last_epoch, self.total_size)
        phase, top = part / self.total_size, self.step_ratio
        height = phase / top if phase <= top else (1 - phase) / (1 - top)
        height *= self.scale_fn(int(done) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        return [line(start, peak, height) for start, peak in zip(starts, peaks, strict=True)]

    def _momenta(self) -> Sequence[float]:
        return self._between(self.max_momentums, self.base_momentums)

    def get_lr(self) -> list[float]:
        self._set_momenta()
        return self._between(self.base_lrs, self.max_lrs)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_scale_fn_custom": saved_function(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        restore_function(self._scale_fn_custom, state_dict["_scale_fn_custom"])
        super().load_state_dict({**state_dict, "_scale_fn_custom": self._scale_fn_custom})


class OneCycleLR(_WithMomentum):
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
        self._take_momentum(optimizer, cycle_momentum)
        total = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        self._require(total > 0, "positive total_steps, or epochs and steps_per_epoch", total)
        self._require(0 <= pct_start <= 1, "a pct_start in [0, 1]", pct_start)
        require_choice("OneCycleLR", "anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.total_steps = total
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
        curve = cosine if self._anneal_func_type == "cos" else line
        return curve(group[phase[f"start_{what}"]], group[phase[f"end_{what}"]], progress)

    def get_lr(self) -> list[float]:
        limit = self.total_steps
        self._require(self.last_epoch <= limit, f"at most {limit} steps", self.last_epoch)
        self._set_momenta()
        return [self._annealed(group, "lr") for group in self.optimizer.param_groups]

    def _momenta(self) -> Sequence[float]:
        return [self._annealed(group, "momentum") for group in self.optimizer.param_groups]


def _phase(end_step: float, start_lr: str, end_lr: str) -> dict[str, Any]:
    """A part of one cycle, by the names of the group's items that it moves between."""
    phase: dict[str, Any] = {"end_step": end_step, "start_lr": start_lr, "end_lr": end_lr}
    for side, rate in ("start", start_lr), ("end", end_lr):
        phase[f"{side}_momentum"] = "base_momentum" if rate == "max_lr" else "max_momentum"
    return phase
