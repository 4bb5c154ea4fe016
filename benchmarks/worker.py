"""One measurement in a process of its own: `python -m benchmarks.worker JOB`, JSON in and out."""

import contextlib
import dataclasses
import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.runners import RUNNERS, initial_model, library_of, predictor
from benchmarks.shapes import price_of_symbols, whole_job
from benchmarks.timing import peak_bytes, time_steps
from benchmarks.workloads import workload_named


def _sized(name, seed=None, **sizes):
    return dataclasses.replace(workload_named(name, seed), **sizes)


def _warmed_up(runner, workload, seconds):
    step, batches = RUNNERS[runner](_sized(workload), "float32")
    step(*batches[0])
    time_steps(step, batches, seconds / 4)
    return step, batches


def train(runner, workload, seconds, seed=None, dtype="float32", **sizes):
    """Time the first step and, unless `seconds` is zero, the steps after a warm-up."""
    workload = _sized(workload, seed, **sizes)
    step, batches = RUNNERS[runner](workload, dtype)
    start = time.perf_counter()
    losses = [step(*batches[0])]
    first_call = time.perf_counter() - start
    if not seconds:
        return {"first_call": first_call, "losses": losses}
    losses += [step(*batch) for batch in batches[1 : workload.compared_steps]]
    time_steps(step, batches, seconds / 4, at_least=1)
    memory = peak_bytes()  # before the list of times adds to it
    low, median, high = statistics.quantiles(time_steps(step, batches, seconds))
    return {
        "first_call": first_call,
        "losses": losses,
        "median": median,
        "spread": (high - low) / median,
        "peak_bytes": memory,
    }


def infer(runner, workload, seconds):
    """Time the model alone, on one sample."""
    predict, batches = predictor(runner, _sized(workload, batch=1))
    with contextlib.nullcontext() if runner == "jax" else library_of(runner).inference_mode():
        norms = [float(np.linalg.norm(predict(*batch))) for batch in batches]
        time_steps(predict, batches, seconds / 4)
        return {"norms": norms, "median": statistics.median(time_steps(predict, batches, seconds))}


def generate(runner, lengths):
    """Time greedy decoding without a key-value cache, in which every call has a new length."""
    lib = library_of(runner)
    model = initial_model(lib, _sized("gpt", context=lengths)).eval()
    tokens = lib.zeros(1, 1, dtype=lib.int64)
    start = time.perf_counter()
    with lib.no_grad():
        for _ in range(lengths):
            following = model(tokens)[:, -1].argmax(-1, keepdim=True)
            tokens = lib.cat([tokens, following], dim=1)
    return {"tokens": tokens[0].tolist(), "seconds": time.perf_counter() - start}


def epochs(runner, folder, count):
    """Time `count` shuffled epochs of `mlp` on Fashion-MNIST. The first one compiles."""
    from examples import idx

    lib, workload = library_of(runner), _sized("mlp")
    images, labels = (tensor.numpy() for tensor in idx.load(folder, "train").tensors)
    tensors = lib.from_numpy(images.reshape(len(images), -1)), lib.from_numpy(labels)
    lib.manual_seed(0)
    dataset = lib.utils.data.TensorDataset(*tensors)
    loader = lib.utils.data.DataLoader(dataset, workload.batch, shuffle=True)
    step, _ = RUNNERS[runner](workload, "float32")
    times, losses = [], []
    for _ in range(count):
        start = time.perf_counter()
        losses.append(statistics.fmean(step(*batch) for batch in loader))
        times.append(time.perf_counter() - start)
    return {"first": times[0], "later": statistics.median(times[1:]), "losses": losses}


def _meet(folder, parties, patience=300):
    """Wait until that many processes have called this with the same empty folder."""
    Path(folder, str(os.getpid())).touch()
    deadline = time.monotonic() + patience
    while len(os.listdir(folder)) < parties:
        if time.monotonic() > deadline:
            raise TimeoutError(f"expected {parties} processes within {patience} s")
        time.sleep(0.001)


def crowd(runner, workload, seconds, meeting, parties):
    """The mean step while `parties` processes train. A median would hide time off the core."""
    step, batches = _warmed_up(runner, workload, seconds)
    _meet(meeting, parties)
    return {"mean": statistics.fmean(time_steps(step, batches, seconds))}


def alternate(runner, workload, seconds):
    """The mean step alone, and right after a product that leaves NumPy's threads spinning."""
    step, batches = _warmed_up(runner, workload, seconds)
    matrix = np.random.default_rng(0).random((512, 512), np.float32)
    alone = time_steps(step, batches, seconds)
    mixed = time_steps(step, batches, seconds, between=lambda: matrix @ matrix)
    return {"alone": statistics.fmean(alone), "mixed": statistics.fmean(mixed)}


def avx2(shapes, seconds):
    """With AVX2 forced: the FMA peak, and the median time of each product `[m, k] @ [k, n]`."""
    import treadle
    from treadle.backends.cpu import CPU, isa

    CPU.isa = isa.AVX2
    product, medians = treadle.capture(lambda a, b: a @ b), []
    for m, k, n in shapes:
        operands = [(treadle.randn(m, k), treadle.randn(k, n))]
        time_steps(product, operands, seconds / 4, at_least=2)
        medians.append(statistics.median(time_steps(product, operands, seconds)))
    return {"peak": peak("float32"), "medians": medians}


def peak(dtype):
    from treadle.backends.cpu.peak import fma_peak
    from treadle.ir.dtypes import named

    return fma_peak(named(dtype))


TASKS = (train, infer, generate, epochs, crowd, alternate, avx2, peak, whole_job, price_of_symbols)


def main():
    job = json.loads(sys.argv[1])
    if job.get("runner", "").startswith("torch"):
        import torch

        # XLA does this by default. Adam's moments decay into denormals, which are slow.
        torch.set_flush_denormal(True)
    task = {task.__name__: task for task in TASKS}[job.pop("task")]
    print(json.dumps(task(**job)))


if __name__ == "__main__":
    main()
