"""Time every operation's test record beside PyTorch, forward and with its backward pass.

    python -m benchmarks.ops [--size small|large] [--slice FIRST:END] [NAME ...]

Small operands have about 100 elements, and large ones 4 million.
"""

import argparse
import functools
import statistics
import time
import warnings

import numpy as np
import torch

import treadle as td
from tests.ops.harness import Call, X, all_cases

#: The side of a square operand, and the ratio to PyTorch's time that Treadle aims to stay under.
SIZES = {"small": (10, 3.0), "large": (2000, 1.5)}
ROUNDS = 5
SECONDS_A_ROUND = 0.001
#: PyTorch's threads spin for a while after their work, on the cores that Treadle's need.
SETTLE = 0.02


class Timed(Call):
    """Drawing millions of values takes longer than timing an operation, so draws are kept."""

    def make(self, x, dtype):
        if x.values is not None:
            return super().make(x, dtype)
        values = _drawn(x.shape, x.low, x.high, dtype, len(self.tensors))
        return self.library.tensor(values, dtype=getattr(self.library, dtype))


@functools.lru_cache(12)
def _drawn(shape, low, high, dtype, seed):
    return np.asarray(X(*shape, low=low, high=high).draw(np.random.default_rng(seed), dtype))


def seconds(function):
    """The time of one call, from the best of a few rounds."""

    def round_of(calls):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    function()
    calls = max(1, int(SECONDS_A_ROUND / round_of(1)))
    return min(round_of(calls) for _ in range(ROUNDS))


def passes(case, library, side):
    """The forward call, and the call that goes backward too if the operation has a gradient."""
    sample, dtype = case.sample_of_size(side), case.dtypes[0]
    plain = Timed(case, sample, library, dtype)
    function, args, kwargs = plain.function, plain.sample.args, plain.sample.kwargs
    yield "forward", lambda: function(*args, **kwargs)
    if case.order:
        tracked = Timed(case, sample, library, dtype, grad=True)
        seeds = tracked.directions(tracked.outputs())
        wanted = [i for i, y in enumerate(tracked.outputs()) if y.requires_grad]
        seeds = [seeds[i] for i in wanted]

        def both():
            outputs = tracked.outputs()
            outputs = [outputs[i] for i in wanted]
            library.autograd.grad(outputs, tracked.leaves, seeds, allow_unused=True)

        if wanted:
            yield "backward", both


def race(case, size):
    """For each pass, Treadle's time and PyTorch's."""
    side, _ = SIZES[size]
    ours = {name: seconds(function) for name, function in passes(case, td, side)}
    theirs = {name: seconds(function) for name, function in passes(case, torch, side)}
    time.sleep(SETTLE if size == "large" else 0)
    return {name: (ours[name], theirs[name]) for name in ours if name in theirs}


def report(cases, size):
    limit = SIZES[size][1]
    ratios = {"forward": [], "backward": []}
    print(f"{size + ' operands':<32}{'forward':>33}{'forward and backward':>33}")
    print(" " * 32 + f"{'Treadle us':>13}{'PyTorch us':>12}{'ratio':>8}" * 2)
    for case in cases:
        line = f"{case.name:<32}"
        for name, (ours, theirs) in race(case, size).items():
            ratios[name].append(ratio := ours / theirs)
            line += (
                f"{ours * 1e6:13.1f}{theirs * 1e6:12.1f}{ratio:7.2f}{'!' if ratio > limit else ' '}"
            )
        print(line, flush=True)
    for name, found in ratios.items():
        if found:
            within = sum(ratio <= limit for ratio in found)
            median = statistics.median(found)
            print(f"{name}: median ratio {median:.2f}; {within} of {len(found)} within {limit}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the records to time; all by default")
    parser.add_argument("--size", choices=SIZES)
    parser.add_argument("--slice", default=":", help="a part of the records, by position")
    arguments = parser.parse_args()
    cases = [case for case in all_cases() if case.sized is not False]
    if unknown := set(arguments.names) - {case.name for case in cases}:
        parser.error(f"no records are named {sorted(unknown)}")
    cases = [case for case in cases if case.name in arguments.names] or cases
    part = slice(*(int(bound) if bound else None for bound in arguments.slice.split(":")))
    warnings.simplefilter("ignore", UserWarning)
    for size in [arguments.size] if arguments.size else SIZES:
        report(cases[part], size)


if __name__ == "__main__":
    main()
