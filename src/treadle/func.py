"""Transforms of functions, and modules as functions of their parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from treadle.core.errors import CaptureError
from treadle.core.missing import lacking as _lacking
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.core.watched import WatchedDict
from treadle.nn.module import Module
from treadle.ops.joining import stack
from treadle.transforms.derivatives import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp
from treadle.transforms.mapping import vmap

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with the given tensors in place of its own, which it has back afterwards.

    Args:
        parameter_and_buffer_dicts: tensors by their paths, as in a state dict. They may also stand
            in for tensors that are plain attributes.
        tie_weights: a tensor given for one name of a tied weight stands in under all its names.
        strict: raise unless exactly the module's parameters and buffers are given.
    """
    given = _merged(parameter_and_buffer_dicts)
    places = {
        f"{path}.{name}" if path else name: (registry, name, tensor)
        for path, owner in module.named_modules(remove_duplicate=False)
        for registry in (owner._parameters, owner._buffers, vars(owner))
        for name, tensor in registry.items()
        if tensor is None or isinstance(tensor, Tensor)
    }
    own: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    own.update(module.named_buffers(remove_duplicate=False))
    if tie_weights:
        given = _with_ties(given, own)
    missing, unexpected = own.keys() - given.keys(), given.keys() - places.keys()
    if strict and (missing or unexpected):
        raise RuntimeError(
            f"functional_call: keys {sorted(missing)} are missing, {sorted(unexpected)} unexpected."
        )

    if not isinstance(args, tuple):
        args = () if args is None else (args,)
    swaps = [(*places[key], tensor) for key, tensor in given.items() if key in places]
    plain = [name for registry, name, _, _ in swaps if not isinstance(registry, WatchedDict)]
    if plain and mode.trace is not None:
        raise CaptureError.at(
            f"functional_call is to replace the plain attribute {plain[0]!r}, which the guards of "
            f"{mode.trace.name} could not follow.",
            "Make it a buffer, with register_buffer(..., persistent=False).",
        )
    try:
        for registry, name, _, tensor in swaps:
            registry[name] = tensor
        return module(*args, **(kwargs or {}))
    finally:
        for registry, name, original, _ in swaps:
            registry[name] = original


def _merged(dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for part in [dicts] if isinstance(dicts, Mapping) else dicts:
        for key, tensor in part.items():
            if key in merged:
                raise ValueError(f"functional_call: {key!r} is in more than one of the dicts.")
            if tensor is not None and not isinstance(tensor, Tensor):
                got = type(tensor).__name__
                raise TypeError(f"functional_call: expected a tensor for {key!r}, but got {got}.")
            merged[key] = tensor
    return merged


def _with_ties(given: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    stand_ins: dict[Tensor, Tensor] = {}
    for key, tensor in given.items():
        if key in own and stand_ins.setdefault(own[key], tensor) is not tensor:
            raise ValueError(
                f"functional_call: {key!r} is tied to a weight that is given another tensor. Pass "
                "tie_weights=False to untie them."
            )
    return given | {key: stand_ins[tensor] for key, tensor in own.items() if tensor in stand_ins}


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of `models` by their paths, each stacked into a new leaf.

    With them, `vmap` of `functional_call` runs all models at once, and one optimizer trains them.
    """
    models = list(models)
    kinds = {(type(model).__name__, type(model), model.training) for model in models}
    if len(kinds) != 1:
        got = sorted(f"{name} in {'train' if on else 'eval'} mode" for name, _, on in kinds)
        raise RuntimeError(
            f"stack_module_state: expected models of one class and in one mode, but got {got}."
        )
    return (
        _stacked([dict(model.named_parameters()) for model in models]),
        _stacked([dict(model.named_buffers()) for model in models]),
    )


def _stacked(states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    stacks = {}
    for key in {key: None for state in states for key in state}:
        parts = [state[key] for state in states if key in state]
        forms = {(x._shape, x.requires_grad) for x in parts}
        if len(parts) < len(states) or len(forms) > 1:
            raise RuntimeError(
                f"stack_module_state: expected {key!r} in all {len(states)} models, with one shape "
                f"and one requires_grad, but {len(parts)} have it, with {sorted(forms)}."
            )
        stacks[key] = stack([x.detach() for x in parts]).requires_grad_(parts[0].requires_grad)
    return stacks


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
