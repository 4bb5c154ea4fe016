"""When to trace a function again although its guards hold, to see that it still does the same."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

#: A recording looks at the clock once in so many replays.
CALLS_BETWEEN_CHECKS = 16
#: After an audit, so many times its duration pass before the next, of any function.
_SPACING = 128

_next = 0.0


def is_due() -> bool:
    return time.perf_counter() >= _next


@contextlib.contextmanager
def paid_for() -> Iterator[None]:
    """Put off the next audit for the time of this trace. A first trace shows what one will cost."""
    global _next
    start = time.perf_counter()
    try:
        yield
    finally:
        end = time.perf_counter()
        _next = max(_next, end + (end - start) * _SPACING)
