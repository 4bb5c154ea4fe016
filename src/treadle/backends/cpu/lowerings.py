"""Primitives that the CPU computes in another way than their expansions do."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from treadle.compiler.simplify import Lowerings
from treadle.ir.graph import Node, Value
from treadle.ir.primitives import attention
from treadle.ir.rounding import ceil_div, round_up
from treadle.ir.symbolic import varies

#: Causal attention takes its queries in up to this many bands, of at least this many rows.
_MOST_BANDS, _BAND_ROWS = 4, 64


def _in_bands(formula: Callable[..., Sequence[Value]], node: Node) -> Sequence[Value] | None:
    """Bands of queries leave out most of the scores that causality masks."""
    given = dict(zip(node.params["names"], node.inputs, strict=True))
    rows, columns = given["query"].shape[-2], given["key"].shape[-2]
    if not node.params["causal"] or "mask" in given:
        return None
    if rows <= 256 if varies(rows, columns) else rows < 2 * _BAND_ROWS:
        return None
    height = round_up(ceil_div(rows, min(_MOST_BANDS, rows // _BAND_ROWS)), 16)
    edges = itertools.pairwise([*range(0, rows, height), rows])
    bands = [attention.Band(start, stop, min(stop, columns)) for start, stop in edges]
    return formula(given, True, node.params["scale"], bands)


LOWERINGS: Lowerings = {
    attention.attention: functools.partial(_in_bands, attention.forward),
    attention.attention_backward: functools.partial(_in_bands, attention.backward),
}
