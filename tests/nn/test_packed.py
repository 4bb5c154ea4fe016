"""Packed sequences against PyTorch's."""

import pickle

import pytest
import torch

import treadle as td
from tests.capture.support import follows_eager, refused
from tests.nn.test_layers import layer
from tests.nn.test_recurrent import flat
from tests.nn.twins import randn, to_treadle, twins
from tests.ops.harness import assert_same, run_compiled
from treadle import nn
from treadle.nn.utils import rnn


def derivatives(library, module, x, state, lengths, order):
    utils = library.nn.utils.rnn
    packed = utils.pack_padded_sequence(x, lengths, enforce_sorted=False)
    hidden, last = module(packed, tuple(state) if len(state) > 1 else state[0])
    padded, lengths = utils.pad_packed_sequence(hidden, True, padding_value=-1.5)
    outputs = [padded, *flat(last)]
    results = [lengths, *outputs]
    for remaining in reversed(range(order)):
        loss = sum(y.sin().sum() for y in outputs)
        inputs = [x, *state, *module.parameters()]
        outputs = library.autograd.grad(loss, inputs, create_graph=remaining > 0)
        results += outputs
    return results


@pytest.mark.parametrize(
    ("name", "options", "states", "order"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}, [(4, 3, 4)] * 2, 1),
        ("GRU", {"batch_first": True}, [(1, 3, 4)], 2),
    ],
)
def test_layers_stop_at_each_length_and_never_read_the_padding(name, options, states, order):
    ours, theirs = twins(layer(name, 2, 4, **options))
    x, state = randn(19, 3, 2), [randn(*size) + i for i, size in enumerate(states)]
    x.data[1:, 0] = float("nan")
    expected = derivatives(torch, theirs, x, state, [1, 17, 5], order)
    arguments = ours, *to_treadle((x, state)), [1, 17, 5], order
    assert_same(derivatives(td, *arguments), expected, "eager")
    assert_same(run_compiled(lambda: derivatives(td, *arguments)), expected, "compiled")


@pytest.mark.parametrize(("lengths", "is_sorted"), [([4, 2, 2], True), ([2, 4, 2], False)])
def test_it_reads_and_is_rebuilt_like_the_named_tuple_of_pytorch(lengths, is_sorted):
    def results(utils, x):
        packed = utils.pack_padded_sequence(x, lengths, True, is_sorted)
        data, sizes, order, _ = packed
        doubled = utils.PackedSequence(2 * packed[0], packed.batch_sizes, packed.sorted_indices)
        fields = [data, sizes, *([] if order is None else [order, packed.unsorted_indices])]
        repacked = utils.pack_sequence(utils.unpack_sequence(doubled.float()), is_sorted)
        shifted = packed._replace(data=data + 1)
        return [*fields, repacked.data, *utils.pad_packed_sequence(shifted, total_length=6)]

    x = randn(3, 5, 2)
    assert_same(results(rnn, to_treadle(x)), results(torch.nn.utils.rnn, x))


def test_a_write_to_the_data_is_seen_and_a_pickle_keeps_it():
    packed = rnn.pack_sequence([td.ones(2), td.ones(1)])
    packed.data.mul_(3)
    padded, _ = rnn.pad_packed_sequence(pickle.loads(pickle.dumps(packed)))
    assert padded.tolist() == [[3, 3], [3, 0]]


@pytest.mark.parametrize("packs_inside", [True, False])
def test_one_recording_serves_all_lengths(packs_inside):
    def program(capture):
        lstm = nn.LSTM(2, 3, num_layers=2, dropout=0.5).requires_grad_(False)

        def pack(x, lengths):
            return rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)

        def encode(packed):
            hidden, last = lstm(packed)
            return rnn.pad_packed_sequence(hidden, total_length=6), last

        inside, outside = capture(lambda *batch: encode(pack(*batch))), capture(encode)
        for lengths in ([6, 1], [3, 6], [2, 4] if packs_inside else [6, 5]):
            batch = td.randn(6, 2, 2), td.tensor(lengths)
            yield inside(*batch) if packs_inside else outside(pack(*batch))

    follows_eager(program, traces=1)


def test_a_recording_refuses_shapes_that_depend_on_the_lengths():
    x = td.ones(3, 2)
    round_trip = td.capture(lambda n: rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, n))[0])
    assert round_trip(td.tensor([3, 1])).tolist() == [[1, 1], [1, 0], [1, 0]]
    with refused("longest sequence has 2. Pass total_length"):
        round_trip(td.tensor([2, 1]))
    with refused("data and batch_sizes depend on values", ".data"):
        td.capture(lambda n: rnn.pack_padded_sequence(x, n).data)(td.tensor([3, 1]))


@pytest.mark.parametrize("wrap", [lambda function: function, td.capture], ids=["eager", "captured"])
@pytest.mark.parametrize(
    ("lengths", "words"),
    [
        ([3, 0], "lengths from 1 to 3, but they range from 0 to 3"),
        ([4, 1], "lengths from 1 to 3, but they range from 1 to 4"),
        ([1, 2], "decreasing order"),
        ([3], r"lengths of shape \[1\] for an input of shape \[3, 2\]"),
        ([3, 1], "total_length of at least the longest length 3, but got 2"),
    ],
)
def test_bad_lengths_raise(wrap, lengths, words):
    def round_trip(x, lengths):
        return rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, lengths), total_length=2)

    with pytest.raises((RuntimeError, ValueError), match=words):
        wrap(round_trip)(td.ones(3, 2), td.tensor(lengths))
