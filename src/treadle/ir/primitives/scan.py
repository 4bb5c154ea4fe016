"""A loop over time whose body is a graph.

    scan(*carries, *sequences, *shared, body, carries, sequences, reverse)

`carries` and `sequences` count those operands. There is at least one sequence, and dimension 0 of
each is time, with one step or more. `body` maps the carries, one slice of each sequence and the
shared values to the new carries and the outputs of a step; it has no writes and no effects. The
results are the last carries and then the stacked outputs, in time order even if `reverse`.

To differentiate a graph is to run the tape in a trace, so the rule stands in `treadle.scanning`.
"""

from __future__ import annotations

from typing import Any

from treadle.ir.graph import Graph
from treadle.ir.interpreter import interpret
from treadle.ir.op import Primitive
from treadle.ir.types import Array, ShapeError, TensorType, Typed, type_of


def slice_type(sequence: Typed) -> TensorType:
    return TensorType(tuple(sequence.shape[1:]), sequence.dtype)


def _scan(
    xp: Any, *operands: Array, body: Graph, carries: int, sequences: int, reverse: bool
) -> list[Array]:
    state, shared = list(operands[:carries]), operands[carries + sequences :]
    scanned = operands[carries : carries + sequences]
    length = len(scanned[0])
    stacked = [xp.empty((length, *y.shape), y.dtype.numpy) for y in body.outputs[carries:]]
    for time in reversed(range(length)) if reverse else range(length):
        results = interpret(xp, body, [*state, *(x[time, ...] for x in scanned), *shared])
        state = results[:carries]
        for whole, y in zip(stacked, results[carries:], strict=True):
            whole[time] = y
    return state + stacked


def _scan_types(
    *operands: Typed, body: Graph, carries: int, sequences: int, reverse: bool
) -> list[TensorType]:
    length = operands[carries].shape[0]
    expected = [
        TensorType((length, *x.shape), x.dtype) if 0 <= i - carries < sequences else type_of(x)
        for i, x in enumerate(body.inputs)
    ]
    got, made = list(map(type_of, operands)), list(map(type_of, body.outputs))
    if got != expected or made[:carries] != got[:carries]:
        raise ShapeError(
            f"scan: expected operands of {', '.join(map(str, expected))} and a body that keeps the "
            f"types of the first {carries}, but got {', '.join(map(str, got))} and a body that "
            f"returns {', '.join(map(str, made))}."
        )
    return made[:carries] + [TensorType((length, *y.shape), y.dtype) for y in made[carries:]]


scan = Primitive("scan", reference=_scan, infer=_scan_types, results=(), direct=0)
