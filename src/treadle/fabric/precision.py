"""The dtypes of weights, inputs and products, and the scaling of a float16 loss."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, final

from treadle.amp import GradScaler, autocast
from treadle.backends.base import Device
from treadle.core.tensor import Tensor
from treadle.fabric import nested, options
from treadle.ir.dtypes import DType, bfloat16, float16, float32, float64
from treadle.nn import Parameter
from treadle.ops.elementwise import where
from treadle.ops.promotion import get_default_dtype, set_default_dtype

_DTYPES: Mapping[str, DType] = {
    "32-true": float32,
    "64-true": float64,
    "bf16-true": bfloat16,
    "bf16-mixed": bfloat16,
    "16-mixed": float16,
}
_ALIASES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
#: A gradient that is not finite at this loss scale has not overflowed because of the scale.
_SMALLEST_SCALE = 2.0**-14


@final
class Precision:
    """What a `precision=` setting means on one device."""

    _read_when_called = ("scaler",)

    def __init__(self, setting: str | int, device: Device) -> None:
        self.name = options.choice("precision", str(setting), _DTYPES, **_ALIASES)
        self.dtype = _DTYPES[self.name]
        self.is_mixed = self.name.endswith("mixed")
        #: The dtype that weights are given; None if they keep their own.
        self.weights = None if self.is_mixed or self.dtype is float32 else self.dtype
        self.scaler = GradScaler(device.type) if self.name == "16-mixed" else None
        self._device = device

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """In this block, new tensors have the dtype of the weights."""
        before = get_default_dtype()
        if self.weights in (None, before):
            yield
            return
        set_default_dtype(self.dtype)
        try:
            yield
        finally:
            set_default_dtype(before)

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """The block that a forward pass runs in."""
        return autocast(self._device.type, self.dtype) if self.is_mixed else self.initializing()

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Cast floats to `dtype`, compute, and cast the floats of the result to the default."""
        args, kwargs = nested.mapped(functools.partial(_cast, self.dtype), (args, kwargs))
        with self.computing():
            result = function(*args, **kwargs)
        return nested.mapped(functools.partial(_cast, get_default_dtype()), result)

    # Loss scaling. Gradients are divided by the scale as soon as they exist, so that clipping,
    # accumulation and any number of optimizers only ever see true gradients.

    def scaled(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def unscaled(self, grad: Tensor) -> Tensor:
        """An overflow comes out as NaN, which no clamp can turn into a number."""
        if self.scaler is None:
            return grad
        return where(grad.isfinite(), grad / self.scaler._scale, float("nan")).to(grad.dtype)

    def backward(
        self, loss: Tensor, parameters: Sequence[Tensor], *args: Any, **kwargs: Any
    ) -> None:
        """Add the gradients of `loss` to `.grad`, by way of the scale for `parameters`."""
        if self.scaler is None:
            loss.backward(*args, **kwargs)
            return
        earlier = {p: p.grad for p in parameters}
        for p in earlier:
            p.grad = None
        try:
            self.scaled(loss).backward(*args, **kwargs)
        finally:
            for p, old in earlier.items():
                new = None if p.grad is None else self.unscaled(p.grad)
                p.grad = old if new is None else new if old is None else old + new

    def is_fault(self, norm: Tensor, loss: Tensor) -> Tensor:
        """Whether the gradient norm is not finite, for a reason that no scale would cure."""
        if self.scaler is None:
            return ~norm.isfinite()
        return ~norm.isfinite() & (~loss.isfinite() | (self.scaler._scale <= _SMALLEST_SCALE))

    def step_unless_overflowed(self, step: Callable[[], Any], norm: Tensor) -> Any:
        """Call `step` if the gradient norm is finite, and adjust the scale."""
        assert self.scaler is not None
        stepper = _Stepper(step)
        self.scaler._overflows[stepper] = ~norm.isfinite()
        try:
            return self.scaler.step(stepper)
        finally:
            self.scaler.update()


class _Stepper:
    """As much of an optimizer as the scaler needs, once the gradients are unscaled."""

    def __init__(self, step: Callable[[], Any]) -> None:
        self.step = step


def _cast(dtype: DType, x: Any) -> Any:
    # A parameter is known by its identity, which a cast would lose.
    is_data = isinstance(x, Tensor) and not isinstance(x, Parameter)
    return x.to(dtype) if is_data and x.dtype.is_floating_point else x
