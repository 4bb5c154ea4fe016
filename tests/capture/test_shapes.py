"""A captured function serves many sizes with few recordings, and gives what eager code gives."""

import math

import numpy as np
import pytest

import treadle as td
from tests.capture.support import assert_same, follows_eager
from treadle.capturing.replay import audits

SIZES = (5, 7, 6, 11, 13, 7, 5)


def over_sizes(function, traces=2, sizes=SIZES, make=lambda n: [td.randn(n, 4)]):
    def program(capture):
        captured = capture(function)
        for size in sizes:
            yield captured(*make(size))

    follows_eager(program, traces)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum() / x.shape[0],
        lambda x: x.sum(0) * (1 / x.size(0)) + x.shape[0] ** -0.5,
        lambda x: x.sum() / x.numel(),
        lambda x: x / len(x) + x[: len(x) - 1].sum() * float(len(x)),
        lambda x: x[1:] - x[:-1],
        lambda x: x[: x.shape[0] // 2].sum(0),
        lambda x: x[x.shape[0] - 1],
        lambda x: x.view(x.shape[0] * 2, -1),
        lambda x: x.new_zeros(x.shape[0] + 1, x.size(-1)),
        lambda x: (x @ x.T).masked_fill(td.ones(x.shape[0], x.shape[0]).tril() == 0, 0),
        lambda x: x * (2 if type(x.shape[0]) is int else 3),
        lambda x: x * max(x.shape[0], 1),
        lambda x: x * 2 if isinstance(x.shape[0], int) and x.shape[0] < 100 else x,
    ],
)
def test_a_size_works_as_an_int_and_needs_no_further_recording(function):
    over_sizes(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[i] * i for i in range(x.shape[0])),
        lambda x: x * {5: 1.0, 7: 2.0, 11: 3.0}.get(x.shape[0], 4.0),
        lambda x: x * (x.shape[0] in {6, 13}),
        lambda x: (f"{x.shape[0]} rows", str(x.shape), x),
        lambda x: x * [1, 2, 3][x.shape[0] % 3],
        lambda x: x * (2 if set(map(type, x.shape)) == {int} else 3),
        lambda x: x * math.log(x.shape[0] * 0.5),
        lambda x: x * float(np.sqrt(x.shape[0])),
        lambda x: {x.shape[0]: x},
    ],
)
def test_code_that_needs_the_number_gets_it(function):
    over_sizes(function, traces=None, sizes=(5, 7, 6, 7))


def test_a_branch_on_a_size_is_guarded():
    over_sizes(lambda x: x * 2 if x.shape[0] > 10 else x + 1, traces=3)
    over_sizes(lambda x: x * 2 if x.shape[0] == 6 else x + 1, traces=3)


def test_sizes_of_zero_and_one_have_recordings_of_their_own():
    over_sizes(lambda x: (x.squeeze() + 1, x.sum(0)), traces=4, sizes=(3, 4, 1, 0, 2, 1, 0, 5))


def test_dimensions_that_were_equal_part_ways():
    def make(sizes):
        return [td.randn(size, 4) for size in sizes]

    sizes = [(3, 3), (5, 5), (6, 6), (6, 7), (9, 2), (8, 8)]
    over_sizes(lambda x, y: x @ y.T, traces=3, sizes=sizes, make=make)


def test_dimensions_may_depend_on_each_other():
    def make(n):
        return [td.randn(n + 1, 3), td.randn(n, 3), td.randn(3 * n)]

    over_sizes(lambda x, y, z: (x[1:] + y).flatten() * z, make=make)


@pytest.mark.parametrize(
    "view",
    [
        lambda n: td.randn(3, n).T,
        lambda n: td.randn(3, n + 1)[:, 1:],
        lambda n: td.randn(3, 13)[:, :n],
        lambda n: td.randn(3, 2 * n)[:, :n],
        lambda n: td.randn(2 * n, 3)[::2],
        lambda n: td.randn(3).expand(n, 3),
        lambda n: td.randn(1, n),
        lambda n: td.randn(3, n + 2).numpy()[:, :n],
    ],
)
def test_arguments_may_be_views(view, monkeypatch):
    monkeypatch.setattr(audits, "is_due", lambda: True)
    captured = td.capture(lambda x: x.exp() + x.sum(-1, keepdim=True))
    with td.profiler.counters() as counts:
        for size in SIZES * 5:
            x = view(size)
            assert_same(captured(x), captured.__wrapped__(td.as_tensor(x)))
    assert counts.traces <= 3 and counts.audits


def test_an_int_that_keeps_changing_is_a_size():
    def make(n):
        return [td.randn(2 * n), td.randint(n, (2 * n,)), n]

    def pooled(x, index, count):
        return td.zeros(count).index_add(0, index, x) / count

    over_sizes(pooled, sizes=(10, 12, 15, 11), make=make)


def test_an_argument_is_written_in_place():
    def program(capture):
        double = capture(lambda x: x[1:].mul_(2).sum())
        for size in SIZES:
            yield double(x := td.randn(size, 2)), x

    follows_eager(program, traces=2)


def test_a_mistake_in_shapes_is_reported_in_numbers():
    add = td.capture(lambda x, y: x + y)
    add(td.ones(2), td.ones(2)), add(td.ones(3), td.ones(3))
    with pytest.raises(RuntimeError, match=r"\[4\] and \[5\]"):
        add(td.ones(4), td.ones(5))
    with td.profiler.counters() as counts:
        assert add(td.ones(6), td.ones(6)).shape == (6,)
    assert not counts.traces


def test_results_are_differentiable_twice_with_calls_outstanding():
    def program(capture):
        weight = td.randn(4, 3, requires_grad=True)
        function = capture(lambda x: (x @ weight).tanh().mean(0) * x.shape[0])
        xs = [td.randn(size, 4, requires_grad=True) for size in (5, 7, 3, 4, 9)]
        grads = td.autograd.grad(sum(function(x).sum() for x in xs), xs, create_graph=True)
        yield grads, td.autograd.grad(sum(g.square().sum() for g in grads), [weight, *xs])

    follows_eager(program, traces=2)


def test_the_first_shape_keeps_its_exact_recording():
    double = td.capture(lambda x: x * 2)
    for size in (8, 3, 8):
        double(td.ones(size))
    exact, symbolic = (line for line in double.explain().splitlines() if "(x: " in line)
    assert exact.endswith("(x: float32[8])") and symbolic.endswith("(x: float32[n0])")


def test_explain_names_the_line_that_needs_a_size():
    rows = td.capture(lambda x: [x[i] for i in range(x.shape[0])])
    for size in (2, 3, 4):
        rows(td.ones(size))
    assert "test_shapes.py" in rows.explain() and "needs a size as a number" in rows.explain()


def test_a_scan_takes_any_number_of_steps():
    def program(capture):
        weight = td.randn(4, 4, requires_grad=True)

        def gradient(xs):
            last, all_ = td.scan(lambda h, x: ((h @ weight + x).tanh(),) * 2, xs[0] * 0, xs)
            return td.autograd.grad(last.sum() + all_.mean(), weight)

        gradient = capture(gradient)
        for steps, batch in (5, 2), (7, 3), (6, 5), (9, 9):
            yield gradient(td.randn(steps, batch, 4))

    follows_eager(program, traces=2)
