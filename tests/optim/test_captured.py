"""Layers and optimizers together, inside captured functions."""

import copy

import pytest

import treadle as td
import treadle.nn.functional as F
from tests.ops.harness import assert_same
from tests.optim.test_lbfgs import Valley
from treadle import nn


def test_a_captured_step_follows_the_eager_loop_under_a_schedule_with_one_trace():
    td.manual_seed(0)
    original = nn.Sequential(
        nn.Embedding(5, 8),
        nn.TransformerEncoderLayer(8, 2, 6, dropout=0.2, batch_first=True),
        nn.Flatten(),
        nn.BatchNorm1d(24, momentum=None),
        nn.Linear(24, 5),
    ).double()
    x, y = td.randint(5, (6, 3)), td.randint(5, (6,))

    def train(wrap):
        td.manual_seed(1)
        model = copy.deepcopy(original)
        optimizer = td.optim.AdamW(model.parameters(), eps=1e-4)
        schedule = td.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=5)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss.detach()

        losses = []
        for _ in range(5):
            losses.append(step(x, y))
            schedule.step()
        return step, [*losses, *model.state_dict().values()]

    step, captured = train(td.capture)
    assert_same(captured, train(lambda step: step)[1])
    assert "recorded 1 time" in step.explain()


def test_a_class_out_of_range_leaves_weights_and_moments_as_they_were():
    model = nn.Linear(2, 3)
    optimizer = td.optim.Adam(model.parameters())
    train = td.capture_step(lambda x, y: F.cross_entropy(model(x), y), optimizer)
    train(td.ones(2, 2), td.tensor([0, 2]))
    before = model.weight.tolist()
    with pytest.raises(IndexError, match="cross_entropy: index 3"):
        train(td.ones(2, 2), td.tensor([0, 3]))
    assert model.weight.tolist() == before
    assert optimizer.state[model.weight]["step"] == 1


def test_lbfgs_takes_a_captured_closure():
    eager, valley = (Valley(td, line_search_fn="strong_wolfe", max_iter=5) for _ in "ab")
    closure = td.capture(valley.loss_and_gradients)
    losses = [valley.optimizer.step(closure).item() for _ in range(3)]
    assert losses == pytest.approx(eager.run(3)[:3], rel=1e-8)
    assert "recorded 1 time" in closure.explain()


def test_a_loss_module_and_stand_in_weights_can_be_made_inside_a_recording():
    model = nn.Linear(2, 1, bias=False)

    @td.capture
    def loss(weight, x):
        return nn.MSELoss()(td.func.functional_call(model, {"weight": weight}, x), td.zeros(1))

    assert [loss(td.full((1, 2), w), td.ones(2)).item() for w in (1.0, 2.0)] == [4, 16]
    assert isinstance(model.weight, nn.Parameter)
