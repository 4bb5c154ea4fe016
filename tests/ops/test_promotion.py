import itertools
import operator

import numpy as np
import pytest
import torch

import treadle as td
from tests.ops.harness import ALL, assert_same, dtype_name, run_compiled
from treadle.core.fused import Fused


@pytest.fixture
def float64_by_default():
    td.set_default_dtype(td.float64)
    yield
    td.set_default_dtype(td.float32)


def operand(library, kind):
    if not isinstance(kind, tuple):
        return kind
    dtype, shape = kind
    return library.full(shape, 3, dtype=getattr(library, dtype))


@pytest.mark.parametrize("function", [operator.add, operator.mul, operator.truediv, operator.le])
def test_every_pair_of_operands_is_promoted_as_in_pytorch(function):
    tensors = list(itertools.product(ALL, [(), (2,)]))
    for kinds in itertools.product(tensors, [*tensors, True, 2, 2.5]):
        for pair in (kinds, kinds[::-1]):
            got, expected = (function(*(operand(T, kind) for kind in pair)) for T in (td, torch))
            assert_same([got], [expected], pair)


def test_promote_types_agrees_with_pytorch():
    for names in itertools.product(ALL, ALL):
        got, expected = (T.promote_types(*(getattr(T, n) for n in names)) for T in (td, torch))
        assert f"torch.{got.name}" == str(expected)


@pytest.mark.parametrize("size", [3, 20_000])
def test_integers_wrap_around(size):
    x = td.full((size,), 200, dtype=td.uint8)
    assert [(x + 100).max().item(), (x - 201).max().item(), (x * 2).max().item()] == [44, 255, 144]


def test_an_integer_beyond_64_bits_is_refused():
    with pytest.raises(OverflowError, match="int64"):
        td.arange(3) + 2**70


def test_a_half_tensor_equals_the_number_that_it_was_made_from():
    assert (td.tensor([0.1], dtype=td.float16) == 0.1).item()


def test_a_factor_beyond_the_range_of_float16_is_not_rounded_first():
    x = td.tensor([2.0**-10], dtype=td.float16)
    assert (x * 2.0**20).item() == (x * td.tensor(2.0**20)).item() == 1024


def test_numpy_numbers_count_as_python_numbers_on_either_side():
    x = td.ones(2)
    for result in (x * np.float64(2), np.float64(2) * x, np.int64(1) + x):
        assert (result.dtype, result.tolist()) == (td.float32, [2, 2])


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64])
def test_a_fused_function_takes_numpy_numbers(kind):
    scale, x = Fused(lambda x, factor: x * factor), td.ones(2)
    assert scale(x, kind(2)).tolist() == [2, 2]
    assert run_compiled(lambda: [scale(x, kind(2))])[0].tolist() == [2, 2]


def test_an_array_operand_counts_as_a_tensor():
    assert dtype_name(np.ones(2) + td.ones(2)) == dtype_name(td.ones(2) + np.ones(2)) == "float64"


def test_other_operands_are_left_to_python():
    assert operator.eq(td.ones(2), None) is False
    with pytest.raises(TypeError, match="unsupported operand"):
        td.ones(2) - "a"


def test_the_default_dtype_is_that_of_floats_and_of_new_tensors(float64_by_default):
    made = [td.tensor(1.0), td.zeros(1), td.arange(2) / 2, td.arange(2).sin(), td.linspace(0, 1, 2)]
    assert {x.dtype for x in made} == {td.float64}


def test_the_default_dtype_must_be_floating():
    with pytest.raises(TypeError, match="floating"):
        td.set_default_dtype(td.int32)


@pytest.mark.parametrize("name", ALL[:-1])
def test_limits_agree_with_pytorch(name):
    info = "finfo" if "float" in name else "iinfo"
    got, expected = (getattr(T, info)(getattr(T, name)) for T in (td, torch))
    assert vars(got) == {field: getattr(expected, field) for field in vars(got)}
