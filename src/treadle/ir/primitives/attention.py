"""Scaled dot-product attention and its first derivative.

    attention(query, key, value, *rest, names, causal, scale) -> out, peak, log_sum_exp
    attention_backward(query, key, value, *rest, names, causal, scale) -> their three gradients

`names` says what the operands are. Besides the first three, both may have a `mask`, and for dropout
a random `state` and its probability `p`. The backward pass also has the results and `grad`.
The log-sum-exp is that of `scores - peak`: their sum would lose it to a mask of -1e9.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.ir.dtypes import BY_NUMPY, bool_, int32
from treadle.ir.graph import Graph
from treadle.ir.interpreter import interpret
from treadle.ir.lengths import same, usual
from treadle.ir.op import Batch, Operand, Primitive
from treadle.ir.primitives.batches import aligned, for_each
from treadle.ir.primitives.control import opaque
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.pointwise import as_dtype, eq, exp, log, where
from treadle.ir.primitives.products import batch_labels, matmul
from treadle.ir.primitives.random import dropout_factors
from treadle.ir.primitives.reductions import reduce_max, reduce_sum, sum_to
from treadle.ir.primitives.views import concat, embed, reshape, subscript
from treadle.ir.spans import span, whole
from treadle.ir.types import Array, TensorType, Typed, type_of

#: The operands of a call, by their names.
type Named = Mapping[str, Operand]

#: Beyond this many queries and keys, scores are worth computing twice.
_LONG = 256


class Band(NamedTuple):
    """The queries from `start` to `stop`, and as many keys as any of them may look at."""

    start: int
    stop: int
    key_count: int

    def queries(self, x: Operand) -> Operand:
        return _part(x, -2, self.start, self.stop)

    def keys(self, x: Operand) -> Operand:
        return _part(x, -2, 0, self.key_count)

    def scores(self, x: Operand) -> Operand:
        return _part(self.queries(x), -1, 0, self.key_count)


def _part(x: Operand, axis: int, start: int, stop: int) -> Operand:
    if same((start, stop), (0, x.shape[axis])):
        return x
    return subscript(x, key=(*map(whole, x.shape[:axis]), span(start, stop - start)))


def _one_band(given: Named) -> list[Band]:
    return [Band(0, given["query"].shape[-2], given["key"].shape[-2])]


def _product(x: Operand, y: Operand, spec: str) -> Operand:
    """A product of each pair of matrices, in float32 at least."""
    batch = batch_labels(len(x.shape) - 2)
    spec = batch + spec.replace(",", f",{batch}").replace("->", f"->{batch}")
    return matmul(as_dtype(x, x.dtype.compute), as_dtype(y, y.dtype.compute), spec=spec)


def _row_sums(x: Operand) -> Operand:
    return reduce_sum(x, axes=(len(x.shape) - 1,))


def masked_scores(
    query: Operand, key: Operand, mask: Operand | None, first: int | None, scale: float
) -> Operand:
    """`first` is the position of the first query, if they may not look beyond their own."""
    scores = _product(query, key, "qe,ke->qk") * scale
    if mask is not None and mask.dtype is bool_:
        scores = where(mask, scores, -math.inf)
    elif mask is not None:
        scores = scores + as_dtype(mask, scores.dtype)
    if first is not None:
        rows, columns = (as_dtype(iota.beside(query, size=n), int32) for n in scores.shape[-2:])
        rows = reshape(rows, shape=(*rows.shape, 1))
        scores = where(columns <= rows + first, scores, -math.inf)
    return scores


def softmax_parts(
    scores: Operand, constant: Callable[[Operand], Operand] = lambda x: x
) -> tuple[Operand, Operand, Operand]:
    """`exp(scores - peak)`, each row's peak, and its sum, which is one if it is all masked."""
    peak = reduce_max(constant(scores), axes=(len(scores.shape) - 1,))
    peak = where(eq(peak, -math.inf), 0, peak)
    powers = exp(scores - peak)
    total = _row_sums(powers)
    return powers, peak, where(eq(total, 0), 1, total)


def _thinning(given: Named) -> Callable[[Operand, Band], Operand]:
    """The function that applies dropout to the scores of a band."""
    if "state" not in given:
        return lambda x, band: x
    query = given["query"]
    shape = (*query.shape[:-1], given["key"].shape[-2])
    factors = dropout_factors(given["state"], given["p"], shape, query.dtype.compute)
    return lambda x, band: x * band.scores(factors)


def forward(given: Named, causal: bool, scale: float, bands: Sequence[Band] = ()) -> list[Operand]:
    """The expansion of `attention`, which takes the queries in `bands` if there are any."""
    query, key, value = given["query"], given["key"], given["value"]
    thinned, results = _thinning(given), []
    for band in bands or _one_band(given):
        first = band.start if causal else None
        scores = masked_scores(band.queries(query), band.keys(key), given.get("mask"), first, scale)
        powers, peak, total = softmax_parts(scores)
        out = _product(thinned(powers, band), band.keys(value), "qk,kv->qv") * (1 / total)
        results.append((as_dtype(out, query.dtype), peak, log(total)))
    return list(map(_joined, zip(*results, strict=True)))


def backward(given: Named, causal: bool, scale: float, bands: Sequence[Band] = ()) -> list[Operand]:
    """The expansion of `attention_backward`. It keeps nothing of the size queries x keys.

    With `P = exp(scores - peak)` and `g = grad / sum(P)`: `dscores = P * (g @ value.mT - g . out)`.
    Called on tensors it has derivatives itself. It then also takes a `grad_log_sum_exp`, and for a
    `learned_mask` gives a fourth gradient.
    """
    query, key, value, mask = given["query"], given["key"], given["value"], given.get("mask")
    thinned, inverse = _thinning(given), exp(-given["log_sum_exp"])
    grad = as_dtype(given["grad"], inverse.dtype) * inverse
    level = _row_sums(grad * as_dtype(given["out"], grad.dtype))
    if "grad_log_sum_exp" in given:
        level = level - given["grad_log_sum_exp"] * inverse
    if min(usual(query.shape[-2]), usual(key.shape[-2])) > _LONG:  # or a step keeps the scores
        query = opaque(query)
    by_query, by_key, by_value = [], [], []
    for band in bands or _one_band(given):
        q, g, k, v = band.queries(query), band.queries(grad), band.keys(key), band.keys(value)
        scores = masked_scores(q, k, mask, band.start if causal else None, scale)
        powers = exp(scores - band.queries(given["peak"]))
        grad_scores = powers * (thinned(_product(g, v, "qv,kv->qk"), band) - band.queries(level))
        scaled = grad_scores * scale
        by_query.append(_product(scaled, k, "qk,ke->qe"))
        by_key.append(_product(scaled, q, "qk,qe->ke"))
        by_value.append(_product(thinned(powers, band), g, "qk,qv->kv"))
    found = _joined(by_query), _summed(by_key, key), _summed(by_value, value)
    grads = [as_dtype(x, query.dtype) for x in found]
    if (learned := given.get("learned_mask")) is not None:
        grads.append(as_dtype(sum_to(grad_scores, tuple(learned.shape)), learned.dtype))
    return grads


def _joined(bands: Sequence[Operand]) -> Operand:
    return concat(*bands, axis=len(bands[0].shape) - 2) if len(bands) > 1 else bands[0]


def _summed(parts: Sequence[Operand], like: Operand) -> Operand:
    """The sum of gradients that each cover the first so many keys."""

    def padded(x: Operand) -> Operand:
        if same(x.shape, like.shape):
            return x
        return embed(x, shape=tuple(like.shape), key=tuple(map(whole, x.shape)))

    return functools.reduce(operator.add, map(padded, reversed(parts)))


def _forward_types(query: Typed, key: Typed, value: Typed, *_: Typed, **__: Any) -> list[Typed]:
    rows = TensorType((*query.shape[:-1], 1), query.dtype.compute)
    return [TensorType((*query.shape[:-1], value.shape[-1]), query.dtype), rows, rows]


def _primitive(name: str, formula: Callable[..., Any], infer: Callable[..., Any]) -> Primitive:
    def expand(*operands: Operand, names: tuple[str, ...], causal: bool, scale: float) -> Any:
        return formula(dict(zip(names, operands, strict=True)), causal, scale)

    def reference(xp: Any, *arrays: Array, **params: Any) -> list[Array]:
        graph = Graph()
        inputs = [graph.add_input(TensorType(x.shape, BY_NUMPY[x.dtype])) for x in arrays]
        graph.outputs = expand(*inputs, **params)
        return interpret(xp, graph, arrays)

    def batched(batch: Batch, *operands: Operand, names: tuple[str, ...], **params: Any) -> Any:
        if "state" in names:  # each sample draws as it would alone
            return None
        stacks = for_each(batch, operands)
        if "mask" in names:
            i = names.index("mask")
            stacks[i] = (
                aligned(stacks[i], len(stacks[0].shape) - 1) if batch.has[i] else operands[i]
            )
        return op(*stacks, names=names, **params)

    op = Primitive(
        name, reference=reference, infer=infer, expand=expand, batch=batched, results=(), direct=0
    )
    return op


attention = _primitive("attention", forward, _forward_types)
attention_backward = _primitive(
    "attention_backward", backward, lambda *operands, **_: list(map(type_of, operands[:3]))
)
