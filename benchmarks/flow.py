"""The cost of geometry-aware noise.

python -m benchmarks.flow preprocess   300 latents of 16x32x32, beside one SVD per sample
python -m benchmarks.flow memory       20,000 latents of 4x32x32
python -m benchmarks.flow step         a captured step of a small image model, with and without CDC
"""

import argparse
import functools
import itertools
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import treadle as td
import treadle.nn.functional as F
from benchmarks.timing import duration, markdown_head, markdown_row, medians, peak_bytes
from treadle import flow, nn

#: One SVD per sample is timed on this many samples, and scaled to all of them.
SVD_SAMPLES = 3


def random_latents(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def write_cache(latents, path, **settings):
    preprocessor = flow.CDCPreprocessor(**settings)
    preprocessor.add_latents(latents)
    preprocessor.compute_all(path, progress=False)


def one_svd_each(points, k, svd):
    """The baseline in float32. It is not charged for finding neighbours, or for a file."""
    gram = points @ points.T
    squares = gram.diagonal() + gram.diagonal()[:, None] - 2 * gram
    neighbours = squares.argsort(1)[:, 1 : k + 1]
    widths = np.sqrt(squares[np.arange(len(points)), neighbours[:, 7]])

    def run():
        for i, near in enumerate(neighbours[:SVD_SAMPLES]):
            weights = np.exp(-squares[i, near] / (widths[i] * widths[near]))
            weights = weights[:, None] / weights.sum()
            offsets = points[near]
            offsets -= (weights * offsets).sum(0)
            offsets *= np.sqrt(weights)
            svd(offsets)

    return medians({"svd": run}, rounds=3)["svd"] * len(points) / SVD_SAMPLES


def preprocess(path):
    import torch  # It would count towards the memory benchmark.

    svds = {
        "NumPy": lambda a: np.linalg.svd(a, full_matrices=False),
        "PyTorch": lambda a: torch.linalg.svd(torch.from_numpy(a), full_matrices=False),
        "PyTorch, transposed": lambda a: torch.linalg.svd(torch.from_numpy(a).T, False),
    }
    latents = random_latents(300, 16, 32, 32)
    print(markdown_head(["k", "Treadle", *svds]))
    for k in (64, 256):
        run = functools.partial(write_cache, latents, path, k_neighbors=k)
        ours = medians({"ours": run}, rounds=3)["ours"]
        theirs = [one_svd_each(latents.reshape(300, -1), k, svd) for svd in svds.values()]
        cells = [f"{duration(seconds)} ({seconds / ours:.0f}x)" for seconds in theirs]
        print(markdown_row([str(k), duration(ours), *cells]))


def memory(path, count=20_000):
    latents, start = random_latents(count, 4, 32, 32), time.perf_counter()
    write_cache(latents, path)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(
        f"{count:,} latents: {duration(time.perf_counter() - start)}, "
        f"{duration(usage.ru_utime + usage.ru_stime)} of processor time, a peak of "
        f"{peak_bytes() / 1e9:.2f} GB, a cache of {path.stat().st_size / 1e9:.2f} GB"
    )


class ImageModel(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.first, self.time = nn.Conv2d(4, width, 3, padding=1), nn.Linear(1, width)
        self.rest = nn.Sequential(
            *(nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)),
            *(nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)),
            *(nn.SiLU(), nn.Conv2d(width, 4, 3, padding=1)),
        )

    def forward(self, x, t):
        return self.rest(self.first(x) + self.time(t[:, None])[:, :, None, None])


def training_step(data, lookup):
    model = ImageModel()

    def loss_fn(x1, eigenpairs):
        t = td.rand(len(x1))
        x_t, target = flow.conditional_path(x1, td.randn_like(x1), t, eigenpairs)
        return F.mse_loss(model(x_t, t), target)

    train = td.capture_step(loss_fn, td.optim.AdamW(model.parameters()), max_grad_norm=1.0)
    batches = itertools.cycle(td.randperm(len(data)).split(32))

    def run():
        keys = next(batches)
        return float(train(data[keys], lookup(keys)).loss)

    return run


def step(path):
    """The time with CDC includes reading each batch's eigenpairs from the cache."""
    latents = random_latents(1024, 4, 32, 32)
    write_cache(latents, path, k_neighbors=64)
    lookups = {"plain": lambda keys: None, "CDC": flow.GammaBDataset(path).eigenpairs}
    steps = {name: training_step(td.from_numpy(latents), x) for name, x in lookups.items()}
    for title, rounds in (("first epoch", 32), ("later epochs", 96)):
        plain, cdc = medians(steps, rounds).values()
        print(f"{title}: plain {duration(plain)}, CDC {duration(cdc)} ({cdc / plain - 1:+.1%})")


if __name__ == "__main__":
    benchmarks = {run.__name__: run for run in (preprocess, memory, step)}
    parser = argparse.ArgumentParser(description="The cost of geometry-aware noise.")
    parser.add_argument("benchmark", choices=benchmarks)
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[parser.parse_args().benchmark](Path(folder, "cache.safetensors"))
