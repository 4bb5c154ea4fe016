"""The settings of the calling thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.core.tape import Keeper
    from treadle.core.trace import Trace
    from treadle.ir.dtypes import DType


class Mode(threading.local):
    #: Whether operations are recorded on the tape.
    grad: bool = True
    #: Whether the user's code has turned that off. `jvp` has to know.
    paused: bool = False
    #: Whether the running backward pass is one that `jvp` will transpose.
    transposing: bool = False
    #: The trace that takes operations in place of running them.
    trace: Trace | None = None
    #: What decides, in place of the tape, which saved tensors stay in memory.
    keeper: Keeper | None = None
    #: Each type of device on which autocast is on, with its 16-bit dtype.
    autocast: tuple[tuple[str, DType], ...] = ()


mode = Mode()


@contextmanager
def using(**settings: Any) -> Iterator[None]:
    """Change `mode` for a block. Inside a trace, `using(trace=None)` makes real tensors."""
    before = {name: getattr(mode, name) for name in settings}
    try:
        vars(mode).update(settings)
        yield
    finally:
        vars(mode).update(before)
