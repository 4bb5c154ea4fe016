"""A symbolic length answers as its number does, wherever the conditions hold."""

import itertools
import math
import random

import numpy as np
import pytest

from treadle.ir.lengths import gcd, larger, least, most, smaller
from treadle.ir.spans import count_of, sliced
from treadle.ir.substitution import evaluate, formula
from treadle.ir.symbolic import NeedsLength, Symbols

FUNCTIONS = {"smaller": smaller, "larger": larger}
ALL_SIZES = list(itertools.product(range(2, 12), range(2, 40, 3)))


def expression(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "a", "b", "1", "2", "6"])
    operator = rng.choice(["+", "-", "*", "//", "%", "smaller", "larger"])
    left, right = expression(rng, depth - 1), expression(rng, depth - 1)
    if operator in FUNCTIONS:
        return f"{operator}({left}, {right})"
    if operator in ("//", "%"):
        right = f"{expression(rng, 0)} * {expression(rng, 0)} + {rng.randrange(2)}"
    return f"(({left}) {operator} ({right}))"


def test_arithmetic_agrees_with_that_of_integers_and_keeps_to_its_bounds():
    rng = random.Random(0)
    for _ in range(300):
        symbols, text = Symbols(), expression(rng, 3)
        size = eval(text, {"a": symbols.new(5, 2, 11), "b": symbols.new(9, 2, 40)} | FUNCTIONS)
        quick = formula([size], symbols)
        for a, b in rng.sample(ALL_SIZES, 10):
            assert symbols.admit((a, b)), text
            want = eval(text, {"a": a, "b": b} | FUNCTIONS)
            assert quick(a, b) == [want] == [evaluate(size, symbols, (a, b))], text
            assert least(size) <= want <= most(size), text


def test_comparisons_hold_at_all_sizes_that_their_conditions_admit():
    rng = random.Random(1)
    for _ in range(300):
        symbols, (a, b) = Symbols(), rng.choice(ALL_SIZES)
        relations = rng.choices(["<", "<=", "==", "!=", ">", ">="], k=3)
        tests = (f"{expression(rng, 2)} {r} {expression(rng, 1)}" for r in relations)
        code = compile(text := f"[{', '.join(tests)}]", "", "eval")
        got = eval(code, {"a": symbols.new(a), "b": symbols.new(b)} | FUNCTIONS)
        assert symbols.admit((a, b)), text
        for a, b in filter(symbols.admit, ALL_SIZES):
            assert got == eval(code, {"a": a, "b": b} | FUNCTIONS), text


def test_what_the_bounds_prove_sets_no_condition():
    symbols = Symbols()
    a, b = symbols.new(5), symbols.new(7)
    assert a > 1 and a * b > b and 2 * a != 7 and (a - 1) * b // (a - 1) == b
    assert gcd(12 * (a - 1) * b, 8 * (a - 1)) == 4 * a - 4
    assert not symbols.bounded and not symbols.nonzero


@pytest.mark.parametrize(
    "use",
    [
        *(int, float, range, str, np.float32, np.zeros, math.sqrt, "{:3d}".format),
        *(lambda n: 1 / n, lambda n: n * 0.5, lambda n: n in {5, 6}, lambda n: {5: "a"}[n]),
        *(lambda n: n.bit_length(), lambda n: [0] * n, lambda n: 2**n, lambda n: n & 4),
        *(np.sqrt, lambda n: np.arange(3) * n, lambda n: n == 5),
    ],
)
def test_code_that_needs_the_number_gets_it_for_that_size_only(use):
    symbols = Symbols()
    np.testing.assert_equal(use(symbols.new(5)), use(5))
    assert symbols.pinned == [True]


def test_slices_agree_with_those_of_a_range():
    for start, stop, step in itertools.product([None, 1, -3, 9], [None, 4, -1, -9], [None, 2]):
        symbols = Symbols()
        run = sliced(symbols.new(6), part := slice(start, stop, step))
        for size in filter(lambda n: symbols.admit([n]), range(2, 14)):
            assert evaluate(run, symbols, [size]) == range(size)[part]
            assert evaluate(count_of(run), symbols, [size]) == len(range(size)[part])


def test_a_counted_length_decides_only_what_holds_from_two_on():
    symbols = Symbols()
    count = symbols.counted(100)
    assert count <= 100 and count != 0
    assert [evaluate(size, symbols, [0]) >= 0 for size in symbols.assumed] == [True, False]
    for use in (int, lambda n: n > 10, lambda n: n == 2):
        with pytest.raises(NeedsLength):
            use(count)


def test_a_length_that_outlives_its_recording_decides_nothing_new():
    symbols = Symbols()
    size = symbols.new(5)
    assert size < 10
    symbols.close()
    assert size < 20
    with pytest.raises(NeedsLength):
        int(size)
