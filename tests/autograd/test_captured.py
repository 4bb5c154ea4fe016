"""Autodiff's extras under `capture`, against the eager loop."""

import copy

import pytest

import treadle as td
from treadle import autograd, nn
from treadle.testing import assert_close
from treadle.utils.checkpoint import checkpoint


def balanced(model, x):
    with autograd.checkpointing("balanced"):
        return model(x)


class Reverse(autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


def network():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(0.5), nn.Linear(4, 4)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("call", [checkpoint, balanced])
def test_captured_steps_with_recomputation_follow_the_plain_loop(call):
    model, x = network(), td.randn(8, 4)
    plain = copy.deepcopy(model)
    step = td.capture_step(
        lambda x: call(model, x).square().mean(), td.optim.SGD(model.parameters())
    )
    optimizer = td.optim.SGD(plain.parameters())

    td.manual_seed(1)
    ours = [step(x).loss for _ in range(3)], td.rand(1)
    td.manual_seed(1)
    losses = []
    for _ in range(3):
        loss = plain(x).square().mean()
        optimizer.step(grads=td.gradients(loss))
        losses.append(loss.detach())
    assert_close(ours, (losses, td.rand(1)))
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: td.capture(lambda x: checkpoint(model, x)),
        lambda model: (lambda captured: lambda x: checkpoint(captured, x))(td.capture(model)),
    ],
    ids=["checkpoint inside", "capture inside"],
)
def test_a_backward_pass_outside_the_captured_call(wrap):
    original, x = network(), td.randn(8, 4)

    def outcome(wrap):
        model = copy.deepcopy(original)
        td.manual_seed(1)
        grads = autograd.grad(wrap(model)(x).square(), model.parameters())
        return grads, model.state_dict(), td.rand(1)

    assert_close(outcome(wrap), outcome(lambda model: model), rtol=1e-4, atol=1e-4)


def test_a_function_and_a_hook_that_comes_later_take_effect():
    w = nn.Parameter(td.ones(1))
    slope = td.capture(lambda scale: autograd.grad(Reverse.apply(w, scale), w)[0])
    assert [slope(scale).item() for scale in (2.0, 3.0)] == [-2, -3]
    with w.register_hook(lambda grad: grad * 10):
        assert slope(2.0).item() == -20
    assert slope(2.0).item() == -2


def test_anomaly_detection_reaches_a_function_that_is_already_recorded():
    w = nn.Parameter(td.zeros(1))
    slope = td.capture(lambda: autograd.grad(w.sqrt() * 0, w)[0])
    assert slope().isnan().all()
    with autograd.detect_anomaly(), pytest.raises(RuntimeError, match="nan values"):
        slope()
    assert slope().isnan().all()
