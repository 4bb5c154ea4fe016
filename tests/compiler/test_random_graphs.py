"""Random graphs against the interpreter, with tasks so short that every pass has work to do.

For a longer run: `python -m tests.compiler.test_random_graphs FIRST_SEED COUNT`.
"""

import importlib
import math
import random
import sys
from unittest import mock

import numpy as np
import pytest

import treadle.compiler
from tests.graphs import checked
from treadle.backends.cpu import target
from treadle.ir.primitives import pointwise as ops
from treadle.ir.primitives.control import check
from treadle.ir.primitives.creation import iota, zeros
from treadle.ir.primitives.indexing import gather, scatter_add
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.reductions import cumsum, reduce_max, reduce_sum
from treadle.ir.primitives.views import concat, expand, overwrite, permute, reshape, subscript


class Maker:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.rows = rng.choice([6, 24, 130, 512, 771])
        a, b, c = (rng.choice([2, 3, 16, 24, 40]) for _ in range(3))
        self.shapes = [
            (self.rows, a),
            (self.rows, a),
            (self.rows, c, b),
            (a, b),
            (b, a),
            (a, a),
            (a,),
        ]

    def pick(self, wanted=lambda x: True):
        """Mostly a recent value, so that chains form."""
        choices = [x for x in self.values if x.shape and x.size < 2_000_000 and wanted(x)]
        return (
            choices[-1 - min(len(choices) - 1, int(self.random.expovariate(0.4)))]
            if choices
            else None
        )

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def key(self, x):
        def part(size):
            start = self.random.randrange(size)
            return self.random.choice(
                [range(size)] * 3 + [range(start, size), range(size)[::-2], start]
            )

        return tuple(map(part, x.shape))

    def positions(self, x, axis):
        shape = [1] * len(x.shape)
        shape[axis] = count = self.random.choice([5, x.shape[axis]])
        return reshape(
            ops.remainder(iota.beside(x, size=count) * 7, x.shape[axis]), shape=tuple(shape)
        )

    def unary(self, x):
        return self.random.choice(
            [ops.tanh, ops.relu, lambda x: x * 0.5 + 1, lambda x: ops.tanh(x) * x]
        )(x)

    def binary(self, x):
        y = self.pick(
            lambda y: (
                len(y.shape) <= len(x.shape)
                and all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1], strict=False))
            )
        )
        return self.random.choice([ops.add, ops.sub, ops.maximum])(
            x, ops.tanh(y) * x if self.random.random() < 0.3 else y
        )

    def fold(self, x):
        axes = tuple(sorted({self.axis(x), self.axis(x)}))
        mean = reduce_sum(x, axes=axes) / math.prod(x.shape[axis] for axis in axes)
        return self.random.choice([mean, x - mean, x - reduce_max(x, axes=axes)])

    def running(self, x):
        return cumsum(x, axis=(axis := self.axis(x))) / x.shape[axis]

    def product(self, x):
        axis, left = self.axis(x), "abcdefgh"[: len(x.shape)]
        y = self.pick(
            lambda y: (
                len(y.shape) == 2
                and x.shape[axis] in y.shape
                and y.size * x.size < 3e5 * x.shape[axis] ** 2
            )
        )
        if y is None:
            return x
        right = left[axis] + "n" if y.shape[0] == x.shape[axis] else "n" + left[axis]
        return matmul(x, y, spec=f"{left},{right}->{left.replace(left[axis], 'n')}") / x.shape[axis]

    def batched_product(self, x):
        fits = len(x.shape) == 3 and x.size * x.shape[1] < 3e5 * x.shape[2]
        return matmul(x, ops.tanh(x), spec="bik,bjk->bij") / x.shape[2] if fits else x

    def view(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        views = [
            lambda: permute(x, axes=tuple(order)),
            lambda: subscript(x, key=self.key(x)),
            lambda: reshape(x, shape=(-(-x.size // x.shape[-1]), x.shape[-1])),
            lambda: reshape(x, shape=(math.gcd(x.shape[0], 6), x.size // math.gcd(x.shape[0], 6))),
            lambda: expand(x, shape=(2, *x.shape)) if len(x.shape) < 4 else x,
        ]
        return self.random.choice(views)()

    def update(self, x):
        key = self.key(x)
        part = subscript(self.pick(lambda y: y.shape == x.shape), key=key) * 2
        return overwrite(self.random.choice([x, zeros(x, x)]), part, key=key) + (
            x if self.random.random() < 0.3 else 0
        )

    def join(self, x):
        return concat(x, self.pick(lambda y: y.shape == x.shape), axis=self.axis(x))

    def index(self, x):
        axis = self.axis(x)
        picked = gather(x, positions := self.positions(x, axis), axis=axis)
        return self.random.choice([picked, scatter_add(x, positions, picked, axis=axis)])

    def __call__(self, *inputs):
        self.values = list(inputs[::-1])
        steps = [self.unary, self.binary, self.product] * 3 + [self.fold, self.view] * 2
        steps += [self.running, self.batched_product, self.update, self.join, self.index]
        for _ in range(self.random.randint(4, 24)):
            self.values.append(self.random.choice(steps)(self.pick()))
        for x in self.random.sample(inputs, self.random.randint(0, 3)):
            new = self.pick(lambda y, x=x: y.shape == x.shape)
            key = self.key(x)
            in_part = overwrite(x, subscript(new, key=key), key=key)
            x.graph.writes[x] = self.random.choice([new, in_part])
        if self.random.random() < 0.5:  # it passes, but puts a gate into the plan
            x = self.pick()
            peak = reshape(reduce_max(x, axes=tuple(range(len(x.shape)))), shape=())
            check(peak > 1e300, error=OverflowError, message="")
        # The offset keeps a result that cancels to nothing from being judged by its own size.
        return [x + 1 for x in (self.values[-1], *self.random.sample(self.values, 2))]


def run(seed):
    maker = Maker(seed)
    recompute = importlib.import_module("treadle.compiler.recompute")
    with (
        mock.patch.object(target, "_SHORTEST_TASK", maker.random.choice([20, 300, 2500])),
        mock.patch.object(recompute, "_FEWEST_ELEMENTS", 64),
    ):
        checked(maker, *maker.shapes, dtype=np.float64, tolerance=1e-10)


@pytest.mark.parametrize("seed", range(80))
def test_a_random_graph_gives_what_the_interpreter_gives(seed):
    run(seed)


if __name__ == "__main__":
    treadle.compiler.VALIDATE = True
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        try:
            run(seed)
        except Exception as error:
            print(seed, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
