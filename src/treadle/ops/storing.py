"""Store the result of an operation in a tensor that exists: in-place forms, and `out=`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.core.fused import Fused, shared_backend
from treadle.core.mode import mode
from treadle.core.mutation import write
from treadle.core.tensor import Tensor, not_a_tensor
from treadle.core.views import become_view
from treadle.ir.op import SMALL
from treadle.ir.primitives.pointwise import cast, copy
from treadle.ir.types import DTypeError, ShapeError
from treadle.ops.promotion import can_cast


def updating(name: str, compute: Callable[..., Tensor], *, fuse: bool) -> Callable[..., Tensor]:
    """The method `name`, which stores the result of `compute` in its first argument."""

    def update(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        old = self
        if mode.grad and _any_needs_grad(self, *args, *kwargs.values()):
            # The write would spoil whatever the derivative rule saves of this tensor.
            old = copy(self)
            args = tuple([old if x is self else x for x in args])
        elif fuse and _is_large_float(self) and all(map(_is_fusible, (*args, *kwargs.values()))):
            values = (*args, *kwargs.values())
            _update(self, *values, name=name, compute=compute, keywords=tuple(kwargs))
            return self
        store(name, self, compute(old, *args, **kwargs))
        return self

    return update


def reshaping(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The method that turns a tensor itself into its `view`."""

    def change(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        become_view(self, lambda x: view(x, *args, **kwargs))
        return self

    return change


def store(name: str, target: Tensor, new: Tensor) -> None:
    """Write the result of the in-place operation `name`, if `target` can hold it."""
    if new._shape != target._shape:
        raise ShapeError(
            f"{name}: a result of shape {list(new._shape)} does not fit into the tensor of shape "
            f"{list(target._shape)} that is updated in place."
        )
    if new.dtype is not target.dtype:
        new = _cast_to_store(name, target, new)
    write(target, new, derived=True)


def _cast_to_store(name: str, target: Tensor, new: Tensor) -> Tensor:
    if not can_cast(new.dtype, target.dtype):
        raise DTypeError(
            f"{name}: a {new.dtype.name} result cannot be stored in place in a tensor of "
            f"{target.dtype.name}."
        )
    return new if new.dtype is target.dtype else cast(new, dtype=target.dtype)


def store_out(name: str, out: Any, result: Any) -> Any:
    """What `name(..., out=out)` returns. An `out` without elements takes the result's shape."""
    if isinstance(result, tuple):
        if not isinstance(out, tuple | list) or len(out) != len(result):
            raise TypeError(f"{name}: expected out to be a tuple of {len(result)} tensors.")
        stored = [store_out(name, *pair) for pair in zip(out, result, strict=True)]
        return getattr(result, "_make", tuple)(stored)
    if not isinstance(out, Tensor):
        raise not_a_tensor(f"{name}(out=)", out)
    shared_backend(name, (out, result))
    new = _cast_to_store(name, out, result)
    if out._shape != new._shape:
        if 0 not in out._shape:
            raise ShapeError(
                f"{name}: a result of shape {list(new._shape)} does not fit into out, of shape "
                f"{list(out._shape)}. Pass a tensor of that shape, or one without elements."
            )
        take_memory(out, out.new_empty(new._shape))
    write(out, new)
    return out


def take_memory(x: Tensor, other: Tensor) -> None:
    """Put `x` on the memory of `other`. A trace allows that for a tensor that it has made."""
    trace = mode.trace
    if trace is not None and x._array is None and x._storage not in trace.inputs:
        x._become(other)
    else:
        x._rebind(other)


@Fused.with_lengths
def _update(self: Tensor, *values: Any, name: str, compute: Any, keywords: tuple[str, ...]) -> None:
    count = len(values) - len(keywords)
    kwargs = dict(zip(keywords, values[count:], strict=True))
    store(name, self, compute(self, *values[:count], **kwargs))


def _any_needs_grad(*arguments: Any) -> bool:
    for x in arguments:  # noqa: SIM110  (a generator costs as much as a small operation)
        if isinstance(x, Tensor) and x.requires_grad:
            return True
    return False


def _is_large_float(x: Tensor) -> bool:
    """Integers are left out, because what is checked of a number is not checked of a tensor."""
    is_large = x._array is not None and x._array.size > SMALL
    return is_large and x.dtype.is_floating_point and mode.trace is None


def _is_fusible(x: Any) -> bool:
    return x is None or isinstance(x, Tensor) or type(x) in (bool, int, float)
