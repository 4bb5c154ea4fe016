"""The models of the benchmark train as they do in PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.runners import RUNNERS
from benchmarks.workloads import WORKLOADS, workload_named


def losses(runner, workload, steps=8):
    step, batches = RUNNERS[runner](workload, "float32")
    return [step(*batches[i % len(batches)]) for i in range(steps)]


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_follows_the_trajectory_of_pytorch(name):
    expected = losses("torch", WORKLOADS[name])
    for runner in ("treadle", "treadle-eager"):
        np.testing.assert_allclose(losses(runner, WORKLOADS[name]), expected, 1e-3, err_msg=runner)


def test_a_seed_draws_other_sizes_and_always_the_same():
    for name, fixed in WORKLOADS.items():
        drawn = workload_named(name, seed=1)
        assert drawn == workload_named(name, seed=1) != fixed
        assert drawn.batch % 2 == 1


def test_the_race_reports_every_runner(tmp_path):
    options = ["tiny", "--ours", "treadle", "--peers", "torch", "--seconds", "0.01", "--seed", "1"]
    command = [sys.executable, "-m", "benchmarks", *options, "--json", tmp_path / "race.json"]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    runners = json.loads((tmp_path / "race.json").read_text())["workloads"]["tiny"]["runners"]
    assert list(runners) == ["treadle", "torch"]
    assert all(
        min(r["median"], r["warm_first_call"], r["peak_bytes"]) > 0 for r in runners.values()
    )
