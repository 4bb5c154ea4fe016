"""Arguments, results and effects of captured functions."""

import collections
import copy
import dataclasses
import gc
import math
import weakref

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from tests.capture.support import assert_same, bytes_kept_by, follows_eager, mlp, refused
from treadle import nn

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: object
    weight: float = 1.0


def test_nested_tensors_follow_each_call():
    @td.capture
    def function(items, *, batch):
        total = items[0] + items[1]["a"].first * items[1]["a"].second
        return {"all": [total, (Batch(batch.x * batch.weight, 2.0), Pair(None, "text"))]}

    with td.profiler.counters() as counts:
        for i in range(3):
            a, b, c = td.randn(3, 2)
            total, (batch, pair) = function([a, {"a": Pair(b, c)}], batch=Batch(c, i + 0.5))["all"]
            assert_same([total, batch.x], [a + b * c, c * (i + 0.5)])
            assert (type(batch), batch.weight, pair) == (Batch, 2.0, Pair(None, "text"))
    assert counts.traces == 1


def test_another_structure_selects_another_recording():
    function = td.capture(lambda items: next(iter(items.values())) * len(items))
    one, two = td.ones(()), td.full((), 2.0)
    cases = [{"a": one, "b": two}, {"b": two, "a": one}, {"a": two}, collections.OrderedDict(a=one)]
    assert [function(items).item() for items in cases * 2] == [2, 4, 2, 1] * 2


def test_other_values_select_a_recording():
    function = td.capture(lambda x, n, how: getattr(x * n, how)())
    x = td.tensor([1, 2])
    with td.profiler.counters() as counts:
        for n, how in [(1, "sum"), (True, "sum"), (1000, "sum"), (1, "amax"), (1.0, "sum")] * 2:
            assert_same(function(x, n, how), getattr(x * n, how)())
    assert counts.traces == 5


def test_numpy_arrays_are_inputs():
    function = td.capture(lambda x: x.sum(0) * 2)
    data = np.arange(24, dtype=np.float32).reshape(6, 4)
    with td.profiler.counters() as counts:
        for part in (data[:2], data[2:4], data[::-3], data[::3], data[:2].astype(np.int64)):
            assert_same(function(part), part.sum(0) * 2)
    assert counts.traces == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x * t,
        lambda x, t: x.sum() * t,
        lambda x, t: x.long() * t,
        lambda x, t: (1 - t) * x + t**2 / x.exp(),
        lambda x, t: td.full((2,), t) + x.clamp(max=t)[:2],
        lambda x, t: td.where(x > t, x, -t).masked_fill(x < 0, t),
        lambda x, t: (x.add(x, alpha=t), t * 2),
        lambda x, t: x.lerp(x * x, t) if t < 1 else x,
        lambda x, t: F.dropout(x, t),
        lambda x, t: x * td.tensor(t),
    ],
)
def test_floats_are_inputs_and_promote_like_floats(function):
    def program(capture):
        captured, x = capture(function), td.randn(4)
        for t in (0.1, 0.3, 0.7):
            yield captured(x, t)

    follows_eager(program, traces=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x * math.exp(t),
        lambda x, t: x.abs() ** t,
        lambda x, t: x * t if type(t) is float else x,
        lambda x, t: x * np.exp(t) + np.float32(2) * t,
        lambda x, t: x[: int(t * 4)],
        lambda x, t: x + 1 if t > 0.2 else x,
        lambda x, t: x * {0.1: 1, 0.3: 2, 0.7: 3}[t],
        lambda x, t: x * len(f"{t * 3}"),
        lambda x, t: F.leaky_relu(x, t) + td.tensor([t, t, 1, 2]),
        lambda x, t: x.half() * t + t,
    ],
)
def test_floats_whose_value_is_needed_give_what_eager_gives(function):
    def program(capture):
        captured, x = capture(function), td.randn(4)
        for t in (0.1, 0.3, 0.7, 0.1):
            yield captured(x, t)

    follows_eager(program)


def test_results_that_are_kept_or_fed_back_are_never_overwritten():
    total = td.zeros(2)
    function = td.capture(lambda x: (x * 2, total.add_(x)))
    x, kept = td.ones(2), []
    for _ in range(4):
        x, so_far = function(x)
        kept.append((x[0], so_far[0]))
    assert [(a.item(), b.item()) for a, b in kept] == [(2, 1), (4, 3), (8, 7), (16, 15)]


def test_dropout_draws_the_masks_of_the_eager_loop():
    def program(capture):
        function, masks = capture(nn.Dropout()), []
        for _ in range(3):
            masks.append(function(td.ones(64)))
            yield masks[-1], td.rand(1)
        assert not td.equal(masks[0], masks[1])

    follows_eager(program, traces=1)


def test_tracing_and_audits_have_no_side_effects():
    norm = nn.BatchNorm1d(3)
    function = td.capture(norm)
    for calls in range(1, 41):
        function(td.randn(4, 3))
        assert norm.num_batches_tracked.item() == calls


def test_backward_without_zeroing_adds_up():
    w = td.ones(2, requires_grad=True)
    function = td.capture(lambda x: (w * x).sum().backward())
    function(td.ones(2))
    first = w.grad
    for _ in range(4):
        function(td.ones(2))
    assert w.grad is first and first.tolist() == [5, 5]
    for w.grad, expected in ((None, [1, 1]), (td.full((2,), 7.0), [8, 8])):
        function(td.ones(2))
        assert w.grad.tolist() == expected


def test_an_argument_gets_its_gradient_and_its_flag():
    def program(capture):
        function = capture(lambda x: x.requires_grad_().square().sum().backward())
        for x in (first := td.randn(2), td.randn(2), first, first):
            function(x)
            yield x.requires_grad, x.grad

    follows_eager(program)


def test_a_leaf_that_is_made_inside_from_state_needs_one_trace():
    def program(capture):
        points, w = td.rand(4), td.rand(4, requires_grad=True)

        @capture
        def function():
            x = points.detach().requires_grad_()
            (x.square() * w).sum().backward()
            return x.grad

        for _ in range(3):
            w.grad = None
            yield function(), w.grad, points.grad
            points.mul_(2)

    follows_eager(program, traces=1)


def test_one_tensor_twice_and_then_two():
    def program(capture):
        reads = capture(lambda x, y: x + 2 * y + (x is y))
        writes = capture(lambda x, y: x.add_(1) * y)
        a, b = td.randn(2, 2).clone(), td.randn(2, 2)
        for pair in ((a, a), (a, b), (b, b), (a, a.T), (a[0], a[1]), (a[0], a[0]), (b, a)):
            yield reads(*pair), writes(*pair), a, b

    follows_eager(program)


def test_an_argument_may_be_state_as_well():
    def program(capture):
        state, w = td.randn(2), td.randn(2, requires_grad=True)
        function = capture(lambda x: state.mul_(2) + x)
        for x in (td.ones(2), state, state.detach(), state[:], td.ones(2)):
            yield function(x), state
        gradient = capture(lambda x: td.autograd.grad((x * w).sum(), w))
        for x in (td.ones(2, requires_grad=True), w):
            yield gradient(x)

    follows_eager(program)


def test_arguments_are_written_through_their_strides():
    def program(capture):
        function = capture(lambda x: (x.contiguous().add_(1), x.reshape(-1).mul_(2), x[0].neg_()))
        base = td.randn(3, 3)
        for x in (base, base.T, base[::2], base):
            function(x)
            yield base

    follows_eager(program)


def test_a_write_that_numpy_would_hide_is_refused():
    state = td.ones(4)
    function = td.capture(lambda x: state.add_(1) + x)
    function(np.ones(4, np.float32))
    function(td.ones(4))
    for shared in (state.numpy(), td.from_numpy(state.numpy())):
        with refused("also reaches through"):
            function(shared)
    writes = td.capture(lambda x, y: x.add_(1) + y)
    data = np.ones(8, np.float32)
    writes(data[:4], data[4:])
    with refused("also reaches through"):
        writes(data[:4], data[2:6])
    data.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        writes(data[:4], data[4:])
    assert state.tolist() == [3] * 4 and data.tolist() == [2] * 4 + [1] * 4


def test_a_captured_write_invalidates_what_the_tape_saved():
    w, x = td.ones(2, requires_grad=True), td.ones(2)
    function = td.capture(lambda x: x.add_(1))
    function(x)
    loss = (w * x).sum()
    function(x)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_scalar_is_assigned_through_a_mask():
    def program(capture):
        function = capture(lambda x: x.__setitem__(x < 0, 0.5))
        for x in td.randn(3, 4):
            function(x)
            yield x

    follows_eager(program, traces=1)


def test_an_index_out_of_range_commits_nothing():
    total, table = td.zeros(()), td.arange(3.0)
    function = td.capture(lambda i: total.add_(1) + table[i] + td.rand(()))
    function(td.tensor([2]))
    state = td.get_rng_state()
    with pytest.raises(IndexError, match="3"):
        function(td.tensor([3]))
    assert total.item() == 1 and td.equal(td.get_rng_state(), state)


def test_print_prints_on_every_replay(capsys):
    def function(x, t):
        td.print("x is", x * 2, {"t": t, "n": x.long().sum()}, sep="|")
        td.print("done")

    outputs = []
    for run in (function, td.capture(function)):
        for i in range(20):
            run(td.full((2,), i + 0.5, requires_grad=True), i / 4)
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] and outputs[0].count("done") == 20


def test_many_lengths_take_bounded_memory_and_the_warning_names_the_argument():
    function = td.capture(lambda tokens: tokens[0] * sum(1 for _ in range(len(tokens))))
    with pytest.warns(RuntimeWarning, match="argument tokens changed") as caught:
        for length in range(1, 101):
            assert function(td.ones(length)).item() == length
    assert len(caught) == 1 and caught[0].filename == __file__
    assert len(function._recordings) == 64


def test_replays_keep_no_memory():
    model = mlp()
    train = td.capture_step(lambda x: model(x).sum(), td.optim.Adam(model.parameters()))
    x = td.randn(2, 3)
    for _ in range(1300):  # past the third audit
        train(x)
    assert bytes_kept_by(lambda: float(train(x).loss), 2000) < 2000


def test_a_recording_does_not_keep_the_batch():
    model = mlp()
    for function in (td.capture(model), td.capture(td.no_grad()(lambda x: model(x)))):
        x = td.randn(2, 3)
        array = weakref.ref(x._array)
        function(x)
        del x
        gc.collect()
        assert array() is None


def test_a_gan_takes_both_updates_in_one_call():
    def program(capture):
        generator, critic = nn.Linear(2, 3), mlp(nn.BatchNorm1d(4))
        for_generator = td.optim.Adam(generator.parameters(), 0.01, eps=1e-3)
        for_critic = td.optim.RMSprop(critic.parameters(), 0.01, eps=1e-2)

        @capture
        def train(real):
            fake = generator(td.randn(len(real), 2))
            for_critic.zero_grad()
            critic_loss = (
                F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()
            )
            critic_loss.backward()
            for_critic.step()
            critic.requires_grad_(False)
            for_generator.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            for_generator.step()
            critic.requires_grad_(True)
            return critic_loss

        for _ in range(3):
            yield train(td.randn(6, 3)), generator.state_dict(), critic.state_dict()
            yield generator.weight.grad, for_generator.state_dict()

    follows_eager(program, traces=1)


def test_an_actor_and_a_critic_are_updated_with_their_target():
    def program(capture):
        actor, critic = nn.Linear(2, 1), mlp()
        target = copy.deepcopy(critic).requires_grad_(False)
        optimizers = [td.optim.SGD(net.parameters(), 0.1, momentum=0.9) for net in (critic, actor)]

        def value(net, state, action):
            return net(td.cat([state, action], 1)).amin(1)

        @capture
        def update(state, action, reward, after, tau):
            with td.no_grad():
                goal = reward + 0.99 * value(target, after, actor(after))
            losses = (
                lambda: F.mse_loss(value(critic, state, action), goal),
                lambda: -value(critic, state, actor(state)).mean(),
            )
            for optimizer, loss in zip(optimizers, losses, strict=True):
                optimizer.zero_grad()
                loss().backward()
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
                optimizer.step()
            for p, follower in zip(critic.parameters(), target.parameters(), strict=True):
                follower.data.copy_(tau * p.data + (1 - tau) * follower.data)

        for tau in (0.5, 0.2, 0.1):
            update(td.randn(5, 2), td.randn(5, 1), td.randn(5), td.randn(5, 2), tau)
            yield [net.state_dict() for net in (actor, critic, target)], critic[0].bias.grad

    follows_eager(program, traces=1)


def test_a_moving_average_follows_the_weights():
    def program(capture):
        model = mlp()
        average = {name: x.clone() for name, x in model.state_dict().items()}

        @capture
        @td.no_grad()
        def follow(decay):
            for name, x in model.state_dict().items():
                average[name].lerp_(x, 1 - decay)

        for step in range(1, 4):
            model[0].reset_parameters()
            follow(step / (step + 1))
            yield average

    follows_eager(program, traces=1)


def test_a_maml_inner_loop_is_differentiated():
    def program(capture):
        model = mlp()
        optimizer = td.optim.SGD(model.parameters(), 0.1)

        def loss(weights, x, y):
            return F.mse_loss(td.func.functional_call(model, weights, (x,)), y)

        @capture
        def train(support, query):
            weights = dict(model.named_parameters())
            for _ in range(2):
                grads = td.autograd.grad(
                    loss(weights, *support), weights.values(), create_graph=True
                )
                weights = {k: w - 0.1 * g for (k, w), g in zip(weights.items(), grads, strict=True)}
            optimizer.zero_grad()
            loss(weights, *query).backward()
            optimizer.step()

        for _ in range(3):
            train(*[(td.randn(4, 3), td.randn(4, 2)) for _ in range(2)])
            yield model.state_dict()

    follows_eager(program, traces=1)


@pytest.mark.parametrize("kind", [td.Tensor.requires_grad_, nn.Parameter])
def test_a_hand_written_sgd(kind):
    def program(capture):
        weights = [kind(td.randn(3, 2)), kind(td.randn(2))]

        @capture
        def train(weights, x, lr):
            loss = (x @ weights[0] + weights[1]).square().mean()
            loss.backward()
            with td.no_grad():
                for w in weights:
                    w -= lr * w.grad
                    w.grad.zero_()
            return loss

        for lr in (0.3, 0.2, 0.1, 0.05):
            yield train(weights, td.randn(4, 3), lr), weights, weights[0].grad

    follows_eager(program, traces=2)


def test_an_optimizer_of_the_users_own():
    class Sign(td.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        @td.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    p.sub_(p.grad.sign(), alpha=group["lr"])

    w = nn.Parameter(td.zeros(()))
    optimizer = Sign([w], 1.0)
    train = td.capture_step(lambda: w * 2, optimizer)
    with td.profiler.counters() as counts:
        for optimizer.param_groups[0]["lr"] in (5.0, 4.0, 3.0, 2.0, 1.0):
            train()
    assert (w.item(), w.grad, counts.traces) == (-15, None, 2)


def test_capture_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("TREADLE_CAPTURE", "0")
    with td.profiler.counters() as counts:
        assert td.capture(lambda x: x.sum().item())(np.ones(3)) == 3
    assert counts.traces == 0


def test_a_float_argument_is_the_object_that_was_passed():
    limited = td.capture(lambda x, limit: x if limit is math.inf else x * 0)
    for limit in 1.0, math.inf, 2.0, math.inf:
        assert limited(td.ones(()), limit).item() == (limit is math.inf)
