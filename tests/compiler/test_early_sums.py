import math

import pytest

import treadle as td
from treadle.compiler.simplify import simplify
from treadle.core.mode import using
from treadle.core.trace import Trace
from treadle.ir.primitives.products import matmul
from treadle.nn.functional import linear
from treadle.testing import assert_close


def largest_product(function, *tensors):
    trace = Trace("the test")
    with using(trace=trace):
        graph = simplify(trace.finish([function(*tensors)]))
    graph.validate()
    return max(math.prod(node.outputs[0].shape) for node in graph.nodes if node.op is matmul)


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x, w: linear(x, w).sum(1), 3 * 4),
        (lambda x, w: (linear(1 - linear(x.sin(), w) * w[:, 0], w.T) / 3 + x).mT.sum(2), 3 * 5),
        (lambda x, w: linear(x, w)[:, :, 1:].unsqueeze(0).sum(3).sum(2), 3 * 4),
        (lambda x, w: linear(x, w).flatten(1).sum(0), 7 * 4),
        # The terms are not linear in the product, or are needed for something else.
        (lambda x, w: (linear(x, w) * x[..., :4]).sum(1), 3 * 7 * 4),
        (lambda x, w: (1 / linear(x, w)).sum(1), 3 * 7 * 4),
        (lambda x, w: linear(x, w)[:, 1:].sum(1), 3 * 7 * 4),
        (lambda x, w: (y := linear(x, w)).sum(1) + y.amax(1), 3 * 7 * 4),
        (lambda x, w: (x @ x.mT).sum(0), 3 * 7 * 7),
    ],
)
def test_a_sum_moves_before_a_product_only_where_that_gives_the_same(function, size):
    x, w = td.randn(3, 7, 5, dtype=td.float64), td.randn(4, 5, dtype=td.float64)
    assert largest_product(function, x, w) == size
    captured = td.capture(function)
    for x in (x, *(td.randn(3, n, 5, dtype=td.float64) for n in (10, 12))):  # noqa: B020
        assert_close(captured(x, w), function(x, w))
