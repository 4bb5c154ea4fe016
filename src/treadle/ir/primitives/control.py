"""Primitives with effects or nested regions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.ir.interpreter import interpret
from treadle.ir.op import ALWAYS, Primitive
from treadle.ir.types import Array, type_of


def _check(xp: Any, failed: Array, *details: Array, error: type[Exception], message: str) -> Any:
    if failed:
        raise error(message.format(*(detail.item() for detail in details)))
    return ()


#: Raise `error(message.format(*details))` if `failed`. No operand has dimensions. A compiled
#: program runs on to its outputs, stores none of its writes, and reports the first failed check.
check = Primitive(
    "check",
    reference=_check,
    infer=lambda failed, *details, error, message: (),
    results=(),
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
    "opaque", reference=lambda xp, x: x.copy(), infer=lambda x: type_of(x), vjp=lambda grad: grad
)


def _call(xp: Any, *operands: Array, function: Callable[..., None], details: Any) -> Any:
    function(details, *operands)
    return ()


#: Call `function(details, *arrays)` on the host, in order with the other effects. It must not keep
#: the arrays.
callback = Primitive(
    "callback",
    reference=_call,
    infer=lambda *operands, function, details: (),
    results=(),
    direct=ALWAYS,
    effect=True,
)
