"""Record the ATen operations that PyTorch code runs on Dynamo's fake tensors.

The recording is taken below autocast, whose casts are therefore in it, and with autograd off, which
would take `linear`, the norms and attention apart before they are seen.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, final

import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

from treadle.backends.cpu import CPU
from treadle.bridge import memory
from treadle.bridge.calls import Call, Formula, Slot, leaves, mapped
from treadle.bridge.operations import CAST_INSIDE, DECOMPOSED, RULES, STATISTICS, Rule
from treadle.core.mode import using
from treadle.core.trace import Trace
from treadle.ir.graph import Source
from treadle.ir.types import TensorType
from treadle.ops.creation import tensor

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
#: Keywords about where and how a result lies in memory. The fake result tells that.
_PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}
_QUESTIONS = ("sym_", "is_contiguous", "is_strides_like", "is_non_overlapping")
_without = torch._C._SetExcludeDispatchKeyGuard
#: What formulas call of PyTorch. `float` would make a recording hold for one size only.
_NUMBERS = SimpleNamespace(sym_float=lambda size: size * 1.0, _sym_sqrt=math.sqrt)


class Unsupported(Exception):
    """Only PyTorch can run this call. The message says why."""


class Untranslatable(Exception):
    """Only PyTorch can run the graph that this call is in."""


def name_of(op: OpOverload) -> str:
    return str(op).removeprefix("aten.").removesuffix(".default")


def plain_name(name: str) -> str:
    packet, dot, overload = name.partition(".")
    return packet.removesuffix("_") + dot + overload


@functools.cache
def _formula(expression: Any) -> Formula:
    symbols = tuple(sorted(map(str, expression.free_symbols)))
    text = f"lambda {', '.join(symbols)}: {PythonPrinter().doprint(expression)}"
    # Under the name of this file, so that capture takes it for Treadle's own code.
    function = eval(compile(text, __file__, "eval"), {"math": math, "torch": _NUMBERS})
    return Formula(symbols, function, expression.is_Symbol)


def formula_of(x: Any) -> Any:
    """A symbolic number as a `Formula`, or as the constant that it has turned out to be."""
    if not isinstance(x, SYMBOLIC):
        return x
    return _formula(x.node.expr) if x.node.expr.free_symbols else x.node.pytype(x.node.expr)


def _example(x: Any) -> Any:
    """The value that a symbolic number has in the call that is being compiled."""
    if not isinstance(x, SYMBOLIC):
        return x
    if x.node.hint is None and x.node.expr.free_symbols:
        raise Unsupported("a size that depends on values")
    return formula_of(x) if x.node.hint is None else x.node.hint


def _order(x: torch.Tensor) -> tuple[int, ...] | None:
    sizes, strides = list(map(_example, x.shape)), list(map(_example, x.stride()))
    steps = [step for size, step in zip(sizes, strides, strict=True) if size > 1]
    if steps == sorted(steps, reverse=True):
        return None
    return tuple(sorted(range(x.ndim), key=lambda axis: -strides[axis]))


def _tensors(nest: Any) -> list[torch.Tensor]:
    return [x for x in leaves(nest) if isinstance(x, torch.Tensor)]


@final
class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        #: The line that is being recorded, and whether autocast is on there.
        self.source: Source | None = None
        self.autocast = False
        #: By the `id` of the object, which is kept so that no other gets it.
        self._slots: dict[int, tuple[Slot, Any]] = {}
        self._outside: set[Slot] = set()

    def declare(self, x: Any, *, lasts: bool = False) -> Slot:
        """A slot for a value that PyTorch supplies."""
        slot = self._new_slot(x)
        slot.lasts = lasts
        self._outside.add(slot)
        return slot

    def _new_slot(self, x: Any) -> Slot:
        slot = Slot()
        if isinstance(x, torch.Tensor):
            slot.shape, slot.is_floating = tuple(map(formula_of, x.shape)), x.is_floating_point()
        self._slots[id(x)] = slot, x
        return slot

    def template(self, nest: Any) -> Any:
        """`nest` with slots and formulas in place of fake values."""

        def stand_in(x: Any) -> Any:
            return self._slots[id(x)][0] if id(x) in self._slots else formula_of(x)

        return mapped(stand_in, nest)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(op)
        if op.namespace == "prim" or name.startswith(_QUESTIONS):
            return op(*args, **kwargs)
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise Unsupported("an autograd.Function")  # nothing else switches forward mode off
        if name == "lift_fresh":
            return args[0] if id(args[0]) in self._slots else self._constant(op, args[0])
        if torch.Tag.inplace_view in op.tags:
            return self._reshape_in_place(op, args)
        try:
            rule = self._rule(op, name)
            return self._record(op, name, rule, args, kwargs)
        except Unsupported as first:
            try:
                result = self._decompose(op, name, args, kwargs)
            except Unsupported as second:
                raise (first if name in RULES else second) from None
            if result is NotImplemented:
                raise
            return result

    def _rule(self, op: OpOverload, name: str) -> Rule:
        rule = RULES.get(name) or RULES.get(plain_name(name))
        if rule is None or op.namespace != "aten" or (self.autocast and name in CAST_INSIDE):
            raise Unsupported(f"{op}, which Treadle lacks")
        return rule

    def _decompose(self, op: OpOverload, name: str, args: Any, kwargs: Any) -> Any:
        before = self.autocast
        # An operation that autocast knows has been cast by now, and runs with it off.
        self.autocast &= not op.has_kernel_for_dispatch_key(DispatchKey.AutocastCPU)
        function = decomposition_table[op] if name in DECOMPOSED else op.decompose
        try:
            with _without(DispatchKey.AutocastCPU, not self.autocast), self:
                return function(*args, **kwargs)
        finally:
            self.autocast = before

    def _record(self, op: OpOverload, name: str, rule: Rule, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        in_place = op._schema.is_mutable
        if not in_place and any(result is x for x in args):
            return result
        operands = _tensors((args, kwargs))
        for x in (*operands, *_tensors(result)):
            if kind := memory.obstacle(x):
                raise Unsupported(f"{op} on {kind}")
        if any(id(x) not in self._slots for x in operands):
            raise Unsupported(f"{op} on a tensor that Dynamo has not seen")
        if kwargs.get("generator") is not None:
            raise Unsupported(f"{op} with a generator of its own")

        if _compares_out_of_range(args, result):
            raise Unsupported(f"{op} with a number that {args[0].dtype} cannot hold")

        options = {key: x for key, x in kwargs.items() if key not in _PLACEMENT}
        if {"dtype", "layout"} <= {argument.name for argument in op._schema.arguments}:
            options["dtype"] = result.dtype
        given = mapped(_in_treadle, (args, options))
        _try_out(op, rule, given, result, in_place)
        grad = torch.is_grad_enabled()
        call = Call(op, self.template(args), self.template(kwargs), None, self.source, grad)
        call.rule, (call.rule_args, call.rule_kwargs) = rule, self.template(given)
        call.is_random = _is_random(op, plain_name(name), args)
        if in_place:
            call.target = call.args[0]
        else:
            self._add_results(call, result, op.is_view)
        if name in STATISTICS and args[5]:
            call.updates = tuple(call.args[i] for i in STATISTICS[name] if args[i] is not None)
        self.calls.append(call)
        return result

    def _add_results(self, call: Call, result: Any, are_views: bool) -> None:
        for x in _tensors(result):
            slot = self._new_slot(x)
            slot.view, slot.order = (call, None) if are_views else (None, _order(x))
        call.result = self.template(result)

    def _constant(self, op: OpOverload, value: torch.Tensor) -> torch.Tensor:
        """What `torch.tensor` has made of Python numbers."""
        if kind := memory.obstacle(value):
            raise Unsupported(f"a constant among {kind}")
        with _disable_current_modes():
            copy, numbers = value.clone(), value.flatten().tolist()
        result, dtype, shape = op(value), memory.DTYPES[value.dtype], tuple(value.shape)
        call = Call(copy.clone, (), {}, None, self.source, torch.is_grad_enabled())
        call.rule, call.rule_args, call.rule_kwargs = _from_numbers, (numbers, dtype, shape), {}
        self._add_results(call, result, False)
        self.calls.append(call)
        return result

    def _reshape_in_place(self, op: OpOverload, args: Sequence[Any]) -> torch.Tensor:
        """As `x.unsqueeze_(0)`. From here on, `x` stands for a view of what it was."""
        x = args[0]
        packet, _, overload = plain_name(name_of(op)).partition(".")
        view = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if view is None and packet == "transpose":
            view = torch.ops.aten.transpose.int
        if view is None or name_of(view) not in RULES or self.template(x) in self._outside:
            raise Untranslatable(f"{op}, which changes the shape of a tensor in place")
        with self:
            slot = self.template(view(*args))
        self._slots[id(x)] = slot, op(*args)
        return x


def _from_numbers(numbers: list[Any], dtype: Any, shape: tuple[int, ...]) -> Any:
    return tensor(numbers if shape else numbers[0], dtype=dtype).view(shape)


def _in_treadle(x: Any) -> Any:
    if isinstance(x, torch.dtype):
        if x not in memory.DTYPES:
            raise Unsupported(f"tensors of {x}")
        return memory.DTYPES[x]
    return x


def _compares_out_of_range(args: Sequence[Any], result: Any) -> bool:
    """PyTorch wraps such a number around, whereas Treadle compares exactly."""
    if getattr(result, "dtype", None) is not torch.bool or len(args) != 2:
        return False
    x, number = args[0], _example(args[1])
    if type(number) is not int or not isinstance(x, torch.Tensor):
        return False
    if x.is_floating_point() or x.dtype is torch.bool:
        return False
    return not torch.iinfo(x.dtype).min <= number <= torch.iinfo(x.dtype).max


def _is_random(op: OpOverload, name: str, args: Sequence[Any]) -> bool:
    if name == "scaled_dot_product_attention":
        return len(args) > 4 and _example(args[4]) > 0
    if name == "dropout":
        return bool(args[2]) and _example(args[1]) > 0
    return torch.Tag.nondeterministic_seeded in op.tags


def _type_of(x: torch.Tensor) -> TensorType:
    return TensorType(tuple(map(_example, x.shape)), memory.DTYPES[x.dtype])


def _try_out(
    op: OpOverload, rule: Callable[..., Any], given: Any, expected: Any, in_place: bool
) -> None:
    """Trace the rule on these types. It has to take them, and give the types that PyTorch does."""
    trace = Trace(str(op))

    def example(x: Any) -> Any:
        return trace.placeholder(_type_of(x), CPU) if isinstance(x, torch.Tensor) else _example(x)

    args, kwargs = mapped(example, given)
    try:
        with using(trace=trace, grad=False, autocast=()):
            found = [TensorType(tuple(x.shape), x.dtype) for x in leaves(rule(*args, **kwargs))]
    except Exception as error:
        reason = str(error).partition("\n")[0].removesuffix(".")
        raise Unsupported(f"{op}, which Treadle lacks for these arguments ({reason})") from None
    wanted = list(map(_type_of, _tensors(expected)))
    if in_place:  # whose result is converted as it is stored
        found = [TensorType(x.shape, wanted[0].dtype) for x in found]
    if found != wanted:
        raise Unsupported(f"{op}, which in Treadle gives {found[0]} and not {wanted[0]}")
