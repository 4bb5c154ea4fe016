"""Time Treadle and its peers in situations other than a steady training step."""

import argparse
import math
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import WorkerError, disagreements, empty_cache, in_worker, keep_to_cores
from benchmarks.runners import PEERS
from benchmarks.timing import duration, markdown_head, markdown_row
from examples.idx import DEBIAN_FOLDER

THREADS = 2
LENGTHS = 200
DEPTHS = (4, 12, 48)
EPOCHS = 3
#: A model with short steps, and one with long ones.
MODELS = ("mlp", "gpt")
#: The sizes `m, k, n` of products.
PRODUCTS = ((512, 2048, 2048), (2048, 2048, 2048), (1001, 1500, 1300))


class DisagreementError(Exception):
    """The runners did not compute the same thing, so their times cannot be compared."""


class Row(NamedTuple):
    case: str
    #: What was measured, by runner. Treadle is first.
    measured: dict[str, str]
    result: str
    target: str = ""

    def cells(self):
        ours = next(iter(self.measured.values()))
        peers = (self.measured.get(peer, "") for peer in PEERS)
        return [self.case, ours, *peers, self.result, self.target]


def _peers(args, *able):
    return [peer for peer in able if peer in args.peers]


def _from_cold(task, **job):
    with empty_cache() as cache:
        return in_worker({"task": task, **job}, THREADS, cache)


def _each(runners, task, **job):
    return {runner: _from_cold(task, runner=runner, **job) for runner in runners}


def _require_agreement(results, key, tolerance):
    for complaint in disagreements(results, tolerance, key):
        raise DisagreementError(complaint)


def _speedup(case, results, key, target):
    """The row for the times under `key`, of Treadle and then of the peers."""
    times = {runner: result[key] for runner, result in results.items()}
    ours, *theirs = times.values()
    result = f"{min(theirs) / ours:.2f}x as fast" if theirs else ""
    return Row(case, {runner: duration(time) for runner, time in times.items()}, result, target)


def _slowdown(case, pairs, target=""):
    """The row for each runner's undisturbed and disturbed step."""
    measured = {
        runner: f"{duration(alone)} to {duration(disturbed)}"
        for runner, (alone, disturbed) in pairs.items()
    }
    alone, disturbed = pairs["treadle"]
    return Row(case, measured, f"{disturbed / alone:.2f}x as long", target)


def generation(args):
    results = _each(["treadle-eager", *_peers(args, "torch")], "generate", lengths=LENGTHS)
    _require_agreement(results, "tokens", 0)
    yield _speedup(f"eager generation, {LENGTHS} new lengths, cold", results, "seconds", "0.67x")


def depth(args):
    times = []
    for layers in DEPTHS:
        runners = ["treadle", *_peers(args, "jax")]
        results = _each(runners, "train", workload="gpt", layers=layers, seconds=0)
        _require_agreement(results, "losses", 1e-3)
        times.append(results["treadle"]["first_call"])
        yield _speedup(f"cold first step, gpt with {layers} layers", results, "first_call", "1x")
    # Differences leave out the cost that does not depend on depth, which would hide a square.
    early, late = ((times[i + 1] - times[i]) / (DEPTHS[i + 1] - DEPTHS[i]) for i in (0, 1))
    measured = {"treadle": f"{duration(early)}, then {duration(late)}"}
    case = f"one more layer, below and above {DEPTHS[1]}"
    yield Row(case, measured, f"{late / early:.2f}x as long", "about 1x")


def inference(args):
    for name in MODELS:
        runners = ["treadle", *_peers(args, *PEERS)]
        results = _each(runners, "infer", workload=name, seconds=args.seconds)
        _require_agreement(results, "norms", 1e-3)
        yield _speedup(f"captured inference, {name} at batch 1", results, "median", "2x")


def epoch(args):
    peers = _peers(args, "torch")
    job = {"folder": str(args.data.resolve()), "count": EPOCHS}
    results = _each(["treadle", "treadle-eager", *peers], "epochs", **job)
    _require_agreement(results, "losses", 5e-2)  # each library shuffles in its own order
    for mode, ours in ("captured", "treadle"), ("eager", "treadle-eager"):
        compared = {runner: results[runner] for runner in (ours, *peers)}
        target = "3x" if mode == "captured" else ""
        yield _speedup(f"Fashion-MNIST, {mode}, first epoch, cold", compared, "first", "")
        yield _speedup(f"Fashion-MNIST, {mode}, later epochs", compared, "later", target)


def _slowest_of(parties, job, cache):
    with tempfile.TemporaryDirectory() as meeting, ThreadPoolExecutor(parties) as pool:
        job = job | {"task": "crowd", "meeting": meeting, "parties": parties}
        workers = [pool.submit(in_worker, job, THREADS, cache) for _ in range(parties)]
        return max(worker.result()["mean"] for worker in workers)


def crowding(args):
    for name in MODELS:
        pairs = {}
        for runner in ["treadle", *_peers(args, "torch")]:
            job = {"runner": runner, "workload": name, "seconds": args.seconds}
            with empty_cache() as cache:
                pairs[runner] = [_slowest_of(parties, job, cache) for parties in (1, 2)]
        yield _slowdown(f"{name} step, alone and beside a second process", pairs, "at most 2.5x")


def numpy(args):
    for name in MODELS:
        runners = ["treadle", *_peers(args, "torch")]
        results = _each(runners, "alternate", workload=name, seconds=args.seconds)
        pairs = {runner: (times["alone"], times["mixed"]) for runner, times in results.items()}
        yield _slowdown(f"{name} step, alone and between NumPy products", pairs)


def avx2(args):
    result = _from_cold("avx2", shapes=PRODUCTS, seconds=args.seconds / 2)
    peak = result["peak"]
    for sizes, median in zip(PRODUCTS, result["medians"], strict=True):
        share = 2 * math.prod(sizes) / median / peak
        case = f"AVX2 product, {' x '.join(map(str, sizes))}"
        measured = {"treadle": duration(median)}
        yield Row(case, measured, f"{share:.0%} of {peak / 1e9:.0f} GFLOP/s", "75%")


SITUATIONS = {
    situation.__name__: situation
    for situation in (generation, depth, inference, epoch, crowding, numpy, avx2)
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.situations", description=__doc__)
    add, known = parser.add_argument, ", ".join(SITUATIONS)
    add("names", nargs="*", metavar="name", help=f"any of {known} (default: all)")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="give none for no peers")
    add("--seconds", type=float, default=1.0, help="time spent on timed steps (default: 1)")
    add("--data", type=Path, default=DEBIAN_FOLDER, help="the folder of Fashion-MNIST's IDX files")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in SITUATIONS]:
        parser.error(f"expected situations out of {known}, but got {unknown[0]!r}")
    if args.seconds <= 0:
        parser.error(f"expected --seconds to be positive, but got {args.seconds}")
    return args


def main():
    args, failed = parse_arguments(), False
    keep_to_cores(THREADS)
    print(markdown_head(["Situation", "treadle", *PEERS, "Treadle's result", "Target"]))
    for name in args.names or SITUATIONS:
        try:
            for row in SITUATIONS[name](args):
                print(markdown_row(row.cells()), flush=True)
        except (WorkerError, DisagreementError) as error:
            print(f"{name} failed:\n{error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
