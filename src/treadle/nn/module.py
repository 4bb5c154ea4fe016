"""The base of all layers and models."""

from __future__ import annotations

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from treadle.backends.base import timelines
from treadle.core import epoch, scopes
from treadle.core.errors import user_frame
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.core.watched import WatchedDict
from treadle.nn.buffers import Buffer, is_lazy
from treadle.nn.conversions import Conversions
from treadle.nn.hooks import Hooked, Hooks
from treadle.nn.loading import EXTRA_STATE, IncompatibleKeys, joined, load, writes
from treadle.nn.parameter import Parameter, settled

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class _Forwards[Result](Protocol):
    """Tells type checkers that calling a module gives what its `forward` gives."""

    @property
    def forward(self) -> Callable[..., Result]: ...


def _scope_of(module: Module) -> AbstractContextManager[None]:
    if mode.trace is None and not timelines:
        return nullcontext()
    return scopes.entering(scopes.scope_of(module, user_frame()))


class Module(Hooked, Conversions):
    """A function with state. Subclasses assign their parts in `__init__` and define `forward`.

    Parameters and modules that are assigned as attributes are registered, in that order.
    """

    #: Goes into the state dict's metadata, so that `_load_from_state_dict` can tell old ones.
    _version: int = 1
    #: Entries of its own that a state dict may lack.
    _optional_state: ClassVar[tuple[str, ...]] = ()
    #: Attributes that are computed from the module each time that they are read. A rule may have
    #: a method `assign(module, value)`.
    _derived: Mapping[str, Callable[[Module], Tensor]] = MappingProxyType({})

    training: bool
    _parameters: WatchedDict[str, Any]
    _buffers: WatchedDict[str, Any]
    _modules: WatchedDict[str, Any]
    _non_persistent_buffers_set: set[str]

    def __init__(self) -> None:
        vars(self).update(
            training=True,
            _parameters=WatchedDict(),
            _buffers=WatchedDict(),
            _modules=WatchedDict(),
            _non_persistent_buffers_set=set(),
            _forward_pre_hooks=Hooks(),
            _forward_hooks=Hooks(),
            _backward_pre_hooks=Hooks(),
            _backward_hooks=Hooks(),
        )

    # Calling.

    if TYPE_CHECKING:

        def __call__[Result](self: _Forwards[Result], /, *args: Any, **kwargs: Any) -> Result: ...

    else:

        def forward(self, *args, **kwargs):
            """What calling the module computes. Subclasses define it."""
            raise NotImplementedError(f"{type(self).__name__} defines no forward method.")

        def __call__(self, /, *args, **kwargs):
            if (
                self._forward_pre_hooks
                or self._forward_hooks
                or self._backward_pre_hooks
                or self._backward_hooks
            ):
                with _scope_of(self):
                    return self._call_with_hooks(args, kwargs)
            if mode.trace is None and not timelines:
                return self.forward(*args, **kwargs)
            with _scope_of(self):
                return self.forward(*args, **kwargs)

    # Attributes.

    def _registry_of(self, name: str) -> WatchedDict[str, Any] | None:
        attributes = vars(self)
        for registry in _REGISTRIES:
            if name in attributes.get(registry, ()):
                return attributes[registry]
        return None

    def __getattr__(self, name: str) -> Any:
        if (registry := self._registry_of(name)) is not None:
            return registry[name]
        if name in self._derived:
            return self._derived[name](self)
        # Looking again lets an AttributeError from inside a property through, as it is.
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._derived:
            if (assign := getattr(self._derived[name], "assign", None)) is None:
                raise AttributeError(
                    f"{type(self).__name__}.{name} is computed from other parameters. Set those."
                )
            assign(self, value)
            return
        registry = self._registry_of(name)
        if isinstance(value, Buffer) and (registry is None or registry is self._buffers):
            if registry is None and name in vars(self):
                delattr(self, name)
            if registry is None or registry[name] is not value:
                self.register_buffer(name, value, value.persistent)
            return
        if isinstance(value, Parameter | Module):
            target = self._registry("_modules" if isinstance(value, Module) else "_parameters")
            if registry is not target and (registry is not None or name in vars(self)):
                delattr(self, name)
            registry = target
        if registry is None:
            super().__setattr__(name, WatchedDict(value) if name in _REGISTRIES else value)
        else:
            self._register(registry, name, value)

    def __delattr__(self, name: str) -> None:
        if (registry := self._registry_of(name)) is None:
            super().__delattr__(name)
        else:
            del registry[name]
            self._non_persistent_buffers_set.discard(name)

    def __dir__(self) -> list[str]:
        registered = [name for registry in _REGISTRIES for name in vars(self)[registry]]
        return [*super().__dir__(), *filter(str.isidentifier, registered)]

    def _registry(self, which: str) -> WatchedDict[str, Any]:
        if which not in vars(self):
            raise AttributeError(
                f"{type(self).__name__} must call super().__init__() before it is given "
                "parameters, buffers or modules."
            )
        return vars(self)[which]

    def _register(self, registry: WatchedDict[str, Any], name: str, value: Any) -> None:
        owner = type(self).__name__
        kind: Any = Tensor
        if registry is not self._buffers:
            kind = Module if registry is self._modules else Parameter
        if not isinstance(name, str):
            raise TypeError(f"{owner}: expected a string as a name, but got {name!r}.")
        if value is not None and not isinstance(value, kind):
            raise TypeError(
                f"{owner}.{name}: expected a {kind.__name__} or None, but got "
                f"{type(value).__name__}."
            )
        if name not in registry:
            if not name or "." in name:
                raise KeyError(f"{owner}: expected a name without dots, but got {name!r}.")
            if hasattr(self, name):
                raise KeyError(f"{owner} already has an attribute {name!r}.")
        registry[name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, or with None keep its name free for one."""
        self._register(self._registry("_parameters"), name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not learned. It is in the state dict if it is `persistent`."""
        self._register(self._registry("_buffers"), name, tensor)
        if mode.trace is not None and tensor is not None:
            mode.trace.declare(tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)
        epoch.bump()  # the set is not watched

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child, as assigning it to an attribute does."""
        self._register(self._registry("_modules"), name, module)

    register_module = add_module

    # Walking the tree.

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one, with their names."""
        return _distinct(self._modules.items())

    def children(self) -> Iterator[Module]:
        """`named_children` without the names."""
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, parents first."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in list(self._modules.items()):
            if child is not None:
                yield from child.named_modules(memo, joined(prefix, name), remove_duplicate)

    def modules(self) -> Iterator[Module]:
        """`named_modules` without the names."""
        return (module for _, module in self.named_modules())

    def _named_tensors(
        self, registry: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        owners = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        named = (
            (joined(path, name), tensor)
            for path, owner in owners
            for name, tensor in list(vars(owner)[registry].items())
            if tensor is not None
        )
        return _distinct(named) if remove_duplicate else named

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Each parameter with its path. A tied one comes once, if `remove_duplicate`."""
        return self._named_tensors("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Each buffer with its path."""
        return self._named_tensors("_buffers", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """`named_parameters` without the names, as an optimizer takes them."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """`named_buffers` without the names."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _find(self, target: str, registry: str, kind: str) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        if name not in vars(owner)[registry]:
            raise AttributeError(f"{type(owner).__name__} has no {kind} {name!r}.")
        return vars(owner)[registry][name]

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path such as "blocks.0.attention"."""
        return self._find(target, "_modules", "submodule") if target else self

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put `module` at a dotted path. With `strict`, it must replace one."""
        if strict:
            self.get_submodule(target)
        path, _, name = target.rpartition(".")
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        return self._find(target, "_parameters", "parameter")

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        return self._find(target, "_buffers", "buffer")

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in list(self.children()):
            child.apply(fn)
        fn(self)
        return self

    # Training.

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and below, which dropout and batch norms follow."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: expected True or False, but got {mode!r}.")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`"""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the `.grad` of all parameters, or else fill it with zeros."""
        zero_grads(self.parameters(), set_to_none)

    # Devices and dtypes.

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert all tensors. Parameters stay the same objects, which optimizers hold."""
        for child in self.children() if recurse else ():
            child._apply(convert)
        with using(grad=False):
            for parameter in self.parameters(recurse=False):
                converted = convert(parameter._alias() if is_lazy(parameter) else parameter)
                grad = parameter.grad
                if converted._storage is not parameter._storage:
                    parameter._rebind(settled(converted))
                    parameter.grad = None if grad is None else convert(grad)
            for name, buffer in self.named_buffers(recurse=False, remove_duplicate=False):
                if is_lazy(buffer):
                    buffer._rebind(convert(buffer._alias()))
                elif (converted := convert(buffer))._storage is not buffer._storage:
                    self._buffers[name] = settled(converted)
        return self

    # State dicts.

    def _saved_here(self) -> Iterator[tuple[WatchedDict[str, Any], str]]:
        """Where this module's own entries of the state dict are kept."""
        for registry in (self._parameters, self._buffers):
            for name, tensor in registry.items():
                if tensor is not None and name not in self._non_persistent_buffers_set:
                    yield registry, name

    def get_extra_state(self) -> Any:
        """Define this and `set_extra_state` to keep any other value in the state dict."""
        raise NotImplementedError(f"{type(self).__name__} defines no get_extra_state method.")

    def set_extra_state(self, state: Any) -> None:
        """Take back what `get_extra_state` gave."""
        raise NotImplementedError(f"{type(self).__name__} defines no set_extra_state method.")

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method, None) is not getattr(Module, method, None)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        """Add the module's own entries, without those of its children."""
        for registry, name in self._saved_here():
            x = registry[name]
            destination[prefix + name] = x if keep_vars or is_lazy(x) else x.detach()
        if self._overrides("get_extra_state"):
            destination[prefix + EXTRA_STATE] = self.get_extra_state()

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers by their paths. They share the module's memory."""
        if destination is None:
            destination = OrderedDict()
            vars(destination)["_metadata"] = OrderedDict()
        metadata = getattr(destination, "_metadata", {})[prefix[:-1]] = {"version": self._version}
        for hook in self._state_dict_pre_hooks.functions():
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(
                    destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars
                )
        for hook in self._state_dict_hooks.functions():
            if (changed := hook(self, destination, prefix, metadata)) is not None:
                destination = changed
        return destination

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load the module's own entries, and add what does not fit to the lists."""
        lists = missing_keys, unexpected_keys, error_msgs
        for hook in self._load_state_dict_pre_hooks.functions():
            hook(self, state_dict, prefix, local_metadata, strict, *lists)
        keys = IncompatibleKeys(*lists[:2]) if strict else IncompatibleKeys([], [])
        tensors, extras = writes(self, state_dict, prefix, local_metadata, keys, error_msgs)
        with using(grad=False):
            for write in tensors + extras:
                write()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy all of `state_dict` in, or raise and change nothing.

        With `assign` its tensors take the place of the module's, with their devices and dtypes.
        """
        return load(self, state_dict, strict, assign)

    # Printing.

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """What stands first between the brackets of the module's `repr`."""
        return ""

    def _settings(self, *names: str) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _unusual(self, **usual: Any) -> list[str]:
        """The settings that differ from their `usual` values, as `name=value`."""
        return [self._settings(name) for name, x in usual.items() if getattr(self, name) != x]

    def __repr__(self) -> str:
        lines = [*self.extra_repr().splitlines(), *self._child_reprs()]
        inside = "\n".join(lines)
        if self._modules or len(lines) > 1:
            inside = f"\n{textwrap.indent(inside, '  ')}\n"
        return f"{self._get_name()}({inside})"

    def _child_reprs(self) -> Iterator[str]:
        return (f"({name}): {child!r}" for name, child in self._modules.items())


def zero_grads(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif (grad := parameter.grad) is not None:
            if grad.requires_grad:
                parameter.grad = grad = grad.detach()
            grad.zero_()


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each object under its first name only, and no None."""
    seen = {id(None)}
    for name, item in named:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item
