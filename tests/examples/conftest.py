import gzip
import importlib
from pathlib import Path

import numpy as np
import pytest

from tests.examples.support import idx_file


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.fixture
def run(example, capsys, monkeypatch, tmp_path):
    """Call an example in an empty folder, and give what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        example(name).main([str(x) for x in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def folder(tmp_path):
    """Noise in which the class is the row that is bright; the test files are gzipped."""
    rng = np.random.default_rng(0)
    for split, count, suffix, pack in (
        ("train", 400, "", bytes),
        ("t10k", 50, ".gz", gzip.compress),
    ):
        labels, images = rng.integers(10, size=count), rng.integers(50, size=(count, 28, 28))
        images[np.arange(count), labels] = 255
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx_file(images)))
        (tmp_path / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx_file(labels)))
    return tmp_path


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("warp and weft, shuttle and treadle. " * 100)
    return path
