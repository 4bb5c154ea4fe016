"""Primitives that the CPU computes in another way than their expansions do."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from treadle.compiler.simplify import Lowerings
from treadle.ir.graph import Node, Value
from treadle.ir.lengths import is_counted, smaller
from treadle.ir.primitives import attention
from treadle.ir.substitution import decisive

#: Causal attention takes its queries in two bands from this many on, and in four from that many.
_TWO_BANDS, _FOUR_BANDS = 128, 192


def _in_bands(formula: Callable[..., Sequence[Value]], node: Node) -> Sequence[Value] | None:
    """Bands of queries leave out most of the scores that causality masks."""
    given = dict(zip(node.params["names"], node.inputs, strict=True))
    rows, columns = given["query"].shape[-2], given["key"].shape[-2]
    if not node.params["causal"] or "mask" in given:
        return None
    if is_counted(rows, columns) or decisive(rows) < _TWO_BANDS:
        return None
    count = 2 if decisive(rows) < _FOUR_BANDS else 4
    height = rows // count // 16 * 16
    edges = itertools.pairwise([*(i * height for i in range(count)), rows])
    bands = [attention.Band(start, stop, smaller(stop, columns)) for start, stop in edges]
    return formula(given, True, node.params["scale"], bands)


LOWERINGS: Lowerings = {
    attention.attention: functools.partial(_in_bands, attention.forward),
    attention.attention_backward: functools.partial(_in_bands, attention.backward),
}
