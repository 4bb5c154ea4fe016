"""Clocks and units that the benchmarks share."""

import statistics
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


def markdown_row(cells):
    return f"| {' | '.join(cells)} |"


def markdown_head(columns):
    return markdown_row(columns) + "\n" + "|---" * len(columns) + "|"
