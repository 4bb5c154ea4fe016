"""Asking for a GPU that is not there says what is missing."""

import importlib.machinery
import sys
import types

import pytest

import treadle as td

without_gpu = pytest.mark.skipif(td.cuda.is_available(), reason="there is a GPU")


@without_gpu
def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"needs cupy.*pip install 'cupy-cuda13x"):
        td.ones(2).to("cuda")
    assert td.cuda.device_count() == 0


@without_gpu
def test_without_a_gpu(monkeypatch):
    def refuse():
        raise RuntimeError("cudaErrorNoDevice")

    for name in ("cupy", "triton"):
        module = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        module.cuda = types.SimpleNamespace(runtime=types.SimpleNamespace(getDeviceCount=refuse))
        monkeypatch.setitem(sys.modules, name, module)
    with pytest.raises(RuntimeError, match=r"needs an NVIDIA GPU.*cudaErrorNoDevice"):
        td.zeros(1, device="cuda")


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="'highest', 'high' or 'medium', but got 'low'"):
        td.set_float32_matmul_precision("low")
    assert td.get_float32_matmul_precision() == "highest"
