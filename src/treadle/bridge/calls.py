"""A Dynamo graph as plain data: a list of calls, which either library can run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, final

from treadle.ir.graph import Source

#: The value of each `Slot`, and of each of Dynamo's symbols by its name.
type Values = dict[Any, Any]


@final
@dataclass(eq=False, slots=True)
class Slot:
    """Stands for a tensor, or for an object that only PyTorch handles."""

    #: Its sizes, each an `int` or a `Formula`.
    shape: tuple[Any, ...] = ()
    #: Its dimensions as they lie in PyTorch's memory, the outermost first; None if in order.
    order: tuple[int, ...] | None = None
    #: The call that made it as a view of that call's first operand.
    view: Call | None = None
    #: Whether it is a weight or a buffer.
    lasts: bool = False
    is_floating: bool = False


@final
@dataclass(frozen=True, slots=True)
class Formula:
    """A number that follows from Dynamo's symbols: sizes and Python values that have changed."""

    symbols: tuple[str, ...]
    function: Callable[..., Any]
    #: Whether it is just its one symbol.
    is_symbol: bool


@final
@dataclass(eq=False, slots=True)
class Call:
    """One operation. In its arguments and its result, slots and formulas stand for values."""

    #: PyTorch's function.
    function: Callable[..., Any]
    args: Any
    kwargs: Mapping[str, Any]
    result: Any
    source: Source | None
    #: Whether gradients are enabled.
    grad: bool = True
    #: The same on Treadle's tensors, with its arguments; None if only PyTorch can run it.
    rule: Callable[..., Any] | None = None
    rule_args: Any = ()
    rule_kwargs: Any = None
    #: For an in-place operation, its first operand. The rule returns what to write there.
    target: Slot | None = None
    #: The running statistics that the rule itself writes to.
    updates: tuple[Slot, ...] = ()
    is_random: bool = False
    #: Whether it touches no tensor that Treadle computes, so that it can run before or after.
    stands_aside: bool = False


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """`nest` with `function` applied to all that is not a tuple, list, dict or slice."""
    if isinstance(nest, tuple):
        items = [mapped(function, x) for x in nest]
        if type(nest).__name__ in ("tuple", "Size"):  # a `torch.Size` takes only numbers
            return tuple(items)
        return getattr(type(nest), "_make", type(nest))(items)
    if isinstance(nest, list):
        return [mapped(function, x) for x in nest]
    if isinstance(nest, dict):
        return {key: mapped(function, x) for key, x in nest.items()}
    if type(nest) is slice:
        return slice(*mapped(function, (nest.start, nest.stop, nest.step)))
    return function(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    mapped(lambda x: found.append(x) or x, nest)  # type: ignore[func-returns-value]
    return found


def needs(nest: Any) -> Iterator[Slot | str]:
    """The slots and symbols that `filled` looks up."""
    for x in leaves(nest):
        if type(x) is Slot:
            yield x
        elif type(x) is Formula:
            yield from x.symbols


def filled(nest: Any, values: Values) -> Any:
    """`nest` with values in place of its slots and formulas."""

    def value_of(x: Any) -> Any:
        if type(x) is Slot:
            return values[x]
        return x.function(*[values[name] for name in x.symbols]) if type(x) is Formula else x

    return mapped(value_of, nest)


def bind(nest: Any, value: Any, values: Values) -> None:
    """Note what the slots and symbols in `nest` are, given the `value` that it stands for."""
    if type(nest) is Slot:
        values[nest] = value
        for axis, size in enumerate(nest.shape):
            if type(size) is Formula and size.is_symbol:
                values.setdefault(size.symbols[0], value.shape[axis])
    elif type(nest) is Formula:
        if nest.is_symbol:
            values[nest.symbols[0]] = value
    elif isinstance(nest, tuple | list):
        for part, item in zip(nest, value, strict=True):
            bind(part, item, values)
    elif isinstance(nest, dict):
        for key, part in nest.items():
            bind(part, value[key], values)
