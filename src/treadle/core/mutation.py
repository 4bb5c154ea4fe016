"""Writes that reach every tensor on the same memory, and its history."""

from __future__ import annotations

from collections.abc import Sequence
from typing import final

from treadle.backends.cpu import CPU
from treadle.core import epoch
from treadle.core.errors import CaptureError
from treadle.core.fused import Fused
from treadle.core.mode import mode, using
from treadle.core.tape import Node, edge_of
from treadle.core.tensor import Chain, Tensor, leaked, require_writable, root
from treadle.core.trace import through, write_through
from treadle.ir.op import THREADED_COPY, Needs
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.views import expand


@final
class _Write(Node):
    """The history of a base after the view at the end of `chain` was overwritten."""

    __slots__ = ("chain",)

    def __init__(self, base: Tensor, chain: Chain, new: Tensor, derived: bool) -> None:
        self.chain = chain
        # What is wholly overwritten is owed only zeros, and none if it gets a gradient anyway.
        superseded = derived and not chain and new.requires_grad
        super().__init__((None if superseded else edge_of(base), edge_of(new)), (base,))

    def __repr__(self) -> str:
        return "<copy_ backward>"

    def backward(self, grads: Sequence[Tensor | None], needs: Needs) -> Sequence[Tensor | None]:
        part = through(self.chain, grads[0])
        rest = write_through(self.chain, grads[0], zeros(part, part)) if needs[0] else None
        return rest, part


def may_overlap(x: Tensor, y: Tensor) -> bool:
    """Only the memory that NumPy lends can overlap that of another storage."""
    return x._storage is y._storage or (x._storage.lent and y._storage.lent)


@Fused.with_lengths
def _copy(target: Tensor, new: Tensor) -> None:
    write(target, expand(new, shape=target._shape))


def _store(target: Tensor, new: Tensor) -> None:
    storage, array = target._storage, target._array
    if array is None or new._array is None:
        raise leaked()
    if array.size > THREADED_COPY and storage.backend is CPU and not may_overlap(target, new):
        with using(keeper=None):  # it has been told
            _copy(target._alias(), new._alias())
        return
    storage.version += 1
    if array.size:  # an empty broadcast is read-only
        storage.backend.assign(array, new._array)


def write(target: Tensor, new: Tensor, *, derived: bool = False) -> None:
    """Give `target` the values of `new`, which has its shape and dtype, and its history too.

    `derived` says that `new` was computed from `target`. Eagerly on the CPU, a `new` that needs no
    gradient may also broadcast.
    """
    trace, storage = mode.trace, target._storage
    base = target
    if target._base is not None and target._base[0]._storage is storage:
        base = root(target._base[0])
    tracked = mode.grad and target.dtype.is_inexact and (base.requires_grad or new.requires_grad)
    if tracked and base._requires_grad and base._edge is None:
        raise RuntimeError(
            "A leaf tensor that needs a gradient, or a view of one, is being used in an in-place "
            "operation. Do that under treadle.no_grad(), or on a .clone()."
        )
    require_writable(target)
    if mode.keeper is not None:
        mode.keeper.after_read((new,))
        mode.keeper.before_write(target)

    if trace is not None:
        if tracked and storage.array is not None:
            raise CaptureError.at(
                f"A tensor from outside {trace.name} is given values that need a gradient, and a "
                "replay could not leave their history on it.",
                "Write value.detach(), or write under treadle.no_grad().",
            )
        trace.write(target, new)
    else:
        _store(target, new)
    if tracked:
        _Write(base, target._chain[len(base._chain) :], new, derived)
        if storage.watched:
            epoch.bump()
