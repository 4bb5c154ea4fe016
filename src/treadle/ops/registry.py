"""How a function becomes `treadle.name`, `tensor.name()` and `tensor.name_()`.

A module of operations ends with `export(globals())`, which offers each function that it defines
under a name without a leading underscore. So a method that is no function is written `_name`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, overload

from treadle.core.fused import Fused
from treadle.core.mode import mode
from treadle.core.mutation import write
from treadle.core.tensor import Tensor, not_a_tensor
from treadle.core.views import memoised
from treadle.ir.op import SMALL
from treadle.ir.primitives.pointwise import cast, copy
from treadle.ir.types import DTypeError, ShapeError
from treadle.ops.promotion import can_cast

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def export(namespace: dict[str, Any]) -> None:
    """Set the `__all__` of a module to the public names that it defines itself."""
    namespace["__all__"] = [
        name
        for name, value in namespace.items()
        if not name.startswith("_") and getattr(value, "__module__", None) == namespace["__name__"]
    ]


def name_of(function: Callable[..., Any]) -> str:
    name = function.__name__
    return name if name.endswith("__") else name.lstrip("_")


def attach(member: Any, *names: str) -> None:
    """Put a function or a property on `Tensor`."""
    for name in names:
        setattr(Tensor, name, member)


@overload
def method[Function: Callable[..., Any]](function: Function, /) -> Function: ...
@overload
def method[Function: Callable[..., Any]](*aliases: str) -> Callable[[Function], Function]: ...
def method(*arguments: Any) -> Any:
    """Make a function of a tensor a method too: `@method`, or `@method("alias", ...)`.

    The function then refuses a first argument that is no tensor, and takes `axis=` for `dim=`.
    """

    def decorate(function: Callable[..., Any], *aliases: str) -> Callable[..., Any]:
        checked = _checked(function)
        has_dim = "dim" in inspect.signature(function).parameters
        attach(checked if has_dim else function, name_of(function), *aliases)
        return checked

    if arguments and callable(arguments[0]):
        return decorate(*arguments)
    return lambda function: decorate(function, *arguments)


def view_method[Function: Callable[..., Any]](function: Function) -> Function:
    """As `method`, for a function that only takes views, which are then `memoised`."""
    remembering = memoised(_checked(function))
    attach(remembering, name_of(function))
    return remembering  # type: ignore[return-value]


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if args and not isinstance(args[0], Tensor):
            raise not_a_tensor(name_of(function), args[0])
        if not kwargs:
            return function(*args)
        return function(*args, **_renamed(function, kwargs))

    return checked


def numpy_keywords[Function: Callable[..., Any]](function: Function) -> Function:
    """Let a function that is no method take `axis=` for `dim=`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **_renamed(function, kwargs)) if kwargs else function(*args)

    return wrapper  # type: ignore[return-value]


def _renamed(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if "axis" not in kwargs and "keepdims" not in kwargs:
        return kwargs
    renamed = {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
    if len(renamed) < len(kwargs):
        raise TypeError(f"{name_of(function)}: got one argument under two names: {list(kwargs)}.")
    return renamed


def in_place[Function: Callable[..., Any]](
    function: Function, *aliases: str, fuse: bool = False
) -> Function:
    """Derive the method `name_`, which stores the result of `function` in its first argument.

    With `fuse`, a large floating tensor is updated in one pass. The function must then accept
    a tensor without dimensions wherever it accepts a number.
    """
    name = name_of(function) + "_"

    def update(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        old = self
        if mode.grad and _any_needs_grad(self, *args, *kwargs.values()):
            # The write would spoil whatever the derivative rule saves of this tensor.
            old = copy(self)
            args = tuple([old if x is self else x for x in args])
        elif fuse and _is_large_float(self) and all(map(_is_fusible, (*args, *kwargs.values()))):
            _update(self, *args, *kwargs.values(), function=function, keywords=tuple(kwargs))
            return self
        store(name, self, function(old, *args, **kwargs))
        return self

    update.__name__ = update.__qualname__ = name
    update.__doc__ = f"The in-place form of `{name_of(function)}`."
    attach(update, name, *aliases)
    return function


def elementwise[Function: Callable[..., Any]](
    function: Function, name: str | None = None
) -> Function:
    """Offer `function`, which checks its own operands, as a method and in place."""
    if name is not None:
        function.__name__ = function.__qualname__ = name
    function.__doc__ = function.__doc__ or f"`{function.__name__}`, element by element."
    attach(function, function.__name__)
    return in_place(function, fuse=True)


def alias[Function: Callable[..., Any]](function: Function, name: str) -> Function:
    """Offer the method `function`, and its in-place form, under another name too."""
    attach(function, name)
    attach(getattr(Tensor, f"{function.__name__}_"), f"{name}_")
    return function


def store(name: str, target: Tensor, new: Tensor) -> None:
    """Write the result of the in-place operation `name`, if `target` can hold it."""
    if new._shape != target._shape:
        raise ShapeError(
            f"{name}: a result of shape {list(new._shape)} does not fit into the tensor of shape "
            f"{list(target._shape)} that is updated in place."
        )
    if new.dtype is not target.dtype:
        if not can_cast(new.dtype, target.dtype):
            raise DTypeError(
                f"{name}: a {new.dtype.name} result cannot be stored in place in a tensor of "
                f"{target.dtype.name}."
            )
        new = cast(new, dtype=target.dtype)
    write(target, new, derived=True)


@Fused
def _update(self: Tensor, *values: Any, function: Any, keywords: tuple[str, ...]) -> None:
    count = len(values) - len(keywords)
    kwargs = dict(zip(keywords, values[count:], strict=True))
    store(name_of(function) + "_", self, function(self, *values[:count], **kwargs))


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
