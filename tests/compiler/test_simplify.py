import numpy as np

import treadle as td
from tests.graphs import arrays, checked, graph_of
from treadle.compiler.simplify import simplify
from treadle.ir.primitives.control import check, opaque, region
from treadle.ir.primitives.pointwise import exp, tanh
from treadle.ir.primitives.views import permute, reshape, subscript


def remaining(function, *shapes):
    graph = simplify(graph_of(function, *arrays(*shapes)))
    graph.validate()
    return [node.op.name for node in graph.nodes]


def test_unused_results_are_dropped():
    assert remaining(lambda x: [exp(x), tanh(x)][1], (3,)) == ["tanh"]


def test_equal_expressions_are_computed_once():
    assert remaining(lambda x, y: exp(x * y) - exp(y * x), (3,), (3,)) == ["mul", "exp", "sub"]


def test_what_is_computed_from_an_opaque_value_is_computed_again():
    assert remaining(lambda x: exp(x) - exp(opaque(x)), (3,)).count("exp") == 2


def test_constants_fold_and_neutral_operations_vanish():
    def function(x):
        one = x.graph.scalar(3, x.dtype) - 2
        turned = permute(permute(x * one, axes=(1, 0)), axes=(1, 0))
        return reshape(reshape(turned, shape=(6,)), shape=(2, 3))

    assert remaining(function, (2, 3)) == []


def test_slices_of_slices_are_one_slice():
    def function(x):
        for _ in range(1200):
            x = subscript(x, key=(range(1, x.shape[0]),))
        x = subscript(x, key=(range(90, 0, -4), 2, range(1, 5)))
        return subscript(x, key=(range(20, 2, -3), 1))

    assert remaining(function, (1300, 3, 5, 2)) == ["subscript"]
    checked(function, (1300, 3, 5, 2), tolerance=0)


def test_zeros_of_either_sign_stay_apart():
    assert remaining(lambda x: (x * 0.0, x * -0.0), (3,)).count("mul") == 2


def test_a_check_survives_though_nothing_uses_it():
    def function(x):
        check(x < 0, x, error=ValueError, message="{0}")
        return x

    assert "check" in remaining(function, ())


def test_regions_are_inlined_and_print_nested():
    body = graph_of(lambda x: (exp(x), tanh(x)), np.zeros(3, np.float32))

    def function(x):
        return region(x, name="both", body=body)[1]

    assert remaining(function, (3,)) == ["tanh"]
    assert "    %1: float32[3] = exp(%0)" in str(graph_of(function, *arrays((3,))))


def test_residuals_are_taken_before_their_sum_which_would_cancel():
    def total(x, w, y):
        return (y - x @ w).sum(0)

    x, w = td.rand(100_000, 4) + 1000, td.rand(4, 3)
    y = x @ w + 0.01
    td.testing.assert_close(td.capture(total)(x, w, y), total(x, w, y), rtol=1e-3, atol=0)
