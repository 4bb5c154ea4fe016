"""Layers and optimizers together, inside captured functions."""

import copy

import pytest

import treadle as td
import treadle.nn.functional as F
from tests.ops.harness import assert_same
from tests.optim.test_lbfgs import Valley
from tests.optim.test_optimizers import Run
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
        return [*losses, *model.state_dict().values()]

    with td.profiler.counters() as counts:
        captured = train(td.capture)
    assert_same(captured, train(lambda step: step))
    assert counts.traces == 1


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
    with td.profiler.counters() as counts:
        losses = [valley.optimizer.step(closure).item() for _ in range(3)]
    assert losses == pytest.approx(eager.run(3)[:3], rel=1e-8)
    assert counts.traces == 1


def test_a_loss_module_and_stand_in_weights_can_be_made_inside_a_recording():
    model = nn.Linear(2, 1, bias=False)

    @td.capture
    def loss(weight, x):
        return nn.MSELoss()(td.func.functional_call(model, {"weight": weight}, x), td.zeros(1))

    assert [loss(td.full((1, 2), w), td.ones(2)).item() for w in (1.0, 2.0)] == [4, 16]
    assert isinstance(model.weight, nn.Parameter)


def test_a_captured_step_sees_each_change_to_its_optimizer():
    def weights_after_changes(wrap):
        run = Run(td, "SGD", {})
        optimizer, step, history = run.optimizer, wrap(run.step), []
        group = optimizer.param_groups[0]
        for change in (
            lambda: None,
            lambda: group.update(momentum=0.9),
            lambda: group.update(momentum=0.5, weight_decay=0.1),
            lambda: group.update(nesterov=True),
            lambda: optimizer.state.clear(),
            lambda: optimizer.load_state_dict(Run(td, "SGD", {}).optimizer.state_dict()),
        ):
            change()
            step()
            step()
            history += [weight.detach().clone() for weight in run.weights]
        return history

    assert_same(weights_after_changes(td.capture), weights_after_changes(lambda step: step))


class HeavyBall(td.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})

    @td.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if not self.state[p]:
                    self.state[p]["velocity"] = td.zeros_like(p)
                p.sub_(self.state[p]["velocity"].add_(p.grad), alpha=group["lr"])


def test_a_subclass_of_optimizer_is_captured_once_it_has_its_state():
    p = nn.Parameter(td.zeros(()))
    optimizer = HeavyBall([p])
    train = td.capture_step(lambda: p * 1, optimizer)
    with pytest.raises(td.CaptureError, match="one step eagerly"):
        train()
    assert not optimizer.state
    optimizer.step(grads={p: td.ones(())})
    for rate in 10.0, 100.0:
        optimizer.param_groups[0]["lr"] = rate
        train()
    assert p.item() == -321
