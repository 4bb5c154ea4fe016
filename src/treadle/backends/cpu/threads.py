"""How many threads compute."""

from __future__ import annotations

import contextlib
import math
import operator
import os
from pathlib import Path

_MOST_THREADS = 1024
_QUOTA_FILES = (
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)

#: What `set_num_threads` was given, or the default once it has been looked up.
chosen: int | None = None


def available_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = map(int, " ".join(Path(file).read_text() for file in files).split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def get_num_threads() -> int:
    """How many threads compute, the calling one included."""
    if chosen is None:
        setting = os.environ.get("TREADLE_NUM_THREADS")
        if setting and not (setting.isdecimal() and 0 < int(setting) <= _MOST_THREADS):
            raise ValueError(
                f"TREADLE_NUM_THREADS must be a number from 1 to {_MOST_THREADS}, not {setting!r}."
            )
        set_num_threads(int(setting) if setting else available_cores())
    assert chosen is not None
    return chosen


def set_num_threads(count: int) -> None:
    """Compute on `count` threads from now on. Results do not depend on it."""
    global chosen
    if not 0 < operator.index(count) <= _MOST_THREADS:
        raise ValueError(f"set_num_threads: expected 1 to {_MOST_THREADS}, but got {count}.")
    chosen = operator.index(count)
