"""Convolution and pooling layers. Their functions have records in tests/ops/records."""

import math

import pytest
import torch

import treadle as td
import treadle.nn.functional as F
from tests.nn.twins import assert_calls_agree, layer, randn, twins
from treadle import nn

LAYERS = [
    ("Conv1d", (4, 6, 3, 2, 1), {"groups": 2, "padding_mode": "circular"}, (2, 4, 7)),
    ("Conv2d", (2, 3, 3), {"padding": (1, 2), "padding_mode": "reflect"}, (2, 2, 4, 5)),
    ("Conv2d", (2, 3, (2, 3)), {"padding": "same", "padding_mode": "replicate"}, (2, 4, 5)),
    ("Conv2d", (2, 3, 2), {"padding": "same", "dilation": 2, "bias": False}, (1, 2, 4, 5)),
    ("Conv3d", (2, 3, 2), {}, (1, 2, 3, 4, 3)),
    ("ConvTranspose1d", (4, 2, 3, 2, 1, 1, 2), {}, (2, 4, 5)),
    ("ConvTranspose2d", (2, 3, (2, 3)), {"dilation": 2, "bias": False}, (2, 2, 3, 4)),
    ("ConvTranspose3d", (2, 1, 2), {}, (1, 2, 2, 3, 2)),
    ("MaxPool1d", (3, 2, 1), {"ceil_mode": True}, (2, 3, 8)),
    ("MaxPool2d", (2,), {"dilation": 2}, (2, 3, 5, 6)),
    ("AvgPool1d", (3, 2, 1), {"count_include_pad": False}, (2, 3, 8)),
    ("AvgPool2d", (2,), {"ceil_mode": True, "divisor_override": 3}, (2, 3, 5, 6)),
    ("AdaptiveAvgPool1d", (3,), {}, (2, 3, 8)),
    ("AdaptiveAvgPool2d", ((1, None),), {}, (2, 3, 5, 6)),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), LAYERS, ids=[c[0] for c in LAYERS])
def test_layers_match_pytorch(name, args, kwargs, shape):
    ours, theirs = twins(layer(name, *args, **kwargs))
    assert_calls_agree(ours, theirs, randn(*shape))
    if "AvgPool1d" not in name:  # which prints its numbers as tuples in PyTorch
        assert repr(ours) == repr(theirs)


def test_a_convolutional_network_matches_pytorch():
    def build(nn):
        block = [nn.Conv2d(3, 20, 3, padding=1), nn.BatchNorm2d(20), nn.ReLU(), nn.MaxPool2d(2)]
        head = [nn.Conv2d(20, 5, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 2)]
        return nn.Sequential(*block, *head)

    assert_calls_agree(*twins(build), randn(3, 3, 11, 12))


def test_output_size_chooses_the_output_padding():
    ours, theirs = twins(layer("ConvTranspose2d", 2, 3, 3, 2))
    assert_calls_agree(ours, theirs, randn(1, 2, 3, 3), output_size=[1, 3, 7, 8])
    with pytest.raises(ValueError, match=r"output_size from \[7, 7\] to \[8, 8\].*\[9, 8\]"):
        ours(td.zeros(1, 2, 3, 3), output_size=(9, 8))


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_an_empty_batch_gives_zero_gradients(name):
    convolution = getattr(nn, name)(2, 3, 1)
    out = convolution(td.zeros(0, 2, 4, 4))
    out.sum().backward()
    assert out.shape == (0, 3, 4, 4)
    assert not convolution.weight.grad.any()


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_weights_start_in_the_range_that_pytorch_uses(name):
    td.manual_seed(0)
    torch.manual_seed(0)
    ours, theirs = (getattr(lib.nn, name)(16, 200, 3, groups=2) for lib in (td, torch))
    for x, y in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert x.abs().max().item() == pytest.approx(y.abs().max().item(), rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 2}, "divides both 3 and 4"),
        ({"padding": "full"}, "'valid', 'same'"),
        ({"padding": "same", "stride": 2}, "stride of 1"),
        ({"padding_mode": "mirror"}, "padding_mode"),
    ],
)
def test_bad_settings_are_refused_when_the_layer_is_made(options, message):
    with pytest.raises(ValueError, match=f"Conv2d.*{message}"):
        nn.Conv2d(3, 4, 3, **options)


def test_max_pool_gives_the_gradient_to_the_first_of_equal_values_and_keeps_nan():
    x = td.tensor([[5.0, 5, 1], [1, math.nan, 2]], requires_grad=True)
    out = F.max_pool1d(x, 3)
    out.sum().backward()
    assert x.grad.tolist() == [[1, 0, 0], [0, 1, 0]]
    assert out.isnan().tolist() == [[False], [True]]
