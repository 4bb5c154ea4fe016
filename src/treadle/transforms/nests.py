"""The arguments and results of transformed functions: tensors, nested in containers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from treadle.capturing import trees
from treadle.core.tensor import Tensor


def tensors_in(name: str, role: str, nest: Any) -> list[Tensor]:
    leaves = list(trees.leaves(nest))
    for x in leaves:
        if not isinstance(x, Tensor):
            got = type(x).__name__
            raise RuntimeError(f"{name}: expected {role} to hold only tensors, but got {got}.")
    return leaves


def rebuilt(like: Any, leaves: Iterable[Any]) -> Any:
    """`like`, with `leaves` in place of its own."""
    remaining = iter(leaves)
    return trees.mapped(lambda _: next(remaining), like)


def matched(nest: Any, other: Any, *, spread: bool = False) -> list[Any] | None:
    """What `other` has in the place of each leaf of `nest`, or None if they are nested otherwise.

    With `spread`, a leaf of `other` also stands for a whole branch.
    """
    own, others = trees.split(nest), trees.split(other)
    if others is None:
        return [other] * len([*trees.leaves(nest)]) if spread or own is None else None
    if own is None or set(own[0].keys) != set(others[0].keys):
        return None
    by_key = dict(zip(others[0].keys, others[1], strict=True))
    found = []
    for key, child in zip(own[0].keys, own[1], strict=True):
        if (part := matched(child, by_key[key], spread=spread)) is None:
            return None
        found += part
    return found


def outline(nest: Any) -> Any:
    """`nest` for an error message, with the shapes of its tensors."""
    return trees.mapped(lambda x: x.shape if isinstance(x, Tensor) else x, nest)


def named_after[F: Callable[..., Any]](name: str, function: object, transformed: F) -> F:
    if not callable(function):
        raise TypeError(f"{name}: expected a function or a module, but got {function!r}.")
    functools.update_wrapper(transformed, function, updated=())
    return transformed
