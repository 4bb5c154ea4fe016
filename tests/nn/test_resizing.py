"""At the edges of their ranges, `pad` and `interpolate` give PyTorch's answer or raise."""

import itertools

import pytest
import torch

import treadle as td
from tests.nn.twins import assert_calls_agree, randn, to_treadle
from tests.ops.harness import assert_same


@pytest.mark.parametrize("mode", ["circular", "replicate"])
def test_padding_that_also_cuts_is_pytorchs_or_raises(mode):
    x, answered = randn(1, 2, 3).detach(), 0
    for before, after in itertools.product([-4, -3, -1, 2, 3], repeat=2):
        pad = (before, after, -1, 1)
        try:
            ours = td.nn.functional.pad(to_treadle(x), pad, mode)
        except RuntimeError as error:
            assert "too small" in str(error)
        else:
            assert_same(ours, torch.nn.functional.pad(x, pad, mode), str(pad))
            answered += 1
    assert answered == {"circular": 7, "replicate": 17}[mode]


@pytest.mark.parametrize(("mode", "factor"), [("nearest", 1.1), ("nearest", 2.1), ("bicubic", 1.1)])
def test_a_factor_on_which_pytorchs_kernels_disagree_raises(mode, factor):
    x = randn(1, 1, 5, 5)
    with pytest.raises(ValueError, match="recompute_scale_factor=True"):
        td.nn.functional.interpolate(to_treadle(x), scale_factor=factor, mode=mode)
    options = {"scale_factor": factor, "mode": mode, "recompute_scale_factor": True}
    assert_calls_agree(td.nn.Upsample(**options), torch.nn.Upsample(**options), x)


@pytest.mark.parametrize(("mode", "factor"), [("nearest", 3.1), ("bicubic", (1.1, 2.1))])
def test_other_fractional_factors_are_pytorchs(mode, factor):
    options = {"scale_factor": factor, "mode": mode}
    assert_calls_agree(td.nn.Upsample(**options), torch.nn.Upsample(**options), randn(1, 1, 5, 5))


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("PixelShuffle", 2),
        ("ReflectionPad1d", 2),
        ("ReflectionPad2d", (1, 2, 0, 1)),
        ("ReplicationPad1d", (3, 0)),
        ("ReplicationPad2d", 1),
        ("ZeroPad1d", 1),
        ("ZeroPad2d", (1, 0, 2, 0)),
    ],
)
def test_layers_that_resize_are_pytorchs(name, argument):
    ours, theirs = (getattr(library.nn, name)(argument) for library in (td, torch))
    x = randn(8, 3, 4)
    assert_calls_agree(ours, theirs, x)
    assert ours(to_treadle(x)).tolist() == theirs(x).tolist()
