"""Fabric with one GPU for each process."""

import sys
from pathlib import Path

import pytest

import treadle as td
from tests.fabric.support import run


def test_two_ranks_train_on_two_gpus(cuda, tmp_path):
    if td.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    status, output = run(sys.executable, Path(__file__).with_name("ranks.py"), cuda, tmp_path)
    assert status == 0, output
    assert output.count("has passed.") == 2
    assert cuda == "real" or output.count("The communicator is destroyed.") == 2


def test_more_processes_than_gpus_are_refused_before_they_start(cuda):
    count = td.cuda.device_count()
    with pytest.raises(
        RuntimeError, match=f"each of {count + 1} processes, but {count} are visible"
    ):
        td.Fabric("gpu", devices=count + 1)
