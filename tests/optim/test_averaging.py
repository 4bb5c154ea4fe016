"""Averaged models."""

import pytest
import torch

import treadle as td
from tests.nn.twins import randn, to_treadle, twins
from tests.ops.harness import assert_same
from tests.optim.test_optimizers import recorded

OPTIONS = {
    "mean": lambda swa: {},
    "mean of lists": lambda swa: {"multi_avg_fn": swa.get_swa_multi_avg_fn()},
    "moving": lambda swa: {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.7), "use_buffers": True},
    "custom": lambda swa: {"avg_fn": lambda average, value, count: average + value / (1 + count)},
}


def models():
    return twins(lambda nn: nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)))


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_averages_follow_pytorch(options, traced):
    def averaged(library, model, x):
        swa = library.optim.swa_utils
        average = swa.AveragedModel(model, **options(swa))

        def step():
            model(x)
            model[0].weight.detach().mul_(1.5)
            average.update_parameters(model)

        step = recorded(step) if traced and library is td else step
        for _ in range(3):
            step()
        return average.state_dict()

    (ours, theirs), x = models(), randn(4, 2)
    got, expected = averaged(td, ours, to_treadle(x)), averaged(torch, theirs, x)
    assert list(got) == list(expected)
    assert_same(list(got.values()), list(expected.values()), like="float32")


def test_batch_norm_statistics_are_measured_anew_as_in_pytorch():
    (ours, theirs), batches = models(), [(randn(4, 2), None), (randn(4, 2) + 3, None)]
    td.optim.swa_utils.update_bn(to_treadle(batches), ours.eval())
    torch.optim.swa_utils.update_bn(batches, theirs)
    assert_same(list(ours.buffers()), list(theirs.buffers()))
    assert (ours.training, ours[1].momentum) == (False, 0.1)
