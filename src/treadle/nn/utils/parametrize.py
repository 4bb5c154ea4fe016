"""Weights that a chain of modules computes from other tensors, each time that they are read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, final

from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.ir.types import type_of
from treadle.nn.containers import ModuleDict, ModuleList
from treadle.nn.module import Module
from treadle.nn.parameter import Parameter, settled

_cache: ContextVar[dict[Any, Tensor] | None] = ContextVar("parametrize.cached", default=None)


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Within the block, each parametrized tensor is computed once."""
    outer = _cache.get()
    token = _cache.set({} if outer is None else outer)
    try:
        yield
    finally:
        _cache.reset(token)


@final
class ParametrizationList(ModuleList):
    """The parametrizations of one tensor, and what they start from.

    That is `original`, or `original0`, `original1`, ... if the first one takes several tensors.
    """

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        super().__init__(modules)
        self.unsafe = unsafe
        before = original.detach()
        start = self._inverse(before, strict=False)
        self.is_tensor = isinstance(start, Tensor)
        self.ntensors = 1 if self.is_tensor else len(start)
        if self.is_tensor:
            # It stays the same object, which an optimizer may hold already.
            if start is not before:
                original._rebind(settled(start))
            self._hold("original", original)
        else:
            for name, x in zip(self._names(), start, strict=True):
                is_learned = isinstance(original, Parameter)
                self._hold(name, Parameter(x.clone(), original.requires_grad) if is_learned else x)
        try:
            if not unsafe:
                _require_like(self(), before)
        except BaseException:
            original._rebind(before)
            raise

    def _hold(self, name: str, x: Tensor) -> None:
        if isinstance(x, Parameter):
            self.register_parameter(name, x)
        else:
            self.register_buffer(name, x)

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    def _originals(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names()]

    def _inverse(self, value: Any, strict: bool) -> Any:
        """Unless `strict`, a parametrization without an inverse counts as the identity."""
        with using(grad=False):
            for module in reversed(list(self)):
                try:
                    if not hasattr(module, "right_inverse"):
                        name = type(module).__name__
                        raise NotImplementedError(f"{name} needs a right_inverse for assignment.")
                    value = module.right_inverse(value)
                except NotImplementedError:
                    if strict:
                        raise
        return value

    def right_inverse(self, value: Tensor) -> None:
        """Set the originals so that the parametrized tensor is `value`."""
        start = self._inverse(value, strict=True)
        parts = [start] if isinstance(start, Tensor) else start
        pairs = list(zip(parts, self._originals(), strict=True))
        for new, original in pairs:
            _require_like(new, original)
        with using(grad=False):
            for new, original in pairs:
                original.copy_(new)

    def forward(self) -> Tensor:
        first, *others = self
        x = first(*self._originals())
        for module in others:
            x = module(x)
        return x


def _require_like(x: object, like: Tensor) -> None:
    if not isinstance(x, Tensor) or (x.shape, x.dtype) != (like.shape, like.dtype):
        got = type_of(x) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"Expected a parametrization to give {type_of(like)}, but got {got}.")


@final
@dataclass(frozen=True)
class _Parametrized:
    """The rule of a module's derived attribute."""

    name: str

    def __call__(self, module: Module) -> Tensor:
        chain, cache = module.parametrizations[self.name], _cache.get()
        if cache is None:
            return chain()
        # A value from outside a recording would be a constant in it.
        if (key := (chain, mode.trace)) not in cache:
            cache[key] = chain()
        return cache[key]

    def assign(self, module: Module, value: Tensor) -> None:
        module.parametrizations[self.name].right_inverse(value)


def register_parametrization[M: Module](
    module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> M:
    """Make `module.<tensor_name>` the result of `parametrization` on what it was.

    If that has a method `right_inverse`, the tensor keeps its value, and can be assigned to.
    Unless `unsafe`, it must keep the shape and the dtype.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            before = getattr(module, tensor_name)
            _require_like(parametrization(before), before)
        module.parametrizations[tensor_name].append(parametrization)
        return module
    original = {**module._parameters, **module._buffers}.get(tensor_name)
    if original is None:
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {tensor_name!r}.")
    chain = ParametrizationList([parametrization], original, unsafe)
    delattr(module, tensor_name)
    if "parametrizations" not in module._modules:
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = chain
    module._derived = {**module._derived, tensor_name: _Parametrized(tensor_name)}
    return module


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor of `module` is parametrized, or without a name, any."""
    names = [name for name, rule in module._derived.items() if isinstance(rule, _Parametrized)]
    return bool(names) if tensor_name is None else tensor_name in names


def remove_parametrizations[M: Module](
    module: M, tensor_name: str, leave_parametrized: bool = True
) -> M:
    """Make the tensor an ordinary one again, with the value that it has or else its original."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__} has no parametrization of {tensor_name!r}.")
    chain = module.parametrizations[tensor_name]
    if chain.is_tensor:
        tensor = chain.original
        if leave_parametrized:
            tensor._rebind(settled(chain().detach()))
    elif not leave_parametrized:
        raise ValueError(f"{tensor_name!r} comes from several tensors, so it has no one original.")
    else:
        value, first = chain().detach(), chain.original0
        tensor = Parameter(value, first.requires_grad) if isinstance(first, Parameter) else value
    module._derived = {name: rule for name, rule in module._derived.items() if name != tensor_name}
    del module.parametrizations[tensor_name]
    if not module.parametrizations:
        del module.parametrizations
    if isinstance(tensor, Parameter):
        module.register_parameter(tensor_name, tensor)
    else:
        module.register_buffer(tensor_name, tensor)
    return module


def type_before_parametrizations(module: Module) -> type:
    """The class of `module`, which parametrizing it does not change."""
    return type(module)
