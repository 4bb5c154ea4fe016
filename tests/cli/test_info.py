"""`treadle info` and `treadle cache`."""

import sys
import types

import pytest
from typer.testing import CliRunner

import treadle as td
from treadle import system
from treadle.backends import cache
from treadle.backends.cpu import isa
from treadle.cli import facts
from treadle.cli.main import app


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "[cache]"))
    monkeypatch.delenv("TREADLE_CACHE_MB", raising=False)


def treadle(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status
    return result.output


def info():
    return dict(line.split(maxsplit=1) for line in treadle("info").splitlines())


def test_info_describes_the_machine_and_leaves_no_files(tmp_path):
    lines = info()
    assert lines["Processor"].startswith(isa.host().cpu)
    assert f"{8 * isa.host().vector_bytes} bits" in lines["Vectors"]
    assert lines["Threads"].startswith(f"{td.get_num_threads()} ")
    assert lines["GPUs"].startswith("none") != td.cuda.is_available()
    assert lines["MPI"].endswith("mpiexec") or not system.RUNS_RANKS
    assert lines["Cache"] == f"{cache.directory()}: 0 kernels, 0.0 of 256 MB"
    assert not any(tmp_path.iterdir())


def test_info_lists_each_gpu(monkeypatch):
    runtime = types.SimpleNamespace(
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda index: {"name": b"GPU %d" % index, "totalGlobalMem": 80 << 30},
    )
    cupy = types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime))
    monkeypatch.setattr(facts, "open_gpu", lambda: types.SimpleNamespace(xp=cupy))
    assert info()["GPUs"] == "GPU 0, 80 GiB; GPU 1, 80 GiB"


def test_info_says_what_is_wrong_and_goes_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("TREADLE_CACHE_MB", "lots")
    lines = info()
    assert "pip install mpi4py" in lines["MPI"]
    assert "TREADLE_CACHE_MB must be" in lines["Cache"]


def test_the_cache_is_shown_and_cleared():
    assert "Deleted 0 kernels" in treadle("cache", "clear")
    for recipe in "ab":
        cache.cached(recipe, lambda: bytes(250_000))
    assert "2 kernels, 0.5 of 256 MB" in treadle("cache")
    assert "Deleted 2 kernels" in treadle("cache", "clear")
    assert "0 kernels" in treadle("cache")


def test_a_cache_that_is_not_private_is_an_error():
    cache.directory().mkdir(parents=True)
    cache.directory().chmod(0o777)
    assert "drwxrwxrwx" in treadle("cache", status=1)
    assert "drwxrwxrwx" in treadle("cache", "clear", status=1)
