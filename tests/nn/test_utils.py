"""nn.utils and func.functional_call."""

import math

import pytest
import torch

import treadle as td
from tests.nn.twins import randn, to_treadle, twins
from tests.ops.harness import assert_same
from treadle import nn


def with_gradients():
    ours, theirs = twins(lambda nn: nn.Linear(3, 4))
    theirs(randn(5, 3)).square().sum().backward()
    ours(to_treadle(randn(5, 3))).square().sum().backward()
    return list(ours.parameters()), list(theirs.parameters())


@pytest.mark.parametrize(("limit", "order"), [(1, 2), (1000, 2), (0.5, 1), (0.5, math.inf)])
def test_clipping_by_norm_matches_pytorch(limit, order):
    ours, theirs = with_gradients()
    got = nn.utils.clip_grad_norm_(iter(ours), limit, order)
    expected = torch.nn.utils.clip_grad_norm_(theirs, limit, order)
    assert_same([got, *(p.grad for p in ours)], [expected, *(p.grad for p in theirs)])


def test_clipping_by_value_matches_pytorch():
    ours, theirs = with_gradients()
    nn.utils.clip_grad_value_(ours, 0.5)
    torch.nn.utils.clip_grad_value_(theirs, 0.5)
    assert_same([p.grad for p in ours], [p.grad for p in theirs])


def test_clipping_given_gradients_scales_shared_ones_once_and_sets_no_grad():
    a, b = nn.Parameter(td.zeros(2)), nn.Parameter(td.zeros(2))
    grads = td.gradients((a + b).sum())
    assert nn.utils.clip_grad_norm_([a, b], 1.0, grads=grads).item() == 2
    assert [*grads[a].tolist(), *grads[b].tolist()] == pytest.approx([0.5] * 4)
    assert a.grad is b.grad is None


def test_a_non_finite_norm_can_be_an_error_that_leaves_the_gradients():
    p = nn.Parameter(td.zeros(2))
    p.grad = td.tensor([1, math.inf])
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.utils.clip_grad_norm_(p, 1.0, error_if_nonfinite=True)
    assert p.grad.tolist() == [1, math.inf]


def test_parameters_go_to_a_vector_and_back():
    model = nn.Linear(2, 2)
    nn.utils.vector_to_parameters(td.arange(6.0), model.parameters())
    assert model.bias.tolist() == [4, 5]
    with pytest.raises(ValueError, match=r"6 elements, but got shape \[5\]"):
        nn.utils.vector_to_parameters(td.zeros(5), model.parameters())
    assert nn.utils.parameters_to_vector(model.parameters()).tolist() == list(range(6))


@pytest.mark.parametrize("options", [(), (True, -1.0, "left")])
def test_pad_sequence_matches_pytorch(options):
    sequences = [randn(length, 2) for length in (2, 4, 0)]
    got = nn.utils.rnn.pad_sequence(to_treadle(sequences), *options)
    assert_same([got], [torch.nn.utils.rnn.pad_sequence(sequences, *options)])


def test_functional_call_differentiates_through_an_inner_step_as_pytorch_does():
    def meta_gradients(library, model, x):
        weights = dict(model.named_parameters())
        inner = library.autograd.grad(model(x).square().sum(), weights.values(), create_graph=True)
        stepped = {k: w - 0.1 * grad for (k, w), grad in zip(weights.items(), inner, strict=True)}
        loss = library.func.functional_call(model, stepped, x).sin().sum()
        return library.autograd.grad(loss, list(model.parameters()))

    ours, theirs = twins(lambda nn: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    x = randn(5, 3)
    assert_same(meta_gradients(td, ours, to_treadle(x)), meta_gradients(torch, theirs, x))


def test_functional_call_follows_ties_and_always_puts_the_weights_back():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    weight = model[1].weight = nn.init.ones_(model[0].weight)
    given, x = {"0.weight": td.tensor([[3.0]])}, td.ones(1)
    assert td.func.functional_call(model, given, x, strict=True).item() == 9
    assert td.func.functional_call(model, given, x, tie_weights=False).item() == 3
    with pytest.raises(RuntimeError, match=r"1\.weight'\] are missing"):
        td.func.functional_call(model, given, x, tie_weights=False, strict=True)
    with pytest.raises(RuntimeError, match="linear"):
        td.func.functional_call(model, given, td.ones(2))
    assert model[0].weight is model[1].weight is weight


def test_functional_call_replaces_a_tensor_that_is_a_plain_attribute_but_only_eagerly():
    class Scaled(nn.Module):
        def forward(self, x):
            return self.scale * x

    model = Scaled()
    own = model.scale = td.ones(1)

    def call(scale):
        return td.func.functional_call(model, {"scale": scale}, td.ones(1))

    assert call(td.full((1,), 5.0)).item() == 5
    with pytest.raises(td.CaptureError, match="Make it a buffer"):
        td.capture(call)(td.ones(1))
    assert model.scale is own
