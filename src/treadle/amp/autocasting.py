"""Choose the dtypes that operations run in, for a block or a function."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, cast, final

from treadle.backends.base import Device
from treadle.core.mode import mode, using
from treadle.ir.dtypes import DType, bfloat16, float16

_USUAL_DTYPES = {"cpu": bfloat16, "cuda": float16}


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread is under `autocast` for such devices."""
    return Device(device_type).type in dict(mode.autocast)


def get_autocast_dtype(device_type: str) -> DType:
    """The dtype that autocast uses on such devices now, or would use by default."""
    return (_USUAL_DTYPES | dict(mode.autocast))[Device(device_type).type]


@final
class autocast:
    """In a block or a function, run products in 16 bits on devices of one type.

    They still sum in float32, and operations that need the range, such as losses, run in float32.
    Parameters and their gradients keep their dtype. Each thread has its own setting.

    Args:
        dtype: bfloat16 or float16; by default the first on the CPU and the second on a GPU.
        cache_enabled: a speed hint. Casts are never cached.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self.device = Device(device_type).type
        if not isinstance(dtype, DType | None):
            raise TypeError(f"autocast: expected a dtype such as treadle.bfloat16, not {dtype!r}.")
        self.fast_dtype = dtype or get_autocast_dtype(self.device)
        self.enabled = enabled and self.fast_dtype in (bfloat16, float16)
        if enabled and not self.enabled:
            message = f"autocast: {dtype} is no 16-bit float, so autocast is turned off."
            warnings.warn(message, stacklevel=2)
        self._before: list[tuple[tuple[str, DType], ...]] = []

    def _setting(self) -> tuple[tuple[str, DType], ...]:
        others = [pair for pair in mode.autocast if pair[0] != self.device]
        return tuple(sorted([*others, (self.device, self.fast_dtype)] if self.enabled else others))

    def __enter__(self) -> autocast:
        self._before.append(mode.autocast)
        mode.autocast = self._setting()
        return self

    def __exit__(self, *error: object) -> None:
        mode.autocast = self._before.pop()

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with using(autocast=self._setting()):
                return function(*args, **kwargs)

        return cast(F, wrapper)
