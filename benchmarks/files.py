"""Save and load 500 MB, beside bare safetensors with an fsync. Loads read from the page cache.

python -m benchmarks.files [folder on the disk to measure]
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import treadle
from benchmarks.timing import duration, markdown_head, markdown_row, medians


def save_bare(arrays, path):
    safetensors.numpy.save_file(arrays, path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def main(parent=None):
    rng = np.random.default_rng(0)
    arrays = {f"layers.{i}.weight": rng.random((1000, 2500), np.float32) for i in range(50)}
    state = {name: treadle.from_numpy(array) for name, array in arrays.items()}
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        ours, bare = Path(folder, "ours"), Path(folder, "bare")
        jobs = {
            "save": (lambda: treadle.save(state, ours), lambda: save_bare(arrays, bare)),
            "load": (lambda: treadle.load(ours), lambda: safetensors.numpy.load_file(bare)),
        }
        print(markdown_head(["500 MB", "Treadle", "safetensors", "time taken"]))
        for name, pair in jobs.items():
            mine, theirs = medians(dict(enumerate(pair)), rounds=5).values()
            print(markdown_row([name, duration(mine), duration(theirs), f"{mine / theirs:.2f}x"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
