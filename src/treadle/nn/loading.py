"""Loading a state dict into a module: all of it, or nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.nn.parameter import Parameter

if TYPE_CHECKING:
    from treadle.nn.module import Module

#: The key of what a module's `get_extra_state` gives.
EXTRA_STATE = "_extra_state"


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
    modules = dict(root.named_modules(remove_duplicate=False))
    for module in modules.values():
        module._refuse_override("_load_from_state_dict")
    extras = {
        joined(path, EXTRA_STATE): module
        for path, module in modules.items()
        if module._overrides("set_extra_state")
    }
    places = {
        joined(path, name): (registry, name)
        for path, module in modules.items()
        for registry, name in module._saved_here()
        if name not in module._optional_state or joined(path, name) in state_dict
    }
    keys = IncompatibleKeys(
        [key for key in (*places, *extras) if key not in state_dict],
        [key for key in state_dict if key not in places and key not in extras],
    )
    found = [(key, *place) for key, place in places.items() if key in state_dict]
    problems = [
        f"{label} key(s) in state_dict: {', '.join(map(repr, names))}."
        for label, names in zip(("Missing", "Unexpected"), keys, strict=True)
        if strict and names
    ]
    for key, registry, name in found:
        problems.extend(_obstacles(key, registry[name], state_dict[key], assign))
    if problems:
        heading = f"load_state_dict: nothing was loaded into {type(root).__name__}."
        raise RuntimeError("\n  ".join([heading, *problems]))

    with using(grad=False):
        # These go first: they may raise, and then no tensor has been loaded.
        for key, module in extras.items():
            if key in state_dict:
                module.set_extra_state(state_dict[key])
        for key, registry, name in found:
            old, new = registry[name], state_dict[key]
            if not assign:
                old.copy_(new)
            elif isinstance(old, Parameter):
                registry[name] = Parameter(new, old.requires_grad)
            else:
                registry[name] = new
    return keys


def _obstacles(key: str, old: Tensor, new: object, assign: bool) -> Iterator[str]:
    """Why `new` cannot be loaded in place of `old`."""
    if not isinstance(new, Tensor):
        yield f"Expected a tensor for {key}, but got {type(new).__name__}."
    elif new.shape != old.shape:
        yield f"size mismatch for {key}: expected {list(old.shape)}, but got {list(new.shape)}."
    elif assign:
        if old.requires_grad and not new.dtype.is_floating_point:
            yield f"Expected a floating tensor for {key}, but got {new.dtype.name}."
    elif old._layout().repeats or (old._storage.lent and not old._array.flags.writeable):
        yield f"The module's {key} is expanded or read-only, so it cannot be written to."


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
