"""Loading a state dict into a module: all of it, or nothing.

Without hooks, everything is checked before anything is written. Hooks and a module's own
`_load_from_state_dict` may read what was loaded before them, so with those each module loads at
once, and a failure restores a copy.
"""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.nn.buffers import Uninitialized
from treadle.nn.parameter import Parameter

if TYPE_CHECKING:
    from treadle.nn.module import Module

#: The key of what a module's `get_extra_state` gives.
EXTRA_STATE = "_extra_state"
#: The key of a module's metadata that holds the argument `assign`.
_ASSIGN = "assign_to_params_buffers"

type _Write = Callable[[], object]


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


def load(
    root: Module, state_dict: Mapping[str, Any], strict: bool, assign: bool
) -> IncompatibleKeys:
    if not isinstance(state_dict, Mapping):
        got = type(state_dict).__name__
        raise TypeError(f"load_state_dict: expected a dict of tensors, but got {got}.")
    keys = IncompatibleKeys([], [key for key in state_dict if not isinstance(key, str)])
    problems: list[str] = []
    extras: list[_Write] = []
    tensors: list[_Write] = []
    versions = getattr(state_dict, "_metadata", {})
    has_hooks = any(map(_has_hooks, root.modules()))

    def visit(wrapper: Module, state: dict[str, Any], prefix: str) -> None:
        module = next(wrapper.modules())  # Fabric's wrapper gives the module that it stands for
        metadata = {**versions.get(prefix[:-1], {}), _ASSIGN: assign}
        if has_hooks:
            module._load_from_state_dict(state, prefix, metadata, True, *keys, problems)
        else:
            tensor_writes, extra_writes = writes(module, state, prefix, metadata, keys, problems)
            tensors.extend(tensor_writes)
            extras.extend(extra_writes)
        below = _by_child(state, prefix)
        for name, child in list(module._modules.items()):
            if child is not None:
                visit(child, below[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.functions():
            hook(module, keys)

    with using(grad=False), _restoring(root) if has_hooks else contextlib.nullcontext():
        visit(root, OrderedDict((k, x) for k, x in state_dict.items() if isinstance(k, str)), "")
        problems[:0] = [
            f"{label} key(s) in state_dict: {', '.join(map(repr, names))}."
            for label, names in zip(("Missing", "Unexpected"), keys, strict=True)
            if strict and names
        ]
        if problems:
            heading = f"load_state_dict: nothing was loaded into {type(root).__name__}."
            raise RuntimeError("\n  ".join([heading, *problems]))
        # Extra state goes first: it may raise, and then no tensor has been loaded.
        for write in extras + tensors:
            write()
    return keys


def _has_hooks(module: Module) -> bool:
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooks) or module._overrides("_load_from_state_dict")


def _by_child(state: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    below: dict[str, dict[str, Any]] = defaultdict(OrderedDict)
    for key, value in state.items():
        name, dot, _ = key[len(prefix) :].partition(".")
        if dot and key.startswith(prefix):
            below[name][key] = value
    return below


def writes(
    module: Module,
    state: Mapping[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    keys: IncompatibleKeys,
    problems: list[str],
) -> tuple[list[_Write], list[_Write]]:
    """What loads a module's own tensors, and its extra state. Notes what does not fit."""
    assign = metadata.get(_ASSIGN, False)
    tensors: list[_Write] = []
    extras: list[_Write] = []
    own = set()
    for registry, name in module._saved_here():
        own.add(key := prefix + name)
        if key not in state:
            if name not in module._optional_state:
                keys.missing_keys.append(key)
        elif problem := _obstacle(key, registry[name], state[key], assign):
            problems.append(problem)
        else:
            tensors.append(functools.partial(_store, registry, name, state[key], assign))
    if module._overrides("set_extra_state"):
        own.add(key := prefix + EXTRA_STATE)
        if key in state:
            extras.append(functools.partial(module.set_extra_state, state[key]))
        else:
            keys.missing_keys.append(key)
    for key in state:
        child, dot, _ = key[len(prefix) :].partition(".")
        is_below = dot and module._modules.get(child) is not None
        if key.startswith(prefix) and key not in own and not is_below:
            keys.unexpected_keys.append(key)
    return tensors, extras


def _obstacle(key: str, old: Tensor, new: object, assign: bool) -> str | None:
    """Why `new` cannot be loaded in place of `old`."""
    if not isinstance(new, Tensor):
        return f"Expected a tensor for {key}, but got {type(new).__name__}."
    if isinstance(new, Uninitialized):
        return None if isinstance(old, Uninitialized) else f"{key} is from an unused lazy layer."
    if not isinstance(old, Uninitialized) and new.shape != old.shape:
        return f"size mismatch for {key}: expected {list(old.shape)}, but got {list(new.shape)}."
    if assign:
        if old.requires_grad and new.dtype.kind in ("bool", "signed", "unsigned"):
            return f"Expected a floating tensor for {key}, but got {new.dtype.name}."
    elif old._layout().repeats or (old._storage.lent and not old._array.flags.writeable):
        return f"The module's {key} is expanded or read-only, so it cannot be written to."
    return None


def _store(registry: dict[str, Any], name: str, new: Tensor, assign: bool) -> None:
    old = registry[name]
    if isinstance(new, Uninitialized):
        return
    if assign:
        registry[name] = Parameter(new, old.requires_grad) if isinstance(old, Parameter) else new
        return
    if isinstance(old, Uninitialized):
        old.materialize(new.shape)
    old.copy_(new)


@contextlib.contextmanager
def _restoring(root: Module) -> Iterator[None]:
    """If the block raises, modules get their attributes back, and tensors their values."""
    tables = [
        (table, dict(table))
        for module in root.modules()
        for table in (vars(module), module._parameters, module._buffers, module._modules)
    ]
    held = {x: None for _, items in tables for x in items.values() if isinstance(x, Tensor)}
    tensors = [(x, type(x), x._alias(), x._version, x._alias().clone()) for x in held]
    try:
        yield
    except BaseException:
        for table, items in tables:
            table.clear()
            table.update(items)
        for x, cls, memory, version, values in tensors:
            if x._storage is not memory._storage:
                x.__class__ = cls
                x._rebind(memory)
            if x._version != version:
                memory.copy_(values)
        raise


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
