"""Real jobs of two processes. Each way to launch one is used."""

import sys

import pytest

import treadle as td
from tests.fabric import ranks
from tests.fabric.support import MPIEXEC, Run, run, weights
from treadle.testing import assert_close


def test_the_scenarios_pass_on_both_ranks_and_their_checkpoints_resume(tmp_path):
    folder = tmp_path
    status, output = run(*MPIEXEC, ranks.__file__, folder, *ranks.SCENARIOS)
    assert status == 0, output
    assert all((folder / f"{name}-{rank}").exists() for name in ranks.SCENARIOS for rank in (0, 1))

    resume = ranks.new_processes_resume_exactly.__name__
    status, output = run(sys.executable, ranks.__file__, folder, resume)
    assert status == 0, output
    assert (folder / f"{resume}-1").exists()

    fabric = td.Fabric("cpu")
    alone = Run(fabric, seed=9, batch_size=8, dropout=0.0)
    fabric.load(folder / "plain", alone.state)
    assert_close(weights(alone.until(11).model), td.load(folder / "plain-end-0")[1])


FAILING = """
import os, signal, sys, time
import treadle as td

if os.environ["PMI_RANK"] == "1":
    {failure}
fabric = td.Fabric("cpu")
{waiting}
print("survived")
"""


@pytest.mark.parametrize(
    ("failure", "waiting", "report"),
    [
        ("raise KeyError('lost')", "time.sleep(600)", "KeyError: 'lost'"),
        ("sys.exit(0)", "fabric.barrier()", "rank 1: the end of its script, at failing.py:6"),
        ("sys.exit(3)", "time.sleep(600)", "Rank 1 ends the job with status 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "fabric.barrier()", "signal 9"),
    ],
)
def test_a_rank_that_fails_ends_the_job(tmp_path, failure, waiting, report):
    script = tmp_path / "failing.py"
    script.write_text(FAILING.format(failure=failure, waiting=waiting))
    status, output = run(sys.executable, "-m", "treadle", "run", "--devices", "2", script)
    assert status != 0
    assert report in output
    assert "\nsurvived" not in output
