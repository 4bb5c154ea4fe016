"""An epoch of shuffled batches from a TensorDataset, beside PyTorch's DataLoader.

python -m benchmarks.loader
"""

import functools

import numpy as np
import torch

import treadle
from benchmarks.timing import duration, markdown_head, markdown_row, medians

#: Samples, the shape of each, and the batch size.
DATASETS = {
    "images": (60_000, (784,), 128),
    "table": (100_000, (16,), 256),
    "small batches": (20_000, (16,), 32),
}


def epoch(loader):
    for _ in loader:
        pass


def main():
    rng = np.random.default_rng(0)
    print(markdown_head(["data", "samples", "batch", "Treadle", "PyTorch", "ratio"]))
    for name, (count, shape, batch_size) in DATASETS.items():
        arrays = rng.random((count, *shape), np.float32), rng.integers(10, size=count)
        epochs = {}
        for lib in (treadle, torch):
            dataset = lib.utils.data.TensorDataset(*map(lib.from_numpy, arrays))
            loader = lib.utils.data.DataLoader(dataset, batch_size, shuffle=True)
            epochs[lib] = functools.partial(epoch, loader)
        ours, theirs = medians(epochs, rounds=5).values()
        sizes = f"{count:,} x {list(shape)}", str(batch_size)
        times = duration(ours), duration(theirs), f"{theirs / ours:.1f}x"
        print(markdown_row([name, *sizes, *times]))


if __name__ == "__main__":
    main()
