"""Exchanges of tensors between ranks. They are primitives, so they can be part of a recording."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle.backends.cpu import CPU
from treadle.backends.cuda.references import run_on_device
from treadle.core.errors import NonFiniteError
from treadle.core.fused import Fused
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.fabric.world import World
from treadle.ir.dtypes import bool_, float32, float64, int64
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.op import ALWAYS, Primitive
from treadle.ir.primitives.control import check, region
from treadle.ir.primitives.pointwise import bit_or
from treadle.ir.types import TensorType, type_of
from treadle.ops.complex import as_pairs, view_as_complex
from treadle.ops.creation import zeros
from treadle.ops.joining import cat

#: The elementwise "sum", "max" or "min" of `x` over the ranks. Only the sum has this derivative.
all_reduce: Primitive = Primitive(
    "all_reduce",
    reference=lambda xp, x, *, world, purpose, operation: world.reduce(purpose, x, operation),
    infer=lambda x, **params: type_of(x),
    vjp=lambda grad, params: all_reduce(grad, **params),
    direct=ALWAYS,
    effect=True,
)

#: The `x` of each rank, along a new first axis.
all_gather = Primitive(
    "all_gather",
    reference=lambda xp, x, *, world, purpose: world.stack(purpose, x),
    infer=lambda x, *, world, purpose: TensorType((world.size, *x.shape), x.dtype),
    vjp=lambda grad, params: all_reduce(grad, operation="sum", **params)[params["world"].rank],
    direct=ALWAYS,
    effect=True,
)

run_on_device(all_reduce, all_gather)

#: What a rank raises when a check has failed on another: the first entry for errors of other types.
_ECHOES: Mapping[type[Exception], str] = {
    RuntimeError: "Another rank raised an error in this step, so no rank has applied it.",
    NonFiniteError: "Another rank met a non-finite value, so no rank has applied the update.",
}


def flat_block(tensors: Sequence[Tensor]) -> Tensor:
    """The elements of all `tensors` in a row: in float32, or in float64 if one of them is."""
    dtype = float64 if any(x.dtype.to_real() is float64 for x in tensors) else float32
    return cat([as_pairs(x).reshape(-1).to(dtype) for x in tensors])


def parts_of(block: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `flat_block(tensors)` along the last axis of `block`."""
    parts = block.split([as_pairs(x).numel() for x in tensors], -1)
    shaped = (
        part.reshape((*block.shape[:-1], *as_pairs(x).shape)).to(x.dtype.to_real())
        for x, part in zip(tensors, parts, strict=True)
    )
    both = zip(tensors, shaped, strict=True)
    return [view_as_complex(part) if x.dtype.is_complex else part for x, part in both]


def average(world: World, purpose: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The mean of each tensor over the ranks, by one all-reduce.

    A compiled program runs on after a failed check. So that all ranks then drop the call together,
    whether one has failed travels with the tensors.
    """
    failures = _failures_so_far()
    means = _average(*tensors, *failures.values(), world=world, purpose=purpose)
    for error, share in zip(failures, means[len(tensors) :], strict=True):
        check(share > 0, error=error, message=_ECHOES[error])
    return list(means[: len(tensors)])


@Fused
def _average(*tensors: Tensor, world: World, purpose: str) -> tuple[Tensor, ...]:
    total = all_reduce(flat_block(tensors), world=world, purpose=purpose, operation="sum")
    return tuple(parts_of(total * (1 / world.size), tensors))


def of_rank_zero(world: World, purpose: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The values that `tensors` have on rank 0, by one exchange for floats and one for the rest."""
    return _of_rank_zero(*tensors, world=world, purpose=purpose) if tensors else ()


@Fused
def _of_rank_zero(*tensors: Tensor, world: World, purpose: str) -> tuple[Tensor, ...]:
    found: dict[int, Tensor] = {}
    for is_float in True, False:
        if alike := {i: x for i, x in enumerate(tensors) if x.dtype.is_inexact == is_float}:
            parts = list(alike.values())
            block = flat_block(parts) if is_float else cat([x.reshape(-1).to(int64) for x in parts])
            block = block if world.rank == 0 else block.new_zeros(block.shape)
            total = all_reduce(block, world=world, purpose=purpose, operation="sum")
            found.update(zip(alike, parts_of(total, parts), strict=True))
    return tuple(found[i] for i in range(len(tensors)))


def _failures_so_far() -> dict[type[Exception], Tensor]:
    """For each of `_ECHOES`: 1 if such a check of the running trace has failed, else 0."""
    trace = mode.trace
    if trace is None:
        return {error: zeros((), dtype=float32) for error in _ECHOES}
    found = {error: [trace.graph.scalar(False, bool_)] for error in _ECHOES}
    for node in list(trace.graph.nodes):
        for error, failed in _checks(trace.graph, node, node.inputs):
            found[error if error in found else RuntimeError].append(failed)
    return {
        error: trace.tensor(functools.reduce(bit_or, flags), CPU).to(float32)
        for error, flags in found.items()
    }


def _checks(graph: Graph, node: Node, operands: Sequence[Value]) -> Iterator[tuple[Any, Value]]:
    """The error and the condition of each check in `node`, as a value of `graph`.

    A region does not give its conditions out, so its body is added to `graph` once more. The
    compiler merges the two copies.
    """
    if node.op is check:
        yield node.params["error"], operands[0]
    elif node.op is region and _has_check(node):
        body: Graph = node.params["body"]
        values = dict(zip(body.inputs, operands, strict=True))
        for inner in _leading_to_checks(body):
            inputs = [values[x] for x in inner.inputs]
            yield from _checks(graph, inner, inputs)
            if inner.op is not check:
                results = graph.add(inner.op, inputs, inner.params)
                values.update(zip(inner.outputs, results, strict=True))


def _leading_to_checks(body: Graph) -> list[Node]:
    """The nodes of `body` that are or hold a check, and those that they depend on."""
    nodes: list[Node] = []
    needed: set[Value] = set()
    for node in reversed(body.nodes):
        if _has_check(node) or not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node.inputs)
    return nodes[::-1]


def _has_check(node: Node) -> bool:
    return node.op is check or any(_has_check(n) for body in node.regions for n in body.nodes)
