"""Time every operation's test record beside PyTorch, forward and with its backward pass.

    python -m benchmarks.ops [--size small|large] [--slice FIRST:END] [NAME ...]

Small operands have about 100 elements, and large ones 4 million; but the large matrices of `qr`,
`eigh` and `svd` are 500 x 500. The two libraries take turns, and each is given the first quartile
of its rounds.
"""

import argparse
import functools
import statistics
import time
import warnings

import numpy as np
import torch

import treadle as td
from benchmarks import layers
from tests.ops.harness import Call, OpCase, Sample, X, all_cases
from tests.ops.records.linalg import matrices, positive

#: The side of a square operand, and the ratio to PyTorch's time that Treadle aims to stay under.
SIZES = {"small": (10, 3.0), "large": (2000, 1.5)}
#: On a side of 2000, these would take seconds a call.
DECOMPOSITIONS = ("linalg.qr", "linalg.eigh", "linalg.svd")
LONGEST_DECOMPOSED_SIDE = 500
SECONDS_A_ROUND = 0.0003
#: Large operands take several calls to settle in the caches, so their turns are longer.
SECONDS_A_TURN = {"small": 0.0006, "large": 0.008}
#: A call that takes this long may have woken threads. They spin for a while after their work, on
#: the cores that the other library needs, so it waits for them to settle.
THREADED, SETTLE = 20e-6, 0.02


def draw(name, sized):
    return OpCase(name, [], order=0, sized=sized)


#: What has no record, or none of any size, because its values cannot be compared with PyTorch's.
UNCOMPARED = [
    OpCase("linalg.eigh", [], sized=lambda n: Sample(positive(n, n))),
    OpCase("linalg.svd", [], sized=lambda n: Sample(matrices(n, n))),
    *(draw(name, lambda n: Sample(n, n)) for name in ("rand", "randn")),
    *(
        draw(name, lambda n: Sample(X(n, n, low=0, high=1)))
        for name in ("rand_like", "randn_like", "bernoulli")
    ),
    *(
        draw(name, lambda n: Sample(X(n, n)))
        for name in ("uniform_", "normal_", "exponential_", "bernoulli_")
    ),
    draw("normal", lambda n: Sample(X(n, n), X(n, n, low=1))),
    draw("randint", lambda n: Sample(1000, (n, n))),
    draw("randperm", lambda n: Sample(n * n)),
    draw("multinomial", lambda n: Sample(X(n, n, low=0), 1)),
]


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


class Stopwatch:
    """The rounds of one function, each of enough calls to be measured."""

    def __init__(self, function):
        self.function = function
        self.rounds = []
        function()  # it may compile

    def time(self, calls):
        function, start = self.function, time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    def take_turn(self, seconds):
        # The first call wakes threads and fills caches.
        calls = max(1, int(SECONDS_A_ROUND / min([self.time(1), *self.rounds])))
        end = time.perf_counter() + seconds
        self.rounds += [self.time(calls), self.time(calls)]
        while time.perf_counter() < end:
            self.rounds.append(self.time(calls))

    @property
    def seconds(self):
        return sorted(self.rounds)[len(self.rounds) // 4]


def passes(case, sample, library):
    """The forward call, and the call that goes backward too if the operation has a gradient."""
    dtype = case.dtypes[0]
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
    if case.name.startswith(DECOMPOSITIONS):
        side = min(side, LONGEST_DECOMPOSED_SIDE)
    sample = case.sample_of_size(side)
    ours, theirs = (
        {name: Stopwatch(function) for name, function in passes(case, sample, library)}
        for library in (td, torch)
    )
    for _ in range(3 if size == "large" else 10):
        for watches in (ours, theirs):
            for watch in watches.values():
                watch.take_turn(SECONDS_A_TURN[size])
            if size == "large" and any(watch.seconds > THREADED for watch in watches.values()):
                time.sleep(SETTLE)
    return {name: (ours[name].seconds, theirs[name].seconds) for name in ours if name in theirs}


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
                f"{ours * 1e6:13.2f}{theirs * 1e6:12.2f}{ratio:7.2f}{'!' if ratio > limit else ' '}"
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
    cases = [case for case in all_cases() if case.sized is not False] + UNCOMPARED + layers.CASES
    if unknown := set(arguments.names) - {case.name for case in cases}:
        parser.error(f"no records are named {sorted(unknown)}")
    cases = [case for case in cases if case.name in arguments.names] or cases
    part = slice(*(int(bound) if bound else None for bound in arguments.slice.split(":")))
    warnings.simplefilter("ignore", UserWarning)
    for size in [arguments.size] if arguments.size else SIZES:
        report(cases[part], size)


if __name__ == "__main__":
    main()
