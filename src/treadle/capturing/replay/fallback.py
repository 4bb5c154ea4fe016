"""Run a call eagerly because its program could not serve it, and keep it a transaction."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, final

from treadle.backends.interrupts import Uninterrupted
from treadle.core.mode import mode, using
from treadle.core.storage import Storage
from treadle.core.tape import Keeper
from treadle.core.tensor import Tensor
from treadle.ir.types import Array


@final
class Fallback(Keeper):
    """One such call. It copies each storage before the first write to it.

    Args:
        tensors: those whose `.grad` the call may set.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.is_undone = False
        self._grads = [(x, x._grad) for x in tensors]
        self._before: dict[Storage, tuple[Array, int]] = {}

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            with using(keeper=self):
                return function(*args)
        except BaseException:
            self.undo()
            raise

    def on_write(self, target: Tensor) -> None:
        if (storage := target._storage) not in self._before and storage.array.size:
            self._before[storage] = storage.array.copy(), storage.version

    def undo(self) -> None:
        with Uninterrupted():
            # The latest first, since memory that NumPy lends may be in two storages.
            while self._before:
                storage, (values, version) = self._before.popitem()
                storage.backend.assign(storage.array, values)
                storage.version = version
            for x, grad in self._grads:
                x._grad = grad
            self.is_undone = True


def undo_fallback() -> None:
    """If the caller runs in a fallback, take back all that this has stored."""
    if type(mode.keeper) is Fallback:
        mode.keeper.undo()
