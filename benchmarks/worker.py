"""One measurement in a process of its own: `python -m benchmarks.worker JOB`, JSON in and out."""

import itertools
import json
import resource
import statistics
import sys
import time

from benchmarks.runners import RUNNERS
from benchmarks.workloads import workload_named

#: The losses of this many first steps are reported, to show that all runners train the same model.
COMPARED_STEPS = 4


def _time_steps(step, batches, seconds):
    times, clock = [], time.perf_counter
    deadline = clock() + seconds
    for batch in itertools.cycle(batches):
        start = clock()
        step(*batch)
        end = clock()
        times.append(end - start)
        if end > deadline and len(times) >= len(batches):
            break
    return times


def _peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def train(runner, workload, seed, dtype, seconds):
    """Time the first step and, unless `seconds` is zero, the steps after a warm-up."""
    if runner.startswith("torch"):
        import torch

        # XLA does this by default. Adam's moments decay into denormals, which are slow.
        torch.set_flush_denormal(True)
    step, batches = RUNNERS[runner](workload_named(workload, seed), dtype)
    start = time.perf_counter()
    losses = [step(*batches[0])]
    first_call = time.perf_counter() - start
    if not seconds:
        return {"first_call": first_call}
    losses += [step(*batch) for batch in batches[1:COMPARED_STEPS]]
    _time_steps(step, batches, seconds / 4)
    peak_bytes = _peak_bytes()  # before the list of times adds to it
    low, median, high = statistics.quantiles(_time_steps(step, batches, seconds))
    return {
        "first_call": first_call,
        "losses": losses,
        "median": median,
        "spread": (high - low) / median,
        "peak_bytes": peak_bytes,
    }


def peak(dtype):
    from treadle.backends.cpu.peak import fma_peak
    from treadle.ir.dtypes import named

    return fma_peak(named(dtype))


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    print(json.dumps({"train": train, "peak": peak}[job.pop("task")](**job)))
