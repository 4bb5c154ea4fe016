"""What a job in one process leaves behind: checkpoints, logs and progress."""

import csv
import errno
import io
import os
import random
import sys
from collections import defaultdict

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import treadle as td
from tests.fabric.support import Run, network, samples, weights
from treadle.fabric import CSVLogger, TensorBoardLogger


@pytest.mark.parametrize("stop", [3, 8, 11])
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, stop):
    def start(seed):
        return Run(td.Fabric("cpu", precision="16-mixed"), seed)

    whole, first = start(0).until(18), start(0).until(stop)
    first.fabric.save(tmp_path / "new" / "last", first.state)
    draws = random.random(), np.random.rand()
    second = start(1)
    assert second.fabric.load(tmp_path / "new" / "last", second.state) == {}
    assert (random.random(), np.random.rand()) == draws
    assert second.until(18).batches == whole.batches[stop:]
    assert weights(second.model).equal(weights(whole.model))


def test_nested_objects_and_tensors_are_restored_in_place(tmp_path):
    fabric, path = td.Fabric("cpu"), tmp_path / "last"
    saved = {"nets": {"all": [network(1)], "n": 1}, "mean": td.ones(2), "seen": [1, 2], "more": 3}
    fabric.save(path, saved)
    model, mean = network(2), td.zeros(2)
    state = {"nets": {"all": [model], "n": 0}, "mean": mean, "seen": []}
    assert fabric.load(path, state) == {"more": 3}
    assert weights(model).equal(weights(network(1))) and mean.tolist() == [1, 1]
    assert (state["nets"], state["seen"]) == ({"all": [model], "n": 1}, [1, 2])


def test_tied_weights_stay_tied_and_views_keep_their_values(tmp_path):
    def tied(seed):
        td.manual_seed(seed)
        model = td.nn.Sequential(td.nn.Linear(3, 3), td.nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return fabric.setup(model)

    fabric, x = td.Fabric("cpu"), td.arange(6).view(2, 3)
    views = [x.T, x[:, 1:], x[0].expand(2, 3)]
    fabric.save(tmp_path / "last", {"model": tied(0), "views": views})
    state = {"model": tied(1), "views": None}
    fabric.load(tmp_path / "last", state)
    assert state["model"][0].weight is state["model"][1].weight
    assert weights(state["model"]).equal(weights(tied(0)))
    assert [view.tolist() for view in state["views"]] == [view.tolist() for view in views]


def test_a_missing_key_loads_nothing_unless_allowed(tmp_path):
    fabric, path = td.Fabric("cpu"), tmp_path / "last"
    fabric.save(path, {"model": network(1)}, filter={"model": lambda name, _: "bias" in name})
    state = {"model": network(2), "step": 0}
    with pytest.raises(KeyError, match=r"lacks state\['step'\]"):
        fabric.load(path, state)
    assert weights(state["model"]).equal(weights(network(2)))
    fabric.load(path, state, strict=False)
    assert state["model"][0].bias.equal(network(1)[0].bias)
    assert state["model"][0].weight.equal(network(2)[0].weight)


def test_a_bad_random_state_loads_nothing(tmp_path):
    fabric, path = td.Fabric("cpu"), tmp_path / "last"
    fabric.save(path, {"step": 1})
    content = td.load(path)
    generators = content["treadle.fabric"]["ranks"][0]["random"]
    generators["numpy"] = (*generators["numpy"][:2], 10**9, 0, 0.0)  # NumPy would crash on it.
    td.save(content, path)
    state = {"step": 0}
    with pytest.raises(td.serialization.LoadError, match=r"last is damaged.*random state"):
        fabric.load(path, state)
    assert state == {"step": 0}


def test_a_state_that_contains_itself_is_refused(tmp_path):
    state = {"history": []}
    state["history"].append(state)
    with pytest.raises(ValueError, match="contain itself"):
        td.Fabric("cpu").save(tmp_path / "last", state)


def test_a_full_disk_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    fabric = td.Fabric("cpu")
    fabric.save(tmp_path / "last", {"step": 1})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fabric.save(tmp_path / "last", {"step": 2})
    assert fabric.load(tmp_path / "last") == {"step": 1}


def test_csv_gains_columns_and_is_continued(tmp_path):
    fabric = td.Fabric("cpu", loggers=CSVLogger(tmp_path))
    fabric.log("loss", td.tensor(0.5))
    fabric.log_dict({"loss": 0.25, "accuracy": 1}, step=7)
    td.Fabric("cpu", loggers=CSVLogger(tmp_path, version=0)).log("accuracy", 0.5, step=8)
    with open(tmp_path / "logs" / "version_0" / "metrics.csv") as file:
        assert list(csv.reader(file)) == [
            ["step", "loss", "accuracy"],
            ["0", "0.5", ""],
            ["7", "0.25", "1.0"],
            ["8", "", "0.5"],
        ]
    assert CSVLogger(tmp_path).version == 1


def test_names_that_a_spreadsheet_would_run_stay_text(tmp_path):
    names = ["=1+1", "'=1+1", "-log p", "+x", "@x", " =x", "\tx", "é-x", "'x"]
    for step in (0, 1):
        CSVLogger(tmp_path, version=0).log_metrics({x: -i for i, x in enumerate(names)}, step)
    with open(tmp_path / "logs/version_0/metrics.csv", encoding="utf-8") as file:
        heading, first, second = csv.reader(file)
    assert heading == ["step", *(f"'{name}" for name in names[:7]), "é-x", "'x"]
    assert first[1:] == second[1:] == [str(float(-i)) for i in range(9)]


@pytest.mark.parametrize(
    "old", ["step,-x\r\n0,1.0\r\n", "step,-x\n0,1.0", "\ufeffstep,'-x\n0,1.0\n\n"], ids=repr
)
def test_a_log_is_continued_from_an_older_release_a_kill_or_a_spreadsheet(tmp_path, old):
    (tmp_path / "metrics.csv").write_bytes(old.encode())
    CSVLogger(tmp_path, "", "").log_metrics({"-x": 2}, 1)
    assert (tmp_path / "metrics.csv").read_text() == "step,'-x\n0,1.0\n1,2.0\n"


def test_a_file_that_is_no_log_is_left_alone(tmp_path):
    (tmp_path / "metrics.csv").write_text("step;loss\n0;1,5\n")
    with pytest.raises(ValueError, match=r"cannot continue.*step;loss"):
        CSVLogger(tmp_path, "", "").log_metrics({"loss": 2})
    assert (tmp_path / "metrics.csv").read_text() == "step;loss\n0;1,5\n"


def test_tensorboard_reads_the_log(tmp_path):
    fabric = td.Fabric("cpu", loggers=[TensorBoardLogger(tmp_path)])
    for step in (1, 2):
        fabric.log("train/loss", td.tensor(1 / step), step)
    fabric.logger.finalize()
    events = EventAccumulator(fabric.logger.log_dir).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == [(1, 1), (2, 0.5)]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("COLUMNS", "120")
    fabric = td.Fabric("cpu")
    for i in fabric.progress(range(3), "epoch 1"):
        fabric.log("loss", i / 8)
    shown = [part in stream.getvalue() for part in ("epoch 1", "3/3", "loss 0.25", "it/s")]
    assert all(shown) if terminal else stream.getvalue() == ""


def test_plain_containers_are_restored_in_place(tmp_path):
    fabric = td.Fabric("cpu")
    saved = {"losses": [2, 1], "history": {"loss": [3]}, "seen": {4}, "counts": np.ones(2)}
    fabric.save(tmp_path / "last", saved)
    losses, history, seen, counts = [9], defaultdict(list, old=[]), {9}, np.zeros(2)
    state = {"losses": losses, "history": history, "seen": seen, "counts": counts}
    fabric.load(tmp_path / "last", state)
    assert (losses, history, seen, counts.tolist()) == ([2, 1], {"loss": [3]}, {4}, [1, 1])
    assert state["losses"] is losses
    assert state["history"] is history


def test_a_step_that_is_a_tensor_is_logged_as_a_number(tmp_path):
    fabric = td.Fabric("cpu", loggers=td.fabric.CSVLogger(tmp_path))
    fabric.log("loss", 0.5, step=td.tensor(3))
    assert (tmp_path / "logs/version_0/metrics.csv").read_text() == "step,loss\n3,0.5\n"


def test_a_load_that_fails_changes_nothing(tmp_path):
    def start(seed, steps, width):
        run = Run(fabric, seed).until(steps)
        run.train.accumulate(*samples(seed + 2))
        extras = {"mean": [td.full((2,), seed)], "seen": {"n": [seed]}, "w": np.full(2, seed)}
        run.state |= extras | {"last": td.nn.Linear(1, width)}
        return run

    fabric = td.Fabric("cpu")
    fabric.save(tmp_path / "other", start(1, 5, width=2).state)
    run = start(0, 2, width=3)
    fabric.save(tmp_path / "before", run.state)
    with pytest.raises(RuntimeError, match=r"state\['last'\] does not fit. Nothing was loaded"):
        fabric.load(tmp_path / "other", run.state)
    fabric.save(tmp_path / "after", run.state)
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()
    assert len(list(run.state["loader"])) == 8


def test_tensors_in_plain_containers_are_filled(tmp_path):
    def nested(fill):
        parts = td.full((2,), fill), td.full((1,), fill + 1), np.full(2, fill + 2)
        return parts, {"ema": {"w": parts[0], "more": [(parts[1], fill), parts[2]]}}

    fabric = td.Fabric("cpu")
    fabric.save(tmp_path / "last", nested(1)[1])
    parts, state = nested(7)
    fabric.load(tmp_path / "last", state)
    assert [part.tolist() for part in parts] == [[1, 1], [2], [3, 3]]
    assert state["ema"]["w"] is parts[0] and state["ema"]["more"][0][0] is parts[1]
    assert state["ema"]["more"][0][1] == 1


def test_what_shares_memory_but_was_saved_apart_is_replaced(tmp_path):
    fabric, model = td.Fabric("cpu"), network(0)
    saved = {"model": network(1), "best": network(2).state_dict(), "lists": [[1], [2]]}
    fabric.save(tmp_path / "last", saved | {"pair": [td.ones(1), td.zeros(1)]})
    state = {
        "model": model,
        "best": model.state_dict(),
        "lists": [[]] * 2,
        "pair": [td.rand(1)] * 2,
    }
    fabric.load(tmp_path / "last", state)
    assert weights(model).equal(weights(network(1)))
    assert state["best"]["0.weight"].equal(network(2)[0].weight)
    assert (state["lists"], td.cat(state["pair"]).tolist()) == ([[1], [2]], [1, 0])


def test_loggers_that_are_made_together_do_not_share_a_file(tmp_path):
    loggers = [CSVLogger(tmp_path), CSVLogger(tmp_path), TensorBoardLogger(tmp_path)]
    (tmp_path / "logs" / "version_1").mkdir(parents=True)  # by another job
    for number, logger in enumerate(loggers[:2]):
        logger.log_metrics({"x": number})
    assert [logger.version for logger in loggers] == [0, 2, 0]
    assert (tmp_path / "logs/version_2/metrics.csv").read_text() == "step,x\n0,1.0\n"


def test_no_event_is_lost_to_a_flush_or_to_a_file_of_the_same_second(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    for step in range(60):
        logger.log_metrics({"x": step})
        if step % 20 == 19:
            logger.experiment.flush()
            assert len(EventAccumulator(logger.log_dir).Reload().Scalars("x")) == step + 1
        if step == 30:
            logger.finalize()
    logger.finalize()


def test_open_mpi_is_told_to_leave_a_rank_its_cores(monkeypatch):
    started = {}
    monkeypatch.setattr(os, "execve", lambda path, command, variables: started.update(variables))
    td.fabric.launcher.exec_ranks(2, ["python"], {"PRTE_MCA_hwloc_default_binding_policy": "numa"})
    assert started["OMPI_MCA_hwloc_base_binding_policy"] == "none"
    assert started["PRTE_MCA_hwloc_default_binding_policy"] == "numa"


def test_a_load_that_fails_leaves_a_lazy_layer_lazy(tmp_path):
    fabric, nn = td.Fabric("cpu"), td.nn
    fabric.save(tmp_path / "a", {"first": nn.Linear(3, 2), "last": nn.Linear(1, 2)})
    state = {"first": nn.LazyLinear(2), "last": nn.Linear(1, 3)}
    with pytest.raises(RuntimeError, match=r"state\['last'\] does not fit"):
        fabric.load(tmp_path / "a", state)
    assert state["first"](td.ones(1, 5)).shape == (1, 2)
