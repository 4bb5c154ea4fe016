"""Subclasses of `Tensor` that define `__torch_function__`, as torchvision's images and boxes do.

Their public methods go through it. Functions and operators do not, and give plain tensors.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from treadle.core.tensor import Tensor

_disabled = ContextVar("DisableTorchFunctionSubclass", default=False)


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    token = _disabled.set(True)
    try:
        yield
    finally:
        _disabled.reset(token)


def as_subclass(self: Tensor, cls: type[Tensor]) -> Tensor:
    """A view of the whole tensor that has the class `cls`."""
    view = Tensor.view(self, self._shape)
    view.__class__ = cls
    return view


def _routed(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _disabled.get():
            return method(self, *args, **kwargs)
        return self.__torch_function__(method, (type(self),), (self, *args), kwargs)

    return call


def _adopt(cls: type[Tensor]) -> None:
    if isinstance(dtype := vars(cls).get("dtype"), property) and dtype.fset is None:
        # It hides the slot that copying and unpickling fill.
        cls.dtype = dtype.setter(vars(Tensor)["dtype"].__set__)  # type: ignore[assignment]
    if "__torch_function__" not in vars(cls):
        return
    for name, method in vars(Tensor).items():
        is_public = isinstance(method, FunctionType) and not name.startswith("_")
        if is_public and method is not as_subclass and getattr(cls, name) is method:
            setattr(cls, name, _routed(method))


def _default(
    cls: type[Tensor], func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    with disabled():
        result = func(*args, **(kwargs or {}))
    return as_subclass(result, cls) if type(result) is Tensor else result


def install() -> None:
    members = {
        "as_subclass": as_subclass,
        "__init_subclass__": classmethod(_adopt),
        "__torch_function__": classmethod(_default),
    }
    for name, member in members.items():
        setattr(Tensor, name, member)
