"""Real jobs of two processes. Each way to launch one is used."""

import sys

import pytest

import treadle as td
from tests.fabric import ranks
from tests.fabric.support import MPIEXEC, Run, run, weights
from treadle.fabric.launcher import split_command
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
        ("os._exit(0)", "fabric.barrier()", "rank 1: the end of its script, at failing.py:6"),
        ("sys.exit(3)", "time.sleep(600)", "Rank 1 ends the job with status 3"),
        ("raise SystemExit(4)", "time.sleep(600)", "Rank 1 ends the job with status 4"),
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


LEAVING_EARLY = """
import os, sys
import treadle as td

assert (sys.argv[1:], __name__, sys.flags.dont_write_bytecode) == (["-m", "x"], "__main__", 1)
if os.environ.get("PMI_RANK") == "1":
    sys.exit()
td.Fabric("cpu", devices=2).launch(td.Fabric.barrier)
"""


@pytest.mark.parametrize("form", ["script", "-m", "-c"])
def test_a_launched_rank_that_ends_before_fabric_ends_the_job(tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "early.py").write_text(LEAVING_EARLY)
    program = {"script": ["early.py"], "-m": ["-m", "early"], "-c": ["-c", LEAVING_EARLY]}[form]
    status, output = run(sys.executable, "-B", *program, "-m", "x")
    assert status != 0
    assert "rank 1: the end of its script" in output


def test_under_a_bare_launcher_the_wait_for_a_rank_that_has_ended_times_out(monkeypatch):
    monkeypatch.setenv("TREADLE_JOIN_TIMEOUT", "1")
    script = FAILING.format(failure="raise KeyError('lost')", waiting="")
    status, output = run(*MPIEXEC, "-c", script)
    assert status != 0
    assert "Timeout" in output and "wait_for_all_ranks_to_reach_fabric" in output


@pytest.mark.parametrize(
    ("command", "options", "program"),
    [
        ("-u -X dev -Wmodule a.py -c", "-u -X dev -Wmodule", "a.py -c"),
        ("-uOm pkg.train -u", "-uO", "-m pkg.train -u"),
        ("-mtrain", "", "-m train"),
        ("--check-hash-based-pycs never -- a.py", "--check-hash-based-pycs never", "a.py"),
    ],
)
def test_the_options_of_python_are_told_from_the_program(command, options, program):
    assert split_command(command.split()) == (options.split(), program.split())
