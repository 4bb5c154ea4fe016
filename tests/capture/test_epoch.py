"""`train.epoch` is the loop over its batches, to the bit, however it ends."""

import signal
import sys
import threading

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from treadle import nn
from treadle.backends.base import totals
from treadle.optim import lr_scheduler


class Run:
    """A model with dropout and a batch norm, its step and its data. All runs start alike."""

    def __init__(self, schedule=None, extra=lambda run, x, out: {}, **options):
        td.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
        )
        self.optimizer = td.optim.AdamW(self.model.parameters(), 1e-2)
        self.scheduler = schedule and schedule(self.optimizer)
        self.data = [td.randn(803, 4), td.randint(3, (803,))]
        self.weight = 1.0

        def loss_fn(x, y):
            out = self.model(x)
            return {"loss": self.weight * F.cross_entropy(out, y), **extra(self, x, out)}

        self.train = td.capture_step(loss_fn, self.optimizer, max_grad_norm=1.0, **options)

    def epoch(self, **options):
        return self.train.epoch(*self.data, batch_size=8, scheduler=self.scheduler, **options)

    def loop(self, shuffle=True, drop_last=False, steps=None):
        count, results = len(self.data[0]), []
        order = td.randperm(count) if shuffle else td.arange(count)
        for rows in order.split(8)[: count // 8 if drop_last else steps]:
            results.append(self.train(*(td.as_tensor(x)[rows].contiguous() for x in self.data)))
            if self.scheduler:
                self.scheduler.step()
        return results

    def state(self):
        moments = [x for state in self.optimizer.state.values() for x in state.values()]
        tensors = [*self.model.state_dict().values(), *moments, td.get_rng_state()]
        (group,) = self.optimizer.param_groups
        position = getattr(self.scheduler, "last_epoch", None)
        return [x.numpy().tobytes() for x in tensors], group["lr"], group["betas"], position


def assert_same(use, *args, **kwargs):
    """`use(run, go)` has the same effect whether `go` is the epoch or the loop. Gives results."""
    found = []
    for method in "epoch", "loop":
        run = Run(*args, **kwargs)
        found.append((use(run, getattr(run, method)), run.state(), run.train.skipped))
    (stacked, *ours), (steps, *theirs) = found
    assert ours == theirs
    for key in ("loss", "grad_norm") if steps else ():
        assert stacked[key].numpy().tobytes() == td.stack([x[key] for x in steps]).numpy().tobytes()
    return stacked, steps


def one_cycle(optimizer, steps=400):
    return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"drop_last": True}])
@pytest.mark.parametrize("schedule", [None, one_cycle])
def test_epochs_give_the_bits_of_the_loop(schedule, options):
    stacked, _ = assert_same(lambda run, go: [go(**options), go(**options)][1], schedule)
    assert stacked.loss.shape == (100 if options.get("drop_last") else 101,)


@pytest.mark.parametrize("schedule", [None, one_cycle])
def test_many_steps_take_one_launch(schedule, monkeypatch):
    monkeypatch.setattr("treadle.capturing.step.epochs._SECONDS", 1000)
    monkeypatch.setattr("treadle.capturing.replay.audits.is_due", lambda: False)
    run = Run(schedule)
    run.epoch()
    before = totals.launches
    run.epoch()
    assert totals.launches - before < 10


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.t().contiguous().t(),
        lambda x: x.flatten().unfold(0, 4, 1)[:803],
        lambda x: x.numpy()[::-1, ::-1][::-1].copy(order="F"),
        lambda x: x[:1].expand(803, 4),
    ],
)
def test_data_may_lie_in_any_order(arrange):
    def use(run, go):
        run.data[0] = arrange(run.data[0])
        return go()

    assert_same(use)


def test_other_results_are_stacked_or_else_listed():
    def extra(run, x, out):
        return {"out": out, "parts": (out.mean(0), None), "size": x.shape[0]}

    stacked, steps = assert_same(lambda run, go: go(), extra=extra)
    assert td.equal(stacked.parts[0], td.stack([x.parts[0] for x in steps]))
    assert stacked.size.tolist() == [8] * 100 + [3]
    assert all(td.equal(out, x.out) for out, x in zip(stacked.out, steps, strict=True))


@pytest.mark.parametrize("schedule", [None, one_cycle])
@pytest.mark.parametrize(
    ("which", "value", "error"), [(0, td.nan, td.NonFiniteError), (1, 7, IndexError)]
)
def test_a_bad_batch_raises_and_keeps_the_steps_before_it(schedule, which, value, error):
    def use(run, go):
        run.data[which][500] = value
        with pytest.raises(error):
            go(shuffle=False)
        assert {x["step"].item() for x in run.optimizer.state.values()} == {62}

    assert_same(use, schedule)


@pytest.mark.parametrize("schedule", [None, one_cycle])
def test_bad_batches_are_skipped_if_the_step_says_so(schedule):
    def use(run, go):
        run.data[0][[0, 100, 108, 500, 802]] = td.nan
        results = go(shuffle=False)
        assert run.train.skipped == 5
        return results

    assert_same(use, schedule, on_nonfinite="skip")


def test_a_change_between_epochs_is_noticed():
    def use(run, go):
        go()
        run.weight = 0.5
        go()
        run.model.eval()
        run.train.max_grad_norm = 0.1
        run.train.accumulate(run.data[0][:8], run.data[1][:8])
        return go()

    assert_same(use, one_cycle)


def test_the_function_sees_what_the_scheduler_changes():
    def extra(run, x, out):
        return {"seen": out.new_ones(()) * run.optimizer.param_groups[0]["lr"]}

    def schedule(optimizer):
        return lr_scheduler.MultiStepLR(optimizer, [40, 70], gamma=7)

    stacked, steps = assert_same(lambda run, go: go(), schedule, extra)
    assert stacked.seen.tolist() == [x.seen.item() for x in steps]
    assert stacked.seen[0] != stacked.seen[-1]


def test_a_schedule_that_reads_the_weights_sees_them_at_each_step():
    def schedule(optimizer):
        bias = optimizer.param_groups[0]["params"][-1]
        return lr_scheduler.LambdaLR(optimizer, lambda i: abs(bias[0].item()) if i > 20 else 1)

    assert_same(lambda run, go: go(), schedule)


def test_a_scheduler_that_runs_out_raises_at_its_step():
    def use(run, go):
        with pytest.raises(ValueError, match="steps"):
            go()

    assert_same(use, lambda optimizer: one_cycle(optimizer, steps=50))


def test_a_step_with_a_length_that_depends_on_values_runs_too():
    assert_same(lambda run, go: go(), extra=lambda run, x, out: {"sum": out[out > 0].sum()})


def test_a_step_with_loops_and_threads_gives_the_same_bits():
    def train(by_epoch):
        td.manual_seed(0)
        layer, x = nn.LSTM(16, 64, batch_first=True), td.randn(64 * 12, 6, 16)
        optimizer = td.optim.SGD(layer.parameters(), 0.5)
        step = td.capture_step(lambda x: (layer(x.mul_(2))[0] - 1).square().mean(), optimizer)
        for _ in range(2):
            if by_epoch:
                step.epoch(x, batch_size=64, generator=td.Generator())
            else:
                for rows in td.randperm(len(x), generator=td.Generator()).split(64):
                    step(x[rows])
        return [x, *layer.parameters()]

    assert all(map(td.equal, train(True), train(False)))


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill ends the process there")
def test_ctrl_c_ends_it_on_a_whole_step():
    def schedule(optimizer):
        return lr_scheduler.ExponentialLR(optimizer, 0.9999)

    def start():
        run = Run(schedule)
        run.epoch(drop_last=True)
        run.data = [x[:800].repeat(2000, *[1] * (x.ndim - 1)) for x in run.data]
        return run

    run = start()
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        run.epoch(shuffle=False)
    timer.join()
    interrupted, steps = run.state(), run.scheduler.last_epoch - 100
    assert steps < 200_000

    twin = start()
    twin.data = [x[: 8 * steps] for x in twin.data]
    if steps:
        twin.epoch(shuffle=False)
    assert twin.state() == interrupted


@pytest.mark.parametrize(
    ("data", "options", "complaint"),
    [
        ([], {}, "one or more tensors"),
        ([td.ones(4, 4), td.ones(5)], {}, r"same size .* \[\[4, 4\], \[5\]\]"),
        ([td.ones(())], {}, "same size"),
        ([[td.ones(4, 4)]], {}, "but got list"),
        ([np.ones((0, 4))], {}, "at least one batch"),
        ([td.ones(1, 4)], {"drop_last": True}, "at least one batch"),
        ([td.ones(4, 4)], {"batch_size": 0}, "batch_size of at least 1"),
        ([td.ones(4, 4)], {"scheduler": lr_scheduler.ReduceLROnPlateau}, "takes no argument"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(data, options, complaint):
    run = Run()
    before = run.state()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=complaint):
        run.train.epoch(*data, **{"batch_size": 2} | options)
    assert run.state() == before
