"""Sorting at the sizes where it changes its ways."""

import numpy as np
import pytest
import torch

import treadle as td
from tests.ops.harness import assert_same

FLOATS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, -1e-42, 1.5, -1.5]


def tied(dtype):
    pool = (
        FLOATS if np.dtype(dtype).kind == "f" else [np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max]
    )
    return np.random.default_rng(0).choice(np.array(pool, dtype), (3, 1000))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8"])
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("size", [30, 600, 1000])
def test_ties_keep_their_order_and_nan_is_greatest(dtype, descending, size):
    got, expected = (
        library.sort(library.tensor(tied(dtype)[:, :size]), descending=descending, stable=True)
        for library in (td, torch)
    )
    assert_same(got, expected)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [1, 240, 1000])
def test_topk_is_the_start_of_the_order(k, largest):
    x = td.tensor(tied("float32"))
    values, indices = x.topk(k, largest=largest)
    assert_same([values], [x.sort(descending=largest).values[:, :k]])
    assert all(len(set(row)) == k for row in indices.tolist())


def test_each_nan_is_unique():
    x = td.tensor([np.nan, 1, np.nan, 1])
    assert_same(
        x.unique(return_counts=True), [td.tensor([1, np.nan, np.nan]), td.tensor([2, 1, 1])]
    )


def test_the_median_of_nothing_is_nan():
    assert td.zeros(0).median().isnan()


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_topk_finds_a_few_among_many(dim, largest):
    rows = np.random.default_rng(0).normal(size=(20, 1003)).astype("float32")
    rows[0, -2:] = 9, -9
    rows[1, ::2] = rows[2, :-9] = np.nan
    rows[3], rows[3, 500:505] = np.nan, np.inf
    got, expected = (
        library.tensor(rows if dim else rows.T).topk(7, dim, largest).values
        for library in (td, torch)
    )
    assert_same([got], [expected])
