"""A Dynamo graph, ready to run: Treadle's segments between the calls that stay with PyTorch."""

from __future__ import annotations

import contextvars
from collections.abc import Collection, Sequence
from typing import Any, final

import numpy as np
import torch
from torch.autograd import forward_ad

from treadle.backends.cpu import CPU
from treadle.bridge import gradients, memory, threads
from treadle.bridge.calls import Call, Slot, Values, bind, filled, needs
from treadle.bridge.fallbacks import Fallback, Fallbacks
from treadle.bridge.segment import Segment
from treadle.bridge.translation import Translation
from treadle.capturing.function import Captured
from treadle.core.mode import using
from treadle.core.tensor import Tensor, wrap

#: While it holds a list, segments add each tensor that they write to, with its earlier values.
journal = contextvars.ContextVar[list[tuple[torch.Tensor, torch.Tensor]] | None](
    "journal", default=None
)
#: Between two fallbacks, fewer operations than this do not repay the way to Treadle and back.
_LEAST_WORK = 8


def run_in_pytorch(call: Call, values: Values) -> None:
    result = call.function(*filled(call.args, values), **filled(call.kwargs, values))
    bind(call.result, result, values)


def replay_in_pytorch(calls: Sequence[Call], values: Values) -> None:
    """Run recorded ATen operations, whose casts are among them."""
    grad = torch.is_grad_enabled()
    try:
        with torch._C._DisableAutocast():
            for call in calls:
                torch._C._set_grad_enabled(call.grad)
                run_in_pytorch(call, values)
    finally:
        torch._C._set_grad_enabled(grad)


def shared(slot: Slot, x: torch.Tensor, requires_grad: bool) -> Tensor:
    return (memory.lasting if slot.lasts else memory.from_torch)(x, requires_grad)


def other_arguments(segment: Segment, values: Values) -> list[Any]:
    """What `Segment.compute` takes after its tensors."""
    arguments = [values[symbol] for symbol in segment.numbers]
    if segment.draws:
        # A seed for each, so that a draw does not depend on how the graph is divided: a checkpoint
        # runs it without gradients and then with them, and needs the same masks.
        states = np.zeros((segment.draws, 2), np.int64)
        states[:, 0] = torch.randint(1 << 62, (segment.draws,), device="cpu").tolist()
        arguments.append(wrap(states, CPU))
    return arguments


def writes_overlap(segment: Segment, values: Values, *, and_update: bool = False) -> bool:
    """Whether it writes to memory that it reaches in two ways, or the update after it does."""
    if not (segment.written_inputs or and_update):
        return False
    written: list[torch.Tensor] = []
    read: list[torch.Tensor] = []
    for slot in segment.inputs:
        x = values[slot]
        is_written = slot in segment.written_inputs or (and_update and x.requires_grad)
        (written if is_written else read).append(x)
    return memory.overlap(written, read)


@final
class Compiled:
    """A segment as a captured function, which takes and gives PyTorch's tensors."""

    def __init__(self, segment: Segment, fallbacks: Fallbacks) -> None:
        self.segment = segment
        self.captured = Captured(segment.compute)
        self._fallbacks = fallbacks

    def _obstacle(self, values: Values) -> Fallback | None:
        calls = self.segment.calls
        if forward_ad._current_level >= 0:
            return Fallback("Forward-mode differentiation.", calls[0].source)
        if writes_overlap(self.segment, values):
            source = next(call.source for call in calls if call.target or call.updates)
            return Fallback("A write to one of two tensors that overlap.", source)
        return None

    def run(self, values: Values) -> None:
        segment = self.segment
        if fallback := self._obstacle(values):
            self._fallbacks.add([fallback])
            self._fallbacks.warn()
            replay_in_pytorch(segment.calls, values)
            return
        tensors = [values[slot] for slot in segment.inputs]
        for slot in segment.replaced:  # the backward pass may need the values from before
            with torch.enable_grad():
                tensors[segment.inputs.index(slot)] = values[slot].clone()
        tracks = segment.has_gradients
        leaves = [
            shared(slot, x, tracks and x.requires_grad)
            for slot, x in zip(segment.inputs, tensors, strict=True)
        ]
        if tracks:
            gradients.follow_versions(leaves, tensors)
        threads.take_cores()
        with using(grad=tracks, autocast=()):
            found = self.captured(*leaves, *other_arguments(segment, values))
        if segment.stored:
            torch.autograd.graph.increment_version([values[slot] for slot in segment.stored])
        results = gradients.attached(
            gradients.History(found, leaves, tensors, segment.permutations)
        )
        values.update(zip(segment.results, results, strict=False))
        for slot, new in zip(segment.replaced, results[len(segment.results) :], strict=True):
            x = values[slot]
            with torch.set_grad_enabled(not (x.is_leaf and x.requires_grad)):
                x.copy_(new)
        if segment.views:
            replay_in_pytorch(segment.views, values)


@final
class Graph:
    """Call it as Dynamo's graph would be called.

    `is_fragment` says that it ends or starts at a graph break. Unless it is `on_pytorchs_tape`,
    only the calls that stay with PyTorch divide it.
    """

    def __init__(
        self,
        translation: Translation,
        fallbacks: Fallbacks,
        *,
        is_fragment: bool = False,
        on_pytorchs_tape: bool = True,
    ) -> None:
        self._inputs, self.outputs = translation.inputs, translation.outputs
        self._constants = translation.constants
        #: The positions of the arguments from which symbols get their values.
        self._symbolic = [
            i for i, x in enumerate(self._inputs) if type(x) is not Slot or any(needs(x.shape))
        ]
        least_work = _LEAST_WORK if is_fragment or translation.fallbacks else 1
        self.parts: list[Call | Segment] = []
        wanted = set(needs(self.outputs))
        seen = _seen_by_pytorch(translation) if on_pytorchs_tape else ()
        for part in reversed(_grouped(translation.calls, seen)):
            calls = part if isinstance(part, list) else [part]
            self.parts.insert(0, Segment(part, wanted) if isinstance(part, list) else part)
            wanted.update(needs([(call.args, call.kwargs) for call in calls]))
        self.compiled = {
            part: Compiled(part, fallbacks)
            for part in self.parts
            if type(part) is Segment and (part.work >= least_work or part.draws)
        }

    def start(self, arguments: Sequence[Any]) -> Values:
        values = self._constants | dict(zip(self._inputs, arguments, strict=True))
        for i in self._symbolic:
            bind(self._inputs[i], arguments[i], values)
        return values

    def __call__(self, *arguments: Any) -> Any:
        values = self.start(arguments)
        for part in self.parts:
            if isinstance(part, Call):
                run_in_pytorch(part, values)
                continue
            if (earlier := journal.get()) is not None:
                earlier += [(values[x], values[x].detach().clone()) for x in part.written_inputs]
            if part in self.compiled:
                self.compiled[part].run(values)
            else:
                replay_in_pytorch(part.calls, values)
        return filled(self.outputs, values)


def _seen_by_pytorch(translation: Translation) -> set[Any]:
    """The tensors at which the user's code could ask for a gradient, or hook into it."""
    operands = [(call.args, call.kwargs) for call in translation.calls if call.rule is None]
    return {x for x in needs((translation.outputs, operands)) if type(x) is Slot and x.is_floating}


def _base(slot: Slot) -> Slot:
    while slot.view is not None:
        slot = slot.view.args[0]
    return slot


def _grouped(calls: Sequence[Call], seen: Collection[Any]) -> list[Call | list[Call]]:
    """Each run of calls that have rules as one list, followed by the settings made during it.

    A run ends before a call that uses one of its `seen` results: PyTorch's tape would not know of
    that use, and would have too small a gradient for the tensor.
    """
    groups: list[Call | list[Call]] = []
    run: list[Call] | None = None
    made: set[Any] = set()
    # Up to its last write, a tensor is not yet the one that is seen.
    last_writes = {_base(call.target): i for i, call in enumerate(calls) if call.target}
    for i, call in enumerate(calls):
        if call.rule is None:
            groups.append(call)
            run = run if call.stands_aside else None
            continue
        passes_gradients = call.grad and call.function is not torch.ops.aten.detach.default
        operands = made.intersection(needs((call.args, call.kwargs)))
        used = any(i > last_writes.get(_base(slot), -1) for slot in operands)
        if run is None or (used and passes_gradients):
            groups.append(run := [])
            made.clear()
        run.append(call)
        if passes_gradients:
            made.update(slot for slot in needs(call.result) if slot in seen)
    return groups
