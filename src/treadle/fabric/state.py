"""The nested state that `Fabric.save` takes, and how saved values go back into it in place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from treadle.core.mode import using
from treadle.core.tensor import Size, Tensor, require_writable
from treadle.fabric.nested import moved
from treadle.ir.types import ShapeError
from treadle.nn import Module, Parameter
from treadle.serialization.container import bytes_of
from treadle.serialization.structure import MAX_DEPTH

#: The keys and positions that lead from the state to a value.
type Trail = tuple[Any, ...]


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _holds_objects(value: Any) -> bool:
    """Whether this is a container of things that are restored in place, and not a plain value."""
    inside = _children(value).values()
    return any(is_stateful(x) or isinstance(x, Parameter) or _holds_objects(x) for x in inside)


def snapshot(value: Any) -> Any:
    """`value` with a state dict in place of each object that has one."""
    if is_stateful(value):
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


def restore(state: dict[Any, Any], saved: Mapping[Any, Any], strict: bool) -> dict[Any, Any]:
    """Load each entry of `saved` into that of `state`, and return what the entries are then.

    Tensors are filled first and objects loaded second. So a tensor that shares its memory with a
    model, or with another tensor, is found changed in the end, and is then replaced.
    """
    pairs = [(key, *pair) for key in state for pair in _pairs(state[key], saved[key])]
    for key, value, stored in sorted(pairs, key=lambda entry: is_stateful(entry[1])):
        try:
            if isinstance(value, Module):
                value.load_state_dict(stored, strict=strict)
            elif is_stateful(value):
                value.load_state_dict(stored)
            elif _fits(value, stored):
                fill(value, stored)
        except Exception as error:
            error.add_note(f"Fabric.load: state[{key!r}] does not fit. Nothing was loaded.")
            raise
    return {key: _rebuilt(state[key], saved[key], set()) for key in state}


def _pairs(value: Any, saved: Any) -> Iterator[tuple[Any, Any]]:
    """Each object, tensor and array in `value`, with what `saved` has in its place."""
    if is_stateful(value) or isinstance(value, Tensor | np.ndarray):
        yield value, saved
    elif _is_same_kind(value, saved):
        present = _children(saved)
        for key, child in _children(value).items():
            if key in present:
                yield from _pairs(child, present[key])


def _is_same_kind(value: Any, saved: Any) -> bool:
    kinds = Mapping, list | tuple, set
    return any(isinstance(value, kind) and isinstance(saved, kind) for kind in kinds)


def _rebuilt(value: Any, saved: Any, seen: set[int]) -> Any:
    """`value` where it has taken on `saved`, or else `saved`. Containers keep their identity."""
    if is_stateful(value):
        return value
    if isinstance(value, Tensor | np.ndarray):
        if _fits(value, saved) and (isinstance(value, Parameter) or _is_equal(value, saved)):
            return value
        return moved(saved, value.device) if isinstance(value, Tensor) else saved
    holds_objects = _holds_objects(value)
    # One container may stand in several places, as in `[[]] * 2`.
    if not holds_objects and (id(value) in seen or not _is_same_kind(value, saved)):
        return saved
    seen.add(id(value))
    own, present = _children(value), _children(saved)
    parts = dict(own if holds_objects else present)
    for key in own.keys() & present.keys():
        parts[key] = _rebuilt(own[key], present[key], seen)
    if holds_objects and not isinstance(value, tuple):
        for key, part in parts.items():
            value[key] = part
        return value
    if isinstance(like := value if holds_objects else saved, tuple):
        is_plain = type(like) in (tuple, Size)
        build = type(like) if is_plain else lambda items: type(like)(*items)
        return build(parts.values())
    if isinstance(value, list | dict | set):
        return refill(value, saved if isinstance(value, set) else _like(value, parts))
    return refill(saved, _like(saved, parts))


def _like(container: Any, parts: dict[Any, Any]) -> Any:
    return parts if isinstance(container, Mapping) else list(parts.values())


def refill(container: Any, contents: Any) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, item in contents.items():  # The `update` of a Counter would add.
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
    return container


def fill(target: Any, source: Any) -> None:
    if isinstance(target, Tensor):
        with using(grad=False):
            target.copy_(source)
    else:
        target[...] = source


def is_writable(value: Any) -> bool:
    """Whether this is a tensor or an array that `fill` can write to."""
    if not isinstance(value, Tensor):
        return isinstance(value, np.ndarray) and value.flags.writeable
    try:
        require_writable(value)
    except RuntimeError:
        return False
    return True


def _fits(value: Any, saved: Any) -> bool:
    kind = Tensor if isinstance(value, Tensor) else np.ndarray
    if not (is_writable(value) and isinstance(saved, kind)):
        return False
    if isinstance(value, Parameter) and value.shape != saved.shape:
        raise ShapeError(
            f"Fabric.load: expected a parameter of shape {list(value.shape)}, but the file has "
            f"{list(saved.shape)}."
        )
    converts = isinstance(value, Tensor) and value.requires_grad
    return value.shape == saved.shape and (converts or value.dtype == saved.dtype)


def _is_equal(value: Any, saved: Any) -> bool:
    if isinstance(value, Tensor):
        value, saved = (x.detach().to("cpu", value.dtype)._values("load") for x in (value, saved))
    return np.array_equal(bytes_of(value), bytes_of(saved))
