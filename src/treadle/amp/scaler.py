"""Keep float16 gradients in range, by scaling the loss."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, final

from treadle.backends import backend_for
from treadle.backends.base import Device
from treadle.core.fused import Fused
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor, make
from treadle.core.watched import Watched, WatchedDict
from treadle.ir.dtypes import float16, float32, int64
from treadle.ir.primitives import pointwise
from treadle.ops.creation import full
from treadle.ops.elementwise import where


@Fused
def _unscale(scale: Tensor, *grads: Tensor) -> Tensor:
    """Divide `grads` by `scale` in place, and say whether any is then infinite or NaN."""
    for grad in grads:
        grad.mul_(1 / scale.to(grad.dtype.compute))
    return functools.reduce(pointwise.bit_or, [(~grad.isfinite()).any() for grad in grads])


@Fused
def _adjust(
    scale: Tensor, streak: Tensor, overflowed: Tensor, growth: Tensor, backoff: Tensor, due: Tensor
) -> None:
    """`streak` counts the updates since the last overflow or growth."""
    grows = streak + 1 >= due
    grown, shrunk = ((scale * factor).to(scale.dtype) for factor in (growth, backoff))
    scale.copy_(where(overflowed, shrunk, where(grows & grown.isfinite(), grown, scale)))
    streak.copy_(where(overflowed | grows, 0, streak + 1))


@contextmanager
def _undone_if(condition: Tensor) -> Iterator[None]:
    """While tracing, make the writes of a block count only where `condition` is false."""
    trace = mode.trace
    assert trace is not None
    before, undo = dict(trace.values), trace.read(condition)
    yield
    for storage, new in list(trace.values.items()):
        old = before.get(storage) or trace.inputs.get(storage)
        if old is not None and old is not new:
            chosen = trace.tensor(pointwise.where(undo, old, new), storage.backend)
            trace.write(make(storage, storage.array, storage.shape, old.dtype), chosen)


@final
class GradScaler(Watched):
    """Multiplies the loss by a large number, and divides the gradients by it before the update.

        scaler.scale(loss).backward()
        scaler.step(optimizer)      # changes nothing if a gradient overflowed
        scaler.update()

    The scale is multiplied by `backoff_factor` after an overflow, and by `growth_factor` after
    `growth_interval` updates without one. All of this can be captured, as long as the calls from
    `unscale_` or `step` to `update` stand in one function.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and not _is_available(Device(device)):
            message = "GradScaler: there is no GPU, so it is turned off. Pass device='cpu'."
            warnings.warn(message, stacklevel=2)
            enabled = False
        self._enabled = enabled
        self._configure(init_scale, growth_factor, backoff_factor, growth_interval)
        self._scale = full((), init_scale, dtype=float32, device=device if enabled else None)
        self._streak = full((), 0, dtype=int64, device=self._scale.device)
        #: For each optimizer that has been unscaled since the last update: whether it overflowed.
        self._overflows = WatchedDict[Any, Tensor]()
        self._stepped = WatchedDict[Any, bool]()

    def _configure(self, scale: float, growth: float, backoff: float, interval: int) -> None:
        if not (scale > 0 and growth > 1 and 0 < backoff < 1 and interval >= 1):
            raise ValueError(
                "GradScaler: expected a scale above 0, a growth_factor above 1, a backoff_factor "
                f"between 0 and 1 and a growth_interval of at least 1, but got {scale}, {growth}, "
                f"{backoff} and {interval}."
            )
        self._growth_factor, self._backoff_factor = float(growth), float(backoff)
        self._growth_interval = int(interval)

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each of a list or tuple of them, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        if not isinstance(outputs, Tensor):
            raise TypeError(f"GradScaler.scale: expected tensors, not {type(outputs).__name__}.")
        # A copy, since `update` may come before the backward pass.
        return outputs * self._scale.to(outputs.device, copy=True)

    def unscale_(self, optimizer: Any) -> None:
        """Divide the gradients by the scale now, as clipping needs, and not in `step`."""
        if not self._enabled:
            return
        if optimizer in self._overflows:
            raise RuntimeError(
                "GradScaler.unscale_: this optimizer has had unscale_() or step() since the last "
                "update()."
            )
        if hasattr(optimizer, "_average_gradients"):  # so that all ranks see the same overflow
            optimizer._average_gradients()
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        grads = [grad for p in parameters if (grad := p.grad) is not None]
        _require_gradients(grads)
        with using(grad=False):
            self._overflows[optimizer] = _unscale(self._scale, *grads)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step()` on the unscaled gradients, unless one is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if args or "closure" in kwargs:
            raise RuntimeError("GradScaler.step: a closure's gradients could not be unscaled.")
        if kwargs.get("grads") is not None:
            raise RuntimeError("GradScaler.step: it unscales .grad, and cannot take grads=.")
        if optimizer in self._stepped:
            raise RuntimeError(
                "GradScaler.step: this optimizer has had step() since the last update()."
            )
        if optimizer not in self._overflows:
            self.unscale_(optimizer)
        self._stepped[optimizer] = True
        if mode.trace is None:
            return None if self._overflows[optimizer] else optimizer.step(**kwargs)
        with _undone_if(self._overflows[optimizer]):
            return optimizer.step(**kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the scale to what the steps since the last update found, or set it."""
        if not self._enabled:
            return
        if new_scale is None and not self._overflows:
            raise RuntimeError("GradScaler.update: expected a step() since the last update().")
        with using(grad=False):
            if new_scale is None:
                overflowed = functools.reduce(pointwise.bit_or, self._overflows.values())
                factors = self._growth_factor, self._backoff_factor, self._growth_interval
                _adjust(self._scale, self._streak, overflowed, *factors)
            else:
                self._scale.fill_(
                    new_scale.reshape(()) if isinstance(new_scale, Tensor) else new_scale
                )
        self._overflows.clear()
        self._stepped.clear()

    def is_enabled(self) -> bool:
        """False if it was made with `enabled=False`, or for a GPU that is not there."""
        return self._enabled

    def get_scale(self) -> float:
        """The present scale; 1 if it is turned off."""
        return float(self._scale) if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by after `growth_interval` good updates."""
        return self._growth_factor

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by after an overflow."""
        return self._backoff_factor

    def get_growth_interval(self) -> int:
        """How many updates in a row must have no overflow for the scale to grow."""
        return self._growth_interval

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and the count of good updates; nothing if it is turned off."""
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": int(self._streak),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. Captured functions follow."""
        if not self._enabled:
            return
        if missing := self.state_dict().keys() - state_dict.keys():
            raise RuntimeError(
                f"GradScaler.load_state_dict: {sorted(missing)} are missing. A scaler that is "
                "turned off saves an empty dict."
            )
        scale, streak = float(state_dict["scale"]), int(state_dict["_growth_tracker"])
        names = "growth_factor", "backoff_factor", "growth_interval"
        self._configure(scale, *(state_dict[name] for name in names))
        self._scale.fill_(scale)
        self._streak.fill_(streak)


def _is_available(device: Device) -> bool:
    try:
        backend_for(device)
    except RuntimeError:
        return False
    return True


def _require_gradients(grads: Sequence[Tensor]) -> None:
    if not grads:
        raise RuntimeError(
            "GradScaler: no parameter of the optimizer has a gradient. Call "
            "scaler.scale(loss).backward() first."
        )
    if any(grad.dtype is float16 for grad in grads):
        raise ValueError(
            "GradScaler: float16 gradients would underflow again once they are unscaled. Keep the "
            "parameters in float32, and use autocast."
        )
