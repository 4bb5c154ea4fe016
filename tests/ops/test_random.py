"""Random draws: the generator, the distributions, and eager against compiled."""

import collections
import copy
import itertools
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.ops.harness import assert_same, run_compiled
from treadle.backends.cpu import CPU
from treadle.core.tensor import wrap
from treadle.ir.primitives.random import philox

N = 20_000

DRAWS = {
    "rand": lambda **g: td.rand(5, 3, **g),
    "randn": lambda **g: td.randn((5, 3), **g),
    "rand_like": lambda **g: td.rand_like(td.zeros(7, dtype=td.float64), **g),
    "randn_like": lambda **g: td.randn_like(td.zeros(7), dtype=td.bfloat16, **g),
    "randint": lambda **g: td.randint(-3, 99, (15,), **g),
    "randint_like": lambda **g: td.randint_like(td.zeros(15), 99, **g),
    "randperm": lambda **g: td.randperm(15, **g),
    "normal": lambda **g: td.normal(td.zeros(5, 1), td.ones(3), **g),
    "bernoulli": lambda **g: td.bernoulli(td.full((50,), 0.5), **g),
    "multinomial": lambda **g: td.multinomial(td.ones(2, 30), 5, **g),
    "multinomial:replacement": lambda **g: td.multinomial(td.ones(30), 15, True, **g),
    "uniform_": lambda **g: td.zeros(3, 5).T.uniform_(-1, 2, **g),
    "normal_": lambda **g: td.zeros(15).normal_(3, 2, **g),
    "exponential_": lambda **g: td.zeros(15).exponential_(2, **g),
    "bernoulli_": lambda **g: td.zeros(50, dtype=td.bool).bernoulli_(0.4, **g),
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


@pytest.fixture(autouse=True)
def _seeded():
    td.manual_seed(0)


@pytest.mark.parametrize("run", [lambda program: program(), run_compiled])
@pytest.mark.parametrize(
    "vector",  # counter, key and result, from the known-answer tests of Random123
    [
        "0 0 0 0  0 0  6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff " * 6 + "408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  "
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ],
)
def test_philox_gives_the_published_answers(vector, run):
    numbers = [int(word, 16) for word in vector.split()]
    words = [wrap(np.full(19, number, np.uint32), CPU) for number in numbers[:6]]
    results = run(lambda: philox(words[:4], words[4:]))
    assert [x.tolist() for x in results] == [[number] * 19 for number in numbers[6:]]


def test_an_element_is_the_philox_block_of_its_position_and_its_draw():
    key = 0x299F31D0_A4093822
    td.set_rng_state(td.tensor([key, 0x03707344_13198A2E]))
    words = [wrap(np.array(n, np.uint32), CPU) for n in (6, 0, 0x13198A2E, 0x03707344)]
    expected = philox(
        words, [wrap(np.array(n, np.uint32), CPU) for n in divmod(key, 1 << 32)[::-1]]
    )
    assert td.rand(2, 4)[1, 2].item() == (expected[0].item() >> 8) / 2**24


@each_draw
def test_a_seed_repeats_the_stream_and_each_draw_is_new(draw):
    first, second = draw(), draw()
    td.manual_seed(0)
    assert draw().equal(first)
    assert not first.equal(second)
    td.manual_seed(1 << 32)
    assert not draw().equal(first)


@each_draw
def test_a_given_generator_leaves_the_default_alone(draw):
    state = td.get_rng_state()
    own = draw(generator=td.Generator().manual_seed(0))
    assert td.get_rng_state().equal(state)
    assert own.equal(draw())


@each_draw
def test_compiled_draws_are_the_eager_ones(draw):
    eager = [draw(), draw(), draw()]
    td.manual_seed(0)
    assert_same([*run_compiled(lambda: [draw(), draw()]), draw()], eager)


def test_a_failed_draw_does_not_advance_the_generator():
    state, p = td.get_rng_state(), td.tensor([0.5, 1.5])
    with pytest.raises(RuntimeError, match=r"\[0, 1\], but got 1.5"):
        run_compiled(lambda: [td.rand(3), td.bernoulli(p)])
    with pytest.raises(RuntimeError, match=r"\[0, 1\], but got 1.5"):
        td.bernoulli(p)
    assert td.get_rng_state().equal(state)


def test_a_saved_state_resumes_the_stream():
    td.rand(3)
    state, expected = td.get_rng_state(), td.rand(3)
    td.manual_seed(5)
    td.set_rng_state(state)
    assert td.rand(3).equal(expected)
    assert td.initial_seed() == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))])
def test_a_copied_generator_goes_on_alone_from_the_same_place(duplicate):
    generator = td.Generator().manual_seed(-1)
    td.rand(3, generator=generator)
    twin = duplicate(generator)
    assert td.rand(3, generator=twin).equal(td.rand(3, generator=generator))
    assert twin.initial_seed() == 2**64 - 1


def test_without_a_seed_each_process_draws_its_own_numbers():
    command = [sys.executable, "-c", "import treadle; print(treadle.initial_seed())"]
    assert subprocess.check_output(command) != subprocess.check_output(command)


def test_threads_never_get_the_same_draw():
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda _: tuple(td.rand(N)[:3].tolist()), range(200)))
    assert len(set(draws)) == 200


def distance(sample, cdf):
    """Kolmogorov and Smirnov's statistic, scaled so that it exceeds 2 once in 1,500 samples."""
    levels = np.array([cdf(x) for x in sorted(sample.tolist())])
    return np.abs(levels - (np.arange(len(levels)) + 0.5) / len(levels)).max() * len(levels) ** 0.5


def normal_cdf(x):
    return (1 + math.erf(x / math.sqrt(2))) / 2


@pytest.mark.parametrize("dtype", [td.float32, td.float64])
def test_floats_follow_their_distributions(dtype):
    x = td.empty(N, dtype=dtype)
    assert distance(td.rand_like(x), lambda x: x) < 2
    assert distance(td.randn_like(x), normal_cdf) < 2
    assert distance(x.uniform_(-1, 3), lambda x: (x + 1) / 4) < 2
    assert distance(x.normal_(5, 2), lambda x: normal_cdf((x - 5) / 2)) < 2
    assert distance(x.exponential_(3), lambda x: 1 - math.exp(-3 * x)) < 2


def test_neighbours_and_successive_draws_are_uncorrelated():
    x, y = td.randn(N), td.randn(N)
    assert abs((x * y).mean()) < 4 / N**0.5
    assert abs((x[1:] * x[:-1]).mean()) < 4 / N**0.5


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16])
def test_rounding_never_reaches_the_open_end(dtype):
    assert td.rand(N, dtype=dtype).max() < 1
    assert td.empty(N, dtype=dtype).uniform_(100, 101).max() < 101


def assert_frequencies(outcomes, probabilities):
    counts = collections.Counter(outcomes)
    assert set(counts) == {outcome for outcome, p in probabilities.items() if p}
    for outcome, p in probabilities.items():
        assert abs(counts[outcome] - p * len(outcomes)) <= 4.5 * (p * len(outcomes)) ** 0.5, outcome


def test_integers_are_uniform_over_narrow_and_wide_ranges():
    assert_frequencies(td.randint(-2, 3, (N,)).tolist(), dict.fromkeys(range(-2, 3), 0.2))
    wide = td.randint(-(2**63), 2**62, (N,))
    assert_frequencies((wide >> 62).tolist(), dict.fromkeys([-2, -1, 0], 1 / 3))
    assert_frequencies((wide & 3).tolist(), dict.fromkeys(range(4), 1 / 4))


def test_every_permutation_is_as_likely():
    outcomes = [tuple(td.randperm(3).tolist()) for _ in range(1200)]
    assert_frequencies(outcomes, dict.fromkeys(itertools.permutations(range(3)), 1 / 6))
    assert td.randperm(N).sort().values.equal(td.arange(N))
    assert td.randperm(0).shape == (0,)


def test_bernoulli_follows_each_probability():
    means = td.bernoulli(td.tensor([0, 0.3, 1]).expand(N, 3)).mean(0).tolist()
    assert means == [0, pytest.approx(0.3, abs=0.015), 1]


def test_multinomial_draws_in_proportion_to_the_weights():
    weights, shares = td.tensor([0.0, 1, 0, 4, 5, 0]), {0: 0, 1: 0.1, 3: 0.4, 4: 0.5}
    assert_frequencies(weights.multinomial(N, replacement=True).tolist(), shares)
    assert_frequencies(weights.expand(N, 6).multinomial(1).flatten().tolist(), shares)
    pairs = itertools.permutations(shares, 2)
    assert_frequencies(
        list(map(tuple, weights.expand(N, 6).multinomial(2).tolist())),
        {(i, j): shares[i] * shares[j] / (1 - shares[i]) for i, j in pairs},
    )


def test_a_draw_is_a_leaf():
    assert td.randn(2, requires_grad=True).is_leaf
    with pytest.raises(RuntimeError, match="leaf"):
        td.randn(2, requires_grad=True).normal_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td.rand(-1), "negative"),
        (lambda: td.rand(3, dtype=td.int64), "floating dtype, but got int64"),
        (lambda: td.rand(3, generator=0), "expected a Generator"),
        (lambda: td.randint(3, 3, (1,)), "low < high"),
        (lambda: td.randint(0, 3), "expected a size"),
        (lambda: td.randint(300, (1,), dtype=td.uint8), "do not fit into uint8"),
        (lambda: td.randperm(5000, dtype=td.float16), "do not fit into float16"),
        (lambda: td.normal(0, -1, (1,)), "std >= 0, but got -1"),
        (lambda: td.zeros(1).uniform_(2, 1), "ascending range"),
        (lambda: td.multinomial(td.tensor([1, -2.0]), 1), "but got -2"),
        (lambda: td.multinomial(td.tensor([1, math.nan]), 1), "but got nan"),
        (lambda: td.multinomial(td.zeros(2), 1), "above zero"),
        (lambda: td.multinomial(td.ones(2), 3), "3 of 2 categories"),
        (lambda: td.manual_seed(1 << 64), "64 bits"),
        (lambda: td.set_rng_state(td.zeros(2)), "float32"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call()


def test_a_draw_into_a_view_gives_the_values_of_a_new_tensor_and_ends_their_history():
    expected = td.randn(3, 2, generator=td.Generator().manual_seed(1))
    leaf = td.ones(2, 4, requires_grad=True)
    for base in (td.ones(2, 4), leaf * 1):
        base.T[1:].normal_(generator=td.Generator().manual_seed(1))
        assert base.T.tolist() == [[1, 1], *expected.tolist()]
    base.sum().backward()
    assert leaf.grad.tolist() == [[1, 0, 0, 0]] * 2
