"""Time whole jobs whose shapes keep changing, from an empty cache and with compiling included.

python -m benchmarks.shapes [NAME...] [--scale 0.25]
"""

import argparse
import functools
import statistics
import sys
import time

from benchmarks.processes import disagreements, empty_cache, in_worker, keep_to_cores
from benchmarks.runners import library_of
from benchmarks.shapes_jobs import JOBS
from benchmarks.timing import duration, markdown_head, markdown_row, medians

THREADS = 2
RUNNERS = ("torch", "treadle-eager", "treadle")
#: Rounding drives the runs apart after that many steps.
COMPARED_STEPS = 5


def whole_job(runner, name, scale):
    """A worker's task. Only importing the library and drawing the data are not timed."""
    lib, job = library_of(runner), JOBS[name]
    batches = job.batches(lib, max(COMPARED_STEPS, round(scale * job.steps)))
    step = job.start(lib, capture=runner == "treadle")
    start = time.perf_counter()
    results = job.run(lib, step, batches)
    return {"seconds": time.perf_counter() - start, "results": results[:COMPARED_STEPS]}


def price_of_symbols(name, shapes=3, rounds=15):
    """A worker's task: a step of a symbolic recording over that of an exact one, on some shapes."""
    lib, job = library_of("treadle"), JOBS[name]
    batches = job.batches(lib, 3 + shapes)
    symbolic, ratios = job.start(lib, capture=True), []
    for batch in batches:
        symbolic(*batch)
    for batch in batches[3:]:
        exact = job.start(lib, capture=True)
        steps = {step: functools.partial(step, *batch) for step in (symbolic, exact)}
        times = medians(steps, rounds)
        ratios.append(times[symbolic] / times[exact])
    return statistics.geometric_mean(ratios)


def _from_cold(task, **job):
    with empty_cache() as cache:
        return in_worker({"task": task, **job}, THREADS, cache)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--scale", type=float, default=1.0, help="the share of each job's steps")
    options = parser.parse_args()
    if unknown := set(options.names) - set(JOBS):
        parser.error(f"expected some of {list(JOBS)}, but got {sorted(unknown)}")
    keep_to_cores(THREADS)
    print(markdown_head(["Job", "PyTorch", "Eager", "Captured", "Symbolic step / exact step"]))
    complaints = []
    for name in options.names or JOBS:
        job = {"name": name, "scale": options.scale}
        results = {runner: _from_cold("whole_job", runner=runner, **job) for runner in RUNNERS}
        complaints += disagreements(results, 2e-3, "results")
        peer, *ours = (result["seconds"] for result in results.values())
        cells = [f"{duration(seconds)} ({peer / seconds:.1f}x)" for seconds in ours]
        price = _from_cold("price_of_symbols", name=name)
        print(markdown_row([f"`{name}`", duration(peer), *cells, f"{price:.2f}"]), flush=True)
    return "\n".join(complaints) or None


if __name__ == "__main__":
    sys.exit(main())
