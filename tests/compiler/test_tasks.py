"""Kernels that take blocks of rows through many stages."""

import random
import sys

import numpy as np
import pytest

from tests.graphs import checked, kernels
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.pointwise import exp, tanh
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.reductions import reduce_sum
from treadle.ir.primitives.views import overwrite, subscript


def layer(x, weight):
    return tanh(matmul(x, weight, spec="mk,nk->mn") * 0.2)


def gram(x, y):
    return matmul(x, y, spec="mk,mn->kn")


def test_blocks_of_one_task_add_up_their_partial_products():
    def function(x, weight):
        first = layer(x, weight)
        second = layer(first, weight)
        return gram(first, second) + gram(x, first)

    kernel, *_ = kernels(checked(function, (6001, 64), (64, 64)))
    assert kernel.blocks_per_task > 1
    assert [stage.kind for stage in kernel.stages] == ["contract"] * 4


def test_what_a_kernel_needs_from_elsewhere_runs_before_it_or_joins_it():
    def function(x, other, weight):
        hidden = layer(layer(x, weight), exp(weight) * 0.1)
        return matmul(hidden, weight, spec="mk,kn->mn") * layer(other, weight)

    before, kernel = kernels(checked(function, (2000, 48), (2000, 48), (48, 48)))
    assert (len(before.stages), len(kernel.stages)) == (1, 4)


def check_a_random_network(seed):
    rng = random.Random(seed)
    rows, width = rng.choice([97, 400, 777, 2048]), rng.choice([5, 16, 37, 64])

    def function(x, other, weight):
        tall, square = [x, other], [weight]
        for _ in range(rng.randint(4, 14)):
            a, b, w = rng.choice(tall[-3:]), rng.choice(tall), rng.choice(square)
            match rng.randrange(8):
                case 0 | 1 | 2:
                    tall.append(layer(a, w))
                case 3:
                    square.append(gram(a, b) * (1 / rows) + w)
                case 4:
                    square.append(tanh(w) * 0.5)
                case 5:
                    tall.append(a - reduce_sum(b, axes=(rng.randrange(2),)) * (1 / rows))
                case 6:
                    key = (range(rows), range(rng.randint(1, width)))
                    tall.append(overwrite(zeros(a, a), subscript(b, key=key), key=key))
                case 7:
                    tall.append(tanh(a * b))
        if rng.random() < 0.5:
            x.graph.writes = {weight: square[-1], other: tall[-1]}
        return tall[-1], square[-1], gram(rng.choice(tall), tall[-1])

    checked(
        function, (rows, width), (rows, width), (width, width), dtype=np.float64, tolerance=1e-9
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_agree_with_the_interpreter(seed):
    check_a_random_network(seed)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        check_a_random_network(seed)
