"""Tensors that tell a module how to hold them: buffers, and those whose shape is not yet known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, Self, final

from treadle.core.tensor import Tensor, not_a_tensor
from treadle.ir.dtypes import DType
from treadle.nn.parameter import Parameter, allocate
from treadle.ops.creation import empty


class Buffer(Tensor):
    """Assigned to an attribute of a module, it is registered as by `register_buffer`."""

    persistent: bool = True

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        data = empty(0) if data is None else data
        if not isinstance(data, Tensor):
            raise not_a_tensor("Buffer", data)
        self: Any = data._as(cls, data.requires_grad)
        self.persistent = persistent
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


class Uninitialized(Tensor):
    """A tensor of a lazy layer. It has a dtype and a device, and learns its shape later."""

    cls_to_become: ClassVar[type[Tensor]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def materialize(
        self, shape: Sequence[int], device: Any = None, dtype: DType | None = None
    ) -> None:
        """Become an ordinary tensor of `shape`, without values. Optimizers keep hold of it."""
        like = empty(0, device=device or self.device, dtype=dtype or self.dtype)
        self._rebind(allocate(like, tuple(shape)))
        self.__class__ = self.cls_to_become  # type: ignore[assignment]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "This tensor of a lazy layer has no shape or values yet. Call the model once first."
        )

    shape = property(_refuse)
    size = numel = nelement = detach = _refuse

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.requires_grad, str(self.device), self.dtype), vars(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = type(self)(self.requires_grad, self.device, self.dtype)
        vars(twin).update(vars(self))
        return twin


@final
class UninitializedParameter(Uninitialized, Parameter):
    """A parameter whose shape a lazy layer finds from its first input."""

    cls_to_become = Parameter

    def __new__(
        cls, requires_grad: bool = True, device: Any = None, dtype: DType | None = None
    ) -> Any:
        return Parameter.__new__(cls, empty(0, device=device, dtype=dtype), requires_grad)


@final
class UninitializedBuffer(Uninitialized, Buffer):
    """A buffer whose shape a lazy layer finds from its first input."""

    cls_to_become = Buffer

    def __new__(
        cls,
        requires_grad: bool = False,
        device: Any = None,
        dtype: DType | None = None,
        persistent: bool = True,
    ) -> Any:
        data = empty(0, device=device, dtype=dtype, requires_grad=requires_grad)
        return Buffer.__new__(cls, data, persistent=persistent)


def is_lazy(tensor: object) -> bool:
    """Whether `tensor` still waits for its shape."""
    return isinstance(tensor, Uninitialized)
