"""The wrapper that runs a module at a precision, and is otherwise the module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Self, final

from treadle.backends.base import Device
from treadle.core.tensor import Tensor
from treadle.core.watched import Watched
from treadle.fabric.precision import Precision
from treadle.ir.dtypes import DType
from treadle.nn import Module
from treadle.nn.hooks import Hooks
from treadle.ops.creation import empty
from treadle.ops.promotion import get_default_dtype

#: The wrapper has the very registries of the original, so nothing in them gains a prefix.
_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


@final
class FabricModule(Module):
    """What `Fabric.setup` makes of a module. `.module` is the original.

    `forward`, and each public method that the original's class adds, runs at the precision.
    """

    device: Device
    dtype: DType

    def __init__(self, module: Module, runner: Module, precision: Precision) -> None:
        """`runner` is what a strategy has made of `module`."""
        floats = (p for p in module.parameters() if p.dtype.is_floating_point)
        first = next(floats, empty(0, dtype=get_default_dtype()))
        vars(self).update(
            {name: vars(module)[name] for name in _SHARED},
            _forward_pre_hooks=Hooks(),
            _forward_hooks=Hooks(),
            _original=module,
            _runner=runner,
            _precision=precision,
            _synchronizes=True,
            device=first.device,
            dtype=first.dtype,
        )

    @property
    def module(self) -> Module:
        """The module that was set up."""
        return self._original

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._precision.call(self._runner, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "_original" not in vars(self) or name.startswith("__"):  # as while it is copied
            raise AttributeError(name, name=name, obj=self)
        value = getattr(self._original, name)
        is_method = isinstance(value, MethodType) and value.__self__ is self._original
        if is_method and not name.startswith("_"):
            return functools.wraps(value)(functools.partial(self._precision.call, value))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name == "forward":
            Watched.__setattr__(self, name, value)
        else:
            setattr(self._original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._original, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._original)})

    def __repr__(self) -> str:
        return f"FabricModule({self._original!r})"

    # What the original's class may have overridden.

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Module]]:
        return self._original.named_modules(*args, **kwargs)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return self._original.named_children()

    def parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._original.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.load_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return self._original.extra_repr()

    def apply(self, fn: Callable[[Module], object]) -> Self:
        self._original.apply(fn)
        return self

    def train(self, mode: bool = True) -> Self:
        for module in self._parts():
            module.train(mode)
        return self

    def _own_hooks(self, name: str) -> Hooks:
        return self._original._own_hooks(name)

    def _apply(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        for module in self._parts():
            module._apply(convert, *args, **kwargs)
        _follow(self, convert)
        for module in self.modules():
            _follow(module, convert)
        return self

    def _is_paused(self) -> bool:
        """Whether `no_backward_sync` is on. A recording guards the attributes that methods name."""
        return not self._synchronizes

    def _parts(self) -> list[Module]:
        return list(dict.fromkeys([self._runner, self._original]))

    # Containers.

    def __bool__(self) -> bool:
        return bool(self._original)

    def __len__(self) -> int:
        return len(self._original)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._original)

    def __getitem__(self, key: Any) -> Any:
        return self._original[key]


def _follow(module: Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Update the attributes `device` and `dtype`, where `module` has them."""
    device, dtype = vars(module).get("device"), vars(module).get("dtype")
    if isinstance(device, Device | str):
        module.device = convert(empty(0, device=device)).device
    if isinstance(dtype, DType):
        module.dtype = convert(empty(0, dtype=dtype)).dtype
