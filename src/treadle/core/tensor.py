"""The Tensor class: its state. Its operations are attached by `treadle.ops`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from treadle.backends.base import Backend, Device
from treadle.core import epoch
from treadle.core.errors import CaptureError
from treadle.core.methods import Methods
from treadle.core.missing import lacking
from treadle.core.mode import mode, using
from treadle.core.storage import Storage
from treadle.ir.dtypes import BY_NUMPY, DType
from treadle.ir.op import Op, Params
from treadle.ir.primitives.complex import RETYPING, as_complex
from treadle.ir.primitives.strides import restride
from treadle.ir.primitives.views import View, expand
from treadle.ir.types import Array, DTypeError, Layout, Shape, ShapeError

if TYPE_CHECKING:
    from treadle.core.tape import Hooks, Node

#: The views that lead from a storage's own shape to a tensor.
type Chain = tuple[tuple[View, Params], ...]


class Size(tuple[int, ...]):
    """The shape of a tensor."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        part = tuple.__getitem__(self, key)
        return Size(part) if type(key) is slice else part

    def __add__(self, other: Any) -> Size:
        return Size(tuple.__add__(self, other))

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self)

    def __repr__(self) -> str:
        return f"treadle.Size({list(self)})"


class Tensor(Methods):
    """An n-dimensional array that can record how it was computed."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_array",
        "_base",
        "_chain",
        "_edge",
        "_grad",
        "_requires_grad",
        "_shape",
        "_storage",
        "dtype",
    )

    dtype: DType
    _shape: Shape
    _storage: Storage
    _chain: Chain
    #: The storage's array seen through the chain; None for a value that exists only in a trace.
    _array: Array
    _requires_grad: bool
    #: The tape node that made it and which of its results it is; None for a leaf.
    _edge: tuple[Node, int] | None
    #: For a view: the tensor that it shares its history with, and that tensor's `_edge` when the
    #: view's own was made. Once they differ, a write has outdated the view's.
    _base: tuple[Tensor, tuple[Node, int] | None] | None
    _grad: Tensor | None

    #: The hooks of a leaf, if it has any, stand under this name in its `__dict__`.
    _hooks: ClassVar[Hooks | None] = None
    #: How `Op.__call__` reaches dispatch. `treadle.ops` attaches it, as it does all operations.
    _apply: ClassVar[Callable[[Tensor, Op, Sequence[Any], Params], Any]]

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return Size(self._shape)

    @property
    def device(self) -> Device:
        """Where the memory is."""
        return self._storage.backend.device

    @property
    def requires_grad(self) -> bool:
        """Whether the tape records operations on it."""
        if self._base is not None:
            self._rejoin()
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if self._edge is not None:
            raise RuntimeError(
                "requires_grad can be changed only on a leaf, but this tensor was computed from "
                "others that need gradients. Use .detach() to get a leaf with the same values."
            )
        if not self.dtype.is_inexact:
            raise DTypeError(f"Only floating tensors can need gradients, not {self.dtype.name}.")
        self._requires_grad = bool(wanted)
        self._base = None
        if self._storage.watched:
            epoch.bump()

    @property
    def grad_fn(self) -> Node | None:
        """The step on the tape that made it; None for a leaf."""
        return self._edge[0] if self.requires_grad and self._edge else None

    @property
    def is_leaf(self) -> bool:
        """Whether it has no history."""
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that `backward` has found for it, or None."""
        return self._grad if mode.trace is None else mode.trace.grad_of(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and (grad._shape != self._shape or grad.dtype is not self.dtype):
            raise ShapeError(
                f"grad: expected {self.dtype.name} of shape {list(self._shape)}, like the tensor, "
                f"but got {grad.dtype.name} of shape {list(grad._shape)}."
            )
        if mode.trace is None:
            self._grad = grad
        else:
            mode.trace.set_grad(self, grad)

    @property
    def _version(self) -> int:
        trace, storage = mode.trace, self._storage
        return storage.version if trace is None else trace.version_of(storage)

    def _layout(self, steps: int | None = None) -> Layout:
        """Where its elements lie; with `steps`, after only so many of its views."""
        layout = self._storage.layout
        for view, params in self._chain[:steps]:
            layout = view.layout(layout, **params)  # type: ignore[assignment]
        return layout

    def _values(self, use: str) -> Array:
        """The array, for a `use` such as ".item()" that takes values out into Python."""
        if mode.trace is not None:
            raise CaptureError.at(
                f"{use} needs the value of a tensor, but {mode.trace.name} is being recorded.",
                "Return the tensor and read it after the call, or choose on the device with "
                "td.where.",
            )
        if self._array is None:
            raise leaked()
        if mode.keeper is not None:
            mode.keeper.after_read((self,))
        return self._array

    @property
    def _storage_dtype(self) -> DType:
        """A view, as of the real parts, may have another dtype than its storage."""
        for view, _ in self._chain:
            if view in RETYPING:
                return self.dtype.to_real() if view is as_complex else self.dtype.to_complex()
        return self.dtype

    def _rejoin(self) -> None:
        """Renew the history of a view whose base has got a new one."""
        assert self._base is not None
        base, seen = self._base
        if base._base is not None:
            base = root(base)
        if base._edge is not seen and base._storage is self._storage:
            renewed = base
            with using(grad=True):
                for view, params in self._chain[len(base._chain) :]:
                    renewed = view(renewed, **params)
            self._edge, self._requires_grad = renewed._edge, renewed._requires_grad
            self._base = (base, base._edge)

    def _alias(self) -> Tensor:
        """A new leaf on the same memory."""
        return make(self._storage, self._array, self._shape, self.dtype, self._chain)

    def _as(self, cls: type[Tensor], requires_grad: bool) -> Tensor:
        """A new leaf of the class `cls` on the same memory."""
        leaf = _allocate(cls)
        leaf._become(self._alias())
        leaf._requires_grad = requires_grad
        return leaf

    def _become(self, other: Tensor) -> None:
        """Initialise a new instance, of any subclass, with the whole state of `other`."""
        for slot in Tensor.__slots__:
            if not slot.startswith("__"):
                setattr(self, slot, getattr(other, slot))

    def _rebind(self, other: Tensor) -> None:
        """Take the memory of `other` in place of its own, as `tensor.data = other` does."""
        if mode.trace is not None:
            mode.trace.rebind(self, other)
            return
        watched = self._storage.watched
        self._storage, self._array, self._chain = other._storage, other._array, other._chain
        self._shape, self.dtype, self._base = other._shape, other.dtype, None
        if watched:
            epoch.bump()

    __hash__ = object.__hash__

    if not TYPE_CHECKING:  # type checkers would accept any name
        __getattr__ = staticmethod(lacking("Tensor", lambda: Tensor))


_allocate = object.__new__


def make(storage: Storage, array: Array, shape: Shape, dtype: DType, chain: Chain = ()) -> Tensor:
    """A leaf that needs no gradient."""
    tensor = _allocate(Tensor)
    tensor._storage = storage
    tensor._array = array
    tensor._shape = shape
    tensor.dtype = dtype
    tensor._chain = chain
    tensor._requires_grad = False
    tensor._edge = tensor._base = tensor._grad = None
    return tensor


def wrap(array: Array, backend: Backend) -> Tensor:
    """A tensor that takes `array` as its storage."""
    shape = array.shape
    return make(Storage(array, shape, backend), array, shape, BY_NUMPY[array.dtype])


def root(base: Tensor) -> Tensor:
    """`base`, or its former self if it has since become a view."""
    while base._base is not None:
        base = base._base[0]
    return base


def not_a_tensor(name: str, got: object) -> TypeError:
    return TypeError(f"{name}: expected a tensor, but got {type(got).__name__}.")


def require_writable(target: Tensor) -> None:
    storage = target._storage
    if not (target._chain or storage.lent):
        return
    if not storage.lent and all(v is not expand and v is not restride for v, _ in target._chain):
        return
    overlaps = any(params["walk"].may_overlap for view, params in target._chain if view is restride)
    if overlaps or any(target._layout(steps).repeats for steps in range(len(target._chain) + 1)):
        raise RuntimeError(
            "An in-place operation cannot write to a tensor in which several elements share one "
            "place in memory, as after expand() or unfold(), nor to a view of one. Write to a "
            ".clone() of it."
        )
    if storage.lent and not storage.array.flags.writeable:
        raise RuntimeError("An in-place operation cannot write to a read-only NumPy array.")


def leaked() -> CaptureError:
    return CaptureError.at(
        "This tensor was made while a function was being recorded, so it has no values.",
        "Return it from the captured function, or copy it into a tensor that was made outside.",
    )
