"""A run of calls that Treadle can all take, as one function of Treadle's tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, final

from treadle.bridge.calls import Call, Formula, Slot, Values, bind, filled, leaves, mapped, needs
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.ops.generator import default_generator


@final
class Segment:
    """Works out what the `calls` take and leave. `wanted` has the slots that are read later.

    A program returns new memory, whereas PyTorch's views share theirs. So a view is never a result:
    its base is, and PyTorch takes the view again.

    Attributes:
        inputs: the tensors that it reads.
        numbers: the symbols that it reads and that are no size of those.
        results: the tensors that it returns, in PyTorch's order of dimensions.
        views: the calls that give the other `wanted` tensors.
        permutations: for each tensor that it returns, what makes PyTorch's of it, if anything.
        stored: the inputs that it writes to.
        replaced: the inputs whose new values may have a history. It returns those after `results`.
    """

    #: For capture: it never changes.
    _read_when_called = ()

    def __init__(self, calls: Sequence[Call], wanted: Collection[Any]) -> None:
        self.calls = calls
        self._own = set(calls)
        made = dict.fromkeys(x for call in calls for x in leaves(call.result) if type(x) is Slot)
        read = dict.fromkeys(needs([(call.args, call.kwargs) for call in calls]))
        self.inputs = [x for x in read if type(x) is Slot and x not in made]
        sizes = (size for slot in self.inputs for size in slot.shape if type(size) is Formula)
        measured = {size.symbols[0] for size in sizes if size.is_symbol}
        self.numbers = [x for x in read if type(x) is str and x not in measured]

        exposed = [slot for slot in made if slot in wanted]
        self.results = [x for x in dict.fromkeys(map(self._base, exposed)) if x in made]
        views = {call for slot in exposed for call in self._chain(slot)}
        self.views = [call for call in calls if call in views]

        targets = [(self._base(call.target), call.grad) for call in calls if call.target]
        updated = {self._base(slot) for call in calls for slot in call.updates}
        tracked = {slot for slot, grad in targets if grad and slot.is_floating}
        self._written = updated | {slot for slot, _ in targets}
        self.replaced = [x for x in self.inputs if x in tracked]
        self.stored = [x for x in self.inputs if x in self._written and x not in tracked]
        self.written_inputs = {*self.replaced, *self.stored}

        self.permutations = [x.order and _undoing(x.order) for x in self.results]
        self.permutations += [None] * len(self.replaced)

        self.work = sum(call.target is not None or not _is_view(call) for call in calls)
        self.draws = sum(call.is_random for call in calls)
        self.has_gradients = any(call.grad for call in calls)

    def _chain(self, slot: Slot) -> list[Call]:
        """The views that lead to `slot` within this segment, the last one first."""
        chain = []
        while slot.view is not None and slot.view in self._own:
            chain.append(slot.view)
            slot = slot.view.args[0]
        return chain

    def _base(self, slot: Slot) -> Slot:
        chain = self._chain(slot)
        return chain[-1].args[0] if chain else slot

    def compute(self, *arguments: Any) -> list[Tensor]:
        """Takes `inputs`, then `numbers`, then a state of the generator for each of its `draws`."""
        values: Values = {}
        bind(self.inputs, arguments[: len(self.inputs)], values)
        values.update(zip(self.numbers, arguments[len(self.inputs) :], strict=False))
        for slot in self.replaced:
            values[slot] = _laid_out(values[slot], _order_of(values[slot]))
        if self.draws:
            own_state, states = default_generator.get_state(), iter(arguments[-1].unbind())
        try:
            for call in self.calls:
                if mode.trace is not None:
                    mode.trace.source = call.source
                if call.is_random:
                    default_generator.set_state(next(states))
                with using(grad=call.grad, autocast=()):
                    self._replay(call, values)
        finally:
            if mode.trace is not None:
                mode.trace.source = None
            if self.draws:
                default_generator.set_state(own_state)
        results = [values[x].permute(x.order) if x.order else values[x] for x in self.results]
        return [*results, *(values[slot] for slot in self.replaced)]

    def _replay(self, call: Call, values: Values) -> None:
        assert call.rule is not None
        if _is_view(call):
            self._replay_view(call, call.rule, values)
            return

        # The tape must save nothing that is overwritten later: it does not save what PyTorch's
        # does, so code that is right there could fail here. In a program, the copies cost nothing.
        def operand(x: Any) -> Any:
            is_overwritten = type(x) is Slot and self._base(x) in self._written
            return (
                values[x].clone() if is_overwritten and x not in call.updates else filled(x, values)
            )

        args, kwargs = mapped(operand, (call.rule_args, call.rule_kwargs))
        result = call.rule(*args, **kwargs)
        if call.target is not None:
            values[call.target].copy_(result)
            return
        if call.result is None:
            return
        shared = {x._storage for x in leaves(args) if isinstance(x, Tensor)}
        for slot, x in zip(leaves(call.result), leaves(result), strict=True):
            is_apart = slot not in self._written and x._storage not in shared
            values[slot] = x if is_apart else _laid_out(x, slot.order)

    def _replay_view(self, call: Call, rule: Any, values: Values) -> None:
        base = call.args[0]
        result = rule(*filled(call.rule_args, values), **filled(call.rule_kwargs, values))
        for slot, x in zip(leaves(call.result), leaves(result), strict=True):
            if x._storage is not values[base]._storage and self._base(base) in self._written:
                raise NotImplementedError(
                    f"{call.function} is a view in PyTorch, and its memory is written to, but in "
                    "Treadle it is a copy. Write to a .clone()."
                )
            values[slot] = x


def _is_view(call: Call) -> bool:
    return any(type(x) is Slot and x.view is call for x in leaves(call.result))


def _order_of(x: Tensor) -> tuple[int, ...] | None:
    if x.is_contiguous():
        return None
    return tuple(sorted(range(x.ndim), key=lambda axis: -x.stride(axis)))


def _undoing(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def _laid_out(x: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """A copy with PyTorch's strides, on which the same reshapes are views."""
    if order is None:
        return x.contiguous().clone()
    return x.permute(order).contiguous().clone().permute(_undoing(order))
