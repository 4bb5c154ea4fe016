"""Put modules back as they were, after a step that ran in pieces has been refused."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, final

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.nn.parameter import is_lazy


def traced_modules() -> list[torch.nn.Module]:
    """Those that Dynamo's present graph has read, and their parts, which may run outside it."""
    objects = InstructionTranslator.current_tx().output.side_effects.keepalive
    found: set[torch.nn.Module] = set()
    return [
        module
        for x in objects
        if issubclass(type(x), torch.nn.Module) and "_modules" in vars(x)  # or it is being built
        for _, module in x.named_modules(memo=found)
    ]


@final
class Snapshot:
    """The attributes and buffers of modules, each from when it was first added."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._buffers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def add(self, modules: Iterable[torch.nn.Module]) -> None:
        for module in modules:
            for table in vars(module), module._buffers:
                self._tables.setdefault(id(table), (table, dict(table)))
            for x in module._buffers.values():
                if x is not None and id(x) not in self._buffers and _is_plain(x):
                    self._buffers[id(x)] = x, x.detach().clone()

    def restore(self) -> None:
        for table, items in self._tables.values():
            table.clear()
            table.update(items)
        for x, values in self._buffers.values():
            # One that has not changed may not be writable, as after `expand`.
            if x.shape == values.shape and not x.equal(values):
                x.detach().copy_(values)


def _is_plain(x: torch.Tensor) -> bool:
    return x.layout is torch.strided and not (is_lazy(x) or x.is_meta)
