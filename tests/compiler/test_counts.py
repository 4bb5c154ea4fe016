"""Lengths that depend on values: a program counts them, and is right at none, one and all."""

import numpy as np
import pytest
import torch

import treadle as td
from tests.compiler.stretched import Stretched
from treadle.ir.symbolic import NeedsLength


def masked_loss(lib, x, w, y):
    out = x @ w
    return lib.nn.functional.cross_entropy(out[y > 0], y[y > 0] % 5, reduction="sum")


def routed(lib, x, w, y):
    """Each of two experts takes its own rows, as in a mixture of experts."""
    out, weights = lib.zeros_like(x[:, :5]), x[:, :2].softmax(-1)
    for expert, mask in enumerate([y > 0, y % 2 == 0]):
        token, slot = lib.where(lib.stack([mask, mask & (y > 30)], 1))
        hidden = lib.nn.functional.gelu(lib.nn.functional.linear(x[token], w.T, w[expert]))
        out.index_add_(0, token, hidden * weights[token, slot, None])
    return out


def assigned(lib, x, w, y):
    out = x @ w
    out[y > 0] = lib.nn.functional.layer_norm(x[y > 0], [16], w[:, 0]) @ w
    return out


def selected_twice(lib, x, w, y):
    rows = x[y > 0]
    return (rows[rows[:, 0] > -1] @ w).tanh()


def distinct(lib, x, w, y):
    values, inverse, counts = y.unique(return_inverse=True, return_counts=True)
    sums = x.new_zeros(values.shape[0], 5).index_add(0, inverse, x @ w)
    return sums / counts[:, None] * values[:, None]


CASES = {
    "a masked loss": masked_loss,
    "routing": routed,
    "assignment": assigned,
    "two selections": selected_twice,
    "unique": distinct,
    "a mean": lambda lib, x, w, y: lib.nn.functional.mse_loss((x @ w)[y > 0], x[y > 0, :5]),
    "elements": lambda lib, x, w, y: (x @ w).masked_select((y > 0)[:, None]).cumsum(0) / 99,
    "nonzero": lambda lib, x, w, y: (x @ w)[(y > 0).nonzero()[:, 0]].softmax(0).mean(0),
    "repeats": lambda lib, x, w, y: (x @ w).repeat_interleave(y % 3, 0),
    "the last two": lambda lib, x, w, y: x[y > 0][-2:] @ w,
    "neighbours": lambda lib, x, w, y: (x[y > 0][1:] - x[y > 0][:-1])[:30:2] @ w,
    "numbers": lambda lib, x, w, y: (x[y > 0] @ w).T * lib.arange(y[y > 0].shape[0]) / 99,
    "a join": lambda lib, x, w, y: lib.cat([x[y > 0], x[y == 0]]) @ w,
    "a product of two": lambda lib, x, w, y: x[y > 0] @ w @ (x[y > 20] @ w).T,
}


def types(rows):
    return [((rows, 16), np.float32), ((16, 5), np.float32), ((rows,), np.int64)]


def draw(rows, count):
    rng = np.random.default_rng(count)
    y = np.zeros(rows, np.int64)
    y[rng.permutation(rows)[:count]] = rng.integers(1, 50, count)
    return [*(rng.normal(size=shape).astype(np.float32) / 2 for shape, _ in types(rows)[:2]), y]


def with_gradients(lib, function):
    def step(x, w, y):
        out = function(lib, x.requires_grad_(), w.requires_grad_(), y)
        return [out.detach(), *lib.autograd.grad(out.sin().sum(), [x, w])]

    return step


@pytest.mark.parametrize("name", CASES)
def test_one_program_serves_every_count(name):
    program = Stretched(with_gradients(td, CASES[name]), types, [700])
    for rows, count in (700, 300), (700, 0), (700, 1), (513, 2), (1024, 1024), (600, 37):
        arrays = draw(rows, count)
        expected = with_gradients(torch, CASES[name])(*map(torch.tensor, arrays))
        for got, want in zip(program([rows], arrays), expected, strict=True):
            scale = np.abs(np.nan_to_num(want.numpy())).max(initial=1)
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5 * scale, strict=True)
    assert len(program.program.plans) <= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.shape[0] else x + 1,
        lambda x: x.squeeze(0),
        lambda x: x.amax(0),
        lambda x: x[0],
        lambda x: x.roll(1, 0),
        lambda x: td.nn.functional.max_pool1d(x.T, 2),
    ],
)
def test_a_program_stops_at_a_count_that_would_have_been_traced_in_another_way(function):
    state = td.zeros(())

    def step(x, w, y):
        state.add_(1)
        return [function(x[y > 0])]

    program = Stretched(step, types, [9])
    program([9], draw(9, 3))
    with pytest.raises(NeedsLength):
        for count in 0, 1:
            program([9], draw(9, count))


def test_a_count_that_has_to_fit_another_size_is_checked():
    def step(x, w, y):
        return [x[y > 0].view(2, -1, 16).sum(1) @ w, x[y > 0] + x[:4]]

    program, (x, w, y) = Stretched(step, types, [9]), draw(9, 4)
    grouped, added = program([9], [x, w, y])
    np.testing.assert_allclose(grouped, x[y > 0].reshape(2, 2, 16).sum(1) @ w, rtol=1e-5)
    np.testing.assert_array_equal(added, x[y > 0] + x[:4])
    with pytest.raises(NeedsLength):
        program([9], draw(9, 6))


def test_a_size_that_falls_with_a_count_stays_within_its_memory():
    program = Stretched(lambda x, w, y: [x[x[y > 0].shape[0] :] * 2], types, [16])
    x, w, y = draw(16, 2)
    np.testing.assert_array_equal(program([16], [x, w, y])[0], x[2:] * 2)
    for count in 0, 1:
        with pytest.raises(NeedsLength):
            program([16], draw(16, count))


def test_memory_follows_the_count_where_the_bound_is_vast():
    def step(x, w, y):
        rows = x[y > 0]
        return [(rows @ rows.T).sum(0)]

    program = Stretched(step, types, [300_000])
    for count in 50, 5000, 7:
        x, w, y = draw(300_000, count)
        np.testing.assert_allclose(
            program([300_000], [x, w, y])[0], x[y > 0] @ x[y > 0].sum(0), atol=1e-2
        )
