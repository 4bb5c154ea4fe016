"""Views, and writes that reach every tensor on the same memory, and its history."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import final

from treadle.core import epoch
from treadle.core.errors import CaptureError
from treadle.core.mode import mode, using
from treadle.core.tape import Node, edge_of
from treadle.core.tensor import Chain, Tensor, leaked, make
from treadle.core.tensor import require_writable as require_writable
from treadle.core.trace import through, write_through
from treadle.ir.op import Needs, Params
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.pointwise import copy
from treadle.ir.primitives.views import View, reshape


def take_view(view: View, x: Tensor, params: Params) -> Tensor:
    """`view` of `x`, not yet on the tape. A reshape that strides cannot express views a copy."""
    array = x._array
    if view is reshape and not can_reshape(x, params["shape"]):
        return take_view(view, copy(x._alias()), params)._alias()
    if array is None:
        shape = view.infer(x, **params).shape
    else:
        try:
            array = view.reference(x._storage.backend.xp, array, **params)
        except ValueError:
            view.infer(x, **params)  # says what is wrong in our own words
            raise
        shape = array.shape
    result = make(x._storage, array, shape, x.dtype, (*x._chain, (view, params)))
    if mode.grad:
        base = x if x._base is None else _root(x)
        result._base = (base, base._edge)
    return result


def can_reshape(x: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `x` can take `shape` without a copy."""
    if x._array is not None and x._array.flags.c_contiguous:
        return True
    return reshape.layout(x._layout(), shape=shape) is not None


def become_view(x: Tensor, view: Callable[[Tensor], Tensor]) -> None:
    """Turn `x` itself into `view(x)`, as `unsqueeze_` does."""
    trace, storage = mode.trace, x._storage
    if x.requires_grad and x.is_leaf:
        raise RuntimeError("A leaf tensor that needs a gradient cannot change its shape in place.")
    if trace is not None and (storage.array is not None or storage in trace.inputs):
        raise CaptureError.at(
            f"A tensor from outside {trace.name} changes its shape in place, which a replay would "
            "not do again.",
            "Use the method without the final underscore.",
        )
    former = x._alias()
    former._become(x)
    with using(grad=True):
        x._become(view(former))
    if storage.watched:
        epoch.bump()


def _root(base: Tensor) -> Tensor:
    """`base`, or its former self if it has since become a view."""
    while base._base is not None:
        base = base._base[0]
    return base


def _rejoin(view: Tensor) -> None:
    """Renew the history of a view whose base has got a new one."""
    assert view._base is not None
    base, seen = view._base
    if base._base is not None:
        base = _root(base)
    if base._edge is not seen and base._storage is view._storage:
        with using(grad=True):
            renewed = through(view._chain[len(base._chain) :], base)
        view._edge, view._requires_grad = renewed._edge, renewed._requires_grad
        view._base = (base, base._edge)


Tensor._rejoin = _rejoin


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


def write(target: Tensor, new: Tensor, *, derived: bool = False) -> None:
    """Give `target` the values of `new`, which has its shape and dtype, and its history too.

    `derived` says that `new` was computed from `target`. Eagerly on the CPU, a `new` that needs no
    gradient may also broadcast.
    """
    trace, storage = mode.trace, target._storage
    base = target
    if target._base is not None and target._base[0]._storage is storage:
        base = _root(target._base[0])
    tracked = (
        mode.grad and target.dtype.is_floating_point and (base.requires_grad or new.requires_grad)
    )
    if tracked and base._requires_grad and base._edge is None:
        raise RuntimeError(
            "A leaf tensor that needs a gradient, or a view of one, is being used in an in-place "
            "operation. Do that under treadle.no_grad(), or on a .clone()."
        )
    require_writable(target)
    if mode.keeper is not None:
        mode.keeper.before_write(target)

    if trace is not None:
        if tracked and storage.array is not None:
            raise CaptureError.at(
                f"A tensor from outside {trace.name} is given values that need a gradient, and a "
                "replay could not leave their history on it.",
                "Write value.detach(), or write under treadle.no_grad().",
            )
        trace.write(target, new)
    elif target._array is None or new._array is None:
        raise leaked()
    else:
        storage.version += 1
        if target._array.size:  # an empty broadcast is read-only
            storage.backend.assign(target._array, new._array)
    if tracked:
        _Write(base, target._chain[len(base._chain) :], new, derived)
        if storage.watched:
            epoch.bump()
