"""The nested state that `Fabric.save` takes, and how saved values go back into it in place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from treadle.capturing import trees
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.fabric.nested import moved
from treadle.ir.types import ShapeError
from treadle.nn import Module, Parameter
from treadle.serialization.structure import MAX_DEPTH

#: The keys and positions that lead from the state to a value.
type Trail = tuple[Any, ...]


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _holds_objects(value: Any) -> bool:
    """Whether this is a container of things that are restored in place, and not a plain value."""
    inside = _children(value).values()
    return any(_is_stateful(x) or isinstance(x, Parameter) or _holds_objects(x) for x in inside)


def snapshot(value: Any) -> Any:
    """`value` with a state dict in place of each object that has one."""
    if _is_stateful(value):
        return value.state_dict()
    if not _holds_objects(value):
        return value
    parts = {key: snapshot(child) for key, child in _children(value).items()}
    return parts if isinstance(value, Mapping) else list(parts.values())


def walk(value: Any, trail: Trail = ()) -> Iterator[tuple[Trail, Any]]:
    """`value` and everything that is nested in it."""
    yield trail, value
    for key, child in _children(value).items():
        if len(trail) > MAX_DEPTH:
            raise ValueError(
                f"Fabric: containers may nest {MAX_DEPTH} deep, but state[{trail[0]!r}] goes "
                "deeper. Does it contain itself?"
            )
        yield from walk(child, (*trail, key))


def missing(value: Any, saved: Any, name: str = "state") -> Iterator[str]:
    """The places in `value` that `saved` has nothing for."""
    present = _children(saved)
    for key, child in _children(value).items():
        if key not in present:
            yield f"{name}[{key!r}]"
        elif _holds_objects(child):
            yield from missing(child, present[key], f"{name}[{key!r}]")


def restored(value: Any, saved: Any, strict: bool) -> Any:
    """`value` with the state `saved`, where it can take that on, or else `saved` itself."""
    if isinstance(value, Module):
        value.load_state_dict(saved, strict=strict)
    elif _is_stateful(value):
        value.load_state_dict(saved)
    elif isinstance(value, Tensor) and _is_like(value, saved):
        with using(grad=False):
            value.copy_(saved)
    elif _holds_objects(value):
        present = _children(saved)
        parts = {
            key: restored(child, present[key], strict) if key in present else child
            for key, child in _children(value).items()
        }
        if isinstance(value, tuple):
            return trees.split(value)[0].build(*parts.values())  # type: ignore[index]
        for key, part in parts.items():
            value[key] = part
    else:
        return moved(saved, value.device) if isinstance(value, Tensor) else _refilled(value, saved)
    return value


def _refilled(value: Any, saved: Any) -> Any:
    """A plain container takes the saved contents, so that other names for it stay in the state.

    What it held is replaced, never written to: that may be shared, as in `[[]] * 2`.
    """
    if isinstance(value, list) and isinstance(saved, list):
        value[:] = saved
    elif any(isinstance(value, kind) and isinstance(saved, kind) for kind in (dict, set)):
        value.clear()
        value.update(saved)
    elif _is_like_array(value, saved):
        value[...] = saved
    else:
        return saved
    return value


def _is_like_array(value: Any, saved: Any) -> bool:
    if not (isinstance(value, np.ndarray) and isinstance(saved, np.ndarray)):
        return False
    return value.flags.writeable and (value.shape, value.dtype) == (saved.shape, saved.dtype)


def _is_like(tensor: Tensor, saved: Any) -> bool:
    if not isinstance(saved, Tensor):
        return False
    if isinstance(tensor, Parameter) and tensor.shape != saved.shape:
        raise ShapeError(
            f"Fabric.load: expected a parameter of shape {list(tensor.shape)}, but the file has "
            f"{list(saved.shape)}."
        )
    return tensor.shape == saved.shape and (tensor.requires_grad or tensor.dtype is saved.dtype)
