import pytest

from treadle.backends.cpu import CPU, isa


@pytest.fixture(params=[None, isa.AVX2], ids=["host", "AVX2"])
def each_isa(request, monkeypatch):
    """Compile for the processor's best instruction set, and with AVX2 forced."""
    if request.param and (not isa.host().is_x86 or isa.host().vector_bytes < 32):
        pytest.skip("this processor cannot run AVX2")
    forced = request.param and request.param._replace(triple=isa.host().triple)
    monkeypatch.setattr(CPU, "isa", forced)
