"""Whole training steps plan once for a range of lengths, and give the bits of an exact plan."""

import math

import numpy as np
import pytest

import treadle as td
from tests.compiler.stretched import Stretched
from treadle import nn
from treadle.nn import functional as F


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Embedding(300, 32)
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 50))

    @staticmethod
    def types(batch, length):
        return [((batch, length), np.int64)]

    def forward(self, tokens):
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        batch, length = inputs.shape
        x = self.words(inputs) + self.places(td.arange(length))
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.view(batch, length, 4, 8).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + F.dropout(self.out(y.transpose(1, 2).reshape(batch, length, 32)), 0.1)
        return F.cross_entropy(self.mlp(x).flatten(0, 1), targets.flatten())


class Graphs(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(48, 24), nn.Linear(24, 24)
        self.norm, self.head = nn.BatchNorm1d(24), nn.Linear(24, 1)

    @staticmethod
    def types(nodes, edges):
        return [((nodes, 24), np.float32), ((2, edges), np.int64), ((nodes,), np.int64)]

    def forward(self, x, edges, graph):
        source, target = edges % x.shape[0]
        messages = self.message(td.cat([x[source], x.index_select(0, target)], 1)).relu()
        x = self.norm(self.update(x + td.zeros_like(x).index_add(0, target, messages))).relu()
        pooled = x.new_zeros(50, 24).scatter_add(0, graph[:, None].expand_as(x), x)
        return self.head(pooled).square().mean() + x.mean()


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(24, 24, 3, padding=1), nn.Conv2d(24, 16, 1), nn.GroupNorm(4, 16)),
            *(nn.Conv2d(16, 16, 3, stride=2, padding=1), nn.AvgPool2d(2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 50)),
        )

    @staticmethod
    def types(height, width):
        return [((8, 3, height, width), np.float32), ((8,), np.int64)]

    def forward(self, x, y):
        return F.cross_entropy(self.layers(x), y)


def draw(types):
    rng = np.random.default_rng(0)
    return [
        rng.integers(50, size=shape) if dtype is np.int64 else rng.normal(size=shape).astype(dtype)
        for shape, dtype in types
    ]


def step_of(model, dtype=td.float32):
    def step(*batch):
        loss = model(*(x.to(dtype) if x.is_floating_point() else x for x in batch))
        grads = td.autograd.grad(loss, list(model.parameters()))
        norm = td.stack([grad.square().sum() for grad in grads]).sum().sqrt()
        return [x.double() for x in (loss, *(grad / norm for grad in grads))]

    return step


#: A model, sizes at which it is checked, and the most plans that it may take for them.
MODELS = {
    "text": (Text, [(12, 50), (9, 61), (16, 64)], 1),
    "graphs": (Graphs, [(700, 1501), (1024, 2048), (513, 1100)], 1),
    "images": (Images, [(37, 50), (48, 48), (62, 43)], 1),
}


@pytest.mark.parametrize(
    "name, dtype",
    [*((name, td.float32) for name in MODELS), ("graphs", td.float64), ("text", td.bfloat16)],
)
def test_a_step_for_a_range_gives_the_bits_of_an_exact_one(name, dtype):
    kind, all_sizes, most_plans = MODELS[name]
    step = step_of(kind().to(dtype), dtype)
    ranged = Stretched(step, kind.types, all_sizes[0])
    for sizes in all_sizes:
        arrays, exact = draw(kind.types(*sizes)), Stretched(step, kind.types, sizes, symbolic=False)
        for got, want in zip(ranged(sizes, arrays), exact(sizes, arrays), strict=True):
            np.testing.assert_array_equal(got, want)
    assert len(ranged.program.plans) <= most_plans


def test_a_long_sum_of_doubles_is_rounded_once_and_keeps_infinities():
    x = (
        np.random.default_rng(0).normal(size=(40_000, 3))
        * 10.0 ** np.arange(-8, 12).repeat(2000)[:, None]
    )
    x[7, 2] = np.inf
    (sums,) = Stretched(lambda x: [x.sum(0)], lambda n: [((n, 3), np.float64)], [40_000])(
        [40_000], [x]
    )
    assert sums.tolist() == [math.fsum(column) for column in x.T]


def test_a_difference_of_two_lengths_in_one_range_can_be_an_extent():
    def types(whole, prompt):
        return [((whole, 40), np.float32), ((prompt,), np.float32)]

    program = Stretched(lambda x, y: [x[y.shape[0] :].T @ x[y.shape[0] :]], types, [30, 20])
    for sizes in (30, 20), (64, 17), (19, 17):
        x, y = draw(types(*sizes))
        rest = x[len(y) :]
        np.testing.assert_allclose(program(sizes, [x, y])[0], rest.T @ rest, atol=1e-4)
