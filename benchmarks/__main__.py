"""Race a training step in Treadle against PyTorch and JAX, each in a process of its own."""

import argparse
import json
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.processes import WorkerError, disagreements, empty_cache, in_worker, keep_to_cores
from benchmarks.runners import OURS, PEERS, RUNNERS, STORED_AS
from benchmarks.timing import duration
from benchmarks.workloads import ALL_WORKLOADS, LARGE_WORKLOADS, WORKLOADS, workload_named

#: How far a runner's first losses may be from the first runner's, as a share of the largest.
TOLERANCE = {"float32": 1e-3, "float64": 1e-5, "bfloat16": 5e-2}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    usual, large = ", ".join(WORKLOADS), ", ".join(LARGE_WORKLOADS)
    add("names", nargs="*", metavar="name", help=f"any of {usual} (the default), and {large}")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="give none for no peers")
    add("--ours", nargs="*", choices=OURS, default=list(OURS), help="Treadle's modes to run")
    add("--dtype", choices=STORED_AS, default="float32", help="bfloat16 means autocast")
    add("--seed", type=int, help="draw each workload's sizes from this seed")
    add("--threads", type=int, default=2, help="cores for each runner (default: 2)")
    add("--seconds", type=float, default=3.0, help="time spent on timed steps (default: 3)")
    add("--no-warm", action="store_true", help="skip the second start, on a filled cache")
    add("--quick", action="store_true", help="only the captured step, for half a second")
    add("--json", type=Path, metavar="FILE", help="also write all measurements here")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in ALL_WORKLOADS]:
        parser.error(f"expected workloads out of {usual}, {large}, but got {unknown[0]!r}")
    if args.threads < 1 or args.seconds <= 0 or (args.seed or 0) < 0:
        parser.error("--threads and --seconds must be positive, and --seed not negative")
    if args.quick:
        args.ours, args.peers, args.seconds, args.no_warm = ["treadle"], [], 0.5, True
    return args


def measure(runner, name, args):
    """Run from an empty cache, then start once more on the cache that this has left."""
    job = {"task": "train", "runner": runner, "workload": name}
    job |= {"seed": args.seed, "dtype": args.dtype}
    with empty_cache() as cache:
        try:
            result = in_worker(job | {"seconds": args.seconds}, args.threads, cache)
            if not args.no_warm:
                again = in_worker(job | {"seconds": 0}, args.threads, cache)
                result["warm_first_call"] = again["first_call"]
        except WorkerError as error:
            return {"error": str(error)}
    return result


def measure_peak(args):
    """FLOP/s of bare fused multiply-adds, in the dtype of the weights."""
    with empty_cache() as cache:
        return in_worker({"task": "peak", "dtype": STORED_AS[args.dtype]}, args.threads, cache)


def tabulate(results, flops, peak):
    best = min((r["median"] for runner, r in results.items() if runner in PEERS), default=None)
    table = Table("runner", box=box.MARKDOWN)
    for column in ("step", "spread", "vs best peer", "of peak", "cold", "warm", "memory"):
        table.add_column(column, justify="right", no_wrap=True)
    for runner, result in results.items():
        median = result["median"]
        table.add_row(
            runner,
            duration(median),
            f"{result['spread']:.0%}",
            f"{best / median:.2f}x" if best else "",
            f"{flops / median / peak:.0%}",
            duration(result["first_call"]),
            duration(result["warm_first_call"]) if "warm_first_call" in result else "",
            f"{result['peak_bytes'] / 1e6:.0f} MB",
        )
    return table


def race(name, args, peak, console):
    """Print one workload's table. Return its results, which are `sound` if they can be trusted."""
    workload = workload_named(name, args.seed)
    console.print(f"\n{name}: {workload}")
    results = {}
    for runner in RUNNERS:
        if runner in args.ours + args.peers:
            with console.status(runner, refresh_per_second=1):
                results[runner] = measure(runner, name, args)
    finished = {runner: result for runner, result in results.items() if "error" not in result}
    console.print(tabulate(finished, workload.flops(), peak))
    for runner in results.keys() - finished.keys():
        console.print(f"{runner} failed:\n{results[runner]['error']}", style="yellow")
    complaints = list(disagreements(finished, TOLERANCE[args.dtype]))
    for complaint in complaints:
        console.print(complaint, style="red")
    # A peer may fail: torch.compile cannot differentiate twice.
    sound = not complaints and all(runner in finished for runner in args.ours)
    return {"sizes": str(workload), "flops": workload.flops(), "runners": results, "sound": sound}


def main():
    args = parse_arguments()
    keep_to_cores(args.threads)
    console = Console(highlight=False, markup=False, width=100)
    peak = measure_peak(args)
    console.print(
        f"{args.dtype} on {args.threads} threads. "
        f"FMA peak in {STORED_AS[args.dtype]}: {peak / 1e9:.0f} GFLOP/s."
    )
    races = {name: race(name, args, peak, console) for name in args.names or WORKLOADS}
    if args.json:
        report = {"dtype": args.dtype, "threads": args.threads, "seed": args.seed, "peak": peak}
        report["workloads"] = races
        args.json.write_text(json.dumps(report, indent=2))
    return 0 if all(results["sound"] for results in races.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
