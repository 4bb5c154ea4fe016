"""A loop over time whose body is a graph.

    scan(*carries, *sequences, *shared, body, carries, sequences, reverse)

`carries` and `sequences` count those operands. There is at least one sequence, and dimension 0 of
each is time, with one step or more. `body` maps the carries, one slice of each sequence and the
shared values to the new carries and the outputs of a step; it has no writes and no effects. The
results are the last carries and then the stacked outputs, in time order even if `reverse`.

To differentiate a graph is to run the tape in a trace, so the rule stands in `treadle.scanning`.
"""

from __future__ import annotations

import functools
from typing import Any

from treadle.ir.batching import Output, batched, varying_outputs
from treadle.ir.graph import Graph
from treadle.ir.interpreter import interpret
from treadle.ir.op import Batch, Operand, Primitive
from treadle.ir.primitives.batches import for_each, moved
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


@functools.lru_cache(64)
def _batched_body(body: Graph, carries: int, batch: Batch) -> tuple[Graph, list[bool], list[bool]]:
    """The body for a batch, and which inputs and outputs have that. Equal loops must share one."""
    has = list(batch.has)
    while True:  # a carry has the batch if any step may give it one
        made = varying_outputs(body, has)
        carried = [has[i] or made[i] for i in range(carries)]
        if carried == has[:carries]:
            break
        has[:carries] = carried
    stacked = carried + made[carries:]
    outputs = [Output.STACKED if own else Output.SHARED for own in stacked]
    return batched(body, batch.size, has, outputs), has, made


def _scan_batch(
    batch: Batch, *operands: Operand, body: Graph, carries: int, sequences: int, reverse: bool
) -> list[Operand]:
    body, has, made = _batched_body(body, carries, batch)
    given = [
        (moved(stack, 0, 1) if 0 <= i - carries < sequences else stack) if has[i] else operands[i]
        for i, stack in enumerate(for_each(batch, operands))
    ]
    results = scan(*given, body=body, carries=carries, sequences=sequences, reverse=reverse)
    return [moved(y, 1, 0) if i >= carries and made[i] else y for i, y in enumerate(results)]


scan: Primitive = Primitive(
    "scan", reference=_scan, infer=_scan_types, results=(), batch=_scan_batch, direct=0
)
