"""Write logs for TensorBoard. This needs the `tensorboard` extra."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from treadle.capturing import trees
from treadle.core.tensor import Tensor
from treadle.ops.promotion import widened


@contextlib.contextmanager
def _eager_imports() -> Iterator[None]:
    """Protobuf's modules import each other for side effects, which `-X lazy_imports=all` skips."""
    with contextlib.ExitStack() as stack:
        if sys.version_info >= (3, 15):
            stack.callback(sys.set_lazy_imports, sys.get_lazy_imports())
            sys.set_lazy_imports("normal")
        yield


try:
    with _eager_imports():
        import tensorboardX
except ModuleNotFoundError as error:
    error.add_note("SummaryWriter needs Treadle's tensorboard extra: pip install tensorboardX")
    raise

__all__ = ["SummaryWriter"]

_files = itertools.count()


def _as_array(x: Any) -> Any:
    return widened(x.detach()).cpu().numpy() if isinstance(x, Tensor) else x


def _taking_tensors(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def add(self: SummaryWriter, *args: Any, **kwargs: Any) -> None:
        args, kwargs = trees.mapped(_as_array, (args, kwargs))
        method(self, *args, **kwargs)

    return add


class SummaryWriter(tensorboardX.SummaryWriter):  # type: ignore[misc]
    """Writes event files into `log_dir`, by default a new folder under `runs`."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        folder = log_dir and os.fspath(log_dir)
        super().__init__(folder, comment, purge_step, max_queue, flush_secs, filename_suffix)
        self.log_dir = self.logdir

    @property
    def _filename_suffix(self) -> str:
        """tensorboardX names a file after the second, and overwrites one from the same second."""
        return f".{os.getpid()}.{next(_files)}{self._suffix}"

    @_filename_suffix.setter
    def _filename_suffix(self, suffix: str) -> None:
        self._suffix = suffix

    def flush(self) -> None:
        """Write all events so far to their files."""
        for writer in (self.all_writers or {}).values():
            # tensorboardX leaves out what is still queued, which only stopping its thread awaits.
            if not (events := writer.event_writer)._closed:
                events._worker.stop()
                events._closed = True
                events.reopen()
        super().flush()

    def get_logdir(self) -> str:
        """The folder of the event files."""
        return self.log_dir

    def add_graph(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported."""
        raise NotImplementedError("Treadle lacks add_graph. See `explain` of a captured function.")


for _name, _method in vars(tensorboardX.SummaryWriter).items():
    if _name.startswith("add_") and _name not in vars(SummaryWriter):
        setattr(SummaryWriter, _name, _taking_tensors(_method))
