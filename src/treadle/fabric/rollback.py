"""Put a state back as it was, after a load into it has failed."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from treadle.core.tensor import Tensor
from treadle.fabric.loader import FabricDataLoader
from treadle.fabric.optimizer import FabricOptimizer
from treadle.fabric.state import fill, is_stateful, is_writable, refill, walk
from treadle.nn import Module
from treadle.nn.buffers import Uninitialized
from treadle.optim import Optimizer
from treadle.utils.data import DataLoader


@contextlib.contextmanager
def undoing_on_failure(state: Any) -> Iterator[None]:
    """If the block raises, all that is nested in `state` gets its contents back."""
    steps = [step for _, value in walk(state) for step in _undoing(value)]
    try:
        yield
    except BaseException:
        for step in steps:
            step()
        raise


def _undoing(value: Any) -> Iterator[Callable[[], object]]:
    original = value.optimizer if isinstance(value, FabricOptimizer) else value
    if getattr(type(original), "load_state_dict", None) is Optimizer.load_state_dict:
        # It replaces its tensors, so they need no copy. Nor are those of other ranks gathered.
        yield functools.partial(setattr, original, "state", original.state)
        for group in original.param_groups:
            yield functools.partial(_reset, group, dict(group))
        for part in original._gathered, original:
            yield functools.partial(_reset, vars(part), dict(vars(part)))
    elif is_stateful(value):
        for x in (*value.parameters(), *value.buffers()) if isinstance(value, Module) else ():
            if isinstance(x, Uninitialized):
                yield functools.partial(_make_lazy_again, x, type(x), x._alias())
        yield functools.partial(value.load_state_dict, copy.deepcopy(value.state_dict()))
        if isinstance(value, DataLoader | FabricDataLoader):  # Or its next pass would resume.
            for part in value, getattr(value, "_loader", value):
                yield functools.partial(_reset, vars(part), dict(vars(part)))
    elif is_writable(value):
        yield functools.partial(fill, value, _copy_of(value))
    elif isinstance(value, list | dict | set):
        yield functools.partial(refill, value, copy.copy(value))


def _make_lazy_again(x: Tensor, cls: type[Tensor], memory: Tensor) -> None:
    x.__class__ = cls
    x._rebind(memory)


def _copy_of(x: Any) -> Any:
    return x.detach().clone() if isinstance(x, Tensor) else x.copy()


def _reset(items: dict[str, Any], before: dict[str, Any]) -> None:
    for key in items.keys() - before.keys():
        del items[key]
    items.update(before)
