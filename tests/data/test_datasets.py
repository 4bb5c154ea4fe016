"""Data sets, samplers and collation."""

import itertools
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch

import treadle as td
from treadle.utils import data

Point = namedtuple("Point", "x y")


def plain(value):
    """A structure that can be compared across the two libraries."""
    if isinstance(value, td.Tensor | torch.Tensor):
        return str(value.dtype).split(".")[1], value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return value


SAMPLES = {
    "tensor": lambda lib, i: lib.tensor([i, 2.5]),
    "array": lambda lib, i: np.full((2, 2), i, np.uint8),
    "numpy scalar": lambda lib, i: np.float32(i),
    "numbers": lambda lib, i: (i, i / 2, i > 1),
    "string": lambda lib, i: f"s{i}",
    "nested": lambda lib, i: {"a": [i, (lib.tensor(i), "name")], "b": Point(i, np.arange(2))},
    "ordered": lambda lib, i: OrderedDict(z=i, a=0.5),
}


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_collation_matches_pytorch(sample):
    ours = data.default_collate([sample(td, i) for i in range(3)])
    theirs = torch.utils.data.default_collate([sample(torch, i) for i in range(3)])
    assert plain(ours) == plain(theirs)
    ours, theirs = sample(td, 1), sample(torch, 1)
    assert plain(data.default_convert(ours)) == plain(torch.utils.data.default_convert(theirs))


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ([np.zeros(2), np.zeros(3)], RuntimeError, r"sample 1 has \[3\]"),
        ([[1, 2], [1]], RuntimeError, "same length"),
        ([{"a": 1}, {"a": 1, "b": 2}], RuntimeError, "same keys"),
        ([None, None], TypeError, "NoneType"),
        ([np.array(["a"])], TypeError, "array of <U1"),
        ([], ValueError, "at least one sample"),
    ],
)
def test_collation_says_what_does_not_fit(batch, error, message):
    with pytest.raises(error, match=message):
        data.default_collate(batch)


def test_tensor_dataset_refuses_arrays_and_unequal_lengths():
    with pytest.raises(TypeError, match="from_numpy"):
        data.TensorDataset(np.zeros(3))
    with pytest.raises(ValueError, match=r"\[\[3\], \[4, 2\]\]"):
        data.TensorDataset(td.zeros(3), td.zeros(4, 2))


@pytest.mark.parametrize("lengths", [[7, 4], [0.3, 0.3, 0.4], [0.8, 0.2]])
def test_random_split_partitions_into_the_sizes_of_pytorch(lengths):
    parts = data.random_split(range(11), lengths, td.Generator().manual_seed(0))
    again = data.random_split(range(11), lengths, td.Generator().manual_seed(0))
    assert list(map(len, parts)) == list(
        map(len, torch.utils.data.random_split(range(11), lengths))
    )
    assert sorted(itertools.chain(*parts)) == list(range(11))
    assert list(map(list, parts)) == list(map(list, again))


@pytest.mark.parametrize("lengths", [[5, 5], [12, -1], [0.5, 0.4], [5.5, 5.5]])
def test_random_split_refuses_lengths_that_do_not_add_up(lengths):
    with pytest.raises(ValueError, match="11 samples"):
        data.random_split(range(11), lengths)


def test_concatenated_data_sets_index_like_one_list():
    joined = data.Subset("abc", [2, 0]) + data.ConcatDataset(["", "de"])
    assert [joined[i] for i in range(-4, 4)] == list("cade" * 2)
    with pytest.raises(IndexError):
        joined[4]


def test_sampling_without_replacement_runs_through_whole_permutations():
    td.manual_seed(0)
    drawn = list(data.RandomSampler(range(10), num_samples=25))
    assert sorted(drawn[:10]) == sorted(drawn[10:20]) == list(range(10))
    assert len(set(drawn[20:])) == 5
    assert drawn[:10] != drawn[10:20]
    assert sorted(data.SubsetRandomSampler(td.tensor([5, 9, 7]))) == [5, 7, 9]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: data.RandomSampler(range(5), replacement=True, num_samples=n),
        lambda n: data.RandomSampler(range(5), num_samples=n),
        lambda n: data.WeightedRandomSampler([1] * 5, n),
    ],
)
def test_ten_billion_draws_are_made_only_when_needed(make):
    td.manual_seed(0)
    sampler = make(10**10)
    assert len(sampler) == 10**10
    assert set(itertools.islice(sampler, 100)) == set(range(5))


def test_weighted_draws_follow_their_weights():
    td.manual_seed(0)
    weights, shares = [0, 1, 3, 0, 6, 0], [0, 0.1, 0.3, 0, 0.6, 0]
    counts = np.bincount(list(data.WeightedRandomSampler(weights, 20_000)), minlength=6)
    np.testing.assert_allclose(counts / 20_000, shares, rtol=0.06)
    sampler = data.WeightedRandomSampler(td.tensor(weights), 3, replacement=False)
    orders = np.array([list(sampler) for _ in range(500)])
    assert (np.sort(orders) == [1, 2, 4]).all()
    np.testing.assert_allclose(np.bincount(orders[:, 0], minlength=6) / 500, shares, atol=0.07)


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1, np.nan], [[1, 2]], [1, 0]])
def test_unusable_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights"):
        data.WeightedRandomSampler(weights, 2, replacement=False)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [1, 9, 10])
def test_distributed_shares_match_pytorch(size, drop_last):
    for rank in range(3):
        arguments = (range(size), 3, rank, False, 0, drop_last)
        ours, theirs = (lib.utils.data.DistributedSampler(*arguments) for lib in (td, torch))
        assert (list(ours), len(ours)) == (list(theirs), len(theirs))


def test_ranks_agree_on_a_new_shuffle_each_epoch_without_being_told():
    samplers = [data.DistributedSampler(range(20), 2, rank) for rank in range(2)]
    first, second = ([list(sampler) for sampler in samplers] for _ in range(2))
    assert first != second
    assert sorted(first[0] + first[1]) == sorted(second[0] + second[1]) == list(range(20))
    samplers[0].set_epoch(0)
    assert list(samplers[0]) == first[0]
