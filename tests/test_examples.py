"""The examples run, learn, and explain what is wrong with their input."""

import gzip
import importlib
import re
import struct
from pathlib import Path

import numpy as np
import pytest

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    return importlib.import_module


def idx_file(array):
    sizes = struct.pack(f">{array.ndim}I", *array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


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


def test_the_demo_learns_the_digits_both_ways(example, monkeypatch, capsys):
    digits = example("digits")
    monkeypatch.setattr(digits, "EPOCHS", 6)
    digits.main()
    eager, captured = map(float, re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out))
    assert eager > 90
    assert captured == pytest.approx(eager, abs=1)


def test_the_fashion_mlp_learns_from_plain_and_gzipped_files(example, folder, capsys):
    example("fashion_mlp").main([str(folder), "--epochs", "12"])
    assert capsys.readouterr().out.endswith("test accuracy 1.0000\n")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (IMAGES, None, "There is no train-images"),
        (IMAGES, lambda content: content[:-5], "truncated.*313,600 values, but it holds 313,595"),
        (IMAGES, lambda content: content[:10], "truncated.*header"),
        (IMAGES, lambda content: gzip.compress(content)[:500], "truncated.*compressed"),
        (IMAGES, lambda content: gzip.compress(content)[:-8] + bytes(8), "damaged"),
        (IMAGES, lambda content: b"<html>Not found</html>", "not an IDX file"),
        (IMAGES, lambda content: idx_file(np.zeros(400)), "not an IDX file of 3-dimensional"),
        (IMAGES, lambda content: idx_file(np.zeros((400, 8, 8))), "expected 28x28"),
        (LABELS, lambda content: idx_file(np.zeros(7)), "7 labels for 400 images"),
        (LABELS, lambda content: idx_file(np.full(400, 26)), "labels below 10, but got 26"),
    ],
)
def test_bad_data_files_are_explained(example, folder, name, spoil, message):
    path = folder / name
    if spoil is None:
        path.unlink()
    else:
        path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(SystemExit, match=message) as raised:
        example("fashion_mlp").main([str(folder)])
    assert name in str(raised.value)
