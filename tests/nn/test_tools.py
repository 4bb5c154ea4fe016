"""Pruning, fusing and the rarer layers, none of which PyTorch's tables cover."""

import copy

import pytest
import torch
import torch.nn.utils.prune

import treadle as td
import treadle.nn.functional as F
from tests.nn.twins import assert_calls_agree, layer, randn, to_treadle, twins
from tests.ops.harness import assert_same
from treadle import nn


def test_pruning_masks_what_it_does_in_pytorch():
    def pruned(nn, model, x):
        prune, (first, second) = nn.utils.prune, model
        prune.ln_structured(first, "weight", 0.25, n=2, dim=0)
        prune.l1_unstructured(first, "weight", 2)
        places = [(first, "weight"), (second, "weight")]
        prune.global_unstructured(places, prune.L1Unstructured, amount=0.3)
        model(x).sum().backward()
        state = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        state = [x.clone() for x in state]
        return list(model.state_dict()), [*state, prune.remove(second, "weight").weight]

    ours, theirs = twins(lambda nn: nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)))
    keys, got = pruned(nn, ours, to_treadle(randn(5, 3)))
    their_keys, expected = pruned(torch.nn, theirs, randn(5, 3))
    assert keys == their_keys
    assert_same(got, expected)


@pytest.mark.parametrize("name", ["Conv1d", "ConvTranspose1d"])
def test_a_fused_layer_does_the_work_of_its_norm(name):
    model, x = nn.Sequential(getattr(nn, name)(2, 3, 2), nn.BatchNorm1d(3)), td.randn(4, 2, 5)
    model(x)
    fused = nn.utils.fuse_conv_bn_eval(*model.eval(), transpose=model[0].transposed)
    td.testing.assert_close(fused(x), model(x))


def test_clipping_in_two_steps_is_clipping():
    first, second = (copy.deepcopy(x) for x in [td.ones(2, requires_grad=True)] * 2)
    first.grad, second.grad = td.tensor([3.0, 4.0]), td.tensor([3.0, 4.0])
    nn.utils.clip_grads_with_norm_(first, 1.0, nn.utils.get_total_norm([first.grad]))
    nn.utils.clip_grad_norm_(second, 1.0)
    assert first.grad.tolist() == second.grad.tolist() == pytest.approx([0.6, 0.8], 1e-5)


def test_the_adaptive_softmax_follows_pytorch():
    def results(model, x, target):
        output, loss = model(x, target)
        loss.backward()
        return [output, loss, x.grad, model.log_prob(x), model.predict(x)]

    ours, theirs = twins(layer("AdaptiveLogSoftmaxWithLoss", 8, 10, [3, 6], div_value=2.0))
    arguments = randn(5, 8), torch.tensor([0, 9, 4, 2, 7])
    assert_same(results(ours, *to_treadle(arguments)), results(theirs, *arguments))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (layer("Fold", (4, 5), (2, 3), padding=1, stride=(2, 1), dilation=(1, 2)), (2, 12, 9)),
        (layer("Unfold", 2, stride=2), (2, 3, 5, 4)),
        (layer("UpsamplingBilinear2d", scale_factor=2), (1, 2, 3, 2)),
    ],
)
def test_layers_follow_pytorch(build, shape):
    assert_calls_agree(*twins(build), randn(*shape))


def test_gumbel_softmax_draws_by_the_probabilities_and_passes_soft_gradients():
    logits = td.tensor([0.1, 0.2, 0.7]).log().repeat(20000, 1).requires_grad_()
    draws = []
    for hard in (True, False):
        td.manual_seed(0)
        y = F.gumbel_softmax(logits, tau=0.5, hard=hard)
        draws.append((y, *td.autograd.grad(y[:, 0].sum(), logits)))
    (hard, hard_grad), (soft, soft_grad) = draws
    assert hard.mean(0).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01)
    assert hard.equal(F.one_hot(soft.argmax(1), 3).float())
    td.testing.assert_close(hard_grad, soft_grad)


def test_alpha_dropout_keeps_mean_and_variance_and_rrelu_its_bounds():
    td.manual_seed(0)
    y = F.alpha_dropout(td.randn(100000), 0.3, training=True)
    assert [y.mean().item(), y.var().item()] == pytest.approx([0, 1], abs=0.02)
    x = -td.ones(10000, requires_grad=True)
    y = F.rrelu(x, 0.1, 0.3, training=True)
    assert [y.min().item(), y.max().item()] == pytest.approx([-0.3, -0.1], abs=1e-3)
    assert td.autograd.grad(y.sum(), x)[0].equal(-y)


def test_dirac_and_sparse_weights():
    expected = torch.nn.init.dirac_(torch.empty(4, 3, 3, 2), groups=2)
    assert_same([nn.init.dirac_(td.ones(4, 3, 3, 2), groups=2)], [expected])
    assert (nn.init.sparse_(td.ones(10, 3), 0.25) == 0).sum(0).tolist() == [3, 3, 3]
