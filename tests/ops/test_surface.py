"""The names that the package offers, and `treadle.testing`."""

import math

import numpy as np
import pytest
import torch

import treadle as td


def test_a_missing_name_says_that_treadle_lacks_it():
    with pytest.raises(AttributeError, match="Treadle lacks 'sparse'"):
        _ = td.sparse


def test_each_member_of_a_pytorch_tensor_is_there_or_says_that_treadle_lacks_it():
    x = td.ones(2, 2)
    for name in dir(torch.Tensor):
        if not (name.startswith("_") or hasattr(td.Tensor, name)):
            with pytest.raises(AttributeError, match=f"Treadle lacks '{name}'.*Tensor.{name}"):
                getattr(x, name)
            assert name not in dir(x)


def test_a_name_that_treadle_lacks_is_free_for_an_attribute():
    x = td.ones(1)
    x.index = 3
    assert x.index == 3


def test_helpers_of_the_modules_are_not_exported():
    assert not [name for name in ("np", "math", "apply", "method", "views") if hasattr(td, name)]


def test_an_unsupported_argument_is_never_ignored():
    with pytest.raises(TypeError, match="out"):
        td.reshape(td.ones(1), (1,), out=td.ones(1))
    with pytest.raises(TypeError, match="layout"):
        td.zeros(1, layout="sparse")


def test_numpy_keywords_are_understood():
    x = td.ones(2, 3)
    assert x.sum(axis=1, keepdims=True).shape == (2, 1)
    assert td.cat([x, x], axis=1).shape == (2, 6)
    with pytest.raises(TypeError, match="two names"):
        x.sum(dim=0, axis=1)


def test_a_tensor_answers_questions_about_its_shape():
    x = td.zeros(2, 3, 4).transpose(0, 1)
    assert (x.size(), x.size(-1), x.dim(), x.ndim, x.numel(), len(x)) == ((3, 2, 4), 4, 3, 3, 24, 3)
    assert (x.stride(), x.is_contiguous(), x.shape[1:].numel()) == ((4, 12, 1), False, 8)
    assert [row.shape for row in x] == [(2, 4)] * 3


def test_assert_close_follows_the_dtype_through_containers():
    td.testing.assert_close({"a": [td.tensor(1.0), 2.0]}, {"a": [np.float32(1.000001), 2.0]})
    with pytest.raises(AssertionError, match=r"(?s)1 of 2 elements.*index \(1,\).*\['a'\]"):
        td.testing.assert_close({"a": td.tensor([1.0, 2.0])}, {"a": td.tensor([1.0, 2.001])})


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (td.ones(2), td.ones(1)),
        (td.ones(2), td.ones(2).double()),
        (td.tensor(math.nan), td.tensor(math.nan)),
        (td.tensor(2**60), td.tensor(2**60 + 1)),
        (td.ones(1), None),
        ([1], [1, 1]),
    ],
)
def test_assert_close_finds_every_kind_of_difference(actual, expected):
    with pytest.raises(AssertionError):
        td.testing.assert_close(actual, expected)


def test_repeat_and_swapaxes_take_the_keywords_of_pytorch():
    x = td.zeros(2, 3)
    assert x.repeat(repeats=(2, 1)).shape == (4, 3)
    assert td.swapaxes(x, axis0=0, axis1=1).shape == (3, 2)
    assert x.swapaxes_(axis0=0, axis1=1).shape == x.shape == (3, 2)


@pytest.mark.parametrize(
    ("owner", "name", "nearest"),
    [
        (td, "concatenat", "treadle.concatenate"),
        (td.ones(1), "unsqeeze", "Tensor.unsqueeze"),
        (td.nn, "Conv2D", "treadle.nn.Conv2d"),
    ],
    ids=["treadle", "Tensor", "nn"],
)
def test_a_missing_name_suggests_the_nearest(owner, name, nearest):
    with pytest.raises(AttributeError, match=f"The nearest name is {nearest}.$"):
        getattr(owner, name)


@pytest.mark.parametrize(("name", "instead"), [("compile", "capture"), ("distributed", "Fabric")])
def test_a_name_that_is_left_out_points_to_what_does_its_job(name, instead):
    with pytest.raises(AttributeError, match=f"Use treadle.{instead}"):
        getattr(td, name)
