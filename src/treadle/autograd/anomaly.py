"""Find the operation whose gradient is the first NaN."""

from __future__ import annotations

from contextlib import ContextDecorator
from typing import final

from treadle.core import epoch
from treadle.core.tape import anomaly


def is_anomaly_enabled() -> bool:
    """Whether `set_detect_anomaly` or `detect_anomaly` is in force."""
    return anomaly.enabled


def _set(enabled: bool, check_nan: bool) -> tuple[bool, bool]:
    """Change the setting, and return the one before."""
    before = anomaly.enabled, anomaly.check_nan
    anomaly.enabled, anomaly.check_nan = bool(enabled), bool(check_nan)
    epoch.bump()
    return before


@final
class set_detect_anomaly:
    """Make errors in a backward pass name the line of the forward call, and make NaN an error.

    It holds for all threads, from the call on, or for a `with` block.
    """

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = _set(mode, check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _set(*self._before)


@final
class detect_anomaly(ContextDecorator):
    """`set_detect_anomaly(True)` for a block or a function."""

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan
        self._before: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._before.append(_set(True, self._check_nan))

    def __exit__(self, *error: object) -> None:
        _set(*self._before.pop())
