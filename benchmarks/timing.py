"""How the benchmarks measure time and memory, and print them."""

import itertools
import resource
import statistics
import sys
import time


def duration(seconds):
    """`seconds` to three digits, in the unit that suits it."""
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def medians(contenders, rounds):
    """The median time of each function in the dict. They take turns, so that noise hits all."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}


def time_steps(step, batches, seconds, at_least=4, between=None):
    """The time of each step on `batches`, round and round. `between` runs untimed before each."""
    times, clock = [], time.perf_counter
    deadline = clock() + seconds
    for batch in itertools.cycle(batches):
        if between:
            between()
        start = clock()
        step(*batch)
        end = clock()
        times.append(end - start)
        if end > deadline and len(times) >= at_least:
            break
    return times


def peak_bytes():
    """The most memory that this process has had resident."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def markdown_row(cells):
    return f"| {' | '.join(cells)} |"


def markdown_head(columns):
    return markdown_row(columns) + "\n" + "|---" * len(columns) + "|"
