import multiprocessing
import os
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from tests.capture.support import without_audits
from treadle import nn, system


@pytest.fixture(autouse=True)
def keep_the_thread_count():
    before = td.get_num_threads()
    yield
    td.set_num_threads(before)


def training_step():
    td.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(300, 200),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(200, 50),
        nn.Tanh(),
        nn.Linear(50, 10),
    )
    optimizer = td.optim.AdamW(model.parameters())
    step = td.capture_step(
        lambda x, y: nn.functional.cross_entropy(model(x), y), optimizer, max_grad_norm=0.1
    )
    return model, step, (td.randn(1031, 300), td.randint(10, (1031,)))


def trained_bits():
    model, step, batch = training_step()
    results = [step(*batch) for _ in range(4)]
    numbers = [x for result in results for x in (result.loss, result.grad_norm)]
    eager = model(batch[0]).sum(0)
    return [x.detach().numpy().tobytes() for x in (*numbers, eager, *model.parameters())]


def test_results_are_bit_identical_on_1_2_and_4_threads():
    runs = []
    for count in (1, 2, 4):
        td.set_num_threads(count)
        runs.append(trained_bits())
    assert runs[0] == runs[1] == runs[2]


def test_a_replay_is_one_launch_and_allocates_only_its_outputs():
    _, step, batch = training_step()
    for _ in range(40):
        step(*batch)
    with td.profiler.counters() as counted, without_audits():
        tracemalloc.start()
        step(*batch)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (counted.launches, counted.compiles) == (1, 0)
    assert peak < 4096  # the smallest activation has 41 kB


def square(x):
    return (x @ x).numpy()


def test_python_threads_share_the_pool():
    td.set_num_threads(3)
    inputs = [td.randn(150, 150) for _ in range(4)]
    expected = [square(x) for x in inputs]
    with ThreadPoolExecutor(4) as executor:
        for got, want in zip(executor.map(square, inputs * 50), expected * 50, strict=True):
            np.testing.assert_array_equal(got, want)


def test_workers_that_have_gone_to_sleep_do_no_harm():
    td.set_num_threads(4)
    x = td.randn(150, 150)
    expected = square(x)
    for pause in np.geomspace(1e-5, 3e-3, 100):
        time.sleep(pause)
        np.testing.assert_array_equal(square(x), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_after_the_pool_has_run_computes():
    td.set_num_threads(2)
    x = td.randn(150, 150)
    expected = square(x)
    with multiprocessing.get_context("fork").Pool(1) as children:
        np.testing.assert_array_equal(children.apply_async(square, [x]).get(60), expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_one_core_affinity_starts_no_worker():
    program = """
import os, threading
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import treadle as td
td.ones(300, 300) @ td.ones(300, 300)
print(td.get_num_threads(), threading.active_count())
"""
    environment = {k: v for k, v in os.environ.items() if k != "TREADLE_NUM_THREADS"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [
        b"1",
        b"1",
    ]


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/job/step", {"job/step/cpu.max": "300000 100000"}, 3),
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "100000 100000"}, 1),
        ("0::/job", {"other/cpu.max": "100000 100000"}, 8),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "4", "cpu/a/cpu.cfs_period_us": "1"}, 4),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "2", "cpu/cpu.cfs_period_us": "1"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, 8),
    ],
)
def test_the_quota_of_any_cgroup_around_it_counts(own, files, cores, tmp_path, monkeypatch):
    for name, text in {"own": f"4:memory:/x\n{own}\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert system.available_cores() == cores


def test_a_bad_thread_count_is_refused():
    with pytest.raises(ValueError, match="expected 1 to 1024, but got 0"):
        td.set_num_threads(0)
