"""Pruning: a weight becomes the parameter `<name>_orig` times the buffer `<name>_mask`.

An `amount` is a number of elements or slices, or as a float a share of those that are still there.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import final

from treadle.core.tensor import Tensor
from treadle.nn.module import Module
from treadle.nn.utils.weight_norms import as_rows, derive
from treadle.ops.creation import ones_like
from treadle.ops.joining import cat
from treadle.ops.random import rand_like


@final
@dataclass(frozen=True)
class _Masked:
    name: str

    def __call__(self, module: Module) -> Tensor:
        return getattr(module, f"{self.name}_orig") * getattr(module, f"{self.name}_mask")


@final
class L1Unstructured:
    """For `global_unstructured`: prune the elements nearest to zero."""

    scores = staticmethod(Tensor.abs)


@final
class RandomUnstructured:
    """For `global_unstructured`: prune elements at random."""

    scores = staticmethod(rand_like)


def _is_masked(module: Module, name: str) -> bool:
    return isinstance(module._derived.get(name), _Masked)


def _mask(module: Module, name: str) -> Tensor:
    if _is_masked(module, name):
        return module.get_buffer(f"{name}_mask")
    return ones_like(module.get_parameter(name))


def _importance(module: Module, name: str, given: Tensor | None = None) -> Tensor:
    weight = getattr(module, name)
    if given is not None and given.shape != weight.shape:
        raise ValueError(
            f"prune: expected shape {list(weight.shape)}, but got {list(given.shape)}."
        )
    return (weight if given is None else given).detach()


def _without_lowest(scores: Tensor, there: Tensor, amount: float) -> Tensor:
    """The vector `there`, less the `amount` of its True elements that have the lowest scores."""
    left = int(there.sum())
    if not 0 <= amount <= (1 if isinstance(amount, float) else left):
        raise ValueError(f"prune: expected a share up to 1.0 or up to {left}, but got {amount}.")
    count = round(amount * left) if isinstance(amount, float) else amount
    kept = there.clone()
    kept[scores.masked_fill(~there, math.inf).argsort()[:count]] = False
    return kept


def custom_from_mask[M: Module](module: M, name: str, mask: Tensor) -> M:
    """Prune where `mask` is zero."""
    old = _mask(module, name)
    new = old * _importance(module, name, mask).to(old.dtype)
    if not _is_masked(module, name):
        module.register_parameter(f"{name}_orig", module.get_parameter(name))
        derive(module, name, _Masked(name))
    module.register_buffer(f"{name}_mask", new)
    return module


def identity[M: Module](module: M, name: str) -> M:
    """Add a mask that prunes nothing."""
    return custom_from_mask(module, name, _mask(module, name))


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[L1Unstructured | RandomUnstructured],
    importance_scores: Mapping[tuple[Module, str], Tensor | None] | None = None,
    *,
    amount: float,
) -> None:
    """Prune an `amount` of the elements of several weights together."""
    places, given = list(parameters), importance_scores or {}
    values = cat([_importance(*place, given.get(place)).flatten() for place in places])
    masks = [_mask(*place) for place in places]
    there = cat([mask.flatten() != 0 for mask in masks])
    kept = _without_lowest(pruning_method.scores(values), there, amount)
    for place, mask, part in zip(
        places, masks, kept.split([m.numel() for m in masks]), strict=True
    ):
        custom_from_mask(*place, part.view(mask.shape))


def l1_unstructured[M: Module](
    module: M, name: str, amount: float, importance_scores: Tensor | None = None
) -> M:
    """Prune the elements nearest to zero."""
    place = module, name
    global_unstructured([place], L1Unstructured, {place: importance_scores}, amount=amount)
    return module


def random_unstructured[M: Module](module: M, name: str, amount: float) -> M:
    """Prune elements at random."""
    global_unstructured([(module, name)], RandomUnstructured, amount=amount)
    return module


def _prune_slices[M: Module](module: M, name: str, amount: float, dim: int, scores: Tensor) -> M:
    mask = _mask(module, name)
    kept = _without_lowest(scores, (as_rows(mask, dim) != 0).any(1), amount)
    along = kept.view(-1, *[1] * (mask.ndim - 1)).movedim(0, dim)
    return custom_from_mask(module, name, along.expand_as(mask))


def ln_structured[M: Module](
    module: M, name: str, amount: float, n: float, dim: int, importance_scores: Tensor | None = None
) -> M:
    """Prune the slices along `dim` that have the least `n`-norm."""
    rows = as_rows(_importance(module, name, importance_scores), dim)
    return _prune_slices(module, name, amount, dim, rows.norm(n, 1))


def random_structured[M: Module](module: M, name: str, amount: float, dim: int) -> M:
    """Prune slices along `dim` at random."""
    scores = rand_like(as_rows(_importance(module, name), dim)[:, 0])
    return _prune_slices(module, name, amount, dim, scores)


def remove[M: Module](module: M, name: str) -> M:
    """Make the weight an ordinary parameter again, which keeps its zeros."""
    if not _is_masked(module, name):
        raise ValueError(f"prune.remove: {name!r} of {type(module).__name__} is not pruned.")
    weight = module.get_parameter(f"{name}_orig")
    weight.detach().mul_(_mask(module, name))
    module._derived = {key: rule for key, rule in module._derived.items() if key != name}
    for suffix in ("_orig", "_mask"):
        delattr(module, name + suffix)
    module.register_parameter(name, weight)
    return module


def is_pruned(module: Module) -> bool:
    """Whether `module` or one below it has a pruned weight."""
    return any(_is_masked(below, name) for below in module.modules() for name in below._derived)
