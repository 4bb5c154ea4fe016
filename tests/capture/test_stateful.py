"""Random changes between calls: a captured world stays equal to an eager one.

`TREADLE_TEST_HISTORIES=500` runs more of them than CI does.
"""

import copy
import os
import random
import types

import pytest

import treadle as td
import treadle.nn.functional as F
from tests.capture.support import assert_same, eager_step, plain
from treadle import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.25))
        self.head = nn.Linear(4, 2)
        self.activation = td.tanh
        self.gains = [1.0]

    def forward(self, x):
        x = self.activation(self.body(x))
        for gain in self.gains:
            x = x * gain
        return self.head(x)


class World:
    """In float64, so that a long history leaves rounding far below any stale value."""

    def __init__(self, captured):
        td.manual_seed(0)
        self.captured = captured
        self.net = Net().double()
        self.optimizer = td.optim.AdamW(self.net.parameters(), 0.02, eps=1e-4)
        self.config = {"loss": [types.SimpleNamespace(terms={"power": 2, "weight": 1.0})]}
        self.offset, self.limit, self.size = self.randn(2), 1.0, 4
        self.handles, self.saved = [], None
        self.train = td.capture_step(self.loss, self.optimizer, self.limit)
        self.evaluate = td.capture(self.loss) if captured else self.loss
        self.by_hand = td.capture(self.by_hand) if captured else self.by_hand
        self.random_state = td.get_rng_state()

    def randn(self, *shape):
        return td.randn(shape, dtype=td.float64)

    def loss(self, x, noise):
        terms = self.config["loss"][0].terms
        error = self.net(x) + self.offset + noise * td.randn_like(self.offset)
        return (error.abs() ** terms["power"]).mean() * terms["weight"]

    def by_hand(self, x):
        self.loss(x, 0.0).backward()
        self.optimizer.step()

    def do(self, action, seed):
        td.set_rng_state(self.random_state)
        result = action(self, random.Random(seed))
        self.random_state = td.get_rng_state()
        return result

    def run(self, action, seed):
        result = self.do(action, seed)
        grads = [p.grad for p in self.net.parameters()]
        state = [self.net.state_dict(), self.optimizer.state_dict(), self.random_state]
        return plain([result, grads, state])


def step(world, rng):
    world.net.zero_grad()
    arguments = world.randn(world.size, 3), rng.random()
    if world.captured:
        return list(world.train(*arguments).values())
    return eager_step(world.loss(*arguments), world.optimizer, world.limit)


def step_by_hand(world, rng):
    world.by_hand(world.randn(world.size, 3))


def evaluate(world, rng):
    with td.no_grad():
        return world.evaluate(world.randn(world.size, 3), rng.random())


def differentiate(world, rng):
    world.evaluate(world.randn(world.size, 3), rng.random()).backward()


def set_limit(world, rng):
    world.limit = world.train.max_grad_norm = rng.uniform(0.1, 2)


def save_or_restore(world, rng):
    if world.saved is None:
        world.saved = copy.deepcopy([world.net.state_dict(), world.optimizer.state_dict()])
    elif rng.random() < 0.5:
        world.net.load_state_dict(world.saved[0])
    else:
        world.optimizer.load_state_dict(world.saved[1])


def toggle_hook(world, rng):
    gain = rng.random()
    if world.handles:
        world.handles.pop().remove()
    elif rng.random() < 0.5:
        world.handles.append(world.net.body.register_forward_hook(lambda m, x, y: y * gain))
    else:
        world.handles.append(world.net.head.bias.register_hook(lambda grad: grad * gain))


def terms(world):
    return world.config["loss"][0].terms


def replace_terms(world, rng):
    world.config["loss"][0] = types.SimpleNamespace(terms={"power": 1, "weight": rng.random()})


CALLS = [step, step, step, step_by_hand, evaluate, differentiate]
CHANGES = [
    set_limit,
    save_or_restore,
    toggle_hook,
    replace_terms,
    lambda w, rng: terms(w).update(weight=rng.random()),
    lambda w, rng: terms(w).update(power=rng.choice([1, 2])),
    lambda w, rng: w.optimizer.param_groups[0].update(lr=rng.random() / 20),
    lambda w, rng: w.optimizer.param_groups[0].update(weight_decay=rng.choice([0, 0.1])),
    lambda w, rng: w.optimizer.zero_grad(set_to_none=rng.random() < 0.5),
    lambda w, rng: w.net.train(rng.random() < 0.5),
    lambda w, rng: w.net.body[0].requires_grad_(rng.random() < 0.5),
    lambda w, rng: w.net.body.__setitem__(2, nn.Dropout(rng.choice([0.0, 0.5]))),
    lambda w, rng: w.net.gains.__setitem__(slice(1, None), [rng.random()] * rng.randrange(2)),
    lambda w, rng: w.net.gains.__setitem__(0, rng.random()),
    lambda w, rng: w.offset.mul_(0.5),
    lambda w, rng: setattr(w, "offset", w.randn(2)),
    lambda w, rng: setattr(w, "size", rng.choice([4, 5])),
    lambda w, rng: setattr(w.net, "activation", rng.choice([td.tanh, F.silu])),
    lambda w, rng: setattr(w.net.body[1], "momentum", rng.random()),
    lambda w, rng: setattr(w.net.body[1], "running_mean", w.randn(4)),
    lambda w, rng: setattr(w.net.head.weight, "data", w.randn(2, 4)),
    lambda w, rng: td.manual_seed(rng.randrange(100)),
]


@pytest.mark.filterwarnings("ignore:.*has been recorded")
@pytest.mark.parametrize("seed", range(int(os.environ.get("TREADLE_TEST_HISTORIES", 6))))
def test_captured_equals_eager_whatever_changes(seed):
    rng, captured, eager = random.Random(seed), World(True), World(False)
    for _ in range(25):
        change, call, number = rng.choice(CHANGES), rng.choice(CALLS), rng.getrandbits(32)
        for world in (captured, eager):
            world.do(change, number)
        assert_same(captured.run(call, number), eager.run(call, number), tolerance=1e-7)
