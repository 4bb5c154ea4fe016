"""Primitives with effects or nested regions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.ir.dtypes import int64, uint8
from treadle.ir.interpreter import interpret
from treadle.ir.op import ALWAYS, Batch, Operand, Primitive
from treadle.ir.primitives.batches import for_each
from treadle.ir.primitives.creation import full
from treadle.ir.primitives.indexing import gather
from treadle.ir.primitives.pointwise import cast
from treadle.ir.primitives.reductions import arg_extreme
from treadle.ir.primitives.views import reshape
from treadle.ir.types import Array, type_of


def _check(xp: Any, failed: Array, *details: Array, error: type[Exception], message: str) -> Any:
    if failed:
        raise error(message.format(*(detail.item() for detail in details)))
    return ()


def _check_first_failure(batch: Batch, *operands: Operand, **params: Any) -> Any:
    stacks = for_each(batch, operands)
    first = arg_extreme(cast(stacks[0], dtype=uint8), axis=0, keepdim=True, largest=True)
    return check(*(reshape(gather(x, first, axis=0), shape=()) for x in stacks), **params)


#: Raise `error(message.format(*details))` if `failed`. No operand has dimensions. A compiled
#: program runs on to its outputs, stores none of its writes, and reports the first failed check.
check: Primitive = Primitive(
    "check",
    reference=_check,
    infer=lambda failed, *details, error, message: (),
    results=(),
    batch=_check_first_failure,
    direct=ALWAYS,
    effect=True,
)

#: Run the graph `body`. A composite is recorded so, under its `name`, and keeps its own
#: derivative rule on the tape.
region = Primitive(
    "region",
    reference=lambda xp, *operands, name, body: interpret(xp, body, operands),
    infer=lambda *operands, name, body: [type_of(value) for value in body.outputs],
    results=(),
)

#: A copy that the compiler does not see through: what is computed from it is computed anew, here,
#: even if the same was computed from `x` before.
opaque = Primitive(
    "opaque",
    reference=lambda xp, x: x.copy(),
    infer=lambda x: type_of(x),
    vjp=lambda grad: grad,
    batch="stacks",
)


def _call(xp: Any, *operands: Array, function: Callable[..., None], details: Any) -> Any:
    function(details, *operands)
    return ()


def call_for_each(details: tuple[Any, Any], count: Array, *stacks: Array) -> None:
    """A function for `callback` that does the work of `count` others, whose operands it has."""
    function, own_details = details
    for i in range(count.item()):
        function(own_details, *(x[i, ...] for x in stacks))


def _callback_batch(batch: Batch, *operands: Operand, function: Any, details: Any) -> Any:
    count = full.beside(operands[0], shape=(), dtype=int64, value=batch.size)
    stacks = for_each(batch, operands)
    return callback(count, *stacks, function=call_for_each, details=(function, details))


#: Call `function(details, *arrays)` on the host, in order with the other effects. It must not keep
#: the arrays.
callback: Primitive = Primitive(
    "callback",
    reference=_call,
    infer=lambda *operands, function, details: (),
    results=(),
    batch=_callback_batch,
    direct=ALWAYS,
    effect=True,
)
