"""A seeded sample of the campaign that campaign.py can run at any size."""

import sys

import pytest

from tests.fabric.support import run

CASES = {
    "load": 300,
    "foreign": 300,
    "torch": 300,
    "oldtorch": 300,
    "index": 200,
    "geometry": 200,
    "checkpoint": 40,
    "sharded": 40,
    "kernels": 8,
}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is read from /proc")
@pytest.mark.parametrize("reader", CASES)
def test_a_damaged_file_gets_a_clear_error_or_a_rebuild(reader):
    status, output = run(sys.executable, "-m", "tests.fuzz.campaign", f"{reader}={CASES[reader]}")
    assert status == 0, output
    assert ("rebuilt" if reader == "kernels" else "refused") in output
