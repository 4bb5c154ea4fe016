"""How many threads compute."""

from __future__ import annotations

import operator
import os

from treadle.system import available_cores

_MOST_THREADS = 1024

#: What `set_num_threads` was given, or the default once it has been looked up.
chosen: int | None = None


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
