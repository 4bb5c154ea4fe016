"""Layers that find their size in their first call."""

import copy
import pickle

import pytest
import torch

import treadle as td
from treadle import nn


def model(nn):
    convolutions = nn.LazyConv2d(4, 3, groups=2), nn.LazyConvTranspose2d(6, 2, groups=2)
    norms = nn.LazyBatchNorm2d(), nn.LazyInstanceNorm2d()
    return nn.Sequential(*convolutions, *norms, nn.Flatten(), nn.LazyLinear(3))


def described(model):
    shapes = {key: (tuple(x.shape), str(x.dtype)[-7:]) for key, x in model.state_dict().items()}
    return [type(layer).__name__ for layer in model], shapes


def test_lazy_layers_become_what_they_do_in_pytorch_and_train():
    ours = pickle.loads(pickle.dumps(copy.deepcopy(model(nn)))).double()
    theirs, optimizer = model(torch.nn).double(), td.optim.SGD(ours.parameters(), lr=0.1)
    theirs(torch.rand(2, 2, 5, 5).double())
    ours(td.rand(2, 2, 5, 5).double()).sum().backward()
    assert list(described(ours)[1]) == list(described(theirs)[1])
    assert repr(described(ours)).replace("e.int", "h.int") == repr(described(theirs))
    before = ours[-1].bias.clone()
    optimizer.step()
    td.testing.assert_close(ours[-1].bias, before - 0.2)


def test_loaded_weights_outlast_the_first_call():
    trained, fresh, x = model(nn).eval(), model(nn).eval(), td.rand(2, 2, 5, 5)
    expected = trained(x)
    fresh.load_state_dict(trained.state_dict())
    td.testing.assert_close(fresh(x), expected)
    assert fresh[-1].in_features == trained[-1].in_features


def test_a_layer_that_has_not_been_called_says_so():
    layer = nn.LazyLinear(2)
    with pytest.raises(RuntimeError, match="Call the model once"):
        layer.weight.numel()
    with pytest.raises(td.CaptureError, match="Call the model once"):
        td.capture(layer)(td.ones(3))
    assert layer(td.ones(3)).shape == (2,)
