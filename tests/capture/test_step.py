"""`capture_step`, against the ordinary loop."""

import contextlib
import copy
import gc
import signal
import sys
import threading
import weakref

import pytest

import treadle as td
import treadle.nn.functional as F
from tests.capture.support import assert_same, eager_step, mlp, plain, refused
from treadle import nn


class Twins:
    """One model trained by a captured step, and its copy by the ordinary loop."""

    def __init__(self, *middle, **options):
        td.manual_seed(0)
        self.model = mlp(*middle)
        self.twin = copy.deepcopy(self.model)
        self.optimizer, self.twin_optimizer = (
            td.optim.AdamW(net.parameters(), 0.05, eps=1e-3) for net in (self.model, self.twin)
        )
        self.train = td.capture_step(self.loss, self.optimizer, **options)

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def both(self, change):
        change(self.model, self.optimizer)
        change(self.twin, self.twin_optimizer)

    def step(self, size=8):
        x, y = batch(size)
        loss = F.cross_entropy(self.twin(x), y)
        expected = eager_step(loss, self.twin_optimizer, self.train.max_grad_norm)
        out = self.train(x, y)
        assert_same([out.loss, out.grad_norm], expected)
        assert_same(self.state(), [self.twin.state_dict(), self.twin_optimizer.state_dict()])

    def state(self):
        return plain([self.model.state_dict(), self.optimizer.state_dict()])


def batch(size=8):
    return td.randn(size, 3), td.randint(2, (size,))


def scalar_step(**options):
    w = nn.Parameter(td.zeros(()))
    optimizer = td.optim.SGD([w], lr=1.0)
    return w, optimizer, td.capture_step(lambda x: w * x, optimizer, **options)


def test_learning_rates_need_no_trace_and_no_compile():
    w = nn.Parameter(td.zeros(()))
    optimizer = td.optim.SGD([w], lr=9)
    train = td.capture_step(lambda: w, optimizer)
    with td.profiler.counters() as counts:
        for optimizer.param_groups[0]["lr"] in (5, 4, 3, 2, 1):
            out = train()
    assert (w.item(), out.loss.item()) == (-15, -14)
    assert (counts.traces, counts.compiles, counts.launches) == (1, 1, 5)


def test_a_scheduler_that_comes_late_needs_no_trace():
    twins = Twins()
    twins.step()
    schedulers = []
    twins.both(lambda _, o: schedulers.append(td.optim.lr_scheduler.OneCycleLR(o, 0.1, 9)))
    with td.profiler.counters() as counts:
        for _ in range(3):
            twins.step()
            for scheduler in schedulers:
                scheduler.step()
    assert counts.traces == 0


def test_the_clip_limit_changes_without_a_trace():
    w, _, train = scalar_step(max_grad_norm=10)
    with td.profiler.counters() as counts:
        for train.max_grad_norm in (10, 2.0, td.tensor(0.5)):
            before = w.item()
            assert train(4.0).grad_norm.item() == 4
            assert before - w.item() == pytest.approx(min(4, train.max_grad_norm))
    assert counts.traces == 1


@pytest.mark.parametrize("limit", [0, -1, float("inf"), float("nan"), "1", [1.0, 2.0], True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="positive finite"):
        scalar_step(max_grad_norm=limit)
    train = scalar_step(max_grad_norm=1)[2]
    with pytest.raises(ValueError, match="positive finite"):
        train.max_grad_norm = limit
    assert train.max_grad_norm == 1


def test_a_limit_cannot_be_added_later():
    with pytest.raises(ValueError, match="without max_grad_norm"):
        scalar_step()[2].max_grad_norm = 1.0


def test_odd_batches_share_one_optimizer_state():
    twins = Twins(max_grad_norm=0.3)
    with td.profiler.counters() as counts:
        for size in (8, 8, 8, 1, 8):
            twins.step(size)
    assert counts.traces == 2
    assert "argument x changed from float32[8, 3] to float32[1, 3]" in twins.train.explain()


def test_fixed_shapes_refuse_another_shape():
    twins = Twins(fixed_shapes=True)
    twins.step()
    x, y = batch(3)
    for call in (twins.train, twins.train.accumulate):
        with refused(r"shapes are fixed.*x of shape \[8, 3\], but got \[3, 3\]"):
            call(x=x, y=y)
    twins.both(lambda model, _: model.eval())
    twins.step()


def test_changes_to_the_model_and_the_optimizer_take_effect():
    twins = Twins(nn.BatchNorm1d(4))
    twins.both(lambda model, _: model[0].requires_grad_(False))
    twins.step()
    saved = copy.deepcopy([twins.model.state_dict(), twins.optimizer.state_dict()])
    x, y = batch()
    changes = [
        lambda model, _: model[0].requires_grad_(True),
        lambda model, _: model.eval(),
        lambda model, _: setattr(model[3].bias, "data", td.ones(2)),
        lambda model, _: model.load_state_dict(saved[0]),
        lambda _, optimizer: optimizer.load_state_dict(saved[1]),
        lambda _, optimizer: optimizer.state.clear(),
        lambda _, optimizer: optimizer.param_groups[0].update(amsgrad=True),
        lambda _, optimizer: optimizer.param_groups[0]["params"].pop(),
        lambda model, optimizer: optimizer.add_param_group({"params": model[3].bias, "lr": 0.2}),
        lambda model, optimizer: eager_step(F.cross_entropy(model(x), y), optimizer),
    ]
    for change in changes:
        twins.both(change)
        twins.step()


def test_momentum_that_is_switched_on_takes_effect():
    w, optimizer, train = scalar_step()
    train(1.0)
    optimizer.param_groups[0]["momentum"] = 0.5
    train(1.0), train(1.0)
    assert w.item() == -3.5


def test_the_result_is_from_before_the_update_by_key_and_attribute():
    w = nn.Parameter(td.ones(2))
    train = td.capture_step(
        lambda x, scale: {"loss": (w * x).sum() * scale, "w": w, "more": [w[0], scale]},
        td.optim.SGD([w], 1.0),
    )
    first, second = train(td.ones(2), 2.0), train(scale=1.0, x=td.ones(2))
    assert list(first) == ["loss", "grad_norm", "w", "more"]
    assert first["loss"] is first.loss and not first.loss.requires_grad
    assert_same(
        [first.loss, first.w, first["more"]], [td.tensor(4.0), td.ones(2), [td.ones(()), 2]]
    )
    assert second.w.tolist() == [-1, -1]
    with pytest.raises(AttributeError, match="accuracy"):
        _ = first.accuracy


def test_a_parameter_may_be_passed_as_an_argument():
    a, b = td.zeros((), requires_grad=True), td.zeros((), requires_grad=True)
    optimizer = td.optim.SGD([a, b], 1.0)
    train = td.capture_step(lambda x: a + x * 2, optimizer)
    train(td.zeros((), requires_grad=True)), train(b)
    td.capture_step(lambda x: x, optimizer)(b)
    assert (a.item(), b.item()) == (-2, -3)


def test_grad_is_neither_read_nor_set():
    twins = Twins()
    twins.model[0].bias.grad = stale = td.full((4,), 100.0)
    twins.step()
    assert [p.grad for p in twins.model.parameters()][::2] == [None, None]
    assert twins.model[0].bias.grad is stale and stale.tolist() == [100] * 4


def test_a_bad_loss_is_an_error():
    w, other = nn.Parameter(td.ones(2)), nn.Parameter(td.ones(2))
    cases = [
        (lambda: w.sum().detach(), RuntimeError, "reaches no parameter"),
        (lambda: other.sum(), RuntimeError, "reaches no parameter"),
        (lambda: w, ValueError, r"one element, but got shape \[2\]"),
        (lambda: {"cost": w.sum()}, TypeError, "cost"),
        (lambda: 1.0, TypeError, "got float"),
    ]
    for function, error, words in cases:
        with pytest.raises(error, match=words):
            td.capture_step(function, td.optim.SGD([w], 1.0))()


def test_bad_input_leaves_everything_as_it_was():
    twins = Twins(nn.BatchNorm1d(4))
    twins.step()
    before, (x, y) = twins.state(), batch()
    with pytest.raises(IndexError, match="7"):
        twins.train(x, td.full_like(y, 7))
    with pytest.raises(RuntimeError, match="linear"):
        twins.train(x[:, :2], y)
    with pytest.raises(RuntimeError, match="float64"):
        twins.train(x.double(), y)
    assert_same(twins.state(), before, tolerance=0)
    twins.step()


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("policy", ["raise", "skip"])
def test_a_non_finite_gradient_changes_nothing(limit, policy):
    twins = Twins(nn.BatchNorm1d(4), max_grad_norm=limit, on_nonfinite=policy)
    twins.step()
    before, (x, y) = twins.state(), batch()
    x[0, 0] = float("nan")
    if policy == "skip":
        assert twins.train(x, y).grad_norm.isnan()
    else:
        with pytest.raises(td.NonFiniteError, match="the update was not applied"):
            twins.train(x, y)
    assert twins.train.skipped == (policy == "skip")
    assert_same(twins.state(), before, tolerance=0)
    twins.step()


@pytest.mark.parametrize("captured", ["1", "0"])
def test_accumulated_batches_train_like_one_large_batch(captured, monkeypatch):
    monkeypatch.setenv("TREADLE_CAPTURE", captured)
    twins = Twins(max_grad_norm=0.2)
    for parts in (3, 2, 1, 3):
        x, y = batch(4 * parts)
        *early, last = zip(x.split(4), y.split(4), strict=True)
        before = plain(twins.model.state_dict())
        for part in early:
            assert twins.train.accumulate(*part).grad_norm is None
        assert_same(twins.model.state_dict(), before, tolerance=0)
        _, norm = eager_step(F.cross_entropy(twins.twin(x), y), twins.twin_optimizer, 0.2)
        assert_same(twins.train(*last).grad_norm, norm)
        assert_same(twins.model.state_dict(), twins.twin.state_dict())


def test_a_head_that_only_an_accumulated_batch_uses_is_updated_once():
    heads = [nn.Parameter(td.zeros(())) for _ in range(2)]
    train = td.capture_step(lambda i: heads[i] * 2, td.optim.SGD(heads, 1.0, momentum=0.5))
    train.accumulate(0)
    train(1), train(1)
    assert [head.item() for head in heads] == [-1, -3.5]


@pytest.mark.parametrize("captured", ["1", "0"])
@pytest.mark.parametrize("policy", ["raise", "skip"])
def test_a_bad_batch_is_refused_and_the_accumulated_ones_are_kept(captured, policy, monkeypatch):
    monkeypatch.setenv("TREADLE_CAPTURE", captured)
    w, _, train = scalar_step(on_nonfinite=policy)
    train.accumulate(3.0)
    for call in train.accumulate, train:
        with pytest.raises(td.NonFiniteError) if policy == "raise" else contextlib.nullcontext():
            call(float("inf"))
    train.accumulate(5.0)
    train(1.0)
    assert (w.item(), train.skipped) == (-3, 2 * (policy == "skip"))


def test_the_state_of_an_optimizer_holds_what_has_been_accumulated():
    _, optimizer, train = scalar_step()
    empty = optimizer.state_dict()
    train.accumulate(3.0), train.accumulate(5.0)
    saved = optimizer.state_dict()
    w, optimizer, train = scalar_step()
    for state, expected in (saved, -3), (saved, -6), (empty, -7), (saved, -10):
        train.accumulate(100.0)
        optimizer.load_state_dict(state)
        train(1.0)
        assert w.item() == expected


def test_a_step_may_be_part_of_a_captured_function():
    w, _, train = scalar_step(max_grad_norm=2)
    twice = td.capture(lambda x: [train(x).loss for _ in range(2)])
    twice(1.0)
    train.max_grad_norm = 0.5
    twice(1.0)
    assert w.item() == pytest.approx(-3)
    with refused("accumulate"):
        td.capture(lambda: train.accumulate(1.0))()


def test_free_releases_the_recordings():
    gc.collect()  # the same step of an earlier test would share its program
    twins = Twins()
    twins.step()
    executable = weakref.ref(twins.train._recordings[0].executable)
    twins.train.free()
    assert executable() is None
    twins.step()


def interrupt_at(line_count):
    """A trace function that sends Ctrl-C before one line of whatever runs."""
    lines = iter(range(line_count, -1, -1))

    def trace(frame, event, argument):
        if event == "line" and next(lines, None) == 0:
            signal.raise_signal(signal.SIGINT)
        return trace

    return trace


@pytest.mark.parametrize("sets_grad", [False, True])
def test_ctrl_c_at_any_line_leaves_a_whole_step_or_none(sets_grad):
    w = nn.Parameter(td.zeros(()))
    optimizer = td.optim.Adam([w], lr=1.0)

    def by_hand():
        optimizer.zero_grad()
        w.backward()
        optimizer.step()

    train = td.capture(by_hand) if sets_grad else td.capture_step(lambda: w, optimizer)
    for _ in range(150):  # past the second audit
        train()
    step, outcomes, before = optimizer.state[w]["step"], set(), sys.gettrace()
    for line in range(80):
        w.grad, count, version = None, step.item(), w._version
        try:
            sys.settrace(interrupt_at(line))
            train()
        except KeyboardInterrupt:
            outcomes.add(step.item() - count)
        finally:
            sys.settrace(before)
        stepped = step.item() > count
        assert w.item() == pytest.approx(-step.item(), abs=0.01)
        assert (w.grad is not None) == (stepped and sets_grad)
        assert w._version > version or not stepped
    assert outcomes == {0, 1}


def test_threads_do_not_corrupt_each_other():
    w = nn.Parameter(td.zeros(20_000))
    optimizer = td.optim.SGD([w], lr=1.0)
    steps = [td.capture_step(lambda x: (w * x).sum(), optimizer) for _ in range(2)]
    norms = [[] for _ in range(3)]

    def work(i):
        x = td.full((20_000,), i + 1.0)
        norms[i].extend(steps[i % 2](x).grad_norm.item() for _ in range(150))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert w.detach().unique().tolist() == [-150 * 6]
    assert norms == [pytest.approx([(i + 1) * 20_000**0.5] * 150) for i in range(3)]


def test_an_optimizer_that_needs_a_closure_is_refused_with_the_way_out():
    w = td.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"LBFGS.*capture\(closure\)"):
        td.capture_step(w.sum, td.optim.LBFGS([w]))


def test_a_step_whose_function_goes_backward_itself_says_to_leave_that_out():
    weight = td.nn.Parameter(td.ones(2))

    def whole_step():
        loss = weight.square().sum()
        loss.backward()
        return loss

    with pytest.raises(RuntimeError, match="If whole_step calls backward"):
        td.capture_step(whole_step, td.optim.SGD([weight], 0.1))()
