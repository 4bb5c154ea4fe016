"""What differs between systems and processors. It needs no PyTorch, so emulators run it quickly."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from treadle import nn, system
from treadle.backends import cache
from treadle.flow import CDCPreprocessor, GammaBDataset


def run(folder, source, *command):
    (folder / "script.py").write_text(textwrap.dedent(source))
    words = [sys.executable, *command, "script.py"]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.fixture
def threads():
    before = td.get_num_threads()
    yield td.set_num_threads
    td.set_num_threads(before)


@pytest.mark.parametrize("dtype", [td.float32, td.float64, td.bfloat16, td.float16], ids=str)
def test_products_and_functions_agree_with_numpy(dtype):
    x, w = td.randn(131, 77).to(dtype), td.randn(53, 77).to(dtype)
    got = td.capture(lambda x, w: (x @ w.T, (x * 1e6 if dtype is td.float64 else x).sin()))(x, w)
    a, b = x.double().numpy(), w.double().numpy()
    expected = a @ b.T, np.sin(a * 1e6 if dtype is td.float64 else a)
    for ours, theirs in zip(got, expected, strict=True):
        error = np.abs(ours.double().numpy() - theirs).max()
        assert error <= 8 * td.finfo(dtype).eps * np.abs(theirs).max()


def train(capture):
    td.manual_seed(0)
    layers = nn.Conv2d(1, 6, 3), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(150, 4)
    model = nn.Sequential(*layers)
    optimizer = td.optim.AdamW(model.parameters(), lr=0.01)
    x, y = td.randn(200, 1, 12, 12), td.randint(4, (200,))

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = capture(step)
    return [step().item() for _ in range(6)]


def test_a_captured_step_follows_the_eager_one_on_any_number_of_threads(threads):
    threads(1)
    alone = train(td.capture)
    threads(3)
    assert train(td.capture) == alone
    assert alone[-1] < alone[0]
    np.testing.assert_allclose(alone, train(lambda step: step), rtol=1e-5)


def test_a_program_may_take_many_pages_of_the_stack():
    parts = [td.full((3,), float(i)) for i in range(1200)]
    assert td.capture(lambda parts: [parts[0] + parts[-1], *parts])(parts)[0].tolist() == [1199] * 3


def test_reports_can_be_printed_in_any_code_page():
    step = td.capture(lambda x: (x @ x).sum(0))
    with td.profiler.profile() as profile:
        step(td.ones(200, 200))
    assert f"{step.explain()}{profile.table()}".isascii()


def test_ctrl_c_leaves_a_whole_step():
    a, b = td.zeros(200, 200), td.zeros(200, 200)
    step = td.capture(lambda: a.add_(1).sum() + b.add_(1).sum())
    step()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        while True:
            step()
    assert a.min() == a.max() == b.min() == b.max() > 0


def test_the_kernel_cache_serves_only_from_a_private_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    assert [cache.cached("a", build) for build in (lambda: b"1", lambda: b"2")] == [b"1", b"1"]
    cache.clear()
    assert cache.usage().kernels == 0
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "shared"))
    cache.directory().mkdir(parents=True)
    cache.directory().chmod(0o777)
    with pytest.warns(RuntimeWarning, match="not cached"):
        assert [cache.cached("a", build) for build in (lambda: b"1", lambda: b"2")] == [b"1", b"2"]


KILLED_SAVE = """
    import os, treadle as td
    os.fsync = lambda descriptor: os._exit(9)
    td.save(td.zeros(100_000), "step-1")
"""


def test_the_next_save_under_any_name_deletes_what_a_killed_one_left(tmp_path):
    assert run(tmp_path, KILLED_SAVE).returncode == 9
    assert len(list(tmp_path.glob(".treadle-*"))) == 1
    td.save(td.arange(30), tmp_path / "step-2")
    assert {path.name for path in tmp_path.iterdir()} == {"script.py", "step-2"}
    assert td.load(tmp_path / "step-2").tolist() == list(range(30))


def test_a_save_spares_those_that_are_under_way(tmp_path, monkeypatch):
    def save_another(descriptor):
        monkeypatch.undo()
        td.save("inner", tmp_path / "inner")

    elsewhere = tmp_path / ".treadle-00000000-of-another-machine.partial"
    elsewhere.touch()
    monkeypatch.setattr(os, "fsync", save_another)
    td.save("outer", tmp_path / "outer")
    assert [td.load(tmp_path / name) for name in ("inner", "outer")] == ["inner", "outer"]
    assert elsewhere.exists()
    os.utime(elsewhere, (0, 0))
    td.save("again", tmp_path / "outer")
    assert not elsewhere.exists()


def test_threads_read_one_file_at_their_own_places(tmp_path):
    numbers = np.arange(4096, dtype=np.int64)
    numbers.tofile(tmp_path / "numbers")

    def read(i):
        out = np.empty((2, 2), np.int64)
        return system.read_at(file, 8 * i, out), out.sum()

    with open(tmp_path / "numbers", "rb") as file, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(400))) == [(32, 4 * i + 6) for i in range(400)]


def test_the_geometry_cache_is_written_and_read(tmp_path):
    geometry = CDCPreprocessor(k_neighbors=8, k_bandwidth=4, d_cdc=2)
    for i, latent in enumerate(td.randn(30, 2, 3, 3)):
        geometry.add_latent(latent, i)
    geometry.compute_all(tmp_path / "geometry")
    with GammaBDataset(tmp_path / "geometry") as dataset:
        vectors, _ = dataset.eigenpairs([3, 29])
    np.testing.assert_allclose(vectors.norm(dim=-1).numpy(), 1, rtol=1e-4)


PYTORCH_SCRIPT = """
    import sys, torch
    from torch.utils.data import DataLoader, TensorDataset
    from treadle.fabric import CSVLogger, Fabric

    if __name__ == "__main__":
        fabric = Fabric(loggers=CSVLogger("logs"))
        model = torch.nn.Linear(1, 1)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.5))
        x = torch.linspace(-1, 1, 64)[:, None]
        loader = DataLoader(TensorDataset(x, 3 * x), 4, shuffle=True, num_workers=1)
        for x, y in fabric.setup_dataloaders(loader):
            optimizer.zero_grad()
            fabric.backward(loss := (model(x) - y).square().mean())
            optimizer.step()
            fabric.log("loss", loss)
        fabric.save("last", {"model": model})
        torch.nn.init.zeros_(model.weight)
        fabric.load("last", {"model": model})
        print(round(model.weight.item()))
        sys.exit(7)
"""


def test_the_command_runs_a_pytorch_script_with_workers_and_fabric(tmp_path):
    done = run(tmp_path, PYTORCH_SCRIPT, "-m", "treadle", "run", "--as-torch")
    assert (done.returncode, done.stdout.split()) == (7, ["3"]), done.stderr
