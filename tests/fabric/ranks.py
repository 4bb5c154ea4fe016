"""Scenarios that each of two ranks runs: `ranks.py FOLDER NAME...`. A pass leaves a file."""

import contextlib
import itertools
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from tests.fabric.support import Run, adam, loader, network, samples, weights
from treadle import nn
from treadle.backends.cpu.threads import available_cores
from treadle.testing import assert_close
from treadle.utils.data import DataLoader, IterableDataset, TensorDataset

STRATEGIES = ("ddp", "sharded")
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def on_cpu(strategy="ddp", **options):
    fabric = td.Fabric("cpu", strategy=strategy, **options)
    return fabric, fabric.global_rank


def assert_ranks_agree(fabric, x):
    first, second = fabric.all_gather(x)
    assert first.equal(second)


def eager_epoch(fabric, model, optimizer, batches):
    for i, (x, y) in enumerate(batches):
        with fabric.no_backward_sync(model, enabled=i % 2 == 0):
            fabric.backward(F.mse_loss(model(x), y) / 2)
        if i % 2:
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()


def captured_epoch(fabric, model, optimizer, batches):
    train = td.capture_step(lambda x, y: F.mse_loss(model(x), y), optimizer, max_grad_norm=0.5)
    for i, batch in enumerate(batches):
        (train if i % 2 else train.accumulate)(*batch)


def wholly_captured_epoch(fabric, model, optimizer, batches):
    step = td.capture(lambda *pair: eager_epoch(fabric, model, optimizer, pair))
    batches = iter(batches)
    for first in batches:
        step(first, next(batches))


@scenario
def two_ranks_equal_one_on_the_doubled_batch(folder):
    alone = network()
    reference = adam(alone)
    td.manual_seed(5)
    for x, y in loader(8):
        F.mse_loss(alone(x), y).backward()
        assert nn.utils.clip_grad_norm_(alone.parameters(), 0.5) > 0.5
        reference.step()
        reference.zero_grad()
    epochs = eager_epoch, captured_epoch, wholly_captured_epoch
    for strategy, epoch in itertools.product(STRATEGIES, epochs):
        fabric, rank = on_cpu(strategy)
        model = network(seed=rank)
        model, optimizer = fabric.setup(model, adam(model))
        td.manual_seed(5 + rank)
        epoch(fabric, model, optimizer, fabric.setup_dataloaders(loader(2)))
        assert_close(weights(model), weights(alone))
        assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])
        assert_ranks_agree(fabric, weights(model))


@scenario
def sharding_takes_the_optimizers_that_update_each_element_on_its_own(folder):
    for kind in td.optim.NAdam, td.optim.ASGD:
        ends = []
        for strategy in STRATEGIES:
            (fabric, _), model = on_cpu(strategy), network()
            model, optimizer = fabric.setup(model, kind(model.parameters()))
            eager_epoch(fabric, model, optimizer, loader(8))
            ends.append([weights(model), optimizer.state_dict()["state"]])
        assert_close(*ends)
    with pytest.raises(TypeError, match="but got Adafactor"):
        fabric.setup_optimizers(td.optim.Adafactor(model.parameters()))


@scenario
def complex_parameters_follow_the_mean_gradient(folder):
    def trained(model, optimizer, backward, target):
        for _ in range(2):
            optimizer.zero_grad()
            backward((model.weight - target).abs().square().sum())
            optimizer.step()
        return [model.weight.detach(), optimizer.state_dict()["state"]]

    def start(value):
        model = nn.Module()
        model.weight = nn.Parameter(td.full((3,), value))
        return model, td.optim.Adam(model.parameters())

    alone = trained(*start(1 + 1j), td.Tensor.backward, 0.5 - 1j)
    for strategy in STRATEGIES:
        fabric, rank = on_cpu(strategy)
        ours = trained(*fabric.setup(*start(1 + 1j + rank)), fabric.backward, rank * (1 - 2j))
        assert_close(ours, alone)
        assert fabric.all_reduce(td.tensor(rank * 2j)).item() == 1j


@scenario
def sharding_halves_the_state_of_each_parameter(folder):
    fabric, _ = on_cpu("sharded")
    run = Run(fabric, 0).until(1)
    sizes = [state["exp_avg"].numel() for state in run.optimizer.state.values()]
    assert sizes == [8, 3, 3, 1]


@scenario
def a_hook_runs_once_a_step_and_sees_the_mean_gradient(folder):
    for strategy in STRATEGIES:
        fabric, rank = on_cpu(strategy)
        model, seen = nn.Linear(1, 1, bias=False), []
        p = model.weight
        model, optimizer = fabric.setup(model, td.optim.SGD([p]))
        optimizer.register_step_pre_hook(lambda *_, p=p, seen=seen: seen.append(p.grad.item()))
        for stepper in (optimizer, optimizer.optimizer):
            model.zero_grad()
            fabric.backward(model(td.tensor([1.0 + rank])).sum())
            stepper.step()
        assert seen == [1.5, 1.5]


@scenario
def a_step_combines_gradients_that_backward_has_not(folder):
    fabric, rank = on_cpu()
    x, y = (part[rank::2] for part in samples())
    for kind in (td.optim.SGD, td.optim.LBFGS):
        model = network()
        model, optimizer = fabric.setup(model, kind(model.parameters(), lr=0.1))

        def closure(model=model):
            model.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)
        if kind is td.optim.SGD:
            fabric.backward(F.mse_loss(model(x), y))
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        assert not weights(model).equal(weights(network()))
        assert_ranks_agree(fabric, weights(model))


@scenario
def code_that_knows_nothing_of_fabric_clips_and_steps_on_the_mean(folder):
    def train(model, optimizer, x, y, way):
        def closure():
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()

        for _ in range(2):
            if way == "closure":
                optimizer.step(closure)
            elif way == "values":
                grads = td.gradients(F.mse_loss(model(x), y))
                nn.utils.clip_grad_norm_(model.parameters(), 0.5, grads=grads)
                optimizer.step(grads=grads)
            else:
                closure()
                if way:
                    way(model.parameters(), 0.5)
                optimizer.step()
        return weights(model)

    def sgd(model):
        return td.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    ways = None, "closure", "values", nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_
    for way, strategy, is_set_up in itertools.product(ways, STRATEGIES, (True, False)):
        alone, model = network(), network()
        (fabric, rank), original = on_cpu(strategy), sgd(model)
        fabric.setup(model, *[original] * is_set_up)
        found = train(model, original, *(part[rank::2] for part in samples()), way)
        assert_close(found, train(alone, sgd(alone), *samples(), way))
        assert_ranks_agree(fabric, found)


@scenario
def an_overflow_on_one_rank_makes_the_scalers_of_all_skip(folder):
    def train(model, optimizer, scaler, x, factor):
        optimizer.zero_grad()
        scaler.scale(model(x).mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    for step in train, td.capture(train):
        (fabric, rank), model = on_cpu("ddp"), network()
        model, optimizer = fabric.setup(model, adam(model))
        before, scaler, x = weights(model), td.amp.GradScaler("cpu", 8), samples()[0][rank::2]
        step(model, optimizer, scaler, x, td.tensor(np.inf if rank else 1.0))
        assert weights(model).equal(before) and scaler.get_scale() == 4
        step(model, optimizer, scaler, x, td.tensor(1.0))
        assert not weights(model).equal(before)
        assert_ranks_agree(fabric, weights(model))


class Tracking(nn.Linear):
    def __init__(self, assigns):
        super().__init__(3, 1)
        self.assigns = assigns
        for name in "mean", "last", "constant":
            self.register_buffer(name, td.zeros(3))
        self.register_buffer("count", td.tensor(2**60))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.5)
        if self.assigns:
            self.last = x[0]
        self.count += (x > 0).sum()
        return super().forward(x - self.mean + self.constant)


@scenario
def buffers_follow_rank_zero_and_a_resume_within_a_step_is_exact(folder):
    def start(seed, captured):
        td.manual_seed(seed)
        model = Tracking(assigns=not captured)
        model, optimizer = fabric.setup(model, adam(model))
        train = td.capture_step(lambda x: model(x).square().mean(), optimizer)
        if not captured:
            return model, optimizer, train._gather, train._update
        return model, optimizer, train.accumulate, train

    for strategy, captured in zip(STRATEGIES, (False, True), strict=True):
        fabric, rank = on_cpu(strategy)
        batches, ends = samples()[0][rank::2].split(4), []
        for seed in 0, 1:
            model, optimizer, accumulate, train = start(seed, captured)
            state = {"model": model, "optimizer": optimizer}
            if seed == 0:
                train(batches[0])
                assert_close(model.mean, samples()[0][:8:2].mean(0) / 2)
                accumulate(batches[1])
                fabric.save(folder / "buffers", state)
            else:
                fabric.load(folder / "buffers", state)
            train(batches[2]), train(batches[3])
            ends.append(model.state_dict())
        for name, x in ends[0].items():
            assert x.equal(ends[1][name])
            assert_ranks_agree(fabric, x)
        assert td.cat(batches).equal(samples()[0][rank::2])
        assert model.constant._version < model.mean._version


@scenario
def a_checkpoint_tells_of_parameters_that_differ(folder):
    fabric, rank = on_cpu()
    model = fabric.setup(network())
    model[0].bias.data.add_(rank)
    with pytest.warns(UserWarning, match="drifted apart") if rank else contextlib.nullcontext():
        fabric.save(folder / "drifted", {"model": model})


@scenario
def the_workers_of_each_rank_draw_their_own_numbers(folder):
    class Noise(td.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return td.tensor([td.rand(()).item(), np.random.rand(), random.random()])

    fabric, _ = on_cpu()
    for init in None, lambda _: np.random.seed(td.utils.data.get_worker_info().seed % 2**32):
        fabric.seed_everything(0, workers=True)
        batches = fabric.setup_dataloaders(DataLoader(Noise(), num_workers=1, worker_init_fn=init))
        assert len(fabric.all_gather(td.cat(list(batches))).unique()) == 12


@scenario
def ranks_may_reduce_numbers_of_different_types(folder):
    fabric, rank = on_cpu()
    own = [1.5, td.tensor([1.0, 2.0]), 5, td.tensor(0.1, dtype=td.float64)]
    sums = fabric.all_reduce(own if rank else [0, 0, False, 0.1], reduce_op="sum")
    assert [x.tolist() for x in sums] == [1.5, [1, 2], 5, 0.2]
    assert fabric.all_reduce(5 if rank else True, reduce_op="max").item() == 5
    assert fabric.all_gather(1.5 if rank else 0).tolist() == [0, 1.5]
    with pytest.raises(RuntimeError, match="out of step"):
        fabric.all_reduce(td.zeros(2 + rank))


@scenario
def a_head_used_only_without_sync_is_still_reduced(folder):
    for strategy, captured in itertools.product(STRATEGIES, (False, True)):
        fabric, rank = on_cpu(strategy)
        heads = nn.ModuleList(nn.Linear(3, 1) for _ in range(3))
        heads, optimizer = fabric.setup(heads, adam(heads))
        before = [weights(head) for head in heads]
        x = samples()[0][rank::2]

        def loss(which, heads=heads, x=x):
            return heads[which](x).square().mean()

        if captured:
            train = td.capture_step(loss, optimizer)
            train.accumulate(0)
            train(1)
        else:
            with fabric.no_backward_sync(heads):
                fabric.backward(loss(rank))
            fabric.backward(loss(1))
            optimizer.step()
        assert [weights(h).equal(w) for h, w in zip(heads, before, strict=True)] == [0, 0, 1]
        assert_ranks_agree(fabric, weights(heads))


@scenario
def a_captured_backward_follows_no_backward_sync(folder):
    fabric, rank = on_cpu()
    model = fabric.setup(nn.Linear(1, 1))
    backward = td.capture(lambda x: fabric.backward(model(x).sum()))
    for paused in (False, True, False):
        model.zero_grad()
        with fabric.no_backward_sync(model, paused):
            backward(td.full((1,), float(rank)))
        assert model.weight.grad.item() == (rank if paused else 0.5)


@scenario
def running_statistics_stay_equal(folder):
    fabric, rank = on_cpu()
    model = nn.BatchNorm1d(3, momentum=1.0)
    model, optimizer = fabric.setup(model, adam(model))
    x = samples()[0]
    td.capture_step(lambda x: model(x).square().mean(), optimizer)(x[rank::2])
    assert_close(model.running_mean, x.mean(0))
    assert_ranks_agree(fabric, model.running_var)


@scenario
def all_ranks_skip_or_raise_at_a_non_finite_step(folder):
    for strategy in STRATEGIES:
        fabric, rank = on_cpu(strategy)
        run = Run(fabric, 0).until(1)
        before, (x, y) = weights(run.model), samples(4)
        y = y * float("nan") if rank else y
        with pytest.raises(td.NonFiniteError):
            run.train(x, y)
        skipping = td.capture_step(run.loss, run.optimizer, 1.0, on_nonfinite="skip")
        skipping(x, y)
        assert skipping.skipped == 1
        assert weights(run.model).equal(before)


@scenario
def an_overflow_on_one_rank_lowers_the_scale_of_all(folder):
    fabric, rank = on_cpu("sharded", precision="16-mixed")
    run = Run(fabric, 0)
    before, (x, _) = weights(run.model), samples(4)
    train = td.capture_step(lambda factor: run.model(x).mean() * factor, run.optimizer)
    train(100.0 if rank else 1e-3)
    assert weights(run.model).equal(before)
    assert fabric._precision.scaler.get_scale() == 2**15
    train(1e-3)
    assert not weights(run.model).equal(before)
    assert_ranks_agree(fabric, weights(run.model))


@scenario
def a_bad_label_on_one_rank_stops_the_step_of_all(folder):
    fabric, rank = on_cpu()
    model = nn.Linear(3, 2)
    model, optimizer = fabric.setup(model, adam(model))
    train = td.capture_step(lambda x, y: F.cross_entropy(model(x), y), optimizer)
    before, (x, _) = weights(model), samples(2)
    error, message = (IndexError, "7") if rank else (RuntimeError, "Another rank")
    with pytest.raises(error, match=message):
        train(x, td.tensor([0, 7 * rank]))
    assert weights(model).equal(before)
    train(x, td.tensor([0, rank]))
    assert_ranks_agree(fabric, weights(model))


@scenario
def ranks_with_three_and_four_batches_all_raise(folder):
    fabric, rank = on_cpu()
    run = Run(fabric, 0)
    with pytest.raises(RuntimeError, match=r"out of step.\n  rank 0: barrier.*\n  rank 1: a step"):
        for _ in range(3 + rank):
            run.train(*samples(4))
        fabric.barrier()
    assert_ranks_agree(fabric, weights(run.model))


@scenario
def evaluation_counts_no_padding(folder):
    fabric, rank = on_cpu()
    correct = TensorDataset(td.tensor([1.0, 0, 0, 0, 0]))
    batches = fabric.setup_dataloaders(DataLoader(correct, 2))
    assert len(batches) == len(list(batches)) == 2 - rank
    hits = td.cat(fabric.all_gather(td.cat([x for (x,) in batches])))
    assert (hits.sum().item(), len(hits)) == (1, 5)


@scenario
def shares_cover_the_data_in_a_new_order_each_epoch(folder):
    class Unseeded(td.utils.data.Sampler):
        def __iter__(self):
            return iter(random.sample(range(21), 21))

        def __len__(self):
            return 21

    fabric, rank = on_cpu()
    td.manual_seed(rank), random.seed(rank)
    for options in ({"shuffle": True}, {"sampler": Unseeded()}):
        batches = fabric.setup_dataloaders(DataLoader(range(21), 5, **options))
        first, second = (fabric.all_gather(td.cat(list(batches))) for _ in range(2))
        assert (len(batches), first.shape) == (3, (2, 11))
        assert set(first.flatten().tolist()) == set(second.flatten().tolist()) == set(range(21))
        assert not first.equal(second)
    long = DataLoader(TensorDataset(td.arange(40_000)), 1000, shuffle=True, num_workers=1)
    seen = td.cat([fabric.all_gather(x).flatten() for (x,) in fabric.setup_dataloaders(long)])
    assert seen.sort().values.equal(td.arange(40_000))
    whole = fabric.setup_dataloaders(DataLoader(range(7), batch_sampler=[[0, 1], [2], [3, 4]]))
    assert [x.tolist() for x in whole] == [[[0, 1], [3, 4]], [[2], [0, 1]]][rank]
    assert len(list(fabric.setup_dataloaders(DataLoader(range(7), 2, drop_last=True)))) == 1


@scenario
def a_stream_must_divide_itself(folder):
    class Stream(IterableDataset):
        def __iter__(self):
            return itertools.islice(range(4), rank, None, 2)

    fabric, rank = on_cpu()
    with pytest.raises(ValueError, match=r"Stream is an Iter.*use_distributed_sampler=False"):
        fabric.setup_dataloaders(DataLoader(Stream(), 2))
    (batch,) = fabric.setup_dataloaders(DataLoader(Stream(), 2), use_distributed_sampler=False)
    assert fabric.all_gather(batch).tolist() == [[0, 2], [1, 3]]


@scenario
def an_unwrapped_optimizer_neither_drifts_nor_saves_a_piece(folder):
    fabric, _ = on_cpu("sharded")
    model = fabric.setup(network())
    original = adam(model)
    with pytest.raises(ValueError, match="drift apart"):
        td.capture_step(lambda x: model(x).sum(), original)(samples()[0])
    fabric.setup_optimizers(original)
    for method in (fabric.save, fabric.load):
        with pytest.raises(ValueError, match="this rank's piece"):
            method(folder / "piece", {"optimizers": [original]})


@scenario
def values_under_different_keys_are_not_combined(folder):
    fabric, rank = on_cpu()
    metrics = dict.fromkeys(["loss", "accuracy"] if rank else ["accuracy", "loss"], 1.0)
    for exchange in (fabric.all_reduce, fabric.all_gather):
        with pytest.raises(RuntimeError, match=r"rank 1: .* keys \['loss', 'accuracy'\]"):
            exchange([metrics])


@scenario
def collectives_take_nested_values(folder):
    fabric, rank = on_cpu()
    assert (fabric.world_size, fabric.local_rank, fabric.is_global_zero) == (2, rank, not rank)
    assert td.get_num_threads() == max(1, available_cores() // 2)
    assert fabric.broadcast({"from": rank}, src=1) == {"from": 1}
    assert fabric.broadcast(td.full((2,), rank)).add_(1).tolist() == [1, 1]
    means = fabric.all_reduce({"n": rank, "x": [td.full((2,), rank, dtype=td.bfloat16)], "s": "s"})
    assert (means["n"].item(), means["x"][0].tolist(), means["s"]) == (0.5, [0.5, 0.5], "s")
    assert fabric.all_reduce(2**40 + rank, reduce_op="sum").item() == 2**41 + 1
    assert fabric.all_reduce(rank == 1, reduce_op="max").item() is True
    assert fabric.all_reduce(Counter(cats=rank + 1), reduce_op="sum")["cats"].item() == 3
    assert fabric.all_gather(rank).tolist() == [0, 1]
    captured = td.capture(lambda x: (fabric.all_gather(x), fabric.all_reduce(x)))
    for x in (1.0, 3.0):
        assert [y.tolist() for y in captured(td.tensor(x * rank))] == [[0, x], x / 2]
    x = td.ones((), requires_grad=True)
    (fabric.all_gather(x, sync_grads=True) * td.tensor([1.0, 10.0])).sum().backward()
    assert x.grad.item() == [2, 20][rank]
    with fabric.rank_zero_first():
        assert (folder / "download").exists() == bool(rank)
        (folder / "download").touch()


@scenario
def saving_from_one_rank_does_not_hang(folder):
    fabric, rank = on_cpu()
    run = Run(fabric, 0).until(1)
    if rank == 0:
        with pytest.warns(UserWarning, match="without the others"):
            fabric.save(folder / "alone", run.state)
    fabric.barrier()
    assert fabric.load(folder / "alone")["step"] == 1

    run = Run(on_cpu("sharded")[0], 0).until(1)
    with pytest.raises(RuntimeError, match="sharded optimizer"):
        if rank == 0:
            run.fabric.save(folder / "incomplete", run.state)
        fabric.barrier()


@scenario
def a_failed_save_raises_on_all_ranks(folder):
    with pytest.raises(TypeError, match="Files hold no code"):
        on_cpu()[0].save(folder / "refused", {"function": print})


@scenario
def checkpoints_are_written_in_mid_epoch(folder):
    fabric, rank = on_cpu("sharded")
    for name, dropout in (("dropout", 0.25), ("plain", 0.0)):
        run = Run(fabric, 0, dropout=dropout).until(6)
        fabric.save(folder / name, run.state)
        whole = Run(fabric, 0, dropout=dropout).until(11)
        td.save((whole.batches[6:], weights(whole.model)), folder / f"{name}-end-{rank}")


def new_processes_resume_exactly(folder):
    for strategy in STRATEGIES:
        fabric, rank = on_cpu(strategy, devices=2)
        run = Run(fabric, seed=9)
        fabric.load(folder / "dropout", run.state)
        batches, expected = td.load(folder / f"dropout-end-{rank}")
        assert run.until(11).batches == batches
        assert weights(run.model).equal(expected)


def main(fabric, folder, names):
    for name in names:
        globals()[name](folder)
        fabric.barrier()
        (folder / f"{name}-{fabric.global_rank}").touch()


if __name__ == "__main__":
    td.Fabric("cpu", devices=2).launch(main, Path(sys.argv[1]), sys.argv[2:])
