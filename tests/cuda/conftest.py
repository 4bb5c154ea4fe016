import pytest

import treadle as td


@pytest.fixture(params=["simulated", "real"])
def cuda(request, monkeypatch):
    """Which of the two the device "cuda" is in this test."""
    if request.param == "simulated":
        pytest.importorskip("triton", reason="Triton, which is only built for Linux, is missing")
        from tests.cuda import simulator

        simulator.install(monkeypatch)
    elif not td.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param
